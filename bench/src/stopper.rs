//! Ends a run from another thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use mio::Waker;
use outrigger_transport::{Options, Poller};

use crate::Error;
use crate::threads::lock;

/// Stops whatever it was given to, for good. Clones share the switch.
#[derive(Clone, Debug, Default)]
pub struct Stopper(Arc<Switch>);

#[derive(Debug, Default)]
struct Switch {
    is_stopped: AtomicBool,
    wakers: Mutex<Vec<Weak<Waker>>>,
}

impl Stopper {
    /// Asks for the stop, and returns at once.
    pub fn stop(&self) {
        self.0.is_stopped.store(true, Ordering::Release);
        for waker in lock(&self.0.wakers).iter().filter_map(Weak::upgrade) {
            // Without the wake-up, the next timer does as well.
            let _ = waker.wake();
        }
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.0.is_stopped.load(Ordering::Acquire)
    }

    /// A poller whose wait ends at the stop.
    pub(crate) fn poller(&self, options: &Options) -> Result<Poller, Error> {
        let poller = Poller::with_spin(options.spin)?;
        let mut wakers = lock(&self.0.wakers);
        wakers.retain(|waker| waker.strong_count() > 0);
        wakers.push(Arc::downgrade(&poller.waker()));
        Ok(poller)
    }
}

/// Stops when dropped, so that a thread never outlives its owner for long.
#[derive(Default)]
pub(crate) struct StopOnDrop(pub Stopper);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}
