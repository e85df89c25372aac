//! One shard's checkpoints, which appear whole or not at all, on any file system.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use outrigger_disk::Files;

use super::blocks::BlockReader;
use super::file_reader::FileReader;
use super::row_file::RowWriter;
use super::{format, load, names};
use crate::Error;
use crate::store::{Allocator, CopiedGroups, SavedRows, ShardIdentity, Snapshot, Store, bytes_in};
use crate::wire::RowFile;

/// A piece of disk work that a shard asks for. Tasks are carried out one at a time, in order, away
/// from the shard's thread.
pub enum DiskTask {
    /// Load the newest checkpoint, if the folder has a job.
    Open,
    /// Make version 0, and write it.
    Create(Arc<ShardIdentity>),
    /// Load the checkpoint of this version, or another checkpoint if that one is damaged.
    Load(u64),
    /// Return this store to the checkpoint of this version, to which its undo log leads. If
    /// that fails, do as for `Load`.
    Revert { version: u64, store: Store },
    /// Delete the checkpoints of these versions, and the row files that no other checkpoint needs.
    /// This is the first task of writing each checkpoint.
    Retire(Vec<u64>),
    /// Add rows to the row file of the checkpoint that is being written.
    Append { version: u64, groups: CopiedGroups },
    /// Finish the row file, if there is one, and write the checkpoint's own file.
    Write(Snapshot),
}

/// The result of a [`DiskTask`] that succeeded.
#[allow(clippy::large_enum_variant, reason = "there is one for each disk task")]
pub enum DiskDone {
    /// `Open` found no job in the folder.
    Blank,
    /// `Open`, `Create`, `Load` or `Revert` gave this store. `checkpoints` has the versions that
    /// the folder holds.
    Loaded { store: Store, checkpoints: BTreeSet<u64> },
    /// `Retire` deleted the obsolete files.
    Retired,
    /// `Append` wrote this many bytes of rows.
    Appended { bytes: usize },
    /// `Write` made the checkpoint of this version durable.
    Written(u64),
}

/// Carries out a shard's [`DiskTask`]s: it writes, loads and deletes the checkpoints in the shard's
/// folder.
pub struct CheckpointFolder {
    files: Arc<dyn Files>,
    /// The folder's path, which is used only in messages.
    path: PathBuf,
    /// The row files of the checkpoint that was last loaded or written, oldest first. The next
    /// checkpoint builds on them.
    row_files: Vec<RowFile>,
    /// What `row_files` was before the last checkpoint was written. A revert may return to it.
    previous_row_files: Vec<RowFile>,
    /// The row file of the checkpoint that is being written, once it has been started.
    row_writer: Option<RowWriter>,
}

