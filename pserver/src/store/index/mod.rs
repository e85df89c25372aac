//! Finds a key's row number, at 10 to 12.5 bytes a row, or up to 20 in a small table.
//!
//! A look-up in a large table is a chain of cache misses. Unlike a general hash table, this one
//! lets a batch start all its misses at once, and grows without reading any key.

mod builder;

use std::hint::select_unpredictable;
use std::{iter, mem};

use bytemuck::{Pod, Zeroable};
use outrigger_transport::{BufMut, Pool};
use prefetch_index::prefetch_index;
use wide::u32x8;

pub use builder::IndexBuilder;

use super::Allocator;
use crate::Error;
use crate::placement::mix;

/// Stands for the row of a key that has none. No set grows large enough to have this row.
pub const NO_ROW: u32 = u32::MAX;
const INITIAL_SEGMENTS: usize = 64;
/// The number of entries in a bucket.
const SLOTS: usize = 8;
/// A segment with fewer buckets than this doubles when it grows. At this size, the initial segments
/// take 16 MiB together.
const SMALL_BUCKETS: usize = 4096;
/// On average, growth moves at most this many entries for each entry that is inserted.
const MOVES_PER_INSERT: usize = 32;

/// A hash table from a key's hash to the number of its row. It stores no keys, so the caller checks
/// the key in the row.
///
/// The table uses open addressing over buckets of one cache line. The hash is seeded at random, and
/// no result depends on the order of the entries.
///
/// The index consists of many small tables, the segments, which grow and split one at a time
/// (linear hashing). So no pause grows with the number of rows.
pub struct Index {
    segments: Vec<Segment>,
    /// The number of segments, rounded up to a power of two, minus one.
    mask: usize,
    len: usize,
    /// For this many more inserts, a segment grows only when it is nine tenths full, and not at
    /// eight tenths.
    growth_cooldown: usize,
    seed: u64,
    allocator: Allocator,
}

/// One of the small hash tables of an [`Index`], with linear probing from bucket to bucket.
#[derive(Default)]
struct Segment {
    /// The [`Bucket`]s, of whose slots at most about four fifths are taken. They are in a pool's
    /// buffer because those lie in huge pages.
    buckets: BufMut,
    len: usize,
}

/// One cache line of a segment's entries. A bucket fills from the front, and a full bucket
/// overflows into the next one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Bucket {
    /// Part of each key's hash, and zero only in an empty slot.
    tags: [u32; SLOTS],
    rows: [u32; SLOTS],
}

/// The parts of a key's hash that the index uses.
#[derive(Clone, Copy)]
pub struct KeyHash {
    /// The low bits of the number of the key's segment.
    low_bits: u32,
    /// The part that is stored, and is never zero. It also gives the segment's high bits, and the
    /// bucket.
    tag: u32,
}

/// Where the search for a key begins.
#[derive(Clone, Copy)]
pub struct Search<'a> {
    bucket: &'a Bucket,
    tag: u32,
}

impl Search<'_> {
    /// A search in a segment that has no buckets.
    pub const EMPTY: Self = Self { bucket: &Bucket { tags: [0; SLOTS], rows: [0; SLOTS] }, tag: 1 };

    /// Starts to bring the first bucket into cache.
    #[inline(always)]
    pub fn prefetch(self) {
        prefetch_index(std::slice::from_ref(self.bucket), 0);
    }

    /// Searches only the first bucket, with no branch to mispredict. Returns a row that has the
    /// hash or else `NO_ROW`, and whether the search must continue in later buckets.
    #[inline(always)]
    pub fn probe_first_bucket(self) -> (u32, bool) {
        let matches = self.bucket.slots_with(self.tag);
        let row = self.bucket.rows[matches.trailing_zeros() as usize % SLOTS];
        (select_unpredictable(matches == 0, NO_ROW, row), (matches == 0) & self.bucket.is_full())
    }
}

impl Index {
    pub fn new(allocator: Allocator) -> Self {
        let segments = iter::repeat_with(Segment::default).take(INITIAL_SEGMENTS).collect();
        Self {
            segments,
            mask: INITIAL_SEGMENTS - 1,
            len: 0,
            growth_cooldown: 0,
            seed: allocator.hash_seed,
            allocator,
        }
    }

    pub fn bytes(&self) -> usize {
        self.segments.iter().map(|segment| segment.buckets.len()).sum()
    }

    #[inline(always)]
    pub fn hash(&self, key: u64) -> KeyHash {
        let bits = mix(key ^ self.seed);
        KeyHash {
            low_bits: bits as u32 % INITIAL_SEGMENTS as u32,
            tag: ((bits >> 32) as u32).max(1),
        }
    }

