//! Runs one shard on the real clock, on its own thread and with more threads for its disk and its
//! object store.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use mio::Waker;
use outrigger_disk::{Files, ObjectFolder, RetryPolicy};
use outrigger_transport::{Options, Poller, Server};

use super::disk::DiskThread;
use super::driver::ShardDriver;
use super::neighbours::Neighbours;
use super::watched_files::CallClock;
use crate::Error;
use crate::memory::MemoryBudget;
use crate::random::random_u64;
use crate::shard::{Shard, ShardConfig};
use crate::status::{Publisher, ShardStatus};
use crate::storage::{
    CheckpointFolder, DiskDone, DiskTask, HeldCopies, HeldDone, HeldTask, StorageConfig, StoreLink,
    VisibleFolders,
};
use crate::store::{Allocator, ChunkConfig};
use crate::upload::{ShardStore, Uploader};
use crate::workers::Workers;

/// A healthy disk can take seconds for one sync. So a shorter call never counts as hung, however
/// short the `reconnect_timeout` is.
const MIN_HANG_TIME: Duration = Duration::from_secs(10);
/// The longest file-system call that a pserver waits for after it has been told to stop.
const DISK_TIMEOUT_WHEN_STOPPING: Duration = Duration::from_secs(10);

/// How a pserver ended without an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The job's last step is on disk, and its trainers have gone.
    Finished,
    /// A [`Stopper`](crate::Stopper) stopped the pserver. If it is started again, the job goes on.
    Stopped,
}

/// A shard that has its port and its folder, and does not serve yet.
pub struct BoundShard {
    pub server: Server,
    pub poller: Poller,
    pub files: Arc<dyn Files>,
    pub neighbours: Neighbours,
    /// How many shards the job is expected to have.
    pub expected_shards: Option<usize>,
    /// Times the calls to `files`.
    pub disk_clock: CallClock,
    /// The pserver's options, with which the shard dials the holder of its second copy.
    pub options: Options,
    pub keeps_second_copy: bool,
    /// The job's prefix in an object store.
    pub object_store: Option<Arc<dyn ObjectFolder>>,
    pub publisher: Publisher<ShardStatus>,
}

/// A running shard's disk threads, and its uploader.
struct Disk {
    own_folder: DiskThread<DiskTask, DiskDone>,
    held_copies: DiskThread<HeldTask, HeldDone>,
    uploader: Option<Uploader>,
    clock: CallClock,
}

impl BoundShard {
    pub fn run(
        self,
        budget: Arc<MemoryBudget>,
        threads: NonZeroUsize,
        stop: &AtomicBool,
    ) -> Result<Outcome, Error> {
        let Self {
            server,
            poller,
            files,
            neighbours,
            expected_shards,
            disk_clock,
            options,
            keeps_second_copy,
            object_store,
            mut publisher,
        } = self;
        let (own, timeout) = (disk_clock.watch(files), options.reconnect_timeout);
        let visible = VisibleFolders { own, others: Some(Arc::new(neighbours)) };
        let mut folder =
            CheckpointFolder::new(visible.clone(), StorageConfig::default(), random_u64() as u32);
        folder.expected_shards = expected_shards;
        let held_copies = HeldCopies::new(visible, StorageConfig::default(), Instant::now());
        let config = ShardConfig {
            folder: folder.path().display().to_string(),
            timeout,
            memory_limit: budget.capacity(),
            new_storage_id: random_u64(),
            keeps_second_copy,
        };
        let allocator =
            Allocator::new(ChunkConfig::default(), Some(budget)).with_hash_seed(random_u64());
        let mut shard = Shard::new(config, allocator.clone(), Instant::now());
        shard.workers = Workers::new(threads, "rows")?;
        let uploader = object_store
            .map(|prefix| start_uploader(prefix, timeout, &mut shard, &mut folder, poller.waker()))
            .transpose()?;
        let disk = Disk {
            own_folder: DiskThread::for_own_folder(folder, allocator, options, poller.waker())?,
            held_copies: DiskThread::for_held_copies(held_copies, poller.waker())?,
            uploader,
            clock: disk_clock,
        };
        let mut driver = ShardDriver::new(shard, server);
        let result = serve(&mut driver, poller, &mut publisher, &disk, stop);
        // Monitors keep the last status, by which a supervisor judges how far the shard had come.
        let now = Instant::now();
        publisher.publish(ShardStatus::from_wire(driver.shard.status(now)), now);
        // The ports close before the wait for the disk.
        drop(driver);
        let disk_timeout = || {
            if stop.load(Ordering::Relaxed) {
                timeout.min(DISK_TIMEOUT_WHEN_STOPPING)
            } else {
                timeout
            }
        };
        // This comes first, since it also ends any wait of the disk thread for the store.
        if let Some(uploader) = disk.uploader {
            uploader.finish();
        }
        disk.own_folder.finish(&disk.clock, disk_timeout);
        disk.held_copies.finish(&disk.clock, disk_timeout);
        result
    }
}

