//! Finds a key's row number, at 10 to 15 bytes a row.
//!
//! A look-up in a large table is a chain of cache misses. Unlike a general hash table, this one lets
//! a batch start all its misses at once, and grows without reading any key.

use std::hash::BuildHasher;
use std::hint::black_box;

use hashbrown::DefaultHashBuilder;

use crate::placement::mix;

/// The index is this many tables that grow one at a time, so growth makes only short pauses.
const SEGMENTS: usize = 256;

/// Open addressing with linear probing. The hash is seeded at random, and its order reaches nothing.
pub struct Index {
    segments: Vec<Segment>,
    hasher: DefaultHashBuilder,
}

#[derive(Clone, Default)]
struct Segment {
    /// At most four fifths are taken.
    slots: Vec<Slot>,
    len: usize,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// Part of the key's hash, and zero only in an empty slot.
    tag: u32,
    row: u32,
}

/// Where a key belongs.
#[derive(Clone, Copy, Default)]
pub struct Hash {
    segment: usize,
    tag: u32,
}

impl Index {
    pub fn with_capacity(rows: usize) -> Self {
        // A tenth more, since segments fill unevenly.
        let slots = vec![Slot::default(); rows / SEGMENTS * 11 / 8];
        Self {
            segments: vec![Segment { slots, len: 0 }; SEGMENTS],
            hasher: DefaultHashBuilder::default(),
        }
    }

    /// Hashes a batch of keys, and brings their slots into cache.
    pub fn prepare(&self, keys: &[u64], hashes: &mut [Hash]) {
        for (&key, hash) in keys.iter().zip(&mut *hashes) {
            // The hasher alone leaves patterns in consecutive keys, which linear probing cannot bear.
            let bits = mix(self.hasher.hash_one(key));
            *hash = Hash { segment: bits as usize % SEGMENTS, tag: ((bits >> 32) as u32).max(1) };
        }
        let first_tag = |hash: &Hash| {
            let segment = &self.segments[hash.segment];
            segment.slots.get(segment.home(hash.tag)).map_or(0, |slot| slot.tag)
        };
        black_box(hashes[..keys.len()].iter().map(first_tag).fold(0, |all, tag| all ^ tag));
    }

    /// The first row with this hash that `is_wanted`. Another key's is offered once in millions.
    #[inline]
    pub fn find(&self, hash: Hash, is_wanted: impl Fn(u32) -> bool) -> Option<u32> {
        let segment = &self.segments[hash.segment];
        let mut place = segment.home(hash.tag);
        loop {
            let slot = segment.slots.get(place).filter(|slot| slot.tag != 0)?;
            if slot.tag == hash.tag && is_wanted(slot.row) {
                return Some(slot.row);
            }
            place = segment.after(place);
        }
    }

    pub fn insert(&mut self, hash: Hash, row: u32) {
        let segment = &mut self.segments[hash.segment];
        segment.len += 1;
        if 5 * segment.len > 4 * segment.slots.len() {
            let larger = vec![Slot::default(); (segment.slots.len() * 3 / 2).max(4)];
            let old = std::mem::replace(&mut segment.slots, larger);
            old.into_iter().filter(|slot| slot.tag != 0).for_each(|slot| segment.place(slot));
        }
        segment.place(Slot { tag: hash.tag, row });
    }
}

impl Segment {
    fn home(&self, tag: u32) -> usize {
        ((u64::from(tag) * self.slots.len() as u64) >> 32) as usize
    }

    fn after(&self, place: usize) -> usize {
        if place + 1 == self.slots.len() { 0 } else { place + 1 }
    }

    fn place(&mut self, slot: Slot) {
        let mut place = self.home(slot.tag);
        while self.slots[place].tag != 0 {
            place = self.after(place);
        }
        self.slots[place] = slot;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_is_found_through_growth_within_the_stated_memory() {
        for capacity in [0, 300, 50_000] {
            let mut index = Index::with_capacity(capacity);
            let hash_of = |index: &Index, row: u32| {
                let mut hash = [Hash::default()];
                index.prepare(&[u64::from(row) << 10], &mut hash);
                hash[0]
            };
            for row in 0..200_000 {
                assert_eq!(index.find(hash_of(&index, row), |found| found == row), None);
                index.insert(hash_of(&index, row), row);
            }
            assert!(
                (0..200_000)
                    .all(|row| index.find(hash_of(&index, row), |found| found == row).is_some())
            );
            let bytes: usize =
                index.segments.iter().map(|segment| size_of_val(&segment.slots[..])).sum();
            assert!((10 * 200_000..=15 * 200_000).contains(&bytes), "{bytes}");
        }
    }

    #[test]
    fn keys_with_one_hash_are_told_apart() {
        let (mut index, hash) = (Index::with_capacity(0), Hash { segment: 3, tag: u32::MAX });
        (0..20).for_each(|row| index.insert(hash, row));
        assert_eq!(
            [7, 19, 20].map(|row| index.find(hash, |found| found == row)),
            [Some(7), Some(19), None]
        );
    }
}
