//! Times training steps without a model: each trainer pushes a gradient, and pulls the weights.

use std::collections::HashSet;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use outrigger_pserver::{
    Buf, Client, ClientOptions, Gradient, Init, Job, Keys, Optimizer, PendingPull, Period, Pulled,
    Shape, Table, Want,
};
use outrigger_transport::Options;
use serde::{Deserialize, Serialize};

use crate::hash::{hash, mix};
use crate::histogram::{DurationHistogram, HistogramBins};
use crate::settings::{ROWS, SAVE_DIR, TABLE_ROWS};
use crate::{Error, Percentiles, Timing, parallel};
use outrigger_text::units;

/// Each rank cycles through this many sets of keys, so that its rows are not in the CPU's cache.
const KEY_SETS: u64 = 200;
/// The most keys in all of one rank's sets together.
const MAX_KEYS: u64 = 8 << 20;
/// The bytes of rows that one step of filling the table carries.
const FILL_BYTES: u64 = 8 << 20;
/// Adding one is exact in an `f32` up to here.
const EXACT_UP_TO: u64 = 1 << 24;

/// What each trainer pushes and pulls in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
#[allow(missing_docs, reason = "each variant's description names its fields")]
pub enum StepTable {
    /// A whole table of `dense` values.
    Dense { dense: u64 },
    /// Distinct random `rows` of `width` values, from a full table of `table_rows` hashed keys.
    Sparse { rows: u64, width: u32, table_rows: u64 },
}

/// The job whose steps are timed. Start from [`StepPlan::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepPlan {
    /// What each step pushes and pulls.
    pub tensor: StepTable,
    /// The number of trainers. Each is a thread with a client of its own.
    pub trainers: u32,
    /// The steps between checkpoints. `None` takes the same default as training does.
    pub period: Option<u64>,
    /// Whether weights are pulled a step ahead, as training does by default.
    pub looks_ahead: bool,
}

/// The result of the step benchmark for one table: the times of whole steps, over all trainers.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepResult {
    /// The bytes of one trainer's gradient.
    pub size: u64,
    /// What each step pushed and pulled.
    #[serde(flatten)]
    pub tensor: StepTable,
    /// The steps between checkpoints, whose cost is in the times.
    pub checkpoint_period: u64,
    /// The durations from the end of one pull to the end of the next.
    #[serde(flatten)]
    pub times: Percentiles,
}

impl StepTable {
    /// The bytes of a gradient's values.
    pub fn step_bytes(self) -> u64 {
        match self {
            Self::Dense { dense } => dense.saturating_mul(4),
            Self::Sparse { rows, width, .. } => rows.saturating_mul(4 * u64::from(width)),
        }
    }

    /// The bytes of the whole table's values.
    pub fn table_bytes(self) -> u64 {
        match self {
            Self::Dense { .. } => self.step_bytes(),
            Self::Sparse { width, table_rows, .. } => {
                table_rows.saturating_mul(4 * u64::from(width))
            }
        }
    }
}

impl fmt::Display for StepTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Dense { .. } => write!(f, "dense {}", units::size(self.step_bytes())),
            Self::Sparse { rows, width, table_rows } => {
                write!(f, "{rows} × {width} of {table_rows}")
            }
        }
    }
}

impl StepPlan {
    /// A plan with one trainer, lookahead, and the default checkpoint period.
    pub fn new(tensor: StepTable) -> Self {
        Self { tensor, trainers: 1, period: None, looks_ahead: true }
    }

