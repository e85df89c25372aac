//! Applies one step's pushes to a store, in slices short enough for heartbeats to pass between.

use std::collections::{BTreeMap, VecDeque};

use hashbrown::HashMap;
use outrigger_transport::Buf;
use prefetch_index::prefetch_index;

use super::dense::{CHUNK_LEN, Dense};
use super::kernel::{self, OptimizerKernel, UpdateCounts};
use super::sparse::Sparse;
use super::{Allocator, Initializer, Store, UpdateNumber, Values};
use crate::{Content, Error, Hyperparameters, StepKind};

/// The work in one slice, counted in values that are updated. It takes about a millisecond.
const SLICE_COST: usize = 1 << 20;
/// Finding a row takes about as long as updating this many values.
const LOOKUP_COST: usize = 64;
/// A row's sum is prefetched this many rows before it is added to.
const PREFETCH_DISTANCE: usize = 16;
/// The most bytes that an entry of [`RowSums`] takes besides its values.
const SUM_BYTES: usize = 52;

/// The values that one rank pushed for one table in one step.
pub struct PushedTable {
    /// The `u64` keys, each at most once. A dense table has none.
    pub keys: Buf,
    pub values: Buf,
    /// For each key, the `u32` number of the row at which the rank's pull found it, if that is known.
    pub rows: Option<Buf>,
}

/// A change to one table, which is applied before the step's gradients.
pub enum PushedWrite {
    /// Stores values as they are, and may set the table's count of updates.
    Values { part: PushedTable, content: Content, updates: Option<u64> },
    /// Empties a sparse table, or replaces its initializer, or both.
    Reset { clear: bool, initializer: Option<Initializer> },
}

/// What one rank pushed in one step.
#[derive(Default)]
pub struct RankPush {
    /// The gradients, by the index of their table.
    pub parts: BTreeMap<usize, PushedTable>,
    /// The writes in their order, each with the index of its table.
    pub writes: Vec<(usize, PushedWrite)>,
    /// The values that replace the job's in this step, by the index of their table.
    pub hyperparameters: BTreeMap<usize, Hyperparameters>,
    /// Whether the rank has work left after this step.
    pub has_more: bool,
    /// The number of samples that the gradients were summed over.
    pub samples: u64,
    /// The rank's opaque state, which is stored with the new version. It may be empty.
    pub state: Buf,
}

/// Adds up, key by key, the gradients that several ranks pushed for one sparse table. It is kept
/// between steps to reuse its memory.
#[derive(Default)]
pub struct RowSums {
    /// Each key's index in `keys`, which is also the index of its row in `values`.
    positions: HashMap<u64, usize>,
    keys: Vec<u64>,
    /// Each key's entry of [`PushedTable::rows`]. It is shorter than `keys` if a part had none.
    rows: Vec<u32>,
    values: Vec<f32>,
    /// Scratch space for `add`: the position of each key that is being added.
    key_positions: Vec<usize>,
    /// The greatest length of `values` that has been charged to the memory budget.
    charged_values: usize,
}

/// A step that all ranks have pushed, and that is being applied to the store a slice at a time.
pub struct PendingStep {
    pub kind: StepKind,
    /// The sample count of all ranks together.
    samples: u64,
    /// Whether any rank has work left.
    has_more: bool,
    /// The ranks' states, which replace the store's when the step is complete.
    states: BTreeMap<u32, Buf>,
    /// The work that is left, in order.
    tables: VecDeque<TableStep>,
}

/// The work that a [`PendingStep`] has to do on one table, and how far that has got.
struct TableStep {
    table: usize,
    change: TableChange,
    /// What the ranks pushed for the table, in rank order.
    parts: Vec<PushedTable>,
    /// How many of the parts have been added to the [`RowSums`].
    summed_parts: usize,
    /// For a dense table, how many chunks are done. For a sparse table, the next row of the part
    /// that is being summed, or of the rows that are being applied.
    next: usize,
}

/// What a step does to a table.
enum TableChange {
    /// Sums the parts, and runs the optimizer on the sums.
    Update(OptimizerKernel),
    /// Stores the values of a single part as they are.
    Write(Content),
    /// Resets a sparse table. There are no parts.
    Reset { clear: bool, initializer: Option<Initializer> },
}

