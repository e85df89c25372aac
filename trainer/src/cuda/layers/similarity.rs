//! Dot products and cosines.

use super::{Buffer, Layer, Mirror, Pass, Span};
use crate::backend::{LEAST_LENGTH, Mode, RULED_OUT};
use crate::cuda::api::{Context, Matrix};
use crate::error::Result;
use crate::model::Dot;

pub(super) struct Normalize {
    input: usize,
    inverse_lengths: Buffer<f32>,
    alongs: Buffer<f32>,
}

impl Normalize {
    pub fn new(input: usize, context: Context) -> Self {
        Self { input, inverse_lengths: Buffer::new(context), alongs: Buffer::new(context) }
    }
}

impl Layer for Normalize {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        let (kernels, input, width) =
            (pass.kernels(), pass.values(self.input), pass.width(self.input));
        let inverses = self.inverse_lengths.take(pass.rows())?;
        kernels.inverse_lengths(pass.rows(), inverses, input, width, LEAST_LENGTH as f32)?;
        kernels.scale_rows(input.len(), pass.output().overwritten(), input, inverses, width, 1.0)
    }

    fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let (kernels, units, width) = (pass.kernels(), pass.output(), pass.width(self.input));
        let (alongs, inverses) = (self.alongs.take(pass.rows())?, self.inverse_lengths.span());
        kernels.dot_rows(pass.rows(), alongs, gradient, units, width, 1.0)?;
        pass.nodes[self.input].learn(|sum| {
            kernels.normalize_back(units.len(), sum, gradient, units, alongs, inverses, width)
        })
    }
}

impl Layer for Dot {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        let ([left, right], width) =
            (self.inputs.map(|input| pass.values(input)), pass.width(self.inputs[0]));
        pass.kernels().dot_rows(pass.rows(), pass.output(), left, right, width, self.scale)
    }

    fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        self.sides().into_iter().try_for_each(|(input, other)| {
            let (other, width) = (pass.values(other), pass.width(other));
            pass.nodes[input].learn(|sum| {
                pass.kernels().scale_rows(other.len(), sum, other, gradient, width, self.scale)
            })
        })
    }
}

/// This GPU's samples with the whole batch's items, which the network gathers and scatters.
pub(super) struct AllPairs {
    dot: Dot,
    items: Mirror<u64>,
    log_counts: Vec<f32>,
    corrections: Mirror<f32>,
}

impl AllPairs {
    pub fn new(dot: Dot, context: Context) -> Result<Self> {
        let (items, corrections) = (Mirror::new(context)?, Mirror::new(context)?);
        Ok(Self { dot, items, log_counts: Vec::new(), corrections })
    }

    fn factors<'a>(&self, pass: &Pass<'a>) -> (Matrix<'a>, Matrix<'a>) {
        let samples = Matrix::new(pass.values(self.dot.inputs[0]), pass.rows());
        (samples, Matrix::new(pass.items.values(), pass.work.batch.rows()))
    }
}

impl Layer for AllPairs {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        let (batch, logits, (left, right)) = (pass.work.batch, pass.output(), self.factors(pass));
        pass.device.blas.multiply(
            logits.overwritten(),
            self.dot.scale,
            left,
            right.transposed(),
        )?;
        self.log_counts.clear();
        if let Mode::Training { .. } = pass.work.mode {
            self.log_counts.extend(batch.item_counts.iter().copied().map(libm::logf));
        }
        let items = self.items.set(pass.device, &batch.items)?;
        let corrections = self.corrections.set(pass.device, &self.log_counts)?;
        pass.kernels().correct_pairs(
            logits.len(),
            logits,
            items,
            corrections,
            pass.share.start,
            batch.rows(),
            RULED_OUT,
        )
    }

    fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let (blas, scale, (left, right)) = (&pass.device.blas, self.dot.scale, self.factors(pass));
        let gradient = Matrix::new(gradient, pass.rows());
        pass.nodes[self.dot.inputs[0]].learn(|sum| blas.multiply(sum, scale, gradient, right))?;
        pass.items.learn(|sum| blas.multiply(sum, scale, gradient.transposed(), left))
    }
}