    /// Runs a whole job with SGD on fresh shards, and checks its result. The rank in `cluster` is
    /// unused.
    pub fn measure(
        &self,
        cluster: &ClientOptions,
        timing: Timing,
        options: &Options,
    ) -> Result<StepResult, Error> {
        let (shape, key_bytes) = match self.tensor {
            StepTable::Dense { dense } => (Shape::Dense { len: dense }, 0),
            StepTable::Sparse { rows, table_rows, .. } if rows > table_rows.min(MAX_KEYS) => {
                let problem =
                    format!("{ROWS} {rows} is over {TABLE_ROWS} {table_rows}, or over {MAX_KEYS}");
                return Err(Error::Invalid(problem));
            }
            StepTable::Sparse { rows, width, .. } => {
                (Shape::Sparse { width, rows: None }, 8 * rows)
            }
        };
        let (init, optimizer) = (Init::Constant(0.0), Optimizer::Sgd { rate: 1.0 });
        let mut job = Job::new(self.trainers, vec![Table::new("bench", shape, init, optimizer)]);
        let size = self.tensor.step_bytes();
        let fitting = Period::fitting(size.saturating_add(key_bytes), cluster.replay_memory);
        job.checkpoint_period = self.period.map_or(fitting, Period::Exactly);
        let checkpoint_period = job.checkpoint_period.steps();

        let key_sets = (0..self.trainers).map(|rank| key_sets(self.tensor, rank)).collect();
        let run = SharedRun {
            tensor: self.tensor,
            job,
            key_sets,
            looks_ahead: self.looks_ahead,
            timing,
            steps: AtomicU64::new(u64::MAX),
        };
        let mut times = DurationHistogram::fine();
        let bins = parallel::map(0..self.trainers, |rank| {
            let mut cluster = cluster.clone();
            cluster.rank = rank;
            let mut client = Client::connect(&cluster, options)?;
            let outcome = run.train(&mut client);
            if let Err(error) = &outcome {
                // Abort the job, so that the other ranks do not wait for this one.
                client.abort(error.severity(), &error.to_string());
            }
            outcome
        })?;
        for rank_bins in &bins {
            times.add(rank_bins);
        }
        Ok(StepResult {
            size,
            tensor: self.tensor,
            checkpoint_period,
            times: times.percentiles_with_curve(),
        })
    }
}

/// The state that the trainer threads of one measurement share.
struct SharedRun {
    tensor: StepTable,
    job: Job,
    /// Each rank's sets of keys. A rank has no sets if the table is dense.
    key_sets: Vec<Vec<Vec<u64>>>,
    looks_ahead: bool,
    timing: Timing,
    /// The number of steps to run, or `u64::MAX` while that is undecided. Rank 0 sets it before its
    /// last push. No rank can finish that step without the push, so all ranks see the number in
    /// time.
    steps: AtomicU64,
}

impl SharedRun {
    /// Runs one rank from joining to goodbye, and returns the durations of its timed steps.
    fn train(&self, client: &mut Client) -> Result<HistogramBins, Error> {
        let resume = client.join(&self.job)?;
        if resume.step > 0 {
            return Err(Error::Invalid(format!(
                "the pservers hold an earlier run; start them on an empty {SAVE_DIR}"
            )));
        }
        self.fill_table(client)?;
        // The shards divide by the total sample count, so each push subtracts one from its values.
        let gradient = constant_buffer(client, self.tensor.step_bytes(), self.job.trainers as f32)?;
        let mut ahead = None;
        let (mut keys, mut pulled) = self.pull(client, 0, &mut ahead)?;
        let (mut times, mut step) = (DurationHistogram::fine(), 0);
        let (mut last, mut timed_since) = (Instant::now(), None);
        let warm_at = last + self.timing.warm_up;
        while step < self.steps.load(Ordering::SeqCst) {
            if client.rank() == 0
                && timed_since.is_some_and(|since| last - since >= self.timing.duration)
            {
                self.steps.store(step + 1, Ordering::SeqCst);
            }
            drop(pulled);
            let values = gradient.clone();
            let push = match keys {
                Some(keys) => Gradient::Rows(0, keys, values),
                None => Gradient::Dense(0, values),
            };
            client.push(vec![push], 1, Vec::new)?;
            step += 1;
            (keys, pulled) = self.pull(client, step, &mut ahead)?;
            let now = Instant::now();
            if timed_since.is_some() {
                times.record(now - last);
            } else if now >= warm_at {
                timed_since = Some(now);
            }
            last = now;
        }
        self.check(keys.as_ref(), &pulled, step)?;
        client.finish(Vec::new)?;
        client.goodbye();
        Ok(times.take())
    }

