//! Keeps one shard's checkpoints, so that they appear whole or not at all, and outlive the loss of
//! any one file or disk.
//!
//! A [`CheckpointFolder`] carries out the shard's [`DiskTask`]s. A checkpoint is *staged* under a
//! temporary name, then protected, and only then renamed, so every checkpoint in a folder was
//! protected when it got its name. The protection is a second copy on another shard, the *holder*,
//! or else parity files. Between tasks, the *upkeep* scrubs files, repairs them, and restores lost
//! protection. A job with an object store has that as a last source.
//!
//! A task that waits for the holder is an `async fn`, which a [`StorageWorker`] polls without any
//! runtime or clock. [`HeldCopies`] is the holder's side.

mod catalog;
mod held;
mod holder_link;
mod incoming;
mod inventory;
mod loading;
mod object_store;
mod parity_cover;
mod resharding;
mod scrub;
mod second_copy;
mod task;
#[cfg(test)]
mod tests;
mod upkeep;
mod worker;
mod writing;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use crate::Error;
use crate::checkpoint::row_file::RowWriter;
use crate::generation::Generation;
use crate::store::{Allocator, bytes_in};
use crate::wire::{MAX_FILE_CHUNK, RowFile};
use catalog::Catalog;
pub use held::{CopyOwner, HeldCopies, HeldDone, HeldTask};
use holder_link::{HolderClient, TaskError};
use incoming::IncomingFile;
pub use inventory::{Findings, OtherFolders, VisibleFolders};
pub use object_store::StoreLink;
pub use resharding::{RemoteFolder, ReshardFailure, ReshardTask};
use scrub::Scrub;
pub use task::{DiskDone, DiskTask, FoundCopy, Holder, StorageReport};
pub use worker::StorageWorker;
use writing::StagedCheckpoint;

/// The sizes and the pace of a folder's work. Only tests change the defaults.
#[derive(Clone, Copy, Debug)]
pub struct StorageConfig {
    /// How many bytes of a file travel in one message, and are scrubbed at a time.
    pub chunk_bytes: usize,
    /// The scrub's pause after each chunk.
    pub scrub_pause: Duration,
    /// The scrub's pause after each pass over a folder.
    pub pause_between_scrubs: Duration,
}

impl Default for StorageConfig {
    fn default() -> Self {
        Self {
            chunk_bytes: MAX_FILE_CHUNK,
            scrub_pause: Duration::from_millis(250),
            pause_between_scrubs: Duration::from_secs(10),
        }
    }
}

/// Writes, protects, loads, repairs and deletes the checkpoints in one shard's folder.
pub struct CheckpointFolder {
    visible: VisibleFolders,
    /// The generation whose folder the catalog describes.
    generation: Generation,
    catalog: Catalog,
    /// How many shards the job is expected to have. `Open` loads no checkpoint of another number.
    pub expected_shards: Option<usize>,
    config: StorageConfig,
    protection: Protection,
    /// Whether parity files are written even if there is a holder.
    pub always_writes_parity: bool,
    object_store: Option<StoreLink>,
    holder_client: HolderClient,
    /// Whether the protection may have gaps, which the upkeep must fill.
    is_protection_due: bool,
    /// The number for the next row file or parity file. It starts at random, so that one name means
    /// the same bytes in every copy of the folder, even if a version is written twice.
    next_file_number: u32,
    /// The row files of the checkpoint that was last loaded or written, oldest first. The next
    /// checkpoint builds on them.
    row_files: Vec<RowFile>,
    /// What `row_files` was before the last checkpoint was written. A revert may return to it.
    previous_row_files: Vec<RowFile>,
    /// The row file of the checkpoint that is being written, once it has been started.
    row_writer: Option<RowWriter>,
    staged: Option<StagedCheckpoint>,
    /// The file that was arriving from a holder when the connection broke.
    download: Option<IncomingFile>,
    /// The versions that pass their checksums and still do not load. Their copies are no better.
    unloadable_versions: BTreeSet<u64>,
    scrub: Scrub,
    repaired_files: u64,
}

/// What keeps a folder's checkpoints safe from the loss of one file.
#[derive(Clone, PartialEq)]
enum Protection {
    /// No trainer has said yet whether the shard has a holder.
    Unknown,
    Parity,
    SecondCopy(Holder),
}

impl CheckpointFolder {
    /// `first_file_number` must be random.
    pub fn new(visible: VisibleFolders, config: StorageConfig, first_file_number: u32) -> Self {
        Self {
            catalog: Catalog::empty(visible.own.clone()),
            visible,
            generation: Generation::FIRST,
            expected_shards: None,
            config,
            protection: Protection::Unknown,
            always_writes_parity: false,
            object_store: None,
            holder_client: HolderClient::default(),
            is_protection_due: true,
            next_file_number: first_file_number,
            row_files: Vec::new(),
            previous_row_files: Vec::new(),
            row_writer: None,
            staged: None,
            download: None,
            unloadable_versions: BTreeSet::new(),
            scrub: Scrub::default(),
            repaired_files: 0,
        }
    }

    pub fn path(&self) -> &Path {
        self.catalog.path()
    }

