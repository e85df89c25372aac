//! Runs a pserver on a thread of its own, beside a trainer or a Python interpreter.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use outrigger_pserver::{Pserver, Severity, Stopper};

use crate::{Failure, threads};

/// A handle to a pserver that runs on another thread. Dropping the handle stops the pserver.
pub struct BackgroundPserver {
    stopper: Stopper,
    exit: Arc<ExitSlot>,
}

/// Where the pserver's thread puts its result, once the ports and folders are free again.
#[derive(Default)]
struct ExitSlot {
    result: Mutex<Option<Result<(), Failure>>>,
    result_ready: Condvar,
}

impl BackgroundPserver {
    /// Runs `pserver` on a new thread. If the pserver fails, that thread calls `on_failure`.
    pub fn start(
        pserver: Pserver,
        on_failure: impl FnOnce(Failure) + Send + 'static,
    ) -> Result<Self, Failure> {
        let handle = Self { stopper: pserver.stopper(), exit: Arc::default() };
        let exit = handle.exit.clone();
        threads::spawn("pserver", move || {
            let result = run(pserver);
            if let Err(failure) = &result {
                on_failure(failure.clone());
            }
            *exit.result.lock().unwrap_or_else(PoisonError::into_inner) = Some(result);
            exit.result_ready.notify_all();
        })?;
        Ok(handle)
    }

    /// Makes the pserver exit soon. To the job that is the same as a crash.
    pub fn stop(&self) {
        self.stopper.stop();
    }

    /// How the pserver ended, or `None` if it is still running after `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<Result<(), Failure>> {
        let result = self.exit.result.lock().unwrap_or_else(PoisonError::into_inner);
        let waited =
            self.exit.result_ready.wait_timeout_while(result, timeout, |result| result.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.clone()
    }
}

impl Drop for BackgroundPserver {
    fn drop(&mut self) {
        self.stop();
    }
}

fn run(pserver: Pserver) -> Result<(), Failure> {
    match panic::catch_unwind(AssertUnwindSafe(|| pserver.run())) {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(error)) => Err(error.into()),
        Err(_) => {
            let line = "the pserver met a bug of its own; start it again";
            Err(Failure::new(Severity::Transient, line))
        }
    }
}
