//! A shard's folder on a real file system, locked against other processes.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use outrigger_disk::{FolderLock, LockError};
use outrigger_transport::Pool;

use super::direct::{DirectReader, DirectWriter};
use super::files::{Files, NewFile};
use crate::Error;

/// The real implementation of [`Files`]: a shard's folder, which this process has locked so that no
/// other pserver uses it.
pub struct LockedDirectory {
    path: PathBuf,
    _lock: FolderLock,
    /// Once this is set, reads and writes fail, so that a long one does not delay stopping.
    stop: Arc<AtomicBool>,
    pool: Pool,
}

/// An open file whose reads and writes fail once the pserver is stopping.
struct StoppableFile<F> {
    file: F,
    stop: Arc<AtomicBool>,
}

impl LockedDirectory {
    /// Locks the folder, and creates it first if need be. Waits up to `timeout` for the lock of another
    /// host, which may have died.
    pub fn lock(path: &Path, timeout: Duration, stop: Arc<AtomicBool>) -> Result<Self, Error> {
        outrigger_disk::create_folder(path).map_err(Error::disk("create", path))?;
        let lock_path = path.join("lock");
        match FolderLock::take(&lock_path, timeout) {
            Ok(lock) => Ok(Self { path: path.to_owned(), _lock: lock, stop, pool: Pool::new() }),
            Err(LockError::Busy { other_host }) => {
                Err(Error::Locked { folder: path.to_owned(), other_host })
            }
            Err(LockError::Io(cause)) => Err(Error::disk("lock", &lock_path)(cause)),
        }
    }
}

impl Files for LockedDirectory {
    fn names(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Read>> {
        Ok(Box::new(StoppableFile {
            file: DirectReader::new(File::open(self.path.join(name))?, &self.pool)?,
            stop: self.stop.clone(),
        }))
    }

    fn len(&self, name: &str) -> io::Result<u64> {
        Ok(self.path.join(name).metadata()?.len())
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        Ok(Box::new(StoppableFile {
            file: DirectWriter::new(File::create(self.path.join(name))?, &self.pool)?,
            stop: self.stop.clone(),
        }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        outrigger_disk::sync_folder(&self.path)
    }
}

impl<F> StoppableFile<F> {
    /// The file, or an error if the pserver is stopping.
    fn file(&mut self) -> io::Result<&mut F> {
        if self.stop.load(Ordering::Relaxed) {
            Err(io::Error::other("the pserver is stopping"))
        } else {
            Ok(&mut self.file)
        }
    }
}

impl Read for StoppableFile<DirectReader> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.file()?.read(target)
    }
}

impl Write for StoppableFile<DirectWriter> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file()?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for StoppableFile<DirectWriter> {
    fn sync(&mut self) -> io::Result<()> {
        self.file()?.sync()
    }
}
