//! Spreads the bytes of a body over the buffers that the receiver gave for it.

use std::io::IoSliceMut;

use crate::BufMut;

/// The buffers that receive one body, and the position at which the next byte goes.
#[derive(Default)]
pub struct Scatter {
    buffers: Vec<BufMut>,
    /// The index of the buffer that receives the next byte.
    index: usize,
    /// The position of the next byte within that buffer.
    offset: usize,
}

impl Scatter {
    pub fn new(buffers: Vec<BufMut>) -> Self {
        Self { buffers, index: 0, offset: 0 }
    }

    /// The next `len` bytes, in slices that are never empty.
    pub fn upcoming(&mut self, mut len: usize) -> impl Iterator<Item = IoSliceMut<'_>> {
        let mut offset = self.offset;
        let slices = self.buffers[self.index..].iter_mut().map_while(move |buffer| {
            if len == 0 {
                return None;
            }
            let rest = &mut buffer[offset..];
            // Only the first buffer can be partly filled.
            offset = 0;
            let taken = rest.len().min(len);
            len -= taken;
            Some(&mut rest[..taken])
        });
        slices.filter(|slice| !slice.is_empty()).map(IoSliceMut::new)
    }

    /// Moves on by `len` bytes, showing them to `visit`.
    pub fn advance(&mut self, mut len: usize, mut visit: impl FnMut(&mut [u8])) {
        while len > 0 {
            let rest = &mut self.buffers[self.index][self.offset..];
            let taken = rest.len().min(len);
            visit(&mut rest[..taken]);
            len -= taken;
            self.offset += taken;
            if taken == rest.len() {
                self.index += 1;
                self.offset = 0;
            }
        }
    }

    pub fn copy_in(&mut self, mut bytes: &[u8]) {
        self.advance(bytes.len(), |target| {
            let (front, rest) = bytes.split_at(target.len());
            target.copy_from_slice(front);
            bytes = rest;
        });
    }

    pub fn into_buffers(self) -> Vec<BufMut> {
        self.buffers
    }
}
