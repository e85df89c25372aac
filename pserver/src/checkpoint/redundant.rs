//! One shard's files, wherever they are intact: in its own folder, in a second copy, or in parity.
//!
//! A reader changes no folder, so a file that is rebuilt from parity goes into a temporary file.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use outrigger_disk::{Files, Listing, NewFile, StoredFile};

use super::FileReader;
use super::blocks::BlockReader;
use super::checker::damage_in;
use super::direct::DiskFile;
use super::format::{CheckpointHeader, FileError, ReadError, read_header};
use super::names::FileName;
use super::parity::{Parity, ParityError};
use crate::Error;

/// A read-only folder that stands for all copies of one shard's folder.
pub struct RedundantFolder {
    /// The copies, in the order in which they are tried. There is at least one.
    copies: Vec<Arc<dyn Files>>,
    replacements: Mutex<BTreeMap<String, Replacement>>,
}

/// What stands in for a file that was found to be damaged.
#[derive(Clone)]
enum Replacement {
    /// The file in the first copy that has it, from this index on.
    LaterCopy(usize),
    Rebuilt(Arc<dyn StoredFile>),
    /// Everything has been tried.
    Nothing,
}

impl RedundantFolder {
    pub fn new(first: Arc<dyn Files>) -> Self {
        Self { copies: vec![first], replacements: Mutex::default() }
    }

    pub fn add_copy(&mut self, copy: Arc<dyn Files>) {
        self.copies.push(copy);
    }

    /// Repeats `read` for as long as it fails on a damaged file that can be replaced. It must open
    /// the files anew each time.
    pub fn repairing<T>(
        &self,
        mut read: impl FnMut() -> Result<T, FileError>,
    ) -> Result<T, FileError> {
        loop {
            let error = match read() {
                Ok(intact) => return Ok(intact),
                Err(error) => error,
            };
            let ReadError::Damaged(how) = &error.error else { return Err(error) };
            let Some(source) = self.replace(&error.name)? else { return Err(error) };
            tracing::warn!(
                "{:?} is damaged ({how}); using {source}",
                self.path().join(&error.name)
            );
        }
    }

    /// Reads the header of a checkpoint, with no repair.
    pub fn header(&self, version: u64) -> Result<CheckpointHeader, FileError> {
        let name = &FileName::Checkpoint(version).to_string();
        let file = FileReader::open(self, name).map_err(FileError::of(name))?;
        read_header(&mut BlockReader::new(file)).map_err(FileError::of(name))
    }

    /// The newest header that is intact or can be repaired. Adds a sentence to `damages` for each
    /// newer one.
    pub fn newest_header(
        &self,
        damages: &mut Vec<String>,
    ) -> Result<Option<CheckpointHeader>, Error> {
        for version in self.versions()?.into_iter().rev() {
            match self.repairing(|| self.header(version)) {
                Ok(header) => return Ok(Some(header)),
                Err(error) => damages.push(error.into_damage(self.path())?),
            }
        }
        Ok(None)
    }

    /// The versions whose own files are there, or are covered by parity. Only a folder's first
    /// checkpoint and a job's last have such parity.
    pub fn versions(&self) -> Result<BTreeSet<u64>, Error> {
        let listing = self.list().map_err(Error::disk("list", self.path()))?;
        let names = Vec::from_iter(listing.files.keys().filter_map(|name| FileName::parse(name)));
        let mut versions = BTreeSet::new();
        for &name in &names {
            if let FileName::Checkpoint(version) = name {
                versions.insert(version);
            }
        }
        let parities = Vec::from_iter(names.iter().filter_map(|&name| match name {
            FileName::Parity { version, .. } => Some((version, name)),
            _ => None,
        }));
        let first = parities.iter().map(|&(version, _)| version).min();
        for (version, name) in parities {
            if (Some(version) == first || versions.last().is_none_or(|&newest| version > newest))
                && !versions.contains(&version)
                && self.covers(name, FileName::Checkpoint(version))?
            {
                versions.insert(version);
            }
        }
        Ok(versions)
    }

    /// Opens a file as parity rebuilds it. `None` if no parity file can.
    pub fn open_rebuilt(&self, name: &str) -> Result<Option<Arc<dyn StoredFile>>, FileError> {
        if let Some(Replacement::Rebuilt(file)) = self.replacements().get(name) {
            return Ok(Some(file.clone()));
        }
        let file = self.rebuild(name)?;
        self.replacements().extend(file.clone().map(|it| (name.into(), Replacement::Rebuilt(it))));
        Ok(file)
    }

