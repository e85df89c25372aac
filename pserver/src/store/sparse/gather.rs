//! Reads the weights of a sparse table's keys, for pulls.

use super::{Sparse, with_constant_width};
use crate::store::index::NO_ROW;
use crate::store::keyed::{LOOKUP_BATCH, PREFETCH_DISTANCE};
use crate::store::{UpdateNumber, key_of};
use crate::vectors::{self, copy_row};

impl Sparse {
    /// Copies each key's weights into `weights`, and the number of its row into `rows`. It creates
    /// no rows. A key without a live row reads as its initial values. It reads as zeros instead if
    /// `stored_only` is set, or if the table admits keys only after several occurrences.
    pub fn gather(
        &self,
        keys: &[u64],
        rows: &mut [u32],
        stored_only: bool,
        now: UpdateNumber,
        weights: &mut [f32],
    ) {
        let batches = keys.chunks(LOOKUP_BATCH).zip(rows.chunks_mut(LOOKUP_BATCH));
        for ((keys, rows), weights) in batches.zip(weights.chunks_mut(LOOKUP_BATCH * self.width)) {
            vectors::with_widest_simd(
                #[inline(always)]
                || {
                    self.rows.find_candidates(keys, rows);
                    with_constant_width(
                        self.width,
                        #[inline(always)]
                        |width| self.gather_batch(keys, rows, stored_only, now, weights, width),
                    );
                },
            );
        }
    }

    #[inline(always)]
    fn gather_batch(
        &self,
        keys: &[u64],
        rows: &mut [u32],
        stored_only: bool,
        now: UpdateNumber,
        weights: &mut [f32],
        width: usize,
    ) {
        let (view, prefix_len, evict_after) = (self.rows.view(), self.prefix_len, self.evict_after);
        let prefetch = |&row: &u32| view.prefetch(row, prefix_len + width);
        rows.iter().take(PREFETCH_DISTANCE).for_each(prefetch);
        for (position, (weights, &key)) in weights.chunks_exact_mut(width).zip(keys).enumerate() {
            rows.get(position + PREFETCH_DISTANCE).inspect(|row| prefetch(row));
            let row = &mut rows[position];
            match view.get(*row, prefix_len + width) {
                Some(values) if key_of(values) == key && !now.has_expired(values, evict_after) => {
                    copy_row(weights, &values[prefix_len..][..width]);
                }
                Some(_) => self.read(key, self.confirm(key, row), stored_only, now, weights),
                None => self.read(key, None, stored_only, now, weights),
            }
        }
    }

    /// As [`gather`](Self::gather), for the keys at `positions`. `rows` has the row numbers that an
    /// earlier `gather` found, and is brought up to date at those positions.
    pub fn gather_again(
        &self,
        positions: &[u32],
        keys: &[u64],
        rows: &mut [u32],
        stored_only: bool,
        now: UpdateNumber,
        weights: &mut [f32],
    ) {
        for (&position, weights) in positions.iter().zip(weights.chunks_exact_mut(self.width)) {
            let key = keys[position as usize];
            self.read(
                key,
                self.confirm(key, &mut rows[position as usize]),
                stored_only,
                now,
                weights,
            );
        }
    }

    /// The values of the key's row, if it has one. `row` is a guess, and is corrected if it is wrong.
    #[inline]
    fn confirm(&self, key: u64, row: &mut u32) -> Option<&[f32]> {
        if let Some(values) = self.rows.get_if_key_is(*row, key) {
            return Some(values);
        }
        *row = self.rows.find(key).unwrap_or(NO_ROW);
        self.rows.get_if_key_is(*row, key)
    }

    /// Fills `weights` with what a key reads as. `row` has the values of its row, if it has one.
    #[inline(always)]
    fn read(
        &self,
        key: u64,
        row: Option<&[f32]>,
        stored_only: bool,
        now: UpdateNumber,
        weights: &mut [f32],
    ) {
        match row.filter(|row| !now.has_expired(row, self.evict_after)) {
            Some(row) => copy_row(weights, &row[self.prefix_len..][..weights.len()]),
            None if stored_only || self.admit_after > 1 => weights.fill(0.0),
            None => self.initializer.fill(key, 0, weights),
        }
    }
}
