//! What checkpoints need of a file system, so that tests can supply one that fails.

use std::io::{self, Read, Write};

/// One folder's files. Changes to their names outlive a power cut only after `sync`.
pub trait Files: Send {
    fn names(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str) -> io::Result<Box<dyn Read>>;
    fn len(&self, name: &str) -> io::Result<u64>;
    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// Its bytes outlive a power cut only after `sync`.
pub trait NewFile: Write + Send {
    fn sync(&mut self) -> io::Result<()>;
}
