//! Which shard holds which values, and which worker computes which ranks.
//! Checkpoints depend on the functions for shards, so those never change.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::Range;

use crate::wire::{ShardPosition, Worker};

/// The numbers of a job's shards. The first `dense` shards hold the dense tables, and the `sparse`
/// shards after them hold the sparse tables. If `sparse` is 0, every shard holds both kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub dense: u32,
    pub sparse: u32,
}

impl Layout {
    pub fn shards(self) -> usize {
        self.dense as usize + self.sparse as usize
    }

    pub fn position(self, shard: usize) -> ShardPosition {
        ShardPosition { index: shard as u32, dense_shards: self.dense, sparse_shards: self.sparse }
    }

    /// The index of the first shard that holds rows, and the number of such shards.
    fn row_shards(self) -> (u32, u32) {
        if self.sparse > 0 { (self.dense, self.sparse) } else { (0, self.dense) }
    }

    pub fn shard_of_key(self, key: u64) -> usize {
        let (first, count) = self.row_shards();
        first as usize + ((u128::from(mix(key)) * u128::from(count)) >> 64) as usize
    }

    /// The shard that keeps a rank's state.
    pub fn shard_of_rank(self, rank: u32) -> usize {
        rank as usize % self.shards()
    }
}

impl ShardPosition {
    pub fn is_valid(&self) -> bool {
        self.dense_shards > 0
            && u64::from(self.index) < u64::from(self.dense_shards) + u64::from(self.sparse_shards)
    }

    pub fn layout(&self) -> Layout {
        Layout { dense: self.dense_shards, sparse: self.sparse_shards }
    }

    /// The hashes of this shard's keys, as a fraction of all: its index among the shards that hold
    /// rows, and the number of those shards. `None` if this shard holds only dense tables.
    fn key_share(&self) -> Option<(u64, u64)> {
        let (first, count) = self.layout().row_shards();
        Some((self.index.checked_sub(first)?.into(), count.into()))
    }

    /// The fraction of this shard's keys that belong to `other`, which may have another layout. It
    /// is 0 only if no key does.
    pub fn fraction_of_keys_in(&self, other: Self) -> f64 {
        let Some(((own, own_count), (other, other_count))) =
            self.key_share().zip(other.key_share())
        else {
            return 0.0;
        };
        let start = (own * other_count).max(other * own_count);
        let end = ((own + 1) * other_count).min((other + 1) * own_count);
        end.saturating_sub(start) as f64 / other_count as f64
    }

    /// The indices that this shard holds of a dense table of `len` values.
    pub fn dense_range(&self, len: u64) -> Range<usize> {
        let shards = u128::from(self.dense_shards);
        let bound = |index: u128| (u128::from(len) * index.min(shards) / shards) as usize;
        bound(self.index.into())..bound(u128::from(self.index) + 1)
    }
}

impl Worker {
    /// This worker's part of a job's ranks. It is empty if there is no such worker, or if the job has
    /// more workers than ranks.
    pub fn ranks(self, trainers: u32) -> Range<u32> {
        let count = if self.count == 0 { trainers } else { self.count };
        if self.index >= count || count > trainers {
            return 0..0;
        }
        let bound = |index: u32| (u64::from(index) * u64::from(trainers) / u64::from(count)) as u32;
        bound(self.index)..bound(self.index + 1)
    }
}

/// The ranks that one of a job's `workers` computes, if the job has `trainers` ranks. There are none if
/// `worker` is not below `workers`, or if `workers` is above `trainers`.
pub fn ranks_of_worker(worker: u32, workers: NonZeroU32, trainers: u32) -> Range<u32> {
    Worker { index: worker, count: workers.get() }.ranks(trainers)
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { dense: 1, sparse: 0 } => write!(f, "1 shard"),
            Self { dense, sparse: 0 } => write!(f, "{dense} shards"),
            Self { dense, sparse } => write!(f, "{dense} dense and {sparse} sparse shards"),
        }
    }
}

impl fmt::Display for ShardPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shard {} of {}", self.index, self.dense_shards)?;
        if self.sparse_shards > 0 {
            write!(f, " dense and {} sparse", self.sparse_shards)?;
        }
        Ok(())
    }
}

/// SplitMix64's output function. It spreads keys evenly, although they are often consecutive or multiples of a power of two.
pub fn mix(key: u64) -> u64 {
    let key = (key ^ (key >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let key = (key ^ (key >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    key ^ (key >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_is_splitmix64() {
        // The generator's published first output from seed 0.
        assert_eq!(mix(0x9e37_79b9_7f4a_7c15), 0xe220_a839_7b1d_cdaf);
    }

    #[test]
    fn regular_keys_spread_evenly_over_the_sparse_shards() {
        for stride in [1, 1024] {
            let mut counts = [0; 6];
            for key in 0..100_000 {
                counts[Layout { dense: 2, sparse: 4 }.shard_of_key(key * stride)] += 1;
            }
            assert_eq!(counts[..2], [0, 0]);
            assert!(counts[2..].iter().all(|count| (23_750..26_250).contains(count)), "{counts:?}");
        }
    }

    #[test]
    fn a_shards_keys_go_to_the_few_shards_that_overlap_it() {
        let second_of_two = Layout { dense: 2, sparse: 0 }.position(1);
        let new = Layout { dense: 1, sparse: 5 };
        let fractions =
            [0, 1, 2, 3, 4, 5].map(|it| second_of_two.fraction_of_keys_in(new.position(it)));
        assert_eq!(fractions, [0.0, 0.0, 0.0, 0.2, 0.4, 0.4]);
        assert_eq!(new.position(0).fraction_of_keys_in(second_of_two), 0.0);
    }

    #[test]
    fn workers_tile_the_ranks() {
        let ranks = |count| [0, 1, 2, 3].map(|index| Worker { index, count }.ranks(8));
        assert_eq!(ranks(3), [0..2, 2..5, 5..8, 0..0]);
        assert_eq!(ranks(0), [0..1, 1..2, 2..3, 3..4]);
        assert!(ranks(9).iter().all(Range::is_empty));
    }

    #[test]
    fn dense_ranges_tile_the_table_and_skip_sparse_shards() {
        let layout = Layout { dense: 3, sparse: 1 };
        let ranges = |len| [0, 1, 2, 3].map(|shard| layout.position(shard).dense_range(len));
        assert_eq!(ranges(10), [0..3, 3..6, 6..10, 10..10]);
        assert_eq!(ranges(1), [0..0, 0..0, 0..1, 1..1]);
    }
}
