//! Puts a set of rows together: from its own checkpoint, whose files give the rows in any order, or
//! from the checkpoints of other shards.

use std::ops::Range;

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

/// A set that numbers its rows as they come. They all go into one row file, a chunk at a time.
pub struct SetAppender {
    rows: RowChunks,
    index: IndexBuilder,
    /// How many chunks `next_unsaved_chunk` has given out.
    saved_chunks: usize,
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

impl SetAppender {
    /// `expected_len` need only be close to the number of rows.
    pub fn new(row_len: usize, expected_len: usize, allocator: &Allocator) -> Result<Self, Error> {
        let index = IndexBuilder::new(expected_len, allocator.clone(), &Workers::default())?;
        Ok(Self { rows: RowChunks::new(row_len, allocator.clone()), index, saved_chunks: 0 })
    }

    /// Copies the `picked` rows of a group's `values` to the end of the set.
    pub fn append(&mut self, values: &[f32], mut picked: &[PickedRow]) -> Result<(), Error> {
        let row_len = self.rows.row_len();
        while !picked.is_empty() {
            let first = self.rows.len();
            let targets = self.rows.append(picked.len() as u32)?.chunks_exact_mut(row_len);
            let sources;
            (sources, picked) = picked.split_at(targets.len());
            for ((row, target), source) in (first..).zip(targets).zip(sources) {
                let source = &values[source.position as usize * row_len..][..row_len];
                copy_whole_row(target, source);
                self.index.add(key_of(source), row)?;
            }
        }
        Ok(())
    }

    /// The numbers and values of the next chunk's rows, once that chunk is full or the set `is_complete`.
    pub fn next_unsaved_chunk(&mut self, is_complete: bool) -> Option<(Range<u32>, &[f32])> {
        if self.saved_chunks + usize::from(!is_complete) >= self.rows.chunk_count() {
            return None;
        }
        let rows = self.rows.rows_of(self.saved_chunks);
        self.saved_chunks += 1;
        Some((rows.clone(), self.rows.run(rows.start, rows.end - rows.start)))
    }

    /// As [`SetRestorer::finish`].
    pub fn finish(self) -> Result<Option<KeyedRows>, Error> {
        let Self { rows, index, .. } = self;
        SetRestorer { depths: vec![1; rows.chunk_count()], rows, index }.finish(&Workers::default())
    }
}
