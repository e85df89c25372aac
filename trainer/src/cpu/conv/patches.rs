//! Convolution as a matrix product (im2col). Each window is copied into a row, called a patch. Only
//! as many patches as fit the cache are made at a time.

use std::ops::Range;

use super::{ConvAlgorithm, ConvGradients, reserve};
use crate::cpu::accumulator::Accumulator;
use crate::cpu::buffer::Buffer;
use crate::cpu::matrix::{Matrix, MatrixMut, add, add_rows};
use crate::cpu::thread_pool::{ThreadPool, with_widest_simd};
use crate::error::Result;
use crate::model::Conv;

/// One matrix product takes this many values of patches, which is 512 KiB.
const VALUES_PER_PRODUCT: usize = 1 << 17;
/// A product of fewer patches would be slow, so large patches may exceed [`VALUES_PER_PRODUCT`].
const MIN_PATCHES_PER_PRODUCT: usize = 128;
/// The batch is cut into this many shares. Each share sums the weights' gradient separately.
const SHARES: usize = 16;

/// The im2col algorithm, which takes convolutions of any shape.
pub(super) struct Patches {
    conv: Conv,
    /// For each share of the batch, the gradient of the taps followed by the gradient of the bias.
    share_gradients: Buffer,
}

impl Patches {
    pub fn new(conv: Conv) -> Self {
        Self { conv, share_gradients: Buffer::default() }
    }
}

impl Conv {
    fn patch_len(&self) -> usize {
        self.size * self.size * self.from.channels
    }

    fn patches_per_product(&self) -> usize {
        (VALUES_PER_PRODUCT / self.patch_len()).max(MIN_PATCHES_PER_PRODUCT)
    }

    /// Calls `visit` for each contiguous run of values in the `windows`, apart from padding.
    /// `visit` gets the run's offset in the patches, and the run's range in the images.
    #[inline(always)]
    fn for_each_run(&self, windows: Range<usize>, mut visit: impl FnMut(usize, Range<usize>)) {
        let Self { from, to, size, stride, padding, .. } = *self;
        // Along one axis, gives the window's offsets that lie inside the image, and the image
        // coordinate of the first such offset.
        let clip_window = |index: usize, side: usize| {
            let start = index * stride;
            (
                padding.saturating_sub(start)..size.min(side + padding - start),
                start.saturating_sub(padding),
            )
        };
        let (mut image, pixel) = (windows.start / to.pixels(), windows.start % to.pixels());
        let (mut row, mut column) = (pixel / to.width, pixel % to.width);
        for patch in 0..windows.len() {
            let ((rows, top), (columns, left)) =
                (clip_window(row, from.height), clip_window(column, from.width));
            for (y, offset) in (top..).zip(rows) {
                let start = ((image * from.height + y) * from.width + left) * from.channels;
                let patch_offset = ((patch * size + offset) * size + columns.start) * from.channels;
                visit(patch_offset, start..start + columns.len() * from.channels);
            }
            column += 1;
            if column == to.width {
                (column, row) = (0, row + 1);
                if row == to.height {
                    (row, image) = (0, image + 1);
                }
            }
        }
    }

    /// Copies each of the `windows` into a row of `patches`. Windows are numbered across all
    /// `images`.
    fn copy_patches(&self, images: &[f32], windows: Range<usize>, patches: &mut [f32]) {
        if self.padding > 0 {
            patches.fill(0.0);
        }
        self.for_each_run(
            windows,
            #[inline(always)]
            |patch_offset, run| match &images[run] {
                // A 3×3 window on one channel: calling `memcpy` would take longer than the copy.
                &[a, b, c] => patches[patch_offset..patch_offset + 3].copy_from_slice(&[a, b, c]),
                run => patches[patch_offset..patch_offset + run.len()].copy_from_slice(run),
            },
        );
    }

    /// Runs the backward pass for one share. `sums` receives the gradient of the taps, and then
    /// that of the bias.
    fn differentiate_share(
        &self,
        share: ImageShare<'_>,
        taps: &[f32],
        sums: &mut [f32],
        scratch: &mut Buffer,
    ) {
        let ImageShare { input, output, output_gradient, mut input_gradient } = share;
        let (filters, patch_len, chunk_len) =
            (self.to.channels, self.patch_len(), self.patches_per_product());
        let (tap_gradient, bias_gradient) = sums.split_at_mut(taps.len());
        let mut tap_gradient = Accumulator::uninitialized(tap_gradient);
        bias_gradient.fill(0.0);
        let parts =
            output.chunks(chunk_len * filters).zip(output_gradient.chunks_mut(chunk_len * filters));
        for ((output, gradient), first) in parts.zip((0..).step_by(chunk_len)) {
            let windows = first..first + output.len() / filters;
            self.activation.backward(output, gradient);
            add_rows(bias_gradient, gradient);
            let (patches, gradient) =
                (scratch.resize(windows.len() * patch_len), Matrix::new(gradient, windows.len()));
            self.copy_patches(input, windows.clone(), patches);
            tap_gradient
                .as_matrix(patch_len)
                .multiply(Matrix::new(patches, windows.len()).transposed(), gradient);
            if input_gradient.is_needed() {
                MatrixMut::new(patches, windows.len())
                    .multiply(gradient, Matrix::new(taps, patch_len).transposed());
                let sums = input_gradient.values();
                with_widest_simd(
                    #[inline(always)]
                    || {
                        self.for_each_run(windows, |patch_offset, run| {
                            add(&mut sums[run], &patches[patch_offset..])
                        })
                    },
                );
            }
        }
    }
}

