//! Applies one step's pushes to a store, in slices short enough for heartbeats to pass between.

use std::collections::{BTreeMap, VecDeque};

use hashbrown::HashMap;
use outrigger_transport::Buf;
use prefetch_index::prefetch_index;

use super::dense::{CHUNK_LEN, Dense};
use super::kernel::{self, OptimizerKernel, UpdateCounts};
use super::sparse::Sparse;
use super::{Allocator, Store, UpdateNumber, Values};
use crate::Error;
use crate::wire::{Content, StepKind};

/// The work in one slice, counted in values: about a millisecond.
const SLICE: usize = 1 << 20;
/// Finding a row takes about as long as updating this many values.
const LOOKUP_COST: usize = 64;
const AHEAD: usize = 16;
/// What a row sum takes besides its values, at most.
const SUM_BYTES: usize = 48;

/// One rank's values for one table. A dense one has no keys, and a sparse one no key twice.
pub struct PushedTable {
    pub keys: Buf,
    pub values: Buf,
    /// Only a load has any but weights.
    pub content: Content,
    /// A load may set the table's count of updates.
    pub updates: Option<u64>,
}

/// What one rank pushed in one step.
#[derive(Default)]
pub struct RankPush {
    pub parts: BTreeMap<usize, PushedTable>,
    pub samples: u64,
    pub state: Buf,
}

/// The sums of several ranks' rows. It is kept between steps for its memory.
#[derive(Default)]
pub struct RowSums {
    places: HashMap<u64, usize>,
    keys: Vec<u64>,
    values: Vec<f32>,
    /// The place of each key that is being added.
    found: Vec<usize>,
    most_values: usize,
}

pub struct PendingStep {
    kind: StepKind,
    samples: u64,
    states: BTreeMap<u32, Buf>,
    tables: VecDeque<TableStep>,
}

struct TableStep {
    table: usize,
    change: TableChange,
    /// In rank order.
    parts: Vec<PushedTable>,
    /// How many of the parts are in the row sums.
    summed: usize,
    /// The next chunk or row of the present stage.
    next: usize,
}

enum TableChange {
    Update(OptimizerKernel),
    /// Of one part.
    Load(Content),
}

impl PendingStep {
    /// Takes every rank's push, in rank order. The store is between versions until `work` is done.
    pub fn begin(store: &mut Store, kind: StepKind, pushes: Vec<RankPush>) -> Self {
        let samples = pushes.iter().fold(0u64, |total, push| total.saturating_add(push.samples));
        let mut states = BTreeMap::new();
        let mut by_table = BTreeMap::<usize, Vec<PushedTable>>::new();
        for (rank, push) in (0..).zip(pushes) {
            if !push.state.is_empty() {
                states.insert(rank, push.state);
            }
            for (table, part) in push.parts {
                by_table.entry(table).or_default().push(part);
            }
        }
        let mut tables = VecDeque::new();
        for (table, parts) in by_table {
            let task = |change, parts| TableStep { table, change, parts, summed: 0, next: 0 };
            if kind == StepKind::Load {
                for part in parts {
                    let updates = &mut store.tables[table].updates;
                    *updates = part.updates.unwrap_or(*updates);
                    tables.push_back(task(TableChange::Load(part.content), vec![part]));
                }
            } else if samples > 0 {
                let updates = &mut store.tables[table].updates;
                *updates = updates.saturating_add(1);
                let counts =
                    UpdateCounts { table: *updates, job: store.progress.updates.saturating_add(1) };
                let kernel =
                    OptimizerKernel::update(&store.identity.job.tables[table], counts, samples);
                tables.push_back(task(TableChange::Update(kernel), parts));
            }
        }
        Self { kind, samples, states, tables }
    }

