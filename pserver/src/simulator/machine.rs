//! The host of one simulated shard, with the records by which the simulator checks its disk.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use outrigger_disk::Files;

use super::disk::Disk;
use super::memory::MemoryPressure;
use crate::checkpoint::names;
use crate::generation::Generation;
use crate::storage::{CheckpointFolder, DiskDone, DiskTask, VisibleFolders};
use crate::store::{Allocator, Store};

/// The disk and the records that outlive a shard's processes.
pub struct Machine {
    pub disk: Disk,
    /// The generation that a shard here has last loaded.
    pub generation: Generation,
    /// The checkpoints that a shard here has been told are safe, and has not given up.
    pub durable_checkpoints: BTreeSet<u64>,
    /// The highest version that a shard here has reached.
    pub furthest_version: u64,
    /// Whether a row file was deleted while a later checkpoint built on others.
    pub has_compacted: bool,
    /// Whether a fault has damaged or taken any of the disk's files.
    pub has_lost_files: bool,
    /// The latest shortage of memory, and when it ends.
    pub memory_shortage: Option<(MemoryPressure, Instant)>,
}

/// Loads the newest intact checkpoint up to `version`, if there is one.
pub fn load(files: Arc<dyn Files>, version: u64) -> Option<Store> {
    let mut folder = CheckpointFolder::new(VisibleFolders::alone(files), Default::default(), 0);
    match folder.perform(DiskTask::Load(version), &Allocator::default()) {
        Ok(DiskDone::Loaded { store, .. }) => Some(store),
        _ => None,
    }
}

impl Machine {
    /// `number` must differ from that of every other machine.
    pub fn new(number: usize) -> Self {
        Self {
            disk: Disk::new(format!("disk-{number}").as_ref()),
            generation: Generation::FIRST,
            durable_checkpoints: BTreeSet::new(),
            furthest_version: 0,
            has_compacted: false,
            has_lost_files: false,
            memory_shortage: None,
        }
    }

    pub fn lose_disk(&mut self) {
        (self.disk, self.has_lost_files) = (Disk::new(self.disk.path()), true);
    }

    /// Forgets what the shards here have done, since the next one may be another shard.
    pub fn forget_records(&mut self) {
        self.durable_checkpoints.clear();
        self.furthest_version = 0;
    }

    /// The shard's own folder as it is now. Changing it does not change the disk.
    pub fn own_folder(&self) -> Arc<dyn Files> {
        self.generation.folder_in(&(Arc::new(self.disk.copy()) as Arc<dyn Files>))
    }

    /// As [`own_folder`](Self::own_folder), for the second copy of another shard.
    pub fn copy_of(&self, shard: usize) -> Arc<dyn Files> {
        self.own_folder().subfolder(&names::copy_folder(shard as u32))
    }

    pub fn memory_pressure(&self, now: Instant) -> MemoryPressure {
        match self.memory_shortage {
            Some((pressure, until)) if now < until => pressure,
            _ => MemoryPressure::None,
        }
    }

    /// Records what a shard gives up by beginning this task.
    pub fn note_task(&mut self, task: &DiskTask) {
        match task {
            DiskTask::Retire(obsolete) => {
                self.durable_checkpoints.retain(|version| !obsolete.contains(version));
            }
            DiskTask::Reshard(_) => self.forget_records(),
            DiskTask::Create(_) => {
                assert!(self.durable_checkpoints.is_empty(), "a shard began again from nothing");
            }
            _ => {}
        }
    }

    /// Records which checkpoints the disk has told the shard are safe.
    pub fn note_disk_done(&mut self, done: &DiskDone) {
        match done {
            DiskDone::Written(version) => {
                self.durable_checkpoints.insert(*version);
            }
            DiskDone::Loaded { checkpoints, store } => {
                self.generation = store.identity.generation;
                self.durable_checkpoints.clone_from(checkpoints);
            }
            DiskDone::Fetched(checkpoints) => self.durable_checkpoints.clone_from(checkpoints),
            DiskDone::Blank => assert!(
                self.durable_checkpoints.is_empty() || self.has_lost_files,
                "a shard has lost its checkpoints"
            ),
            _ => {}
        }
    }
}