    /// Creates every row of a sparse table before the timing starts. Rank 0 sends the rows.
    fn fill_table(&self, client: &mut Client) -> Result<(), Error> {
        let StepTable::Sparse { width, table_rows, .. } = self.tensor else { return Ok(()) };
        let row_bytes = 4 * u64::from(width);
        let rows_at_once = (FILL_BYTES / (8 + row_bytes)).max(1);
        for first in (0..table_rows).step_by(rows_at_once as usize) {
            let mut values = Vec::new();
            if client.rank() == 0 {
                let keys: Vec<_> =
                    (first..table_rows).take(rows_at_once as usize).map(mix).collect();
                let zeros = constant_buffer(client, keys.len() as u64 * row_bytes, 0.0)?;
                values.push(Gradient::Rows(0, client.route(&keys)?, zeros));
            }
            client.pull(&[])?;
            client.load(values, Vec::new)?;
        }
        Ok(())
    }

    /// Pulls the weights for `step`. For a sparse table, also returns the keys that were pulled.
    /// `ahead` holds the pull that was started a step early, from one call to the next.
    fn pull(
        &self,
        client: &mut Client,
        step: u64,
        ahead: &mut Option<(Option<Keys>, PendingPull)>,
    ) -> Result<(Option<Keys>, Pulled), Error> {
        let sets = &self.key_sets[client.rank() as usize];
        let mut start = |step: u64, is_ahead| -> Result<_, Error> {
            let set = step.checked_rem(sets.len() as u64).map(|set| &sets[set as usize]);
            let keys = set.map(|set| client.route(set)).transpose()?;
            let wants = [keys.as_ref().map_or(Want::Dense(0), |keys| Want::Rows(0, keys))];
            let pull = if is_ahead {
                client.start_pull_ahead(&wants)?
            } else {
                client.start_pull(&wants)?
            };
            Ok((keys, pull))
        };
        let (keys, pull) = ahead.take().map_or_else(|| start(step, false), Ok)?;
        if self.looks_ahead {
            *ahead = Some(start(step + 1, true)?);
        }
        Ok((keys, client.wait(&pull)?))
    }

    /// Checks that the last value pulled equals minus the number of pushes that updated it.
    fn check(&self, keys: Option<&Keys>, pulled: &Pulled, steps: u64) -> Result<(), Error> {
        let pushes_of = |sets: &Vec<Vec<u64>>| match keys.and_then(|keys| keys.distinct().last()) {
            None => steps,
            Some(key) => {
                let sets_with_key = (0..).zip(sets).filter(|(_, set)| set.contains(key));
                sets_with_key
                    .map(|(set_index, _)| {
                        steps.saturating_sub(set_index).div_ceil(sets.len() as u64)
                    })
                    .sum()
            }
        };
        let pushes: u64 = self.key_sets.iter().map(pushes_of).sum();
        let expected = -(pushes as f32);
        match pulled.values[0].as_slice::<f32>().last() {
            Some(&found) if pushes <= EXACT_UP_TO && found != expected => {
                Err(Error::WrongWeight { steps, found, expected })
            }
            _ => Ok(()),
        }
    }
}

/// A pooled buffer of `bytes` bytes in which every `f32` is `value`.
fn constant_buffer(client: &Client, bytes: u64, value: f32) -> Result<Buf, Error> {
    let mut values = client.pool().take(bytes as usize)?;
    values.as_mut_slice::<f32>().fill(value);
    Ok(values.freeze())
}

/// Draws the sets of distinct keys that `rank` cycles through. A dense table has none.
fn key_sets(tensor: StepTable, rank: u32) -> Vec<Vec<u64>> {
    let StepTable::Sparse { rows, table_rows, .. } = tensor else { return Vec::new() };
    // Floyd's algorithm for sampling without replacement.
    let draw = |set: u64| {
        let mut taken = HashSet::new();
        let pick = |highest: u64| {
            let row = hash([rank.into(), set, highest]) % (highest + 1);
            let row = if taken.contains(&row) { highest } else { row };
            taken.insert(row);
            mix(row)
        };
        (table_rows - rows..table_rows).map(pick).collect()
    };
    (0..KEY_SETS.min(MAX_KEYS / rows.max(1))).map(draw).collect()
}
