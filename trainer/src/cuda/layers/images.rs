//! The layers over images that have no weights.

use super::{Buffer, Layer, LayerContext, Span};
use crate::error::Result;
use crate::model::{Lrn, MaxPool};

/// Copies the batch's numbers, which are channels-first images already.
pub(super) struct ImageInput;

impl Layer for ImageInput {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        ctx.device.compute.copy_from(ctx.output(), &ctx.device.compute, ctx.numbers)
    }

    fn backward(&mut self, _: &LayerContext<'_>, _: Span<'_, f32>) -> Result<()> {
        Ok(())
    }
}

/// A max pooling node.
pub(super) struct MaxPoolLayer {
    pub pool: MaxPool,
    /// For the backward pass, the pixel of each window's largest value.
    pub argmax: Buffer<u32>,
}

impl Layer for MaxPoolLayer {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let MaxPool { input, from, to, size, stride } = self.pool;
        let (output, input) = (ctx.output(), ctx.values(input));
        let argmax = self.argmax.resize(output.len())?;
        ctx.kernels().max_pool(
            output.len(),
            output,
            argmax,
            input,
            from.height,
            from.width,
            to.height,
            to.width,
            size,
            stride,
        )
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let (MaxPool { input, from, to, size, stride }, argmax) = (self.pool, self.argmax.span());
        ctx.nodes[input].add_gradient(|sum| {
            ctx.kernels().max_pool_back(
                sum.span.len(),
                sum,
                gradient,
                argmax,
                from.height,
                from.width,
                to.height,
                to.width,
                size,
                stride,
            )
        })
    }
}

/// A local response normalization node.
pub(super) struct LrnLayer {
    pub lrn: Lrn,
    /// In the backward pass, the part of each value's gradient that goes to its neighbours.
    pub shares: Buffer<f32>,
}

impl LrnLayer {
    /// Returns the channels, the pixels, how far a channel's neighbours reach, and the weight of
    /// each neighbour.
    fn shape(&self) -> (usize, usize, usize, f32) {
        let Lrn { image, size, alpha, .. } = self.lrn;
        (image.channels, image.pixels(), size / 2, alpha / size as f32)
    }
}

impl Layer for LrnLayer {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let ((channels, pixels, reach, weight), beta) = (self.shape(), self.lrn.beta);
        let (output, input) = (ctx.output(), ctx.values(self.lrn.input));
        ctx.kernels().lrn(output.len(), output, input, channels, pixels, reach, weight, beta)
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let ((channels, pixels, reach, weight), beta) = (self.shape(), self.lrn.beta);
        let (kernels, len, input) = (ctx.kernels(), gradient.len(), ctx.values(self.lrn.input));
        let shares = self.shares.resize(len)?;
        kernels.lrn_split(len, shares, gradient, input, channels, pixels, reach, weight, beta)?;
        ctx.nodes[self.lrn.input].add_gradient(|sum| {
            kernels.lrn_back(
                len,
                sum,
                gradient,
                shares,
                input,
                channels,
                pixels,
                reach,
                2.0 * weight * beta,
            )
        })
    }
}
