//! Loads a checkpoint. Damage is repaired from parity where possible, and otherwise passed over.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use super::{CheckpointFolder, DiskDone};
use crate::Error;
use crate::checkpoint::load;
use crate::checkpoint::names::{self, FileName};
use crate::generation::Generation;
use crate::store::{Allocator, Store};

impl CheckpointFolder {
    pub(super) fn open_newest(&mut self, allocator: &Allocator) -> Result<DiskDone, Error> {
        let expected_shards = self.expected_shards.take();
        for generation in self.generations()?.into_iter().rev() {
            if !self.open_folder(generation)? {
                continue;
            }
            let shards =
                self.catalog.identity().map(|identity| identity.position.layout().shards());
            if shards.zip(expected_shards).is_some_and(|(shards, expected)| shards != expected) {
                return Ok(DiskDone::Skipped);
            }
            return self.load_from_catalog(u64::MAX, allocator);
        }
        Ok(DiskDone::Blank)
    }

    pub(super) fn open_generation(
        &mut self,
        wanted: Generation,
        allocator: &Allocator,
    ) -> Result<DiskDone, Error> {
        for later in self.generations()?.into_iter().rev().filter(|&it| it > wanted) {
            if self.open_folder(later)?
                && let loaded @ DiskDone::Loaded { .. } =
                    self.load_from_catalog(u64::MAX, allocator)?
            {
                return Ok(loaded);
            }
        }
        let has_job = self.open_folder(wanted)?;
        if has_job { self.load_from_catalog(u64::MAX, allocator) } else { Ok(DiskDone::Blank) }
    }

    /// The generations that have a folder here, oldest first.
    fn generations(&self) -> Result<Vec<Generation>, Error> {
        let root = &self.visible.own;
        Ok(Generation::all_in(&root.list().map_err(Error::disk("list", root.path()))?))
    }

    /// Turns to a generation's folder, clears up after a killed process, and says whether the folder
    /// has a job.
    fn open_folder(&mut self, generation: Generation) -> Result<bool, Error> {
        let unloadable_versions = mem::take(&mut self.unloadable_versions);
        let is_same_folder = generation == self.generation;
        self.enter(generation);
        if is_same_folder {
            self.unloadable_versions = unloadable_versions;
        }
        self.catalog.remove_other(names::TEMPORARY)?;
        self.catalog.remove_other(names::INCOMING)?;
        // A process that was killed between a rename and its sync left a checkpoint that is not
        // durable yet. Make it durable before it is reported.
        self.catalog.sync()?;
        let has_job = self.reread()?;
        // Deleting the earlier generations would delete such a checkpoint.
        if self.catalog.identity().is_some_and(|identity| identity.generation != generation) {
            return Err(Error::Inconsistent(format!(
                "{:?} holds checkpoints that were written in the folder of another generation; move them back",
                self.path()
            )));
        }
        Ok(has_job)
    }

    pub(super) fn load(&mut self, wanted: u64, allocator: &Allocator) -> Result<DiskDone, Error> {
        self.reread()?;
        self.load_from_catalog(wanted, allocator)
    }

    pub(super) fn revert(
        &mut self,
        version: u64,
        store: Store,
        allocator: &Allocator,
    ) -> Result<DiskDone, Error> {
        let recent_row_files = [&self.row_files[..], &self.previous_row_files];
        match load::revert(&*self.catalog.files, version, store, recent_row_files) {
            Ok((store, row_files)) => {
                self.row_files = row_files;
                Ok(DiskDone::Loaded { store, checkpoints: self.catalog.versions() })
            }
            Err(_) => self.load(version, allocator),
        }
    }

    /// Lists the folder anew, repairs what is missing if it can, and says whether the folder has a job.
    pub(super) fn reread(&mut self) -> Result<bool, Error> {
        let listing = self.catalog.files.list().map_err(Error::disk("list", self.path()))?;
        self.catalog.reread(&listing)?;
        self.is_protection_due = true;
        self.repair_from_parity()?;
        let has_set_aside = listing.files.keys().any(|name| names::is_checkpoint_name(name));
        Ok(has_set_aside || !self.catalog.versions().is_empty())
    }

    /// Loads the newest intact checkpoint up to `wanted`, or else the newest of all.
    ///
    /// Damaged checkpoints are set aside only once an intact one has been loaded. If none is
    /// intact, all stay in place, since restoring one row file may mend them all.
    fn load_from_catalog(&mut self, wanted: u64, allocator: &Allocator) -> Result<DiskDone, Error> {
        let mut checkpoints = self.catalog.versions();
        // The versions that cannot be loaded, each with a description of the damage.
        let mut unloadable = BTreeMap::new();
        while let Some(&version) = checkpoints.range(..=wanted).next_back().or(checkpoints.last()) {
            let error = match load::load(&*self.catalog.files, version, allocator) {
                Ok((store, row_files)) => {
                    self.row_files = row_files;
                    for (version, damage) in unloadable {
                        self.set_aside(version, damage)?;
                    }
                    return Ok(DiskDone::Loaded { store, checkpoints });
                }
                Err(error) => error,
            };
            let name = FileName::parse(&error.name).expect("a load reads only finished files");
            let damage = error.into_damage(self.path())?;
            let passes_checksums = self.catalog.check(name, &name.to_string())?;
            self.repair_from_parity()?;
            if !passes_checksums && self.catalog.is_intact(name) {
                continue;
            }
            // The damaged file also ruins every other checkpoint that needs it.
            let mut affected = BTreeSet::from([version]);
            for (other, entry) in self.catalog.entries() {
                if entry.row_files.iter().any(|file| name == file.into()) {
                    affected.insert(other);
                }
            }
            for version in affected {
                if checkpoints.remove(&version) {
                    unloadable.insert(version, damage.clone());
                }
                if passes_checksums {
                    self.unloadable_versions.insert(version);
                }
            }
        }
        let mut damages: Vec<_> = unloadable.into_values().rev().collect();
        damages.dedup();
        Ok(DiskDone::Unloadable(
            self.generation,
            Error::no_intact_checkpoint(self.path(), &damages),
        ))
    }

    /// Renames a damaged checkpoint, so that it is kept but never loaded.
    fn set_aside(&mut self, version: u64, damage: String) -> Result<(), Error> {
        let (name, new_name) = (names::checkpoint(version), names::set_aside(version));
        match self.catalog.files.rename(&name, &new_name) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                return Err(Error::disk("rename", &self.path().join(&name))(error));
            }
            _ => {}
        }
        tracing::warn!("{damage}; set the checkpoint of step {version} aside as {new_name}");
        self.catalog.remove(FileName::Checkpoint(version))
    }
}
