//! A shard's share of a sparse table: each key's weights, and its optimizer state beside them.

use super::Allocator;
use super::init::Initializer;
use super::kernel::OptimizerKernel;
use super::keyed::{AHEAD, BATCH, Candidate, KeyedRows};
use super::retention::{STAMP_LEN, UpdateNumber, UpdateStamp};
use super::rows::{KEY_LEN, key_of, prefetch};
use super::sets::RowSet;
use crate::wire::Content;
use crate::{Error, Table, vectors};

/// Each new row has so many more looked at, which leaves about a tenth of a table expired.
const SWEPT_PER_NEW_ROW: usize = 4;

pub struct Sparse {
    width: usize,
    /// The values before a row's weights.
    head_len: usize,
    rows: KeyedRows,
    counters: KeyedRows,
    admit_after: u32,
    evict_after: Option<u64>,
    initializer: Initializer,
    initial_state: Vec<f32>,
}

impl Sparse {
    /// `seed` is the job's.
    pub fn new(table: &Table, width: u32, seed: u64, allocator: &Allocator) -> Self {
        let [rows, counters] = RowSet::ALL.map(|set| {
            KeyedRows::new(table.row_len(set).unwrap_or(KEY_LEN), allocator.for_table(&table.name))
        });
        Self {
            width: width as usize,
            head_len: table.head_len(RowSet::Rows),
            rows,
            counters,
            admit_after: table.admit_after,
            evict_after: table.evict_after,
            initializer: Initializer::new(seed, table),
            initial_state: table.optimizer.initial_state().to_vec(),
        }
    }

