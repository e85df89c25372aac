//! Knows the files in one folder of checkpoints: which need which, and which are damaged.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use outrigger_disk::{Files, Listing};

use crate::Error;
use crate::checkpoint::FileReader;
use crate::checkpoint::blocks::BlockReader;
use crate::checkpoint::checker::CheckedReader;
use crate::checkpoint::format::{self, FileError};
use crate::checkpoint::names::FileName;
use crate::checkpoint::parity::{Member, Parity};
use crate::store::ShardIdentity;
use crate::wire::RowFile;

/// An index of a shard's own folder, or of a copy that it holds. Every change goes through it.
pub struct Catalog {
    pub files: Arc<dyn Files>,
    /// The files that were in the folder when it was listed, or that have been added since.
    present: BTreeSet<FileName>,
    /// `None` for a checkpoint whose header cannot be read.
    checkpoints: BTreeMap<u64, Option<CheckpointEntry>>,
    parities: BTreeMap<FileName, Vec<Member>>,
    /// The files that are known to be damaged or missing, each with a sentence that says so.
    damaged: BTreeMap<FileName, String>,
}

/// What a checkpoint's header says.
#[derive(Clone)]
pub struct CheckpointEntry {
    pub identity: Arc<ShardIdentity>,
    pub is_last: bool,
    pub row_files: Vec<RowFile>,
}

impl Catalog {
    pub fn empty(files: Arc<dyn Files>) -> Self {
        let (present, checkpoints, parities, damaged) = Default::default();
        Self { files, present, checkpoints, parities, damaged }
    }

    pub fn path(&self) -> &Path {
        self.files.path()
    }

    /// Forgets everything, and reads the headers of the files in `listing`.
    pub fn reread(&mut self, listing: &Listing) -> Result<(), Error> {
        *self = Self::empty(self.files.clone());
        for name in listing.files.keys().filter_map(|name| FileName::parse(name)) {
            self.add(name)?;
        }
        for name in self.needed_files() {
            if let FileName::Checkpoint(version) = name {
                // A parity file shows that there was such a checkpoint.
                self.checkpoints.entry(version).or_default();
            }
            if !self.present.contains(&name) {
                self.note_damage(name, FileError::of(&name.to_string())(missing()))?;
            }
        }
        Ok(())
    }

    /// Records a file that has just been given its name, and reads its header.
    pub fn add(&mut self, name: FileName) -> Result<(), Error> {
        self.present.insert(name);
        self.damaged.remove(&name);
        let read = match name {
            FileName::Rows { .. } => Ok(()),
            FileName::Parity { .. } => Parity::open(&*self.files, name).map(|parity| {
                self.parities.insert(name, parity.members);
            }),
            FileName::Checkpoint(version) => {
                self.checkpoints.insert(version, None);
                self.read_entry(name).map(|entry| self.add_checkpoint(version, entry))
            }
        };
        read.or_else(|error| self.note_damage(name, error))
    }

    /// As [`add`](Self::add), for a checkpoint whose header is known.
    pub fn add_checkpoint(&mut self, version: u64, entry: CheckpointEntry) {
        self.present.insert(FileName::Checkpoint(version));
        self.checkpoints.insert(version, Some(entry));
    }

    fn read_entry(&self, name: FileName) -> Result<CheckpointEntry, FileError> {
        let name = &name.to_string();
        let file = FileReader::open(&*self.files, name).map_err(FileError::of(name))?;
        let header =
            format::read_header(&mut BlockReader::new(file)).map_err(FileError::of(name))?;
        Ok(CheckpointEntry {
            identity: Arc::new(header.identity),
            is_last: header.progress.is_last,
            row_files: header.row_files,
        })
    }

    pub fn versions(&self) -> BTreeSet<u64> {
        self.checkpoints.keys().copied().collect()
    }

