//! One shard's checkpoints, which appear whole or not at all, on any file system.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::blocks::BlockReader;
use super::files::Files;
use super::row_file::RowWriter;
use super::{format, load, names};
use crate::Error;
use crate::store::{Allocator, CopiedGroups, SavedRows, ShardIdentity, Snapshot, Store, bytes_in};
use crate::wire::RowFile;

/// Carried out one at a time, in order, away from the shard's thread.
pub enum DiskTask {
    /// Load the newest checkpoint, if the folder has a job.
    Open,
    /// Make version 0, and write it.
    Create(Arc<ShardIdentity>),
    /// Load this checkpoint, or another if it is damaged.
    Load(u64),
    /// Delete these checkpoints, and the row files that no other needs. It begins each write.
    Retire(Vec<u64>),
    /// Add rows to the row file of the checkpoint that is being written.
    Append { version: u64, groups: CopiedGroups },
    /// Finish that file, if there is one, and write the checkpoint.
    Write(Snapshot),
}

pub enum DiskDone {
    Blank,
    Loaded { store: Store, checkpoints: BTreeSet<u64> },
    Retired,
    Appended { bytes: usize },
    Written(u64),
}

pub struct CheckpointFolder {
    files: Box<dyn Files>,
    /// For messages.
    path: PathBuf,
    /// Those of the checkpoint that was last loaded or written, oldest first. The next builds on them.
    row_files: Vec<RowFile>,
    row_writer: Option<RowWriter>,
}

impl CheckpointFolder {
    pub fn new(files: impl Files + 'static, path: PathBuf) -> Self {
        Self { files: Box::new(files), path, row_files: Vec::new(), row_writer: None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// After an error, the caller must give no further task: a row file may have lost rows.
    pub fn perform(&mut self, task: DiskTask, allocator: &Allocator) -> Result<DiskDone, Error> {
        match task {
            DiskTask::Open => {
                self.remove(names::TEMPORARY)?;
                // A process killed between a rename and its sync left a checkpoint that we will list.
                self.sync()?;
                let has_job = self.names()?.iter().any(|name| names::is_checkpoint_name(name));
                if has_job { self.load(u64::MAX, allocator) } else { Ok(DiskDone::Blank) }
            }
            DiskTask::Load(version) => self.load(version, allocator),
            DiskTask::Create(identity) => {
                let mut store = Store::new(identity, allocator)?;
                self.write(store.snapshot()?)?;
                Ok(DiskDone::Loaded { store, checkpoints: [0].into() })
            }
            DiskTask::Retire(obsolete) => self.retire(obsolete).map(|()| DiskDone::Retired),
            DiskTask::Append { version, groups } => {
                let bytes = bytes_in(&groups);
                self.row_writer = Some(self.append(version, groups)?);
                Ok(DiskDone::Appended { bytes })
            }
            DiskTask::Write(snapshot) => {
                let version = snapshot.progress.version;
                self.write(snapshot).map(|()| DiskDone::Written(version))
            }
        }
    }

    fn names(&self) -> Result<Vec<String>, Error> {
        self.files.names().map_err(Error::disk("list", &self.path))
    }

    fn sync(&self) -> Result<(), Error> {
        self.files.sync().map_err(Error::disk("sync", &self.path))
    }

    fn remove(&self, name: &str) -> Result<(), Error> {
        match self.files.remove(name) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(Error::disk("delete", &self.path.join(name))(cause))
            }
            _ => Ok(()),
        }
    }

    fn retire(&self, obsolete: Vec<u64>) -> Result<(), Error> {
        obsolete.into_iter().try_for_each(|version| self.remove(&names::checkpoint(version)))?;
        let names = self.names()?;
        let mut unused: BTreeSet<_> = names.iter().filter(|it| names::is_row_file(it)).collect();
        for file in &self.row_files {
            unused.remove(&names::row_file(file));
        }
        for version in names.iter().filter_map(|name| names::version_of(name)) {
            if unused.is_empty() {
                return Ok(());
            }
            // What a damaged checkpoint needs is not known. It will be retired soon.
            let Some(needed) = self.row_files_of(version) else { return Ok(()) };
            unused.retain(|name| !needed.contains(name));
        }
        if !unused.is_empty() {
            // Or a power cut could bring a checkpoint back without its rows.
            self.sync()?;
        }
        unused.into_iter().try_for_each(|name| self.remove(name))
    }

