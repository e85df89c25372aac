//! Finds a key's row number, at 10 to 12.5 bytes a row, or up to 15 in a small table.
//!
//! A look-up in a large table is a chain of cache misses. Unlike a general hash table, this one lets
//! a batch start all its misses at once, and grows without reading any key.

use std::hint::select_unpredictable;
use std::{array, iter, mem};

use bytemuck::{Pod, Zeroable};
use outrigger_transport::{BufMut, Pool};
use prefetch_index::prefetch_index;
use wide::u32x8;

use crate::Error;
use crate::placement::mix;
use crate::wire::random_id;

/// The index is this many tables that grow one at a time, so growth makes only short pauses.
const SEGMENTS: usize = 64;
const SLOTS: usize = 8;
/// All segments together have 8 MiB then.
const SMALL_BUCKETS: usize = 2048;

/// Open addressing over buckets of one cache line. The hash is seeded at random, and its order reaches
/// nothing.
pub struct Index {
    segments: Box<[Segment; SEGMENTS]>,
    seed: u64,
}

struct Segment {
    /// At most four fifths of their slots are taken. A pool's blocks lie in huge pages.
    buckets: BufMut,
    len: usize,
}

/// It fills from the front. A full one passes its keys on to the next.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Bucket {
    /// Part of each key's hash, and zero only in an empty slot.
    tags: [u32; SLOTS],
    rows: [u32; SLOTS],
}

/// Where a key belongs.
#[derive(Clone, Copy)]
pub struct Hash {
    segment: u8,
    tag: u32,
}

