//! `activation(input × weightᵀ + bias)`, with a row of the weight for each output, as in PyTorch.

use super::buffer::Buffer;
use super::matrix::{Matrix, Target, add_rows, set, transpose};
use super::{Backflow, Layer, Pass};
use crate::model::Dense;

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
    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]) {
        let bias = pass.parameter(self.dense.bias);
        let (width, rows) = (bias.len(), output.len() / bias.len());
        output.chunks_exact_mut(width).for_each(|row| row.copy_from_slice(bias));
        if let Some(weight) = self.dense.weight {
            let (input, weight) =
                (&pass.earlier[self.dense.input], Matrix::new(pass.parameter(weight), width));
            if 4 * rows > width {
                let target = Target::new(output, rows).adding(true);
                target.multiply_with(pass.crew, Matrix::new(input, rows), weight.transposed());
            } else {
                // One factor has to be transposed, and here the weight is by far the larger.
                let [columns, product] = self.scratch.take_parts([input.len(), output.len()]);
                transpose(input, rows, columns, set);
                let columns = Matrix::new(columns, input.len() / rows);
                Target::new(product, width).multiply_with(pass.crew, weight, columns);
                transpose(product, width, output, |sum, value| *sum += value);
            }
        }
        self.dense.activation.forward_with(pass.crew, output);
    }

    fn backward(&mut self, pass: &Pass<'_>, flow: Backflow<'_, '_, '_>) {
        let Dense { input, weight, bias, activation } = self.dense;
        let width = pass.parameter(bias).len();
        let rows = flow.output.len() / width;
        activation.backward(flow.output, flow.gradient);
        add_rows(flow.parameters[bias].values(), flow.gradient);

        let Some(weight) = weight else { return };
        let gradient = Matrix::new(flow.gradient, rows);
        let target = flow.parameters[weight].target(width);
        target.multiply_with(
            pass.crew,
            gradient.transposed(),
            Matrix::new(&pass.earlier[input], rows),
        );
        if flow.earlier[input].is_wanted() {
            let weight = Matrix::new(pass.parameter(weight), width);
            flow.earlier[input].target(rows).multiply_with(pass.crew, gradient, weight);
        }
    }
}
