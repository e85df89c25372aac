//! Finds a key's row number, at 10 to 12.5 bytes a row, or up to 15 in a small table.
//!
//! A look-up in a large table is a chain of cache misses. Unlike a general hash table, this one lets
//! a batch start all its misses at once, and grows without reading any key.

use std::hint::select_unpredictable;
use std::{iter, mem};

use bytemuck::{Pod, Zeroable};
use outrigger_transport::{BufMut, Pool};
use prefetch_index::prefetch_index;
use wide::u32x8;

use super::Allocator;
use crate::Error;
use crate::placement::mix;

const FIRST_SEGMENTS: usize = 64;
const SLOTS: usize = 8;
/// The first segments together have 8 MiB then.
const SMALL_BUCKETS: usize = 2048;
/// Growth moves at most this many entries for each that is added.
const PACE: usize = 32;

/// Open addressing over buckets of one cache line. The hash is seeded at random, and its order reaches
/// nothing.
///
/// It is many small tables, which grow and split one at a time (linear hashing). So no pause grows
/// with the number of rows.
pub struct Index {
    segments: Vec<Segment>,
    /// One less than the segments' number, rounded up to a power of two.
    mask: usize,
    len: usize,
    /// No segment grows before there have been so many more inserts, unless it must.
    rest: usize,
    seed: u64,
    allocator: Allocator,
}

#[derive(Default)]
struct Segment {
    /// About four fifths of their slots are taken at most. A pool's blocks lie in huge pages.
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
pub struct KeyHash {
    low_bits: u8,
    tag: u32,
}

impl Index {
    pub fn new(allocator: Allocator) -> Self {
        let segments = iter::repeat_with(Segment::default).take(FIRST_SEGMENTS).collect();
        Self {
            segments,
            mask: FIRST_SEGMENTS - 1,
            len: 0,
            rest: 0,
            seed: allocator.hash_seed,
            allocator,
        }
    }

    pub fn bytes(&self) -> usize {
        self.segments.iter().map(|segment| segment.buckets.len()).sum()
    }

    /// Makes room in an empty index, so that adding this many rows needs hardly any growth.
    pub fn reserve(&mut self, rows: usize) -> Result<(), Error> {
        let count = rows.div_ceil(self.segment_rows()).max(FIRST_SEGMENTS);
        let places = count.next_power_of_two();
        let segments = (0..count).map(|number| {
            let is_unsplit = (count - places / 2..places / 2).contains(&number);
            let size = size_for(rows / places * if is_unsplit { 2 } else { 1 });
            self.allocator.charge_table(size * size_of::<Bucket>())?;
            Segment::with_buckets(size)
        });
        (self.segments, self.mask) = (segments.collect::<Result<_, _>>()?, places - 1);
        Ok(())
    }

    #[inline(always)]
    pub fn hash(&self, key: u64) -> KeyHash {
        let bits = mix(key ^ self.seed);
        KeyHash { low_bits: bits as u8 % FIRST_SEGMENTS as u8, tag: ((bits >> 32) as u32).max(1) }
    }

    /// Starts to bring the bucket where a search begins into cache.
    #[inline(always)]
    pub fn prefetch(&self, hash: KeyHash) {
        let segment = &self.segments[self.segment_of(hash)];
        prefetch_index(segment.buckets(), segment.home(hash.tag));
    }

