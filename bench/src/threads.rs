//! Runs jobs side by side.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{panic, thread};

use crate::Error;

/// Gives each item a thread, and the results in the items' order.
pub fn each<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T, Error> + Sync,
) -> Result<Vec<T>, Error> {
    thread::scope(|scope| {
        let work = &work;
        let start = |item| thread::Builder::new().spawn_scoped(scope, move || work(item));
        let threads: Vec<_> = items.into_iter().map(start).collect();
        let join = |thread: std::io::Result<thread::ScopedJoinHandle<'_, _>>| {
            let ended = thread.map_err(Error::no_thread)?.join();
            ended.unwrap_or_else(|payload| panic::resume_unwind(payload))
        };
        threads.into_iter().map(join).collect()
    })
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
