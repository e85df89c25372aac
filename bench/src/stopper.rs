//! Ends a run from another thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use mio::Waker;
use outrigger_transport::{Options, Poller};

use crate::Error;
use crate::parallel::lock;

/// A handle with which another thread stops a server, a benchmark or a soak. A stop cannot be
/// undone, and all clones share it.
#[derive(Clone, Debug, Default)]
pub struct Stopper(Arc<SharedStop>);

/// The state that the clones of a [`Stopper`] share.
#[derive(Debug, Default)]
struct SharedStop {
    is_stopped: AtomicBool,
    /// The pollers to wake at the stop.
    wakers: Mutex<Vec<Weak<Waker>>>,
}

impl Stopper {
    /// Asks for the stop, and returns at once.
    pub fn stop(&self) {
        self.0.is_stopped.store(true, Ordering::Release);
        for waker in lock(&self.0.wakers).iter().filter_map(Weak::upgrade) {
            // If the wake-up fails, the poller's thread sees the stop at its next timer.
            let _ = waker.wake();
        }
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.0.is_stopped.load(Ordering::Acquire)
    }

    /// Creates a poller whose wait ends at the stop.
    pub(crate) fn poller(&self, options: &Options) -> Result<Poller, Error> {
        let poller = Poller::with_spin(options.spin)?;
        let mut wakers = lock(&self.0.wakers);
        wakers.retain(|waker| waker.strong_count() > 0);
        wakers.push(Arc::downgrade(&poller.waker()));
        Ok(poller)
    }
}

/// A [`Stopper`] that stops when it is dropped, so that a thread never outlives its owner for long.
#[derive(Default)]
pub(crate) struct StopOnDrop(pub Stopper);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}
