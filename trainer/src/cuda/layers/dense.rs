//! `activation(input × weightᵀ + bias)`

use super::bias::Bias;
use super::{Layer, Pass, Span};
use crate::cuda::api::{Context, Matrix};
use crate::error::Result;
use crate::model::Dense;

pub(super) struct DenseLayer {
    dense: Dense,
    bias: Bias,
}

impl DenseLayer {
    pub fn new(dense: Dense, context: Context) -> Self {
        Self { dense, bias: Bias::new(dense.bias, 1, dense.activation, context) }
    }

    /// The vectors that go in, the input and the weight.
    fn factors<'a>(&self, pass: &Pass<'a>, weight: usize) -> (usize, Matrix<'a>, Matrix<'a>) {
        let width = pass.width(pass.node);
        let rows = pass.output().len() / width;
        let input = Matrix::new(pass.values(self.dense.input), rows);
        (rows, input, Matrix::new(pass.parameters[weight].values(), width))
    }
}

impl Layer for DenseLayer {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        match self.dense.weight.map(|weight| self.factors(pass, weight)) {
            Some((_, input, weight)) => {
                pass.device.blas.multiply(
                    pass.output().overwritten(),
                    1.0,
                    input,
                    weight.transposed(),
                )?;
            }
            None => pass.device.compute.zero(pass.output())?,
        }
        self.bias.forward(pass)
    }

    fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        self.bias.backward(pass, gradient)?;
        let Some(table) = self.dense.weight else { return Ok(()) };
        let (rows, input, weight) = self.factors(pass, table);
        let (blas, gradient) = (&pass.device.blas, Matrix::new(gradient, rows));
        pass.parameters[table]
            .learn(|sum| blas.multiply(sum, 1.0, gradient.transposed(), input))?;
        pass.nodes[self.dense.input].learn(|sum| blas.multiply(sum, 1.0, gradient, weight))
    }
}
