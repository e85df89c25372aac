//! Produces chunks of data on a thread of its own, while the caller works on the chunks before.

use std::mem;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use crate::error::{Error, Result};

const QUEUED_CHUNKS: usize = 4;

/// Receives the chunks that a background thread produces. Dropping the prefetcher ends the thread.
pub(super) struct Prefetcher<T> {
    /// The chunks that the thread has produced, and then `None` or the thread's error.
    full_chunks: Receiver<Result<Option<T>>>,
    /// Returns finished chunks to the thread, which reuses their memory.
    spare_chunks: SyncSender<T>,
    /// The current chunk.
    pub chunk: T,
}

/// The background thread's end of a [`Prefetcher`].
pub(super) struct Producer<T> {
    full_chunks: SyncSender<Result<Option<T>>>,
    spare_chunks: Receiver<T>,
}

impl<T: Default + Send + 'static> Prefetcher<T> {
    /// An error from `produce` reaches the caller after the chunks that were sent before it.
    pub fn spawn(
        produce: impl FnOnce(&Producer<T>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (full_sender, full_chunks) = mpsc::sync_channel(QUEUED_CHUNKS);
        let (spare_chunks, spare_receiver) = mpsc::sync_channel(QUEUED_CHUNKS + 2);
        let producer = Producer { full_chunks: full_sender, spare_chunks: spare_receiver };
        let run = move || {
            let outcome = produce(&producer).map(|()| None);
            // Sending fails only if the receiver is gone, and then nobody needs the outcome.
            let _ = producer.full_chunks.send(outcome);
        };
        let spawned = thread::Builder::new().name("prefetch".into()).spawn(run);
        spawned.map_err(|cause| Error::Threads { cause: cause.to_string() })?;
        Ok(Self { full_chunks, spare_chunks, chunk: T::default() })
    }

    /// Moves to the next chunk, or returns false at the end. Do not call it again after the end or
    /// an error.
    pub fn advance(&mut self) -> Result<bool> {
        let next = self.full_chunks.recv().expect("the thread says how it ended")?;
        let Some(next) = next else { return Ok(false) };
        let finished = mem::replace(&mut self.chunk, next);
        // The producer reuses the chunk's memory, unless it has enough spare chunks or has ended.
        let _ = self.spare_chunks.try_send(finished);
        Ok(true)
    }
}

impl<T: Default> Producer<T> {
    /// Returns a chunk to fill. A reused chunk still holds its old content.
    pub fn spare(&self) -> T {
        self.spare_chunks.try_recv().unwrap_or_default()
    }

    /// Returns false if the receiver has gone.
    pub fn send(&self, chunk: T) -> bool {
        self.full_chunks.send(Ok(Some(chunk))).is_ok()
    }
}
