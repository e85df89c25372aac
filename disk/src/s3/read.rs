//! Reads an object by ranges, all of which come from the content that it had when it was opened.

use std::io;
use std::sync::Arc;

use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectStore};

use super::error;
use super::store::Store;
use crate::StoredFile;

/// The most bytes that one request asks for.
const RANGE_BYTES: usize = 4 << 20;
/// How many ranges one read asks for at once. One connection to Amazon S3 is far slower than a disk.
const PARALLEL_RANGES: usize = 4;

pub struct Object {
    store: Arc<Store>,
    key: Key,
    size: u64,
    e_tag: Option<String>,
}

impl Object {
    pub fn open(store: Arc<Store>, key: Key) -> io::Result<Self> {
        // The answer to HEAD has no body, so it could not tell a missing bucket from a missing object.
        let (own_key, first_byte) = (key.clone(), GetOptions::new().with_range(Some(0..1)));
        let (size, e_tag) = store.call(|client| async move {
            match client.get_opts(&own_key, first_byte).await {
                Ok(object) => {
                    let found = (object.meta.size, object.meta.e_tag.clone());
                    // Reading the body frees the connection for the next request.
                    object.bytes().await.map(|_| found)
                }
                Err(cause) if error::is_past_the_end(&cause) => Ok((0, None)),
                Err(cause) => Err(cause),
            }
        })?;
        Ok(Self { store, key, size, e_tag })
    }
}

impl StoredFile for Object {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, target: &mut [u8], offset: u64) -> io::Result<usize> {
        let left = self.size.saturating_sub(offset);
        let len = left.min(target.len().min(self.request_bytes()) as u64) as usize;
        let mut requests = Vec::new();
        for (index, piece) in target[..len].chunks_mut(RANGE_BYTES).enumerate() {
            let start = offset + (index * RANGE_BYTES) as u64;
            let range = start..start + piece.len() as u64;
            let options =
                GetOptions::new().with_range(Some(range)).with_if_match(self.e_tag.clone());
            let key = self.key.clone();
            let request = self
                .store
                .start(|client| async move { client.get_opts(&key, options).await?.bytes().await });
            requests.push((piece, request));
        }
        for (piece, request) in requests {
            let bytes = self.store.wait(request)?;
            if bytes.len() != piece.len() {
                return Err(io::Error::other("the store sent a range of the wrong length"));
            }
            piece.copy_from_slice(&bytes);
        }
        Ok(len)
    }

    fn request_bytes(&self) -> usize {
        RANGE_BYTES * PARALLEL_RANGES
    }
}
