//! The bias and the activation that end a dense layer or a convolution, in one pass each way.

use super::{Buffer, LayerContext, Span};
use crate::cuda::api::Context;
use crate::error::Result;
use crate::model::Activation;

/// The number of rows that one thread adds up.
const ROWS_PER_THREAD: usize = 32;

/// Adds a layer's bias and applies its activation. The backward pass sums the bias's gradient in a
/// fixed order.
pub(super) struct Bias {
    /// The index of the bias among the parameters.
    table: usize,
    /// The number of pixels that share one value of the bias. It is 1 for a dense layer.
    pixels: usize,
    activation: Activation,
    /// The partial sums go back and forth between these two buffers.
    sums: [Buffer<f32>; 2],
}

impl Bias {
    pub fn new(table: usize, pixels: usize, activation: Activation, context: Context) -> Self {
        Self { table, pixels, activation, sums: [Buffer::new(context), Buffer::new(context)] }
    }

    pub fn forward(&self, ctx: &LayerContext<'_>) -> Result<()> {
        let (output, bias) = (ctx.output(), ctx.parameters[self.table].values());
        ctx.kernels().activate(
            output.len(),
            output,
            output,
            bias,
            bias.len(),
            self.pixels,
            self.activation,
        )
    }

    /// Computes the bias's gradient, and turns `gradient` into the gradient from before the
    /// activation.
    pub fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let Self { pixels, activation, .. } = *self;
        let (kernels, bias) = (ctx.kernels(), &ctx.parameters[self.table]);
        let channels = bias.values().len();
        let samples = gradient.len() / (channels * pixels);
        let mut rows = samples.div_ceil(ROWS_PER_THREAD) * pixels;
        let [mut from, mut to] = self.sums.each_mut();
        let sums = from.resize(rows * channels)?;
        kernels.bias_back(
            sums.len(),
            sums,
            gradient,
            ctx.output(),
            samples,
            ROWS_PER_THREAD,
            channels,
            pixels,
            activation,
        )?;
        // Reduce the partial sums in rounds, until one thread per channel can add up the rest.
        while rows > ROWS_PER_THREAD {
            let reduced = to.resize(rows.div_ceil(ROWS_PER_THREAD) * channels)?;
            kernels.add_rows(
                reduced.len(),
                reduced.overwritten(),
                from.span(),
                rows,
                ROWS_PER_THREAD,
                channels,
            )?;
            (from, to, rows) = (to, from, rows.div_ceil(ROWS_PER_THREAD));
        }
        bias.add_gradient(|sum| {
            kernels.add_rows(channels, sum, from.span(), rows, ROWS_PER_THREAD, channels)
        })
    }
}