/// The images of one task of the backward pass, with their gradients.
struct ImageShare<'a> {
    input: &'a [f32],
    output: &'a [f32],
    output_gradient: &'a mut [f32],
    input_gradient: Accumulator<'a>,
}

impl ConvAlgorithm for Patches {
    fn reserve(&mut self, threads: &ThreadPool, images: usize, needs_gradient: bool) -> Result<()> {
        let conv = &self.conv;
        let windows = conv.patches_per_product().min(images * conv.to.pixels());
        let patches = windows * conv.patch_len();
        threads.scratch().try_for_each(|mut scratch| reserve(&mut scratch, patches))?;
        let shares = if needs_gradient { images.div_ceil(images.div_ceil(SHARES)) } else { 0 };
        reserve(&mut self.share_gradients, shares * (conv.patch_len() + 1) * conv.to.channels)
    }

    fn forward(
        &mut self,
        threads: &ThreadPool,
        input: &[f32],
        taps: &[f32],
        bias: &[f32],
        output: &mut [f32],
    ) {
        let conv = &self.conv;
        let (filters, patch_len, chunk_len) =
            (bias.len(), conv.patch_len(), conv.patches_per_product());
        let cost = output.len().saturating_mul(patch_len);
        threads.run_tasks(
            cost,
            output.chunks_mut(chunk_len * filters).enumerate(),
            |(part, output), scratch| {
                let windows = output.len() / filters;
                let patches = scratch.resize(windows * patch_len);
                conv.copy_patches(input, part * chunk_len..part * chunk_len + windows, patches);
                MatrixMut::new(output, windows)
                    .multiply(Matrix::new(patches, windows), Matrix::new(taps, patch_len));
                output.chunks_exact_mut(filters).for_each(|pixel| add(pixel, bias));
                conv.activation.forward(output);
            },
        );
    }

    fn backward(
        &mut self,
        threads: &ThreadPool,
        input: &[f32],
        taps: &[f32],
        gradients: ConvGradients<'_, '_>,
    ) {
        let ConvGradients { output, output_gradient, input_gradient, tap_gradient, bias_gradient } =
            gradients;
        let conv = &self.conv;
        let images = input.len() / conv.from.len();
        let images_per_share = images.div_ceil(SHARES);
        let (input_len, output_len) =
            (images_per_share * conv.from.len(), images_per_share * conv.to.len());
        let sums_len = taps.len() + bias_gradient.len();
        let sums = self.share_gradients.resize(images.div_ceil(images_per_share) * sums_len);

        let shares = (input.chunks(input_len).zip(input_gradient.chunks(input_len)))
            .zip(output.chunks(output_len).zip(output_gradient.chunks_mut(output_len)))
            .map(|((input, input_gradient), (output, output_gradient))| ImageShare {
                input,
                output,
                output_gradient,
                input_gradient,
            });
        let cost = output.len().saturating_mul(conv.patch_len());
        threads.run_tasks(
            cost,
            shares.zip(sums.chunks_exact_mut(sums_len)),
            |(share, sums), scratch| {
                conv.differentiate_share(share, taps, sums, scratch);
            },
        );
        tap_gradient.fill(0.0);
        for sums in sums.chunks_exact(sums_len) {
            add(tap_gradient, sums);
            add(bias_gradient, &sums[taps.len()..]);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;

    use super::*;
    use crate::error::Error;
    use crate::model::{Activation, Image};

    #[test]
    fn patches_too_large_for_memory_are_an_error() {
        let conv = Conv {
            input: 0,
            from: Image { channels: 1 << 20, height: 1, width: 1 },
            to: Image { channels: 1, height: 1024, width: 1024 },
            size: 1024,
            stride: 1,
            padding: 1023,
            weight: 0,
            bias: 1,
            activation: Activation::Linear,
        };
        let outcome =
            Patches::new(conv).reserve(&ThreadPool::new(NonZeroUsize::MIN).unwrap(), 1, false);
        assert!(matches!(outcome, Err(Error::ConvolutionTooLarge { values }) if values == 1 << 47));
    }
}
