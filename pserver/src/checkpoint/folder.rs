//! One shard's checkpoints, which appear whole or not at all, on any file system.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use super::blocks::BlockReader;
use super::row_file::RowWriter;
use super::{DiskDone, DiskTask, format, load, names};
use crate::Error;
use crate::store::{Groups, SavedRows, Snapshot, Space, Store};
use crate::wire::RowFile;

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

pub struct Folder {
    files: Box<dyn Files>,
    /// For messages.
    path: PathBuf,
    /// Those of the checkpoint that was last loaded or written, oldest first. The next builds on them.
    row_files: Vec<RowFile>,
    row_writer: Option<RowWriter>,
}

impl Folder {
    pub fn new(files: impl Files + 'static, path: PathBuf) -> Self {
        Self { files: Box::new(files), path, row_files: Vec::new(), row_writer: None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn perform(&mut self, task: DiskTask, space: &Space) -> Result<DiskDone, Error> {
        match task {
            DiskTask::Open => {
                self.remove(names::TEMPORARY)?;
                // A process killed between a rename and its sync left a checkpoint that we will list.
                self.sync()?;
                let has_job = self.names()?.iter().any(|name| names::is_checkpoint_name(name));
                if has_job { self.load(u64::MAX, space) } else { Ok(DiskDone::Blank) }
            }
            DiskTask::Load(version) => self.load(version, space),
            DiskTask::Create(identity) => {
                let mut store = Store::new(identity, space)?;
                self.write(store.snapshot()?)?;
                Ok(DiskDone::Loaded { store, checkpoints: [0].into() })
            }
            DiskTask::Retire(obsolete) => self.retire(obsolete).map(|()| DiskDone::Retired),
            DiskTask::Append { version, groups } => {
                let bytes = groups.iter().map(|(_, group)| group.rows.len()).sum();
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

    fn append(&mut self, version: u64, groups: Groups) -> Result<RowWriter, Error> {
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
        let name = &names::row_file(&writer.file);
        writer.append(groups).map_err(self.failure(name, name)).map(|()| writer)
    }

    fn write(&mut self, snapshot: Snapshot) -> Result<(), Error> {
        let version = snapshot.progress.version;
        match snapshot.rows {
            SavedRows::Inline(_) => self.row_files.clear(),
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
    fn load(&mut self, wanted: u64, space: &Space) -> Result<DiskDone, Error> {
        let mut checkpoints: BTreeSet<_> =
            self.names()?.iter().filter_map(|name| names::version_of(name)).collect();
        let mut lost = Vec::<(u64, String)>::new();
        while let Some(&version) = checkpoints.range(..=wanted).next_back().or(checkpoints.last()) {
            let flaw = match load::load(&*self.files, version, space) {
                Ok((store, row_files)) => {
                    self.row_files = row_files;
                    lost.iter()
                        .try_for_each(|(version, damage)| self.set_aside(*version, damage))?;
                    return Ok(DiskDone::Loaded { store, checkpoints });
                }
                Err(flaw) => flaw,
            };
            let needs_it = |&other: &u64| {
                other == version
                    || self.row_files_of(other).is_some_and(|it| it.contains(&flaw.name))
            };
            let affected: Vec<_> = checkpoints.extract_if(.., needs_it).collect();
            let damage = flaw.into_damage(&self.path)?;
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
