//! Knows which rows the next checkpoint must write, and copies the rows of the current checkpoint.
//!
//! Checkpoints are incremental. A checkpoint's row file holds the rows that changed since the last
//! checkpoint. It also holds a few chunks in full: the chunks whose last full copy is the oldest.
//! Old row files therefore drop out of use, and no other compaction is needed.
//!
//! Rows are copied a slice at a time while steps go on. If a step is about to change a row that has
//! not been copied yet, that row is copied first.
//!
//! The tracker sees the first change to each row, so it also feeds the set's undo log.

use std::cmp::Reverse;
use std::mem;
use std::ops::Range;

use outrigger_transport::{Buf, BufMut};
use prefetch_index::prefetch_index;

use super::bits::RowBitSet;
use super::rows::{CACHE_LINE_LEN, RowChunks};
use super::undo_log::UndoLog;
use crate::Error;

/// Each checkpoint writes at least one chunk in this many in full, which bounds the number of row
/// files.
const MIN_REWRITE_RATIO: usize = 64;
/// Fetching a run of rows costs about as much time as copying this many bytes.
const RUN_COST: usize = 128;
/// A group's buffer is prefetched this far ahead of the copied rows.
const PREFETCH_BYTES: usize = 2048;
/// This many runs of rows are prefetched before the first of them is copied.
const PREFETCHED_RUNS: usize = 64;

/// Tracks which rows of one set have changed since the last snapshot, and copies a snapshot's rows
/// before they change again.
#[derive(Default)]
pub struct DirtyTracker {
    /// The rows that were changed or added since the last snapshot.
    changed: RowBitSet,
    /// How many of the changed rows were in the last snapshot, so that a row file has a stale copy
    /// of them.
    outdated_rows: usize,
    /// For each chunk, how many of the newest row files are needed to restore its rows. A chunk
    /// past the end of this list is in no row file.
    depths: Vec<u32>,
    /// The rows of the last snapshot that have yet to be copied. All are at or above
    /// `next_row_to_copy`.
    pending: RowBitSet,
    /// The row at which copying goes on. `None` once the whole snapshot has been copied.
    next_row_to_copy: Option<u32>,
    /// The group that copied rows are added to.
    open_group: Option<OpenGroup>,
    /// The finished groups, which wait for `take_groups`.
    finished_groups: Vec<CopiedGroup>,
    /// The before-images of all outdated rows, if the set keeps a log and has not had to drop it.
    pub undo_log: Option<UndoLog>,
    /// The log that ended at the last snapshot. It must be dropped before any row changes.
    pub previous_undo_log: Option<UndoLog>,
    /// Scratch space for the rows of a batch that change for the first time.
    first_changes: Vec<u32>,
}

/// Copies of some rows, on their way to the disk.
pub struct CopiedGroup {
    /// The rows' numbers, as runs of consecutive numbers.
    pub runs: Vec<Range<u32>>,
    /// The rows' bytes, in the order of `runs`.
    pub rows: Buf,
}

/// A [`CopiedGroup`] that is still being filled.
struct OpenGroup {
    runs: Vec<Range<u32>>,
    rows: BufMut,
    /// How many bytes of `rows` are in use.
    used_bytes: usize,
}

impl DirtyTracker {
    /// The tracker of a set that is exactly as in a checkpoint. `depths` says for each chunk how
    /// many of the checkpoint's newest row files hold its rows.
    pub fn with_depths(depths: Vec<u32>) -> Self {
        Self { depths, ..Self::default() }
    }

    /// Marks a row as changed, and copies it now if the snapshot still needs its old value. Call
    /// this before the row changes.
    #[inline(always)]
    pub fn touch(&mut self, row: u32, rows: &RowChunks) -> Result<(), Error> {
        let is_first_change = self.changed.insert(row);
        self.outdated_rows += usize::from(is_first_change);
        if self.undo_log.is_some() && is_first_change {
            self.undo_log.take_if(|log| log.record(&[row], rows).is_err());
        }
        if self.next_row_to_copy.is_some_and(|next| row >= next) && self.pending.remove(row) {
            return self.copy(row..row + 1, rows);
        }
        Ok(())
    }

