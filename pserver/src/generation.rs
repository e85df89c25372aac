//! The generations of a job. A job begins a new one each time that it moves to other shards.
//!
//! Each generation keeps its files in a subfolder of its own, on disks and in an object store. So a
//! move never changes a file that the earlier generation needs.

use std::sync::Arc;

use outrigger_disk::{Files, Listing};

use crate::placement::{Layout, mix};

const FOLDER_PREFIX: &str = "generation-";

/// A count of moves in the upper half, and in the lower half a hash of the last move's layout and
/// version. Two attempts at the same move therefore make the same generation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(pub u64);

impl Generation {
    /// The generation of a job that has never moved. It has no subfolder.
    pub const FIRST: Self = Self(0);

    /// The generation with this `number` whose shards have `layout`, and begin at `version`.
    pub fn new(number: u32, layout: Layout, version: u64) -> Self {
        let shards = u64::from(layout.dense) << 32 | u64::from(layout.sparse);
        Self(u64::from(number) << 32 | mix(mix(shards) ^ version) >> 32)
    }

    pub fn number(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// The storage id of a shard of this generation, which is the same in each attempt to build it.
    pub fn storage_id(self, run: u64, shard: u32) -> u64 {
        mix(mix(run ^ self.0) ^ u64::from(shard))
    }

    pub fn folder_name(self) -> Option<String> {
        let (number, hash) = (self.number(), self.0 as u32);
        (self != Self::FIRST).then(|| format!("{FOLDER_PREFIX}{number}-{hash:08x}"))
    }

    pub fn of_folder(name: &str) -> Option<Self> {
        let (number, hash) = name.strip_prefix(FOLDER_PREFIX)?.split_once('-')?;
        let (number, hash) = (number.parse::<u32>().ok()?, u32::from_str_radix(hash, 16).ok()?);
        let generation = Self(u64::from(number) << 32 | u64::from(hash));
        (generation.folder_name()? == name).then_some(generation)
    }

    /// Where this generation keeps its files under `root`.
    pub fn folder_in(self, root: &Arc<dyn Files>) -> Arc<dyn Files> {
        self.folder_name().map_or_else(|| root.clone(), |name| root.subfolder(&name))
    }

    /// The first generation and those that have a subfolder in `listing`, oldest first.
    pub fn all_in(listing: &Listing) -> Vec<Self> {
        let later = listing.folders.iter().filter_map(|name| Self::of_folder(name));
        let mut all = Vec::from_iter(later.chain([Self::FIRST]));
        all.sort();
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_are_ordered_by_their_numbers_and_other_names_are_ignored() {
        let names = [
            "generation-10-00000001",
            "generation-9-ffffffff",
            "generation-1-A",
            "generation-0-00000000",
        ];
        let listing = Listing { folders: names.map(String::from).into(), ..Listing::default() };
        assert_eq!(Generation::all_in(&listing), [0, 0x9_ffff_ffff, 0xa_0000_0001].map(Generation));
    }
}
