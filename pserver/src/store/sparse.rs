//! A shard's share of a sparse table: each key's weights, and its optimizer state beside them.

use super::Allocator;
use super::index::NO_ROW;
use super::init::Initializer;
use super::kernel::OptimizerKernel;
use super::keyed::{KeyedRows, LOOKUP_BATCH, PREFETCH_DISTANCE};
use super::retention::{STAMP_LEN, UpdateNumber, UpdateStamp};
use super::row_layout::RowSet;
use crate::vectors::{self, copy_row};
use crate::{Content, Error, Table};

/// For each new row, the sweep looks at this many more rows. At that rate about a tenth of a
/// table's rows are expired and not yet freed.
const SWEPT_PER_NEW_ROW: usize = 4;

/// A shard's share of a sparse (embedding) table. It admits keys, updates their rows and evicts
/// them.
pub struct Sparse {
    /// The number of weights in a row.
    width: usize,
    /// The number of values before a row's weights.
    prefix_len: usize,
    rows: KeyedRows,
    /// The admission counters of the keys that have no row yet.
    counters: KeyedRows,
    admit_after: u32,
    evict_after: Option<u64>,
    /// The job's initializer, until a reset replaces it.
    pub initializer: Initializer,
    /// The initial value of each plane of optimizer state, in a row that a write creates.
    initial_state: [f32; 2],
}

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
    /// An empty table. `seed` is the job's seed.
    pub fn new(table: &Table, width: u32, seed: u64, allocator: &Allocator) -> Self {
        let [rows, counters] = RowSet::ALL.map(|set| {
            let row_len = table.row_len(set).expect("the table is sparse");
            KeyedRows::new(row_len, allocator.for_table(&table.name))
        });
        Self {
            width: width as usize,
            prefix_len: table.prefix_len(RowSet::Rows),
            rows,
            counters,
            admit_after: table.admit_after,
            evict_after: table.evict_after,
            initializer: Initializer::new(seed, table),
            initial_state: table.optimizer.padded_initial_state(),
        }
    }

    /// The number of rows, including expired rows that the sweep has not freed yet.
    pub fn len(&self) -> usize {
        self.rows.len() as usize
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn evict_after(&self) -> Option<u64> {
        self.evict_after
    }

    /// The table's sets, in the order of [`RowSet::ALL`].
    pub fn sets(&self) -> [&KeyedRows; 2] {
        [&self.rows, &self.counters]
    }

    pub fn sets_mut(&mut self) -> [&mut KeyedRows; 2] {
        [&mut self.rows, &mut self.counters]
    }

    fn has_expired(&self, row: u32, now: UpdateNumber) -> bool {
        now.has_expired(self.rows.get(row), self.evict_after)
    }

    /// Whether `row` is live at `now`, and has expired at `later` unless it is updated.
    #[inline(always)]
    pub fn expires_between(&self, row: u32, now: UpdateNumber, later: UpdateNumber) -> bool {
        row != NO_ROW && self.has_expired(row, later) && !self.has_expired(row, now)
    }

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
        // The search has prefetched the start of each row, which is enough for a single weight.
        let prefetch = |&row: &u32| {
            if width > 1 {
                self.rows.prefetch(row, self.prefix_len + width);
            }
        };
        rows.iter().take(PREFETCH_DISTANCE).for_each(prefetch);
        for (position, (weights, &key)) in weights.chunks_exact_mut(width).zip(keys).enumerate() {
            rows.get(position + PREFETCH_DISTANCE).inspect(|row| prefetch(row));
            let row = &mut rows[position];
            let values = if *row == NO_ROW { None } else { self.confirm(key, row) };
            self.read(key, values, stored_only, now, weights);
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
    #[inline(always)]
    fn confirm(&self, key: u64, row: &mut u32) -> Option<&[f32]> {
        if let Some(values) = self.rows.get_if_of(*row, key) {
            return Some(values);
        }
        *row = self.rows.find(key).unwrap_or(NO_ROW);
        self.rows.get_if_of(*row, key)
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

    /// Gives a key its initial values and optimizer state, in its expired row if it has one, and
    /// otherwise in a new row. The caller writes the stamp.
    fn initialize_row(
        &mut self,
        key: u64,
        expired: Option<u32>,
        initial_state: [f32; 2],
    ) -> Result<u32, Error> {
        let row = match expired {
            Some(row) => row,
            None => self.rows.add(key)?,
        };
        let (weights, state) = self.rows.change(row)?[self.prefix_len..].split_at_mut(self.width);
        self.initializer.fill(key, 0, weights);
        // A row-wise optimizer's only plane is shorter than the row.
        for (plane, value) in state.chunks_mut(self.width).zip(initial_state) {
            plane.fill(value);
        }
        Ok(row)
    }

    /// Frees some rows or counters, and returns their bytes. Returns `None` once the table is empty.
    /// Until then no key may be looked up.
    pub fn clear_some(&mut self) -> Result<Option<usize>, Error> {
        match self.rows.clear_some()? {
            None => self.counters.clear_some(),
            freed => Ok(freed),
        }
    }

    /// Stores the rows or counters of a write. A written key needs no admission.
    pub fn write(
        &mut self,
        keys: &[u64],
        values: &[f32],
        content: Content,
        now: UpdateNumber,
    ) -> Result<(), Error> {
        let row_len = (values.len() / keys.len().max(1)).max(1);
        for (position, (&key, values)) in keys.iter().zip(values.chunks_exact(row_len)).enumerate()
        {
            let key_to_prefetch = keys[keys.len().min(position + PREFETCH_DISTANCE) - 1];
            // Every content but plain weights starts with an exported stamp.
            let (stamp, body) = match values.split_first_chunk::<STAMP_LEN>() {
                Some((&stamp, body)) if content != Content::Weights => (stamp, body),
                _ => ([0.0; STAMP_LEN], values),
            };
            let stamp = UpdateStamp::import(stamp, now);
            if stamp.has_expired(now, self.evict_after) {
                continue;
            }
            if content == Content::Counters {
                self.counters.prefetch_key(key_to_prefetch);
                let row = self.counters.find_or_add(key)?;
                stamp.write_to(self.counters.change(row)?);
                continue;
            }
            self.rows.prefetch_key(key_to_prefetch);
            let row = match self.rows.find(key) {
                Some(row) if !self.has_expired(row, now) => row,
                expired => self.initialize_row(key, expired, self.initial_state)?,
            };
            let row = self.rows.change(row)?;
            row[self.prefix_len..][..body.len()].copy_from_slice(body);
            if self.evict_after.is_some() {
                stamp.write_to(row);
            }
        }
        Ok(())
    }
}

/// Calls `work(width)`. For the usual short rows the width is then a constant, so that inlined code
/// takes a few instructions for each row, and no loop.
#[inline(always)]
fn with_constant_width<T>(width: usize, work: impl FnOnce(usize) -> T) -> T {
    match width {
        1 => work(1),
        8 => work(8),
        16 => work(16),
        _ => work(width),
    }
}
