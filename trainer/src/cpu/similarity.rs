//! Dot products and cosines.

use super::matrix::{Matrix, MatrixMut, add_scaled, dot};
use super::{BackwardContext, Layer, LayerContext, Mode};
use crate::backend::{MASKED_LOGIT, MIN_NORM};
use crate::model::Dot;

/// Scales each vector of this node to length 1.
pub(super) struct Normalize(pub usize);

fn inverse_length(vector: &[f32]) -> f32 {
    let length = dot(vector, vector).sqrt();
    if length < MIN_NORM { 0.0 } else { length.recip() as f32 }
}

impl Layer for Normalize {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        let width = output.len() / ctx.rows();
        for (unit, vector) in
            output.chunks_exact_mut(width).zip(ctx.node_outputs[self.0].chunks_exact(width))
        {
            let factor = inverse_length(vector);
            unit.iter_mut().zip(vector).for_each(|(unit, value)| *unit = factor * value);
        }
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let width = back.output.len() / ctx.rows();
        let inputs = ctx.node_outputs[self.0]
            .chunks_exact(width)
            .zip(back.node_gradients[self.0].values().chunks_exact_mut(width));
        let outputs = back.output.chunks_exact(width).zip(back.gradient.chunks_exact_mut(width));
        for ((vector, sum), (unit, gradient)) in inputs.zip(outputs) {
            add_scaled(gradient, -dot(gradient, unit) as f32, unit);
            add_scaled(sum, inverse_length(vector), gradient);
        }
    }
}

impl Layer for Dot {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        let width = ctx.graph.nodes[self.inputs[0]].form.width();
        let [left, right] = self.inputs.map(|input| ctx.node_outputs[input].chunks_exact(width));
        for (score, (left, right)) in output.iter_mut().zip(left.zip(right)) {
            *score = self.scale * dot(left, right) as f32;
        }
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let width = ctx.graph.nodes[self.inputs[0]].form.width();
        for (input, other) in self.sides() {
            let rows = back.node_gradients[input]
                .values()
                .chunks_exact_mut(width)
                .zip(ctx.node_outputs[other].chunks_exact(width));
            for ((sum, other), gradient) in rows.zip(&*back.gradient) {
                add_scaled(sum, self.scale * gradient, other);
            }
        }
    }
}

/// Computes the logits of an in-batch loss: each sample's left vector times every sample's right
/// vector. A popular item is in more batches, and so is more often a negative example. In training,
/// subtracting the logarithm of the item's count from its logits makes up for that (the logQ
/// correction).
pub(super) struct AllPairs(pub Dot);

impl Layer for AllPairs {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        let (rows, batch) = (ctx.rows(), ctx.inputs.batch);
        let [left, right] = self.0.inputs.map(|input| Matrix::new(&ctx.node_outputs[input], rows));
        let target =
            MatrixMut::new(output, rows).in_order(matches!(ctx.inputs.mode, Mode::Testing));
        target.multiply_parallel(ctx.threads, left, right.transposed());
        let corrections: Vec<f32> = match ctx.inputs.mode {
            Mode::Training { .. } => batch.item_counts.iter().copied().map(libm::logf).collect(),
            Mode::Testing => vec![0.0; rows],
        };
        for (row, logits) in output.chunks_exact_mut(rows).enumerate() {
            for (logit, correction) in logits.iter_mut().zip(&corrections) {
                *logit = self.0.scale * *logit - correction;
            }
            for (column, (logit, item)) in logits.iter_mut().zip(&batch.items).enumerate() {
                if *item == batch.items[row] && column != row {
                    *logit = MASKED_LOGIT;
                }
            }
        }
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let rows = ctx.rows();
        back.gradient.iter_mut().for_each(|gradient| *gradient *= self.0.scale);
        let gradient = Matrix::new(back.gradient, rows);
        for ((input, other), gradient) in
            self.0.sides().into_iter().zip([gradient, gradient.transposed()])
        {
            if back.node_gradients[input].is_needed() {
                let other = Matrix::new(&ctx.node_outputs[other], rows);
                back.node_gradients[input].as_matrix(rows).multiply_parallel(
                    ctx.threads,
                    gradient,
                    other,
                );
            }
        }
    }
}
