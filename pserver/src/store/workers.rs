//! The threads that help a shard to gather and update rows.
//!
//! No two jobs touch the same value, so no result depends on which thread does which job.

use std::num::NonZeroUsize;
use std::sync::{Mutex, PoisonError};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::Error;

/// Work on fewer rows than this is not shared, since it is done before another thread would wake.
const MIN_SHARED_ROWS: usize = 2048;

/// A shard's threads besides its own. The default has none.
#[derive(Default)]
pub struct Workers(Option<ThreadPool>);

impl Workers {
    /// `threads` includes the shard's own thread.
    pub fn new(threads: NonZeroUsize) -> Result<Self, Error> {
        let builder = ThreadPoolBuilder::new().num_threads(threads.get() - 1);
        let pool = (threads.get() > 1).then(|| builder.thread_name(|_| "rows".into()).build());
        let pool = pool.transpose().map_err(std::io::Error::other);
        pool.map(Self).map_err(Error::system("start a thread"))
    }

    /// The number of threads, the shard's own included.
    pub fn threads(&self) -> usize {
        1 + self.0.as_ref().map_or(0, ThreadPool::current_num_threads)
    }

    /// Calls `work` on every job, and returns when all are done. The jobs have `rows` rows in all.
    pub fn run<T: Send>(&self, rows: usize, jobs: &mut [T], work: impl Fn(&mut T) + Sync) {
        let threads = self.threads().min(jobs.len());
        let Some(pool) = self.0.as_ref().filter(|_| threads > 1 && rows >= MIN_SHARED_ROWS) else {
            return jobs.iter_mut().for_each(work);
        };
        let jobs = Mutex::new(jobs.iter_mut());
        let next_job = || jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
        let drain = || std::iter::from_fn(next_job).for_each(&work);
        pool.in_place_scope(|scope| {
            (1..threads).for_each(|_| scope.spawn(|_| drain()));
            drain();
        });
    }
}