    /// Finds the next stand-in for a damaged file, and describes it.
    fn replace(&self, name: &str) -> Result<Option<String>, FileError> {
        let replacement = self.replacements().get(name).cloned();
        let first = match replacement {
            None => 0,
            Some(Replacement::LaterCopy(first)) => first,
            Some(Replacement::Rebuilt(_) | Replacement::Nothing) => return Ok(None),
        };
        let next = self.find(name, first).and_then(|(damaged, _)| self.find(name, damaged + 1));
        let (replacement, source) = match next {
            Ok((index, _)) => {
                let source = format!("its copy in {:?}", self.copies[index].path());
                (Replacement::LaterCopy(index), Some(source))
            }
            Err(_) => match self.rebuild(name)? {
                Some(file) => (Replacement::Rebuilt(file), Some("parity".into())),
                None => (Replacement::Nothing, None),
            },
        };
        self.replacements().insert(name.to_owned(), replacement);
        Ok(source)
    }

    /// Opens a file in the first copy that has it, from the index `first` on.
    fn find(&self, name: &str, first: usize) -> io::Result<(usize, Arc<dyn StoredFile>)> {
        let mut first_error = None;
        for (index, copy) in self.copies.iter().enumerate().skip(first) {
            match copy.open(name) {
                Ok(file) => return Ok((index, file)),
                Err(error) if damage_in(&error).is_none() => return Err(error),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or(ErrorKind::NotFound.into()))
    }

    /// `None` if no parity file can rebuild the file.
    fn rebuild(&self, name: &str) -> Result<Option<Arc<dyn StoredFile>>, FileError> {
        let Some(lost) = FileName::parse(name) else { return Ok(None) };
        let listing = self.list().map_err(Error::disk("list", self.path()));
        let listing = listing.map_err(FileError::of(name))?;
        for parity in listing.files.keys().filter_map(|name| FileName::parse(name)) {
            if !self.covers(parity, lost).map_err(FileError::of(name))? {
                continue;
            }
            let rebuild = || {
                let mut sink = BufWriter::new(tempfile::tempfile().map_err(ParityError::Write)?);
                Parity::open(self, parity)?.rebuild(self, lost, &mut sink)?;
                let file = sink.flush().and_then(|()| DiskFile::new(sink.into_parts().0, false));
                file.map_err(ParityError::Write)
            };
            match rebuild() {
                Ok(file) => return Ok(Some(Arc::new(file))),
                Err(ParityError::Read(FileError { error: ReadError::Damaged(_), .. })) => {}
                Err(ParityError::Read(error)) => return Err(error),
                Err(ParityError::Write(cause)) => {
                    let error = Error::temporary_file("write")(cause);
                    return Err(FileError::of(name)(error));
                }
            }
        }
        Ok(None)
    }

    /// Whether `parity` is a parity file whose header is intact and names `member`.
    fn covers(&self, parity: FileName, member: FileName) -> Result<bool, Error> {
        let FileName::Parity { .. } = parity else { return Ok(false) };
        match Parity::open(self, parity) {
            Ok(parity) => Ok(parity.members.iter().any(|other| other.name == member)),
            Err(error) => error.into_damage(self.path()).map(|_| false),
        }
    }

    fn replacements(&self) -> MutexGuard<'_, BTreeMap<String, Replacement>> {
        self.replacements.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Files for RedundantFolder {
    fn path(&self) -> &Path {
        self.copies[0].path()
    }

    fn list(&self) -> io::Result<Listing> {
        let mut listing = Listing::default();
        for copy in self.copies.iter().rev() {
            listing.files.extend(copy.list()?.files);
        }
        Ok(listing)
    }

    fn subfolder(&self, name: &str) -> Arc<dyn Files> {
        self.copies[0].subfolder(name)
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn StoredFile>> {
        let replacement = self.replacements().get(name).cloned();
        let first = match replacement {
            Some(Replacement::Rebuilt(file)) => return Ok(file),
            Some(Replacement::LaterCopy(first)) => first,
            Some(Replacement::Nothing) | None => 0,
        };
        self.find(name, first).map(|(_, file)| file)
    }

    fn create(&self, _: &str) -> io::Result<Box<dyn NewFile>> {
        Err(ErrorKind::ReadOnlyFilesystem.into())
    }

    fn rename(&self, _: &str, _: &str) -> io::Result<()> {
        Err(ErrorKind::ReadOnlyFilesystem.into())
    }

    fn remove(&self, _: &str) -> io::Result<()> {
        Err(ErrorKind::ReadOnlyFilesystem.into())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
