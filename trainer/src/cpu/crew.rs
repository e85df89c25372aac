//! The threads that share a layer's work.
//!
//! A layer cuts its work into tasks by its shapes alone, and no two tasks write the same value. So
//! the bits depend neither on who does which task, nor on the number of threads.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::buffer::Buffer;
use crate::error::{Error, Result};

/// Less work than this, in multiply-adds of a matrix product, is done before a thread has woken.
pub(super) const WORTH_SHARING: usize = 1 << 22;
/// The last tasks end close together, and going to sleep for so short a wait would double it.
const SPIN: Duration = Duration::from_micros(100);

pub(super) struct Crew {
    /// All but the caller's thread.
    helpers: Option<ThreadPool>,
    /// One for each thread.
    scratch: Vec<Mutex<Buffer>>,
}

impl Crew {
    pub fn new(threads: NonZeroUsize) -> Result<Self> {
        let pool = |helpers| {
            ThreadPoolBuilder::new().num_threads(helpers).thread_name(|_| "layers".into()).build()
        };
        let helpers = (threads.get() > 1).then(|| pool(threads.get() - 1)).transpose();
        Ok(Self {
            helpers: helpers.map_err(|cause| Error::Threads { cause: cause.to_string() })?,
            scratch: (0..threads.get()).map(|_| Mutex::default()).collect(),
        })
    }

    /// The scratch memory of each thread.
    pub fn scratch(&self) -> impl Iterator<Item = MutexGuard<'_, Buffer>> {
        self.scratch.iter().map(lock)
    }

    /// Does every task, each with scratch memory. `cost` is about that of all, as in `WORTH_SHARING`.
    pub fn each<T>(
        &self,
        cost: usize,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T, &mut Buffer) + Sync,
    ) {
        let threads = self.scratch.len().min(tasks.size_hint().1.unwrap_or(usize::MAX));
        let tasks = Mutex::new(tasks);
        let next = || lock(&tasks).next();
        let drain = |scratch: &Mutex<Buffer>| {
            let mut scratch = lock(scratch);
            while let Some(task) = next() {
                work(task, &mut scratch);
            }
        };
        let Some(helpers) = self.helpers.as_ref().filter(|_| cost >= WORTH_SHARING && threads > 1)
        else {
            return drain(&self.scratch[0]);
        };
        let busy = AtomicUsize::new(threads - 1);
        helpers.in_place_scope(|scope| {
            for scratch in &self.scratch[1..threads] {
                scope.spawn(|_| {
                    drain(scratch);
                    busy.fetch_sub(1, Ordering::Release);
                });
            }
            drain(&self.scratch[0]);
            let start = Instant::now();
            while busy.load(Ordering::Acquire) > 0 && start.elapsed() < SPIN {
                std::thread::yield_now();
            }
        });
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` with the widest vectors of this host. Only code that is inlined into it gets them.
#[inline(always)]
pub(super) fn widest<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}
