//! A shard's two disk threads: one for its own checkpoints, and one for the copies that it holds.
//!
//! The first may wait for another shard's second thread, and the second waits only for the disk.

use std::panic;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mio::Waker;
use outrigger_transport::{Options, Poller};

use super::watched_files::CallClock;
use crate::Error;
use crate::storage::{
    CheckpointFolder, DiskDone, DiskTask, HeldCopies, HeldDone, HeldTask, StorageWorker,
};
use crate::store::Allocator;

/// How often `DiskThread::finish` looks whether the thread hangs.
const HANG_CHECK_PERIOD: Duration = Duration::from_millis(50);

/// A thread that carries out tasks in order. After a failure it drops all later tasks.
pub struct DiskThread<Task, Done> {
    tasks: Sender<Task>,
    /// Wakes the thread, if it sleeps in a poller and not on `tasks`.
    task_waker: Option<Arc<Waker>>,
    results: Receiver<Result<Done, Error>>,
    thread: JoinHandle<()>,
}

impl DiskThread<DiskTask, DiskDone> {
    /// The thread dials the holder with `options`, and wakes `waker` after each result.
    pub fn for_own_folder(
        folder: CheckpointFolder,
        allocator: Allocator,
        options: Options,
        waker: Arc<Waker>,
    ) -> Result<Self, Error> {
        let poller = Poller::new()?;
        Self::start("disk", Some(poller.waker()), waker, move |tasks, report| {
            let mut worker = StorageWorker::new(folder, allocator, options, poller, Instant::now());
            loop {
                let is_last_round = loop {
                    match tasks.try_recv() {
                        Ok(task) => worker.submit(task),
                        Err(error) => break error == TryRecvError::Disconnected,
                    }
                };
                if is_last_round {
                    if worker.is_idle() {
                        return Ok(());
                    }
                    worker.hang_up();
                }
                worker.turn(Instant::now());
                while let Some(result) = worker.poll_result() {
                    report(result?);
                }
                if !is_last_round {
                    worker.wait(Instant::now())?;
                }
            }
        })
    }
}

impl DiskThread<HeldTask, HeldDone> {
    /// The thread wakes `waker` after each result.
    pub fn for_held_copies(mut copies: HeldCopies, waker: Arc<Waker>) -> Result<Self, Error> {
        Self::start("copies", None, waker, move |tasks, report| {
            loop {
                if let Some(done) = copies.upkeep(Instant::now())? {
                    report(done);
                }
                match tasks.recv_timeout(copies.wake_at().saturating_duration_since(Instant::now()))
                {
                    Ok(task) => report(copies.serve(task, Instant::now())?),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
            }
        })
    }
}

impl<Task: Send + 'static, Done: Send + 'static> DiskThread<Task, Done> {
    fn start(
        name: &str,
        task_waker: Option<Arc<Waker>>,
        result_waker: Arc<Waker>,
        work: impl FnOnce(&Receiver<Task>, &dyn Fn(Done)) -> Result<(), Error> + Send + 'static,
    ) -> Result<Self, Error> {
        let (tasks, queued_tasks) = mpsc::channel();
        let (result_sender, results) = mpsc::channel();
        let span = tracing::Span::current();
        let run = move || {
            let _span = span.enter();
            let report = |result| {
                // Both fail only if the shard's thread has stopped listening.
                let _ = result_sender.send(result);
                let _ = result_waker.wake();
            };
            if let Err(error) = work(&queued_tasks, &|done| report(Ok(done))) {
                report(Err(error));
                // Ending now would look like a panic.
                queued_tasks.iter().for_each(drop);
            }
        };
        let thread = thread::Builder::new().name(name.into()).spawn(run);
        let thread = thread.map_err(Error::system("start a thread"))?;
        Ok(Self { tasks, task_waker, results, thread })
    }

    pub fn submit(&self, task: Task) {
        // This fails only if the thread has panicked, which `try_result` reports.
        let _ = self.tasks.send(task);
        wake(self.task_waker.as_deref());
    }

    /// The next result, if there is one. An error means that the thread has panicked.
    pub fn try_result(&self) -> Result<Option<Result<Done, Error>>, TryRecvError> {
        match self.results.try_recv() {
            Err(TryRecvError::Empty) => Ok(None),
            received => received.map(Some),
        }
    }

    /// Waits for the thread to finish its tasks, and passes its panic on. Once one call on `clock`
    /// has taken `timeout()`, the thread is left behind, and it keeps the folder locked.
    pub fn finish(self, clock: &CallClock, timeout: impl Fn() -> Duration) {
        let Self { tasks, task_waker, results, thread } = self;
        drop(tasks);
        loop {
            wake(task_waker.as_deref());
            if clock.call_start().is_some_and(|start| start.elapsed() >= timeout()) {
                return;
            }
            if let Err(RecvTimeoutError::Disconnected) = results.recv_timeout(HANG_CHECK_PERIOD) {
                break;
            }
        }
        if let Err(payload) = thread.join() {
            panic::resume_unwind(payload);
        }
    }
}

fn wake(waker: Option<&Waker>) {
    if let Some(waker) = waker {
        // Writing to an eventfd fails only if its count is full, and then the thread is due to wake.
        let _ = waker.wake();
    }
}
