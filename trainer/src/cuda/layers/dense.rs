//! Fully connected layers: `activation(input × weightᵀ + bias)`.

use super::bias::Bias;
use super::{Layer, LayerContext, Span};
use crate::cuda::api::{Context, Matrix};
use crate::error::Result;
use crate::model::Dense;

/// A fully connected node, which cuBLAS computes.
pub(super) struct DenseLayer {
    dense: Dense,
    bias: Bias,
}

impl DenseLayer {
    pub fn new(dense: Dense, context: Context) -> Self {
        Self { dense, bias: Bias::new(dense.bias, 1, dense.activation, context) }
    }

    /// Returns the number of input vectors, the input and the weight.
    fn factors<'a>(
        &self,
        ctx: &LayerContext<'a>,
        weight: usize,
    ) -> (usize, Matrix<'a>, Matrix<'a>) {
        let width = ctx.width(ctx.node);
        let rows = ctx.output().len() / width;
        let input = Matrix::new(ctx.values(self.dense.input), rows);
        (rows, input, Matrix::new(ctx.parameters[weight].values(), width))
    }
}

impl Layer for DenseLayer {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        match self.dense.weight.map(|weight| self.factors(ctx, weight)) {
            Some((_, input, weight)) => {
                ctx.device.blas.multiply(
                    ctx.output().overwritten(),
                    1.0,
                    input,
                    weight.transposed(),
                )?;
            }
            None => ctx.device.compute.zero(ctx.output())?,
        }
        self.bias.forward(ctx)
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        self.bias.backward(ctx, gradient)?;
        let Some(table) = self.dense.weight else { return Ok(()) };
        let (rows, input, weight) = self.factors(ctx, table);
        let (blas, gradient) = (&ctx.device.blas, Matrix::new(gradient, rows));
        ctx.parameters[table]
            .add_gradient(|sum| blas.multiply(sum, 1.0, gradient.transposed(), input))?;
        ctx.nodes[self.dense.input].add_gradient(|sum| blas.multiply(sum, 1.0, gradient, weight))
    }
}
