//! Looks for a job's new checkpoints on a thread of its own, and serves each one that it has loaded.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use outrigger_cluster::{BEST_MODEL_TABLE, Failure};
use outrigger_pserver::{CheckpointFollower, CheckpointListing, Error, LoadedCheckpoint};

use crate::metrics::FollowMetrics;
use crate::snapshot::{CurrentSnapshot, Snapshot};

/// The memory for the weights of all sparse tables together.
const ROW_MEMORY: usize = 128 << 20;
/// The pause between two listings of the job's folders. An object store charges for each.
const PAUSE_ON_DISK: Duration = Duration::from_millis(100);
const PAUSE_IN_STORE: Duration = Duration::from_millis(400);
/// After a failure, the same checkpoints are tried again this much later.
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// Otherwise they are opened again this much later, since other files may have taken their names.
const RECHECK_AFTER: Duration = Duration::from_secs(30);
/// The least time between two log lines about the same failure, and between two about new steps.
const LOG_PERIOD: Duration = Duration::from_secs(60);

/// Keeps the server's snapshot up to date with one job.
pub struct Follower {
    location: PathBuf,
    checkpoints: CheckpointFollower,
    current: Arc<CurrentSnapshot>,
    metrics: FollowMetrics,
    /// The listing at the last attempt to load, and when to repeat that attempt.
    last_attempt: Option<(CheckpointListing, Instant)>,
    /// When the present run of failures began.
    failing_since: Option<Instant>,
    warnings: WarningLimiter,
    last_step_line: Option<Instant>,
}

impl Follower {
    pub fn new(location: &Path, current: Arc<CurrentSnapshot>, metrics: FollowMetrics) -> Self {
        let mut checkpoints = CheckpointFollower::new(location, ROW_MEMORY);
        checkpoints.leave_out(BEST_MODEL_TABLE);
        Self {
            location: location.to_owned(),
            checkpoints,
            current,
            metrics,
            last_attempt: None,
            failing_since: None,
            warnings: WarningLimiter::default(),
            last_step_line: None,
        }
    }

    /// Returns only if the job's model cannot be served. `on_first` gets the first snapshot's classes.
    pub fn run(mut self, on_first: impl FnOnce(&[String])) -> Failure {
        let is_url = outrigger_disk::is_url(&self.location);
        let mut on_first = Some(on_first);
        tracing::info!("following the job in {:?}; ready once it has a checkpoint", self.location);
        loop {
            match self.poll() {
                Ok(Some(checkpoint)) => {
                    let (step, bytes) = (checkpoint.updates(), checkpoint.bytes_read());
                    let previous = self.current.get();
                    let loaded =
                        Snapshot::of_checkpoint(checkpoint, &self.location, previous.as_deref());
                    let snapshot = match loaded {
                        Ok(snapshot) => snapshot,
                        Err(failure) => return failure,
                    };
                    if let Some(on_first) = on_first.take() {
                        on_first(snapshot.classes());
                    }
                    self.current.replace(snapshot);
                    self.metrics.loaded(step, bytes);
                    if is_due(&mut self.last_step_line) {
                        tracing::info!("serving step {step}");
                    }
                    // Loading has taken time, in which the job may have gone on.
                    continue;
                }
                Ok(None) => {}
                Err(error) => self.report(&error),
            }
            thread::sleep(if is_url { PAUSE_IN_STORE } else { PAUSE_ON_DISK });
        }
    }

    /// Loads a newer checkpoint, if the folders have changed or the last attempt is due again.
    fn poll(&mut self) -> Result<Option<Arc<LoadedCheckpoint>>, Error> {
        // Forgetting the attempt makes sure that a new one follows a failed listing.
        let last_attempt = self.last_attempt.take();
        let listing = self.checkpoints.list()?;
        if let Some((last_listing, retry)) = &last_attempt
            && *last_listing == listing
            && Instant::now() < *retry
        {
            self.last_attempt = last_attempt;
            return Ok(None);
        }
        let has_not_begun = listing.is_empty() && self.current.get().is_none();
        let outcome = if has_not_begun { Ok(None) } else { self.checkpoints.load_newer() };
        let pause = if outcome.is_ok() { RECHECK_AFTER } else { RETRY_AFTER };
        self.last_attempt = Some((listing, Instant::now() + pause));
        if outcome.is_ok() {
            self.failing_since = None;
            self.metrics.set_failing(false);
        }
        outcome
    }

    /// Reports a failure once it has lasted. A brief one is usual, since the job adds and deletes
    /// files while they are read.
    fn report(&mut self, error: &Error) {
        if self.failing_since.get_or_insert_with(Instant::now).elapsed() < RETRY_AFTER {
            return;
        }
        if self.warnings.is_due(error.to_string(), Instant::now()) {
            match self.current.get().and_then(|snapshot| snapshot.step) {
                Some(step) => tracing::warn!("still serving step {step}: {error}"),
                None => tracing::warn!("not ready yet: {error}"),
            }
        }
        self.metrics.set_failing(true);
    }
}

/// Decides which failures are logged.
#[derive(Default)]
struct WarningLimiter {
    /// The last failure that was logged, and when.
    last: Option<(String, Instant)>,
}

impl WarningLimiter {
    /// Whether to log `failure` at `now`. If so, notes that it is logged. Even a new failure waits a
    /// little, since an object store may word each of its refusals differently.
    fn is_due(&mut self, failure: String, now: Instant) -> bool {
        let is_due = self.last.as_ref().is_none_or(|(last, logged_at)| {
            now - *logged_at >= if *last == failure { LOG_PERIOD } else { RETRY_AFTER }
        });
        if is_due {
            self.last = Some((failure, now));
        }
        is_due
    }
}

/// Whether a log line is due, whose last time is `last`. If so, notes that it is written now.
fn is_due(last: &mut Option<Instant>) -> bool {
    let is_due = last.is_none_or(|last| last.elapsed() >= LOG_PERIOD);
    if is_due {
        *last = Some(Instant::now());
    }
    is_due
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_failure_is_logged_soon_and_the_same_one_once_a_minute() {
        let (mut warnings, start) = (WarningLimiter::default(), Instant::now());
        let failures = [(0, "a"), (1, "b"), (2, "a"), (3, "b"), (62, "b"), (63, "b")];
        let logged = failures.map(|(second, failure)| {
            warnings.is_due(failure.into(), start + Duration::from_secs(second))
        });
        assert_eq!(logged, [true, false, false, true, false, true]);
    }
}
