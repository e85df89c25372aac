//! A pserver on threads of its own.

use std::io::ErrorKind;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use outrigger_pserver::{Error, FailureKind, Severity, Stopper};
use outrigger_transport::Address;
use pyo3::prelude::*;

use crate::error::{OrRaise, of_severity, usage};
use crate::fork::Unforked;
use crate::network::Network;

const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

#[pyclass(frozen, module = "outrigger._native")]
pub struct Pserver {
    #[pyo3(get)]
    addresses: Vec<String>,
    running: Unforked<Running>,
}

struct Running {
    stopper: Stopper,
    end: Arc<End>,
}

/// How the pserver ended, once its ports and folders are free again.
#[derive(Default)]
struct End {
    result: Mutex<Option<Result<(), Error>>>,
    has_come: Condvar,
}

#[pymethods]
impl Pserver {
    /// Binds, and starts to serve. A port or folder that is in use gets `patience` to come free.
    #[new]
    fn new(
        py: Python<'_>,
        network: &Network,
        address: (String, u16),
        shards: usize,
        save_dir: PathBuf,
        memory_limit: Option<u64>,
        patience: Duration,
    ) -> PyResult<Self> {
        let (host, port) = address;
        let first = Address::parse_with_default_port(&host, port).ok();
        let first = first.filter(|address| address.port() == port).ok_or_else(|| {
            usage(format_args!(
                "--host {host:?} is neither a name nor an IP address; a port goes in --port"
            ))
        })?;
        let bind = || outrigger_pserver::Pserver::bind(&first, shards, &save_dir, &network.options);
        let start = Instant::now();
        let mut pserver = loop {
            match py.detach(bind) {
                Err(error) if is_in_use(&error) && start.elapsed() < patience => {
                    py.detach(|| thread::sleep(SIGNAL_PERIOD));
                    py.check_signals()?;
                }
                result => break result.or_raise()?,
            }
        };
        memory_limit.into_iter().for_each(|bytes| pserver.limit_memory(bytes));
        let addresses = pserver.addresses().iter().map(ToString::to_string).collect();
        let running = Running { stopper: pserver.stopper(), end: Arc::default() };
        let end = running.end.clone();
        let serve = move || {
            let result = panic::catch_unwind(AssertUnwindSafe(|| pserver.run().map(drop)));
            let result = result.unwrap_or_else(|_| {
                let cause = "the pserver met a bug of its own; start it again".into();
                Err(Error::Aborted {
                    cause,
                    severity: Severity::Transient,
                    kind: FailureKind::Other,
                    origin: None,
                })
            });
            *end.result.lock().unwrap_or_else(PoisonError::into_inner) = Some(result);
            end.has_come.notify_all();
        };
        thread::Builder::new().name("pserver".into()).spawn(serve).map_err(|cause| {
            of_severity(Severity::Transient, format_args!("cannot start a thread: {cause}"))
        })?;
        Ok(Self { addresses, running: Unforked::new(running) })
    }

    /// Waits until it has ended, and raises its failure.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let end = &self.running.get()?.end;
        while !py.detach(|| end.wait(SIGNAL_PERIOD))? {
            py.check_signals()?;
        }
        Ok(())
    }

    /// To the job this is the same as a crash. It returns once ports and folders are free.
    fn stop(&self, py: Python<'_>) -> PyResult<()> {
        let Running { stopper, end } = self.running.get()?;
        stopper.stop();
        while matches!(py.detach(|| end.wait(SIGNAL_PERIOD)), Ok(false)) {
            py.check_signals()?;
        }
        Ok(())
    }
}

impl Pserver {
    /// Raises its failure, if it has failed.
    pub fn check(&self) -> PyResult<()> {
        self.running.get()?.end.wait(Duration::ZERO).map(drop)
    }
}

fn is_in_use(error: &Error) -> bool {
    match error {
        Error::Transport(outrigger_transport::Error::Listen { cause, .. }) => {
            cause.kind() == ErrorKind::AddrInUse
        }
        other => matches!(other, Error::Locked { .. }),
    }
}

impl End {
    /// Says whether it has come.
    fn wait(&self, limit: Duration) -> PyResult<bool> {
        let result = self.result.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.has_come.wait_timeout_while(result, limit, |result| result.is_none());
        match &*waited.unwrap_or_else(PoisonError::into_inner).0 {
            Some(Err(error)) => Err(of_severity(error.severity(), error)),
            result => Ok(result.is_some()),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stopper.stop();
    }
}
