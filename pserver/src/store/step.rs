//! Applies one step's pushes to a store, in slices short enough for heartbeats to pass between.

use std::collections::{BTreeMap, VecDeque};

use hashbrown::HashMap;
use outrigger_transport::{Buf, Pool};
use prefetch_index::prefetch_index;

use super::dense::{CHUNK_LEN, Dense};
use super::rule::{self, Counts, Rule};
use super::sparse::Sparse;
use super::{Store, Values};
use crate::Error;
use crate::wire::StepKind;

/// The work in one slice, counted in values: about a millisecond.
const SLICE: usize = 1 << 20;
/// Finding a row takes about as long as updating this many values.
const LOOKUP_COST: usize = 64;
const AHEAD: usize = 16;

/// One rank's values for one table. A dense one has no keys, and a sparse one no key twice.
pub struct Part {
    pub keys: Buf,
    pub values: Buf,
}

/// What one rank pushed in one step.
#[derive(Default)]
pub struct Push {
    pub parts: BTreeMap<usize, Part>,
    pub weight: u64,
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
}

pub struct Step {
    kind: StepKind,
    weight: u64,
    states: BTreeMap<u32, Buf>,
    tables: VecDeque<TableStep>,
}

struct TableStep {
    table: usize,
    rule: Rule,
    /// In rank order.
    parts: Vec<Part>,
    /// How many of the parts are in the row sums.
    summed: usize,
    /// The next chunk or row of the present stage.
    next: usize,
}

impl Step {
    /// Takes every rank's push, in rank order. The store is between versions until `work` is done.
    pub fn begin(store: &mut Store, kind: StepKind, pushes: Vec<Push>) -> Self {
        let weight = pushes.iter().fold(0u64, |total, push| total.saturating_add(push.weight));
        let mut states = BTreeMap::new();
        let mut by_table = BTreeMap::<usize, Vec<Part>>::new();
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
            let task = |rule, parts| TableStep { table, rule, parts, summed: 0, next: 0 };
            if kind == StepKind::Load {
                tables.extend(parts.into_iter().map(|part| task(Rule::Load, vec![part])));
            } else if weight > 0 {
                let updates = &mut store.tables[table].updates;
                *updates = updates.saturating_add(1);
                let counts =
                    Counts { table: *updates, job: store.progress.updates.saturating_add(1) };
                let rule = Rule::update(&store.identity.job.tables[table], counts, weight);
                tables.push_back(task(rule, parts));
            }
        }
        Self { kind, weight, states, tables }
    }

    /// Does one slice, and says whether the store has reached the next version.
    pub fn work(
        &mut self,
        store: &mut Store,
        sums: &mut RowSums,
        pool: &Pool,
    ) -> Result<bool, Error> {
        let mut budget = SLICE;
        while let Some(task) = self.tables.front_mut() {
            if budget == 0 {
                return Ok(false);
            }
            let (cost, is_done) = match &mut store.tables[task.table].values {
                Values::Dense(dense) => task.work_on_dense(dense, pool)?,
                Values::Sparse(sparse) => task.work_on_sparse(sparse, sums)?,
            };
            budget = budget.saturating_sub(cost);
            if is_done {
                self.tables.pop_front();
            }
        }
        let progress = &mut store.progress;
        progress.version += 1;
        progress.step_weight = self.weight;
        progress.total_weight = progress.total_weight.saturating_add(self.weight);
        progress.updates = progress
            .updates
            .saturating_add((self.kind == StepKind::Update && self.weight > 0).into());
        progress.is_last = self.kind == StepKind::Last;
        store.states = std::mem::take(&mut self.states);
        Ok(true)
    }
}

/// Each method gives the cost of what it did, and whether the table is done.
impl TableStep {
    fn work_on_dense(&mut self, table: &mut Dense, pool: &Pool) -> Result<(usize, bool), Error> {
        let gradients: Vec<&[f32]> = self.parts.iter().map(|part| part.values.as_slice()).collect();
        if self.next < table.weights().len() {
            // Backwards: the end of a push is still in cache, and a pull will begin at the start.
            table.update_chunk(
                table.weights().len() - 1 - self.next,
                &gradients,
                &self.rule,
                pool,
            )?;
            self.next += 1;
        }
        let cost = gradients.iter().map(|gradient| gradient.len().min(CHUNK_LEN)).sum();
        Ok((cost, self.next == table.weights().len()))
    }

    fn work_on_sparse(
        &mut self,
        table: &mut Sparse,
        sums: &mut RowSums,
    ) -> Result<(usize, bool), Error> {
        let width = table.width();
        let is_summing = self.parts.len() > 1 && self.summed < self.parts.len();
        if is_summing && (self.summed, self.next) == (0, 0) {
            sums.clear();
        }
        let (keys, values) = match self.parts.get(self.summed) {
            Some(part) => (part.keys.as_slice(), part.values.as_slice()),
            None => (sums.keys.as_slice(), sums.values.as_slice()),
        };
        let rows = self.next..keys.len().min(self.next + (SLICE / (width + LOOKUP_COST)).max(1));
        let (cost, is_end) = (rows.len() * (width + LOOKUP_COST), rows.end == keys.len());
        let span = rows.start * width..rows.end * width;
        self.next = if is_end { 0 } else { rows.end };
        if !is_summing {
            table.update(&keys[rows], &values[span], &self.rule)?;
            return Ok((cost, is_end));
        }
        let part = &self.parts[self.summed];
        sums.add(&part.keys.as_slice()[rows], &part.values.as_slice()[span], width);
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
                Some(sums) => rule::add(sums, row),
            }
        }
    }
}
