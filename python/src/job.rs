//! Makes the job that all ranks must agree on, and judges its checkpoint period.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use outrigger_pserver::{Error, Gradient, Job, Period, Shape, WarmStart};
use pyo3::prelude::*;

use crate::table;

/// A job's checkpoint period is fixed before any batch is seen, so it assumes this many rows of
/// each sparse table in a push.
const USUAL_ROWS: u64 = 10_000;

/// Some of `outrigger._options.Settings`.
#[derive(FromPyObject)]
pub struct Settings {
    pub rank: u32,
    pub world_size: u32,
    pub replay_memory: u64,
    pub init_model_path: Option<PathBuf>,
    seed: u64,
    saving_period_by_batches: Option<u64>,
}

pub fn new(
    settings: &Settings,
    tables: Vec<(String, Bound<'_, PyAny>)>,
    agreed: Vec<(String, String)>,
) -> PyResult<Job> {
    let tables = tables.into_iter().map(|(name, table)| table::read(&name, table));
    let mut job = Job::new(settings.world_size, tables.collect::<PyResult<_>>()?);
    (job.seed, job.settings) = (settings.seed, agreed);
    job.checkpoint_period = match settings.saving_period_by_batches {
        Some(steps) => Period::Exactly(steps),
        None => Period::fitting(usual_push_bytes(&job), settings.replay_memory),
    };
    Ok(job)
}

/// Opens an earlier job's checkpoints, and says which tables do not carry over.
pub fn continue_from(path: &Path, job: &mut Job) -> Result<WarmStart, Error> {
    let earlier = WarmStart::open(&[path])?;
    let mut fresh = Vec::new();
    for table in &job.tables {
        fresh.extend(earlier.match_table(table)?.is_none().then_some(&table.name));
    }
    if fresh.len() == job.tables.len() {
        let names: Vec<_> = earlier.job().tables.iter().map(|table| &table.name).collect();
        return Err(Error::Invalid(format!(
            "the job in {path:?} has none of these tables, but {names:?}; use the same names"
        )));
    }
    if !fresh.is_empty() {
        tracing::warn!("the earlier job lacks the tables {fresh:?}, which start afresh");
    }
    job.settings.push(("--init_model_path".into(), earlier.id()));
    Ok(earlier)
}

/// Says once that pushes are too large for a pserver's restart to go unseen.
pub struct ReplayRoom {
    steps: u64,
    bytes: u64,
    is_watching: AtomicBool,
}

impl ReplayRoom {
    pub fn new(job: &Job, bytes: u64) -> Self {
        let period = job.checkpoint_period.steps();
        Self { steps: period.saturating_mul(2), bytes, is_watching: AtomicBool::new(bytes > 0) }
    }

    /// A job that has begun keeps its own period, which is not known here.
    pub fn stop_watching(&self) {
        self.is_watching.store(false, Ordering::Relaxed);
    }

    pub fn check(&self, push: &[Gradient]) {
        let bytes_of = |gradient: &Gradient| match gradient {
            Gradient::Dense(_, values) => values.len() as u64,
            Gradient::Rows(_, keys, values) => (8 * keys.len() + values.len()) as u64,
        };
        let Self { steps, bytes, is_watching } = self;
        let needed = push.iter().map(bytes_of).sum::<u64>().saturating_mul(*steps);
        if needed > *bytes && is_watching.swap(false, Ordering::Relaxed) {
            tracing::warn!(
                "a lost pserver may need the last {steps} pushes, which take {} MiB, and would \
                 then raise Restart; raise replay_memory, or lower saving_period_by_batches",
                needed.div_ceil(1 << 20)
            );
        }
    }
}

fn usual_push_bytes(job: &Job) -> u64 {
    let bytes = job.tables.iter().map(|table| match table.shape {
        Shape::Dense { len } => len.saturating_mul(4),
        Shape::Sparse { width, .. } => USUAL_ROWS * (8 + 4 * u64::from(width)),
    });
    bytes.fold(0, u64::saturating_add)
}
