//! Makes the job that all ranks must agree on, and chooses its checkpoint period.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use outrigger_pserver::{Error, Gradient, Job, Period, Shape, WarmStart};
use pyo3::prelude::*;

use crate::config::Settings;
use crate::table;

/// A job's shortest checkpoint period is fixed before any batch is seen, so it assumes this many
/// rows of each sparse table in a push. With fewer, the job skips checkpoints.
const ASSUMED_ROWS_PER_PUSH: u64 = 10_000;

/// The key of the earlier job's id among the job's settings. Checkpoints store it, so it never changes.
const EARLIER_JOB_KEY: &str = "--init_model_path";

pub fn new(settings: &Settings, tables: Vec<(String, Bound<'_, PyAny>)>) -> PyResult<Job> {
    let tables = tables.into_iter().map(|(name, table)| table::read(&name, table));
    let mut job = Job::new(settings.world_size.get(), tables.collect::<PyResult<_>>()?);
    job.seed = settings.seed;
    job.checkpoint_period = match settings.saving_period_by_batches {
        Some(steps) => Period::Exactly(steps),
        None => Period::fitting(estimated_push_bytes(&job), settings.replay_memory),
    };
    if settings.has_filler_steps {
        // The filler step that ends a period does not count among its batches. A job that began
        // without filler steps keeps its period.
        job.checkpoint_period = match job.checkpoint_period {
            Period::AtLeast(steps) => Period::AtLeast(steps + 1),
            fixed => Period::Suggested(fixed.steps().saturating_add(1)),
        };
    }
    Ok(job)
}

/// Opens an earlier job's checkpoints, and warns about tables that do not carry over.
pub fn continue_from(path: &Path, job: &mut Job) -> Result<WarmStart, Error> {
    let earlier = WarmStart::open(&[path])?;
    let mut new_tables = Vec::new();
    for table in &job.tables {
        if earlier.match_table(table)?.is_none() {
            new_tables.push(&table.name);
        }
    }
    if new_tables.len() == job.tables.len() {
        let names: Vec<_> = earlier.job().tables.iter().map(|table| &table.name).collect();
        return Err(Error::Invalid(format!(
            "the job in {path:?} has none of these tables, but {names:?}; use the same names"
        )));
    }
    if !new_tables.is_empty() {
        tracing::warn!("the earlier job lacks the tables {new_tables:?}, which start afresh");
    }
    job.settings.push((EARLIER_JOB_KEY.into(), earlier.id()));
    Ok(earlier)
}

/// Warns once if pushes are so large that the replay memory could not cover a pserver's restart.
pub struct ReplayWarning {
    /// The replay memory.
    bytes: u64,
    is_enabled: AtomicBool,
}

impl ReplayWarning {
    pub fn new(bytes: u64) -> Self {
        Self { bytes, is_enabled: AtomicBool::new(bytes > 0) }
    }

    /// Logs the warning if two checkpoint periods of gradients as large as `push` would not fit.
    pub fn check(&self, push: &[Gradient], period: u64) {
        let bytes_of = |gradient: &Gradient| match gradient {
            Gradient::Dense(_, values) => values.len() as u64,
            Gradient::Rows(_, keys, values) => (8 * keys.len() + values.len()) as u64,
        };
        let (Self { bytes, is_enabled }, steps) = (self, period.saturating_mul(2));
        let needed = push.iter().map(bytes_of).sum::<u64>().saturating_mul(steps);
        if needed > *bytes && is_enabled.swap(false, Ordering::Relaxed) {
            tracing::warn!(
                "a lost pserver may need the last {steps} pushes, which take {} MiB, and would \
                 then raise Restart; raise replay_memory, or lower saving_period_by_batches",
                needed.div_ceil(1 << 20)
            );
        }
    }
}

fn estimated_push_bytes(job: &Job) -> u64 {
    let bytes = job.tables.iter().map(|table| match table.shape {
        Shape::Dense { len } => len.saturating_mul(4),
        Shape::Sparse { width, .. } => ASSUMED_ROWS_PER_PUSH * (8 + 4 * u64::from(width)),
    });
    bytes.fold(0, u64::saturating_add)
}
