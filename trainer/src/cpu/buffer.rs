//! Memory for values and gradients.

use std::collections::TryReserveError;
use std::mem;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};

use super::matrix::Target;

const LINE_LEN: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LINE_LEN]);

/// Values that start on a cache line. Its memory only grows, so a steady job allocates none.
#[derive(Clone, Default)]
pub(super) struct Buffer {
    lines: Vec<Line>,
    len: usize,
}

impl Buffer {
    /// Makes sure that `take` will not run out of memory.
    pub fn reserve(&mut self, len: usize) -> Result<(), TryReserveError> {
        self.lines.try_reserve(len.div_ceil(LINE_LEN).saturating_sub(self.lines.len()))
    }

    /// Changes the length. The values are left over from earlier uses.
    pub fn take(&mut self, len: usize) -> &mut [f32] {
        self.lines.resize(len.div_ceil(LINE_LEN).max(self.lines.len()), Line::zeroed());
        self.len = len;
        self
    }

    /// What `take_parts` takes.
    pub fn len_of_parts<const N: usize>(lens: [usize; N]) -> usize {
        lens.iter().map(|len| len.next_multiple_of(LINE_LEN)).sum()
    }

    /// As `take`, in parts that each start on a cache line.
    pub fn take_parts<const N: usize>(&mut self, lens: [usize; N]) -> [&mut [f32]; N] {
        let mut rest = self.take(Self::len_of_parts(lens));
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

/// A gradient that layers add to. It is cleared by its first user, in that user's thread and cache,
/// or not at all if that one writes a product.
#[derive(Default)]
pub(super) struct Sum<'a> {
    values: &'a mut [f32],
    is_blank: bool,
}

impl<'a> Sum<'a> {
    /// Counts as zero, whatever `values` holds.
    pub fn blank(values: &'a mut [f32]) -> Self {
        Self { values, is_blank: true }
    }

    pub fn begun(values: &'a mut [f32]) -> Self {
        Self { values, is_blank: false }
    }

    /// False if no parameter would be changed by it.
    pub(super) fn is_wanted(&self) -> bool {
        !self.values.is_empty()
    }

    pub fn values(&mut self) -> &mut [f32] {
        if mem::take(&mut self.is_blank) {
            self.values.fill(0.0);
        }
        self.values
    }

    /// The caller must use every chunk. Past the end come chunks that are not wanted.
    pub(super) fn chunks(&mut self, len: usize) -> impl Iterator<Item = Sum<'_>> + Send {
        let is_blank = mem::take(&mut self.is_blank);
        let chunks = self.values.chunks_mut(len).map(move |values| Sum { values, is_blank });
        chunks.chain(std::iter::repeat_with(Sum::default))
    }

    /// For a product that has this many rows.
    pub(super) fn target(&mut self, rows: usize) -> Target<'_> {
        Target::new(self.values, rows).adding(!mem::take(&mut self.is_blank))
    }
}