impl CheckpointFolder {
    pub fn new(files: Arc<dyn Files>) -> Self {
        Self {
            path: files.path().to_owned(),
            files,
            row_files: Vec::new(),
            previous_row_files: Vec::new(),
            row_writer: None,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// After an error, the caller must give no further task: a row file may have lost rows.
    pub fn perform(&mut self, task: DiskTask, allocator: &Allocator) -> Result<DiskDone, Error> {
        match task {
            DiskTask::Open => {
                self.remove(names::TEMPORARY)?;
                // A process that was killed between a rename and its sync left a checkpoint that is
                // not durable yet. Make it durable before it is reported.
                self.sync()?;
                let has_job = self.names()?.iter().any(|name| names::is_checkpoint_name(name));
                if has_job { self.load(u64::MAX, allocator) } else { Ok(DiskDone::Blank) }
            }
            DiskTask::Load(version) => self.load(version, allocator),
            DiskTask::Revert { version, store } => {
                let recent_row_files = [&self.row_files[..], &self.previous_row_files];
                match load::revert(&*self.files, version, store, recent_row_files) {
                    Ok((store, row_files)) => {
                        self.row_files = row_files;
                        Ok(DiskDone::Loaded { store, checkpoints: self.versions()? })
                    }
                    Err(_) => self.load(version, allocator),
                }
            }
            DiskTask::Create(identity) => {
                let mut store = Store::new(identity, allocator)?;
                self.write(store.snapshot()?)?;
                Ok(DiskDone::Loaded { store, checkpoints: [0].into() })
            }
            DiskTask::Retire(obsolete) => {
                self.retire(obsolete)?;
                Ok(DiskDone::Retired)
            }
            DiskTask::Append { version, groups } => {
                let bytes = bytes_in(&groups);
                self.row_writer = Some(self.append(version, groups)?);
                Ok(DiskDone::Appended { bytes })
            }
            DiskTask::Write(snapshot) => {
                let version = snapshot.progress.version;
                self.write(snapshot)?;
                Ok(DiskDone::Written(version))
            }
        }
    }

    fn names(&self) -> Result<Vec<String>, Error> {
        let listing = self.files.list().map_err(Error::disk("list", &self.path))?;
        Ok(listing.files.into_keys().collect())
    }

    /// The versions of the checkpoints in the folder.
    fn versions(&self) -> Result<BTreeSet<u64>, Error> {
        Ok(self.names()?.iter().filter_map(|name| names::version_of(name)).collect())
    }

    fn sync(&self) -> Result<(), Error> {
        self.files.sync().map_err(Error::disk("sync", &self.path))
    }

    /// Removes a file, if it exists.
    fn remove(&self, name: &str) -> Result<(), Error> {
        self.files.remove(name).map_err(Error::disk("delete", &self.path.join(name)))
    }

    /// Deletes the `obsolete` checkpoints, and then the row files that no checkpoint needs.
    fn retire(&self, obsolete: Vec<u64>) -> Result<(), Error> {
        for version in obsolete {
            self.remove(&names::checkpoint(version))?;
        }
        let names = self.names()?;
        let mut unused: BTreeSet<_> =
            names.iter().filter(|name| names::is_row_file(name)).collect();
        for file in &self.row_files {
            unused.remove(&names::row_file(file));
        }
        for version in names.iter().filter_map(|name| names::version_of(name)) {
            if unused.is_empty() {
                return Ok(());
            }
            // A damaged checkpoint may need any row file, so keep them all until it is retired.
            let Some(needed) = self.row_files_of(version) else { return Ok(()) };
            unused.retain(|name| !needed.contains(name));
        }
        if !unused.is_empty() {
            // Make the checkpoints' removal durable first. Otherwise a power cut could bring a
            // checkpoint back without its row files.
            self.sync()?;
        }
        unused.into_iter().try_for_each(|name| self.remove(name))
    }

    /// The names of the row files that a checkpoint needs. `None` if its header cannot be read.
    fn row_files_of(&self, version: u64) -> Option<Vec<String>> {
        let file = FileReader::open(&*self.files, &names::checkpoint(version)).ok()?;
        let mut blocks = BlockReader::new(file);
        let header = format::read_header(&mut blocks).ok()?;
        Some(header.row_files.iter().map(names::row_file).collect())
    }

    /// Adds rows to the row file of `version`, which is created if need be. Takes the writer out of
    /// `self` and returns it, so that a failure drops it.
    fn append(&mut self, version: u64, groups: CopiedGroups) -> Result<RowWriter, Error> {
        let mut writer = match self.row_writer.take() {
            Some(writer) => writer,
            None => {
                let existing_names = self.names()?;
                let mut file = RowFile { version, ..RowFile::default() };
                while existing_names.contains(&names::row_file(&file)) {
                    file.number += 1;
                }
                let name = &names::row_file(&file);
                let new_writer =
                    self.files.create(name).and_then(|sink| RowWriter::begin(file, sink));
                new_writer.map_err(self.write_error(name, name))?
            }
        };
        assert_eq!(writer.file.version, version, "an earlier row file was left unfinished");
        let name = &names::row_file(&writer.file);
        writer.append(groups).map_err(self.write_error(name, name))?;
        Ok(writer)
    }

    /// Finishes the row file, if any, and then writes the checkpoint's own file under a temporary
    /// name, syncs it and renames it.
    fn write(&mut self, snapshot: Snapshot) -> Result<(), Error> {
        let version = snapshot.progress.version;
        self.previous_row_files.clone_from(&self.row_files);
        match snapshot.rows {
            SavedRows::Inline(_) => {
                assert!(self.row_writer.is_none(), "a checkpoint with inline rows has a row file");
                self.row_files.clear();
            }
            SavedRows::InFiles(count) => {
                let writer = self.append(version, Vec::new())?;
                let name = &names::row_file(&writer.file);
                let file = writer.finish().map_err(self.write_error(name, name))?;
                // The row file's name must be durable before the checkpoint's name is.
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
        write().map_err(self.write_error(&name, names::TEMPORARY))
    }

    /// Returns a function that turns a failure to write `name` into an error. The function first
    /// removes the partly written file `partial`, since the disk may be full.
    fn write_error(&self, name: &str, partial: &str) -> impl FnOnce(io::Error) -> Error {
        move |cause| {
            let _ = self.files.remove(partial);
            Error::disk("write", &self.path.join(name))(cause)
        }
    }

    /// Loads the newest intact checkpoint up to `wanted`, or else the newest of all.
    ///
    /// Damaged checkpoints are set aside only once an intact one has been loaded. If none is
    /// intact, all stay in place, since restoring one row file may mend them all.
    fn load(&mut self, wanted: u64, allocator: &Allocator) -> Result<DiskDone, Error> {
        let mut checkpoints = self.versions()?;
        // The versions that cannot be loaded, each with a description of the damage.
        let mut unloadable = Vec::<(u64, String)>::new();
        while let Some(&version) = checkpoints.range(..=wanted).next_back().or(checkpoints.last()) {
            let file_error = match load::load(&*self.files, version, allocator) {
                Ok((store, row_files)) => {
                    self.row_files = row_files;
                    for (version, damage) in &unloadable {
                        self.set_aside(*version, damage)?;
                    }
                    return Ok(DiskDone::Loaded { store, checkpoints });
                }
                Err(file_error) => file_error,
            };
            // The damaged file also ruins every other checkpoint that needs it.
            let is_affected = |&other: &u64| {
                other == version
                    || self
                        .row_files_of(other)
                        .is_some_and(|needed| needed.contains(&file_error.name))
            };
            let affected: Vec<_> = checkpoints.extract_if(.., is_affected).collect();
            let damage = file_error.into_damage(&self.path)?;
            unloadable.extend(affected.into_iter().map(|version| (version, damage.clone())));
        }
        let mut damages: Vec<_> = unloadable.into_iter().map(|(_, damage)| damage).collect();
        damages.dedup();
        Err(Error::no_intact_checkpoint(&self.path, &damages))
    }

    /// Renames a damaged checkpoint, so that it is kept but never loaded.
    fn set_aside(&self, version: u64, damage: &str) -> Result<(), Error> {
        let (name, new_name) = (names::checkpoint(version), names::set_aside(version));
        self.files
            .rename(&name, &new_name)
            .map_err(Error::disk("rename", &self.path.join(&name)))?;
        tracing::warn!("{damage}; set the checkpoint of step {version} aside as {new_name}");
        Ok(())
    }
}
