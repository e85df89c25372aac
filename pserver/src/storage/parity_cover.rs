//! Decides which files parity must cover, writes that parity, and repairs files from it.
//!
//! Losing a file that only one checkpoint needs costs only that checkpoint, and a job can do without
//! any one of them. So parity covers just the row files that checkpoints share, and every file of a
//! checkpoint that nothing could replace: a folder's only one, or the job's last.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use super::writing::StagedCheckpoint;
use super::{CheckpointFolder, Protection};
use crate::Error;
use crate::checkpoint::checker::CheckedReader;
use crate::checkpoint::format::FileError;
use crate::checkpoint::names::{self, FileName};
use crate::checkpoint::parity::{self, Parity, ParityError};

/// The fewest and the most row files that may share a parity file. A larger group needs less parity,
/// but all its members stay on disk until the last is obsolete. The square root of the number of
/// row files makes the sum of both smallest.
const GROUP_SIZES: RangeInclusive<usize> = 2..=8;

impl CheckpointFolder {
    fn writes_parity(&self) -> bool {
        self.always_writes_parity || self.protection == Protection::Parity
    }

    /// Covers each file that needs it and that has its name, including the staged checkpoint's rows.
    pub(super) fn cover_named_files(&mut self) -> Result<(), Error> {
        while self.cover_next_file()? {}
        Ok(())
    }

    /// Covers one more file, and says whether there was one.
    pub(super) fn cover_next_file(&mut self) -> Result<bool, Error> {
        if !self.writes_parity() {
            return Ok(false);
        }
        let mut uncovered = self.vulnerable_files();
        for (_, members) in self.catalog.useful_parities() {
            uncovered.retain(|&name, _| members.iter().all(|member| member.name != name));
        }
        let next = uncovered.into_iter().find(|&(name, _)| self.catalog.is_intact(name));
        let Some((name, crc)) = next else { return Ok(false) };
        self.cover(name, &name.to_string(), crc)?;
        self.repair_from_parity()?;
        Ok(true)
    }

    /// Covers the staged checkpoint's own file if it needs that. Returns `false` if it is damaged.
    pub(super) fn cover_staged_file(&mut self, staged: &StagedCheckpoint) -> Result<bool, Error> {
        let name = FileName::Checkpoint(staged.version);
        let is_needed = staged.entry.is_last || self.catalog.versions().is_empty();
        if self.writes_parity() && is_needed {
            self.cover(name, names::TEMPORARY, None)?;
        }
        Ok(!self.catalog.is_damaged(name))
    }

    /// The files whose loss a job could not survive, each with its last CRC if it is a row file.
    fn vulnerable_files(&self) -> BTreeMap<FileName, Option<u32>> {
        let staged = self.staged.iter().map(|staged| (staged.version, &staged.entry));
        let checkpoints: Vec<_> = self.catalog.entries().chain(staged).collect();
        let (mut vulnerable, mut seen) = (BTreeMap::new(), BTreeSet::new());
        for &(version, entry) in &checkpoints {
            let is_irreplaceable = entry.is_last || checkpoints.len() == 1;
            if is_irreplaceable {
                vulnerable.insert(FileName::Checkpoint(version), None);
            }
            for file in &entry.row_files {
                if !seen.insert(FileName::from(file)) || is_irreplaceable {
                    vulnerable.insert(file.into(), Some(file.crc));
                }
            }
        }
        vulnerable
    }

    /// The newest parity file, if a row file of this size should join its members.
    fn open_group(&self, bytes: u64) -> Option<FileName> {
        let (name, members) = self.catalog.useful_parities().next_back()?;
        let group_size =
            self.row_files.len().isqrt().clamp(*GROUP_SIZES.start(), *GROUP_SIZES.end());
        let is_in_use = |name| self.row_files.iter().any(|file| name == FileName::from(file));
        // Joining rewrites the parity file, so a small file must not join a much larger one.
        let is_cheap = parity::content_bytes(members) <= 2 * bytes;
        (members.len() < group_size && is_cheap && members.iter().all(|it| is_in_use(it.name)))
            .then_some(name)
    }

    /// Writes parity for the file `name`, which is stored as `stored_as`. If that meets a damaged
    /// file, it only records the damage.
    fn cover(&mut self, name: FileName, stored_as: &str, crc: Option<u32>) -> Result<(), Error> {
        let (FileName::Rows { version, .. }
        | FileName::Parity { version, .. }
        | FileName::Checkpoint(version)) = name;
        let parity_name = FileName::Parity { version, number: self.new_file_number(version) };
        let mut replaced = None;
        let written = self.write_file(parity_name, |folder, sink| {
            let files = &*folder.catalog.files;
            let file = CheckedReader::open(files, stored_as, crc);
            let file = file.map_err(FileError::of(&name.to_string()))?;
            replaced = crc.and_then(|_| folder.open_group(file.size()));
            let earlier = replaced.map(|earlier| Parity::open(files, earlier)).transpose()?;
            parity::write(name, file, earlier, sink)
        })?;
        match written {
            Ok(()) => replaced.map_or(Ok(()), |replaced| self.catalog.remove(replaced)),
            Err(error) => {
                let damaged = FileName::parse(&error.name).expect("parity reads finished files");
                self.catalog.note_damage(damaged, error)
            }
        }
    }

    /// Rebuilds each damaged file that is the only damaged member of a parity file.
    pub(super) fn repair_from_parity(&mut self) -> Result<(), Error> {
        let mut repairs = Vec::new();
        for (parity, members) in self.catalog.parities() {
            let is_member = |(name, _): &(FileName, _)| members.iter().any(|it| it.name == *name);
            if let [(lost, damage)] = Vec::from_iter(self.catalog.damaged().filter(is_member))[..] {
                repairs.push((parity, lost, damage.to_owned()));
            }
        }
        for (parity, lost, damage) in repairs {
            let rebuilt = self.write_file(lost, |folder, sink| {
                let files = &*folder.catalog.files;
                Parity::open(files, parity)?.rebuild(files, lost, sink)
            })?;
            match rebuilt {
                Ok(()) => self.note_repair(&damage, "parity"),
                // Either the parity file or another member is damaged too, so the group is useless.
                Err(error) => self.catalog.note_damage(parity, error)?,
            }
        }
        Ok(())
    }

    pub(super) fn note_repair(&mut self, damage: &str, source: &str) {
        tracing::warn!("{damage}; repaired it from {source}");
        self.repaired_files += 1;
    }

    /// Makes a file durable under `name`, unless `fill` cannot read what it needs.
    pub(super) fn write_file(
        &mut self,
        name: FileName,
        fill: impl FnOnce(&Self, &mut dyn std::io::Write) -> Result<(), ParityError>,
    ) -> Result<Result<(), FileError>, Error> {
        // The download uses the same temporary name.
        self.download = None;
        let write = || {
            let mut sink =
                self.catalog.files.create(names::INCOMING).map_err(ParityError::Write)?;
            fill(self, &mut sink)?;
            sink.sync().map_err(ParityError::Write)
        };
        match write() {
            Ok(()) => {}
            Err(ParityError::Read(error)) => {
                return self.catalog.remove_other(names::INCOMING).map(|()| Err(error));
            }
            Err(ParityError::Write(cause)) => {
                return Err(self.catalog.write_error(&name.to_string(), names::INCOMING)(cause));
            }
        }
        if self.catalog.rename(names::INCOMING, name)? {
            self.catalog.add(name)?;
        }
        Ok(Ok(()))
    }
}
