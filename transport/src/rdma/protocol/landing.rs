//! The buffers where a body lands. Pieces are lent out by value, so that nothing can touch bytes
//! that the device is writing, and are joined again as they come back.

use std::mem;

use super::LARGE;
use crate::BufMut;

#[derive(Default)]
pub struct Landing {
    /// Those before `next` hold only what has come back.
    buffers: Vec<BufMut>,
    next: usize,
    /// What was not yet lent of the buffer before `next`.
    rest: BufMut,
    rest_is_large: bool,
}

/// Which buffer a piece is from.
#[derive(Clone, Copy)]
pub struct Home(usize);

impl Landing {
    pub fn new(buffers: Vec<BufMut>) -> Self {
        Self { buffers, ..Self::default() }
    }

    /// Whether the next byte, which must exist, lands in a buffer that is worth registering.
    pub fn next_is_large(&mut self) -> bool {
        self.advance();
        self.rest_is_large
    }

    /// Lends the next bytes, which must exist: at most `limit`, and all from one buffer.
    pub fn lend(&mut self, limit: usize) -> (Home, BufMut) {
        self.advance();
        let piece = if limit < self.rest.len() {
            self.rest.split_to(limit)
        } else {
            mem::take(&mut self.rest)
        };
        (Home(self.next - 1), piece)
    }

    /// Takes pieces back in the order in which they were lent.
    pub fn restore(&mut self, home: Home, piece: BufMut) {
        self.buffers[home.0].join(piece).expect("pieces come back in order");
    }

    /// Fills the next bytes. No piece may be out.
    pub fn copy_in(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (home, mut piece) = self.lend(bytes.len());
            let (front, rest) = bytes.split_at(piece.len());
            piece.copy_from_slice(front);
            self.restore(home, piece);
            bytes = rest;
        }
    }

    /// The buffers as they were given. No piece may be out.
    pub fn into_buffers(mut self) -> Vec<BufMut> {
        if !self.rest.is_empty() {
            let rest = mem::take(&mut self.rest);
            self.restore(Home(self.next - 1), rest);
        }
        self.buffers
    }

    fn advance(&mut self) {
        while self.rest.is_empty() {
            self.rest = mem::take(&mut self.buffers[self.next]);
            self.rest_is_large = self.rest.len() >= LARGE;
            self.next += 1;
        }
    }
}
