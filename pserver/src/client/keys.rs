//! Turns a batch's keys into the distinct ones, grouped by shard.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::Arc;

use outrigger_transport::{Buf, Pool};

use crate::Error;
use crate::placement::Layout;
use crate::wire::MAX_ROWS;

/// Distinct keys, in the order in which their rows are pulled and pushed. Cloning is cheap.
///
/// Each shard's rows lie together, so they travel without a copy. The order therefore depends on
/// the number of shards: a sum across rows in this order would make the result depend on it too.
#[derive(Clone, Debug)]
pub struct Keys {
    /// Each row's key, as `u64` values.
    distinct: Buf,
    /// For each key of the batch, the number of its row, as `u32` values.
    slots: Buf,
    /// Shard `n` has the rows from `starts[n]` to `starts[n + 1]`.
    starts: Arc<[usize]>,
    layout: Layout,
}

impl Keys {
    /// The number of distinct keys, and so of rows.
    pub fn len(&self) -> usize {
        self.distinct().len()
    }

    /// Whether there is no key.
    pub fn is_empty(&self) -> bool {
        self.distinct.is_empty()
    }

    /// Each row's key.
    pub fn distinct(&self) -> &[u64] {
        self.distinct.as_slice()
    }

    /// For each key given to [`Client::route`](crate::Client::route), the number of its row.
    pub fn slots(&self) -> &[u32] {
        self.slots.as_slice()
    }

    pub(super) fn layout(&self) -> Layout {
        self.layout
    }

    /// The numbers of the rows that a shard holds.
    pub(super) fn rows_of(&self, shard: usize) -> Range<usize> {
        self.starts[shard]..self.starts[shard + 1]
    }

    /// The keys of the rows that a shard holds.
    pub(super) fn keys_of(&self, shard: usize) -> Buf {
        let rows = self.rows_of(shard);
        self.distinct.slice(8 * rows.start..8 * rows.end)
    }
}

/// Makes [`Keys`] from a batch's keys. A client keeps one router, so that its memory is reused.
pub struct Router {
    /// A hash table with open addressing. Each bucket holds an index into `seen`, or zero if it is empty.
    buckets: Vec<u32>,
    /// The distinct keys in order of appearance, from index 1.
    seen: Vec<u64>,
    /// For each distinct key, at first its shard, and later its row.
    rows: Vec<u32>,
    /// Seeds the hash. It does not affect the result.
    seed: u64,
}

impl Router {
    pub fn new(seed: u64) -> Self {
        Self { buckets: Vec::new(), seen: Vec::new(), rows: Vec::new(), seed }
    }

    pub fn route(&mut self, keys: &[u64], layout: Layout, pool: &Pool) -> Result<Keys, Error> {
        if keys.len() as u64 > MAX_ROWS {
            return Err(Error::Invalid(format!(
                "a batch has at most {MAX_ROWS} keys, not {}",
                keys.len()
            )));
        }
        let mut slots = pool.take(4 * keys.len())?;
        let count = self.number_keys(keys, slots.as_mut_slice());
        let seen = &self.seen[1..=count];
        if layout.shards() == 1 {
            return Ok(Keys {
                distinct: pool.copy(seen)?,
                slots: slots.freeze(),
                starts: [0, count].into(),
                layout,
            });
        }

        self.rows.clear();
        self.rows.extend(seen.iter().map(|&key| layout.shard_of_key(key) as u32));
        // A counting sort groups the keys by shard.
        let mut starts = vec![0; layout.shards() + 1];
        for &shard in &self.rows {
            starts[shard as usize + 1] += 1;
        }
        for shard in 0..layout.shards() {
            starts[shard + 1] += starts[shard];
        }
        let mut distinct = pool.take(8 * count)?;
        let (ordered, mut next_rows) = (distinct.as_mut_slice::<u64>(), starts.clone());
        for (&key, shard_then_row) in seen.iter().zip(&mut self.rows) {
            let row = &mut next_rows[*shard_then_row as usize];
            ordered[*row] = key;
            *shard_then_row = *row as u32;
            *row += 1;
        }
        for slot in slots.as_mut_slice::<u32>() {
            *slot = self.rows[*slot as usize];
        }
        Ok(Keys {
            distinct: distinct.freeze(),
            slots: slots.freeze(),
            starts: starts.into(),
            layout,
        })
    }

    /// Numbers the distinct keys from 0 in order of appearance, and says how many there are.
    ///
    /// Whether a key is new cannot be predicted, so no branch depends on that.
    fn number_keys(&mut self, keys: &[u64], slots: &mut [u32]) -> usize {
        self.buckets.clear();
        self.buckets.resize((4 * keys.len()).next_power_of_two(), 0);
        self.seen.resize(keys.len() + 1, 0);
        let (mask, mut count) = (self.buckets.len() - 1, 0);
        for (slot, &key) in slots.iter_mut().zip(keys) {
            // An empty bucket points at `seen[0]`, so this makes the search stop there too.
            self.seen[0] = key;
            let product = u128::from(key ^ self.seed) * 0x9e37_79b9_7f4a_7c15;
            let mut bucket = (product as u64 ^ (product >> 64) as u64) as usize & mask;
            while self.seen[self.buckets[bucket] as usize] != key {
                bucket = (bucket + 1) & mask;
            }
            self.seen[count as usize + 1] = key;
            let is_new = self.buckets[bucket] == 0;
            count += u32::from(is_new);
            self.buckets[bucket] = select_unpredictable(is_new, count, self.buckets[bucket]);
            *slot = self.buckets[bucket] - 1;
        }
        count as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_share_a_row_and_each_shard_has_only_its_own() {
        let (layout, given) =
            (Layout { dense: 3, sparse: 0 }, [7, u64::MAX, 0, 7, 1 << 32, 0, 5, 6]);
        let keys = Router::new(0).route(&given, layout, &Pool::new()).unwrap();
        assert_eq!(keys.len(), 6);
        let through_slots: Vec<_> =
            keys.slots().iter().map(|&slot| keys.distinct()[slot as usize]).collect();
        assert_eq!(through_slots, given);
        for shard in 0..3 {
            assert!(
                keys.keys_of(shard)
                    .as_slice::<u64>()
                    .iter()
                    .all(|&key| layout.shard_of_key(key) == shard)
            );
        }
        assert_eq!((0..3).map(|shard| keys.rows_of(shard).len()).sum::<usize>(), 6);
    }
}
