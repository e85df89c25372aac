//! Rows that are found by their keys. Every change passes through this module, so the dirty tracker
//! learns of it.

use outrigger_transport::{Buf, BufMut};

use super::Allocator;
use super::dirty_tracker::{CopiedGroup, DirtyTracker};
use super::index::{Index, NO_ROW};
use super::rows::{KEY_LEN, RowChunks, RowView, key_of};
use crate::Error;

/// Keys are looked up this many at a time.
pub const LOOKUP_BATCH: usize = 512;
/// A row is prefetched this many keys before it is used, so that cache misses overlap.
pub const PREFETCH_DISTANCE: usize = 64;

/// Where a pull found its keys. The rows may have moved since, so each use checks the row's key.
pub struct RowHints {
    pub keys: Buf,
    /// A `u32` row number for each key.
    pub rows: Buf,
}

/// A map from keys to rows of one length, which also tracks its changes for checkpoints. Rows are
/// numbered from 0 with no gaps.
pub struct KeyedRows {
    rows: RowChunks,
    index: Index,
    dirty: DirtyTracker,
    /// The row that the sweep for expired rows looks at next.
    sweep_position: u32,
    /// How often rows were removed. While this stays the same, every row keeps its number.
    removals: u64,
}

impl KeyedRows {
    /// An empty set. `row_len` is the number of values in a row, its key included.
    pub fn new(row_len: usize, allocator: Allocator) -> Self {
        let index = Index::new(allocator.clone());
        Self::from_parts(RowChunks::new(row_len, allocator), index, DirtyTracker::default())
    }

    /// A set of `rows`, which must all be in `index`.
    pub(super) fn from_parts(rows: RowChunks, index: Index, dirty: DirtyTracker) -> Self {
        Self { rows, index, dirty, sweep_position: 0, removals: 0 }
    }

    pub fn allocator(&self) -> &Allocator {
        &self.rows.allocator
    }

    pub fn len(&self) -> u32 {
        self.rows.len()
    }

    pub fn row_len(&self) -> usize {
        self.rows.row_len()
    }

    pub fn removals(&self) -> u64 {
        self.removals
    }

    pub fn row_bytes(&self) -> usize {
        self.rows.bytes()
    }

    pub fn index_bytes(&self) -> usize {
        self.index.bytes()
    }

    /// A row's values, starting with its key.
    #[inline(always)]
    pub fn get(&self, row: u32) -> &[f32] {
        self.rows.get(row)
    }

    /// The values of `row`, if there is such a row and it has this key.
    #[inline(always)]
    pub fn get_if_key_is(&self, row: u32, key: u64) -> Option<&[f32]> {
        (row < self.len()).then(|| self.rows.get(row)).filter(|values| key_of(values) == key)
    }

    /// Starts to bring up to `len` values of a row into cache. `row` may be any number.
    #[inline(always)]
    pub fn prefetch(&self, row: u32, len: usize) {
        self.rows.view().prefetch(row, len.min(self.rows.row_len()));
    }

    #[inline(always)]
    pub fn view(&self) -> RowView<&[BufMut]> {
        self.rows.view()
    }

    /// Finds a candidate for each of at most `LOOKUP_BATCH` keys: a row with the key's hash, or
    /// `NO_ROW` if the key has no row. The row is nearly always the key's own, but the caller must
    /// check.
    #[inline(always)]
    pub fn find_candidates(&self, keys: &[u64], candidates: &mut [u32]) {
        let searches = self.index.start_searches::<{ LOOKUP_BATCH + PREFETCH_DISTANCE }>(keys);
        let (first_searches, later_searches) = searches.split_at(PREFETCH_DISTANCE);
        first_searches.iter().for_each(|search| search.prefetch());
        // The first `count` entries are the positions of the keys that need more than one bucket.
        let (mut unresolved, mut count) = ([0; LOOKUP_BATCH], 0);
        let searches = searches.iter().zip(later_searches);
        for (position, (candidate, (search, later))) in
            candidates.iter_mut().zip(searches).enumerate()
        {
            later.prefetch();
            let (row, must_continue) = search.probe_first_bucket();
            *candidate = row;
            // Always write the position, and count it only if needed, to avoid a branch.
            unresolved[count % LOOKUP_BATCH] = position as u16;
            count += usize::from(must_continue);
        }
        let unresolved = unresolved[..count].iter().map(|&position| usize::from(position));
        let hash_at = |position: usize| self.index.hash(keys[position]);
        unresolved
            .clone()
            .for_each(|position| self.index.prefetch_second_bucket(hash_at(position)));
        for position in unresolved {
            candidates[position] = self.index.find(hash_at(position), |_| true).unwrap_or(NO_ROW);
        }
    }

