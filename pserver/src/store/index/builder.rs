//! Builds an index for all rows of a set at once, several times faster than inserting them singly.
//!
//! Inserting into a large index misses the cache for every row. So each entry is first appended to
//! a list for its segment, and each list is then hashed while its segment is in cache. A list lies
//! in the memory of its segment's buckets, so building takes hardly more memory than the index.

use std::mem;

use outrigger_transport::Pool;
use prefetch_index::prefetch_index;

use super::{Bucket, INITIAL_SEGMENTS, Index, SLOTS, Segment, home_bucket, size_for};
use crate::Error;
use crate::store::Allocator;
use crate::vectors::with_widest_simd;
use crate::workers::Workers;

/// A tag and a row's number.
type Entry = [u32; 2];

/// A bucket is prefetched this many entries ahead.
const PREFETCH_DISTANCE: usize = 32;
/// The number of entries that are appended to a list at a time.
const BATCH_LEN: usize = 32;

/// Collects the keys of a set's rows, and then makes their [`Index`].
pub struct IndexBuilder {
    /// The index, whose segments hold lists of entries in place of their buckets.
    index: Index,
    /// For each segment, the entries that have yet to join its list. Unlike the ends of the lists,
    /// the batches lie close together, and so they stay in cache.
    batches: Vec<[Entry; BATCH_LEN]>,
    /// The number of entries in each batch.
    batch_lens: Vec<u8>,
}

impl IndexBuilder {
    /// Allocates an index for about this many rows.
    pub fn new(rows: usize, allocator: Allocator, workers: &Workers) -> Result<Self, Error> {
        let mut index = Index::new(allocator);
        let count = rows.div_ceil(index.segment_rows()).max(INITIAL_SEGMENTS);
        let rounded_count = count.next_power_of_two();
        let new_buffer = |number| {
            // A segment that has not split in this round holds twice as many rows as the others.
            let is_unsplit = (count - rounded_count / 2..rounded_count / 2).contains(&number);
            let size = size_for(rows / rounded_count * if is_unsplit { 2 } else { 1 });
            let bytes = size * size_of::<Bucket>();
            Ok((Pool::new().take(bytes)?, bytes))
        };
        let buffers = (0..count).map(new_buffer).collect::<Result<_, Error>>()?;
        let buffers = index.allocator.populate_for_table(buffers, workers)?;
        index.segments = buffers.into_iter().map(|buckets| Segment { buckets, len: 0 }).collect();
        index.mask = rounded_count - 1;
        Ok(Self { index, batches: vec![[[0; 2]; BATCH_LEN]; count], batch_lens: vec![0; count] })
    }

    #[inline(always)]
    pub fn add(&mut self, key: u64, row: u32) -> Result<(), Error> {
        let hash = self.index.hash(key);
        let number = self.index.segment_of(hash);
        let len = usize::from(self.batch_lens[number]);
        self.batches[number][len] = [hash.tag, row];
        self.batch_lens[number] += 1;
        if len + 1 == BATCH_LEN { self.append_batch(number) } else { Ok(()) }
    }

    /// Moves a segment's batch to the end of its list.
    #[inline(never)]
    fn append_batch(&mut self, number: usize) -> Result<(), Error> {
        let batch = &self.batches[number][..mem::take(&mut self.batch_lens[number]).into()];
        let segment = &mut self.index.segments[number];
        let end = segment.len + batch.len();
        // The segment got more than its share of the keys. It must not end up over nine tenths full.
        if 10 * end > 9 * SLOTS * segment.buckets().len() {
            self.index
                .allocator
                .charge_table(size_for(end) * size_of::<Bucket>() - segment.buckets.len())?;
            let old =
                mem::replace(&mut segment.buckets, Segment::with_buckets(size_for(end))?.buckets);
            segment.buckets[..old.len()].copy_from_slice(&old);
        }
        let list: &mut [Entry] = segment.buckets.as_mut_slice();
        list[segment.len..end].copy_from_slice(batch);
        segment.len = end;
        // The processor cannot follow this many lists by itself.
        for position in (end..end + BATCH_LEN).step_by(SLOTS) {
            prefetch_index(&*list, position);
        }
        Ok(())
    }

    /// Turns the lists into hash tables. Returns `None` if two rows have the same key.
    pub fn finish(
        mut self,
        key_of: impl Fn(u32) -> u64 + Sync,
        workers: &Workers,
    ) -> Result<Option<Index>, Error> {
        (0..self.batches.len()).try_for_each(|number| self.append_batch(number))?;
        let mut index = self.index;
        index.len = index.segments.iter().map(|segment| segment.len).sum();
        // The segments of one job share the scratch space for their lists.
        let job_len = index.segments.len().div_ceil(8 * workers.threads());
        let mut jobs: Vec<_> = index.segments.chunks_mut(job_len).map(|job| (job, true)).collect();
        workers.run(true, &mut jobs, |(segments, are_keys_distinct)| {
            let mut list = Vec::new();
            *are_keys_distinct = segments.iter_mut().all(|segment| {
                with_widest_simd(
                    #[inline(always)]
                    || hash_list(segment, &mut list, &key_of),
                )
            });
        });
        Ok(jobs.iter().all(|&(_, are_keys_distinct)| are_keys_distinct).then_some(index))
    }
}

/// Turns one segment's list into buckets, by way of a copy in `list`. Returns `false` if two rows
/// have the same key.
#[inline(always)]
fn hash_list(segment: &mut Segment, list: &mut Vec<Entry>, key_of: impl Fn(u32) -> u64) -> bool {
    list.clear();
    list.extend_from_slice(&segment.buckets.as_slice()[..segment.len]);
    segment.buckets.fill(0);
    let buckets: &mut [Bucket] = segment.buckets.as_mut_slice();
    let size = buckets.len();
    for (number, &[tag, row]) in list.iter().enumerate() {
        if let Some(&[later_tag, _]) = list.get(number + PREFETCH_DISTANCE) {
            prefetch_index(&*buckets, home_bucket(later_tag, size));
        }
        let mut position = home_bucket(tag, size);
        loop {
            let bucket = &mut buckets[position];
            let has_same_key =
                |slot| bucket.tags[slot] == tag && key_of(bucket.rows[slot]) == key_of(row);
            if bucket.slots_with(tag) != 0 && (0..SLOTS).any(has_same_key) {
                return false;
            }
            if !bucket.is_full() {
                bucket.push((tag, row));
                break;
            }
            position = if position + 1 == size { 0 } else { position + 1 };
        }
    }
    true
}
