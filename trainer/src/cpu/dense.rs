//! `activation(input × weightᵀ + bias)`, with a row of the weight for each output, as in PyTorch.

use super::buffer::Buffer;
use super::matrix::{Matrix, MatrixMut, add_rows, set, transpose};
use super::{BackwardContext, Layer, LayerContext, Mode};
use crate::model::Dense;

/// A fully connected node, with scratch memory for transposing a small batch.
pub(super) struct DenseLayer {
    dense: Dense,
    scratch: Buffer,
}

impl DenseLayer {
    pub fn new(dense: Dense) -> Self {
        Self { dense, scratch: Buffer::default() }
    }
}

impl Layer for DenseLayer {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        let bias = ctx.parameter(self.dense.bias);
        let (width, rows) = (bias.len(), output.len() / bias.len());
        output.chunks_exact_mut(width).for_each(|row| row.copy_from_slice(bias));
        if let Some(weight) = self.dense.weight {
            let (input, weight) =
                (&ctx.node_outputs[self.dense.input], Matrix::new(ctx.parameter(weight), width));
            // A sample's score must not depend on the size of its batch. A single output is always
            // computed by the same dot product.
            let is_in_order = matches!(ctx.inputs.mode, Mode::Testing) && width > 1;
            if 4 * rows > width {
                let target = MatrixMut::new(output, rows).adding(true).in_order(is_in_order);
                target.multiply_parallel(
                    ctx.threads,
                    Matrix::new(input, rows),
                    weight.transposed(),
                );
            } else {
                // Transpose the small batch instead of the far larger weight.
                let [columns, product] =
                    self.scratch.resize_into_parts([input.len(), output.len()]);
                transpose(input, rows, columns, set);
                let columns = Matrix::new(columns, input.len() / rows);
                if is_in_order {
                    // The sums begin with the bias, as those of a large batch do.
                    transpose(output, rows, product, set);
                    let target = MatrixMut::new(product, width).adding(true).in_order(true);
                    target.multiply_parallel(ctx.threads, weight, columns);
                    transpose(product, width, output, set);
                } else {
                    MatrixMut::new(product, width).multiply_parallel(ctx.threads, weight, columns);
                    transpose(product, width, output, |sum, value| *sum += value);
                }
            }
        }
        self.dense.activation.forward_parallel(ctx.threads, output);
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let Dense { input, weight, bias, activation } = self.dense;
        let width = ctx.parameter(bias).len();
        let rows = back.output.len() / width;
        activation.backward(back.output, back.gradient);
        add_rows(back.parameters[bias].values(), back.gradient);

        let Some(weight) = weight else { return };
        let gradient = Matrix::new(back.gradient, rows);
        let target = back.parameters[weight].as_matrix(width);
        target.multiply_parallel(
            ctx.threads,
            gradient.transposed(),
            Matrix::new(&ctx.node_outputs[input], rows),
        );
        if back.node_gradients[input].is_needed() {
            let weight = Matrix::new(ctx.parameter(weight), width);
            back.node_gradients[input].as_matrix(rows).multiply_parallel(
                ctx.threads,
                gradient,
                weight,
            );
        }
    }
}
