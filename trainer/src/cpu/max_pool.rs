//! Max pooling. If several values of a window are the largest, the first gets the gradient, as in
//! PyTorch.

use std::ops::Range;

use super::thread_pool::with_widest_simd;
use super::{BackwardContext, Layer, LayerContext};
use crate::model::MaxPool;

/// The cost of comparing one value.
const COMPARE_COST: usize = 16;

impl MaxPool {
    /// Calls `visit` for each pixel of each window of an image, with the pixel's range in the input
    /// and the window's range in the output.
    #[inline(always)]
    fn for_each_pixel(&self, mut visit: impl FnMut(Range<usize>, Range<usize>)) {
        let Self { from, to, size, stride, .. } = *self;
        let channels = |pixel: usize| pixel * from.channels..(pixel + 1) * from.channels;
        let window = |index: usize, side: usize| index * stride..side.min(index * stride + size);
        for row in 0..to.height {
            for column in 0..to.width {
                for y in window(row, from.height) {
                    for x in window(column, from.width) {
                        visit(channels(y * from.width + x), channels(row * to.width + column));
                    }
                }
            }
        }
    }
}

impl Layer for MaxPool {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        let cost = output.len() * self.size * self.size * COMPARE_COST;
        let images = ctx.node_outputs[self.input].chunks_exact(self.from.len());
        ctx.threads.run_tasks(
            cost,
            images.zip(output.chunks_exact_mut(self.to.len())),
            |(input, output), _| {
                output.fill(f32::NEG_INFINITY);
                with_widest_simd(
                    #[inline(always)]
                    || {
                        self.for_each_pixel(
                            #[inline(always)]
                            |pixel, pooled| keep_larger(&mut output[pooled], &input[pixel]),
                        )
                    },
                );
            },
        );
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let (from, to) = (self.from.len(), self.to.len());
        let inputs = ctx.node_outputs[self.input]
            .chunks_exact(from)
            .zip(back.node_gradients[self.input].chunks(from));
        let outputs = back.output.chunks_exact(to).zip(back.gradient.chunks_exact_mut(to));
        let cost = back.output.len() * self.size * self.size * COMPARE_COST;
        ctx.threads.run_tasks(
            cost,
            inputs.zip(outputs),
            |((input, mut sum), (output, gradient)), _| {
                let sum = sum.values();
                with_widest_simd(
                    #[inline(always)]
                    || {
                        self.for_each_pixel(
                            #[inline(always)]
                            |pixel, pooled| {
                                let (largest, gradient) =
                                    (&output[pooled.clone()], &mut gradient[pooled]);
                                pass_to_first_equal(
                                    largest,
                                    gradient,
                                    &input[pixel.clone()],
                                    &mut sum[pixel],
                                );
                            },
                        )
                    },
                );
            },
        );
    }
}

/// Raises each of `largest` to the matching one of `values`. A NaN counts as the largest, so that
/// the check for non-finite gradients sees it.
#[inline(always)]
pub(super) fn keep_larger(largest: &mut [f32], values: &[f32]) {
    in_blocks(largest.len(), |block| {
        for (largest, &value) in largest[block.clone()].iter_mut().zip(&values[block]) {
            *largest = if (value > *largest) | value.is_nan() { value } else { *largest };
        }
    });
}

/// Wherever `values` equals `largest`, adds `gradient` to `sum` and zeroes `gradient`, so that a
/// later equal value gets nothing.
#[inline(always)]
pub(super) fn pass_to_first_equal(
    largest: &[f32],
    gradient: &mut [f32],
    values: &[f32],
    sum: &mut [f32],
) {
    in_blocks(largest.len(), |block| {
        let sources = largest[block.clone()].iter().zip(&mut gradient[block.clone()]);
        for ((largest, gradient), (value, sum)) in
            sources.zip(values[block.clone()].iter().zip(&mut sum[block]))
        {
            let moved = if value == largest { *gradient } else { 0.0 };
            *sum += moved;
            *gradient -= moved;
        }
    });
}

/// Visits `0..len` in blocks of a constant length. A loop of unknown length would leave the 16 or
/// 32 channels of a small network to scalar code.
#[inline(always)]
fn in_blocks(len: usize, mut visit: impl FnMut(Range<usize>)) {
    const BLOCK: usize = 16;
    (0..len / BLOCK).for_each(|block| visit(block * BLOCK..block * BLOCK + BLOCK));
    visit(len - len % BLOCK..len);
}
