//! Produces chunks of data on a thread of its own, while the caller works on the chunks before.

use std::mem;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use crate::error::{Error, Result};

const QUEUED_CHUNKS: usize = 4;

/// The receiving end. Dropping it ends the thread.
pub(super) struct Prefetcher<T> {
    filled: Receiver<Result<Option<T>>>,
    used: SyncSender<T>,
    pub chunk: T,
}

/// The sending end.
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
        let run = move || drop(producer.filled.send(produce(&producer).map(|()| None)));
        let spawned = thread::Builder::new().name("prefetch".into()).spawn(run);
        spawned.map_err(|cause| Error::Threads { cause: cause.to_string() })?;
        Ok(Self { filled, used, chunk: T::default() })
    }

    /// Moves to the next chunk. Do not call it again after false, which is the end, or an error.
    pub fn advance(&mut self) -> Result<bool> {
        let next = self.filled.recv().expect("the thread says how it ended")?;
        let Some(next) = next else { return Ok(false) };
        let _ = self.used.try_send(mem::replace(&mut self.chunk, next));
        Ok(true)
    }
}

impl<T: Default> Producer<T> {
    /// A chunk to fill. It may still hold what it held before, so that its memory is used again.
    pub fn spare(&self) -> T {
        self.used.try_recv().unwrap_or_default()
    }

    /// Returns false if the receiver has gone.
    pub fn send(&self, chunk: T) -> bool {
        self.filled.send(Ok(Some(chunk))).is_ok()
    }
}
