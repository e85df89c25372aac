//! Finds the row of a key among a saved table's keys, which ascend.

use outrigger_pserver::{Buf, BufMut, Pool};
use prefetch_index::prefetch_index;

use super::input::CHUNK_BYTES;
use super::tensor::FileTensor;
use crate::error::Result;

/// The row number of a key that the table lacks.
pub(super) const NO_ROW: u64 = u64::MAX;
/// The memory for one key, including its share of the buckets.
const BYTES_PER_KEY: u64 = 16;
/// The number of keys that are compared at once, without a branch. Few buckets have more.
const WINDOW: usize = 4;
/// Keys on disk are read at least this many at a time, so that neighbours share a call.
const MIN_STRIDE: usize = 256;

/// Maps the keys of a saved hashed table to row numbers, within a memory budget.
pub(super) struct KeyIndex {
    /// The table's keys in the file.
    stored: FileTensor,
    search: Search,
}

/// How a [`KeyIndex`] searches: among all the keys in memory, or in blocks that it reads from disk.
enum Search {
    InMemory(Buckets),
    /// Memory holds every `stride`-th key as a fence. A search among the fences tells which block
    /// of keys to read.
    OnDisk {
        fence_keys: Vec<u64>,
        stride: usize,
    },
}

/// An in-memory index that cuts the range of the keys into equal buckets. Hashed keys fill the
/// buckets evenly, with about one key each.
struct Buckets {
    /// All the keys as `u64`, followed by padding so that a [`WINDOW`] never reaches past the end.
    keys: Buf,
    /// The index of each bucket's first key, and then the number of keys, as `u32`.
    starts: Buf,
    /// The smallest key.
    min_key: u64,
    /// A key's bucket is `(key - least) >> shift`.
    shift: u32,
}

impl KeyIndex {
    /// Builds an index that takes about `memory` bytes at most.
    pub fn new(stored: FileTensor, memory: u64) -> Result<Self> {
        if BYTES_PER_KEY * stored.len <= memory {
            let search = Search::InMemory(Buckets::new(&stored)?);
            return Ok(Self { stored, search });
        }
        let stride = ((8 * stored.len).div_ceil(memory.max(1)) as usize)
            .max(MIN_STRIDE)
            .min(stored.len as usize);
        let (mut fence_keys, chunk_len) = (Vec::new(), (CHUNK_BYTES / 8).next_multiple_of(stride));
        for first in (0..stored.len).step_by(chunk_len) {
            let chunk = stored.read_keys(first, chunk_len.min((stored.len - first) as usize))?;
            fence_keys.extend(chunk.into_iter().step_by(stride));
        }
        Ok(Self { stored, search: Search::OnDisk { fence_keys, stride } })
    }

    /// The memory that the index takes.
    pub fn bytes(&self) -> u64 {
        match &self.search {
            Search::InMemory(buckets) => (buckets.keys.len() + buckets.starts.len()) as u64,
            Search::OnDisk { fence_keys, .. } => size_of_val(&fence_keys[..]) as u64,
        }
    }

    /// Whether both indices are known to have the same keys. Keys on disk are not compared.
    pub fn has_keys_of(&self, other: &Self) -> bool {
        match (&self.search, &other.search) {
            (Search::InMemory(own), Search::InMemory(others)) => own.keys[..] == others.keys[..],
            _ => false,
        }
    }

    pub fn read_keys(&self, first: u64, count: usize) -> Result<Vec<u64>> {
        self.stored.read_keys(first, count)
    }

