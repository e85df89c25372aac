//! Applies gradients to a sparse table's rows, admits new keys, and sweeps for expired rows.

use super::{Sparse, with_constant_width};
use crate::store::index::NO_ROW;
use crate::store::kernel::OptimizerKernel;
use crate::store::keyed::{KeyedRows, LOOKUP_BATCH};
use crate::store::retention::{UpdateNumber, UpdateStamp};
use crate::store::rows::{KEY_LEN, key_of};
use crate::{Error, vectors};

/// For each new row, the sweep looks at this many more rows. At that rate about a tenth of a
/// table's rows are expired and not yet freed.
const SWEPT_PER_NEW_ROW: usize = 4;
/// A row is prefetched this many keys before it is updated. An update takes longer than a lookup,
/// so this is less than the distance for lookups.
const PREFETCH_DISTANCE: usize = 32;

/// The gradients of some rows of one table.
#[derive(Clone, Copy)]
pub struct RowGradients<'a> {
    pub keys: &'a [u64],
    /// The row at which a pull found each key, if that is known. It saves a second lookup.
    pub hints: Option<&'a [u32]>,
    pub values: &'a [f32],
}

/// Up to `LOOKUP_BATCH` rows of an update.
#[derive(Clone, Copy)]
struct UpdateBatch<'a> {
    gradients: RowGradients<'a>,
    /// The position of each of the batch's keys in `gradients`.
    positions: &'a [u32],
    /// A guess at each key's row.
    candidates: &'a [u32],
    kernel: OptimizerKernel,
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
        let mut candidates = [NO_ROW; LOOKUP_BATCH];
        for positions in positions.chunks(LOOKUP_BATCH) {
            let candidates = &mut candidates[..positions.len()];
            vectors::with_widest_simd(
                #[inline(always)]
                || {
                    self.guess_rows(gradients, positions, candidates);
                    let batch =
                        UpdateBatch { gradients, positions, candidates, kernel: *kernel, now };
                    match self.width {
                        1 if kernel.is_elementwise() => self.update_single_weights(batch),
                        width => with_constant_width(
                            width,
                            #[inline(always)]
                            |width| self.update_rows(batch, width),
                        ),
                    }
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

    /// Fills `candidates` with the likely row of each key at `positions`.
    #[inline(always)]
    fn guess_rows(&self, gradients: RowGradients<'_>, positions: &[u32], candidates: &mut [u32]) {
        if let Some(hints) = gradients.hints {
            for (candidate, &position) in candidates.iter_mut().zip(positions) {
                *candidate = hints[position as usize];
            }
        } else {
            let keys = positions.iter().map(|&position| gradients.keys[position as usize]);
            self.rows.find_candidates(&keys.collect::<Vec<_>>(), candidates);
        }
    }

    /// Updates each row of a batch where it lies.
    #[inline(always)]
    fn update_rows(&mut self, batch: UpdateBatch<'_>, width: usize) -> Result<(), Error> {
        self.change_rows(
            batch,
            width,
            #[inline(always)]
            |_, values, sums| {
                let (weights, state) = values.split_at_mut(width);
                batch.kernel.apply_to_row(weights, state, sums);
            },
        )
    }

    /// Updates a batch of rows of one weight each. Their values are copied side by side, so that
    /// the optimizer can use vector instructions.
    #[inline(always)]
    fn update_single_weights(&mut self, batch: UpdateBatch<'_>) -> Result<(), Error> {
        let (mut planes, mut sums) = ([[0.0; LOOKUP_BATCH]; 3], [0.0; LOOKUP_BATCH]);
        let (mut rows, mut count) = ([0; LOOKUP_BATCH], 0);
        self.change_rows(
            batch,
            1,
            #[inline(always)]
            |row, values, sum| {
                (rows[count], sums[count]) = (row, sum[0]);
                planes.iter_mut().zip(&*values).for_each(|(plane, &value)| plane[count] = value);
                count += 1;
            },
        )?;
        let [weights, first_state, second_state] = &mut planes;
        batch.kernel.apply(&mut weights[..count], [first_state, second_state], &sums);
        let (mut view, prefix_len) = (self.rows.view_of_changed(), self.prefix_len);
        for (index, &row) in rows[..count].iter().enumerate() {
            let values = &mut view.get_mut(row).expect("no row has been removed")[prefix_len..];
            planes.iter().zip(values).for_each(|(plane, value)| *value = plane[index]);
        }
        Ok(())
    }

    /// Finds or admits each key of a batch, and marks and stamps its row. Then calls `visit` with the
    /// row's number, its weights and optimizer state, and its gradient.
    ///
    /// The keys whose candidates are wrong come last, so that their searches can be prefetched.
    #[inline(always)]
    fn change_rows(
        &mut self,
        batch: UpdateBatch<'_>,
        width: usize,
        mut visit: impl FnMut(u32, &mut [f32], &[f32]),
    ) -> Result<(), Error> {
        let UpdateBatch { gradients, positions, candidates, kernel, now } = batch;
        let (prefix_len, evict_after) = (self.prefix_len, self.evict_after);
        let sums_at = |position: u32| &gradients.values[position as usize * width..][..width];
        let stamp = |values: &mut [f32]| {
            if evict_after.is_some() {
                UpdateStamp::new(now, 0).write_to(values);
            }
        };
        let (mut unresolved, mut count) = ([0; LOOKUP_BATCH], 0);
        // A constant length for a row of one weight spares the prefetch a loop.
        let row_len = if width == 1 { KEY_LEN } else { self.rows.row_len() };
        let (first_rows, later_rows) = candidates.split_at(PREFETCH_DISTANCE.min(candidates.len()));
        first_rows.iter().for_each(|&row| self.rows.view().prefetch(row, row_len));
        // A wrong candidate is marked too, which only makes the next checkpoint write it.
        let (mut view, mut later_rows) = (self.rows.change_all(candidates)?, later_rows.iter());
        for (&row, &position) in candidates.iter().zip(positions) {
            if let Some(&later) = later_rows.next() {
                view.prefetch(later, row_len);
            }
            let key = gradients.keys[position as usize];
            match view.get_mut(row) {
                Some(values) if key_of(values) == key && !now.has_expired(values, evict_after) => {
                    stamp(values);
                    visit(row, &mut values[prefix_len..], sums_at(position));
                }
                _ => {
                    unresolved[count] = position;
                    count += 1;
                }
            }
        }
        for &position in &unresolved[..count] {
            self.rows.prefetch_key(gradients.keys[position as usize]);
            if self.admit_after > 1 {
                self.counters.prefetch_key(gradients.keys[position as usize]);
            }
        }
        for &position in &unresolved[..count] {
            let key = gradients.keys[position as usize];
            if let Some(row) = self.find_or_admit(key, &kernel, now)? {
                let values = self.rows.change(row)?;
                stamp(values);
                visit(row, &mut values[prefix_len..], sums_at(position));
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
