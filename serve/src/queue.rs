//! The bounded queue of requests, and the threads that score them in the order of their arrival.
//!
//! Scoring may compute for long or wait for a disk, so it never runs on a thread that serves sockets.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use outrigger_cluster::{Failure, threads};
use outrigger_trainer::RecordScorer;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::answer::Scoring;
use crate::memory::CountedBytes;
use crate::metrics::Metrics;
use crate::options::Options;
use crate::refusal::Refusal;
use crate::snapshot::Snapshot;

/// A thread that has had no request for this long lets go of its snapshot, which may be outdated.
const KEEP_SNAPSHOT: Duration = Duration::from_millis(200);

/// The way to the scoring threads, which run until the process ends.
pub struct Queue {
    workers: Arc<Workers>,
    /// A permit for each request that may wait.
    places: Arc<Semaphore>,
}

/// One request, with the model that is to score it.
struct Task {
    snapshot: Arc<Snapshot>,
    body: CountedBytes,
    reply: oneshot::Sender<Result<CountedBytes, Refusal>>,
    /// The request's place in the queue, until a thread takes the request.
    place: Option<OwnedSemaphorePermit>,
}

/// What the scoring threads share.
struct Workers {
    tasks: Mutex<VecDeque<Task>>,
    task_added: Condvar,
    options: Options,
    metrics: Arc<Metrics>,
}

impl Queue {
    pub fn start(options: &Options, metrics: &Arc<Metrics>) -> Result<Self, Failure> {
        let workers = Arc::new(Workers {
            tasks: Mutex::default(),
            task_added: Condvar::new(),
            options: options.clone(),
            metrics: metrics.clone(),
        });
        for _ in 0..options.threads.get() {
            let workers = workers.clone();
            // A bug then costs one request, and not one of the threads.
            threads::spawn("scoring", move || {
                while panic::catch_unwind(AssertUnwindSafe(|| workers.run())).is_err() {}
            })?;
        }
        let places = options.limits.max_queue.get().min(Semaphore::MAX_PERMITS);
        Ok(Self { workers, places: Arc::new(Semaphore::new(places)) })
    }

    /// Takes a place for one request. Returns `None` if the queue is full.
    pub fn free_place(&self) -> Option<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_owned().ok()
    }

    /// Gives the answer to a request's body. If the future is dropped, the request is not scored
    /// any further.
    pub async fn score(
        &self,
        place: OwnedSemaphorePermit,
        snapshot: Arc<Snapshot>,
        body: CountedBytes,
    ) -> Result<CountedBytes, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.workers.metrics.queued.inc();
        self.workers.tasks().push_back(Task { snapshot, body, reply, place: Some(place) });
        self.workers.task_added.notify_one();
        answer.await.map_err(|_| Refusal::internal("scoring failed; see the server's log"))?
    }
}

impl Workers {
    fn run(&self) {
        let mut next = None;
        loop {
            next = match next {
                Some(task) => self.score_with_one_snapshot(task),
                None => self.next_task(),
            };
        }
    }

    fn tasks(&self) -> MutexGuard<'_, VecDeque<Task>> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns `None` if no task comes within [`KEEP_SNAPSHOT`].
    fn next_task(&self) -> Option<Task> {
        let waited = self
            .task_added
            .wait_timeout_while(self.tasks(), KEEP_SNAPSHOT, |tasks| tasks.is_empty());
        let mut task = waited.unwrap_or_else(PoisonError::into_inner).0.pop_front()?;
        task.place.take();
        self.metrics.queued.dec();
        Some(task)
    }

    /// Scores `task` and those after it with one scorer, whose buffers are reused. Returns the first
    /// task that needs another scorer, or `None` after a pause.
    fn score_with_one_snapshot(&self, mut task: Task) -> Option<Task> {
        let snapshot = task.snapshot.clone();
        let mut scorer = match RecordScorer::new(&snapshot.predictor) {
            Ok(scorer) => scorer,
            Err(error) => {
                let _ = task.reply.send(Err(Refusal::internal(error)));
                return self.next_task();
            }
        };
        let mut unseen = self.metrics.unseen_reporter(scorer.unseen());
        while Arc::ptr_eq(&task.snapshot, &snapshot) {
            let Task { body, reply, .. } = task;
            let scored = Scoring::new(&snapshot, &mut scorer, &self.options, &|| reply.is_closed())
                .run(body.as_ref());
            // This is checked after the rows have been read, so that no write can come in between.
            let scored =
                if snapshot.is_overwritten() { Err(Refusal::overwritten()) } else { scored };
            let answer = scored.and_then(|answer| Ok((body.replace(answer.body)?, answer.records)));
            match answer {
                Ok((_, records)) => {
                    self.metrics.records.inc_by(records as u64);
                    unseen.report(scorer.unseen());
                }
                Err(_) => unseen.skip(scorer.unseen()),
            }
            let _ = reply.send(answer.map(|(body, _)| body));
            task = self.next_task()?;
        }
        Some(task)
    }
}