    /// Starts to bring the bucket where a search begins into cache.
    #[inline(always)]
    pub fn prefetch(&self, hash: KeyHash) {
        let segment = &self.segments[self.segment_of(hash)];
        prefetch_index(segment.buckets(), segment.home_bucket(hash.tag));
    }

    /// Finds where the search for each of at most `N` keys begins.
    #[inline(always)]
    pub fn start_searches<const N: usize>(&self, keys: &[u64]) -> [Search<'_>; N] {
        // Hashing has a loop of its own, which the compiler turns into vector instructions.
        let (mut numbers, mut tags) = ([0; N], [0; N]);
        for ((number, tag), &key) in numbers.iter_mut().zip(&mut tags).zip(keys) {
            let hash = self.hash(key);
            (*number, *tag) = (self.segment_of(hash) as u32, hash.tag);
        }
        let (mut searches, segments) = ([Search::EMPTY; N], &self.segments[..]);
        for ((search, &number), &tag) in searches[..keys.len()].iter_mut().zip(&numbers).zip(&tags)
        {
            let segment = &segments[number as usize];
            let bucket = segment.buckets().get(segment.home_bucket(tag));
            *search = Search { bucket: bucket.unwrap_or(Search::EMPTY.bucket), tag };
        }
        searches
    }

    /// Starts to bring into cache the bucket after the one where a search begins.
    #[inline(always)]
    pub fn prefetch_second_bucket(&self, hash: KeyHash) {
        let segment = &self.segments[self.segment_of(hash)];
        prefetch_index(segment.buckets(), segment.home_bucket(hash.tag) + 1);
    }

    /// The first row with this hash for which `is_wanted` holds. Rarely, `is_wanted` is asked about
    /// the row of another key with the same hash.
    #[inline(always)]
    pub fn find(&self, hash: KeyHash, is_wanted: impl Fn(u32) -> bool) -> Option<u32> {
        let segment = &self.segments[self.segment_of(hash)];
        let mut position = segment.home_bucket(hash.tag);
        loop {
            let bucket = segment.buckets().get(position)?;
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
            position = segment.next_bucket(position);
        }
    }

    #[inline]
    pub fn insert(&mut self, hash: KeyHash, row: u32) -> Result<(), Error> {
        if self.len >= self.segments.len() * self.segment_rows() {
            self.split()?;
        }
        let number = self.segment_of(hash);
        // Segments fill at the same pace, so without the cooldown all would grow in the same few
        // steps.
        let max_load_tenths = if self.growth_cooldown > 0 { 9 } else { 8 };
        let segment = &self.segments[number];
        if 10 * (segment.len + 1) > max_load_tenths * SLOTS * segment.buckets().len() {
            self.grow(number)?;
        }
        self.len += 1;
        self.growth_cooldown = self.growth_cooldown.saturating_sub(1);
        self.segments[number].insert(hash.tag, row);
        Ok(())
    }

    pub fn remove(&mut self, hash: KeyHash, row: u32) {
        let number = self.segment_of(hash);
        let found = self.segments[number].locate(hash.tag, row);
        let (position, slot) = found.expect("every stored row is in the index");
        self.segments[number].vacate(position, slot);
        self.len -= 1;
    }

    /// Frees one segment on the way to an empty index, and returns its bytes. Returns `None` once
    /// the index is empty. Until then the index must not be searched or changed.
    pub fn clear_some(&mut self) -> Option<usize> {
        if self.len == 0 {
            *self = Self::new(self.allocator.clone());
            return None;
        }
        let segment = self.segments.pop().expect("every entry is in a segment");
        self.len -= segment.len;
        Some(segment.buckets.len())
    }

    /// Changes an entry's row number from `from` to `to`. Does nothing if there is no such entry,
    /// as when the row that was just removed was the last row.
    pub fn renumber(&mut self, hash: KeyHash, from: u32, to: u32) {
        let number = self.segment_of(hash);
        if let Some((position, slot)) = self.segments[number].locate(hash.tag, from) {
            self.segments[number].bucket_mut(position).rows[slot] = to;
        }
    }

    #[inline(always)]
    fn segment_of(&self, hash: KeyHash) -> usize {
        let number = (hash.low_bits as usize | high_bits(hash.tag)) & self.mask;
        select_unpredictable(number < self.segments.len(), number, number & (self.mask >> 1))
    }

    /// The average number of rows in a segment at which one splits. By default it is a quarter of a
    /// million, which take a millisecond or two to move.
    fn segment_rows(&self) -> usize {
        4 * self.allocator.chunk_config.chunk_len
    }

