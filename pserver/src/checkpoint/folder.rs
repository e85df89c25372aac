//! One shard's folder: its lock, and checkpoints that appear whole or not at all.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use outrigger_transport::Pool;

use super::format::{self, ReadError};
use super::{DiskDone, DiskTask};
use crate::Error;
use crate::store::{Snapshot, Store};

const EXTENSION: &str = "checkpoint";
const DAMAGED: &str = "damaged";
const TEMPORARY: &str = "checkpoint.part";

pub struct Folder {
    path: PathBuf,
    /// The kernel releases the lock when this closes, however the process ends.
    _lock: File,
    /// Cuts a long read or write short.
    stop: Arc<AtomicBool>,
}

impl Folder {
    /// Creates the folder if need be, and locks it.
    pub fn open(path: PathBuf, stop: Arc<AtomicBool>) -> Result<Self, Error> {
        create_durably(&path).map_err(Error::disk("create", &path))?;
        let lock_path = path.join("lock");
        let lock = File::create(&lock_path).map_err(Error::disk("create", &lock_path))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Error::Locked { folder: path }),
            Err(TryLockError::Error(cause)) => return Err(Error::disk("lock", &lock_path)(cause)),
        }
        // A process killed between a rename and its sync left a checkpoint that we would list.
        sync_folder(&path).map_err(Error::disk("sync", &path))?;
        let _ = fs::remove_file(path.join(TEMPORARY));
        Ok(Self { path, _lock: lock, stop })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether a folder has ever belonged to a job.
    pub fn holds_a_job(path: &Path) -> bool {
        [EXTENSION, DAMAGED]
            .iter()
            .any(|kind| versions(path, kind).is_ok_and(|found| !found.is_empty()))
    }

    pub fn perform(&self, task: DiskTask, pool: &Pool) -> Result<DiskDone, Error> {
        match task {
            DiskTask::Open
                if versions(&self.path, EXTENSION)?.is_empty()
                    && !Self::holds_a_job(&self.path) =>
            {
                Ok(DiskDone::Blank)
            }
            DiskTask::Open => self.load(u64::MAX, pool),
            DiskTask::Load(version) => self.load(version, pool),
            DiskTask::Create(identity) => {
                let store = Store::new(identity, pool)?;
                self.write(store.snapshot())?;
                Ok(DiskDone::Loaded { store, checkpoints: [0].into() })
            }
            DiskTask::Write { snapshot, obsolete } => {
                for path in obsolete.into_iter().map(|version| self.file(version)) {
                    match fs::remove_file(&path) {
                        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                            return Err(Error::disk("delete", &path)(cause));
                        }
                        _ => {}
                    }
                }
                let version = snapshot.progress.version;
                self.write(snapshot).map(|()| DiskDone::Written(version))
            }
        }
    }

    fn file(&self, version: u64) -> PathBuf {
        self.path.join(format!("{version:012}.{EXTENSION}"))
    }

    fn write(&self, snapshot: Snapshot) -> Result<(), Error> {
        let (temporary, path) = (self.path.join(TEMPORARY), self.file(snapshot.progress.version));
        let write = || {
            let file = File::create(&temporary)?;
            format::write(snapshot, Stoppable { file: &file, stop: &self.stop })?;
            file.sync_all()?;
            fs::rename(&temporary, &path)?;
            sync_folder(&self.path)
        };
        write().map_err(|cause| {
            let _ = fs::remove_file(&temporary);
            Error::disk("write", &path)(cause)
        })
    }

    /// Loads the newest intact checkpoint up to `wanted`, or else the newest of all.
    fn load(&self, wanted: u64, pool: &Pool) -> Result<DiskDone, Error> {
        let mut checkpoints = versions(&self.path, EXTENSION)?;
        while let Some(&version) = checkpoints.range(..=wanted).next_back().or(checkpoints.last()) {
            let path = self.file(version);
            let file = File::open(&path).map_err(Error::disk("open", &path))?;
            let how = match format::read(Stoppable { file: &file, stop: &self.stop }, pool) {
                Ok(store) if store.version() == version => {
                    return Ok(DiskDone::Loaded { store, checkpoints });
                }
                Ok(store) => format!("it holds step {}", store.version()),
                Err(ReadError::Damaged(how)) => how,
                Err(ReadError::NewerFormat(found)) => {
                    return Err(Error::NewerFormat { path, found });
                }
                Err(ReadError::Io(cause)) => return Err(Error::disk("read", &path)(cause)),
                Err(ReadError::Other(error)) => return Err(error),
            };
            let aside = path.with_extension(DAMAGED);
            fs::rename(&path, &aside).map_err(Error::disk("rename", &path))?;
            tracing::warn!("{path:?} is damaged ({how}); set it aside as {aside:?}");
            checkpoints.remove(&version);
        }
        Err(Error::NoIntactCheckpoint { folder: self.path.clone() })
    }
}

fn versions(folder: &Path, extension: &str) -> Result<BTreeSet<u64>, Error> {
    let mut versions = BTreeSet::new();
    for entry in fs::read_dir(folder).map_err(Error::disk("list", folder))? {
        let name = entry.map_err(Error::disk("list", folder))?.file_name();
        let version = name.to_str().and_then(|name| name.split('.').next()?.parse::<u64>().ok());
        versions.extend(version.filter(|version| name == *format!("{version:012}.{extension}")));
    }
    Ok(versions)
}

fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(if path.as_os_str().is_empty() { Path::new(".") } else { path })?.sync_all()
}

/// A checkpoint survives a power cut only if every new folder above it does.
fn create_durably(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.exists()).collect();
    fs::create_dir_all(path)?;
    missing.into_iter().filter_map(Path::parent).try_for_each(sync_folder)
}

struct Stoppable<'a> {
    file: &'a File,
    stop: &'a AtomicBool,
}

impl Stoppable<'_> {
    fn check(&self) -> io::Result<()> {
        if self.stop.load(Ordering::Relaxed) {
            Err(io::Error::other("the pserver is stopping"))
        } else {
            Ok(())
        }
    }
}

impl Read for Stoppable<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.check().and_then(|()| self.file.read(target))
    }
}

impl Write for Stoppable<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.check().and_then(|()| self.file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
