//! The dot products of all pairs of a sample's vectors: each by itself, or their sum.
//!
//! Each sample is computed alone, so it does not matter how the samples are cut into tasks.

use super::matrix::{add, add_rows, add_scaled, dot_in_lanes};
use super::thread_pool::with_widest_simd;
use super::{BackwardContext, Layer, LayerContext};
use crate::model::Interaction;

const SAMPLES_PER_TASK: usize = 32;
/// A multiply-add of short vectors takes about as long as this many in a matrix product.
const COST_OF_MULTIPLY_ADD: usize = 8;

/// Adds up the dot products of all pairs. Each vector is multiplied with the sum of the earlier
/// ones, which takes linear time and, unlike `(Σv)² − Σv²`, subtracts no large numbers.
pub(super) struct FactorizationMachine(pub Interaction);

impl Layer for FactorizationMachine {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        let Interaction { input, width, count } = self.0;
        let samples = ctx.node_outputs[input].chunks_exact(count * width);
        let mut earlier = vec![0.0; width];
        with_widest_simd(
            #[inline(always)]
            || {
                for (score, vectors) in output.iter_mut().zip(samples) {
                    *score = 0.0;
                    earlier.fill(0.0);
                    for vector in vectors.chunks_exact(width) {
                        *score += dot_in_lanes(vector, &earlier);
                        add(&mut earlier, vector);
                    }
                }
            },
        );
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let Interaction { input, width, count } = self.0;
        let samples = ctx.node_outputs[input].chunks_exact(count * width);
        let sums = back.node_gradients[input].values().chunks_exact_mut(count * width);
        let mut total = vec![0.0; width];
        for ((sums, vectors), gradient) in sums.zip(samples).zip(&*back.gradient) {
            total.fill(0.0);
            add_rows(&mut total, vectors);
            for (sums, vector) in sums.chunks_exact_mut(width).zip(vectors.chunks_exact(width)) {
                for (sum, (total, value)) in sums.iter_mut().zip(total.iter().zip(vector)) {
                    *sum += gradient * (total - value);
                }
            }
        }
    }
}

/// Gives the dot product of each pair.
pub(super) struct DotInteraction(pub Interaction);

impl DotInteraction {
    fn cost(&self, ctx: &LayerContext<'_>) -> usize {
        (ctx.rows() * self.0.pairs()).saturating_mul(self.0.width * COST_OF_MULTIPLY_ADD)
    }
}

impl Layer for DotInteraction {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        let (Interaction { input, width, count }, pairs) = (self.0, self.0.pairs());
        let samples = ctx.node_outputs[input].chunks(SAMPLES_PER_TASK * count * width);
        let tasks = output.chunks_mut(SAMPLES_PER_TASK * pairs).zip(samples);
        ctx.threads.run_tasks(self.cost(ctx), tasks, |(output, samples), _| {
            let samples = output.chunks_exact_mut(pairs).zip(samples.chunks_exact(count * width));
            with_widest_simd(
                #[inline(always)]
                || {
                    for (products, vectors) in samples {
                        multiply_pairs(products, vectors, width);
                    }
                },
            );
        });
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let (Interaction { input, width, count }, pairs) = (self.0, self.0.pairs());
        let len = count * width;
        let tasks = (back.node_gradients[input].values().chunks_mut(SAMPLES_PER_TASK * len))
            .zip(ctx.node_outputs[input].chunks(SAMPLES_PER_TASK * len))
            .zip(back.gradient.chunks(SAMPLES_PER_TASK * pairs));
        ctx.threads.run_tasks(self.cost(ctx), tasks, |((sums, samples), gradients), _| {
            let samples = sums.chunks_exact_mut(len).zip(samples.chunks_exact(len));
            with_widest_simd(
                #[inline(always)]
                || {
                    for ((sums, vectors), gradients) in samples.zip(gradients.chunks_exact(pairs)) {
                        add_gradients_of_pairs(sums, vectors, gradients, width);
                    }
                },
            );
        });
    }
}

/// Writes the dot product of each pair of one sample's `vectors`.
#[inline(always)]
fn multiply_pairs(products: &mut [f32], vectors: &[f32], width: usize) {
    for (later, vector) in vectors.chunks_exact(width).enumerate() {
        let products = &mut products[Interaction::pairs_among(later)..][..later];
        for (product, earlier) in products.iter_mut().zip(vectors.chunks_exact(width)) {
            *product = dot_in_lanes(vector, earlier);
        }
    }
}

/// Takes one sample's `gradients`, one for each pair, back to both vectors of the pair.
#[inline(always)]
fn add_gradients_of_pairs(sums: &mut [f32], vectors: &[f32], gradients: &[f32], width: usize) {
    for (later, vector) in vectors.chunks_exact(width).enumerate() {
        let (earlier_sums, sum) = sums.split_at_mut(later * width);
        let earlier = earlier_sums.chunks_exact_mut(width).zip(vectors.chunks_exact(width));
        let gradients = &gradients[Interaction::pairs_among(later)..];
        for ((earlier_sum, earlier), &gradient) in earlier.zip(gradients) {
            add_scaled(earlier_sum, gradient, vector);
            add_scaled(sum, gradient, earlier);
        }
    }
}