impl Index {
    pub fn new() -> Self {
        Self {
            segments: array::from_fn(|_| Segment { buckets: BufMut::default(), len: 0 }).into(),
            seed: random_id(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.segments.iter().map(|segment| segment.buckets.len()).sum()
    }

    /// Makes room for this many rows in all, so that adding them needs hardly any growth.
    pub fn reserve(&mut self, rows: usize) -> Result<(), Error> {
        let needed = rows / SEGMENTS * 5 / 4 / SLOTS;
        let buckets = iter::successors(Some(0), |&size| Some(next_size(size)))
            .find(|&size| size >= needed)
            .unwrap_or(needed);
        let mut short =
            self.segments.iter_mut().filter(|segment| segment.buckets().len() < buckets);
        short.try_for_each(|segment| segment.grow_to(buckets))
    }

    #[inline(always)]
    pub fn hash(&self, key: u64) -> Hash {
        let bits = mix(key ^ self.seed);
        Hash { segment: bits as u8, tag: ((bits >> 32) as u32).max(1) }
    }

    /// Starts to bring the bucket where a search begins into cache.
    #[inline(always)]
    pub fn prefetch(&self, hash: Hash) {
        let segment = &self.segments[usize::from(hash.segment) % SEGMENTS];
        prefetch_index(segment.buckets(), segment.home(hash.tag));
    }

    /// What the first bucket says, found with no branch to mispredict: a row that has this hash, and
    /// whether a search that found none would have to go on. It starts to fetch the next bucket then.
    #[inline(always)]
    pub fn glance(&self, hash: Hash) -> (Option<u32>, bool) {
        let segment = &self.segments[usize::from(hash.segment) % SEGMENTS];
        let place = segment.home(hash.tag);
        let Some(bucket) = segment.buckets().get(place) else { return (None, false) };
        let matches = bucket.slots_with(hash.tag);
        let goes_on = (matches == 0) & bucket.is_full();
        prefetch_index(segment.buckets(), place + usize::from(goes_on));
        let row = bucket.rows[matches.trailing_zeros() as usize % SLOTS];
        (select_unpredictable(matches == 0, None, Some(row)), goes_on)
    }

    /// The first row with this hash that `is_wanted`. Another key's is rarely offered.
    #[inline(always)]
    pub fn find(&self, hash: Hash, is_wanted: impl Fn(u32) -> bool) -> Option<u32> {
        let segment = &self.segments[usize::from(hash.segment) % SEGMENTS];
        let mut place = segment.home(hash.tag);
        loop {
            let bucket = segment.buckets().get(place)?;
            let mut matches = bucket.slots_with(hash.tag);
            while matches != 0 {
                let row = bucket.rows[matches.trailing_zeros() as usize];
                if is_wanted(row) {
                    return Some(row);
                }
                matches &= matches - 1;
            }
            if !bucket.is_full() {
                return None;
            }
            place = segment.after(place);
        }
    }

    #[inline]
    pub fn insert(&mut self, hash: Hash, row: u32) -> Result<(), Error> {
        let segment = &mut self.segments[usize::from(hash.segment) % SEGMENTS];
        if 5 * (segment.len + 1) > 4 * SLOTS * segment.buckets().len() {
            segment.grow_to(next_size(segment.buckets().len()))?;
        }
        segment.len += 1;
        segment.place(hash.tag, row);
        Ok(())
    }
}

impl Segment {
    #[inline(always)]
    fn buckets(&self) -> &[Bucket] {
        self.buckets.as_slice()
    }

    #[inline(always)]
    fn home(&self, tag: u32) -> usize {
        ((u64::from(tag) * (self.buckets.len() / size_of::<Bucket>()) as u64) >> 32) as usize
    }

    #[inline(always)]
    fn after(&self, place: usize) -> usize {
        if place + 1 == self.buckets().len() { 0 } else { place + 1 }
    }

    #[inline(always)]
    fn place(&mut self, tag: u32, row: u32) {
        let mut place = self.home(tag);
        while self.buckets()[place].is_full() {
            place = self.after(place);
        }
        let bucket = &mut self.buckets.as_mut_slice::<Bucket>()[place];
        let slot = bucket.slots_with(0).trailing_zeros() as usize;
        (bucket.tags[slot], bucket.rows[slot]) = (tag, row);
    }

    #[cold]
    fn grow_to(&mut self, buckets: usize) -> Result<(), Error> {
        // From a pool of its own, so that it is freed at the next growth.
        let larger = Pool::new().take_zeroed(buckets * size_of::<Bucket>())?;
        let old = mem::replace(&mut self.buckets, larger);
        // Slot by slot, since neighbours in a bucket would each wait for the other's write.
        for buckets in old.as_slice::<Bucket>().chunks(64) {
            for slot in 0..SLOTS {
                for bucket in buckets.iter().filter(|bucket| bucket.tags[slot] != 0) {
                    self.place(bucket.tags[slot], bucket.rows[slot]);
                }
            }
        }
        Ok(())
    }
}

/// Sizes that fill a pool's blocks exactly. A small segment grows faster, since its memory does not matter.
fn next_size(size: usize) -> usize {
    let power = size.checked_ilog2().map_or(0, |bits| 1 << bits);
    size + (power / if size < SMALL_BUCKETS { 2 } else { 4 }).max(1)
}

impl Bucket {
    /// A bit for each, with no branch to mispredict.
    #[inline(always)]
    fn slots_with(&self, tag: u32) -> u32 {
        u32x8::from_array(self.tags).simd_eq(u32x8::splat(tag)).to_bitmask()
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.tags[SLOTS - 1] != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_is_found_through_growth_within_the_stated_memory() {
        for capacity in [0, 300, 50_000] {
            let mut index = Index::new();
            index.reserve(capacity).unwrap();
            let hash_of = |index: &Index, row: u32| index.hash(u64::from(row) << 10);
            for row in 0..200_000 {
                assert_eq!(index.find(hash_of(&index, row), |found| found == row), None);
                index.insert(hash_of(&index, row), row).unwrap();
            }
            assert!(
                (0..200_000)
                    .all(|row| index.find(hash_of(&index, row), |found| found == row).is_some())
            );
            let bytes = index.bytes();
            assert!((10 * 200_000..=15 * 200_000).contains(&bytes), "{bytes}");
        }
    }

    #[test]
    fn keys_with_one_hash_are_told_apart() {
        let (mut index, hash) = (Index::new(), Hash { segment: 3, tag: u32::MAX });
        (0..20).for_each(|row| index.insert(hash, row).unwrap());
        assert_eq!(
            [7, 19, 20].map(|row| index.find(hash, |found| found == row)),
            [Some(7), Some(19), None]
        );
    }
}
