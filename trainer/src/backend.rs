//! What the processor and the GPUs have in common: one interface, and the rules that both follow.

use outrigger_pserver::{Buf, BufMut};
use twox_hash::XxHash3_64;

use crate::data::Batch;
use crate::error::Result;
use crate::model::{BatchKeys, Dropout, Rescale};

/// A shorter vector has no direction to speak of, and its gradient would be enormous.
pub(crate) const LEAST_LENGTH: f64 = 1e-8;
/// The logit of an item that must not count as a wrong answer.
pub(crate) const RULED_OUT: f32 = -1e30;

/// Runs a graph.
pub(crate) trait Backend {
    /// The graph's output, a row for each sample.
    fn outputs(&mut self, work: Work<'_>) -> Result<&[f32]>;

    /// Returns the sum of the samples' losses, and leaves its gradient in `gradients`, which have
    /// the shapes of the weights. Those of sparse tables come zeroed.
    ///
    /// A back end that has time to spare shows `offer` each one as soon as it is complete.
    fn gradients(
        &mut self,
        work: Work<'_>,
        gradients: &mut [BufMut],
        offer: &mut Offer<'_>,
    ) -> Result<f64>;
}

/// Takes a table's number and its gradient, which it may take away.
pub(crate) type Offer<'a> = dyn FnMut(usize, &mut BufMut) -> Result<()> + 'a;

/// One batch, and all that it needs.
#[derive(Clone, Copy)]
pub(crate) struct Work<'a> {
    pub batch: &'a Batch,
    /// The values of each parameter. Of a sparse one, only the rows that the batch uses.
    pub weights: &'a [Buf],
    /// One for each of the graph's lookups.
    pub keys: &'a [BatchKeys],
    pub mode: Mode,
}

#[derive(Clone, Copy)]
pub(crate) enum Mode {
    /// These decide what dropout drops.
    Training {
        seed: u64,
        rank: u32,
        step: u64,
    },
    Testing,
}

/// Each value draws a lot from the key and its number. Below the threshold it is dropped.
pub(crate) struct Mask {
    pub key: u64,
    pub threshold: u32,
    /// The factor of the others.
    pub kept: f32,
}

impl Dropout {
    /// A step that is computed again after a crash drops the same, and no mask needs to be kept.
    pub fn mask(&self, mode: Mode, node: usize) -> Mask {
        let Mode::Training { seed, rank, step } = mode else {
            let kept = if self.rescale == Rescale::Testing { 1.0 - self.rate } else { 1.0 };
            return Mask { key: 0, threshold: 0, kept };
        };
        let names = [seed, rank.into(), step, node as u64].map(u64::to_le_bytes);
        Mask {
            key: XxHash3_64::oneshot(names.as_flattened()),
            threshold: (f64::from(self.rate) * f64::from(u32::MAX)) as u32,
            kept: if self.rescale == Rescale::Training { 1.0 / (1.0 - self.rate) } else { 1.0 },
        }
    }
}
