//! The threads that help a shard with its rows, or a client with its links.
//!
//! No two jobs touch the same value, so no result depends on which thread does which job.

use std::num::NonZeroUsize;
use std::sync::{Mutex, PoisonError};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::Error;

/// Threads that share jobs with the thread that calls them. The default has none.
#[derive(Default)]
pub struct Workers(Option<ThreadPool>);

impl Workers {
    /// `threads` includes the caller's own thread.
    pub fn new(threads: NonZeroUsize, name: &'static str) -> Result<Self, Error> {
        let builder = ThreadPoolBuilder::new().num_threads(threads.get() - 1);
        let pool = (threads.get() > 1).then(|| builder.thread_name(|_| name.into()).build());
        let pool = pool.transpose().map_err(std::io::Error::other);
        pool.map(Self).map_err(Error::system("start a thread"))
    }

    /// The number of threads, the caller's own included.
    pub fn threads(&self) -> usize {
        1 + self.0.as_ref().map_or(0, ThreadPool::current_num_threads)
    }

    /// Calls `work` on every job, and returns when all are done. Work that is not `is_long` stays on
    /// this thread, since it is done before another would wake.
    pub fn run<T: Send>(&self, is_long: bool, jobs: &mut [T], work: impl Fn(&mut T) + Sync) {
        let threads = self.threads().min(jobs.len());
        let Some(pool) = self.0.as_ref().filter(|_| threads > 1 && is_long) else {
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
