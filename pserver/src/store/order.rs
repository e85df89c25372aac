//! Reads a sparse table in key order, without ever sorting all of it at once.
//!
//! Each run of rows is sorted on its own, at two bytes a row, and a scan merges the runs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::sparse::Sparse;

const RUN_ROWS: usize = 1 << u16::BITS;
/// A run's next rows are fetched this far ahead.
const AHEAD: usize = 4;

/// For each run, its slots by rising key. Rows never move, so only a run that grew is stale.
#[derive(Default)]
pub struct KeyOrder(Vec<Vec<u16>>);

impl KeyOrder {
    pub fn covers(&self, table: &Sparse) -> bool {
        self.0.iter().map(Vec::len).sum::<usize>() == table.len()
    }

    /// Sorts one run.
    pub fn sort_some(&mut self, table: &Sparse) {
        self.0.pop_if(|last| last.len() < RUN_ROWS);
        let run = self.0.len();
        let slots = (0..=u16::MAX).take(table.len() - run * RUN_ROWS);
        let mut keys: Vec<_> = slots.map(|slot| (table.row(row_of(run, slot)).0, slot)).collect();
        keys.sort_unstable_by_key(|&(key, _)| key);
        self.0.push(keys.iter().map(|&(_, slot)| slot).collect());
    }

    /// The keys above `after`, rising, with their weights.
    pub fn rows<'a>(
        &'a self,
        table: &'a Sparse,
        after: Option<u64>,
    ) -> impl Iterator<Item = (u64, &'a [f32])> {
        let row_at = |run: usize, place: usize| Some(row_of(run, *self.0[run].get(place)?));
        let entry = move |run, place| {
            row_at(run, place + AHEAD).into_iter().for_each(|row| table.prefetch_row(row));
            row_at(run, place).map(|row| Reverse((table.row(row).0, run, place)))
        };
        let first_of = |run: usize| {
            let is_past = |&slot: &u16| Some(table.row(row_of(run, slot)).0) <= after;
            entry(run, self.0[run].partition_point(is_past))
        };
        let mut heads: BinaryHeap<_> = (0..self.0.len()).filter_map(first_of).collect();
        std::iter::from_fn(move || {
            let mut head = heads.peek_mut()?;
            let Reverse((key, run, place)) = *head;
            match entry(run, place + 1) {
                Some(next) => *head = next,
                None => drop(PeekMut::pop(head)),
            }
            Some((key, &table.row(row_at(run, place)?).1[..table.width()]))
        })
    }
}

fn row_of(run: usize, slot: u16) -> u32 {
    (run * RUN_ROWS) as u32 + u32::from(slot)
}
