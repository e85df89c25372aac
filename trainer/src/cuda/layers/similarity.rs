//! Dot products and cosines.

use super::{Buffer, Layer, LayerContext, Span, UploadBuffer};
use crate::backend::{MASKED_LOGIT, MIN_NORM, Mode};
use crate::cuda::api::{Context, Matrix};
use crate::error::Result;
use crate::model::Dot;

/// Scales each vector of a node to length 1.
pub(super) struct Normalize {
    input: usize,
    inverse_lengths: Buffer<f32>,
    /// In the backward pass, each row's dot product of the gradient and the unit vector.
    projections: Buffer<f32>,
}

impl Normalize {
    pub fn new(input: usize, context: Context) -> Self {
        Self { input, inverse_lengths: Buffer::new(context), projections: Buffer::new(context) }
    }
}

impl Layer for Normalize {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let (kernels, input, width) =
            (ctx.kernels(), ctx.values(self.input), ctx.width(self.input));
        let inverses = self.inverse_lengths.resize(ctx.rows())?;
        kernels.inverse_lengths(ctx.rows(), inverses, input, width, MIN_NORM as f32)?;
        kernels.scale_rows(input.len(), ctx.output().overwritten(), input, inverses, width, 1.0)
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let (kernels, units, width) = (ctx.kernels(), ctx.output(), ctx.width(self.input));
        let (projections, inverses) =
            (self.projections.resize(ctx.rows())?, self.inverse_lengths.span());
        kernels.dot_rows(ctx.rows(), projections, gradient, units, width, 1.0)?;
        ctx.nodes[self.input].add_gradient(|sum| {
            kernels.normalize_back(units.len(), sum, gradient, units, projections, inverses, width)
        })
    }
}

impl Layer for Dot {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let ([left, right], width) =
            (self.inputs.map(|input| ctx.values(input)), ctx.width(self.inputs[0]));
        ctx.kernels().dot_rows(ctx.rows(), ctx.output(), left, right, width, self.scale)
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        self.sides().into_iter().try_for_each(|(input, other)| {
            let (other, width) = (ctx.values(other), ctx.width(other));
            ctx.nodes[input].add_gradient(|sum| {
                ctx.kernels().scale_rows(other.len(), sum, other, gradient, width, self.scale)
            })
        })
    }
}

/// Computes the logits of an in-batch loss: this GPU's samples times the whole batch's items. The
/// network gathers the items and scatters their gradients.
pub(super) struct AllPairs {
    dot: Dot,
    /// The id of each sample's item.
    items: UploadBuffer<u64>,
    /// The logarithm of each item's count (the logQ correction). Empty in testing.
    log_counts: Vec<f32>,
    /// The GPU's copy of `log_counts`.
    corrections: UploadBuffer<f32>,
}

impl AllPairs {
    pub fn new(dot: Dot, context: Context) -> Result<Self> {
        let (items, corrections) = (UploadBuffer::new(context)?, UploadBuffer::new(context)?);
        Ok(Self { dot, items, log_counts: Vec::new(), corrections })
    }

    /// Returns this GPU's samples' vectors and the whole batch's item vectors.
    fn factors<'a>(&self, ctx: &LayerContext<'a>) -> (Matrix<'a>, Matrix<'a>) {
        let samples = Matrix::new(ctx.values(self.dot.inputs[0]), ctx.rows());
        (samples, Matrix::new(ctx.items.values(), ctx.inputs.batch.rows()))
    }
}

impl Layer for AllPairs {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let (batch, logits, (left, right)) = (ctx.inputs.batch, ctx.output(), self.factors(ctx));
        ctx.device.blas.multiply(logits.overwritten(), self.dot.scale, left, right.transposed())?;
        self.log_counts.clear();
        if let Mode::Training { .. } = ctx.inputs.mode {
            self.log_counts.extend(batch.item_counts.iter().copied().map(libm::logf));
        }
        let items = self.items.set(ctx.device, &batch.items)?;
        let corrections = self.corrections.set(ctx.device, &self.log_counts)?;
        ctx.kernels().correct_pairs(
            logits.len(),
            logits,
            items,
            corrections,
            ctx.share.start,
            batch.rows(),
            MASKED_LOGIT,
        )
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let (blas, scale, (left, right)) = (&ctx.device.blas, self.dot.scale, self.factors(ctx));
        let gradient = Matrix::new(gradient, ctx.rows());
        ctx.nodes[self.dot.inputs[0]]
            .add_gradient(|sum| blas.multiply(sum, scale, gradient, right))?;
        ctx.items.add_gradient(|sum| blas.multiply(sum, scale, gradient.transposed(), left))
    }
}
