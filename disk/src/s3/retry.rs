//! Repeats a call to an object store that failed for a cause that may pass.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// The pause between two attempts.
const PAUSE: Duration = Duration::from_millis(500);
/// The time between two warnings about one call.
const WARNING_PERIOD: Duration = Duration::from_secs(10);

/// For how long a failing call to an object store is repeated.
#[derive(Clone, Debug)]
pub struct RetryPolicy {
    /// How long one call may keep failing.
    pub timeout: Duration,
    /// Once this is set, no further attempt is made.
    pub stop: Arc<AtomicBool>,
}

/// Whether a failed call to an object store may succeed if it is made again.
pub fn may_pass(error: &io::Error) -> bool {
    !matches!(
        error.kind(),
        ErrorKind::NotFound
            | ErrorKind::PermissionDenied
            | ErrorKind::InvalidInput
            | ErrorKind::InvalidData
    )
}

impl RetryPolicy {
    /// A policy that nothing stops before the `timeout`.
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, stop: Arc::default() }
    }

    /// Fails once `stop` has been set.
    pub fn check_stop(&self) -> io::Result<()> {
        if self.stop.load(Ordering::Relaxed) {
            return Err(io::Error::other("the process is stopping"));
        }
        Ok(())
    }

    /// Makes a call to the store at `url` until it succeeds, or fails for good, or has kept failing
    /// for the timeout. In the last case the error's kind is `TimedOut`.
    pub fn run<T>(&self, url: &Path, mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let (mut first_failure, mut next_warning) = (None, Duration::ZERO);
        loop {
            self.check_stop()?;
            let cause = match call() {
                Err(cause) if may_pass(&cause) => cause,
                outcome => return outcome,
            };
            self.check_stop()?;
            let waited = first_failure.get_or_insert_with(Instant::now).elapsed();
            if waited >= self.timeout {
                let message = format!("{cause}, for {:?}", self.timeout);
                return Err(io::Error::new(ErrorKind::TimedOut, message));
            }
            if waited >= next_warning {
                tracing::warn!("cannot use {url:?}: {cause}; trying again");
                next_warning = waited + WARNING_PERIOD;
            }
            thread::sleep(PAUSE.min(self.timeout - waited));
        }
    }
}
