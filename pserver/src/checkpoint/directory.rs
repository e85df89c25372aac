//! A folder on a real file system: a shard's own, which it locks, or one that is only read.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use outrigger_disk::{Files, FolderLock, Listing, LockError, NewFile, StoredFile};
use outrigger_transport::Pool;

use super::direct::{DirectWriter, DiskFile};
use crate::Error;

/// The implementation of [`Files`] on a disk.
#[derive(Clone)]
pub struct Directory {
    path: PathBuf,
    /// Keeps other pservers out, until this and all its subfolders have been dropped.
    _lock: Option<Arc<FolderLock>>,
    bypasses_cache: bool,
    /// How many levels below the first folder this is. A subfolder is created with its first file,
    /// and counts as empty until then.
    depth: usize,
    pool: Pool,
}

impl Directory {
    /// A folder that is only read, perhaps beside a running job.
    pub fn unlocked(path: &Path) -> Self {
        let (path, pool) = (path.to_owned(), Pool::new());
        Self { path, _lock: None, bypasses_cache: false, depth: 0, pool }
    }

    /// Another pserver's folder, whose files are read once and past the page cache.
    pub fn of_other_pserver(path: &Path) -> Self {
        Self { bypasses_cache: true, ..Self::unlocked(path) }
    }

    /// The file whose lock stands for the folder's.
    pub fn lock_path(folder: &Path) -> PathBuf {
        folder.join("lock")
    }

    /// Locks the folder, and creates it first if need be. Waits up to `timeout` for the lock of another
    /// host, which may have died.
    pub fn lock(path: &Path, timeout: Duration) -> Result<Self, Error> {
        outrigger_disk::create_folder(path).map_err(Error::disk("create", path))?;
        let lock_path = Self::lock_path(path);
        match FolderLock::take(&lock_path, timeout) {
            Ok(lock) => Ok(Self {
                _lock: Some(Arc::new(lock)),
                bypasses_cache: true,
                ..Self::unlocked(path)
            }),
            Err(LockError::Busy { other_host }) => {
                Err(Error::Locked { folder: path.to_owned(), other_host })
            }
            Err(LockError::Io(cause)) => Err(Error::disk("lock", &lock_path)(cause)),
        }
    }

    fn is_unmade(&self) -> bool {
        self.depth > 0 && self.path.try_exists().is_ok_and(|exists| !exists)
    }

    /// Creates this subfolder and those above it. A first folder that has vanished took its lock
    /// along, so that one is not made again.
    fn make(&self) -> io::Result<()> {
        for folder in Vec::from_iter(self.path.ancestors().take(self.depth)).into_iter().rev() {
            match fs::create_dir(folder) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                // Another thread may have made the folder, and not synced it yet.
                _ => outrigger_disk::sync_folder(folder.parent().expect("it is a subfolder"))?,
            }
        }
        Ok(())
    }
}

impl Files for Directory {
    fn path(&self) -> &Path {
        &self.path
    }

    fn list(&self) -> io::Result<Listing> {
        let mut listing = Listing::default();
        if self.is_unmade() {
            return Ok(listing);
        }
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            // This follows links. It fails for a file that another thread has just removed.
            match entry.path().metadata() {
                Ok(metadata) if metadata.is_dir() => drop(listing.folders.insert(name)),
                Ok(metadata) => drop(listing.files.insert(name, metadata.len())),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                // Opening the file will tell what is wrong with it.
                Err(_) => drop(listing.files.insert(name, 0)),
            }
        }
        Ok(listing)
    }

    fn subfolder(&self, name: &str) -> Arc<dyn Files> {
        Arc::new(Self { path: self.path.join(name), depth: self.depth + 1, ..self.clone() })
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn StoredFile>> {
        Ok(Arc::new(DiskFile::new(File::open(self.path.join(name))?, self.bypasses_cache)?))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        if self.is_unmade() {
            self.make()?;
        }
        Ok(Box::new(DirectWriter::new(File::create(self.path.join(name))?, &self.pool)?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let path = self.path.join(name);
        match if path.is_dir() { fs::remove_dir(path) } else { fs::remove_file(path) } {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    fn sync(&self) -> io::Result<()> {
        if self.is_unmade() { Ok(()) } else { outrigger_disk::sync_folder(&self.path) }
    }
}