    /// The checkpoints whose headers can be read, oldest first.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = (u64, &CheckpointEntry)> {
        self.checkpoints.iter().filter_map(|(&version, entry)| Some((version, entry.as_ref()?)))
    }

    /// The identity in the newest header.
    pub fn identity(&self) -> Option<&Arc<ShardIdentity>> {
        self.entries().next_back().map(|(_, entry)| &entry.identity)
    }

    pub fn storage_id(&self) -> Option<u64> {
        self.identity().map(|identity| identity.storage_id)
    }

    /// The parity files that are intact and have only intact members, oldest first.
    pub fn useful_parities(&self) -> impl DoubleEndedIterator<Item = (FileName, &[Member])> {
        self.parities().filter(|(_, members)| !members.iter().any(|it| self.is_damaged(it.name)))
    }

    /// The parity files that are not known to be damaged themselves, oldest first.
    pub fn parities(&self) -> impl DoubleEndedIterator<Item = (FileName, &[Member])> {
        let all = self.parities.iter().map(|(&name, members)| (name, &members[..]));
        all.filter(|&(name, _)| !self.is_damaged(name))
    }

    /// The files that are there, and not known to be damaged.
    pub fn intact_files(&self) -> impl Iterator<Item = FileName> {
        self.present.iter().copied().filter(|&name| !self.is_damaged(name))
    }

    pub fn is_intact(&self, name: FileName) -> bool {
        self.present.contains(&name) && !self.is_damaged(name)
    }

    pub fn is_damaged(&self, name: FileName) -> bool {
        self.damaged.contains_key(&name)
    }

    /// The sentence that says what is wrong with a file, if it is known to be damaged.
    pub fn damage_of(&self, name: FileName) -> Option<&str> {
        self.damaged.get(&name).map(String::as_str)
    }

    pub fn has_damage_in(&self, row_files: &[RowFile]) -> bool {
        row_files.iter().any(|file| self.is_damaged(file.into()))
    }

    /// Whether no file of this checkpoint is known to be damaged.
    pub fn may_load(&self, version: u64) -> bool {
        let entry = self.checkpoints.get(&version).and_then(Option::as_ref);
        !self.is_damaged(FileName::Checkpoint(version))
            && entry.is_some_and(|entry| !self.has_damage_in(&entry.row_files))
    }

    /// Each damaged file, with a sentence that names it and says what is wrong.
    pub fn damaged(&self) -> impl Iterator<Item = (FileName, &str)> {
        self.damaged.iter().map(|(&name, damage)| (name, damage.as_str()))
    }

    /// Records that a file is damaged. If `error` is not damage, returns it.
    pub fn note_damage(&mut self, name: FileName, error: FileError) -> Result<(), Error> {
        self.damaged.insert(name, error.into_damage(self.path())?);
        Ok(())
    }

    /// The last CRC that a manifest gives for this file, if it is a row file.
    pub fn expected_crc(&self, name: FileName) -> Option<u32> {
        let mut row_files = self.entries().flat_map(|(_, entry)| &entry.row_files);
        row_files.find(|&file| name == file.into()).map(|file| file.crc)
    }

    /// Reads the whole of the file `name`, which is stored as `stored_as`. Says whether it is intact,
    /// and records the damage if it is not.
    pub fn check(&mut self, name: FileName, stored_as: &str) -> Result<bool, Error> {
        let file = CheckedReader::open(&*self.files, stored_as, self.expected_crc(name));
        let Err(error) = file.and_then(CheckedReader::finish) else { return Ok(true) };
        self.note_damage(name, FileError::of(stored_as)(error))?;
        Ok(false)
    }

    /// The checkpoints, their row files, and the parity files with all their members.
    pub fn needed_files(&self) -> BTreeSet<FileName> {
        let mut needed = self.files_of_checkpoints();
        for (name, members) in self.parities() {
            needed.insert(name);
            needed.extend(members.iter().map(|member| member.name));
        }
        needed
    }

    fn files_of_checkpoints(&self) -> BTreeSet<FileName> {
        let row_files = self.entries().flat_map(|(_, entry)| &entry.row_files).map(FileName::from);
        self.checkpoints
            .keys()
            .map(|&version| FileName::Checkpoint(version))
            .chain(row_files)
            .collect()
    }

    /// Deletes the `obsolete` checkpoints, and then every file that neither a checkpoint nor
    /// `kept_row_files` needs.
    pub fn retire(&mut self, obsolete: &[u64], kept_row_files: &[RowFile]) -> Result<(), Error> {
        for &version in obsolete {
            self.remove(FileName::Checkpoint(version))?;
        }
        // A checkpoint with a damaged header may need any row file, so all stay until it is retired.
        if self.checkpoints.values().any(Option::is_none) {
            return Ok(());
        }
        let mut needed = self.files_of_checkpoints();
        needed.extend(kept_row_files.iter().map(FileName::from));
        for (name, members) in self.useful_parities() {
            if members.iter().any(|member| needed.contains(&member.name)) {
                needed.insert(name);
                needed.extend(members.iter().map(|member| member.name));
            }
        }
        let known = self.present.iter().chain(self.damaged.keys());
        let unused: BTreeSet<_> = known.filter(|name| !needed.contains(name)).copied().collect();
        let (parities, row_files): (Vec<_>, Vec<_>) =
            unused.into_iter().partition(|name| matches!(name, FileName::Parity { .. }));
        parities.into_iter().try_for_each(|name| self.remove(name))?;
        if !row_files.is_empty() {
            // Make the removals so far durable first. Otherwise a power cut could bring a
            // checkpoint back without its row files.
            self.sync()?;
        }
        row_files.into_iter().try_for_each(|name| self.remove(name))
    }

    /// Deletes a file, if it exists. A checkpoint takes along the parity file that could rebuild it.
    pub fn remove(&mut self, name: FileName) -> Result<(), Error> {
        if let FileName::Checkpoint(version) = name {
            self.checkpoints.remove(&version);
            let covers_it = |members: &[Member]| members.iter().any(|member| member.name == name);
            let parities = self.parities.iter().filter(|(_, members)| covers_it(members));
            for parity in Vec::from_iter(parities.map(|(&parity, _)| parity)) {
                self.remove(parity)?;
            }
        }
        self.present.remove(&name);
        self.parities.remove(&name);
        self.damaged.remove(&name);
        self.remove_other(&name.to_string())
    }

    /// Deletes a file that has no [`FileName`], if it exists.
    pub fn remove_other(&self, name: &str) -> Result<(), Error> {
        self.files.remove(name).map_err(Error::disk("delete", &self.path().join(name)))
    }

    pub fn sync(&self) -> Result<(), Error> {
        self.files.sync().map_err(Error::disk("sync", self.path()))
    }

    /// Renames a synced file, and makes its new name durable. Returns `false` if the file has been
    /// deleted meanwhile.
    pub fn rename(&self, temporary: &str, name: FileName) -> Result<bool, Error> {
        let name = &name.to_string();
        match self.files.rename(temporary, name) {
            Ok(()) => self.sync().map(|()| true),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(self.write_error(name, temporary)(error)),
        }
    }

    /// Returns a function that turns a failure to write `name` into an error. The function first
    /// removes the partly written file `partial`, since the disk may be full.
    pub fn write_error(&self, name: &str, partial: &str) -> impl FnOnce(io::Error) -> Error {
        move |cause| {
            let _ = self.files.remove(partial);
            Error::disk("write", &self.path().join(name))(cause)
        }
    }
}

fn missing() -> io::Error {
    ErrorKind::NotFound.into()
}
