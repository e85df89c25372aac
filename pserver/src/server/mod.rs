//! A pserver process's shards: a port, a folder and a thread for each.

pub(crate) mod driver;
mod folders;
#[cfg(test)]
mod tests;
mod threads;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;
use std::{panic, thread};

use mio::Waker;
use outrigger_transport::{Address, Options, Poller, Server};

use crate::Error;
use crate::checkpoint::{CheckpointFolder, LockedDirectory};
use crate::memory::MemoryBudget;
use crate::status::{Monitor, Publisher, ShardStatus};
use threads::BoundShard;
pub use threads::Outcome;

/// One or more shards, ready to serve. They need no model: the first trainer brings the job.
///
/// ```
/// use outrigger_pserver::{Outcome, Pserver, SERVICE};
/// use outrigger_transport::{Options, TransportKind};
///
/// # let save_dir = tempfile::tempdir().unwrap();
/// let options = Options::new(TransportKind::Tcp.open()?, SERVICE);
/// let mut pserver = Pserver::bind(&"127.0.0.1:0".parse()?, 2, save_dir.path(), &options)?;
/// pserver.limit_memory(8 << 30);
/// println!("the shards listen on {:?}", pserver.addresses());
///
/// let stopper = pserver.stopper();
/// let serving = std::thread::spawn(|| pserver.run());
/// stopper.stop();
/// assert_eq!(serving.join().unwrap()?, Outcome::Stopped);
/// # Ok::<(), outrigger_pserver::Error>(())
/// ```
pub struct Pserver {
    shards: Vec<BoundShard>,
    memory_limit: Option<u64>,
    stopper: Stopper,
}

/// Stops a pserver from another thread. To the job that is the same as a crash.
#[derive(Clone, Debug)]
pub struct Stopper {
    stop: Arc<AtomicBool>,
    wakers: Vec<Arc<Waker>>,
}

impl Stopper {
    /// Makes [`Pserver::run`] return soon.
    pub fn stop(&self) {
        self.stop.store(true, Ordering::Relaxed);
        for waker in &self.wakers {
            let _ = waker.wake();
        }
    }
}

impl Pserver {
    /// Takes `shards` ports from `first` on, or any free ones for port 0, and locks a folder under
    /// `save_dir` for each.
    pub fn bind(
        first: &Address,
        shards: usize,
        save_dir: &Path,
        options: &Options,
    ) -> Result<Self, Error> {
        let mut ports = Vec::new();
        for address in first.consecutive(shards)? {
            let poller = Poller::with_spin(options.spin)?;
            ports.push((Server::bind(&address, options, &poller, Instant::now())?, poller));
        }
        // Free ports come in any order, and folders are matched to shards by the order of ports.
        ports.sort_by_key(|(server, _)| server.address());
        let addresses: Vec<_> = ports.iter().map(|(server, _)| server.address()).collect();
        let wakers = ports.iter().map(|(_, poller)| poller.waker()).collect();
        let stopper = Stopper { stop: Arc::default(), wakers };
        let mut shards = Vec::new();
        for ((server, poller), path) in
            ports.into_iter().zip(folders::choose(save_dir, &addresses)?)
        {
            let folder =
                CheckpointFolder::new(LockedDirectory::lock(&path, stopper.stop.clone())?, path);
            let (timeout, publisher) = (options.reconnect_timeout, Publisher::new());
            shards.push(BoundShard { server, poller, folder, timeout, publisher });
        }
        Ok(Self { shards, memory_limit: None, stopper })
    }

    /// Ends the job, with its checkpoints intact, before this process has so many bytes resident.
    /// The same happens, with or without this, before the host or a cgroup runs out.
    pub fn limit_memory(&mut self, bytes: u64) {
        self.memory_limit = Some(bytes);
    }

    /// Where the shards listen.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.shards.iter().map(|shard| shard.server.address()).collect()
    }

    /// A view of each shard for other threads, in the order of [`addresses`](Self::addresses).
    pub fn monitors(&mut self) -> Vec<Monitor<ShardStatus>> {
        self.shards.iter_mut().map(|shard| shard.publisher.monitor(Instant::now())).collect()
    }

    /// A handle that stops [`run`](Self::run).
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Serves until every shard has finished. When one fails, the others stop too.
    pub fn run(self) -> Result<Outcome, Error> {
        let Self { shards, memory_limit, stopper } = self;
        let memory_budget = Arc::new(MemoryBudget::new(memory_limit));
        let is_alone = shards.len() == 1;
        let failures = Mutex::new(Vec::new());
        let run_one = |shard: BoundShard| {
            let port = shard.server.address().port();
            let _span = (!is_alone).then(|| tracing::warn_span!("shard", port).entered());
            match shard.run(memory_budget.clone(), &stopper.stop) {
                Ok(outcome) => outcome,
                Err(error) => {
                    failures.lock().unwrap_or_else(PoisonError::into_inner).push(error);
                    stopper.stop();
                    Outcome::Stopped
                }
            }
        };
        let outcome = thread::scope(|scope| {
            let start = |shard| {
                let thread = thread::Builder::new()
                    .name("shard".into())
                    .spawn_scoped(scope, || run_one(shard));
                thread.map_err(Error::system("start a thread")).inspect_err(|_| stopper.stop())
            };
            let mut outcome = Outcome::Finished;
            for thread in shards.into_iter().map(start).collect::<Result<Vec<_>, _>>()? {
                if thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
                    == Outcome::Stopped
                {
                    outcome = Outcome::Stopped;
                }
            }
            Ok(outcome)
        });
        match first_cause(failures.into_inner().unwrap_or_else(PoisonError::into_inner)) {
            Some(error) => Err(error),
            None => outcome,
        }
    }
}

/// Chooses among the shards' failures, given in the order in which they happened. A failure that
/// began in this pserver goes before one that a shard only heard of.
fn first_cause(failures: Vec<Error>) -> Option<Error> {
    failures.into_iter().min_by_key(|error| error.origin().is_some())
}
