//! The threads that share a layer's work.
//!
//! A layer cuts its work into tasks by its shapes alone, and no two tasks write the same value. So
//! the bits depend neither on which thread does which task, nor on the number of threads.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rayon_core::ThreadPoolBuilder;

use super::buffer::Buffer;
use crate::error::{Error, Result};

/// Work of fewer multiply-adds than this is not shared, since it is done before another thread
/// would wake up.
pub(super) const MIN_PARALLEL_COST: usize = 1 << 22;
/// How long the caller spins for the workers before it sleeps. The last tasks end close together,
/// and sleeping would double so short a wait.
const SPIN_TIME: Duration = Duration::from_micros(100);

/// The threads that run a layer's tasks, each with its own scratch memory. The caller's thread is
/// one of them.
pub(super) struct ThreadPool {
    /// The threads other than the caller's.
    workers: Option<rayon_core::ThreadPool>,
    /// A scratch buffer for each thread.
    scratch: Vec<Mutex<Buffer>>,
}

impl ThreadPool {
    pub fn new(threads: NonZeroUsize) -> Result<Self> {
        let pool = |workers| {
            ThreadPoolBuilder::new().num_threads(workers).thread_name(|_| "layers".into()).build()
        };
        let workers = (threads.get() > 1).then(|| pool(threads.get() - 1)).transpose();
        Ok(Self {
            workers: workers.map_err(|cause| Error::Threads { cause: cause.to_string() })?,
            scratch: (0..threads.get()).map(|_| Mutex::default()).collect(),
        })
    }

    /// The scratch memory of each thread.
    pub fn scratch(&self) -> impl Iterator<Item = MutexGuard<'_, Buffer>> {
        self.scratch.iter().map(lock)
    }

    /// Runs `work` on every task, with the thread's scratch memory. `cost` estimates all the tasks
    /// together, in multiply-adds of a matrix product. Cheap work stays on the caller's thread.
    pub fn run_tasks<T>(
        &self,
        cost: usize,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T, &mut Buffer) + Sync,
    ) {
        let threads = self.scratch.len().min(tasks.size_hint().1.unwrap_or(usize::MAX));
        let tasks = Mutex::new(tasks);
        let next_task = || lock(&tasks).next();
        let drain = |scratch: &Mutex<Buffer>| {
            let mut scratch = lock(scratch);
            while let Some(task) = next_task() {
                work(task, &mut scratch);
            }
        };
        let workers = match &self.workers {
            Some(workers) if cost >= MIN_PARALLEL_COST && threads > 1 => workers,
            _ => {
                drain(&self.scratch[0]);
                return;
            }
        };
        let busy_workers = AtomicUsize::new(threads - 1);
        workers.in_place_scope(|scope| {
            for scratch in &self.scratch[1..threads] {
                scope.spawn(|_| {
                    drain(scratch);
                    busy_workers.fetch_sub(1, Ordering::Release);
                });
            }
            drain(&self.scratch[0]);
            let start = Instant::now();
            while busy_workers.load(Ordering::Acquire) > 0 && start.elapsed() < SPIN_TIME {
                std::thread::yield_now();
            }
        });
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` with the widest SIMD instructions of this host. Only code that is inlined into
/// `work` gets them.
#[inline(always)]
pub(super) fn with_widest_simd<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}
