//! The bounded queue of requests, and the threads that score them in the order of their arrival.
//!
//! Scoring may compute for long or wait for a disk, so it never runs on a thread that serves sockets.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};

use outrigger_cluster::{Failure, threads};
use outrigger_trainer::RecordScorer;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::answer::Scoring;
use crate::memory::CountedBytes;
use crate::metrics::Metrics;
use crate::options::Options;
use crate::refusal::Refusal;
use crate::snapshot::Snapshot;

/// The way to the scoring threads, which end after it is dropped.
pub struct Queue {
    tasks: Sender<Task>,
    /// A permit for each request that may wait.
    places: Arc<Semaphore>,
    metrics: Arc<Metrics>,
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
    tasks: Mutex<Receiver<Task>>,
    options: Options,
    metrics: Arc<Metrics>,
}

impl Queue {
    pub fn start(options: &Options, metrics: &Arc<Metrics>) -> Result<Self, Failure> {
        let (tasks, receiver) = mpsc::channel();
        let workers = Arc::new(Workers {
            tasks: Mutex::new(receiver),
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
        Ok(Self { tasks, places: Arc::new(Semaphore::new(places)), metrics: metrics.clone() })
    }

    /// Gives the answer to a request's body, or refuses at once if the queue is full. If the future
    /// is dropped, the request is not scored any further.
    pub async fn score(
        &self,
        snapshot: Arc<Snapshot>,
        body: CountedBytes,
    ) -> Result<CountedBytes, Refusal> {
        let place = self.places.clone().try_acquire_owned();
        let place = Some(place.map_err(|_| Refusal::busy("its queue is full"))?);
        let (reply, answer) = oneshot::channel();
        self.metrics.queued.inc();
        // If no thread takes the task, its `reply` is dropped, which is reported below.
        let _ = self.tasks.send(Task { snapshot, body, reply, place });
        answer.await.map_err(|_| Refusal::internal("scoring failed; see the server's log"))?
    }
}

impl Workers {
    fn run(&self) {
        let mut next = self.next_task();
        while let Some(task) = next {
            next = self.score_with_one_snapshot(task);
        }
    }

    /// Returns `None` once the queue has been dropped.
    fn next_task(&self) -> Option<Task> {
        let mut task = self.tasks.lock().unwrap_or_else(PoisonError::into_inner).recv().ok()?;
        task.place.take();
        self.metrics.queued.dec();
        Some(task)
    }

    /// Scores `task` and those after it with one scorer, whose buffers are reused. Returns the first
    /// task that needs another scorer.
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
