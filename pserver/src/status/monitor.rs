//! Hands a status from the thread that owns it to other threads, without ever blocking the owner.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// The time between two updates of a status.
const UPDATE_PERIOD: Duration = Duration::from_millis(250);

/// How old the status in a [`Monitor`] can be.
pub const LONGEST_AGE: Duration = UPDATE_PERIOD.saturating_mul(2);

/// The status of a shard or a client in this process, as of at most half a second ago.
#[derive(Clone, Debug)]
pub struct Monitor<T>(Arc<Mutex<Arc<T>>>);

impl<T> Monitor<T> {
    /// Gives the latest status at once, even while the job stalls.
    pub fn latest(&self) -> Arc<T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// Updates the status that a [`Monitor`] reads. It costs nothing until somebody takes a monitor.
pub(crate) struct Publisher<T> {
    /// The monitor, once one was taken, and the time of its next update.
    subscription: Option<(Monitor<T>, Instant)>,
}

impl<T: Clone + Default> Publisher<T> {
    pub fn new() -> Self {
        Self { subscription: None }
    }

    pub fn monitor(&mut self, now: Instant) -> Monitor<T> {
        let (monitor, _) = self.subscription.get_or_insert_with(|| (Monitor(Arc::default()), now));
        monitor.clone()
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.subscription.as_ref().map(|(_, due)| *due)
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.wake_at().is_some_and(|due| now >= due)
    }

    pub fn publish(&mut self, status: T, now: Instant) {
        let Some((monitor, due)) = &mut self.subscription else { return };
        *due = now + UPDATE_PERIOD;
        // A reader that loses its core while it holds the lock must not stop a step.
        if let Ok(mut latest) = monitor.0.try_lock() {
            *latest = Arc::new(status);
        }
    }
}
