//! Checkpoints: the tasks that a shard gives its disk, and the folder that carries them out.

pub mod blocks;
mod direct;
mod directory;
mod files;
mod folder;
mod format;
mod groups;
mod load;
mod names;
mod reader;
mod row_file;
#[cfg(test)]
mod tests;

pub use directory::Directory;
#[cfg(any(test, fuzzing))]
pub use files::{Files, NewFile};
pub use folder::{DiskDone, DiskTask, Folder};
pub use names::is_checkpoint_name;
pub use reader::{Carried, Checkpoint, ColumnMap, ColumnSource, WarmStart};
