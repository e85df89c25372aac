//! Writes an object of any size in bounded memory: a small one in one request, and a large one as a
//! multipart upload with several parts in flight.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path as Key;
use object_store::{MultipartId, ObjectStoreExt};

use super::store::{Pending, Store};
use crate::NewFile;

/// The size of the first parts. An object of up to this size takes one request.
const FIRST_PART_BYTES: usize = 8 << 20;
/// The parts' size doubles after this many parts, up to `MAX_DOUBLINGS` times.
const PARTS_PER_SIZE: usize = 1500;
const MAX_DOUBLINGS: usize = 4;
/// S3's limit on the parts of one object. They hold 725 GB.
const MAX_PARTS: usize = 10_000;
const PARTS_IN_FLIGHT: usize = 4;
/// How long dropping an unfinished upload waits for the store to discard the parts.
const ABORT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct NewObject {
    store: Arc<Store>,
    key: Key,
    /// The bytes of the next part.
    buffer: Vec<u8>,
    /// The multipart upload, from its first part until it is complete.
    upload: Option<MultipartId>,
    stored: Vec<PartId>,
    in_flight: VecDeque<Pending<PartId>>,
    /// Set by `sync` and by any failure, so that an object never appears with a part missing.
    has_ended: bool,
}

impl NewObject {
    pub fn new(store: Arc<Store>, key: Key) -> Self {
        let (buffer, stored, in_flight) = Default::default();
        Self { store, key, buffer, upload: None, stored, in_flight, has_ended: false }
    }

    fn next_part(&self) -> usize {
        self.stored.len() + self.in_flight.len()
    }

    fn check_open(&self) -> io::Result<()> {
        if self.has_ended { Err(io::Error::other("the upload has ended")) } else { Ok(()) }
    }

    /// Starts to send the buffer as the next part, and returns the upload's id.
    fn send_part(&mut self) -> io::Result<MultipartId> {
        let index = self.next_part();
        if index == MAX_PARTS {
            return Err(io::Error::new(ErrorKind::InvalidInput, "an object holds at most 725 GB"));
        }
        let upload = match &self.upload {
            Some(upload) => upload.clone(),
            None => {
                let key = self.key.clone();
                let upload =
                    self.store.call(|client| async move { client.create_multipart(&key).await })?;
                self.upload.insert(upload).clone()
            }
        };
        self.wait_for_parts(PARTS_IN_FLIGHT - 1)?;
        let (key, id, part) =
            (self.key.clone(), upload.clone(), mem::take(&mut self.buffer).into());
        let send = |client: object_store::aws::AmazonS3| async move {
            client.put_part(&key, &id, index, part).await
        };
        self.in_flight.push_back(self.store.start(send));
        Ok(upload)
    }

    /// Waits until at most `limit` parts are in flight.
    fn wait_for_parts(&mut self, limit: usize) -> io::Result<()> {
        while self.in_flight.len() > limit
            && let Some(oldest) = self.in_flight.pop_front()
        {
            self.stored.push(self.store.wait(oldest)?);
        }
        Ok(())
    }
}

impl Write for NewObject {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.check_open()?;
        if !bytes.is_empty() && self.buffer.len() == part_bytes(self.next_part()) {
            self.send_part().inspect_err(|_| self.has_ended = true)?;
            self.buffer.reserve_exact(part_bytes(self.next_part()));
        }
        let len = bytes.len().min(part_bytes(self.next_part()) - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for NewObject {
    fn sync(&mut self) -> io::Result<()> {
        self.check_open()?;
        self.has_ended = true;
        let key = self.key.clone();
        if self.upload.is_none() {
            let whole = mem::take(&mut self.buffer).into();
            return self
                .store
                .call(|client| async move { client.put(&key, whole).await.map(drop) });
        }
        let id = self.send_part()?;
        self.wait_for_parts(0)?;
        let parts = mem::take(&mut self.stored);
        self.store
            .call(|client| async move { client.complete_multipart(&key, &id, parts).await })?;
        self.upload = None;
        Ok(())
    }
}

impl Drop for NewObject {
    fn drop(&mut self) {
        self.in_flight.clear();
        if let Some(id) = self.upload.take() {
            let key = self.key.clone();
            let abort =
                self.store.start(|client| async move { client.abort_multipart(&key, &id).await });
            if let Err(cause) = self.store.wait_up_to(abort, ABORT_TIMEOUT) {
                tracing::debug!("cannot discard the unfinished upload of {}: {cause}", self.key);
            }
        }
    }
}

fn part_bytes(index: usize) -> usize {
    FIRST_PART_BYTES << (index / PARTS_PER_SIZE).min(MAX_DOUBLINGS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_parts_together_hold_725_gigabytes() {
        assert_eq!((0..MAX_PARTS).map(part_bytes).sum::<usize>() / 1_000_000_000, 725);
    }
}
