//! Produces chunks of data on a thread of its own, while the caller works on the chunks before.

use std::mem;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use crate::error::{Error, Result};

const QUEUED_CHUNKS: usize = 4;

/// Receives the chunks that a background thread produces. Dropping the prefetcher ends the thread.
pub(super) struct Prefetcher<T> {
    filled: Receiver<Result<Option<T>>>,
    used: SyncSender<T>,
    /// The current chunk.
    pub chunk: T,
}

/// The background thread's end of a [`Prefetcher`].
pub(super) struct Producer<T> {
    filled: SyncSender<Result<Option<T>>>,
    used: Receiver<T>,
}

impl<T: Default + Send + 'static> Prefetcher<T> {
    /// An error from `produce` reaches the caller after the chunks that were sent before it.
    pub fn spawn(
        produce: impl FnOnce(&Producer<T>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (fill, filled) = mpsc::sync_channel(QUEUED_CHUNKS);
        let (used, reuse) = mpsc::sync_channel(QUEUED_CHUNKS + 2);
        let producer = Producer { filled: fill, used: reuse };
        let run = move || {
            let ending = produce(&producer).map(|()| None);
            // Sending fails only if the receiver is gone, and then nobody needs the outcome.
            let _ = producer.filled.send(ending);
        };
        let spawned = thread::Builder::new().name("prefetch".into()).spawn(run);
        spawned.map_err(|cause| Error::Threads { cause: cause.to_string() })?;
        Ok(Self { filled, used, chunk: T::default() })
    }

    /// Moves to the next chunk, or returns false at the end. Do not call it again after the end or
    /// an error.
    pub fn advance(&mut self) -> Result<bool> {
        let next = self.filled.recv().expect("the thread says how it ended")?;
        let Some(next) = next else { return Ok(false) };
        let finished = mem::replace(&mut self.chunk, next);
        // The producer reuses the chunk's memory, unless it has enough spare chunks or has ended.
        let _ = self.used.try_send(finished);
        Ok(true)
    }
}

impl<T: Default> Producer<T> {
    /// Returns a chunk to fill. A reused chunk still holds its old content.
    pub fn spare(&self) -> T {
        self.used.try_recv().unwrap_or_default()
    }

    /// Returns false if the receiver has gone.
    pub fn send(&self, chunk: T) -> bool {
        self.filled.send(Ok(Some(chunk))).is_ok()
    }
}
