//! The client of one bucket, with the threads that run its requests for callers that block.

use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use object_store::aws::AmazonS3;
use tokio::runtime::{self, Runtime};
use tokio::task::AbortHandle;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;

use super::config::Variables;
use super::error;

/// The deadline of an operation, which may be several requests and their retries.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(60);
/// The threads hash, encrypt and copy the bytes that travel.
const THREADS: usize = 2;

pub struct Store {
    client: AmazonS3,
    /// It is `None` only while the store is dropped.
    runtime: Option<Runtime>,
    /// What messages call the store.
    name: String,
    has_keys: bool,
    /// Whether the store has been seen to refuse a write whose condition did not hold.
    pub honours_conditions: AtomicBool,
}

/// An operation that is under way. Dropping it cancels the operation.
pub struct Pending<T> {
    outcome: Receiver<object_store::Result<T>>,
    task: AbortHandle,
    started: Instant,
}

impl Store {
    pub fn new(bucket: &str, variables: &Variables) -> io::Result<Self> {
        let client = variables.client(bucket)?;
        let name = match variables.endpoint()? {
            Some(url) => format!("the store at {}", url.origin().ascii_serialization()),
            None => "Amazon S3".into(),
        };
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(THREADS)
            .thread_name("object-store")
            .enable_all()
            .build()?;
        let (has_keys, honours_conditions) = (variables.has_keys(), AtomicBool::new(false));
        Ok(Self { client, runtime: Some(runtime), name, has_keys, honours_conditions })
    }

    /// Runs an operation, and waits for its outcome.
    pub fn call<T, F>(&self, operation: impl FnOnce(AmazonS3) -> F) -> io::Result<T>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        self.wait(self.start(operation))
    }

    /// Starts an operation in the background.
    pub fn start<T, F>(&self, operation: impl FnOnce(AmazonS3) -> F) -> Pending<T>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let runtime = self.runtime.as_ref().expect("the store is not being dropped");
        let (sender, outcome) = mpsc::channel();
        // The client's own log would repeat the errors that callers report, at every retry.
        let future = operation(self.client.clone()).with_subscriber(Dispatch::none());
        let task = runtime.spawn(async move { drop(sender.send(future.await)) });
        Pending { outcome, task: task.abort_handle(), started: Instant::now() }
    }

    pub fn wait<T>(&self, pending: Pending<T>) -> io::Result<T> {
        self.wait_up_to(pending, OPERATION_TIMEOUT)
    }

    /// Waits until the operation ends, or has run for `timeout`.
    pub fn wait_up_to<T>(&self, pending: Pending<T>, timeout: Duration) -> io::Result<T> {
        let Self { name, has_keys, .. } = self;
        match pending.outcome.recv_timeout(timeout.saturating_sub(pending.started.elapsed())) {
            Ok(outcome) => outcome.map_err(|cause| error::describe(&cause, name, *has_keys)),
            Err(RecvTimeoutError::Timeout) => Err(io::Error::new(
                ErrorKind::TimedOut,
                format!("{name} did not answer in {timeout:.0?}"),
            )),
            Err(RecvTimeoutError::Disconnected) => {
                Err(io::Error::other(format!("the client of {name} failed during a request")))
            }
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // Dropping the runtime would wait for any lookup of a host name.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}
