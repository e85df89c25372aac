//! `activation(input × weightᵀ + bias)`, with a row of the weight for each output, as in PyTorch.

use super::matrix::{Matrix, add, add_product};
use super::{Backflow, Inputs, Layer};
use crate::model::Dense;

impl Layer for Dense {
    fn forward(&self, inputs: Inputs<'_>, earlier: &[Vec<f32>], output: &mut [f32]) {
        let bias = inputs.parameters[self.bias];
        output.chunks_exact_mut(bias.len()).for_each(|row| row.copy_from_slice(bias));
        if let Some(weight) = self.weight {
            let input = Matrix::new(&earlier[self.input], inputs.batch.rows());
            add_product(
                output,
                input,
                Matrix::new(inputs.parameters[weight], bias.len()).transposed(),
            );
        }
        self.activation.forward(output);
    }

    fn backward(&self, inputs: Inputs<'_>, earlier: &[Vec<f32>], flow: Backflow<'_, '_>) {
        let (rows, width) = (inputs.batch.rows(), inputs.parameters[self.bias].len());
        self.activation.backward(flow.output, flow.output_gradient);
        for row in flow.output_gradient.chunks_exact(width) {
            add(flow.parameter_gradients[self.bias], row);
        }

        let Some(weight) = self.weight else { return };
        let gradient = Matrix::new(flow.output_gradient, rows);
        let input = Matrix::new(&earlier[self.input], rows);
        add_product(flow.parameter_gradients[weight], gradient.transposed(), input);
        let input_gradient = &mut flow.earlier_gradients[self.input];
        if !input_gradient.is_empty() {
            add_product(input_gradient, gradient, Matrix::new(inputs.parameters[weight], width));
        }
    }
}