    fn row_files_of(&self, version: u64) -> Option<Vec<String>> {
        let mut blocks = BlockReader::new(self.files.open(&names::checkpoint(version)).ok()?);
        Some(format::read_head(&mut blocks).ok()?.row_files.iter().map(names::row_file).collect())
    }

    fn append(&mut self, version: u64, groups: CopiedGroups) -> Result<RowWriter, Error> {
        let mut writer = match self.row_writer.take() {
            Some(writer) => writer,
            None => {
                let (taken, mut file) = (self.names()?, RowFile { version, ..RowFile::default() });
                while taken.contains(&names::row_file(&file)) {
                    file.number += 1;
                }
                let name = &names::row_file(&file);
                let begun = self.files.create(name).and_then(|sink| RowWriter::begin(file, sink));
                begun.map_err(self.failure(name, name))?
            }
        };
        assert_eq!(writer.file.version, version, "an earlier row file was left unfinished");
        let name = &names::row_file(&writer.file);
        writer.append(groups).map_err(self.failure(name, name)).map(|()| writer)
    }

    fn write(&mut self, snapshot: Snapshot) -> Result<(), Error> {
        let version = snapshot.progress.version;
        match snapshot.rows {
            SavedRows::Inline(_) => {
                assert!(self.row_writer.is_none(), "a checkpoint with inline rows has a row file");
                self.row_files.clear();
            }
            SavedRows::InFiles(count) => {
                let writer = self.append(version, Vec::new())?;
                let name = &names::row_file(&writer.file);
                let file = writer.finish().map_err(self.failure(name, name))?;
                // Its name must last if the checkpoint's does.
                self.sync()?;
                self.row_files.push(file);
                self.row_files.drain(..self.row_files.len().saturating_sub(count));
            }
        }
        let name = names::checkpoint(version);
        let write = || {
            let mut file = self.files.create(names::TEMPORARY)?;
            format::write(snapshot, &self.row_files, &mut file)?;
            file.sync()?;
            self.files.rename(names::TEMPORARY, &name)?;
            self.files.sync()
        };
        write().map_err(self.failure(&name, names::TEMPORARY))
    }

    /// Removes what was written of a file, since the disk may be full.
    fn failure(&self, name: &str, partial: &str) -> impl FnOnce(io::Error) -> Error {
        move |cause| {
            let _ = self.files.remove(partial);
            Error::disk("write", &self.path.join(name))(cause)
        }
    }

    /// Loads the newest intact checkpoint up to `wanted`, or else the newest of all.
    ///
    /// Damaged ones are set aside only then. With none intact, restoring one file may mend them all.
    fn load(&mut self, wanted: u64, allocator: &Allocator) -> Result<DiskDone, Error> {
        let mut checkpoints: BTreeSet<_> =
            self.names()?.iter().filter_map(|name| names::version_of(name)).collect();
        let mut lost = Vec::<(u64, String)>::new();
        while let Some(&version) = checkpoints.range(..=wanted).next_back().or(checkpoints.last()) {
            let file_error = match load::load(&*self.files, version, allocator) {
                Ok((store, row_files)) => {
                    self.row_files = row_files;
                    lost.iter()
                        .try_for_each(|(version, damage)| self.set_aside(*version, damage))?;
                    return Ok(DiskDone::Loaded { store, checkpoints });
                }
                Err(file_error) => file_error,
            };
            let needs_it = |&other: &u64| {
                other == version
                    || self.row_files_of(other).is_some_and(|it| it.contains(&file_error.name))
            };
            let affected: Vec<_> = checkpoints.extract_if(.., needs_it).collect();
            let damage = file_error.into_damage(&self.path)?;
            lost.extend(affected.into_iter().map(|version| (version, damage.clone())));
        }
        let mut damages: Vec<_> = lost.into_iter().map(|(_, damage)| damage).collect();
        damages.dedup();
        Err(Error::no_intact_checkpoint(&self.path, &damages))
    }

    fn set_aside(&self, version: u64, damage: &str) -> Result<(), Error> {
        let (name, aside) = (names::checkpoint(version), names::set_aside(version));
        self.files.rename(&name, &aside).map_err(Error::disk("rename", &self.path.join(&name)))?;
        tracing::warn!("{damage}; set the checkpoint of step {version} aside as {aside}");
        Ok(())
    }
}