    #[inline]
    pub fn prefetch_key(&self, key: u64) {
        self.index.prefetch(self.index.hash(key));
    }

    pub fn find(&self, key: u64) -> Option<u32> {
        self.index.find(self.index.hash(key), |row| key_of(self.rows.get(row)) == key)
    }

    /// Marks a row as changed, and returns its values. The caller must not change the key.
    #[inline(always)]
    pub fn change(&mut self, row: u32) -> Result<&mut [f32], Error> {
        self.dirty.touch(row, &self.rows)?;
        Ok(self.rows.get_mut(row))
    }

    /// Marks those of `rows` that exist as changed. Only they may be changed through the view, and
    /// never their keys.
    #[inline(always)]
    pub fn change_all(&mut self, rows: &[u32]) -> Result<RowView<&mut [BufMut]>, Error> {
        self.dirty.touch_all(rows, &self.rows)?;
        Ok(self.rows.view_mut())
    }

    /// A view through which only rows that are already marked as changed may be changed.
    #[inline(always)]
    pub fn view_of_changed(&mut self) -> RowView<&mut [BufMut]> {
        self.rows.view_mut()
    }

    /// Adds a row for a key that has none, and returns its number. The caller fills in everything
    /// but the key.
    pub fn add(&mut self, key: u64) -> Result<u32, Error> {
        let row = self.rows.len();
        self.rows.append(1)?[..KEY_LEN].copy_from_slice(&bytemuck::cast::<_, [f32; KEY_LEN]>(key));
        self.dirty.note_appended(row);
        self.index.insert(self.index.hash(key), row)?;
        Ok(row)
    }

    pub fn find_or_add(&mut self, key: u64) -> Result<u32, Error> {
        match self.find(key) {
            Some(row) => Ok(row),
            None => self.add(key),
        }
    }

    /// Removes a row. The last row moves into its place, and takes its number.
    pub fn remove(&mut self, row: u32) -> Result<(), Error> {
        let last = self.rows.len() - 1;
        let [hash, last_hash] = [row, last].map(|row| self.index.hash(key_of(self.rows.get(row))));
        self.index.prefetch(last_hash);
        self.dirty.touch(row, &self.rows)?;
        self.dirty.touch(last, &self.rows)?;
        self.index.remove(hash, row);
        self.index.renumber(last_hash, last, row);
        self.rows.swap_remove(row);
        self.dirty.note_shrunk(last + 1, &self.rows);
        self.removals += 1;
        Ok(())
    }

    /// Frees one chunk of rows or one segment of the index, and returns its bytes. Returns `None`
    /// once the set is empty. Until then no key may be looked up.
    pub fn clear_some(&mut self) -> Result<Option<usize>, Error> {
        // Logging a clear would keep every row in memory.
        self.drop_undo_log();
        let Some(last_chunk) = self.rows.chunk_count().checked_sub(1) else {
            return Ok(self.index.clear_some());
        };
        let removed = self.rows.rows_of(last_chunk);
        removed.clone().try_for_each(|row| self.dirty.touch(row, &self.rows))?;
        self.rows.pop_chunk();
        self.dirty.note_shrunk(removed.end, &self.rows);
        self.removals += 1;
        Ok(Some(4 * self.rows.row_len() * removed.len()))
    }

    /// Looks at the next `count` rows, wrapping around at the end, and removes the rows that have
    /// expired.
    pub fn sweep(
        &mut self,
        count: usize,
        is_expired: impl Fn(&[f32]) -> bool,
    ) -> Result<(), Error> {
        for _ in 0..count.min(self.len() as usize) {
            if self.sweep_position >= self.len() {
                self.sweep_position = 0;
            }
            if is_expired(self.rows.get(self.sweep_position)) {
                self.remove(self.sweep_position)?;
            } else {
                self.sweep_position += 1;
            }
        }
        Ok(())
    }

