//! The layers over images that have no weights.

use super::{Buffer, Layer, Pass, Span};
use crate::error::Result;
use crate::model::{Lrn, MaxPool};

/// The batch's numbers, which already lie as an image does here.
pub(super) struct Pictures;

impl Layer for Pictures {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        pass.device.compute.fetch(pass.output(), &pass.device.compute, pass.numbers)
    }

    fn backward(&mut self, _: &Pass<'_>, _: Span<'_, f32>) -> Result<()> {
        Ok(())
    }
}

pub(super) struct PoolLayer {
    pub pool: MaxPool,
    pub winners: Buffer<u32>,
}

impl Layer for PoolLayer {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        let MaxPool { input, from, to, size, stride } = self.pool;
        let (output, input) = (pass.output(), pass.values(input));
        let winners = self.winners.take(output.len())?;
        pass.kernels().max_pool(
            output.len(),
            output,
            winners,
            input,
            from.height,
            from.width,
            to.height,
            to.width,
            size,
            stride,
        )
    }

    fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let (MaxPool { input, from, to, size, stride }, winners) = (self.pool, self.winners.span());
        pass.nodes[input].learn(|sum| {
            pass.kernels().max_pool_back(
                sum.span.len(),
                sum,
                gradient,
                winners,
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

pub(super) struct LrnLayer {
    pub lrn: Lrn,
    pub shares: Buffer<f32>,
}

impl LrnLayer {
    /// The channels, the pixels, how far a channel's neighbours reach, and the weight of each.
    fn shape(&self) -> (usize, usize, usize, f32) {
        let Lrn { image, size, alpha, .. } = self.lrn;
        (image.channels, image.pixels(), size / 2, alpha / size as f32)
    }
}

impl Layer for LrnLayer {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        let ((channels, pixels, reach, weight), beta) = (self.shape(), self.lrn.beta);
        let (output, input) = (pass.output(), pass.values(self.lrn.input));
        pass.kernels().lrn(output.len(), output, input, channels, pixels, reach, weight, beta)
    }

    fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let ((channels, pixels, reach, weight), beta) = (self.shape(), self.lrn.beta);
        let (kernels, len, input) = (pass.kernels(), gradient.len(), pass.values(self.lrn.input));
        let shares = self.shares.take(len)?;
        kernels.lrn_split(len, shares, gradient, input, channels, pixels, reach, weight, beta)?;
        pass.nodes[self.lrn.input].learn(|sum| {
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
