//! The bias and the activation that end a dense layer or a convolution, in one pass each way.

use super::{Buffer, Pass, Span};
use crate::cuda::api::Context;
use crate::error::Result;
use crate::model::Activation;

/// The rows that one thread adds up.
const CHUNK: usize = 32;

pub(super) struct Bias {
    table: usize,
    /// That share one value of it.
    pixels: usize,
    activation: Activation,
    /// The partial sums go back and forth between these.
    sums: [Buffer<f32>; 2],
}

impl Bias {
    pub fn new(table: usize, pixels: usize, activation: Activation, context: Context) -> Self {
        Self { table, pixels, activation, sums: [Buffer::new(context), Buffer::new(context)] }
    }

    pub fn forward(&self, pass: &Pass<'_>) -> Result<()> {
        let (output, bias) = (pass.output(), pass.parameters[self.table].values());
        pass.kernels().activate(
            output.len(),
            output,
            output,
            bias,
            bias.len(),
            self.pixels,
            self.activation,
        )
    }

    /// Turns `gradient` into that of the product.
    pub fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let Self { pixels, activation, .. } = *self;
        let (kernels, bias) = (pass.kernels(), &pass.parameters[self.table]);
        let channels = bias.values().len();
        let samples = gradient.len() / (channels * pixels);
        let mut rows = samples.div_ceil(CHUNK) * pixels;
        let [mut from, mut to] = self.sums.each_mut();
        let sums = from.take(rows * channels)?;
        kernels.bias_back(
            sums.len(),
            sums,
            gradient,
            pass.output(),
            samples,
            CHUNK,
            channels,
            pixels,
            activation,
        )?;
        while rows > CHUNK {
            let fewer = to.take(rows.div_ceil(CHUNK) * channels)?;
            kernels.add_rows(
                fewer.len(),
                fewer.overwritten(),
                from.span(),
                rows,
                CHUNK,
                channels,
            )?;
            (from, to, rows) = (to, from, rows.div_ceil(CHUNK));
        }
        bias.learn(|sum| kernels.add_rows(channels, sum, from.span(), rows, CHUNK, channels))
    }
}