    /// Does one slice, and says whether the store has reached the next version.
    pub fn work(&mut self, store: &mut Store, sums: &mut RowSums) -> Result<bool, Error> {
        let (mut budget, now) = (SLICE, store.now());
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
            budget = budget.saturating_sub(cost);
            if is_done {
                self.tables.pop_front();
            }
        }
        let progress = &mut store.progress;
        progress.version += 1;
        progress.step_samples = self.samples;
        progress.total_samples = progress.total_samples.saturating_add(self.samples);
        progress.updates = progress
            .updates
            .saturating_add((self.kind == StepKind::Update && self.samples > 0).into());
        progress.is_last = self.kind == StepKind::Last;
        store.states = std::mem::take(&mut self.states);
        Ok(true)
    }
}

/// Each method gives the cost of what it did, and whether the table is done.
impl TableStep {
    fn work_on_dense(
        &mut self,
        table: &mut Dense,
        allocator: &Allocator,
    ) -> Result<(usize, bool), Error> {
        let gradients: Vec<&[f32]> = self.parts.iter().map(|part| part.values.as_slice()).collect();
        if self.next < table.weights().len() {
            // Backwards: the end of a push is still in cache, and a pull will begin at the start.
            let index = table.weights().len() - 1 - self.next;
            match &self.change {
                TableChange::Update(kernel) => {
                    table.update_chunk(index, &gradients, kernel, allocator)?
                }
                TableChange::Load(content) => table.load_chunk(
                    content.plane().unwrap_or(0),
                    index,
                    gradients[0],
                    allocator,
                )?,
            }
            self.next += 1;
        }
        let cost = gradients.iter().map(|gradient| gradient.len().min(CHUNK_LEN)).sum();
        Ok((cost, self.next == table.weights().len()))
    }

    fn work_on_sparse(
        &mut self,
        table: &mut Sparse,
        sums: &mut RowSums,
        now: UpdateNumber,
        allocator: &Allocator,
    ) -> Result<(usize, bool), Error> {
        let is_summing = self.parts.len() > 1 && self.summed < self.parts.len();
        if is_summing && (self.summed, self.next) == (0, 0) {
            sums.clear();
        }
        let (keys, values) = match self.parts.get(self.summed) {
            Some(part) => (part.keys.as_slice(), part.values.as_slice()),
            None => (sums.keys.as_slice(), sums.values.as_slice()),
        };
        let width = values.len() / keys.len().max(1);
        let rows = self.next..keys.len().min(self.next + (SLICE / (width + LOOKUP_COST)).max(1));
        let (cost, is_end) = (rows.len() * (width + LOOKUP_COST), rows.end == keys.len());
        let span = rows.start * width..rows.end * width;
        self.next = if is_end { 0 } else { rows.end };
        if !is_summing {
            match &self.change {
                TableChange::Update(kernel) => {
                    table.update(&keys[rows], &values[span], kernel, now)?
                }
                TableChange::Load(content) => {
                    table.load(&keys[rows], &values[span], *content, now)?
                }
            }
            return Ok((cost, is_end));
        }
        let (part, reach) = (&self.parts[self.summed], sums.values.len() + span.len());
        if reach > sums.most_values {
            allocator.charge_scratch(4 * span.len() + SUM_BYTES * rows.len())?;
            sums.most_values = reach;
        }
        sums.add(&part.keys.as_slice()[rows], &part.values.as_slice()[span], table.width());
        self.summed += usize::from(is_end);
        Ok((cost, false))
    }
}

impl RowSums {
    fn clear(&mut self) {
        self.places.clear();
        self.keys.clear();
        self.values.clear();
    }

    fn add(&mut self, keys: &[u64], values: &[f32], width: usize) {
        // Apart from the sums, the look-ups do not wait for each other's cache misses.
        self.found.clear();
        for &key in keys {
            let place = *self.places.entry(key).or_insert(self.keys.len());
            if place == self.keys.len() {
                self.keys.push(key);
            }
            self.found.push(place);
        }
        for (turn, row) in values.chunks_exact(width).enumerate() {
            prefetch_index(
                &self.values,
                self.found.get(turn + AHEAD).map_or(0, |place| place * width),
            );
            match self.values.get_mut(self.found[turn] * width..) {
                Some([]) | None => self.values.extend_from_slice(row),
                Some(sums) => kernel::add(sums, row),
            }
        }
    }
}