/// Connects a shard and its folder to an object store.
fn start_uploader(
    prefix: Arc<dyn ObjectFolder>,
    timeout: Duration,
    shard: &mut Shard,
    folder: &mut CheckpointFolder,
    waker: Arc<Waker>,
) -> Result<Uploader, Error> {
    shard.use_object_store(prefix.path().display().to_string());
    let store = Arc::new(ShardStore::new(prefix, RetryPolicy::new(timeout)));
    // A shard that misses the wake-up sees the event at its next timer.
    let uploader = Uploader::start(store.clone(), folder.path(), move || drop(waker.wake()))?;
    folder.use_object_store(StoreLink { store, uploads: uploader.queue() });
    Ok(uploader)
}

/// The shard's event loop.
fn serve(
    driver: &mut ShardDriver,
    mut poller: Poller,
    publisher: &mut Publisher<ShardStatus>,
    disk: &Disk,
    stop: &AtomicBool,
) -> Result<Outcome, Error> {
    loop {
        let now = Instant::now();
        let (Ok(disk_result), Ok(held_result)) =
            (disk.own_folder.try_result(), disk.held_copies.try_result())
        else {
            // A disk thread has panicked, and the caller passes that on.
            return Ok(Outcome::Stopped);
        };
        // Check the flag after receiving from the disk: stopping makes the disk's task fail, which
        // is not an error.
        if stop.load(Ordering::Relaxed) {
            return match driver.take_result() {
                Some(result) => result.map(|()| Outcome::Finished),
                None => Ok(Outcome::Stopped),
            };
        }
        let upload_event = disk.uploader.as_ref().and_then(Uploader::poll_event);
        let disk_may_have_more =
            disk_result.is_some() || held_result.is_some() || upload_event.is_some();
        if let Some(event) = upload_event {
            driver.shard.handle_upload(event, now);
        }
        if let Some(result) = disk_result {
            driver.handle_disk(result, now)?;
        }
        if let Some(result) = held_result {
            driver.handle_held(result, now)?;
        }
        if now >= driver.shard.wake_at() {
            let long_call =
                disk.clock.call_start().filter(|start| start.elapsed() >= MIN_HANG_TIME);
            driver.shard.note_disk_call(long_call);
        }
        if let Some(result) = driver.turn(now) {
            return result.map(|()| Outcome::Finished);
        }
        for task in driver.disk_tasks.drain(..) {
            disk.own_folder.submit(task);
        }
        for task in driver.held_tasks.drain(..) {
            disk.held_copies.submit(task);
        }
        // The publisher needs no timer, since the shard's own timer wakes this loop often enough.
        if publisher.is_due(now) {
            publisher.publish(ShardStatus::from_wire(driver.shard.status(now)), now);
        }
        let until = if disk_may_have_more { now } else { driver.wake_at(now) };
        poller.wait(Some(until), &mut driver.server)?;
    }
}
