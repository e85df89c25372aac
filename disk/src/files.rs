//! The storage interface under every reader and writer of checkpoints.
//!
//! A folder on a disk, a prefix in an object store and a simulated disk all implement it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

/// The files in one folder. Creating, renaming or removing a file survives a power cut only after
/// [`sync`](Self::sync).
pub trait Files: Send + Sync {
    /// The folder's path or URL, for messages.
    fn path(&self) -> &Path;
    /// A missing subfolder is empty, and so is any missing folder in an object store.
    fn list(&self) -> io::Result<Listing>;
    /// A folder inside this one. It need not exist until a file is created in it.
    fn subfolder(&self, name: &str) -> Arc<dyn Files>;
    fn open(&self, name: &str) -> io::Result<Arc<dyn StoredFile>>;
    /// Begins a file, in place of any file of that name. On a disk the file appears at once. In an
    /// object store it appears only when it is synced, and then whole.
    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>>;
    /// Only a disk can rename. An object store answers `Unsupported`.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Removes a file or an empty subfolder. A name that does not exist is no error.
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// What a folder holds.
#[derive(Debug, Default)]
pub struct Listing {
    /// The size of each file in bytes, by its name.
    pub files: BTreeMap<String, u64>,
    pub folders: BTreeSet<String>,
}

/// A file that is open for reading. On a local disk, it stays readable after it has been removed.
pub trait StoredFile: Send + Sync {
    /// The file's size in bytes, when it was opened.
    fn size(&self) -> u64;
    /// Reads from `offset` on, and returns the number of bytes read, which is 0 at the end.
    fn read_at(&self, target: &mut [u8], offset: u64) -> io::Result<usize>;
    /// The size of read that makes the best use of this storage. It is a power of two.
    fn request_bytes(&self) -> usize;
}

/// A file that is being written. Its bytes survive a power cut only after `sync`.
pub trait NewFile: Write + Send {
    /// Ends the file. Nothing may be written afterwards.
    fn sync(&mut self) -> io::Result<()>;
}

/// A folder in an object store, in which a small file can be replaced conditionally.
pub trait ObjectFolder: Files {
    /// The same folder as [`subfolder`](Files::subfolder), with its conditional writes.
    fn object_folder(&self, name: &str) -> Arc<dyn ObjectFolder>;
    /// Reads a whole small file, with the tag of its present content. `None` if there is no such file.
    fn read_tagged(&self, name: &str) -> io::Result<Option<(Vec<u8>, ContentTag)>>;
    /// Writes a small file if it still has the `expected` tag or, with `None`, if it does not exist.
    /// Returns the new tag, or `None` if that condition did not hold. A request whose answer was
    /// lost is repeated, so after `None` the file may hold these very bytes.
    fn write_if(
        &self,
        name: &str,
        bytes: &[u8],
        expected: Option<&ContentTag>,
    ) -> io::Result<Option<ContentTag>>;
}

/// Tells one content of an object from any other: its ETag.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContentTag(pub String);
