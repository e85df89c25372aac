//! Dropout. Which values are dropped is a function of the seed, the rank, the step and the node.

use super::thread_pool::with_widest_simd;
use super::{BackwardContext, Layer, LayerContext};
use crate::backend::DropoutMask;
use crate::model::Dropout;

impl Dropout {
    /// Calls `store` with each slot of `target`, and the matching value of `source` after dropout.
    fn apply(
        &self,
        ctx: &LayerContext<'_>,
        source: &[f32],
        target: &mut [f32],
        store: impl Fn(&mut f32, f32),
    ) {
        let pairs = target.iter_mut().zip(source);
        let DropoutMask { key, threshold, keep_scale } =
            self.mask(ctx.inputs.mode, ctx.node_outputs.len());
        if threshold == 0 {
            for (target, value) in pairs {
                store(target, value * keep_scale);
            }
            return;
        }
        with_widest_simd(
            #[inline(always)]
            || {
                for (index, (target, value)) in pairs.enumerate() {
                    let random = mix(mix(index as u32 ^ key as u32) ^ (key >> 32) as u32);
                    store(target, value * if random < threshold { 0.0 } else { keep_scale });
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
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        self.apply(ctx, &ctx.node_outputs[self.input], output, |output, value| *output = value);
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let sums = back.node_gradients[self.input].values();
        self.apply(ctx, back.gradient, sums, |sum, gradient| *sum += gradient);
    }
}
