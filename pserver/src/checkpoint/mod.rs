//! Checkpoints: the tasks that a shard gives its disk, and the folder that carries them out.

pub mod blocks;
mod direct;
mod directory;
mod file_reader;
mod folder;
mod format;
mod groups;
mod load;
mod names;
mod read_ahead;
mod reader;
mod row_file;
mod row_loader;
#[cfg(test)]
mod tests;

pub use directory::Directory;
pub use file_reader::FileReader;
pub use folder::{CheckpointFolder, DiskDone, DiskTask};
pub use names::is_checkpoint_name;
pub use reader::{Checkpoint, ColumnMap, ColumnSource, WarmStart, WarmStartPart};