impl PendingStep {
    /// Starts a step from every rank's push, in rank order. The store is between two versions until
    /// `work` returns `true`. The ranks with samples must agree on the hyperparameters.
    pub fn begin(store: &mut Store, kind: StepKind, pushes: Vec<RankPush>) -> Self {
        let samples = pushes.iter().fold(0u64, |total, push| total.saturating_add(push.samples));
        let has_more = pushes.iter().any(|push| push.has_more);
        let mut states = BTreeMap::new();
        let mut tables = VecDeque::new();
        let mut gradients = BTreeMap::<usize, Vec<PushedTable>>::new();
        let mut hyperparameters = None;
        for (rank, push) in (0..).zip(pushes) {
            if !push.state.is_empty() {
                states.insert(rank, push.state);
            }
            for (table, write) in push.writes {
                tables.push_back(TableStep::write(store, table, write));
            }
            for (table, part) in push.parts {
                gradients.entry(table).or_default().push(part);
            }
            if push.samples > 0 {
                hyperparameters.get_or_insert(push.hyperparameters);
            }
        }
        // With no samples on any rank, no optimizer runs.
        if let Some(hyperparameters) = hyperparameters {
            for (index, parts) in gradients {
                let updates = &mut store.tables[index].updates;
                *updates = updates.saturating_add(1);
                let counts =
                    UpdateCounts { table: *updates, job: store.progress.updates.saturating_add(1) };
                let table = &store.identity.job.tables[index];
                let values =
                    hyperparameters.get(&index).copied().unwrap_or(table.hyperparameters());
                let kernel = OptimizerKernel::update(values, &table.schedule, counts, samples);
                tables.push_back(TableStep::new(index, TableChange::Update(kernel), parts));
            }
        }
        Self { kind, samples, has_more, states, tables }
    }

    /// Does one slice, and says whether the store has reached the next version.
    pub fn work(&mut self, store: &mut Store, sums: &mut RowSums) -> Result<bool, Error> {
        let now = store.now();
        let mut budget = SLICE_COST;
        while let Some(task) = self.tables.front_mut() {
            if budget == 0 {
                return Ok(false);
            }
            let (cost, is_done) = match &mut store.tables[task.table].values {
                Values::Dense(dense) => task.work_on_dense(dense, &store.allocator)?,
                Values::Sparse(sparse) => {
                    task.work_on_sparse(sparse, sums, now, &store.allocator)?
                }
            };
            budget = budget.saturating_sub(cost.max(LOOKUP_COST));
            if is_done {
                self.tables.pop_front();
            }
        }
        let progress = &mut store.progress;
        progress.version += 1;
        progress.step_samples = self.samples;
        progress.total_samples = progress.total_samples.saturating_add(self.samples);
        if self.samples > 0 {
            progress.updates = progress.updates.saturating_add(1);
        }
        progress.has_more = self.has_more;
        progress.is_last = self.kind == StepKind::Last;
        store.states = std::mem::take(&mut self.states);
        Ok(true)
    }
}

impl TableStep {
    fn new(table: usize, change: TableChange, parts: Vec<PushedTable>) -> Self {
        Self { table, change, parts, summed_parts: 0, next: 0 }
    }

    /// The task of a write. A count of updates is set at once, since the step's optimizer needs it.
    fn write(store: &mut Store, table: usize, write: PushedWrite) -> Self {
        match write {
            PushedWrite::Values { part, content, updates } => {
                if let Some(updates) = updates {
                    store.tables[table].updates = updates;
                }
                Self::new(table, TableChange::Write(content), vec![part])
            }
            PushedWrite::Reset { clear, initializer } => {
                Self::new(table, TableChange::Reset { clear, initializer }, Vec::new())
            }
        }
    }

    /// Changes one chunk. Returns the cost of that, and whether the table is done.
    fn work_on_dense(
        &mut self,
        table: &mut Dense,
        allocator: &Allocator,
    ) -> Result<(usize, bool), Error> {
        let gradients: Vec<&[f32]> = self.parts.iter().map(|part| part.values.as_slice()).collect();
        if self.next < table.weights().len() {
            // Go backwards: the end of a push is still in cache, and the next pull begins at the
            // start.
            let index = table.weights().len() - 1 - self.next;
            match &self.change {
                TableChange::Update(kernel) => {
                    table.update_chunk(index, &gradients, kernel, allocator)?
                }
                TableChange::Write(content) => table.write_chunk(
                    content.plane().unwrap_or(0),
                    index,
                    gradients[0],
                    allocator,
                )?,
                TableChange::Reset { .. } => unreachable!("a shard refuses a dense table's reset"),
            }
            self.next += 1;
        }
        let cost = gradients.iter().map(|gradient| gradient.len().min(CHUNK_LEN)).sum();
        Ok((cost, self.next == table.weights().len()))
    }

