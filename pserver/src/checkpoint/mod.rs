//! Checkpoints: the tasks that a shard gives its disk, and the folder that carries them out.

pub mod blocks;
mod direct;
mod directory;
mod folder;
pub mod format;
mod groups;
mod load;
mod names;
mod reader;
mod row_file;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use directory::Directory;
pub use folder::{Files, Folder, NewFile};
pub use names::is_checkpoint_name;
pub use reader::{Carried, Checkpoint, WarmStart};

use crate::store::{Groups, Identity, Snapshot, Store};

/// Carried out one at a time, in order, away from the shard's thread.
pub enum DiskTask {
    /// Load the newest checkpoint, if the folder has a job.
    Open,
    /// Make version 0, and write it.
    Create(Arc<Identity>),
    /// Load this checkpoint, or another if it is damaged.
    Load(u64),
    /// Delete these checkpoints, and the row files that no other needs. It begins each write.
    Retire(Vec<u64>),
    /// Add rows to the row file of the checkpoint that is being written.
    Append { version: u64, groups: Groups },
    /// Finish that file, if there is one, and write the checkpoint.
    Write(Snapshot),
}

pub enum DiskDone {
    Blank,
    Loaded { store: Store, checkpoints: BTreeSet<u64> },
    Retired,
    Appended { bytes: usize },
    Written(u64),
}
