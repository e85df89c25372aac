//! What a shard asks of its folder, and what it hears back.

use std::collections::BTreeSet;
use std::sync::Arc;

use outrigger_transport::Address;

use super::{Findings, ReshardFailure, ReshardTask};
use crate::Error;
use crate::checkpoint::names::FileName;
use crate::generation::Generation;
use crate::store::{CopiedGroups, ShardIdentity, Snapshot, Store};

/// A piece of disk work that a shard asks for. Tasks are carried out one at a time, in order, away
/// from the shard's thread.
pub enum DiskTask {
    /// Load the newest checkpoint of the newest generation, if the folder has a job.
    Open,
    /// As `Open`, if this generation or a later one has a checkpoint that loads. Otherwise carry out
    /// later tasks in this generation's folder.
    OpenGeneration(Generation),
    /// List the checkpoints in the object store. This changes nothing.
    SurveyStore { loaded: Option<Generation> },
    /// Build a shard of a new generation, and write its first checkpoint.
    Reshard(Box<ReshardTask>),
    /// Protect checkpoints by a second copy on this holder from now on, or else by parity.
    UseHolder(Option<Holder>),
    /// Ask this holder whether it has checkpoints of the shard. This changes nothing.
    Locate(Holder),
    /// Fetch what the folder lacks from this holder, which has this identity, and load the newest
    /// checkpoint.
    Restore(Holder, Arc<ShardIdentity>),
    /// Fetch the checkpoints that this holder has and that the folder of a loaded shard lacks.
    Fetch(Holder),
    /// Ask the object store whether it has checkpoints of the shard with this index. This changes
    /// nothing.
    LocateInStore(u32),
    /// As `Restore`, from the object store.
    RestoreFromStore(Arc<ShardIdentity>),
    /// As `Fetch`, from the object store.
    FetchFromStore(Arc<ShardIdentity>),
    /// Pass the checkpoint of this version to the uploader, which may have failed to read `suspect`.
    Upload { version: u64, suspect: Option<FileName> },
    /// Make version 0, and write it.
    Create(Arc<ShardIdentity>),
    /// Load the checkpoint of this version, or another checkpoint if that one is damaged.
    Load(u64),
    /// Return this store to the checkpoint of this version, to which its undo log leads. If
    /// that fails, do as for `Load`.
    Revert { version: u64, store: Store },
    /// Delete the checkpoints of these versions, and the files that no other checkpoint needs.
    /// This is the first task of writing each checkpoint.
    Retire(Vec<u64>),
    /// Add rows to the row file of the checkpoint that is being written.
    Append { version: u64, groups: CopiedGroups },
    /// Finish the row file, if there is one, stage the checkpoint's own file, and do as for `Commit`.
    Write(Snapshot),
    /// Protect the staged checkpoint, and give it its name. A shard repeats this after `Stalled`.
    Commit,
}

/// The result of a [`DiskTask`] that did not fail, or a report that belongs to no task.
#[allow(clippy::large_enum_variant, reason = "there is one for each disk task")]
pub enum DiskDone {
    /// The task is done, and has nothing to tell.
    Nothing,
    /// `Open` or `OpenGeneration` found no job.
    Blank,
    /// `Open` found a job with another number of shards than expected, and loaded nothing.
    Skipped,
    /// The folder of this generation has a job but no intact checkpoint. Only a second copy can help.
    Unloadable(Generation, Error),
    SurveyedStore(Findings),
    NotResharded(ReshardFailure),
    /// The task gave this store. `checkpoints` has the versions that the folder holds.
    Loaded {
        store: Store,
        checkpoints: BTreeSet<u64>,
    },
    /// What `Locate` found, or why the holder gave no answer.
    Located {
        holder: Holder,
        found: Result<FoundCopy, String>,
    },
    /// What `LocateInStore` found.
    LocatedInStore {
        shard: u32,
        found: FoundCopy,
    },
    /// `Upload` found the checkpoint damaged beyond repair.
    NotUploaded {
        version: u64,
        cause: String,
    },
    /// After `Fetch` or `FetchFromStore`, the folder holds these versions.
    Fetched(BTreeSet<u64>),
    /// `Append` wrote this many bytes of rows.
    Appended {
        bytes: usize,
    },
    /// The checkpoint of this version is durable and protected.
    Written(u64),
    /// The checkpoint that was being written needs a file that is damaged beyond repair. The shard
    /// must go back to an earlier checkpoint, as after a crash.
    Abandoned,
    /// The task needs the holder, which cannot be reached now. `has_progressed` says whether more of
    /// the files have arrived since the last stall.
    Stalled {
        cause: String,
        has_progressed: bool,
    },
    /// The folder's health has changed.
    Report(StorageReport),
}

/// Another shard, which holds a second copy of this shard's checkpoints.
#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    pub address: Address,
    /// The index of the shard whose copy it is.
    pub owner: u32,
}

/// What a holder has of a shard.
#[derive(Clone)]
pub enum FoundCopy {
    Nothing,
    Checkpoints {
        identity: Arc<ShardIdentity>,
        newest_version: u64,
    },
    /// The shard is still running in another process, so its copy is not for this one to take.
    InUse,
}

/// The health of a shard's folder.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StorageReport {
    /// The holder had every checkpoint when it was last asked, and has been connected since.
    pub is_copy_complete: bool,
    /// The files that are known to be damaged now.
    pub damaged_files: u64,
    pub repaired_files: u64,
    /// The next checkpoint cannot build on the last one's row files, since one of them is damaged.
    pub must_rewrite_rows: bool,
}
