//! Drops values at random. Which ones is a function of the seed, the rank, the step and the node.

use super::crew::widest;
use super::{Backflow, Layer, Pass};
use crate::backend::Mask;
use crate::model::Dropout;

impl Dropout {
    /// Shows `put` each value of `target`, with that of `source` as it is after dropout.
    fn apply(
        &self,
        pass: &Pass<'_>,
        source: &[f32],
        target: &mut [f32],
        put: impl Fn(&mut f32, f32),
    ) {
        let pairs = target.iter_mut().zip(source);
        let Mask { key, threshold, kept } = self.mask(pass.inputs.mode, pass.earlier.len());
        if threshold == 0 {
            return pairs.for_each(|(target, value)| put(target, value * kept));
        }
        widest(
            #[inline(always)]
            || {
                for (index, (target, value)) in pairs.enumerate() {
                    let lot = mix(mix(index as u32 ^ key as u32) ^ (key >> 32) as u32);
                    put(target, value * if lot < threshold { 0.0 } else { kept });
                }
            },
        );
    }
}

/// MurmurHash3's last step, in which each bit of `word` affects all of the result.
#[inline(always)]
fn mix(word: u32) -> u32 {
    let word = (word ^ (word >> 16)).wrapping_mul(0x85eb_ca6b);
    let word = (word ^ (word >> 13)).wrapping_mul(0xc2b2_ae35);
    word ^ (word >> 16)
}

impl Layer for Dropout {
    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]) {
        self.apply(pass, &pass.earlier[self.input], output, |output, value| *output = value);
    }

    fn backward(&mut self, pass: &Pass<'_>, flow: Backflow<'_, '_, '_>) {
        let sums = flow.earlier[self.input].values();
        self.apply(pass, flow.gradient, sums, |sum, gradient| *sum += gradient);
    }
}