    /// Sums or applies one slice of rows. Returns the cost of that, and whether the table is done.
    ///
    /// Several parts are first added into `sums`, which is then applied. A single part is applied
    /// directly.
    fn work_on_sparse(
        &mut self,
        table: &mut Sparse,
        sums: &mut RowSums,
        now: UpdateNumber,
        allocator: &Allocator,
    ) -> Result<(usize, bool), Error> {
        if let TableChange::Reset { clear, initializer } = &mut self.change {
            if let Some(initializer) = initializer.take() {
                table.initializer = initializer;
            }
            let freed_bytes = if *clear { table.clear_some()? } else { None };
            return Ok((freed_bytes.unwrap_or(0) / 4, freed_bytes.is_none()));
        }
        let is_summing = self.parts.len() > 1 && self.summed_parts < self.parts.len();
        if is_summing && self.summed_parts == 0 && self.next == 0 {
            sums.clear();
        }
        let (keys, hints, values) = match self.parts.get(self.summed_parts) {
            Some(part) => (part.keys.as_slice(), part.hints(), part.values.as_slice()),
            None => (&sums.keys[..], Some(&sums.rows[..]), &sums.values[..]),
        };
        let width = values.len() / keys.len().max(1);
        let row_cost = width + LOOKUP_COST;
        let slice_rows = (SLICE_COST / row_cost).max(1);
        let rows = self.next..keys.len().min(self.next + slice_rows);
        let cost = rows.len() * row_cost;
        let is_end = rows.end == keys.len();
        let span = rows.start * width..rows.end * width;
        self.next = if is_end { 0 } else { rows.end };
        if !is_summing {
            match &self.change {
                TableChange::Update(kernel) => {
                    let hints = hints.filter(|hints| hints.len() == keys.len());
                    let hints = hints.map(|hints| &hints[rows.clone()]);
                    table.update(&keys[rows], hints, &values[span], kernel, now)?
                }
                TableChange::Write(content) => {
                    table.write(&keys[rows], &values[span], *content, now)?
                }
                TableChange::Reset { .. } => unreachable!("a reset has no rows"),
            }
            return Ok((cost, is_end));
        }
        let part = &self.parts[self.summed_parts];
        let needed_values = sums.values.len() + span.len();
        if needed_values > sums.charged_values {
            allocator.charge_scratch(4 * span.len() + SUM_BYTES * rows.len())?;
            sums.charged_values = needed_values;
        }
        let hints = part.hints().map_or(&[][..], |hints| &hints[rows.clone()]);
        sums.add(&part.keys.as_slice()[rows], hints, &part.values.as_slice()[span], table.width());
        if is_end {
            self.summed_parts += 1;
        }
        Ok((cost, false))
    }
}

impl PushedTable {
    fn hints(&self) -> Option<&[u32]> {
        self.rows.as_ref().map(Buf::as_slice)
    }
}

impl RowSums {
    fn clear(&mut self) {
        self.positions.clear();
        self.keys.clear();
        self.rows.clear();
        self.values.clear();
    }

    /// Adds each key's row of `values` to that key's sum.
    fn add(&mut self, keys: &[u64], hints: &[u32], values: &[f32], width: usize) {
        // Look up all keys before adding any row, so that the lookups' cache misses overlap.
        self.key_positions.clear();
        for (index, &key) in keys.iter().enumerate() {
            let position = *self.positions.entry(key).or_insert(self.keys.len());
            if position == self.keys.len() {
                self.keys.push(key);
                self.rows.extend(hints.get(index));
            }
            self.key_positions.push(position);
        }
        for (index, row) in values.chunks_exact(width).enumerate() {
            prefetch_index(
                &self.values,
                self.key_positions
                    .get(index + PREFETCH_DISTANCE)
                    .map_or(0, |position| position * width),
            );
            match self.values.get_mut(self.key_positions[index] * width..) {
                // This is the key's first row, and its position is the end of `values`.
                Some([]) | None => self.values.extend_from_slice(row),
                Some(sums) => kernel::add(sums, row),
            }
        }
    }
}
