//! What all trainers of a job must agree on, which shards learn from the first trainer.

mod check;
mod encoding;
mod hyperparameters;
mod schedule;

pub use hyperparameters::Hyperparameters;
pub use schedule::{Decay, Schedule};

/// A job's tables and settings. A shard stores them, and refuses a trainer that differs.
/// Start from [`Job::new`].
///
/// ```
/// use outrigger_pserver::{Init, Job, Optimizer, Period, Shape, Table};
///
/// let shape = Shape::Sparse { width: 16, rows: None };
/// let adagrad = Optimizer::Adagrad { rate: 0.05, epsilon: 1e-6, initial_accumulator: 0.1 };
/// let mut items = Table::new("items", shape, Init::Normal { std: 0.01 }, adagrad);
/// items.admit_after = 3;
/// items.evict_after = Some(1_000_000);
///
/// let mut job = Job::new(4, vec![items]);
/// job.checkpoint_period = Period::Exactly(200);
/// job.settings.push(("batch size".into(), "256".into()));
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Job {
    /// The number of ranks.
    pub trainers: u32,
    /// The seed that, with a table's name, decides the table's initial values.
    pub seed: u64,
    /// The tables, at most 1,024. Calls name a table by its index in this list.
    pub tables: Vec<Table>,
    /// The number of steps from one checkpoint to the next. The period does not affect the trained
    /// model.
    pub checkpoint_period: Period,
    /// Names and values of whatever else the ranks must agree on, such as the batch size.
    pub settings: Vec<(String, String)>,
    /// Bytes that rank 0 publishes for the others, such as a feature encoding.
    pub description: Vec<u8>,
}

impl Job {
    /// A job with seed 0, no settings and the longest default checkpoint period.
    pub fn new(trainers: u32, tables: Vec<Table>) -> Self {
        Self {
            trainers,
            seed: 0,
            tables,
            checkpoint_period: Period::AtLeast(Period::MAX_DEFAULT),
            settings: Vec::new(),
            description: Vec::new(),
        }
    }
}

/// The number of steps from one checkpoint to the next. It is fixed for a job's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Period {
    /// Use this period. A job that began with another period refuses the trainer.
    Exactly(u64),
    /// Use this period for a new job. A job that has already begun keeps its own period.
    Suggested(u64),
    /// As `Suggested`, but the job skips a checkpoint that would follow the last one too closely, as
    /// long as the trainers have the replay memory for that. Large tables then spend about a tenth of
    /// the time on checkpoints, however quick the steps are.
    AtLeast(u64),
}

impl Period {
    const MAX_DEFAULT: u64 = 400;
    /// A restarted shard replays about one period's pushes. It replays this many bytes in well
    /// under a second.
    const QUICK_REPLAY_BYTES: u64 = 96 << 20;
    /// With a shorter period than this, writing checkpoints costs more than the quicker replay
    /// saves.
    const MIN_FOR_QUICK_REPLAY: u64 = 100;
    /// With a shorter period than this, waiting for the disk costs more than computing a few steps
    /// again after a crash.
    const MIN_DEFAULT: u64 = 8;

    /// Suggests a shortest period for a rank that pushes `push_bytes` in each step: from 100 to 400 steps,
    /// so that it replays quickly. The period shrinks to as few as 8 steps if two periods' pushes
    /// would not fit in `replay_memory` bytes.
    pub fn fitting(push_bytes: u64, replay_memory: u64) -> Self {
        let steps_in = |bytes: u64| bytes / push_bytes.max(1);
        let quick_replay_steps =
            steps_in(Self::QUICK_REPLAY_BYTES).clamp(Self::MIN_FOR_QUICK_REPLAY, Self::MAX_DEFAULT);
        Self::AtLeast(quick_replay_steps.min(steps_in(replay_memory / 2)).max(Self::MIN_DEFAULT))
    }

    /// The period's number of steps.
    pub fn steps(self) -> u64 {
        match self {
            Self::Exactly(steps) | Self::Suggested(steps) | Self::AtLeast(steps) => steps,
        }
    }
}

