//! Runs one shard on the real clock: its own thread, and one for its disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use outrigger_transport::{Poller, Server};

use super::driver::ShardDriver;
use crate::checkpoint::{CheckpointFolder, DiskDone, DiskTask};
use crate::memory::MemoryBudget;
use crate::shard::{Limits, Shard};
use crate::status::{Publisher, ShardStatus};
use crate::store::{Allocator, ChunkConfig};
use crate::{Error, Severity};

/// How a pserver ended without an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The job's last step is on disk, and its trainers have gone.
    Finished,
    /// A [`Stopper`](crate::Stopper) stopped it. Started again, it carries on.
    Stopped,
}

/// A shard that has its port and its folder, and does not serve yet.
pub struct BoundShard {
    pub server: Server,
    pub poller: Poller,
    pub folder: CheckpointFolder,
    pub timeout: Duration,
    pub publisher: Publisher<ShardStatus>,
}

impl BoundShard {
    pub fn run(
        self,
        memory_budget: Arc<MemoryBudget>,
        stop: &AtomicBool,
    ) -> Result<Outcome, Error> {
        let Self { server, poller, mut folder, timeout, publisher } = self;
        let (memory, allocator) = (
            memory_budget.most(),
            Allocator::new(ChunkConfig::default(), Some(memory_budget))
                .with_hash_seed(crate::wire::random_id()),
        );
        let shard = Shard::new(
            folder.path().display().to_string(),
            Limits { timeout, memory },
            allocator.clone(),
            Instant::now(),
        );
        let ((tasks, queued), (finished, results)) = (mpsc::channel(), mpsc::channel());
        let (waker, span) = (poller.waker(), tracing::Span::current());
        let work_on_disk = move || {
            let _span = span.enter();
            for task in queued {
                let _ = finished.send(folder.perform(task, &allocator));
                let _ = waker.wake();
            }
        };
        thread::scope(|scope| {
            let disk = thread::Builder::new().name("disk".into()).spawn_scoped(scope, work_on_disk);
            disk.map_err(Error::system("start a thread"))?;
            serve(ShardDriver::new(shard, server), poller, publisher, tasks, results, stop)
        })
    }
}

fn serve(
    mut driver: ShardDriver,
    mut poller: Poller,
    mut publisher: Publisher<ShardStatus>,
    tasks: Sender<DiskTask>,
    results: Receiver<Result<DiskDone, Error>>,
    stop: &AtomicBool,
) -> Result<Outcome, Error> {
    let result = loop {
        let now = Instant::now();
        let done = match results.try_recv() {
            // The disk's thread has panicked, and the scope passes that on.
            Err(TryRecvError::Disconnected) => break None,
            done => done.ok(),
        };
        // After the receive, since stopping makes the disk's task fail.
        if stop.load(Ordering::Relaxed) {
            break driver.into_result();
        }
        let may_have_more = done.is_some();
        match done {
            // The trainers would wait in vain for a restart.
            Some(Err(error)) if error.severity() == Severity::Fatal => driver.shard.fail(&error),
            Some(done) => driver.shard.handle_disk(done?, now),
            None => {}
        }
        if let Some(result) = driver.turn(now) {
            break Some(result);
        }
        for task in driver.disk_tasks.drain(..) {
            let _ = tasks.send(task);
        }
        // The shard's own timer wakes it often enough.
        if publisher.is_due(now) {
            publisher.publish(ShardStatus::from_wire(driver.shard.status(now)), now);
        }
        let until = if may_have_more { now } else { driver.wake_at(now) };
        poller.wait(Some(until), &mut driver.server)?;
    };
    result.map_or(Ok(Outcome::Stopped), |result| result.map(|()| Outcome::Finished))
}
