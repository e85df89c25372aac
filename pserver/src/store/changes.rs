//! Tells, before a step is applied, which keys may read differently after it.

use std::collections::BTreeMap;

use super::{PushedWrite, RankPush, Store, UpdateNumber};

/// A filter has at least this many bits for each key, so that under 1% of other keys pass it.
const BITS_PER_KEY: usize = 32;

/// The keys that one step changes, by table. A key changes if any rank pushes or writes it, if its
/// row expires, or if its table is reset. Only a pushed key can be admitted.
pub struct StepChanges<'a> {
    store: &'a Store,
    pushes: &'a [RankPush],
    /// The filter of each table that has been asked about, or `None` if the step resets the table.
    filters: BTreeMap<usize, Option<KeyFilter>>,
}

/// A Bloom filter that keeps both bits of a key in one word.
struct KeyFilter {
    words: Vec<u64>,
    /// Seeds the hash. It affects only which unchanged rows are sent again.
    seed: u64,
}

impl<'a> StepChanges<'a> {
    pub fn new(store: &'a Store, pushes: &'a [RankPush]) -> Self {
        Self { store, pushes, filters: BTreeMap::new() }
    }

    /// The positions in `keys` of all keys that the step changes, and of a few others. `rows` has
    /// the row numbers that [`Sparse::gather`](super::Sparse::gather) found at the present version.
    pub fn positions_among(&mut self, table: usize, keys: &[u64], rows: &[u32]) -> Vec<u32> {
        if keys.is_empty() {
            return Vec::new();
        }
        let (store, pushes) = (self.store, self.pushes);
        let filter = self.filters.entry(table);
        let filter = filter.or_insert_with(|| KeyFilter::of(table, pushes, store));
        let Some(filter) = filter else { return (0..keys.len() as u32).collect() };
        let sparse = store.sparse(table).expect("only a sparse table has keys");
        let (now, next) =
            (store.now(), UpdateNumber::after(store.progress.updates.wrapping_add(1)));
        let (mut positions, mut count) = (vec![0; keys.len()], 0);
        for (position, (&key, &row)) in (0..).zip(keys.iter().zip(rows)) {
            // Always write the position, and count it only if needed, to avoid a branch.
            positions[count] = position;
            count += usize::from(filter.may_hold(key) | sparse.expires_between(row, now, next));
        }
        positions.truncate(count);
        positions
    }
}

impl KeyFilter {
    /// A filter of the keys that `pushes` have for a table, or `None` if one of them resets it.
    fn of(table: usize, pushes: &[RankPush], store: &Store) -> Option<Self> {
        let mut parts: Vec<_> = pushes.iter().filter_map(|push| push.parts.get(&table)).collect();
        let writes = pushes.iter().flat_map(|push| &push.writes);
        for (_, write) in writes.filter(|(written, _)| *written == table) {
            match write {
                PushedWrite::Values { part, .. } => parts.push(part),
                PushedWrite::Reset { .. } => return None,
            }
        }
        let count: usize = parts.iter().map(|part| part.keys.len() / 8).sum();
        let words = vec![0; (count * BITS_PER_KEY / 64).next_power_of_two()];
        let mut filter = Self { words, seed: store.allocator.hash_seed };
        for part in parts {
            for &key in part.keys.as_slice() {
                let (word, bits) = filter.locate(key);
                filter.words[word] |= bits;
            }
        }
        Some(filter)
    }

    #[inline(always)]
    fn may_hold(&self, key: u64) -> bool {
        let (word, bits) = self.locate(key);
        self.words[word] & bits == bits
    }

    /// The index of a key's word, and the mask of its bits in that word.
    #[inline(always)]
    fn locate(&self, key: u64) -> (usize, u64) {
        let product = u128::from(key ^ self.seed) * 0x9e37_79b9_7f4a_7c15;
        let hash = product as u64 ^ (product >> 64) as u64;
        ((hash >> 12) as usize & (self.words.len() - 1), 1 << (hash % 64) | 1 << ((hash >> 6) % 64))
    }
}