    /// With the expired rows that are yet to be swept.
    pub fn len(&self) -> usize {
        self.rows.len() as usize
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn evicts(&self) -> bool {
        self.evict_after.is_some()
    }

    pub fn sets(&self) -> [&KeyedRows; 2] {
        [&self.rows, &self.counters]
    }

    pub fn sets_mut(&mut self) -> [&mut KeyedRows; 2] {
        [&mut self.rows, &mut self.counters]
    }

    /// A row's key and its weights.
    #[inline]
    pub fn row(&self, row: u32) -> (u64, &[f32]) {
        let values = self.rows.get(row);
        (key_of(values), &values[self.head_len..][..self.width])
    }

    pub fn has_expired(&self, row: u32, now: UpdateNumber) -> bool {
        now.has_expired(self.rows.get(row), self.evict_after)
    }

    #[inline(always)]
    pub fn prefetch_row(&self, row: u32) {
        prefetch(self.rows.get(row));
    }

    /// Copies out each key's weights, and makes no rows. A key with none gives its first values, or
    /// zeros if `stored_only` or if it would have to be admitted first.
    pub fn gather(&self, keys: &[u64], stored_only: bool, now: UpdateNumber, weights: &mut [f32]) {
        let (width, mut candidates, mut rows) = (self.width, Vec::new(), Vec::new());
        let (span, gives_zeros) =
            (self.head_len..self.head_len + width, stored_only || self.admit_after > 1);
        for (keys, weights) in keys.chunks(BATCH).zip(weights.chunks_mut(BATCH * width)) {
            self.rows.find_candidates(keys, &mut candidates);
            rows.clear();
            rows.extend(
                candidates.iter().map(|(_, row)| row.map_or(&[][..], |row| self.rows.get(row))),
            );
            let prefetch_weights = |row: &&[f32]| prefetch(row.get(..span.end).unwrap_or_default());
            rows.iter().take(AHEAD).for_each(prefetch_weights);
            for (turn, weights) in weights.chunks_exact_mut(width).enumerate() {
                rows.get(turn + AHEAD).into_iter().for_each(prefetch_weights);
                let (key, mut row) = (keys[turn], rows[turn]);
                if !row.is_empty() && key_of(row) != key {
                    row = self.rows.find(key).map_or(&[], |row| self.rows.get(row));
                }
                match row.get(span.clone()) {
                    Some(found) if !now.has_expired(row, self.evict_after) => copy(weights, found),
                    _ if gives_zeros => weights.fill(0.0),
                    _ => self.initializer.fill(key, 0, weights),
                }
            }
        }
    }

    /// Takes each key at most once in an update, over all calls.
    pub fn update(
        &mut self,
        keys: &[u64],
        sums: &[f32],
        kernel: &OptimizerKernel,
        now: UpdateNumber,
    ) -> Result<(), Error> {
        let (mut candidates, before) = (Vec::new(), self.sets().map(KeyedRows::len));
        for (keys, sums) in keys.chunks(BATCH).zip(sums.chunks(BATCH * self.width)) {
            self.rows.find_candidates(keys, &mut candidates);
            if self.admit_after > 1 {
                let strangers =
                    keys.iter().zip(&candidates).filter(|(_, candidate)| candidate.1.is_none());
                strangers.for_each(|(&key, _)| self.counters.prefetch_key(key));
            }
            vectors::widest(
                #[inline(always)]
                || self.update_batch(keys, &candidates, sums, kernel, now),
            )?;
        }
        let evict_after @ Some(_) = self.evict_after else { return Ok(()) };
        for (set, before) in self.sets_mut().into_iter().zip(before) {
            let count = keys.len() + SWEPT_PER_NEW_ROW * set.len().saturating_sub(before) as usize;
            set.sweep(count, |row| now.has_expired(row, evict_after))?;
        }
        Ok(())
    }

    #[inline(always)]
    fn update_batch(
        &mut self,
        keys: &[u64],
        candidates: &[Candidate],
        sums: &[f32],
        kernel: &OptimizerKernel,
        now: UpdateNumber,
    ) -> Result<(), Error> {
        let (width, evict_after) = (self.width, self.evict_after);
        let first_rows = candidates.iter().take(AHEAD).filter_map(|candidate| candidate.1);
        first_rows.for_each(|row| self.rows.prefetch_for_change(row));
        for (turn, sums) in sums.chunks_exact(width).enumerate() {
            if let Some(&(_, Some(row))) = candidates.get(turn + AHEAD) {
                self.rows.prefetch_for_change(row);
            }
            let key = keys[turn];
            let mut values = match candidates[turn].1 {
                Some(row) => self.rows.change(row)?,
                None => &mut [],
            };
            if values.is_empty() || key_of(values) != key || now.has_expired(values, evict_after) {
                let Some(row) = self.row_after_occurrence(key, now)? else { continue };
                values = self.rows.change(row)?;
            }
            if evict_after.is_some() {
                UpdateStamp::new(now, 0).put(values);
            }
            let (weights, state) = values[self.head_len..].split_at_mut(width);
            kernel.apply(weights, state.split_at_mut(width.min(state.len())).into(), sums);
        }
        Ok(())
    }

    fn row_after_occurrence(&mut self, key: u64, now: UpdateNumber) -> Result<Option<u32>, Error> {
        match self.rows.find(key) {
            Some(row) if !self.has_expired(row, now) => Ok(Some(row)),
            expired if self.admits(key, now)? => self.begin_row(key, expired).map(Some),
            _ => Ok(None),
        }
    }

    /// Counts a sighting of a key that has no row.
    fn admits(&mut self, key: u64, now: UpdateNumber) -> Result<bool, Error> {
        if self.admit_after <= 1 {
            return Ok(true);
        }
        let found = self.counters.find(key);
        let counter = found.map(|row| self.counters.get(row));
        let live = counter.filter(|counter| !now.has_expired(counter, self.evict_after));
        let occurrences =
            live.map_or(0, |counter| UpdateStamp::of(counter).occurrences()).saturating_add(1);
        if u32::from(occurrences) >= self.admit_after {
            return found.map_or(Ok(()), |row| self.counters.remove(row)).map(|()| true);
        }
        let row = found.map_or_else(|| self.counters.add(key), Ok)?;
        UpdateStamp::new(now, occurrences).put(self.counters.change(row)?);
        Ok(false)
    }

    /// Gives a key its first values and state, in its expired row if it has one. The caller marks it.
    fn begin_row(&mut self, key: u64, expired: Option<u32>) -> Result<u32, Error> {
        let row = expired.map_or_else(|| self.rows.add(key), Ok)?;
        let (weights, state) = self.rows.change(row)?[self.head_len..].split_at_mut(self.width);
        self.initializer.fill(key, 0, weights);
        for (plane, &value) in state.chunks_exact_mut(self.width).zip(&self.initial_state) {
            plane.fill(value);
        }
        Ok(row)
    }

    /// Stores what a load step brings. A key needs no admission for that.
    pub fn load(
        &mut self,
        keys: &[u64],
        values: &[f32],
        content: Content,
        now: UpdateNumber,
    ) -> Result<(), Error> {
        let row_len = (values.len() / keys.len().max(1)).max(1);
        for (turn, (&key, values)) in keys.iter().zip(values.chunks_exact(row_len)).enumerate() {
            let later = keys[keys.len().min(turn + AHEAD) - 1];
            let (stamp, body) = match values.split_first_chunk::<STAMP_LEN>() {
                Some((&stamp, body)) if content != Content::Weights => (stamp, body),
                _ => ([0.0; STAMP_LEN], values),
            };
            let stamp = UpdateStamp::import(stamp, now);
            if stamp.has_expired(now, self.evict_after) {
                continue;
            }
            if content == Content::Counters {
                self.counters.prefetch_key(later);
                let row = self.counters.find_or_add(key)?;
                stamp.put(self.counters.change(row)?);
                continue;
            }
            self.rows.prefetch_key(later);
            let row = match self.rows.find(key) {
                Some(row) if !self.has_expired(row, now) => row,
                expired => self.begin_row(key, expired)?,
            };
            let row = self.rows.change(row)?;
            row[self.head_len..][..body.len()].copy_from_slice(body);
            if self.evict_after.is_some() {
                stamp.put(row);
            }
        }
        Ok(())
    }
}

/// For the shortest rows, a call would take longer than the copy.
#[inline(always)]
fn copy(target: &mut [f32], source: &[f32]) {
    match (target, source) {
        ([target], [source]) => *target = *source,
        (target, source) if source.len() == 8 => target[..8].copy_from_slice(&source[..8]),
        (target, source) => target.copy_from_slice(source),
    }
}
