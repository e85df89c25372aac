//! Rows that are found by their keys. Every change passes through here, so the journal hears of it.

use super::Allocator;
use super::dirty_tracker::{CopiedGroup, DirtyTracker};
use super::index::{Index, KeyHash};
use super::rows::{KEY_LEN, RowChunks, key_of, prefetch};
use crate::Error;

/// Keys are looked up this many at a time.
pub const BATCH: usize = 256;
/// A row is asked for this many keys before its turn, so that cache misses overlap.
pub const AHEAD: usize = 32;

/// A key's hash, and a row that has it. That is nearly always the key's own.
pub type Candidate = (KeyHash, Option<u32>);

pub struct KeyedRows {
    rows: RowChunks,
    index: Index,
    dirty: DirtyTracker,
    /// Where the sweep goes on.
    swept: u32,
}

impl KeyedRows {
    /// `row_len` counts the key.
    pub fn new(row_len: usize, allocator: Allocator) -> Self {
        let index = Index::new(allocator.clone());
        Self {
            rows: RowChunks::new(row_len, allocator),
            index,
            dirty: DirtyTracker::default(),
            swept: 0,
        }
    }

    pub fn len(&self) -> u32 {
        self.rows.len()
    }

    pub fn row_bytes(&self) -> usize {
        self.rows.bytes()
    }

    pub fn index_bytes(&self) -> usize {
        self.index.bytes()
    }

    #[inline(always)]
    pub fn get(&self, row: u32) -> &[f32] {
        self.rows.get(row)
    }

    #[inline(always)]
    pub fn prefetch_for_change(&self, row: u32) {
        prefetch(self.rows.get(row));
        self.dirty.prefetch(row);
    }

    /// Takes at most `BATCH` keys. The guesses hold until a row is removed.
    pub fn find_candidates(&self, keys: &[u64], candidates: &mut Vec<Candidate>) {
        candidates.clear();
        candidates.resize(keys.len(), (self.index.hash(0), None));
        let (mut unsettled, mut count) = ([0; BATCH + 1], 0);
        for ((hash, _), &key) in candidates.iter_mut().zip(keys) {
            *hash = self.index.hash(key);
            self.index.prefetch(*hash);
        }
        for (turn, (hash, row)) in (0u16..).zip(&mut *candidates) {
            let goes_on;
            (*row, goes_on) = self.index.probe_first_bucket(*hash);
            unsettled[count] = turn;
            count += usize::from(goes_on);
        }
        for &turn in &unsettled[..count] {
            let (hash, row) = &mut candidates[usize::from(turn)];
            *row = self.index.find(*hash, |_| true);
        }
    }

    #[inline]
    pub fn prefetch_key(&self, key: u64) {
        self.index.prefetch(self.index.hash(key));
    }

    pub fn find(&self, key: u64) -> Option<u32> {
        self.index.find(self.index.hash(key), |row| key_of(self.rows.get(row)) == key)
    }

    /// The caller leaves its key alone.
    #[inline(always)]
    pub fn change(&mut self, row: u32) -> Result<&mut [f32], Error> {
        self.dirty.touch(row, &self.rows)?;
        Ok(self.rows.get_mut(row))
    }

    /// Adds a row for a key that has none. All but the key is for the caller to fill.
    pub fn add(&mut self, key: u64) -> Result<u32, Error> {
        let row = self.rows.len();
        self.rows.append(1)?[..KEY_LEN].copy_from_slice(&bytemuck::cast::<_, [f32; KEY_LEN]>(key));
        self.dirty.note_appended(row);
        self.index.insert(self.index.hash(key), row)?;
        Ok(row)
    }

    pub fn find_or_add(&mut self, key: u64) -> Result<u32, Error> {
        self.find(key).map_or_else(|| self.add(key), Ok)
    }

    /// The last row gets this one's number.
    pub fn remove(&mut self, row: u32) -> Result<(), Error> {
        let last = self.rows.len() - 1;
        let [hash, last_hash] = [row, last].map(|row| self.index.hash(key_of(self.rows.get(row))));
        self.index.prefetch(last_hash);
        self.dirty.touch(row, &self.rows)?;
        self.dirty.touch(last, &self.rows)?;
        self.index.remove(hash, row);
        self.index.renumber(last_hash, last, row);
        self.rows.swap_remove(row);
        self.dirty.note_shrunk(&self.rows);
        Ok(())
    }

    /// Looks at the next `count` rows, round and round, and removes those that have expired.
    pub fn sweep(
        &mut self,
        count: usize,
        is_expired: impl Fn(&[f32]) -> bool,
    ) -> Result<(), Error> {
        for _ in 0..count.min(self.len() as usize) {
            self.swept = if self.swept < self.len() { self.swept } else { 0 };
            if is_expired(self.rows.get(self.swept)) {
                self.remove(self.swept)?;
            } else {
                self.swept += 1;
            }
        }
        Ok(())
    }

    /// Gives the number of row files that will hold the snapshot.
    pub fn begin_snapshot(&mut self) -> u32 {
        self.dirty.begin(&self.rows)
    }

    /// Copies every row at once, for a checkpoint that has no row files.
    pub fn copy_all(&mut self) -> Result<(), Error> {
        self.dirty.forget_files();
        self.dirty.begin(&self.rows);
        self.dirty.forget_files();
        let mut unbounded = usize::MAX;
        self.copy_some(&mut unbounded).map(drop)
    }

    /// Says whether the snapshot has no more.
    pub fn copy_some(&mut self, budget: &mut usize) -> Result<bool, Error> {
        self.dirty.copy_some(&self.rows, budget)
    }

    pub fn take_groups(&mut self) -> Vec<CopiedGroup> {
        self.dirty.take_groups()
    }

    /// Makes room for a checkpoint's rows. Nothing finds them before `build_index`.
    pub fn reserve(&mut self, len: u32) -> Result<(), Error> {
        while self.len() < len {
            // Touched now, so that the memory limit sees it grow.
            self.rows.append(len - self.len())?.fill(0.0);
        }
        Ok(())
    }

    /// `depth` counts the row files from the newest, which come first. It is 0 with none.
    #[inline]
    pub fn restore(&mut self, row: u32, values: &[f32], depth: u32) {
        self.rows.get_mut(row).copy_from_slice(values);
        if depth > 0 {
            self.dirty.note_restored((row / self.rows.chunk_rows()) as usize, depth);
        }
    }

    /// Says whether every key is there only once.
    pub fn build_index(&mut self) -> Result<bool, Error> {
        self.index.reserve(self.len() as usize)?;
        let mut ahead = (0..self.len()).skip(AHEAD);
        for row in 0..self.len() {
            if let Some(later) = ahead.next() {
                self.prefetch_key(key_of(self.rows.get(later)));
            }
            let key = key_of(self.rows.get(row));
            if self.find(key).is_some() {
                return Ok(false);
            }
            self.index.insert(self.index.hash(key), row)?;
        }
        Ok(true)
    }
}
