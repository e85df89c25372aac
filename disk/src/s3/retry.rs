//! Repeats a call to an object store that failed for a cause that may pass.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

/// The pause between two attempts.
const PAUSE: Duration = Duration::from_millis(500);
/// The time between two warnings about one call.
const WARNING_PERIOD: Duration = Duration::from_secs(10);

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

/// Makes a call to the store at `url` until it succeeds, or fails for good, or has kept failing
/// for `timeout`. In the last case the error's kind is `TimedOut`.
pub fn retry<T>(
    url: &Path,
    timeout: Duration,
    mut call: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let (mut first_failure, mut next_warning) = (None, Duration::ZERO);
    loop {
        let cause = match call() {
            Err(cause) if may_pass(&cause) => cause,
            outcome => return outcome,
        };
        let waited = first_failure.get_or_insert_with(Instant::now).elapsed();
        if waited >= timeout {
            let message = format!("{cause}, for {timeout:?}");
            return Err(io::Error::new(ErrorKind::TimedOut, message));
        }
        if waited >= next_warning {
            tracing::warn!("cannot use {url:?}: {cause}; trying again");
            next_warning = waited + WARNING_PERIOD;
        }
        thread::sleep(PAUSE.min(timeout - waited));
    }
}
