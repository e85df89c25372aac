//! Turns a batch's keys into the distinct ones, grouped by shard.

use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;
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
    distinct: Buf,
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

    pub(super) fn rows_of(&self, shard: usize) -> Range<usize> {
        self.starts[shard]..self.starts[shard + 1]
    }

    pub(super) fn keys_of(&self, shard: usize) -> Buf {
        let rows = self.rows_of(shard);
        self.distinct.slice(8 * rows.start..8 * rows.end)
    }
}

/// Kept between batches for its memory.
#[derive(Default)]
pub struct Router {
    /// Each key's number among the distinct ones, in order of appearance.
    numbers: HashMap<u64, u32>,
    /// By number: the key, and first its shard, then its row.
    seen: Vec<(u64, u32)>,
}

impl Router {
    pub fn route(&mut self, keys: &[u64], layout: Layout, pool: &Pool) -> Result<Keys, Error> {
        if keys.len() as u64 > MAX_ROWS {
            return Err(Error::Invalid(format!(
                "a batch has at most {MAX_ROWS} keys, not {}",
                keys.len()
            )));
        }
        self.numbers.clear();
        self.seen.clear();
        let mut starts = vec![0; layout.shards() + 1];
        let mut slots = pool.take(4 * keys.len())?;
        for (slot, &key) in slots.as_mut_slice::<u32>().iter_mut().zip(keys) {
            *slot = *self.numbers.entry(key).or_insert_with(|| {
                let shard = layout.shard_of_key(key);
                starts[shard + 1] += 1;
                self.seen.push((key, shard as u32));
                (self.seen.len() - 1) as u32
            });
        }
        for shard in 0..layout.shards() {
            starts[shard + 1] += starts[shard];
        }

        let mut distinct = pool.take(8 * self.seen.len())?;
        let (ordered, mut next_rows) = (distinct.as_mut_slice::<u64>(), starts.clone());
        for (key, place) in &mut self.seen {
            let row = &mut next_rows[*place as usize];
            ordered[*row] = *key;
            *place = *row as u32;
            *row += 1;
        }
        for slot in slots.as_mut_slice::<u32>() {
            *slot = self.seen[*slot as usize].1;
        }
        Ok(Keys {
            distinct: distinct.freeze(),
            slots: slots.freeze(),
            starts: starts.into(),
            layout,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_share_a_row_and_each_shard_has_only_its_own() {
        let (layout, given) =
            (Layout { dense: 3, sparse: 0 }, [7, u64::MAX, 0, 7, 1 << 32, 0, 5, 6]);
        let keys = Router::default().route(&given, layout, &Pool::new()).unwrap();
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
