//! Checkpoints: the tasks that a shard gives its disk, and the folder that carries them out.

pub mod blocks;
mod direct;
mod directory;
mod folder;
pub mod format;
mod reader;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use directory::Directory;
pub use folder::{Files, Folder, NewFile, is_checkpoint_name};
pub use reader::Checkpoint;

use crate::store::{Identity, Snapshot, Store};

/// Carried out one at a time, in order, away from the shard's thread.
pub enum DiskTask {
    /// Load the newest checkpoint, if the folder has a job.
    Open,
    /// Make version 0, and write it.
    Create(Arc<Identity>),
    /// Load this checkpoint, or another if it is damaged.
    Load(u64),
    /// Delete the obsolete checkpoints, and write a new one.
    Write { snapshot: Snapshot, obsolete: Vec<u64> },
}

pub enum DiskDone {
    Blank,
    Loaded { store: Store, checkpoints: BTreeSet<u64> },
    Written(u64),
}