    /// As [`touch`](Self::touch), for each of `numbers` that is a row.
    #[inline(always)]
    pub fn touch_all(&mut self, numbers: &[u32], rows: &RowChunks) -> Result<(), Error> {
        if self.undo_log.is_some() {
            self.mark_and_log(numbers, rows);
        } else {
            self.outdated_rows += self.changed.insert_those_below(rows.len(), numbers);
        }
        if self.is_copying() { self.copy_pending(numbers, rows) } else { Ok(()) }
    }

    /// Marks those of `numbers` that are rows, and logs the ones that had not changed yet. A log
    /// that gets no memory is dropped, and the step goes on.
    fn mark_and_log(&mut self, numbers: &[u32], rows: &RowChunks) {
        self.changed.insert_and_list_those_below(rows.len(), numbers, &mut self.first_changes);
        self.outdated_rows += self.first_changes.len();
        self.undo_log.take_if(|log| log.record(&self.first_changes, rows).is_err());
    }

    /// Starts an undo log whose base is the present state of `rows`.
    pub fn start_undo_log(&mut self, rows: &RowChunks) {
        assert_eq!(self.outdated_rows, 0, "the log would miss rows that are marked already");
        let log = UndoLog::new(rows, &self.depths, self.undo_log.as_ref());
        self.previous_undo_log = self.undo_log.replace(log);
    }

    /// The size that an undo log of the changes since the last snapshot has, or would have.
    pub fn undo_bytes(&self, rows: &RowChunks) -> usize {
        4 * UndoLog::entry_len(rows) * self.outdated_rows
    }

    /// Returns the tracker to the base of its undo log or of the previous log, and gives up that
    /// log. The last snapshot must have been copied completely.
    pub fn rewind(&mut self, uses_previous_log: bool) -> UndoLog {
        assert!(!self.is_copying(), "an undo would change rows that a checkpoint still needs");
        let log = if uses_previous_log { &mut self.previous_undo_log } else { &mut self.undo_log };
        let mut log = log.take().expect("the set has an undo log");
        *self = Self::with_depths(mem::take(&mut log.base_depths));
        log
    }

    /// Copies those of `numbers` that the snapshot still needs.
    fn copy_pending(&mut self, numbers: &[u32], rows: &RowChunks) -> Result<(), Error> {
        let pending: Vec<_> = numbers.iter().filter(|&&row| self.pending.remove(row)).collect();
        pending.iter().for_each(|&&row| rows.view().prefetch(row, rows.row_len()));
        pending.into_iter().try_for_each(|&row| self.copy(row..row + 1, rows))
    }

    fn is_copying(&self) -> bool {
        self.next_row_to_copy.is_some()
    }

    pub fn note_appended(&mut self, row: u32) {
        self.changed.insert(row);
    }

    /// Records that the set has shrunk from `old_len` rows. Each removed row must have been passed
    /// to `touch` first.
    pub fn note_shrunk(&mut self, old_len: u32, rows: &RowChunks) {
        for row in rows.len()..old_len {
            self.changed.remove(row);
        }
        self.depths.truncate(rows.chunk_count());
    }

    /// Takes a snapshot. The last snapshot must have been copied completely. Returns the number of
    /// row files that will hold the snapshot, the new file included.
    pub fn begin(&mut self, rows: &RowChunks) -> u32 {
        assert!(
            self.next_row_to_copy.is_none(),
            "the last snapshot's rows have not all been copied"
        );
        mem::swap(&mut self.changed, &mut self.pending);
        let saved_chunks = self.depths.len();
        let outdated_rows = mem::take(&mut self.outdated_rows);
        // Rewrite as many rows as went out of date, so that the files hold at most twice the rows.
        let outdated_chunks = outdated_rows.div_ceil(rows.chunk_rows() as usize);
        let chunks_to_rewrite = outdated_chunks.max(saved_chunks / MIN_REWRITE_RATIO).max(1);
        let mut rewritten: Vec<_> = (0..saved_chunks).collect();
        if 2 * chunks_to_rewrite < saved_chunks {
            rewritten.select_nth_unstable_by_key(chunks_to_rewrite, |&chunk| {
                (Reverse(self.depths[chunk]), chunk)
            });
            rewritten.truncate(chunks_to_rewrite);
        }
        self.depths.resize(rows.chunk_count(), 0);
        for chunk in rewritten.into_iter().chain(saved_chunks..rows.chunk_count()) {
            self.depths[chunk] = 0;
            self.pending.insert_all(rows.rows_of(chunk));
        }
        for depth in &mut self.depths {
            *depth += 1;
        }
        self.next_row_to_copy = Some(0);
        self.depths.iter().copied().max().unwrap_or(0)
    }

