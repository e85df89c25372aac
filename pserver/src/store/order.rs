//! Reads a sparse table in key order, without ever sorting all of it at once.
//!
//! Each run of rows is sorted on its own, at two bytes a row, and a scan merges the runs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::Store;
use super::sparse::Sparse;
use crate::Error;

const RUN_ROWS: usize = 1 << u16::BITS;
/// A run's next rows are fetched this far ahead.
const AHEAD: usize = 4;

#[derive(Default)]
pub struct KeyOrder {
    /// For each run, the slots of its live rows by rising key.
    runs: Vec<Vec<u16>>,
    /// The rows in those runs, expired ones too.
    sorted: usize,
    version: u64,
}

impl KeyOrder {
    /// Without eviction rows never move, so only a run that grew is stale.
    pub fn covers(&mut self, store: &Store, table: &Sparse) -> bool {
        if table.evicts() && self.version != store.version() {
            *self = Self { version: store.version(), ..Self::default() };
        }
        self.sorted == table.len()
    }

    pub fn len(&self) -> usize {
        self.runs.iter().map(Vec::len).sum()
    }

    /// Sorts one run.
    pub fn sort_some(&mut self, store: &Store, table: &Sparse) -> Result<(), Error> {
        store.allocator.charge_scratch(size_of::<u16>() * RUN_ROWS)?;
        let run = self.sorted / RUN_ROWS;
        self.runs.truncate(run);
        self.sorted = table.len().min((run + 1) * RUN_ROWS);
        let slots = (0..=u16::MAX).take(self.sorted - run * RUN_ROWS);
        let live = slots.filter(|&slot| !table.has_expired(row_of(run, slot), store.now()));
        let mut keys: Vec<_> = live.map(|slot| (table.row(row_of(run, slot)).0, slot)).collect();
        keys.sort_unstable_by_key(|&(key, _)| key);
        self.runs.push(keys.iter().map(|&(_, slot)| slot).collect());
        Ok(())
    }

    /// The keys above `after`, rising, with their weights.
    pub fn rows<'a>(
        &'a self,
        table: &'a Sparse,
        after: Option<u64>,
    ) -> impl Iterator<Item = (u64, &'a [f32])> {
        let row_at = |run: usize, place: usize| Some(row_of(run, *self.runs[run].get(place)?));
        let entry = move |run, place| {
            row_at(run, place + AHEAD).into_iter().for_each(|row| table.prefetch_row(row));
            row_at(run, place).map(|row| Reverse((table.row(row).0, run, place)))
        };
        let first_of = |run: usize| {
            let is_past = |&slot: &u16| Some(table.row(row_of(run, slot)).0) <= after;
            entry(run, self.runs[run].partition_point(is_past))
        };
        let mut heads: BinaryHeap<_> = (0..self.runs.len()).filter_map(first_of).collect();
        std::iter::from_fn(move || {
            let mut head = heads.peek_mut()?;
            let Reverse((key, run, place)) = *head;
            match entry(run, place + 1) {
                Some(next) => *head = next,
                None => drop(PeekMut::pop(head)),
            }
            Some((key, table.row(row_at(run, place)?).1))
        })
    }
}

fn row_of(run: usize, slot: u16) -> u32 {
    (run * RUN_ROWS) as u32 + u32::from(slot)
}
