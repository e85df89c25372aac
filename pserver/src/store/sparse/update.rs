//! Applies gradients to a sparse table's rows, admits new keys, and sweeps for expired rows.

use super::{Sparse, with_constant_width};
use crate::store::index::NO_ROW;
use crate::store::kernel::OptimizerKernel;
use crate::store::keyed::{KeyedRows, LOOKUP_BATCH, PREFETCH_DISTANCE};
use crate::store::retention::{UpdateNumber, UpdateStamp};
use crate::{Error, vectors};

/// For each new row, the sweep looks at this many more rows. At that rate about a tenth of a
/// table's rows are expired and not yet freed.
const SWEPT_PER_NEW_ROW: usize = 4;

/// The gradients of some rows of one table.
#[derive(Clone, Copy)]
pub struct RowGradients<'a> {
    pub keys: &'a [u64],
    /// The row at which a pull found each key, if that is known. It saves a second lookup.
    pub hints: Option<&'a [u32]>,
    pub values: &'a [f32],
}

/// Up to `LOOKUP_BATCH` rows of an update.
struct UpdateBatch<'a> {
    keys: &'a [u64],
    /// A guess at each key's row.
    candidates: &'a mut [u32],
    /// The position of each key's gradient among the rows of `sums`.
    positions: &'a [u32],
    sums: &'a [f32],
    kernel: &'a OptimizerKernel,
    now: UpdateNumber,
}

impl Sparse {
    /// Applies the summed gradients at `positions` to their rows, and then sweeps some rows for
    /// expiry. An update may take several calls, but a key may occur only once in all of them.
    pub fn update(
        &mut self,
        gradients: RowGradients<'_>,
        positions: &[u32],
        kernel: &OptimizerKernel,
        now: UpdateNumber,
    ) -> Result<(), Error> {
        let lens_before = self.sets().map(KeyedRows::len);
        let (mut keys, mut candidates) = (Vec::new(), Vec::new());
        for positions in positions.chunks(LOOKUP_BATCH) {
            keys.clear();
            keys.extend(positions.iter().map(|&position| gradients.keys[position as usize]));
            candidates.clear();
            if let Some(hints) = gradients.hints {
                candidates.extend(positions.iter().map(|&position| hints[position as usize]));
            } else {
                candidates.resize(keys.len(), NO_ROW);
                self.rows.find_candidates(&keys, &mut candidates);
            }
            let (keys, candidates, sums) = (&keys[..], &mut candidates[..], gradients.values);
            let batch = UpdateBatch { keys, candidates, positions, sums, kernel, now };
            vectors::with_widest_simd(
                #[inline(always)]
                || match self.width {
                    1 if kernel.is_elementwise() => self.update_single_weights(batch),
                    width => with_constant_width(
                        width,
                        #[inline(always)]
                        |width| self.update_rows(batch, width),
                    ),
                },
            )?;
        }
        let evict_after = self.evict_after;
        if evict_after.is_none() {
            return Ok(());
        }
        for (set, len_before) in self.sets_mut().into_iter().zip(lens_before) {
            let new_rows = set.len().saturating_sub(len_before) as usize;
            let count = positions.len() + SWEPT_PER_NEW_ROW * new_rows;
            set.sweep(count, |row| now.has_expired(row, evict_after))?;
        }
        Ok(())
    }

    /// Updates each row of a batch where it lies.
    #[inline(always)]
    fn update_rows(&mut self, mut batch: UpdateBatch<'_>, width: usize) -> Result<(), Error> {
        self.prepare_rows(&mut batch)?;
        let first_rows = batch.candidates.iter().take(PREFETCH_DISTANCE);
        first_rows.for_each(|&row| self.rows.prefetch(row, usize::MAX));
        for (index, (&row, &position)) in batch.candidates.iter().zip(batch.positions).enumerate() {
            if let Some(&later) = batch.candidates.get(index + PREFETCH_DISTANCE) {
                self.rows.prefetch(later, usize::MAX);
            }
            if row != NO_ROW {
                let values = &mut self.rows.get_changed(row)[self.prefix_len..];
                let (weights, state) = values.split_at_mut(width);
                let sums = &batch.sums[position as usize * width..][..width];
                batch.kernel.apply_to_row(weights, state, sums);
            }
        }
        Ok(())
    }

