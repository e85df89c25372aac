//! A pserver process's shards: a port, a folder and a thread for each.

mod disk;
pub(crate) mod driver;
mod folders;
mod neighbours;
#[cfg(test)]
mod tests;
mod threads;
mod watched_files;

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Instant;
use std::{panic, thread};

use mio::Waker;
use outrigger_transport::{Address, Options, Poller, Server};

use crate::Error;
use crate::checkpoint::Directory;
use crate::memory::MemoryBudget;
use crate::settings::CHECKPOINT_URL;
use crate::status::{Monitor, Publisher, ShardStatus};
use neighbours::Neighbours;
use threads::BoundShard;
pub use threads::Outcome;
use watched_files::CallClock;

/// By default a shard has no more threads than this, since one of them does all its networking.
const MAX_DEFAULT_THREADS: usize = 4;
/// A shard never has more threads than this, whatever is asked for.
const MAX_THREADS: NonZeroUsize = NonZeroUsize::new(16).unwrap();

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
    threads_per_shard: NonZeroUsize,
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
            // A shard that misses the wake-up sees the flag at its next timer.
            let _ = waker.wake();
        }
    }
}

impl Pserver {
    /// Takes `shards` ports from `first` on, or any free ones for port 0, and locks a folder under
    /// `save_dir` for each. If another host holds such a lock, this waits up to the
    /// `reconnect_timeout`, since a network file system keeps a dead host's locks for a while.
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
        let paths = folders::choose(save_dir, &addresses, first.port() != 0)?;
        for ((server, poller), path) in ports.into_iter().zip(&paths) {
            let clock = CallClock::new(stopper.stop.clone());
            shards.push(BoundShard {
                server,
                poller,
                files: Arc::new(Directory::lock(path, options.reconnect_timeout)?),
                neighbours: Neighbours {
                    own_folder: path.clone(),
                    job_dir: None,
                    clock: clock.clone(),
                },
                expected_shards: None,
                disk_clock: clock,
                options: options.clone(),
                keeps_second_copy: true,
                object_store: None,
                publisher: Publisher::new(),
            });
        }
        if let Err(cause) = folders::mark_if_several(save_dir) {
            tracing::warn!("cannot mark the shard folders in {save_dir:?}: {cause}");
        }
        // Half of the cores are left to trainers, the network and the disk.
        let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let threads = (cores / 2 / shards.len().max(1)).min(MAX_DEFAULT_THREADS);
        let threads_per_shard = NonZeroUsize::new(threads).unwrap_or(NonZeroUsize::MIN);
        Ok(Self { shards, memory_limit: None, threads_per_shard, stopper })
    }

    /// Sets how many threads gather and update each shard's rows, up to 16. That does not change the
    /// result. By default the shards share half of the cores, with up to four threads each.
    pub fn use_threads(&mut self, threads_per_shard: NonZeroUsize) {
        self.threads_per_shard = threads_per_shard.min(MAX_THREADS);
    }

    /// Ends the job, with its checkpoints intact, before this process has `bytes` resident.
    /// The same happens, with or without this limit, before the host or a cgroup runs out.
    pub fn limit_memory(&mut self, bytes: u64) {
        self.memory_limit = Some(bytes);
    }

    /// Keeps the shards' checkpoints only in their own folders, which suits storage that is redundant
    /// already. By default another pserver of the job holds a second copy. This pserver still holds
    /// the copies of others.
    pub fn keep_no_second_copy(&mut self) {
        self.shards.iter_mut().for_each(|shard| shard.keeps_second_copy = false);
    }

    /// Says how many shards the whole job has now. If the checkpoints are those of another number, the
    /// shards then spend no time and memory on loading them before the job has moved.
    pub fn expect_shards(&mut self, count: usize) {
        self.shards.iter_mut().for_each(|shard| shard.expected_shards = Some(count));
    }

    /// Says that the job's pservers have their save directories in `job_dir`, under the names
    /// `pserver-N` and `local-pserver`. When the job moves to other shards, they take over the
    /// checkpoints there that no pserver is using, and then delete those. They always do so in their
    /// own save directory.
    pub fn share_directory(&mut self, job_dir: &Path) {
        self.shards
            .iter_mut()
            .for_each(|shard| shard.neighbours.job_dir = Some(job_dir.to_owned()));
    }

    /// Also keeps the checkpoints in an S3-compatible object store, under `s3://BUCKET/PREFIX`. The
    /// `AWS_*` variables give the keys and the store's address. Every pserver of a job must be given
    /// the same URL, and every job its own.
    ///
    /// A shard that has lost its folder resumes from the store. Uploads delay no step, but the job
    /// finishes only once its last checkpoint is stored. This call sends no request.
    pub fn upload_to(&mut self, url: &str) -> Result<(), Error> {
        // The error leaves out the URL, which may hold a key by mistake.
        let prefix = outrigger_disk::open_url(url)
            .map_err(|cause| Error::Invalid(format!("cannot use {CHECKPOINT_URL}: {cause}")))?;
        self.shards.iter_mut().for_each(|shard| shard.object_store = Some(prefix.clone()));
        Ok(())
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

    /// Serves until every shard has finished. When one shard fails, the others stop too.
    pub fn run(self) -> Result<Outcome, Error> {
        let Self { shards, memory_limit, threads_per_shard, stopper } = self;
        let budget = Arc::new(MemoryBudget::new(memory_limit));
        let has_several_shards = shards.len() > 1;
        // Each shard's result, in the order in which the shards ended.
        let (result_sender, results) = mpsc::channel();
        let report = |result: Result<Outcome, Error>| {
            let has_failed = result.is_err();
            result_sender.send(result).expect("the receiver outlives the threads");
            if has_failed {
                stopper.stop();
            }
        };
        let run_shard = |shard: BoundShard| {
            let port = shard.server.address().port();
            let _span = has_several_shards.then(|| tracing::warn_span!("shard", port).entered());
            let run =
                AssertUnwindSafe(|| shard.run(budget.clone(), threads_per_shard, &stopper.stop));
            match panic::catch_unwind(run) {
                Ok(result) => report(result),
                // The other shards must end too, so that the process exits and can be restarted.
                Err(payload) => {
                    stopper.stop();
                    panic::resume_unwind(payload);
                }
            }
        };
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for shard in shards {
                let builder = thread::Builder::new().name("shard".into());
                match builder.spawn_scoped(scope, || run_shard(shard)) {
                    Ok(thread) => threads.push(thread),
                    Err(cause) => report(Err(Error::system("start a thread")(cause))),
                }
            }
            for thread in threads {
                if let Err(payload) = thread.join() {
                    panic::resume_unwind(payload);
                }
            }
        });
        combine_results(results.try_iter())
    }
}

/// The result of a pserver, from its shards' results in the order in which they ended. The first
/// failure that began in this pserver takes precedence over any failure that a shard only heard of.
fn combine_results(
    results: impl Iterator<Item = Result<Outcome, Error>>,
) -> Result<Outcome, Error> {
    let (mut outcome, mut first_remote_failure) = (Outcome::Finished, None);
    for result in results {
        match result {
            Ok(Outcome::Finished) => {}
            Ok(Outcome::Stopped) => outcome = Outcome::Stopped,
            Err(error) if error.origin().is_none() => return Err(error),
            Err(error) => first_remote_failure = first_remote_failure.or(Some(error)),
        }
    }
    first_remote_failure.map_or(Ok(outcome), Err)
}