    /// Moves the entries of one segment into a larger segment.
    #[cold]
    fn grow(&mut self, number: usize) -> Result<(), Error> {
        let size = self.segments[number].buckets().len();
        self.allocator.charge_table((next_size(size) - size) * size_of::<Bucket>())?;
        let old = mem::replace(&mut self.segments[number], Segment::with_buckets(next_size(size))?);
        old.for_each(|tag, row| self.segments[number].insert(tag, row));
        self.growth_cooldown = old.len / MOVES_PER_INSERT;
        Ok(())
    }

    /// Splits the next segment in turn into two, by one more bit of the hash.
    #[cold]
    fn split(&mut self) -> Result<(), Error> {
        let bit = 1 << self.segments.len().ilog2();
        let number = self.segments.len() - bit;
        let old = &self.segments[number];
        let mut counts = [0; 2];
        let side = |tag| usize::from(high_bits(tag) & bit != 0);
        old.for_each(|tag, _| counts[side(tag)] += 1);
        let [staying, leaving] = counts.map(|count| Segment::with_buckets(size_for(count)));
        let mut halves = [staying?, leaving?];
        old.for_each(|tag, row| halves[side(tag)].insert(tag, row));
        let [staying, leaving] = halves;
        self.segments[number] = staying;
        self.segments.push(leaving);
        self.mask = 2 * bit - 1;
        Ok(())
    }
}

/// The high bits of a segment's number. They come from the tag, so a split reads no key.
#[inline(always)]
fn high_bits(tag: u32) -> usize {
    tag as usize * INITIAL_SEGMENTS
}

/// The position of the bucket at which the search for a tag begins, in a segment of `size` buckets.
#[inline(always)]
fn home_bucket(tag: u32, size: usize) -> usize {
    ((u64::from(tag) * size as u64) >> 32) as usize
}

impl Segment {
    fn with_buckets(size: usize) -> Result<Self, Error> {
        // The buffer comes from a pool of its own, so that the next growth frees it.
        Ok(Self { buckets: Pool::new().take_zeroed(size * size_of::<Bucket>())?, len: 0 })
    }

    #[inline(always)]
    fn bucket_mut(&mut self, position: usize) -> &mut Bucket {
        &mut self.buckets.as_mut_slice()[position]
    }

    #[inline(always)]
    fn buckets(&self) -> &[Bucket] {
        self.buckets.as_slice()
    }

    #[inline(always)]
    fn home_bucket(&self, tag: u32) -> usize {
        home_bucket(tag, self.buckets.len() / size_of::<Bucket>())
    }

    #[inline(always)]
    fn next_bucket(&self, position: usize) -> usize {
        if position + 1 == self.buckets().len() { 0 } else { position + 1 }
    }

    #[inline(always)]
    fn insert(&mut self, tag: u32, row: u32) {
        let mut position = self.home_bucket(tag);
        while self.buckets()[position].is_full() {
            position = self.next_bucket(position);
        }
        self.bucket_mut(position).push((tag, row));
        self.len += 1;
    }

    /// The position of the bucket that has this entry, and the entry's slot in it.
    fn locate(&self, tag: u32, row: u32) -> Option<(usize, usize)> {
        let mut position = self.home_bucket(tag);
        loop {
            let bucket = self.buckets().get(position)?;
            match (0..SLOTS).find(|&slot| (bucket.tags[slot], bucket.rows[slot]) == (tag, row)) {
                Some(slot) => return Some((position, slot)),
                None if bucket.is_full() => position = self.next_bucket(position),
                None => return None,
            }
        }
    }

    /// Removes an entry from the bucket at `gap`. A search ends at the first bucket that is not
    /// full, so a later entry that overflowed past that bucket is moved back into it, and so on.
    fn vacate(&mut self, mut gap: usize, slot: usize) {
        let mut position = gap;
        let mut may_have_overflowed = self.buckets()[gap].is_full();
        self.bucket_mut(gap).take(slot);
        self.len -= 1;
        let size = self.buckets().len();
        while may_have_overflowed {
            position = self.next_bucket(position);
            let bucket = self.buckets()[position];
            let distance = |from| (position + size - from) % size;
            may_have_overflowed = bucket.is_full();
            let has_passed_gap =
                |&tag: &u32| tag != 0 && distance(self.home_bucket(tag)) >= distance(gap);
            if position != gap
                && let Some(slot) = bucket.tags.iter().position(has_passed_gap)
            {
                let entry = self.bucket_mut(position).take(slot);
                self.bucket_mut(gap).push(entry);
                gap = position;
            }
        }
    }

