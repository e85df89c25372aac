//! Memory for values and gradients.

use std::collections::TryReserveError;
use std::mem;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};

/// The number of `f32` values in a cache line.
const LINE_LEN: usize = 16;

/// One cache line of values, which gives a [`Buffer`] its alignment.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; LINE_LEN]);

/// A reusable array of `f32` that starts on a cache line. Its memory only grows, so a steady job
/// allocates none.
#[derive(Clone, Default)]
pub(super) struct Buffer {
    lines: Vec<CacheLine>,
    len: usize,
}

impl Buffer {
    /// Allocates ahead, so that resizing to `len` cannot run out of memory.
    pub fn reserve(&mut self, len: usize) -> Result<(), TryReserveError> {
        self.lines.try_reserve(len.div_ceil(LINE_LEN).saturating_sub(self.lines.len()))
    }

    /// Sets the length, and returns the values, which are left over from earlier uses.
    pub fn resize(&mut self, len: usize) -> &mut [f32] {
        self.lines.resize(len.div_ceil(LINE_LEN).max(self.lines.len()), CacheLine::zeroed());
        self.len = len;
        self
    }

    /// The total length that `resize_into_parts` needs for parts of these lengths.
    pub fn len_of_parts<const N: usize>(lens: [usize; N]) -> usize {
        lens.iter().map(|len| len.next_multiple_of(LINE_LEN)).sum()
    }

    /// Like `resize`, but returns several parts, each of which starts on a cache line.
    pub fn resize_into_parts<const N: usize>(&mut self, lens: [usize; N]) -> [&mut [f32]; N] {
        let mut rest = self.resize(Self::len_of_parts(lens));
        lens.map(|len| {
            let part;
            (part, rest) = mem::take(&mut rest).split_at_mut(len.next_multiple_of(LINE_LEN));
            &mut part[..len]
        })
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}