/// A tensor of `f32` weights with its own optimizer. Start from [`Table::new`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Table {
    /// The table's name, which is unique in the job.
    pub name: String,
    /// Whether the table is dense or sparse, and its size.
    pub shape: Shape,
    /// How the shards make the table's initial values.
    pub init: Init,
    /// How the shards update the table.
    pub optimizer: Optimizer,
    /// The L2 penalty: `g += l2 * w`, after clipping and before the optimizer. Only pushed rows
    /// decay.
    pub l2: f32,
    /// Each element of the averaged gradient is limited to this magnitude.
    pub clip: Option<f32>,
    /// How the optimizer's learning rate changes over the job.
    pub schedule: Schedule,
    /// How many updates must include a key before it gets a row, up to 65,535. Until then the key
    /// reads as zeros, and its gradients are dropped. With 1, a key without a row reads as its
    /// initial values.
    pub admit_after: u32,
    /// A key's row, or its occurrence count, is dropped once this many consecutive updates have not
    /// included the key.
    pub evict_after: Option<u64>,
}

impl Table {
    /// A table with a constant rate, no L2 and no clipping, which keeps every row.
    pub fn new(name: impl Into<String>, shape: Shape, init: Init, optimizer: Optimizer) -> Self {
        Self {
            name: name.into(),
            shape,
            init,
            optimizer,
            l2: 0.0,
            clip: None,
            schedule: Schedule::default(),
            admit_after: 1,
            evict_after: None,
        }
    }
}

/// Whether a table is dense or sparse, and how large it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// A flat array that is pulled and pushed whole, and split evenly over the shards by range.
    Dense {
        /// The number of values.
        len: u64,
    },
    /// Rows under `u64` keys, placed by hash. A row is stored from its first push.
    Sparse {
        /// The number of weights in a row, at most 2²⁰.
        width: u32,
        /// If given, every key must be below this number.
        rows: Option<u64>,
    },
}

/// A table's initial values: a function of the job's seed, the table's name and the key or index.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// One value everywhere.
    Constant(f32),
    /// Uniform around zero.
    Uniform {
        /// The largest magnitude.
        bound: f32,
    },
    /// Normal around zero.
    Normal {
        /// The standard deviation.
        std: f32,
    },
}

/// An update rule. `g` is the ranks' gradients, added in rank order and divided by the total of
/// their sample counts. In a sparse table only the pushed rows change, and only their optimizer
/// state.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the formulas define the fields")]
pub enum Optimizer {
    /// `w -= rate * g`
    Sgd { rate: f32 },
    /// `v = momentum * v + g; w -= rate * v`
    Momentum { rate: f32, momentum: f32 },
    /// `a += g²; w -= rate * g / (√a + epsilon)`, with `a` starting at `initial_accumulator`
    Adagrad { rate: f32, epsilon: f32, initial_accumulator: f32 },
    /// `a += mean(g²); w -= rate / (√a + epsilon) * g`, with one `a` for each row of a sparse table,
    /// starting at `initial_accumulator`. A dense table has no rows, so there it is `Adagrad`.
    RowWiseAdagrad { rate: f32, epsilon: f32, initial_accumulator: f32 },
    /// `m = β₁m + (1 − β₁)g; v = β₂v + (1 − β₂)g²; w -= rate * √(1 − β₂ᵗ) / (1 − β₁ᵗ) * m / (√v +
    /// epsilon)`, where `t` counts the table's updates
    Adam { rate: f32, beta1: f32, beta2: f32, epsilon: f32 },
    /// FTRL-Proximal (McMahan et al. 2013): `n += g²; d = (beta + √n) / rate + l2`, then `z += g`
    /// if `w` is 0 and else `z = g − d * w − sign(w) * l1`, then `w = 0` if `|z| ≤ l1` and else
    /// `w = (sign(z) * l1 − z) / d`.
    ///
    /// This is the paper's update, except that `z` is worked out from `w` whenever `w` is not 0. So
    /// initial and loaded weights are kept, and the rate may change during the job.
    Ftrl { rate: f32, beta: f32, l1: f32, l2: f32 },
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_period_shrinks_for_a_quick_replay_and_then_for_memory() {
        let periods = [0, 1 << 10, 512 << 10, 1 << 20, 16 << 20, 1 << 40]
            .map(|push| Period::fitting(push, 1 << 30).steps());
        assert_eq!(periods, [400, 400, 192, 100, 32, 8]);
    }
}
