//! Turns SIGINT and SIGTERM into a clean stop. A second signal ends the process at once.

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};
use std::thread;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::failure::Failure;

/// Whether a signal has asked the process to stop.
pub struct Interrupt(Arc<OnceLock<c_int>>);

impl Interrupt {
    /// Catches the signals from now on. The first one calls `stop`, on another thread.
    pub fn catch(stop: impl FnOnce() + Send + 'static) -> Result<Self, Failure> {
        Self::catch_with(|_| stop())
    }

    /// The same, and tells `stop` which signal it was.
    pub fn catch_with(stop: impl FnOnce(c_int) + Send + 'static) -> Result<Self, Failure> {
        let mut signals =
            Signals::new([SIGINT, SIGTERM]).map_err(Failure::cannot("catch signals"))?;
        let caught = Arc::new(OnceLock::new());
        let interrupt = Self(caught.clone());
        let watch = move || {
            let mut signals = signals.forever();
            if let Some(first) = signals.next() {
                caught.get_or_init(|| first);
                stop(first);
            }
            if let Some(second) = signals.next() {
                signal_hook::low_level::exit(128 + second);
            }
        };
        let spawned = thread::Builder::new().name("signals".into()).spawn(watch);
        spawned.map_err(Failure::cannot("start a thread"))?;
        Ok(interrupt)
    }

    /// Fails with the signal's exit status, once one has come.
    pub fn check(&self) -> Result<(), Failure> {
        self.0.get().map_or(Ok(()), |&signal| Err(Failure::signal(signal)))
    }
}
