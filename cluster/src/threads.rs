//! Starts threads, with a failure in place of a panic if the system has none to give.

use std::thread::{Builder, JoinHandle};

use crate::failure::Failure;

pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, Failure> {
    Builder::new().name(name.into()).spawn(work).map_err(Failure::cannot("start a thread"))
}
