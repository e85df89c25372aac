//! A shard's disk thread.

use std::panic;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mio::Waker;

use super::watched_files::CallClock;
use crate::Error;
use crate::checkpoint::{CheckpointFolder, DiskDone, DiskTask};
use crate::store::Allocator;

/// How often `DiskThread::finish` looks whether the thread hangs.
const HANG_CHECK_PERIOD: Duration = Duration::from_millis(50);

/// The thread that carries out one shard's disk tasks, in order.
pub struct DiskThread {
    tasks: Sender<DiskTask>,
    results: Receiver<Result<DiskDone, Error>>,
    clock: CallClock,
    thread: JoinHandle<()>,
}

impl DiskThread {
    /// `clock` times the files of `folder`. The thread wakes `waker` after each task.
    pub fn start(
        mut folder: CheckpointFolder,
        clock: CallClock,
        allocator: Allocator,
        waker: Arc<Waker>,
    ) -> Result<Self, Error> {
        let (tasks, queued_tasks) = mpsc::channel();
        let (result_sender, results) = mpsc::channel();
        let span = tracing::Span::current();
        let work = move || {
            let _span = span.enter();
            let mut has_failed = false;
            for task in queued_tasks {
                // After a failed append, a later task would complete a checkpoint that lacks rows.
                if has_failed {
                    continue;
                }
                let result = folder.perform(task, &allocator);
                has_failed = result.is_err();
                // Both fail only if the shard's thread has stopped listening.
                let _ = result_sender.send(result);
                let _ = waker.wake();
            }
        };
        let thread = thread::Builder::new().name("disk".into()).spawn(work);
        Ok(Self { tasks, results, clock, thread: thread.map_err(Error::system("start a thread"))? })
    }

    pub fn submit(&self, task: DiskTask) {
        // This fails only if the thread has panicked, which `try_result` reports.
        let _ = self.tasks.send(task);
    }

    /// The next task's result. `Disconnected` means that the thread has panicked.
    pub fn try_result(&self) -> Result<Result<DiskDone, Error>, TryRecvError> {
        self.results.try_recv()
    }

    pub fn call_start(&self) -> Option<Instant> {
        self.clock.call_start()
    }

    /// Waits for the thread to finish its tasks, and passes its panic on. Once one file-system call
    /// has taken `timeout()`, the thread is left behind, and it keeps the folder locked.
    pub fn finish(self, timeout: impl Fn() -> Duration) {
        let Self { tasks, results, clock, thread } = self;
        drop(tasks);
        loop {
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
