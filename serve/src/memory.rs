//! Bounds the memory that the bodies of all requests and answers take together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::refusal::Refusal;

/// The bytes that are free for bodies.
#[derive(Clone)]
pub struct MemoryBudget(Arc<AtomicUsize>);

/// A request's or an answer's bytes, which count against a budget until they are dropped.
pub struct CountedBytes {
    bytes: Vec<u8>,
    /// What has been taken from the budget. It is never less than the capacity of `bytes`.
    reserved: usize,
    budget: MemoryBudget,
}

impl MemoryBudget {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(AtomicUsize::new(bytes)))
    }

    pub fn empty_buffer(&self) -> CountedBytes {
        CountedBytes { bytes: Vec::new(), reserved: 0, budget: self.clone() }
    }
}

impl CountedBytes {
    /// Appends to a body that will have at most `max_len` bytes. Memory is taken only as bytes
    /// arrive, so a caller that announces a body and stalls holds none.
    pub fn append(&mut self, bytes: &[u8], max_len: usize) -> Result<(), Refusal> {
        let len = self.bytes.len() + bytes.len();
        if len > self.reserved {
            let capacity = (2 * self.reserved).min(max_len).max(len);
            self.reserve(capacity)?;
            self.bytes.reserve_exact(capacity - self.bytes.len());
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    /// Puts an answer in the place of its request.
    pub fn replace(mut self, bytes: Vec<u8>) -> Result<Self, Refusal> {
        self.reserve(bytes.capacity())?;
        self.bytes = bytes;
        Ok(self)
    }

    /// Takes from the budget or returns to it, so that `total` bytes are reserved.
    fn reserve(&mut self, total: usize) -> Result<(), Refusal> {
        let change = |free: usize| (free + self.reserved).checked_sub(total);
        match self.budget.0.try_update(Ordering::Relaxed, Ordering::Relaxed, change) {
            Ok(_) => self.reserved = total,
            Err(_) => return Err(Refusal::busy("its memory for requests is full")),
        }
        Ok(())
    }
}

impl AsRef<[u8]> for CountedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for CountedBytes {
    fn drop(&mut self) {
        self.budget.0.fetch_add(self.reserved, Ordering::Relaxed);
    }
}