    /// Takes a snapshot for `copy_some` to copy, and returns the number of row files that will hold
    /// it.
    pub fn begin_snapshot(&mut self) -> u32 {
        self.dirty.begin(&self.rows)
    }

    /// The bytes of the snapshot's rows that have yet to be copied.
    pub fn pending_bytes(&self) -> usize {
        4 * self.rows.row_len() * self.dirty.pending_rows()
    }

    /// Makes the next snapshot include every row, so that it needs no earlier row file.
    pub fn forget_files(&mut self) {
        self.dirty.forget_files();
    }

    /// Copies every row at once, for a checkpoint that has no row files.
    pub fn copy_all(&mut self) -> Result<(), Error> {
        // With no row in any file, the snapshot includes every row.
        self.dirty.forget_files();
        self.dirty.begin(&self.rows);
        // This snapshot makes no row file that the next one could build on.
        self.dirty.forget_files();
        let mut unbounded = usize::MAX;
        let is_copied = self.copy_some(&mut unbounded)?;
        assert!(is_copied, "an unbounded budget copies every row");
        Ok(())
    }

    /// See [`DirtyTracker::copy_some`].
    pub fn copy_some(&mut self, budget: &mut usize) -> Result<bool, Error> {
        self.dirty.copy_some(&self.rows, budget)
    }

    pub fn take_groups(&mut self) -> Vec<CopiedGroup> {
        self.dirty.take_groups()
    }

    /// Starts an undo log, right after a snapshot or a load.
    pub fn start_undo_log(&mut self) {
        self.dirty.start_undo_log(&self.rows);
    }

    pub fn has_undo_log(&self) -> bool {
        self.dirty.undo_log.is_some()
    }

    pub fn drop_undo_log(&mut self) {
        (self.dirty.undo_log, self.dirty.previous_undo_log) = (None, None);
    }

    pub fn drop_previous_undo_log(&mut self) {
        self.dirty.previous_undo_log = None;
    }

    /// See [`DirtyTracker::undo_bytes`].
    pub fn undo_bytes(&self) -> usize {
        self.dirty.undo_bytes(&self.rows)
    }

    /// Returns the set to the base of its undo log, or of the previous log. Every row gets its old
    /// number back, since row files refer to rows by number.
    pub fn undo(mut self, uses_previous_log: bool) -> Result<Self, Error> {
        let log = self.dirty.rewind(uses_previous_log);
        self.remove_rows_from(log.base_len);
        // The rows from here on have been removed since the base, so they are all in the log.
        let indexed_len = self.len();
        while self.len() < log.base_len {
            // Touch the memory now, so that the memory budget sees the process grow.
            self.rows.append(log.base_len - self.len())?.fill(0.0);
        }
        let mut later_images = log.before_images().skip(PREFETCH_DISTANCE);
        for (row, values) in log.before_images() {
            if let Some((later, _)) = later_images.next() {
                self.prefetch(later, values.len());
            }
            let present_key = (row < indexed_len).then(|| key_of(self.rows.get(row)));
            if present_key != Some(key_of(values)) {
                if let Some(key) = present_key {
                    self.index.remove(self.index.hash(key), row);
                }
                self.index.insert(self.index.hash(key_of(values)), row)?;
            }
            self.rows.get_mut(row).copy_from_slice(values);
        }
        self.removals += 1;
        Ok(self)
    }

    /// Removes the rows from `first` on, without telling the dirty tracker.
    fn remove_rows_from(&mut self, first: u32) {
        let mut rows_to_prefetch = (first..self.len()).skip(PREFETCH_DISTANCE);
        for row in first..self.len() {
            if let Some(later) = rows_to_prefetch.next() {
                self.prefetch_key(key_of(self.rows.get(later)));
            }
            self.index.remove(self.index.hash(key_of(self.rows.get(row))), row);
        }
        self.rows.truncate(first);
    }
}
