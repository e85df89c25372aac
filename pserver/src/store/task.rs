//! One change that a step makes to one table, carried out a slice at a time.

use std::ops::Range;

use outrigger_transport::Buf;

use super::dense::{Dense, DenseChunk};
use super::kernel::OptimizerKernel;
use super::sparse::Sparse;
use super::sums::RowSums;
use super::{Allocator, Initializer, PushedTable, UpdateNumber, Values};
use crate::{Content, Error};

/// The work in one slice, counted in values that are updated. It takes about a millisecond.
pub const SLICE_COST: usize = 1 << 20;
/// Finding a row takes about as long as updating this many values.
pub const LOOKUP_COST: usize = 64;

/// The work that a step has to do on one table, and how far that has got.
pub struct TableTask {
    pub table: usize,
    change: TableChange,
    /// For a dense table, how many chunks are done. For a sparse table, the next row of the part
    /// that is being summed, or of the rows that are being applied.
    next: usize,
}

/// What a step does to a table.
pub enum TableChange {
    /// Sums the ranks' gradients of a dense table, and runs the optimizer on the sums.
    UpdateDense {
        kernel: OptimizerKernel,
        /// Each rank's gradient, in chunks.
        parts: Vec<Vec<Buf>>,
        /// The result for the first chunks, if that has been computed already.
        staged: Vec<DenseChunk>,
    },
    /// The same for some rows of a sparse table. Each part comes with the positions of those rows.
    UpdateRows {
        kernel: OptimizerKernel,
        parts: Vec<(PushedTable, Vec<u32>)>,
        /// How many of the parts have been added to the [`RowSums`].
        summed_parts: usize,
    },
    /// Stores values as they are.
    Write { part: PushedTable, content: Content },
    /// Resets a sparse table.
    Reset { clear: bool, initializer: Option<Initializer> },
}

/// The cost of a slice of work, and whether it was the task's last.
pub type SliceDone = (usize, bool);

impl TableTask {
    pub fn new(table: usize, change: TableChange) -> Self {
        Self { table, change, next: 0 }
    }

    /// The number of sparse rows that the task updates.
    pub fn rows(&self) -> usize {
        let TableChange::UpdateRows { parts, .. } = &self.change else { return 0 };
        parts.iter().map(|(_, positions)| positions.len()).sum()
    }

    /// Does one slice of the task. `values` and `sums` are those of its table.
    pub fn work(
        &mut self,
        values: &mut Values<Sparse>,
        sums: &mut RowSums,
        now: UpdateNumber,
        allocator: &Allocator,
    ) -> Result<SliceDone, Error> {
        match values {
            Values::Dense(dense) => self.work_on_dense(dense, allocator),
            Values::Sparse(sparse) => self.work_on_sparse(sparse, sums, now, allocator),
        }
    }

    /// Changes one chunk.
    fn work_on_dense(
        &mut self,
        table: &mut Dense,
        allocator: &Allocator,
    ) -> Result<SliceDone, Error> {
        // Go backwards: the end of a push is still in cache, and the next pull begins at the start.
        let Some(index) = table.weights().len().checked_sub(self.next + 1) else {
            return Ok((0, true));
        };
        self.next += 1;
        let parts = match &mut self.change {
            TableChange::UpdateDense { staged, .. } if index < staged.len() => {
                table.replace_chunk(index, std::mem::take(&mut staged[index]));
                0
            }
            TableChange::UpdateDense { kernel, parts, .. } => {
                let gradients: Vec<_> = parts.iter().map(|chunks| chunks[index].clone()).collect();
                table.update_chunk(index, &gradients, kernel, allocator)?;
                parts.len()
            }
            TableChange::Write { part, content } => {
                let plane = content.plane().unwrap_or(0);
                table.write_chunk(plane, index, part.values.as_slice(), allocator)?;
                1
            }
            _ => unreachable!("a shard refuses such a change to a dense table"),
        };
        Ok((parts * table.weights()[index].len() / 4, index == 0))
    }

    /// Sums or applies one slice of rows.
    ///
    /// Several parts are first added into `sums`, which is then applied. A single part is applied
    /// directly.
    fn work_on_sparse(
        &mut self,
        table: &mut Sparse,
        sums: &mut RowSums,
        now: UpdateNumber,
        allocator: &Allocator,
    ) -> Result<SliceDone, Error> {
        let (next, width) = (&mut self.next, table.width());
        match &mut self.change {
            TableChange::UpdateRows { kernel, parts, .. } if parts.len() == 1 => {
                let (part, positions) = &parts[0];
                let (rows, done) = next_slice(next, positions.len(), width);
                table.update(part.gradients(), &positions[rows], kernel, now)?;
                Ok(done)
            }
            TableChange::UpdateRows { parts, summed_parts, .. } if *summed_parts < parts.len() => {
                if *summed_parts == 0 && *next == 0 {
                    sums.clear();
                }
                let (part, positions) = &parts[*summed_parts];
                let (rows, (cost, is_end)) = next_slice(next, positions.len(), width);
                sums.add(part.gradients(), &positions[rows], width, allocator)?;
                *summed_parts += usize::from(is_end);
                Ok((cost, false))
            }
            TableChange::UpdateRows { kernel, .. } => {
                let (rows, done) = next_slice(next, sums.gradients().keys.len(), width);
                let positions = Vec::from_iter(rows.start as u32..rows.end as u32);
                table.update(sums.gradients(), &positions, kernel, now)?;
                Ok(done)
            }
            TableChange::Write { part, content } => {
                let (keys, values) = (part.keys.as_slice(), part.values.as_slice());
                let width = values.len() / keys.len().max(1);
                let (rows, done) = next_slice(next, keys.len(), width);
                let values = &values[rows.start * width..rows.end * width];
                table.write(&keys[rows], values, *content, now)?;
                Ok(done)
            }
            TableChange::Reset { clear, initializer } => {
                if let Some(initializer) = initializer.take() {
                    table.initializer = initializer;
                }
                let freed_bytes = if *clear { table.clear_some()? } else { None };
                Ok((freed_bytes.unwrap_or(0) / 4, freed_bytes.is_none()))
            }
            TableChange::UpdateDense { .. } => unreachable!("the table is sparse"),
        }
    }
}

/// The slice of `len` rows that begins at `next`. Moves `next` past it, or back to 0 at the end.
fn next_slice(next: &mut usize, len: usize, width: usize) -> (Range<usize>, SliceDone) {
    let row_cost = width + LOOKUP_COST;
    let rows = *next..len.min(*next + (SLICE_COST / row_cost).max(1));
    let done = (rows.len() * row_cost, rows.end == len);
    *next = if rows.end == len { 0 } else { rows.end };
    (rows, done)
}
