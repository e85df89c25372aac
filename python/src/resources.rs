//! The connection behind a Python client, and how signals and a failed pserver end its waits.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use outrigger_pserver::{self as core, Error, Pool};
use pyo3::prelude::*;

use crate::error::{OrRaise, usage};
use crate::pserver::RunningPserver;

/// The parts of a client that a forked child must neither use nor drop.
pub struct Resources {
    /// `None` once closed.
    client: Mutex<Option<core::Client>>,
    pub pool: Pool,
    pub pserver: Option<Arc<RunningPserver>>,
    /// What ended a wait: a signal handler's exception, or the failure of this process's pserver.
    interruption: Arc<Mutex<Option<PyErr>>>,
}

impl Resources {
    pub fn new(mut client: core::Client, pserver: Option<RunningPserver>) -> Self {
        let pserver = pserver.map(Arc::new);
        let interruption = interrupt_waits(&mut client, pserver.clone());
        let pool = client.pool().clone();
        Self { client: Mutex::new(Some(client)), pool, pserver, interruption }
    }

    /// Runs `call` without the GIL. If a wait was interrupted, that exception is raised.
    pub fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut core::Client) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let mut client = self.lock_client()?;
        let client = client.as_mut().ok_or_else(|| usage("this client is closed"))?;
        let result = py.detach(|| call(client));
        match lock(&self.interruption).take() {
            Some(exception) => Err(exception),
            None => result.or_raise(),
        }
    }

    /// Hangs up. Later calls are refused.
    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        let client = self.lock_client()?.take();
        py.detach(|| drop(client));
        Ok(())
    }

    /// Locks the client without waiting, since this very thread may hold the lock, below a signal
    /// handler.
    fn lock_client(&self) -> PyResult<MutexGuard<'_, Option<core::Client>>> {
        self.client.try_lock().or_else(|error| match error {
            TryLockError::Poisoned(poisoned) => Ok(poisoned.into_inner()),
            TryLockError::WouldBlock => Err(usage(
                "this client is in the middle of another call; use it from one thread at a time, \
                 and not in a signal handler",
            )),
        })
    }
}

/// Has the client's waits end on a signal handler's exception, or on the failure of `pserver`.
/// Returns the slot in which that exception is left.
fn interrupt_waits(
    client: &mut core::Client,
    pserver: Option<Arc<RunningPserver>>,
) -> Arc<Mutex<Option<PyErr>>> {
    let interruption = Arc::<Mutex<_>>::default();
    let slot = interruption.clone();
    client.interrupt_when(move || {
        let check = |py: Python<'_>| {
            py.check_signals()?;
            pserver.as_ref().map_or(Ok(()), |pserver| pserver.check())
        };
        let Some(Err(exception)) = Python::try_attach(check) else { return false };
        *lock(&slot) = Some(exception);
        true
    });
    interruption
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
