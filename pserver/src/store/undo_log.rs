//! The before-images of the rows that one set has changed since a checkpoint.

use outrigger_transport::Pool;

use super::rows::{RowChunks, copy_whole_row};
use crate::Error;

/// A row is prefetched this many rows before it is copied, so that cache misses overlap.
const PREFETCH_DISTANCE: usize = 64;

/// What a set needs to return to its base version, which is that of its last snapshot or load.
pub struct UndoLog {
    /// Each entry is the bits of a row's number, followed by the row's values at the base version.
    /// No row has two entries.
    entries: RowChunks,
    /// The number of rows at the base version.
    pub base_len: u32,
    /// The dirty tracker's depths at the base version.
    pub base_depths: Vec<u32>,
}

impl UndoLog {
    /// An empty log whose base is the present state of `rows`. It will reuse the memory of
    /// `previous`, once that log has been dropped.
    pub fn new(rows: &RowChunks, depths: &[u32], previous: Option<&Self>) -> Self {
        let mut allocator = rows.allocator.clone();
        // The log has a pool of its own, so that dropping the log gives its memory to the system.
        allocator.pool = previous.map_or_else(Pool::new, |log| log.entries.allocator.pool.clone());
        Self {
            entries: RowChunks::new(Self::entry_len(rows), allocator),
            base_len: rows.len(),
            base_depths: depths.to_vec(),
        }
    }

    /// The number of values in the entry for one of `rows`.
    pub fn entry_len(rows: &RowChunks) -> usize {
        1 + rows.row_len()
    }

    /// Copies the rows with these numbers, which are about to change for the first time. After an
    /// error the log is incomplete, and must be dropped.
    pub fn record(&mut self, numbers: &[u32], rows: &RowChunks) -> Result<(), Error> {
        let (view, row_len) = (rows.view(), rows.row_len());
        let (first_rows, later_rows) = numbers.split_at(PREFETCH_DISTANCE.min(numbers.len()));
        first_rows.iter().for_each(|&row| view.prefetch(row, row_len));
        let (mut numbers, mut later_rows) = (numbers.iter(), later_rows.iter());
        while numbers.len() > 0 {
            let entries = self.entries.append(numbers.len() as u32)?;
            for (entry, &row) in entries.chunks_exact_mut(1 + row_len).zip(&mut numbers) {
                if let Some(&later) = later_rows.next() {
                    view.prefetch(later, row_len);
                }
                entry[0] = f32::from_bits(row);
                copy_whole_row(
                    &mut entry[1..],
                    view.get(row, row_len).expect("the row is in the set"),
                );
            }
        }
        Ok(())
    }

    /// The number of each logged row, with its values at the base version.
    pub fn before_images(&self) -> impl Iterator<Item = (u32, &[f32])> {
        let entries = (0..self.entries.len()).map(|position| self.entries.get(position));
        entries.map(|entry| (entry[0].to_bits(), &entry[1..]))
    }
}
