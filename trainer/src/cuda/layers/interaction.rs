//! The dot products of all pairs of a sample's vectors: each by itself, or their sum.

use super::{Layer, LayerContext, Span};
use crate::error::Result;
use crate::model::Interaction;

/// Adds up the dot products of all pairs.
pub(super) struct FactorizationMachine(pub Interaction);

impl Layer for FactorizationMachine {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let Interaction { input, width, count } = self.0;
        ctx.kernels().sum_of_pairs(ctx.rows(), ctx.output(), ctx.values(input), count, width)
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let Interaction { input, width, count } = self.0;
        let (threads, vectors) = (ctx.rows() * width, ctx.values(input));
        ctx.nodes[input].add_gradient(|sum| {
            ctx.kernels().sum_of_pairs_back(threads, sum, gradient, vectors, count, width)
        })
    }
}

/// Gives the dot product of each pair.
pub(super) struct DotInteraction(pub Interaction);

impl Layer for DotInteraction {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let (Interaction { input, width, count }, output) = (self.0, ctx.output());
        ctx.kernels().dot_pairs(output.len(), output, ctx.values(input), count, width)
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let Interaction { input, width, count } = self.0;
        let vectors = ctx.values(input);
        ctx.nodes[input].add_gradient(|sum| {
            ctx.kernels().dot_pairs_back(vectors.len(), sum, gradient, vectors, count, width)
        })
    }
}