    /// The number of the snapshot's rows that have yet to be copied.
    pub fn pending_rows(&self) -> usize {
        self.pending.len()
    }

    /// From now on no row counts as being in a row file.
    pub fn forget_files(&mut self) {
        self.depths.clear();
    }

    /// Copies about `budget` bytes of the snapshot's rows, and takes them off the budget. Returns
    /// whether the whole snapshot has been copied.
    pub fn copy_some(&mut self, rows: &RowChunks, budget: &mut usize) -> Result<bool, Error> {
        let mut runs = Vec::with_capacity(PREFETCHED_RUNS);
        while *budget > 0 && self.is_copying() {
            // Most runs are single rows that are not in cache, so their misses must overlap.
            while *budget > 0
                && runs.len() < PREFETCHED_RUNS
                && let Some(from) = self.next_row_to_copy
            {
                let run = self.take_pending_run(from, rows);
                self.next_row_to_copy = run.as_ref().map(|run| run.end);
                let Some(run) = run else { break };
                rows.view().prefetch(run.start, rows.row_len() * run.len());
                *budget = budget.saturating_sub(RUN_COST + 4 * rows.row_len() * run.len());
                runs.push(run);
            }
            runs.drain(..).try_for_each(|run| self.copy(run, rows))?;
        }
        if !self.is_copying() {
            self.close_group();
        }
        Ok(!self.is_copying())
    }

    /// Takes the next rows to copy. The rest of a chunk that is written in full is taken as one run,
    /// which is much quicker to copy than its pieces. The run's rows that are no longer pending have
    /// been copied before, and a reader uses only the first copy of each row.
    fn take_pending_run(&mut self, from: u32, rows: &RowChunks) -> Option<Range<u32>> {
        let mut run = self.pending.take_run(from, rows.chunk_rows())?;
        let chunk = ((run.end - 1) / rows.chunk_rows()) as usize;
        if self.depths.get(chunk) == Some(&1) {
            run.end = rows.rows_of(chunk).end;
            self.pending.remove_all(run.clone());
        }
        Some(run)
    }

    pub fn take_groups(&mut self) -> Vec<CopiedGroup> {
        mem::take(&mut self.finished_groups)
    }

    /// Copies a run of rows into the open group, and starts new groups as needed.
    fn copy(&mut self, mut run: Range<u32>, rows: &RowChunks) -> Result<(), Error> {
        let (row_bytes, chunk_rows) = (4 * rows.row_len(), rows.chunk_rows());
        while !run.is_empty() {
            let group = match &mut self.open_group {
                Some(group) => group,
                None => {
                    let group_bytes = row_bytes * chunk_rows.min(rows.len()) as usize;
                    let buffer = rows.allocator.allocate_scratch(group_bytes)?;
                    self.open_group.insert(OpenGroup {
                        runs: Vec::new(),
                        rows: buffer,
                        used_bytes: 0,
                    })
                }
            };
            let rows_left_in_group = ((group.rows.len() - group.used_bytes) / row_bytes) as u32;
            let left_in_chunk = chunk_rows - run.start % chunk_rows;
            let count = (run.end - run.start).min(rows_left_in_group).min(left_in_chunk);
            let bytes = bytemuck::cast_slice(rows.run(run.start, count));
            group.rows[group.used_bytes..][..bytes.len()].copy_from_slice(bytes);
            group.used_bytes += bytes.len();
            // Single rows come too slowly for the processor to see that the group is filled in order.
            for offset in (0..row_bytes.min(PREFETCH_BYTES)).step_by(4 * CACHE_LINE_LEN) {
                prefetch_index(&group.rows[..], group.used_bytes + PREFETCH_BYTES + offset);
            }
            match group.runs.last_mut() {
                Some(last) if last.end == run.start => last.end += count,
                _ => group.runs.push(run.start..run.start + count),
            }
            run.start += count;
            if count == rows_left_in_group {
                self.close_group();
            }
        }
        Ok(())
    }

    /// Moves the open group, if any, to the finished groups.
    fn close_group(&mut self) {
        if let Some(OpenGroup { runs, rows, used_bytes }) = self.open_group.take() {
            self.finished_groups
                .push(CopiedGroup { runs, rows: rows.freeze().slice(0..used_bytes) });
        }
    }
}
