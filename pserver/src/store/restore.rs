//! Puts a set of rows together from a checkpoint, whose files give the rows in any order.

use prefetch_index::prefetch_index;

use super::dirty_tracker::DirtyTracker;
use super::index::IndexBuilder;
use super::rows::{RowChunks, copy_whole_row, key_of};
use super::{Allocator, KeyedRows};
use crate::Error;
use crate::vectors::with_widest_simd;
use crate::workers::Workers;

/// A row is prefetched this many rows before it is written, so that cache misses overlap.
const PREFETCH_DISTANCE: usize = 32;

/// A set of rows that is being loaded.
pub struct SetRestorer {
    rows: RowChunks,
    index: IndexBuilder,
    /// For each chunk, the greatest depth from which one of its rows came.
    depths: Vec<u32>,
}

/// A row to take from a group of rows.
#[derive(Clone, Copy, Default)]
pub struct PickedRow {
    /// The row's number in its set.
    pub row: u32,
    /// How many rows precede it in the group.
    pub position: u32,
}

impl SetRestorer {
    /// Allocates `len` rows of `row_len` values, and their index.
    pub fn new(
        row_len: usize,
        len: u32,
        allocator: &Allocator,
        workers: &Workers,
    ) -> Result<Self, Error> {
        let rows = RowChunks::with_len(row_len, len, allocator.clone(), workers)?;
        let index = IndexBuilder::new(len as usize, allocator.clone(), workers)?;
        Ok(Self { depths: vec![0; rows.chunk_count()], rows, index })
    }

    /// Copies the `picked` rows of a group's `values` into the set. Each row must come only once.
    ///
    /// `depth` says from which row file they come, counted from 1 for the newest, which is loaded
    /// first. It is 0 if the checkpoint has no row files.
    pub fn restore(
        &mut self,
        values: &[f32],
        picked: &[PickedRow],
        depth: u32,
    ) -> Result<(), Error> {
        let row_len = self.rows.row_len();
        let (mut view, depths) = (self.rows.view_mut(), &mut self.depths[..]);
        with_widest_simd(
            #[inline(always)]
            || {
                for (number, &PickedRow { row, position }) in picked.iter().enumerate() {
                    if let Some(later) = picked.get(number + PREFETCH_DISTANCE) {
                        view.prefetch(later.row, row_len);
                        // Another core has read the group, so its values are not in this core's cache.
                        prefetch_index(values, later.position as usize * row_len);
                        prefetch_index(values, later.position as usize * row_len + row_len - 1);
                    }
                    let source = &values[position as usize * row_len..][..row_len];
                    copy_whole_row(view.get_mut(row).expect("a picked row is in the set"), source);
                    depths[view.chunk_of(row)] = depth;
                    self.index.add(key_of(source), row)?;
                }
                Ok(())
            },
        )
    }

    /// Indexes the rows, which must all have been restored. Returns `None` if two have the same key.
    pub fn finish(self, workers: &Workers) -> Result<Option<KeyedRows>, Error> {
        let Self { rows, index, mut depths } = self;
        let index = index.finish(|row| key_of(rows.get(row)), workers)?;
        // Rows from the checkpoint's own file are in no row file.
        depths.retain(|&depth| depth > 0);
        Ok(index.map(|index| KeyedRows::from_parts(rows, index, DirtyTracker::with_depths(depths))))
    }
}
