//! Reads a sparse table's rows or counters in key order, without ever sorting all of it at once.
//!
//! Each run of rows is sorted on its own, at two bytes a row, and a scan merges the runs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::Store;
use super::keyed::KeyedRows;
use super::rows::key_of;
use crate::Error;

/// The number of consecutive rows in a run. A row's slot, its position within its run, fits a
/// `u16`.
const RUN_ROWS: usize = 1 << u16::BITS;
/// A run's next rows are fetched this far ahead.
const PREFETCH_DISTANCE: usize = 4;

/// The order of one set of rows by key, built a run at a time and kept between scans.
#[derive(Default)]
pub struct KeyOrder {
    /// For each run, the slots of its live rows by rising key.
    runs: Vec<Vec<u16>>,
    /// How many of the set's rows the runs cover, expired rows included.
    sorted_rows: usize,
    /// The store's version when the runs were sorted. It matters only if the table evicts.
    version: u64,
    /// The set's count of removals when the runs were sorted.
    removals: u64,
}

impl KeyOrder {
    /// Discards the order if it is stale, and returns whether it covers all of the set's rows.
    ///
    /// A removal moves rows, and in a table that evicts, rows expire at each version. Either makes
    /// the whole order stale. Otherwise only a run that has grown must be sorted again.
    pub fn covers(&mut self, store: &Store, set: &KeyedRows, evict_after: Option<u64>) -> bool {
        let (version, removals) = (store.version(), set.removals());
        if self.removals != removals || (evict_after.is_some() && self.version != version) {
            *self = Self { version, removals, ..Self::default() };
        }
        self.sorted_rows == set.len() as usize
    }

    /// The number of live rows in the runs.
    pub fn len(&self) -> usize {
        self.runs.iter().map(Vec::len).sum()
    }

    /// Sorts the first run that is incomplete or missing.
    pub fn sort_some(
        &mut self,
        store: &Store,
        set: &KeyedRows,
        evict_after: Option<u64>,
    ) -> Result<(), Error> {
        store.allocator.charge_scratch(size_of::<u16>() * RUN_ROWS)?;
        let run = self.sorted_rows / RUN_ROWS;
        self.runs.truncate(run);
        self.sorted_rows = (set.len() as usize).min((run + 1) * RUN_ROWS);
        let slots = (0..=u16::MAX).take(self.sorted_rows - run * RUN_ROWS);
        let row = |slot| set.get(row_of(run, slot));
        let live = slots.filter(|&slot| !store.now().has_expired(row(slot), evict_after));
        let keys: Vec<_> = live.map(|slot| (key_of(row(slot)), slot)).collect();
        self.runs.push(slots_by_key(&keys));
        Ok(())
    }

    /// The keys above `after` in ascending order, each with its whole stored row.
    pub fn rows<'a>(
        &'a self,
        set: &'a KeyedRows,
        after: Option<u64>,
    ) -> impl Iterator<Item = (u64, &'a [f32])> {
        let row_at =
            |run: usize, position: usize| Some(row_of(run, *self.runs[run].get(position)?));
        // The heap entry for a position in a run is one number, which compares without a branch. It
        // has the key in its high half, so that the smallest key is on top.
        let entry = move |run, position| {
            if let Some(later) = row_at(run, position + PREFETCH_DISTANCE) {
                set.prefetch(later, usize::MAX);
            }
            let key = key_of(set.get(row_at(run, position)?));
            Some(Reverse(u128::from(key) << 64 | (run * RUN_ROWS + position) as u128))
        };
        let first_entry_of_run = |run: usize| {
            let is_skipped = |&slot: &u16| {
                after.is_some_and(|after| key_of(set.get(row_of(run, slot))) <= after)
            };
            entry(run, self.runs[run].partition_point(is_skipped))
        };
        let mut heads: BinaryHeap<_> =
            (0..self.runs.len()).filter_map(first_entry_of_run).collect();
        std::iter::from_fn(move || {
            let mut head = heads.peek_mut()?;
            let (key, place) = ((head.0 >> 64) as u64, head.0 as u64 as usize);
            let (run, position) = (place / RUN_ROWS, place % RUN_ROWS);
            match entry(run, position + 1) {
                Some(next) => *head = next,
                None => {
                    PeekMut::pop(head);
                }
            }
            Some((key, set.get(row_at(run, position)?)))
        })
    }
}

/// Sorts slots by their keys. It first deals them into as many buckets as a run has rows, by the
/// keys' leading bits. Hashed or consecutive keys then leave hardly anything to sort.
fn slots_by_key(entries: &[(u64, u16)]) -> Vec<u16> {
    let (lowest, highest) = entries
        .iter()
        .fold((u64::MAX, 0), |(lowest, highest), &(key, _)| (key.min(lowest), key.max(highest)));
    let range_bits = u64::BITS - highest.saturating_sub(lowest).leading_zeros();
    let buckets = entries.len().next_power_of_two();
    let shift = range_bits.saturating_sub(buckets.ilog2()).min(u64::BITS - 1);
    let bucket_of = |key: u64| ((key - lowest) >> shift) as usize;
    // Each entry is at first a bucket's size, then its start, and last its end.
    let mut bounds = vec![0u32; buckets];
    entries.iter().for_each(|&(key, _)| bounds[bucket_of(key)] += 1);
    bounds.iter_mut().fold(0, |start, bound| start + std::mem::replace(bound, start));
    let mut sorted = vec![(0, 0); entries.len()];
    for &entry in entries {
        let next = &mut bounds[bucket_of(entry.0)];
        sorted[*next as usize] = entry;
        *next += 1;
    }
    bounds.iter().fold(0, |start, &end| {
        sorted[start..end as usize].sort_unstable_by_key(|&(key, _)| key);
        end as usize
    });
    sorted.iter().map(|&(_, slot)| slot).collect()
}

fn row_of(run: usize, slot: u16) -> u32 {
    (run * RUN_ROWS) as u32 + u32::from(slot)
}