    /// Calls `visit(tag, row)` for each entry. It goes slot by slot across buckets, because the
    /// entries of one bucket tend to be inserted into one new bucket, where each would wait for the
    /// last one's write.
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

/// The smallest number of buckets that holds `rows` entries at a load of at most four fifths.
fn size_for(rows: usize) -> usize {
    let mut sizes = iter::successors(Some(0), |&size| Some(next_size(size)));
    sizes.find(|size| 4 * SLOTS * size >= 5 * rows).unwrap_or(rows)
}

/// The next larger number of buckets. The sizes fill a pool's blocks exactly. A small segment grows
/// faster, since its memory does not matter.
fn next_size(size: usize) -> usize {
    let power = size.checked_ilog2().map_or(0, |bits| 1 << bits);
    let step = if size < SMALL_BUCKETS { power } else { power / 4 };
    size + step.max(1)
}

impl Bucket {
    /// A mask with a bit for each slot that has this tag, found with no branch to mispredict.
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

    /// Removes and returns the entry in `slot`. The bucket's last entry moves into that slot.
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
    use crate::workers::Workers;

    fn key_of(row: u32) -> u64 {
        u64::from(row) << 10
    }

    fn hash_of(index: &Index, row: u32) -> KeyHash {
        index.hash(key_of(row))
    }

    fn has(index: &Index, row: u32) -> bool {
        index.find(hash_of(index, row), |found| found == row).is_some()
    }

    #[test]
    fn every_key_is_found_through_growth_and_splits_within_the_stated_memory() {
        let splitting = ChunkConfig { chunk_len: 200, ..ChunkConfig::default() };
        for (built_rows, chunk_config) in [0, 300, 150_000]
            .map(|rows| [(rows, ChunkConfig::default()), (rows, splitting)])
            .concat()
        {
            let (allocator, workers) = (Allocator::new(chunk_config, None), Workers::default());
            let mut builder = IndexBuilder::new(built_rows as usize, allocator, &workers).unwrap();
            (0..built_rows).for_each(|row| builder.add(key_of(row), row).unwrap());
            let mut index = builder.finish(key_of, &workers).unwrap().unwrap();
            for row in built_rows..200_000 {
                assert!(!has(&index, row));
                index.insert(hash_of(&index, row), row).unwrap();
            }
            assert!((0..200_000).all(|row| has(&index, row)));
            assert!((9 * 200_000..=20 * 200_000).contains(&index.bytes()), "{}", index.bytes());
            let largest = index.segments.iter().map(|segment| segment.len).max().unwrap();
            assert!(largest < 3 * index.segment_rows(), "{largest}");
        }
    }

    #[test]
    fn a_builder_refuses_two_rows_with_one_key_and_accepts_two_keys_with_one_hash() {
        let workers = Workers::default();
        // Every row is added under the same key, so that the entries overflow their bucket.
        let builds = |key_of: fn(u32) -> u64| {
            let mut builder = IndexBuilder::new(20, Allocator::default(), &workers).unwrap();
            (0..20).for_each(|row| builder.add(7, row).unwrap());
            builder.finish(key_of, &workers).unwrap().is_some()
        };
        assert!(builds(u64::from));
        assert!(!builds(|row| if row == 19 { 10 } else { row.into() }));
    }

    #[test]
    fn growth_moves_a_bounded_number_of_entries_for_each_insert() {
        let mut index = Index::new(Allocator::default());
        for batch in 0..2000 {
            let sizes: Vec<_> =
                index.segments.iter().map(|segment| segment.buckets().len()).collect();
            for row in 500 * batch..500 * (batch + 1) {
                index.insert(hash_of(&index, row), row).unwrap();
            }
            let grown_segments = index
                .segments
                .iter()
                .zip(sizes)
                .filter(|(segment, size)| segment.buckets().len() > *size);
            let moved: usize = grown_segments.map(|(segment, _)| segment.len).sum();
            // Small segments differ too much in their loads to wait for their turns.
            assert!(
                batch < 1000 || moved <= 500 * MOVES_PER_INSERT + 2 * index.len / INITIAL_SEGMENTS,
                "{moved}"
            );
        }
    }

    #[test]
    fn removing_some_keys_leaves_the_others_to_be_found() {
        let (mut index, mut is_present) =
            (Index::new(Allocator::new(ChunkConfig::TINY, None)), [false; 9000]);
        for round in 0..300_000 {
            let row = (mix(round) % 9000) as u32;
            assert_eq!(has(&index, row), is_present[row as usize]);
            is_present[row as usize] ^= true;
            if is_present[row as usize] {
                index.insert(hash_of(&index, row), row).unwrap();
            } else {
                index.remove(hash_of(&index, row), row);
            }
        }
        assert_eq!(index.len, is_present.iter().filter(|&&present| present).count());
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
