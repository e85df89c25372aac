//! Reads a sparse table in key order, without ever sorting all of it at once.
//!
//! Each chunk is sorted on its own, at two bytes a row, and a scan merges the chunks.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::sparse::Sparse;

/// The rows that one call sorts, roughly.
const SLICE_ROWS: usize = 1 << 18;

/// For each chunk, its slots by rising key. Rows never move, so only a chunk that grew is stale.
#[derive(Default)]
pub struct KeyOrder(Vec<Vec<u16>>);

impl KeyOrder {
    pub fn covers(&self, table: &Sparse) -> bool {
        self.0.len() == table.chunks().len()
            && self.0.last().map(Vec::len) == table.chunks().last().map(|chunk| chunk.keys.len())
    }

    /// Does a bounded part of the work that `covers` waits for.
    pub fn sort_some(&mut self, table: &Sparse) {
        self.0.pop();
        let mut sorted_rows = 0;
        for chunk in &table.chunks()[self.0.len()..] {
            let mut slots: Vec<u16> = (0..=u16::MAX).take(chunk.keys.len()).collect();
            slots.sort_unstable_by_key(|&slot| chunk.keys[usize::from(slot)]);
            sorted_rows += slots.len();
            self.0.push(slots);
            if sorted_rows > SLICE_ROWS {
                break;
            }
        }
    }

    /// The keys above `after`, rising, with their weights.
    pub fn rows<'a>(
        &'a self,
        table: &'a Sparse,
        after: Option<u64>,
    ) -> impl Iterator<Item = (u64, &'a [f32])> {
        let key_at = |chunk: usize, slot: u16| table.chunks()[chunk].keys[usize::from(slot)];
        let entry = move |chunk: usize, place: usize| {
            self.0[chunk].get(place).map(|&slot| Reverse((key_at(chunk, slot), chunk, place)))
        };
        let first_of = |chunk: usize| {
            entry(chunk, self.0[chunk].partition_point(|&slot| Some(key_at(chunk, slot)) <= after))
        };
        let mut heads: BinaryHeap<_> = (0..self.0.len()).filter_map(first_of).collect();
        std::iter::from_fn(move || {
            let Reverse((key, chunk, place)) = heads.pop()?;
            heads.extend(entry(chunk, place + 1));
            let start = usize::from(self.0[chunk][place]) * table.stride();
            Some((key, &table.chunks()[chunk].values[start..][..table.width()]))
        })
    }
}
