//! The sums into which the backward pass adds gradients.

use std::mem;

use super::matrix::{MatrixMut, add};
use super::thread_pool::with_widest_simd;

/// A gradient that layers add to, and that is zeroed lazily. The first user zeroes it, in that
/// user's thread and cache. If the first user writes a matrix product, no zeroing is needed at all.
#[derive(Default)]
pub(super) struct Accumulator<'a> {
    values: &'a mut [f32],
    /// Whether `values` still holds leftovers, which count as zeros.
    is_uninitialized: bool,
}

impl<'a> Accumulator<'a> {
    /// Starts a gradient at zero, whatever `values` holds.
    pub fn uninitialized(values: &'a mut [f32]) -> Self {
        Self { values, is_uninitialized: true }
    }

    /// Starts a gradient at `values`.
    pub fn initialized(values: &'a mut [f32]) -> Self {
        Self { values, is_uninitialized: false }
    }

    /// Whether the gradient is needed. It is not if it would reach no parameter.
    pub(super) fn is_needed(&self) -> bool {
        !self.values.is_empty()
    }

    /// Returns the gradient so far, and zeroes it first if nothing has been added yet.
    pub fn values(&mut self) -> &mut [f32] {
        if mem::take(&mut self.is_uninitialized) {
            self.values.fill(0.0);
        }
        self.values
    }

    /// Adds `parts`, which are `len` values each and together as long as the gradient.
    pub(super) fn add_parts<'p>(&mut self, len: usize, parts: impl Iterator<Item = &'p [f32]>) {
        let is_uninitialized = mem::take(&mut self.is_uninitialized);
        with_widest_simd(
            #[inline(always)]
            || {
                for (sums, part) in self.values.chunks_exact_mut(len).zip(parts) {
                    if is_uninitialized {
                        // Adding to zero differs from copying: it turns -0 into 0.
                        sums.iter_mut().zip(part).for_each(|(sum, value)| *sum = 0.0 + value);
                    } else {
                        add(sums, part);
                    }
                }
            },
        );
    }

    /// Splits the gradient into chunks of `len` values, followed by endless empty ones. The caller
    /// must use every chunk, or it is never zeroed.
    pub(super) fn chunks(&mut self, len: usize) -> impl Iterator<Item = Accumulator<'_>> + Send {
        let is_uninitialized = mem::take(&mut self.is_uninitialized);
        let chunks =
            self.values.chunks_mut(len).map(move |values| Accumulator { values, is_uninitialized });
        chunks.chain(std::iter::repeat_with(Accumulator::default))
    }

    /// Returns the gradient as a matrix of `rows` rows, to which a product is added.
    pub(super) fn as_matrix(&mut self, rows: usize) -> MatrixMut<'_> {
        MatrixMut::new(self.values, rows).adding(!mem::take(&mut self.is_uninitialized))
    }
}
