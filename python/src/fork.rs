//! Keeps a forked child, such as a data loader's worker, away from what its parent owns.

use std::sync::atomic::{AtomicU32, Ordering};
use std::{io, mem, process};

use pyo3::PyResult;

use crate::error::usage;

/// This process's id. Asking the kernel would cost a system call for each use of each array.
static PROCESS_ID: AtomicU32 = AtomicU32::new(0);

/// Starts to follow the process's id through forks. Call this before making any [`ForkGuard`].
pub fn watch_forks() -> io::Result<()> {
    extern "C" fn note_process_id() {
        PROCESS_ID.store(process::id(), Ordering::Relaxed);
    }
    note_process_id();
    // SAFETY: the handler only calls `getpid` and stores an atomic, which a forked child may do.
    // Python never unloads an extension module, so the handler's code stays mapped.
    #[allow(unsafe_code)]
    match unsafe { libc::pthread_atfork(None, None, Some(note_process_id)) } {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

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
        Self { value: Some(value), owner: PROCESS_ID.load(Ordering::Relaxed) }
    }

    pub fn get(&self) -> PyResult<&T> {
        self.value.as_ref().filter(|_| self.owner == PROCESS_ID.load(Ordering::Relaxed)).ok_or_else(
            || {
                usage(format_args!(
                    "this client belongs to process {}, and a forked child cannot use it; \
                 pull and push in the training loop, not in a data loader's worker",
                    self.owner
                ))
            },
        )
    }
}

impl<T> Drop for ForkGuard<T> {
    fn drop(&mut self) {
        if self.owner != PROCESS_ID.load(Ordering::Relaxed) {
            mem::forget(self.value.take());
        }
    }
}
