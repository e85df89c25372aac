//! Applies one step's pushes to a store, in slices short enough for heartbeats to pass between.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;

use outrigger_transport::Buf;

use super::changes::UrgentKeys;
use super::kernel::{OptimizerKernel, UpdateCounts};
use super::sparse::RowGradients;
use super::sums::RowSums;
use super::task::{LOOKUP_COST, SLICE_COST, SliceDone, TableChange, TableTask};
use super::{DenseChunk, Initializer, MIN_SHARED_ROWS, Store};
use crate::wire::Progress;
use crate::workers::Workers;
use crate::{Content, Error, Hyperparameters, StepKind};

/// At most this many tasks for each thread are worked on together, which keeps a slice short.
const TASKS_PER_THREAD: usize = 8;

/// The values that one rank pushed for one table in one step.
#[derive(Clone)]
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
    /// The gradients of sparse tables, by the index of their table.
    pub parts: BTreeMap<usize, PushedTable>,
    /// The chunks of the dense tables' gradients. A chunk that has been staged is left empty.
    pub dense_parts: BTreeMap<usize, Vec<Buf>>,
    /// Whether the push has announced a stream. All but the streamed chunks, `has_more` and the
    /// state is then final.
    pub is_streamed: bool,
    /// The writes in their order, each with the index of its table.
    pub writes: Vec<(usize, PushedWrite)>,
    /// The values that replace the job's in this step, by the index of their table.
    pub hyperparameters: BTreeMap<usize, Hyperparameters>,
    /// Whether the rank has work left after this step.
    pub has_more: bool,
    /// Whether the rank can do without a periodic checkpoint after this step.
    pub may_skip_checkpoint: bool,
    /// The number of samples that the gradients were summed over.
    pub samples: u64,
    /// The rank's opaque state, which is stored with the new version. It may be empty.
    pub state: Buf,
}

/// By table, the first chunks of the next version, which were computed while pushes still arrived.
pub type StagedChunks = BTreeMap<usize, Vec<DenseChunk>>;

/// A step that all ranks have pushed, and that is being applied to the store a slice at a time.
pub struct PendingStep {
    /// The store's progress once the step is complete.
    pub progress: Progress,
    /// The ranks' states, which replace the store's when the step is complete.
    states: BTreeMap<u32, Buf>,
    /// The work that is left, in order.
    tasks: VecDeque<TableTask>,
    /// The updates of rows that no pull is waiting for, which follow `tasks`.
    later_tasks: VecDeque<TableTask>,
}

/// How far a [`PendingStep`] has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepStage {
    Working,
    /// The dense tables and the urgent keys have just reached the next version. Other rows have not.
    UrgentKeysDone,
    Done,
}

impl PushedTable {
    pub(super) fn gradients(&self) -> RowGradients<'_> {
        let hints = self.rows.as_ref().map(Buf::as_slice);
        RowGradients { keys: self.keys.as_slice(), hints, values: self.values.as_slice() }
    }
}

impl Store {
    /// The kernel for a table's update by `pushes`, or `None` if no rank has samples, so that no
    /// optimizer runs. The ranks with samples must agree on the hyperparameters.
    pub fn next_kernel<'a>(
        &self,
        index: usize,
        pushes: impl Iterator<Item = &'a RankPush>,
    ) -> Option<OptimizerKernel> {
        let mut with_samples = pushes.filter(|push| push.samples > 0);
        let (first, table) = (with_samples.next()?, &self.identity.job.tables[index]);
        let samples =
            with_samples.map(|push| push.samples).fold(first.samples, u64::saturating_add);
        let values = first.hyperparameters.get(&index).copied().unwrap_or(table.hyperparameters());
        let counts = UpdateCounts {
            table: self.tables[index].updates.saturating_add(1),
            job: self.progress.updates.saturating_add(1),
        };
        Some(OptimizerKernel::update(values, &table.schedule, counts, samples))
    }
}

