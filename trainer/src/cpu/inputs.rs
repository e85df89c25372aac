//! Reads the batch's numbers into the graph, and converts images between the channels-last layout
//! of this back end and the usual channels-first one.

use super::matrix::{set, transpose};
use super::{BackwardContext, Layer, LayerContext};
use crate::model::Image;

/// The cost of moving one value to its transposed position.
const MOVE_COST: usize = 64;

/// Selects these columns of the batch's numbers.
pub(super) struct Numbers<'a>(pub &'a [usize]);

impl Layer for Numbers<'_> {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        let numbers = &ctx.inputs.batch.numbers;
        if numbers.len() == output.len() && self.0.is_sorted() {
            output.copy_from_slice(numbers);
            return;
        }
        let rows = numbers.chunks_exact(numbers.len() / ctx.rows());
        for (output, row) in output.chunks_exact_mut(self.0.len()).zip(rows) {
            output.iter_mut().zip(self.0).for_each(|(output, &column)| *output = row[column]);
        }
    }

    fn backward(&mut self, _: &LayerContext<'_>, _: BackwardContext<'_, '_, '_>) {}
}

/// Reads the batch's numbers as channels-last images.
pub(super) struct ImageInput(pub Image);

impl Layer for ImageInput {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        transpose_each(ctx, &ctx.inputs.batch.numbers, self.0.channels, output);
    }

    fn backward(&mut self, _: &LayerContext<'_>, _: BackwardContext<'_, '_, '_>) {}
}

/// Turns a channels-last image into a vector that is ordered channel by channel.
pub(super) struct Flatten {
    pub input: usize,
    pub image: Image,
}

impl Layer for Flatten {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        transpose_each(ctx, &ctx.node_outputs[self.input], self.image.pixels(), output);
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let len = self.image.len();
        let samples =
            back.gradient.chunks_exact(len).zip(back.node_gradients[self.input].chunks(len));
        ctx.threads.run_tasks(
            back.gradient.len() * MOVE_COST,
            samples,
            |(gradient, mut sum), _| {
                transpose(gradient, self.image.channels, sum.values(), |sum, value| *sum += value);
            },
        );
    }
}

/// Transposes each sample of `source`, which is a matrix of `rows` rows.
fn transpose_each(ctx: &LayerContext<'_>, source: &[f32], rows: usize, target: &mut [f32]) {
    let len = source.len() / ctx.rows();
    let samples = source.chunks_exact(len).zip(target.chunks_exact_mut(len));
    ctx.threads.run_tasks(source.len() * MOVE_COST, samples, |(source, target), _| {
        transpose(source, rows, target, set)
    });
}