    /// Fills `row_numbers`, which is empty, with the row of each key or [`NO_ROW`].
    pub fn find(&self, keys: &[u64], row_numbers: &mut Vec<u64>) -> Result<()> {
        let (fence_keys, stride) = match &self.search {
            Search::InMemory(buckets) => {
                buckets.find(keys, row_numbers);
                return Ok(());
            }
            Search::OnDisk { fence_keys, stride } => (fence_keys, *stride),
        };
        row_numbers.resize(keys.len(), NO_ROW);
        let mut sorted: Vec<(u64, usize)> = keys.iter().copied().zip(0..).collect();
        sorted.sort_unstable_by_key(|&(key, _)| key);
        // Visit the keys in ascending order, so that each block is read at most once. `first` is
        // the row number of the block's first key.
        let (mut block, mut first) = (Vec::new(), 0);
        for occurrences in sorted.chunk_by(|a, b| a.0 == b.0) {
            let key = occurrences[0].0;
            if block.last().is_none_or(|&last| key > last) {
                let Some(fence) = fence_keys.partition_point(|&fence| fence <= key).checked_sub(1)
                else {
                    continue;
                };
                if block.is_empty() || first != (fence * stride) as u64 {
                    first = (fence * stride) as u64;
                    block = self
                        .stored
                        .read_keys(first, stride.min((self.stored.len - first) as usize))?;
                }
            }
            if let Ok(offset) = block.binary_search(&key) {
                for &(_, index) in occurrences {
                    row_numbers[index] = first + offset as u64;
                }
            }
        }
        Ok(())
    }
}

impl Buckets {
    fn new(stored: &FileTensor) -> Result<Self> {
        let count = stored.len as usize;
        let mut padded = zeroed(size_of::<u64>() * (count + WINDOW + 1))?;
        let (keys, padding) = padded.as_mut_slice::<u64>().split_at_mut(count);
        padding.fill(u64::MAX);
        for (first, chunk) in (0..).step_by(CHUNK_BYTES / 8).zip(keys.chunks_mut(CHUNK_BYTES / 8)) {
            chunk.copy_from_slice(&stored.read_keys(first, chunk.len())?);
        }
        let (min_key, max_key) =
            (keys.first().copied().unwrap_or(0), keys.last().copied().unwrap_or(0));
        let bucket_bits = count.max(2).next_power_of_two().ilog2();
        let shift = (u64::BITS - (max_key - min_key).leading_zeros()).saturating_sub(bucket_bits);
        let mut buffer = zeroed(size_of::<u32>() * (((max_key - min_key) >> shift) as usize + 2))?;
        let starts = buffer.as_mut_slice::<u32>();
        for &key in &*keys {
            starts[((key - min_key) >> shift) as usize + 1] += 1;
        }
        for bucket in 1..starts.len() {
            starts[bucket] += starts[bucket - 1];
        }
        Ok(Self { keys: padded.freeze(), starts: buffer.freeze(), min_key, shift })
    }

    /// Appends the row number of each key. Prefetches in separate sweeps, so that the cache misses
    /// of many keys overlap.
    fn find(&self, keys: &[u64], row_numbers: &mut Vec<u64>) {
        let (stored, starts) = (self.keys.as_slice::<u64>(), self.starts.as_slice::<u32>());
        let (last_bucket, count) = (starts.len() - 2, stored.len() - WINDOW - 1);
        let bucket =
            |key: u64| ((key.saturating_sub(self.min_key) >> self.shift) as usize).min(last_bucket);
        for keys in keys.chunks(256) {
            let first = row_numbers.len();
            keys.iter().for_each(|&key| prefetch_index(starts, bucket(key)));
            row_numbers.extend(keys.iter().map(|&key| {
                let start = starts[bucket(key)] as usize;
                // A window may reach into the next cache line.
                prefetch_index(stored, start);
                prefetch_index(stored, start + WINDOW - 1);
                start as u64
            }));
            for (row_number, &key) in row_numbers[first..].iter_mut().zip(keys) {
                let start = *row_number as usize;
                let mut index = start
                    + stored[start..start + WINDOW].iter().filter(|&&other| other < key).count();
                if index == start + WINDOW {
                    let end = (starts[bucket(key) + 1] as usize).max(index);
                    index += stored[index..end].partition_point(|&other| other < key);
                }
                *row_number =
                    if (stored[index] == key) & (index < count) { index as u64 } else { NO_ROW };
            }
        }
    }
}

/// Allocates zeroed memory for random access. The pool's large buffers lie on huge pages, which
/// avoid most TLB misses.
pub(super) fn zeroed(bytes: usize) -> Result<BufMut> {
    Ok(Pool::new().take_zeroed(bytes).map_err(outrigger_pserver::Error::from)?)
}