    /// Updates a batch of rows of one weight each. Their values are copied side by side, so that
    /// the optimizer can use vector instructions.
    #[inline(always)]
    fn update_single_weights(&mut self, mut batch: UpdateBatch<'_>) -> Result<(), Error> {
        self.prepare_rows(&mut batch)?;
        let (mut planes, mut sums) = ([[0.0; LOOKUP_BATCH]; 3], [0.0; LOOKUP_BATCH]);
        let live = || (0..LOOKUP_BATCH).zip(&*batch.candidates).filter(|(_, row)| **row != NO_ROW);
        for (index, &row) in live() {
            sums[index] = batch.sums[batch.positions[index] as usize];
            for (plane, &value) in planes.iter_mut().zip(&self.rows.get(row)[self.prefix_len..]) {
                plane[index] = value;
            }
        }
        let [weights, first_state, second_state] = &mut planes;
        batch.kernel.apply(&mut weights[..batch.keys.len()], [first_state, second_state], &sums);
        for (index, &row) in live() {
            for (plane, value) in
                planes.iter().zip(&mut self.rows.get_changed(row)[self.prefix_len..])
            {
                *value = plane[index];
            }
        }
        Ok(())
    }

    /// Replaces each candidate with its key's live row, which may be new, or with `NO_ROW` if the
    /// key is not admitted. Marks those rows as changed, and stamps them.
    #[inline(always)]
    fn prepare_rows(&mut self, batch: &mut UpdateBatch<'_>) -> Result<(), Error> {
        let UpdateBatch { keys, kernel, now, .. } = *batch;
        batch.candidates.iter().for_each(|&row| self.rows.prefetch_for_touch(row));
        // The first `count` entries are the indices of the keys whose candidate will not do.
        let (mut unresolved, mut count) = ([0; LOOKUP_BATCH], 0);
        for (index, (&key, &row)) in keys.iter().zip(&*batch.candidates).enumerate() {
            let values = self.rows.get_if_of(row, key);
            if values.is_some_and(|values| !now.has_expired(values, self.evict_after)) {
                self.rows.touch(row)?;
                continue;
            }
            self.rows.prefetch_key(key);
            if self.admit_after > 1 {
                self.counters.prefetch_key(key);
            }
            unresolved[count] = index as u16;
            count += 1;
        }
        for index in unresolved[..count].iter().map(|&index| usize::from(index)) {
            let row = self.find_or_admit(keys[index], kernel, now)?;
            row.map(|row| self.rows.touch(row)).transpose()?;
            batch.candidates[index] = row.unwrap_or(NO_ROW);
        }
        if self.evict_after.is_some() {
            for &row in batch.candidates.iter().filter(|&&row| row != NO_ROW) {
                UpdateStamp::new(now, 0).write_to(self.rows.get_changed(row));
            }
        }
        Ok(())
    }

    /// The slow path of an update. Returns the key's live row, or a new row if this occurrence
    /// admits the key, or else `None`.
    fn find_or_admit(
        &mut self,
        key: u64,
        kernel: &OptimizerKernel,
        now: UpdateNumber,
    ) -> Result<Option<u32>, Error> {
        let found = self.rows.find(key);
        if let Some(row) = found
            && !self.has_expired(row, now)
        {
            return Ok(Some(row));
        }
        let is_admitted = self.count_occurrence(key, now)?;
        if !is_admitted {
            return Ok(None);
        }
        self.initialize_row(key, found, kernel.initial_state()).map(Some)
    }

    /// Counts an occurrence of a key that has no live row, and returns whether the key is now
    /// admitted.
    fn count_occurrence(&mut self, key: u64, now: UpdateNumber) -> Result<bool, Error> {
        if self.admit_after <= 1 {
            return Ok(true);
        }
        let found = self.counters.find(key);
        let counter = found.map(|row| self.counters.get(row));
        let live = counter.filter(|counter| !now.has_expired(counter, self.evict_after));
        let occurrences =
            live.map_or(0, |counter| UpdateStamp::of(counter).occurrences()).saturating_add(1);
        if u32::from(occurrences) >= self.admit_after {
            if let Some(row) = found {
                self.counters.remove(row)?;
            }
            return Ok(true);
        }
        let row = match found {
            Some(row) => row,
            None => self.counters.add(key)?,
        };
        UpdateStamp::new(now, occurrences).write_to(self.counters.change(row)?);
        Ok(false)
    }
}
