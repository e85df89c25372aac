//! One shard's checkpoints, which appear whole or not at all, on any file system.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use outrigger_transport::Pool;

use super::format;
use super::{DiskDone, DiskTask};
use crate::Error;
use crate::store::{Snapshot, Store};

const INTACT: &str = "checkpoint";
const DAMAGED: &str = "damaged";
const TEMPORARY: &str = "checkpoint.part";

/// One folder's files. Changes to their names outlive a power cut only after `sync`.
pub trait Files: Send {
    fn names(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str) -> io::Result<Box<dyn Read>>;
    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// Its bytes outlive a power cut only after `sync`.
pub trait NewFile: Write {
    fn sync(&mut self) -> io::Result<()>;
}

pub struct Folder {
    files: Box<dyn Files>,
    /// For messages.
    path: PathBuf,
}

impl Folder {
    pub fn new(files: impl Files + 'static, path: PathBuf) -> Self {
        Self { files: Box::new(files), path }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn perform(&self, task: DiskTask, pool: &Pool) -> Result<DiskDone, Error> {
        match task {
            DiskTask::Open => {
                self.remove(TEMPORARY)?;
                // A process killed between a rename and its sync left a checkpoint that we will list.
                self.files.sync().map_err(Error::disk("sync", &self.path))?;
                let has_job = self.names()?.iter().any(|name| is_checkpoint_name(name));
                if has_job { self.load(u64::MAX, pool) } else { Ok(DiskDone::Blank) }
            }
            DiskTask::Load(version) => self.load(version, pool),
            DiskTask::Create(identity) => {
                let mut store = Store::new(identity, pool)?;
                self.write(store.snapshot()?)?;
                Ok(DiskDone::Loaded { store, checkpoints: [0].into() })
            }
            DiskTask::Write { snapshot, obsolete } => {
                obsolete
                    .into_iter()
                    .try_for_each(|version| self.remove(&file_name(version, INTACT)))?;
                let version = snapshot.progress.version;
                self.write(snapshot).map(|()| DiskDone::Written(version))
            }
        }
    }

    fn names(&self) -> Result<Vec<String>, Error> {
        self.files.names().map_err(Error::disk("list", &self.path))
    }

    fn remove(&self, name: &str) -> Result<(), Error> {
        match self.files.remove(name) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(Error::disk("delete", &self.path.join(name))(cause))
            }
            _ => Ok(()),
        }
    }

    fn write(&self, snapshot: Snapshot) -> Result<(), Error> {
        let name = file_name(snapshot.progress.version, INTACT);
        let write = || {
            let mut file = self.files.create(TEMPORARY)?;
            format::write(snapshot, &mut file)?;
            file.sync()?;
            self.files.rename(TEMPORARY, &name)?;
            self.files.sync()
        };
        write().map_err(|cause| {
            let _ = self.files.remove(TEMPORARY);
            Error::disk("write", &self.path.join(&name))(cause)
        })
    }

    /// Loads the newest intact checkpoint up to `wanted`, or else the newest of all.
    fn load(&self, wanted: u64, pool: &Pool) -> Result<DiskDone, Error> {
        let mut checkpoints: BTreeSet<_> =
            self.names()?.iter().filter_map(|name| version_of(name)).collect();
        while let Some(&version) = checkpoints.range(..=wanted).next_back().or(checkpoints.last()) {
            let name = file_name(version, INTACT);
            let path = self.path.join(&name);
            let file = self.files.open(&name).map_err(Error::disk("open", &path))?;
            let how = match format::read(file, pool) {
                Ok(store) if store.version() == version => {
                    return Ok(DiskDone::Loaded { store, checkpoints });
                }
                Ok(store) => format!("it holds step {}", store.version()),
                Err(error) => error.into_damage(&path)?,
            };
            let aside = file_name(version, DAMAGED);
            self.files.rename(&name, &aside).map_err(Error::disk("rename", &path))?;
            tracing::warn!("{path:?} is damaged ({how}); set it aside as {aside}");
            checkpoints.remove(&version);
        }
        Err(Error::NoIntactCheckpoint { folder: self.path.clone() })
    }
}

/// Whether a file of this name shows that its folder belongs to a job. A damaged one does too.
pub fn is_checkpoint_name(name: &str) -> bool {
    version_in(name, INTACT).or_else(|| version_in(name, DAMAGED)).is_some()
}

/// The version in a checkpoint's name, unless it has been set aside.
pub fn version_of(name: &str) -> Option<u64> {
    version_in(name, INTACT)
}

fn file_name(version: u64, extension: &str) -> String {
    format!("{version:012}.{extension}")
}

fn version_in(name: &str, extension: &str) -> Option<u64> {
    name.split('.').next()?.parse().ok().filter(|&version| name == file_name(version, extension))
}
