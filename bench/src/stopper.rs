//! Ends a run from another thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mio::Waker;
use outrigger_transport::Poller;

/// Stops the [`Client`](crate::Client) or [`Server`](crate::Server) that it came from, for good.
#[derive(Clone, Debug)]
pub struct Stopper {
    stopped: Arc<AtomicBool>,
    waker: Arc<Waker>,
}

impl Stopper {
    pub(crate) fn new(poller: &Poller) -> Self {
        Self { stopped: Arc::default(), waker: poller.waker() }
    }

    /// Asks for the stop, and returns at once.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        // Without the wake-up, the next heartbeat does as well.
        let _ = self.waker.wake();
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Acquire)
    }
}
