//! The formats of the files in a shard's folder, and how they are written and read.

pub mod blocks;
pub mod checker;
mod direct;
mod directory;
mod file_reader;
pub mod format;
pub mod groups;
pub mod load;
pub mod names;
pub mod parity;
pub mod read_ahead;
mod reader;
pub mod redundant;
pub mod row_file;
mod row_loader;
pub mod search;
#[cfg(test)]
pub mod tests;

pub use directory::Directory;
pub use file_reader::FileReader;
pub use reader::{
    Checkpoint, CheckpointFollower, CheckpointListing, ColumnMap, ColumnSource, LoadedCheckpoint,
    WarmStart, WarmStartPart,
};
