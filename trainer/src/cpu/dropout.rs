//! Drops values at random. Which ones is a function of the seed, the rank, the step and the node,
//! so a step that is computed again after a crash drops the same.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::{Backflow, Layer, Mode, Pass};
use crate::model::{Dropout, Rescale};

/// Keeps these numbers apart from those that shuffle the data, which use stream 0.
const STREAM: u64 = 1;

pub(super) struct DropoutLayer {
    dropout: Dropout,
    /// One for each value. Those below the rate, in 65,536ths, are dropped.
    lots: Vec<u16>,
}

impl DropoutLayer {
    pub fn new(dropout: Dropout) -> Self {
        Self { dropout, lots: Vec::new() }
    }

    /// What each value is multiplied by in training.
    fn factors(&self) -> impl Iterator<Item = f32> {
        let threshold = (self.dropout.rate * 65_536.0).round() as u16;
        let kept = match self.dropout.rescale {
            Rescale::Training => 1.0 / (1.0 - self.dropout.rate),
            Rescale::Testing => 1.0,
        };
        self.lots.iter().map(move |&lot| if u16::from_le(lot) < threshold { 0.0 } else { kept })
    }
}

impl Layer for DropoutLayer {
    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]) {
        self.lots.resize(output.len(), 0);
        let values = output.iter_mut().zip(&*pass.earlier[self.dropout.input]);
        match (pass.inputs.mode, self.dropout.rescale) {
            (Mode::Training { seed, rank, step }, _) => {
                let key = [seed, rank.into(), step, pass.earlier.len() as u64];
                let mut generator = ChaCha8Rng::from_seed(bytemuck::cast(key.map(u64::to_le)));
                generator.set_stream(STREAM);
                generator.fill_bytes(bytemuck::cast_slice_mut(&mut self.lots));
                values.zip(self.factors()).for_each(|((y, x), factor)| *y = x * factor);
            }
            (Mode::Testing, Rescale::Training) => values.for_each(|(y, x)| *y = *x),
            (Mode::Testing, Rescale::Testing) => {
                values.for_each(|(y, x)| *y = x * (1.0 - self.dropout.rate))
            }
        }
    }

    fn backward(&mut self, _: &Pass<'_>, flow: Backflow<'_, '_, '_>) {
        let sums = flow.earlier[self.dropout.input].values().iter_mut().zip(flow.gradient);
        sums.zip(self.factors()).for_each(|((sum, gradient), factor)| *sum += *gradient * factor);
    }
}
