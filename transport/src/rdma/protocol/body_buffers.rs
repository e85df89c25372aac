//! The buffers that receive a body. Pieces are lent out by value, so that nothing can touch
//! bytes that the device is writing, and are joined again as they come back.

use std::mem;

use super::MIN_REGISTERED_LEN;
use crate::BufMut;

/// The buffers that the receiver gave for one body, from which pieces are lent in order.
#[derive(Default)]
pub struct BodyBuffers {
    /// The buffers before `next` hold only the pieces that have come back.
    buffers: Vec<BufMut>,
    /// The index of the first buffer of which nothing has been lent.
    next: usize,
    /// The part of the buffer before `next` that has not been lent yet.
    rest: BufMut,
    /// Whether the buffer that `rest` is from is long enough to be registered.
    rest_is_large: bool,
}

/// Says from which of the [`BodyBuffers`] a piece was lent.
#[derive(Clone, Copy)]
pub struct BufferIndex(usize);

impl BodyBuffers {
    pub fn new(buffers: Vec<BufMut>) -> Self {
        Self { buffers, ..Self::default() }
    }

    /// Whether the next byte, which must exist, goes to a buffer that is worth registering.
    pub fn next_is_large(&mut self) -> bool {
        self.advance();
        self.rest_is_large
    }

    /// Lends the next bytes, which must exist: at most `limit`, and all from one buffer.
    pub fn lend(&mut self, limit: usize) -> (BufferIndex, BufMut) {
        self.advance();
        let piece = if limit < self.rest.len() {
            self.rest.split_to(limit)
        } else {
            mem::take(&mut self.rest)
        };
        (BufferIndex(self.next - 1), piece)
    }

    /// Takes pieces back in the order in which they were lent.
    pub fn restore(&mut self, index: BufferIndex, piece: BufMut) {
        self.buffers[index.0].join(piece).expect("pieces come back in order");
    }

    /// The buffers as they were given. Every lent piece must have come back.
    pub fn into_buffers(mut self) -> Vec<BufMut> {
        if !self.rest.is_empty() {
            let rest = mem::take(&mut self.rest);
            self.restore(BufferIndex(self.next - 1), rest);
        }
        self.buffers
    }

    /// Moves on to the next buffer that is not empty, if `rest` is used up.
    fn advance(&mut self) {
        while self.rest.is_empty() {
            self.rest = mem::take(&mut self.buffers[self.next]);
            self.rest_is_large = self.rest.len() >= MIN_REGISTERED_LEN;
            self.next += 1;
        }
    }
}
