//! Runs one shard: connects its state machine to a port, a disk thread and the clock.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use outrigger_transport::{Disconnect, Event, Poller, Pool, Server};

use super::Outcome;
use crate::Error;
use crate::checkpoint::{DiskDone, DiskTask, Folder};
use crate::shard::{Action, Shard};

/// How long an ended shard stays to tell its trainers, at most.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// A shard that has its port and its folder, and does not serve yet.
pub struct BoundShard {
    pub server: Server,
    pub poller: Poller,
    pub folder: Folder,
    pub patience: Duration,
}

struct Driver {
    shard: Shard,
    server: Server,
    poller: Poller,
    tasks: Sender<DiskTask>,
    results: Receiver<Result<DiskDone, Error>>,
    exit: Option<(Result<(), Error>, Instant)>,
}

impl BoundShard {
    pub fn run(self, stop: &AtomicBool) -> Result<Outcome, Error> {
        let Self { server, poller, folder, patience } = self;
        let pool = Pool::new();
        let shard =
            Shard::new(folder.path().display().to_string(), patience, pool.clone(), Instant::now());
        let ((tasks, queued), (finished, results)) = (mpsc::channel(), mpsc::channel());
        let (waker, span) = (poller.waker(), tracing::Span::current());
        let work_on_disk = move || {
            let _span = span.enter();
            for task in queued {
                let _ = finished.send(folder.perform(task, &pool));
                let _ = waker.wake();
            }
        };
        thread::scope(|scope| {
            let disk = thread::Builder::new().name("disk".into()).spawn_scoped(scope, work_on_disk);
            disk.map_err(Error::system("start a thread"))?;
            Driver { shard, server, poller, tasks, results, exit: None }.run(stop)
        })
    }
}

impl Driver {
    fn run(mut self, stop: &AtomicBool) -> Result<Outcome, Error> {
        loop {
            let now = Instant::now();
            let turned = self.turn(now);
            let is_stopping = stop.load(Ordering::Relaxed);
            let is_over = |(_, until): &mut (_, Instant)| {
                is_stopping || self.server.is_empty() || now >= *until
            };
            if let Some((result, _)) = self.exit.take_if(is_over) {
                return result.map(|()| Outcome::Finished);
            }
            if is_stopping {
                return Ok(Outcome::Stopped);
            }
            turned?;
            let until = if self.shard.has_work() {
                now
            } else {
                self.server.wake_at(now).min(self.shard.wake_at())
            };
            self.poller
                .wait(Some(until), |token, readiness| self.server.notify(token, readiness))?;
        }
    }

    fn turn(&mut self, now: Instant) -> Result<(), Error> {
        while let Ok(result) = self.results.try_recv() {
            self.shard.handle_disk(result?, now);
        }
        self.exchange(now);
        self.shard.handle_timeout(now);
        if self.shard.has_work() {
            self.shard.work(now);
        }
        self.exchange(now);
        Ok(())
    }

    /// Moves actions out and events in, until the server has no more.
    fn exchange(&mut self, now: Instant) {
        loop {
            while let Some(action) = self.shard.poll_action() {
                self.perform(action, now);
            }
            let Some((id, event)) = self.server.poll(now) else { return };
            self.shard.handle_event(id, event, now);
        }
    }

    fn perform(&mut self, action: Action, now: Instant) {
        match action {
            Action::Land(id, buffers) => self.server.land(id, buffers),
            Action::Send(id, message) => {
                if self.server.send(id, message).is_err() {
                    self.server.close(id);
                    let cause = Disconnect::Dropped("it does not read its answers");
                    self.shard.handle_event(id, Event::Lost { cause, unfilled: Vec::new() }, now);
                }
            }
            Action::Close(id) => self.server.close(id),
            Action::CloseGently(id) => self.server.close_gently(id, now),
            Action::Disk(task) => drop(self.tasks.send(task)),
            Action::Exit(result) => self.exit = Some((result, now + LAST_WORDS)),
        }
    }
}