    /// What the first bucket says, found with no branch to mispredict: a row that has this hash, and
    /// whether a search that found none would have to go on. It starts to fetch the next bucket then.
    #[inline(always)]
    pub fn probe_first_bucket(&self, hash: KeyHash) -> (Option<u32>, bool) {
        let segment = &self.segments[self.segment_of(hash)];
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
    pub fn find(&self, hash: KeyHash, is_wanted: impl Fn(u32) -> bool) -> Option<u32> {
        let segment = &self.segments[self.segment_of(hash)];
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
    pub fn insert(&mut self, hash: KeyHash, row: u32) -> Result<(), Error> {
        if self.len >= self.segments.len() * self.segment_rows() {
            self.split()?;
        }
        // Segments fill at the same pace, so all would grow in the same few steps.
        let (number, most_tenths) = (self.segment_of(hash), if self.rest > 0 { 9 } else { 8 });
        let segment = &self.segments[number];
        if 10 * (segment.len + 1) > most_tenths * SLOTS * segment.buckets().len() {
            self.grow(number)?;
        }
        (self.len, self.rest) = (self.len + 1, self.rest.saturating_sub(1));
        self.segments[number].place(hash.tag, row);
        Ok(())
    }

    pub fn remove(&mut self, hash: KeyHash, row: u32) {
        let number = self.segment_of(hash);
        let found = self.segments[number].locate(hash.tag, row);
        let (place, slot) = found.expect("every stored row is in the index");
        self.segments[number].vacate(place, slot);
        self.len -= 1;
    }

    /// Does nothing if the row is not there.
    pub fn renumber(&mut self, hash: KeyHash, from: u32, to: u32) {
        let number = self.segment_of(hash);
        if let Some((place, slot)) = self.segments[number].locate(hash.tag, from) {
            self.segments[number].bucket_mut(place).rows[slot] = to;
        }
    }

    #[inline(always)]
    fn segment_of(&self, hash: KeyHash) -> usize {
        let number = (usize::from(hash.low_bits) | high_bits(hash.tag)) & self.mask;
        select_unpredictable(number < self.segments.len(), number, number & (self.mask >> 1))
    }

    /// On average: a quarter of a million, which take a millisecond or two to move.
    fn segment_rows(&self) -> usize {
        4 * self.allocator.chunk_config.chunk_len
    }

    #[cold]
    fn grow(&mut self, number: usize) -> Result<(), Error> {
        let size = self.segments[number].buckets().len();
        self.allocator.charge_table((next_size(size) - size) * size_of::<Bucket>())?;
        let old = mem::replace(&mut self.segments[number], Segment::with_buckets(next_size(size))?);
        old.for_each(|tag, row| self.segments[number].place(tag, row));
        self.rest = old.len / PACE;
        Ok(())
    }

    #[cold]
    fn split(&mut self) -> Result<(), Error> {
        let bit = 1 << self.segments.len().ilog2();
        let number = self.segments.len() - bit;
        let (old, mut counts) = (&self.segments[number], [0; 2]);
        let side = |tag| usize::from(high_bits(tag) & bit != 0);
        old.for_each(|tag, _| counts[side(tag)] += 1);
        let [staying, export] = counts.map(|count| Segment::with_buckets(size_for(count)));
        let mut halves = [staying?, export?];
        old.for_each(|tag, row| halves[side(tag)].place(tag, row));
        let [staying, export] = halves;
        self.segments[number] = staying;
        self.segments.push(export);
        self.mask = 2 * bit - 1;
        Ok(())
    }
}

/// Of a segment's number. They come from the tag, so a split reads no key.
#[inline(always)]
fn high_bits(tag: u32) -> usize {
    tag as usize * FIRST_SEGMENTS
}

impl Segment {
    fn with_buckets(size: usize) -> Result<Self, Error> {
        // From a pool of its own, so that it is freed at the next growth.
        Ok(Self { buckets: Pool::new().take_zeroed(size * size_of::<Bucket>())?, len: 0 })
    }

    #[inline(always)]
    fn bucket_mut(&mut self, place: usize) -> &mut Bucket {
        &mut self.buckets.as_mut_slice()[place]
    }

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
        self.bucket_mut(place).push((tag, row));
        self.len += 1;
    }

    fn locate(&self, tag: u32, row: u32) -> Option<(usize, usize)> {
        let mut place = self.home(tag);
        loop {
            let bucket = self.buckets().get(place)?;
            match (0..SLOTS).find(|&slot| (bucket.tags[slot], bucket.rows[slot]) == (tag, row)) {
                Some(slot) => return Some((place, slot)),
                None if bucket.is_full() => place = self.after(place),
                None => return None,
            }
        }
    }

    /// A search ends at the first bucket with room, so an entry that had to pass this one moves up.
    fn vacate(&mut self, mut gap: usize, slot: usize) {
        let (mut place, mut is_passed) = (gap, self.buckets()[gap].is_full());
        self.bucket_mut(gap).take(slot);
        self.len -= 1;
        let size = self.buckets().len();
        while is_passed {
            place = self.after(place);
            let (bucket, distance) = (self.buckets()[place], |from| (place + size - from) % size);
            is_passed = bucket.is_full();
            let has_passed = |&tag: &u32| tag != 0 && distance(self.home(tag)) >= distance(gap);
            if let Some(slot) = bucket.tags.iter().position(has_passed).filter(|_| place != gap) {
                let entry = self.bucket_mut(place).take(slot);
                self.bucket_mut(mem::replace(&mut gap, place)).push(entry);
            }
        }
    }

    /// Slot by slot, since neighbours in a bucket would each wait for the other's write.
    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(u32, u32)) {
        for buckets in self.buckets().chunks(64) {
            for slot in 0..SLOTS {
                for bucket in buckets.iter().filter(|bucket| bucket.tags[slot] != 0) {
                    visit(bucket.tags[slot], bucket.rows[slot]);
                }
            }
        }
    }
}

fn size_for(rows: usize) -> usize {
    let mut sizes = iter::successors(Some(0), |&size| Some(next_size(size)));
    sizes.find(|size| 4 * SLOTS * size >= 5 * rows).unwrap_or(rows)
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

    #[inline(always)]
    fn push(&mut self, entry: (u32, u32)) {
        let slot = self.slots_with(0).trailing_zeros() as usize;
        (self.tags[slot], self.rows[slot]) = entry;
    }

    fn take(&mut self, slot: usize) -> (u32, u32) {
        let last = (self.slots_with(0) | 1 << SLOTS).trailing_zeros() as usize - 1;
        self.tags.swap(slot, last);
        self.rows.swap(slot, last);
        (mem::take(&mut self.tags[last]), self.rows[last])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::ChunkConfig;

    fn hash_of(index: &Index, row: u32) -> KeyHash {
        index.hash(u64::from(row) << 10)
    }

    fn has(index: &Index, row: u32) -> bool {
        index.find(hash_of(index, row), |found| found == row).is_some()
    }

    #[test]
    fn every_key_is_found_through_growth_and_splits_within_the_stated_memory() {
        let splitting = ChunkConfig { chunk_len: 200, ..ChunkConfig::default() };
        for (capacity, chunk_config) in
            [0, 300, 150_000].map(|it| [(it, ChunkConfig::default()), (it, splitting)]).concat()
        {
            let mut index = Index::new(Allocator::new(chunk_config, None));
            index.reserve(capacity).unwrap();
            for row in 0..200_000 {
                assert!(!has(&index, row));
                index.insert(hash_of(&index, row), row).unwrap();
            }
            assert!((0..200_000).all(|row| has(&index, row)));
            assert!((9 * 200_000..=15 * 200_000).contains(&index.bytes()), "{}", index.bytes());
            let largest = index.segments.iter().map(|segment| segment.len).max().unwrap();
            assert!(largest < 3 * index.segment_rows(), "{largest}");
        }
    }

    #[test]
    fn growth_moves_a_bounded_number_of_entries_for_each_insert() {
        let mut index = Index::new(Allocator::default());
        for batch in 0..2000 {
            let sizes: Vec<_> = index.segments.iter().map(|it| it.buckets().len()).collect();
            for row in 500 * batch..500 * (batch + 1) {
                index.insert(hash_of(&index, row), row).unwrap();
            }
            let grown =
                index.segments.iter().zip(sizes).filter(|(it, size)| it.buckets().len() > *size);
            let moved: usize = grown.map(|(segment, _)| segment.len).sum();
            // Small segments differ too much in their loads to wait for their turns.
            assert!(
                batch < 1000 || moved <= 500 * PACE + 2 * index.len / FIRST_SEGMENTS,
                "{moved}"
            );
        }
    }

    #[test]
    fn removing_some_keys_leaves_the_others_to_be_found() {
        let (mut index, mut is_there) =
            (Index::new(Allocator::new(ChunkConfig::TINY, None)), [false; 9000]);
        for turn in 0..300_000 {
            let row = (mix(turn) % 9000) as u32;
            assert_eq!(has(&index, row), is_there[row as usize]);
            is_there[row as usize] ^= true;
            match is_there[row as usize] {
                true => index.insert(hash_of(&index, row), row).unwrap(),
                false => index.remove(hash_of(&index, row), row),
            }
        }
        assert_eq!(index.len, is_there.iter().filter(|&&it| it).count());
    }

    #[test]
    fn keys_with_one_hash_are_told_apart() {
        let (mut index, hash) =
            (Index::new(Allocator::default()), KeyHash { low_bits: 3, tag: u32::MAX });
        (0..20).for_each(|row| index.insert(hash, row).unwrap());
        index.remove(hash, 2);
        index.renumber(hash, 19, 2);
        assert_eq!(
            [2, 7, 18, 19].map(|row| index.find(hash, |found| found == row)),
            [Some(2), Some(7), Some(18), None]
        );
    }
}
