//! Keeps a forked child, such as a data loader's worker, away from what its parent owns.

use std::{mem, process};

use pyo3::PyResult;

use crate::error::usage;

/// A value that only the process which made it may use or drop.
///
/// A forked child shares its parent's sockets and pollers, and inherits locks that are held by
/// threads it does not have. Dropping those would hang up on the parent's peers, or block forever.
pub struct ForkGuard<T> {
    value: Option<T>,
    owner: u32,
}

impl<T> ForkGuard<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), owner: process::id() }
    }

    pub fn get(&self) -> PyResult<&T> {
        self.value.as_ref().filter(|_| self.owner == process::id()).ok_or_else(|| {
            usage(format_args!(
                "this client belongs to process {}, and a forked child cannot use it; \
                 pull and push in the training loop, not in a data loader's worker",
                self.owner
            ))
        })
    }
}

impl<T> Drop for ForkGuard<T> {
    fn drop(&mut self) {
        if self.owner != process::id() {
            mem::forget(self.value.take());
        }
    }
}