impl PendingStep {
    /// Starts a step from every rank's push, in rank order. The store is between two versions until
    /// `work` is done.
    ///
    /// With `urgent`, the gradients of all other keys are applied last.
    pub fn begin(
        store: &mut Store,
        kind: StepKind,
        mut pushes: Vec<RankPush>,
        mut staged: StagedChunks,
        urgent: Option<&UrgentKeys>,
    ) -> Self {
        store.drop_previous_undo_log();
        let samples = pushes.iter().fold(0u64, |total, push| total.saturating_add(push.samples));
        let progress = Progress {
            version: store.version() + 1,
            step_samples: samples,
            total_samples: store.progress.total_samples.saturating_add(samples),
            updates: store.progress.updates.saturating_add(u64::from(samples > 0)),
            has_more: pushes.iter().any(|push| push.has_more),
            is_last: kind == StepKind::Last,
        };
        let mut states = BTreeMap::new();
        let (mut tasks, mut later_tasks) = (VecDeque::new(), VecDeque::new());
        let mut row_gradients = BTreeMap::<usize, Vec<_>>::new();
        let mut dense_gradients = BTreeMap::<usize, Vec<_>>::new();
        for (rank, push) in (0..).zip(&mut pushes) {
            if !push.state.is_empty() {
                states.insert(rank, take(&mut push.state));
            }
            for (table, write) in take(&mut push.writes) {
                tasks.push_back(write_task(store, table, write));
            }
            for (table, part) in take(&mut push.parts) {
                row_gradients.entry(table).or_default().push(part);
            }
            for (table, chunks) in take(&mut push.dense_parts) {
                dense_gradients.entry(table).or_default().push(chunks);
            }
        }
        let mut count_update = |table: usize| {
            let kernel = store.next_kernel(table, pushes.iter())?;
            store.tables[table].updates = store.tables[table].updates.saturating_add(1);
            Some(kernel)
        };
        for (table, parts) in dense_gradients {
            let Some(kernel) = count_update(table) else { continue };
            let staged = staged.remove(&table).unwrap_or_default();
            let change = TableChange::UpdateDense { kernel, parts, staged };
            tasks.push_back(TableTask::new(table, change));
        }
        for (table, parts) in row_gradients {
            let Some(kernel) = count_update(table) else { continue };
            let (first, later) = row_updates(table, kernel, parts, urgent);
            tasks.push_back(TableTask::new(table, first));
            later_tasks.extend(later.map(|change| TableTask::new(table, change)));
        }
        Self { progress, states, tasks, later_tasks }
    }

    /// Does one slice. `sums` is scratch space, which is kept between steps to reuse its memory.
    pub fn work(
        &mut self,
        store: &mut Store,
        sums: &mut Vec<RowSums>,
        workers: &Workers,
    ) -> Result<StepStage, Error> {
        sums.resize_with(store.tables.len(), RowSums::default);
        let mut budget = SLICE_COST * workers.threads();
        while !self.tasks.is_empty() {
            if budget == 0 {
                return Ok(StepStage::Working);
            }
            let slices = self.work_on_first_tasks(store, sums, workers)?;
            for (index, (cost, is_done)) in slices.into_iter().enumerate().rev() {
                budget = budget.saturating_sub(cost.max(LOOKUP_COST));
                if is_done {
                    self.tasks.remove(index);
                }
            }
        }
        if !self.later_tasks.is_empty() {
            self.tasks = take(&mut self.later_tasks);
            return Ok(StepStage::UrgentKeysDone);
        }
        store.progress = self.progress;
        store.states = take(&mut self.states);
        store.review_undo_log();
        Ok(StepStage::Done)
    }

    /// Does a slice of the first task. With several threads, it does a slice of each of the first
    /// tasks as long as their tables rise, since tasks on different tables are independent.
    fn work_on_first_tasks(
        &mut self,
        store: &mut Store,
        sums: &mut [RowSums],
        workers: &Workers,
    ) -> Result<Vec<SliceDone>, Error> {
        let most = if workers.threads() > 1 { TASKS_PER_THREAD * workers.threads() } else { 1 };
        let (now, allocator) = (store.now(), &store.allocator);
        let (mut tables, mut next_table) = (store.tables.iter_mut().zip(sums), 0);
        let (mut jobs, mut rows) = (Vec::new(), 0);
        for task in self.tasks.iter_mut().take(most) {
            let Some(skipped) = task.table.checked_sub(next_table) else { break };
            let (table, sums) = tables.nth(skipped).expect("the task's table is in the store");
            (next_table, rows) = (task.table + 1, rows + task.rows());
            jobs.push((task, &mut table.values, sums, Ok((0, false))));
        }
        workers.run(rows >= MIN_SHARED_ROWS, &mut jobs, |(task, values, sums, result)| {
            *result = task.work(values, sums, now, allocator);
        });
        jobs.into_iter().map(|(.., result)| result).collect()
    }
}

/// The task of a write. A count of updates is set at once, since the step's optimizer needs it.
fn write_task(store: &mut Store, table: usize, write: PushedWrite) -> TableTask {
    let change = match write {
        PushedWrite::Values { part, content, updates } => {
            if let Some(updates) = updates {
                store.tables[table].updates = updates;
            }
            TableChange::Write { part, content }
        }
        PushedWrite::Reset { clear, initializer } => TableChange::Reset { clear, initializer },
    };
    TableTask::new(table, change)
}

/// The update of a sparse table's urgent keys, and that of its other keys. Without `urgent`, the
/// first has all keys. All ranks' gradients for one key are in the same update.
fn row_updates(
    table: usize,
    kernel: OptimizerKernel,
    parts: Vec<PushedTable>,
    urgent: Option<&UrgentKeys>,
) -> (TableChange, Option<TableChange>) {
    let update = |parts| TableChange::UpdateRows { kernel, parts, summed_parts: 0 };
    let Some(urgent) = urgent else {
        let whole = |part: PushedTable| {
            let positions = (0..part.gradients().keys.len() as u32).collect();
            (part, positions)
        };
        return (update(parts.into_iter().map(whole).collect()), None);
    };
    let split = |part: PushedTable| {
        let [first, later] = urgent.partition(table, part.keys.as_slice());
        ((part.clone(), first), (part, later))
    };
    let (first, later) = parts.into_iter().map(split).unzip();
    (update(first), Some(update(later)))
}
