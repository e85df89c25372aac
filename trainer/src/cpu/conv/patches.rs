//! Convolution as a matrix product with a row for each window, made a cacheful at a time.

use std::ops::Range;

use super::{Gradients, Method, reserve};
use crate::cpu::buffer::{Buffer, Sum};
use crate::cpu::crew::{Crew, widest};
use crate::cpu::matrix::{Matrix, Target, add, add_rows};
use crate::error::Result;
use crate::model::Conv;

/// The patches of one product: 512 KiB, but never so few that the product is slow.
const PATCH_VALUES: usize = 1 << 17;
const LEAST_PATCHES: usize = 128;
/// The batch is cut into so many shares, each with a sum of its own for the weights' gradient.
const SHARES: usize = 16;

pub(super) struct Patches {
    conv: Conv,
    share_sums: Buffer,
}

impl Patches {
    pub fn new(conv: Conv) -> Self {
        Self { conv, share_sums: Buffer::default() }
    }
}

impl Conv {
    fn patch_len(&self) -> usize {
        self.size * self.size * self.from.channels
    }

    fn patches_at_once(&self) -> usize {
        (PATCH_VALUES / self.patch_len()).max(LEAST_PATCHES)
    }

    /// Shows `visit` the runs of values that the `windows` of some images have inside them: where
    /// each starts among the patches, and where it lies in the images.
    #[inline(always)]
    fn for_each_run(&self, windows: Range<usize>, mut visit: impl FnMut(usize, Range<usize>)) {
        let Self { from, to, size, stride, padding, .. } = *self;
        // The window's offsets that are inside the image, and the place of the first in the image.
        let inside = |index: usize, side: usize| {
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
                (inside(row, from.height), inside(column, from.width));
            for (y, offset) in (top..).zip(rows) {
                let start = ((image * from.height + y) * from.width + left) * from.channels;
                let place = ((patch * size + offset) * size + columns.start) * from.channels;
                visit(place, start..start + columns.len() * from.channels);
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

    fn copy_patches(&self, images: &[f32], windows: Range<usize>, patches: &mut [f32]) {
        if self.padding > 0 {
            patches.fill(0.0);
        }
        self.for_each_run(
            windows,
            #[inline(always)]
            |place, run| match &images[run] {
                // One channel under a small window, for which a call would take longer than the copy.
                &[a, b, c] => patches[place..place + 3].copy_from_slice(&[a, b, c]),
                run => patches[place..place + run.len()].copy_from_slice(run),
            },
        );
    }

    /// `sums` takes the gradient of the taps, and then that of the bias.
    fn differentiate_share(
        &self,
        share: Share<'_>,
        taps: &[f32],
        sums: &mut [f32],
        scratch: &mut Buffer,
    ) {
        let Share { input, output, of_output, mut of_input } = share;
        let (filters, patch_len, count) =
            (self.to.channels, self.patch_len(), self.patches_at_once());
        let (of_taps, of_bias) = sums.split_at_mut(taps.len());
        let mut of_taps = Sum::blank(of_taps);
        of_bias.fill(0.0);
        let parts = output.chunks(count * filters).zip(of_output.chunks_mut(count * filters));
        for ((output, gradient), first) in parts.zip((0..).step_by(count)) {
            let windows = first..first + output.len() / filters;
            self.activation.backward(output, gradient);
            add_rows(of_bias, gradient);
            let (patches, gradient) =
                (scratch.take(windows.len() * patch_len), Matrix::new(gradient, windows.len()));
            self.copy_patches(input, windows.clone(), patches);
            of_taps
                .target(patch_len)
                .multiply(Matrix::new(patches, windows.len()).transposed(), gradient);
            if of_input.is_wanted() {
                Target::new(patches, windows.len())
                    .multiply(gradient, Matrix::new(taps, patch_len).transposed());
                let sums = of_input.values();
                widest(
                    #[inline(always)]
                    || {
                        self.for_each_run(windows, |place, run| {
                            add(&mut sums[run], &patches[place..])
                        })
                    },
                );
            }
        }
    }
}

/// Some whole images.
struct Share<'a> {
    input: &'a [f32],
    output: &'a [f32],
    of_output: &'a mut [f32],
    of_input: Sum<'a>,
}

impl Method for Patches {
    fn reserve(&mut self, crew: &Crew, images: usize, learns: bool) -> Result<()> {
        let conv = &self.conv;
        let windows = conv.patches_at_once().min(images * conv.to.pixels());
        let patches = windows * conv.patch_len();
        crew.scratch().try_for_each(|mut scratch| reserve(&mut scratch, patches))?;
        let shares = if learns { images.div_ceil(images.div_ceil(SHARES)) } else { 0 };
        reserve(&mut self.share_sums, shares * (conv.patch_len() + 1) * conv.to.channels)
    }

    fn forward(
        &mut self,
        crew: &Crew,
        input: &[f32],
        taps: &[f32],
        bias: &[f32],
        output: &mut [f32],
    ) {
        let conv = &self.conv;
        let (filters, patch_len, count) = (bias.len(), conv.patch_len(), conv.patches_at_once());
        let cost = output.len().saturating_mul(patch_len);
        crew.each(
            cost,
            output.chunks_mut(count * filters).enumerate(),
            |(part, output), scratch| {
                let windows = output.len() / filters;
                let patches = scratch.take(windows * patch_len);
                conv.copy_patches(input, part * count..part * count + windows, patches);
                Target::new(output, windows)
                    .multiply(Matrix::new(patches, windows), Matrix::new(taps, patch_len));
                output.chunks_exact_mut(filters).for_each(|pixel| add(pixel, bias));
                conv.activation.forward(output);
            },
        );
    }

    fn backward(&mut self, crew: &Crew, input: &[f32], taps: &[f32], gradients: Gradients<'_, '_>) {
        let Gradients { output, of_output, of_input, of_taps, of_bias } = gradients;
        let conv = &self.conv;
        let images = input.len() / conv.from.len();
        let per_share = images.div_ceil(SHARES);
        let (from, to) = (per_share * conv.from.len(), per_share * conv.to.len());
        let sums_len = taps.len() + of_bias.len();
        let sums = self.share_sums.take(images.div_ceil(per_share) * sums_len);

        let shares = (input.chunks(from).zip(of_input.chunks(from)))
            .zip(output.chunks(to).zip(of_output.chunks_mut(to)))
            .map(|((input, of_input), (output, of_output))| Share {
                input,
                output,
                of_output,
                of_input,
            });
        let cost = output.len().saturating_mul(conv.patch_len());
        crew.each(cost, shares.zip(sums.chunks_exact_mut(sums_len)), |(share, sums), scratch| {
            conv.differentiate_share(share, taps, sums, scratch);
        });
        of_taps.fill(0.0);
        for sums in sums.chunks_exact(sums_len) {
            add(of_taps, sums);
            add(of_bias, &sums[taps.len()..]);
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
    fn patches_that_no_memory_holds_are_an_error() {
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
        let outcome = Patches::new(conv).reserve(&Crew::new(NonZeroUsize::MIN).unwrap(), 1, false);
        assert!(matches!(outcome, Err(Error::ConvolutionTooLarge { values }) if values == 1 << 47));
    }
}
