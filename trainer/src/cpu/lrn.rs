//! Local response normalization across channels.

use super::matrix::add;
use super::thread_pool::with_widest_simd;
use super::{BackwardContext, Layer, LayerContext};
use crate::model::Lrn;

/// The cost of one value, in the units of `ThreadPool::run_tasks`.
const COST_PER_VALUE: usize = 128;
/// Whole pixels are processed in runs of about this many values, which stay in the L1 cache.
const RUN_VALUES: usize = 1024;

impl Lrn {
    fn run_len(&self) -> usize {
        RUN_VALUES.next_multiple_of(self.image.channels)
    }

    /// Writes to `sums`, for each value, the sum over the `size` channels around that value in the
    /// same pixel.
    #[inline(always)]
    fn add_neighbours(&self, values: &[f32], sums: &mut [f32]) {
        let (channels, radius) = (self.image.channels, self.size / 2);
        sums.copy_from_slice(values);
        // First sum as if the whole run were one pixel, which takes only long loops. Then redo the
        // channels at each pixel's edges.
        for distance in 1..=radius.min(values.len()) {
            add(&mut sums[distance..], values);
            add(sums, &values[distance..]);
        }
        for (values, sums) in values.chunks_exact(channels).zip(sums.chunks_exact_mut(channels)) {
            for edge in (0..radius.min(channels)).flat_map(|edge| [edge, channels - 1 - edge]) {
                sums[edge] = values[edge.saturating_sub(radius)..channels.min(edge + radius + 1)]
                    .iter()
                    .sum();
            }
        }
    }

    /// Computes `base = 1 + alpha / size × Σx²` and `factor = base^−beta` for each value.
    #[inline(always)]
    fn compute_factors(&self, input: &[f32], bases: &mut [f32], factors: &mut [f32]) {
        factors.iter_mut().zip(input).for_each(|(square, x)| *square = x * x);
        self.add_neighbours(factors, bases);
        let weight = self.alpha / self.size as f32;
        bases.iter_mut().for_each(|base| *base = 1.0 + weight * *base);
        let pairs = factors.iter_mut().zip(bases);
        if self.beta == 0.75 {
            pairs.for_each(|(factor, base)| *factor = 1.0 / (*base * base.sqrt()).sqrt());
        } else {
            pairs.for_each(|(factor, base)| *factor = libm::powf(*base, -self.beta));
        }
    }

    /// Adds the input's gradient to `sum`. `gradient` is the output's gradient.
    #[inline(always)]
    fn differentiate(
        &self,
        input: &[f32],
        gradient: &[f32],
        sum: &mut [f32],
        scratch: [&mut [f32]; 3],
    ) {
        let [bases, factors, neighbours] = scratch;
        self.compute_factors(input, bases, factors);
        // Reuse the scratch memory: `factors` becomes the part of the gradient that goes straight
        // to the same value, and `bases` the part that goes to each neighbour.
        for (((base, factor), x), gradient) in
            bases.iter_mut().zip(&mut *factors).zip(input).zip(gradient)
        {
            *factor *= gradient;
            *base = *factor * x / *base;
        }
        self.add_neighbours(bases, neighbours);
        let weight = 2.0 * self.alpha * self.beta / self.size as f32;
        for (((sum, direct), x), neighbours) in
            sum.iter_mut().zip(factors).zip(input).zip(neighbours)
        {
            *sum += *direct - weight * x * *neighbours;
        }
    }
}

impl Layer for Lrn {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        let (len, run, cost) = (self.image.len(), self.run_len(), output.len() * COST_PER_VALUE);
        let images =
            ctx.node_outputs[self.input].chunks_exact(len).zip(output.chunks_exact_mut(len));
        ctx.threads.run_tasks(cost, images, |(input, output), scratch| {
            for (input, output) in input.chunks(run).zip(output.chunks_mut(run)) {
                let [bases, factors] = scratch.resize_into_parts([input.len(); 2]);
                with_widest_simd(
                    #[inline(always)]
                    || {
                        self.compute_factors(input, bases, factors);
                        output
                            .iter_mut()
                            .zip(input)
                            .zip(factors)
                            .for_each(|((y, x), factor)| *y = x * *factor);
                    },
                );
            }
        });
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let (len, run, cost) =
            (self.image.len(), self.run_len(), back.output.len() * COST_PER_VALUE);
        let images =
            ctx.node_outputs[self.input].chunks_exact(len).zip(back.gradient.chunks_exact(len));
        let images = images.zip(back.node_gradients[self.input].chunks(len));
        ctx.threads.run_tasks(cost, images, |((input, gradient), mut sum), scratch| {
            for ((input, gradient), mut sum) in
                input.chunks(run).zip(gradient.chunks(run)).zip(sum.chunks(run))
            {
                let (sum, scratch) = (sum.values(), scratch.resize_into_parts([input.len(); 3]));
                with_widest_simd(
                    #[inline(always)]
                    || self.differentiate(input, gradient, sum, scratch),
                );
            }
        });
    }
}
