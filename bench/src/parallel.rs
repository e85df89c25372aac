//! Runs work on scoped threads, and locks the state that threads share.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{panic, thread};

use crate::Error;

/// Runs `work` on each item in a thread of its own, and returns the results in the items' order.
pub fn map<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T, Error> + Sync,
) -> Result<Vec<T>, Error> {
    thread::scope(|scope| {
        let work = &work;
        let start = |item| thread::Builder::new().spawn_scoped(scope, move || work(item));
        let threads: Vec<_> = items.into_iter().map(start).collect();
        let mut results = Vec::new();
        for thread in threads {
            match thread.map_err(Error::no_thread)?.join() {
                Ok(result) => results.push(result?),
                Err(payload) => panic::resume_unwind(payload),
            }
        }
        Ok(results)
    })
}

/// Locks `mutex`, even if a thread has panicked while holding it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
