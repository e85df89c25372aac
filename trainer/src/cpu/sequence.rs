//! Layers over sequences, whose vectors lie one after the other, sample after sample.

use std::ops::Range;

use super::matrix::{add, add_rows, add_scaled};
use super::max_pool::{keep_larger, pass_to_first_equal};
use super::{BackwardContext, Layer, LayerContext};
use crate::model::{Pool, Pooling, Windows, runs};

impl Windows {
    /// Calls `visit` for each vector's window, with the window's range in the output and in the
    /// input.
    fn for_each_window(
        &self,
        ctx: &LayerContext<'_>,
        mut visit: impl FnMut(Range<usize>, Range<usize>),
    ) {
        let (width, reach_before) = (self.width, (self.size - 1) / 2);
        for sequence in runs(ctx.bounds(self.fields), self.fields.count) {
            for centre in sequence.clone() {
                let first = centre.saturating_sub(reach_before).max(sequence.start);
                let len = (centre + self.size - reach_before).min(sequence.end) - first;
                let slot = centre * self.size + first + reach_before - centre;
                visit(slot * width..(slot + len) * width, first * width..(first + len) * width);
            }
        }
    }
}

impl Layer for Windows {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        let mut written_up_to = 0;
        self.for_each_window(ctx, |target, source| {
            output[written_up_to..target.start].fill(0.0);
            written_up_to = target.end;
            output[target].copy_from_slice(&ctx.node_outputs[self.input][source]);
        });
        output[written_up_to..].fill(0.0);
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let sum = back.node_gradients[self.input].values();
        self.for_each_window(ctx, |target, source| add(&mut sum[source], &back.gradient[target]));
    }
}

impl Pool {
    /// Yields, for each vector of the output, the range of the input's values that the vector
    /// pools.
    fn spans<'a>(&self, ctx: &LayerContext<'a>) -> impl Iterator<Item = Range<usize>> + use<'a> {
        let width = self.width;
        runs(ctx.bounds(self.fields), self.fields_per_pool)
            .map(move |run| run.start * width..run.end * width)
    }

    /// Returns the factor that turns the sum over `span` into the pooled value.
    fn factor(&self, span: &Range<usize>) -> f32 {
        match self.pooling {
            Pooling::Mean => 1.0 / (span.len() / self.width).max(1) as f32,
            _ => 1.0,
        }
    }
}

impl Layer for Pool {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        for (pooled, span) in output.chunks_exact_mut(self.width).zip(self.spans(ctx)) {
            let (factor, vectors) = (self.factor(&span), &ctx.node_outputs[self.input][span]);
            if self.pooling == Pooling::Max && !vectors.is_empty() {
                pooled.fill(f32::NEG_INFINITY);
                vectors.chunks_exact(self.width).for_each(|vector| keep_larger(pooled, vector));
            } else {
                pooled.fill(0.0);
                add_rows(pooled, vectors);
                pooled.iter_mut().for_each(|value| *value *= factor);
            }
        }
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let (width, sums) = (self.width, back.node_gradients[self.input].values());
        let pools = back.output.chunks_exact(width).zip(back.gradient.chunks_exact_mut(width));
        for ((pooled, gradient), span) in pools.zip(self.spans(ctx)) {
            let (factor, vectors) = (
                self.factor(&span),
                ctx.node_outputs[self.input][span.clone()].chunks_exact(width),
            );
            for (vector, sum) in vectors.zip(sums[span].chunks_exact_mut(width)) {
                match self.pooling {
                    Pooling::Max => pass_to_first_equal(pooled, gradient, vector, sum),
                    _ => add_scaled(sum, factor, gradient),
                }
            }
        }
    }
}
