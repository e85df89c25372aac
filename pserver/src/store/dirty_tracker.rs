//! Knows which rows the next checkpoint must write, and copies those of the present one.
//!
//! A checkpoint's row file holds the rows that changed, and some chunks whole: those that have
//! gone longest without it. So old files drop out of use, with no compaction apart from this.
//! Rows are copied bit by bit while steps go on. One that a step is about to change goes first.

use std::cmp::Reverse;
use std::mem;
use std::ops::Range;

use outrigger_transport::{Buf, BufMut};

use super::bits::RowBitSet;
use super::rows::RowChunks;
use crate::Error;

/// At least one chunk in so many is written whole each time, which bounds the number of files.
const LEAST_SHARE: usize = 64;
/// Fetching a run costs about as much as copying this many bytes.
const RUN_COST: usize = 256;

#[derive(Default)]
pub struct DirtyTracker {
    /// The rows that are not as in the last snapshot.
    changed: RowBitSet,
    /// How many of those that snapshot had.
    outdated: usize,
    /// For each chunk, how many of the newest row files hold its rows. Chunks past the end are in none.
    depths: Vec<u32>,
    /// The rows of the last snapshot that are yet to be copied. None lies below `next`.
    pending: RowBitSet,
    next: Option<u32>,
    open: Option<OpenGroup>,
    full: Vec<CopiedGroup>,
}

/// Copies of some rows, on their way to the disk.
pub struct CopiedGroup {
    /// Their numbers.
    pub runs: Vec<Range<u32>>,
    pub rows: Buf,
}

struct OpenGroup {
    runs: Vec<Range<u32>>,
    rows: BufMut,
    filled: usize,
}

impl DirtyTracker {
    /// Call it before a row changes.
    #[inline(always)]
    pub fn touch(&mut self, row: u32, rows: &RowChunks) -> Result<(), Error> {
        if self.changed.insert(row) {
            self.outdated += 1;
            if self.next.is_some_and(|next| row >= next) && self.pending.remove(row) {
                return self.copy(row..row + 1, rows);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn prefetch(&self, row: u32) {
        self.changed.prefetch(row);
    }

    pub fn note_appended(&mut self, row: u32) {
        self.changed.insert(row);
    }

    /// The last row, which was touched, has gone.
    pub fn note_shrunk(&mut self, rows: &RowChunks) {
        self.changed.remove(rows.len());
        self.depths.truncate(rows.chunk_count());
    }

    /// A chunk has a row from the row file so many back, from 1.
    pub fn note_restored(&mut self, chunk: usize, depth: u32) {
        self.depths.resize(self.depths.len().max(chunk + 1), 0);
        self.depths[chunk] = depth;
    }

    /// Takes a snapshot, once the last one has been copied. Gives the number of row files that will
    /// hold it, the new one included.
    pub fn begin(&mut self, rows: &RowChunks) -> u32 {
        assert!(self.next.is_none(), "the last snapshot's rows have not all been copied");
        mem::swap(&mut self.changed, &mut self.pending);
        let (saved, outdated) = (self.depths.len(), mem::take(&mut self.outdated));
        // As much as went out of date, so that the files hold at most twice the rows.
        let outdated_chunks = outdated.div_ceil(rows.chunk_rows() as usize);
        let quota = outdated_chunks.max(saved / LEAST_SHARE).max(1);
        let mut whole: Vec<_> = (0..saved).collect();
        if 2 * quota < saved {
            whole.select_nth_unstable_by_key(quota, |&chunk| (Reverse(self.depths[chunk]), chunk));
            whole.truncate(quota);
        }
        self.depths.resize(rows.chunk_count(), 0);
        for chunk in whole.into_iter().chain(saved..rows.chunk_count()) {
            self.depths[chunk] = 0;
            self.pending.insert_all(rows.rows_of(chunk));
        }
        self.depths.iter_mut().for_each(|depth| *depth += 1);
        self.next = Some(0);
        self.depths.iter().copied().max().unwrap_or(0)
    }

    /// From now on no row counts as being in a row file.
    pub fn forget_files(&mut self) {
        self.depths.clear();
    }

    /// Copies rows for about `budget` bytes, and says whether the snapshot has no more.
    pub fn copy_some(&mut self, rows: &RowChunks, budget: &mut usize) -> Result<bool, Error> {
        while let Some(next) = self.next.filter(|_| *budget > 0) {
            let run = self.pending.take_run(next, rows.chunk_rows());
            self.next = run.as_ref().map(|run| run.end);
            if let Some(run) = run {
                *budget = budget.saturating_sub(RUN_COST + 4 * rows.row_len() * run.len());
                self.copy(run, rows)?;
            } else {
                self.close_group();
            }
        }
        Ok(self.next.is_none())
    }

    pub fn take_groups(&mut self) -> Vec<CopiedGroup> {
        mem::take(&mut self.full)
    }

    fn copy(&mut self, mut run: Range<u32>, rows: &RowChunks) -> Result<(), Error> {
        let (row_bytes, chunk_rows) = (4 * rows.row_len(), rows.chunk_rows());
        while !run.is_empty() {
            let group = match &mut self.open {
                Some(group) => group,
                none => {
                    let buffer = rows
                        .allocator
                        .allocate_scratch(row_bytes * chunk_rows.min(rows.len()) as usize);
                    none.insert(OpenGroup { runs: Vec::new(), rows: buffer?, filled: 0 })
                }
            };
            let room = ((group.rows.len() - group.filled) / row_bytes) as u32;
            let count = (run.end - run.start).min(room).min(chunk_rows - run.start % chunk_rows);
            let bytes = bytemuck::cast_slice(rows.run(run.start, count));
            group.rows[group.filled..][..bytes.len()].copy_from_slice(bytes);
            group.filled += bytes.len();
            match group.runs.last_mut() {
                Some(last) if last.end == run.start => last.end += count,
                _ => group.runs.push(run.start..run.start + count),
            }
            run.start += count;
            if count == room {
                self.close_group();
            }
        }
        Ok(())
    }

    fn close_group(&mut self) {
        if let Some(OpenGroup { runs, rows, filled }) = self.open.take() {
            self.full.push(CopiedGroup { runs, rows: rows.freeze().slice(0..filled) });
        }
    }
}
