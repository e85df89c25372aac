//! Tells, before a step is applied, which keys may read differently after it.

use std::collections::BTreeMap;

use super::filter::KeyFilter;
use super::{PushedWrite, RankPush, Store, UpdateNumber};

/// The keys that one step changes, by table. A key changes if any rank pushes or writes it, if its
/// row expires, or if its table is reset. Only a pushed key can be admitted.
pub struct StepChanges<'a> {
    store: &'a Store,
    pushes: &'a [RankPush],
    /// The filter of each table that has been asked about, or `None` if the step resets the table.
    filters: BTreeMap<usize, Option<KeyFilter>>,
}

/// The keys whose update a pull is waiting for, by table.
pub struct UrgentKeys(BTreeMap<usize, KeyFilter>);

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
        let filter = filter.or_insert_with(|| pushed_keys(table, pushes, store));
        let Some(filter) = filter else { return (0..keys.len() as u32).collect() };
        let verdicts = filter.test(keys);
        let mut changed = verdicts.passed();
        let sparse = store.sparse(table).expect("only a sparse table has keys");
        if sparse.evict_after().is_some() {
            let next = UpdateNumber::after(store.progress.updates.wrapping_add(1));
            let expires = |&at: &u32| sparse.expires_between(rows[at as usize], store.now(), next);
            changed.extend(verdicts.rejected().into_iter().filter(expires));
        }
        changed
    }
}

/// A filter of the keys that `pushes` have for a table, or `None` if one of them resets it.
fn pushed_keys(table: usize, pushes: &[RankPush], store: &Store) -> Option<KeyFilter> {
    let mut parts: Vec<_> = pushes.iter().filter_map(|push| push.parts.get(&table)).collect();
    let writes = pushes.iter().flat_map(|push| &push.writes);
    for (_, write) in writes.filter(|(written, _)| *written == table) {
        match write {
            PushedWrite::Values { part, .. } => parts.push(part),
            PushedWrite::Reset { .. } => return None,
        }
    }
    let lists: Vec<_> = parts.iter().map(|part| part.keys.as_slice()).collect();
    Some(KeyFilter::new(&lists, store.allocator.hash_seed))
}

impl UrgentKeys {
    pub fn new(keys_by_table: &BTreeMap<usize, Vec<u64>>, store: &Store) -> Self {
        let filter = |keys: &[u64]| KeyFilter::new(&[keys], store.allocator.hash_seed);
        Self(keys_by_table.iter().map(|(&table, keys)| (table, filter(keys))).collect())
    }

    /// The positions in `keys` of all urgent keys with a few others, and the remaining positions.
    pub(super) fn partition(&self, table: usize, keys: &[u64]) -> [Vec<u32>; 2] {
        match self.0.get(&table) {
            Some(filter) => {
                let verdicts = filter.test(keys);
                [verdicts.passed(), verdicts.rejected()]
            }
            None => [Vec::new(), (0..keys.len() as u32).collect()],
        }
    }
}
