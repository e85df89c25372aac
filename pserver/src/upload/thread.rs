//! The thread that uploads one shard's checkpoints, and repeats each upload until it succeeds.

use std::io::{self, ErrorKind};
use std::path::{self, Path};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::shard_store::ShardStore;
use super::writer::{ShardWriter, Upload, UploadError};
use crate::Error;
use crate::checkpoint::names::FileName;
use crate::generation::Generation;

/// The pause after a failed attempt.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long an exiting shard waits for the store to take its last deletions and its lease.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// What has become of an upload. An upload that a later one has replaced has no final event.
pub enum UploadEvent {
    /// The store holds this version of the shard, in this generation.
    Stored(Generation, u64),
    /// An attempt has failed for this cause, and will be repeated.
    Retrying(String),
    /// The upload was given up, since this file on the shard's disk seems to be damaged.
    Damaged { version: u64, file: FileName },
    /// No upload can succeed, so the job must end.
    Failed(Error),
}

/// The shard's handle to the thread.
pub struct Uploader {
    queue: UploadQueue,
    events: Receiver<UploadEvent>,
    store: Arc<ShardStore>,
}

/// Passes uploads to the thread. Of those that have not begun, only the newest is carried out.
#[derive(Clone)]
pub struct UploadQueue(Sender<UploadCommand>);

/// What a shard asks of the thread.
pub enum UploadCommand {
    Upload(Upload),
    Exit,
}

/// The thread's own state.
struct Worker<W> {
    writer: ShardWriter,
    store: Arc<ShardStore>,
    commands: Receiver<UploadCommand>,
    events: Sender<UploadEvent>,
    wake: W,
}

impl Uploader {
    /// `folder` is the shard's own, which this process has locked. The thread calls `wake` after each event.
    pub fn start(
        store: Arc<ShardStore>,
        folder: &Path,
        wake: impl Fn() + Send + 'static,
    ) -> Result<Self, Error> {
        let ((queue, commands), (event_sender, events)) = (UploadQueue::new(), mpsc::channel());
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let folder = path::absolute(folder).map_err(Error::disk("find", folder))?;
        let location = format!("{host}:{}", folder.display());
        let writer = ShardWriter::new(store.clone(), location);
        let worker = Worker { writer, store: store.clone(), commands, events: event_sender, wake };
        let span = tracing::Span::current();
        let builder = thread::Builder::new().name("upload".into());
        builder
            .spawn(move || span.in_scope(|| worker.run()))
            .map_err(Error::system("start a thread"))?;
        Ok(Self { queue, events, store })
    }

    pub fn queue(&self) -> UploadQueue {
        self.queue.clone()
    }

    /// The next event. A thread that has panicked gives `Failed`.
    pub fn poll_event(&self) -> Option<UploadEvent> {
        match self.events.try_recv() {
            Ok(event) => Some(event),
            Err(mpsc::TryRecvError::Empty) => None,
            Err(mpsc::TryRecvError::Disconnected) => {
                let cause = io::Error::other("the uploader met a bug of its own");
                Some(UploadEvent::Failed(Error::disk("upload to", self.store.url())(cause)))
            }
        }
    }

    /// Cancels any upload, and any wait of the disk thread for the store. Then gives the thread a
    /// moment to release the lease.
    pub fn finish(self) {
        self.store.policy.stop.store(true, Ordering::Relaxed);
        let _ = self.queue.0.send(UploadCommand::Exit);
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while self.events.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok() {
        }
    }
}

impl UploadQueue {
    /// A queue, and the end from which the thread takes its commands.
    pub fn new() -> (Self, Receiver<UploadCommand>) {
        let (sender, commands) = mpsc::channel();
        (Self(sender), commands)
    }

    pub fn submit(&self, upload: Upload) {
        // This fails only if the thread has ended, which `poll_event` reports.
        let _ = self.0.send(UploadCommand::Upload(upload));
    }
}

impl<W: Fn()> Worker<W> {
    fn run(mut self) {
        let (mut next, mut has_stored_last) = (None, false);
        while let Some(first) = next.take().or_else(|| self.commands.recv().ok()) {
            let UploadCommand::Upload(upload) = self.commands.try_iter().last().unwrap_or(first)
            else {
                break;
            };
            match self.upload(&upload) {
                Ok(event) => {
                    has_stored_last |= upload.is_last && matches!(event, UploadEvent::Stored(..));
                    self.report(event);
                }
                Err(command) => next = Some(command),
            }
        }
        // By now the other shards have stored the last version too, which makes another obsolete.
        if has_stored_last {
            self.prune();
        }
        if let Err(cause) = self.writer.release_lease() {
            tracing::debug!("cannot release the lease in {:?}: {cause}", self.store.url());
        }
    }

    /// Repeats an upload until it has a final event. If a command comes after a failed attempt, that
    /// is returned instead.
    ///
    /// Only the last version has a deadline, since nothing waits for any other.
    fn upload(&mut self, upload: &Upload) -> Result<UploadEvent, UploadCommand> {
        let (mut last_progress, mut stored_files) = (Instant::now(), self.writer.stored_files);
        loop {
            let mut cause = match self.writer.upload(upload) {
                Ok(()) => {
                    self.prune();
                    return Ok(UploadEvent::Stored(upload.identity.generation, upload.version));
                }
                Err(UploadError::Damaged(file)) => {
                    return Ok(UploadEvent::Damaged { version: upload.version, file });
                }
                Err(UploadError::Store(cause)) => cause,
            };
            if self.writer.stored_files > stored_files {
                (last_progress, stored_files) = (Instant::now(), self.writer.stored_files);
            }
            let timeout = self.store.policy.timeout;
            let is_permanent =
                matches!(cause.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidInput);
            let is_overdue = upload.is_last && last_progress.elapsed() >= timeout;
            if is_overdue && !is_permanent {
                cause = io::Error::new(ErrorKind::TimedOut, format!("{cause}, for {timeout:?}"));
            }
            if is_overdue || is_permanent {
                return Ok(UploadEvent::Failed(Error::disk("upload to", self.store.url())(cause)));
            }
            self.report(UploadEvent::Retrying(cause.to_string()));
            match self.commands.recv_timeout(RETRY_PAUSE) {
                Ok(command) => return Err(command),
                Err(RecvTimeoutError::Disconnected) => return Err(UploadCommand::Exit),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }

    /// A failure leaves only unneeded objects, which the next call deletes.
    fn prune(&mut self) {
        if let Err(cause) = self.writer.prune() {
            tracing::warn!("cannot delete old checkpoints in {:?}: {cause}", self.store.url());
        }
    }

    fn report(&self, event: UploadEvent) {
        // This fails only if the shard has ended.
        let _ = self.events.send(event);
        (self.wake)();
    }
}