    /// Turns to the folder of a generation, and forgets all that it knew of the present one.
    fn enter(&mut self, generation: Generation) {
        *self = Self {
            catalog: Catalog::empty(generation.folder_in(&self.visible.own)),
            generation,
            always_writes_parity: self.always_writes_parity,
            object_store: self.object_store.take(),
            holder_client: self.holder_client.clone(),
            repaired_files: self.repaired_files,
            ..Self::new(self.visible.clone(), self.config, self.next_file_number)
        };
    }

    /// After an error, the caller must give no further task: a row file may have lost rows.
    async fn run(&mut self, task: DiskTask, allocator: &Allocator) -> Result<DiskDone, Error> {
        match self.try_run(task, allocator).await {
            Ok(done) => Ok(done),
            Err(TaskError::Stalled(cause)) => {
                let has_progressed = self.holder_client.take_has_progressed();
                Ok(DiskDone::Stalled { cause, has_progressed })
            }
            Err(TaskError::Failed(error)) => Err(error),
        }
    }

    async fn try_run(
        &mut self,
        task: DiskTask,
        allocator: &Allocator,
    ) -> Result<DiskDone, TaskError> {
        Ok(match task {
            DiskTask::Open => self.open_newest(allocator)?,
            DiskTask::OpenGeneration(generation) => self.open_generation(generation, allocator)?,
            DiskTask::SurveyStore { loaded } => {
                DiskDone::SurveyedStore(self.store_link().store.survey(loaded)?)
            }
            DiskTask::Reshard(task) => self.reshard(&task, allocator).await?,
            DiskTask::Load(version) => self.load(version, allocator)?,
            DiskTask::Revert { version, store } => self.revert(version, store, allocator)?,
            DiskTask::UseHolder(holder) => {
                self.protection = holder.map_or(Protection::Parity, Protection::SecondCopy);
                self.is_protection_due = true;
                DiskDone::Nothing
            }
            DiskTask::Locate(holder) => {
                let found = match self.locate(&holder).await {
                    Ok(found) => Ok(found),
                    Err(TaskError::Stalled(cause)) => Err(cause),
                    Err(failed) => return Err(failed),
                };
                DiskDone::Located { holder, found }
            }
            DiskTask::Restore(holder, identity) => {
                match self.restore(&holder, &identity, allocator).await {
                    Err(TaskError::Failed(Error::NoIntactCheckpoint { cause, .. }))
                        if self.object_store.is_some() =>
                    {
                        self.restore_from_store(&identity, cause, allocator)?
                    }
                    outcome => outcome?,
                }
            }
            DiskTask::LocateInStore(shard) => {
                DiskDone::LocatedInStore { shard, found: self.locate_in_store(shard)? }
            }
            DiskTask::RestoreFromStore(identity) => {
                self.restore_from_store(&identity, self.describe_damage(), allocator)?
            }
            DiskTask::FetchFromStore(identity) => {
                self.fetch_from_store(&identity)?;
                DiskDone::Fetched(self.catalog.versions())
            }
            DiskTask::Upload { version, suspect } => self.upload(version, suspect)?,
            DiskTask::Fetch(holder) => {
                let storage_id = self.catalog.storage_id();
                self.fetch_all(&holder, storage_id).await?;
                DiskDone::Fetched(self.catalog.versions())
            }
            DiskTask::Create(identity) => self.create(identity, allocator).await?,
            DiskTask::Retire(obsolete) => {
                self.catalog.retire(&obsolete, &self.row_files)?;
                DiskDone::Nothing
            }
            DiskTask::Append { version, groups } => {
                let bytes = bytes_in(&groups);
                self.row_writer = Some(self.append(version, groups)?);
                DiskDone::Appended { bytes }
            }
            DiskTask::Write(snapshot) => {
                self.stage(snapshot)?;
                self.commit().await?
            }
            DiskTask::Commit => self.commit().await?,
        })
    }

    fn holder(&self) -> Option<Holder> {
        match &self.protection {
            Protection::SecondCopy(holder) => Some(holder.clone()),
            Protection::Unknown | Protection::Parity => None,
        }
    }

    fn report(&self) -> StorageReport {
        StorageReport {
            is_copy_complete: matches!(self.protection, Protection::SecondCopy(_))
                && !self.is_protection_due,
            damaged_files: self.catalog.damaged().count() as u64,
            repaired_files: self.repaired_files,
            must_rewrite_rows: self.catalog.has_damage_in(&self.row_files),
        }
    }

    /// Carries out a task that needs no holder, and gives the error of an unloadable folder as such.
    #[cfg(any(test, fuzzing))]
    pub fn perform(&mut self, task: DiskTask, allocator: &Allocator) -> Result<DiskDone, Error> {
        use std::task::{Context, Poll, Waker};
        self.holder_client.hang_up();
        let running = std::pin::pin!(self.run(task, allocator));
        match running.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(DiskDone::Unloadable(_, error))) => Err(error),
            Poll::Ready(result) => result,
            Poll::Pending => unreachable!("only a holder makes a task wait"),
        }
    }
}
