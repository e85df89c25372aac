//! What checkpoints need of a file system, so that tests can supply one that fails.

use std::io::{self, Read, Write};

/// The file operations that checkpoints need, within one folder. Creating, renaming or removing a
/// file survives a power cut only after `sync`.
pub trait Files: Send {
    fn names(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str) -> io::Result<Box<dyn Read>>;
    fn len(&self, name: &str) -> io::Result<u64>;
    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// A file that is being written. Its bytes survive a power cut only after `sync`.
pub trait NewFile: Write + Send {
    fn sync(&mut self) -> io::Result<()>;
}
