//! The interface that the CPU and CUDA back ends implement, and the numeric rules that both follow.

use outrigger_pserver::{Buf, BufMut};
use twox_hash::XxHash3_64;

use crate::data::Batch;
use crate::error::Result;
use crate::model::{BatchKeys, Dropout, Rescale};

/// A vector with a smaller norm is normalized to zero, because its gradient would be enormous.
pub(crate) const MIN_NORM: f64 = 1e-8;
/// In an in-batch loss, the logit of an item that must not count as a negative example.
pub(crate) const MASKED_LOGIT: f32 = -1e30;

/// Computes a graph's forward and backward passes, on the CPU or on GPUs.
pub(crate) trait Backend {
    /// Returns the graph's output, with a row for each sample.
    fn outputs(&mut self, inputs: BackendInputs<'_>) -> Result<&[f32]>;

    /// Returns the sum of the samples' losses, and writes the gradient of that sum to `gradients`,
    /// which have the shapes of the weights. The caller zeroes the gradients of sparse tables.
    ///
    /// A back end whose host is idle may pass each gradient to `on_gradient` as soon as the
    /// gradient is complete, so that sending overlaps with computing.
    fn gradients(
        &mut self,
        inputs: BackendInputs<'_>,
        gradients: &mut [BufMut],
        on_gradient: &mut GradientCallback<'_>,
    ) -> Result<f64>;
}

/// Receives a table's index and its complete gradient. The callback may take the buffer.
pub(crate) type GradientCallback<'a> = dyn FnMut(usize, &mut BufMut) -> Result<()> + 'a;

/// One batch, with the weights and the keys that a [`Backend`] needs to compute the batch.
#[derive(Clone, Copy)]
pub(crate) struct BackendInputs<'a> {
    pub batch: &'a Batch,
    /// For a back end on GPUs, a copy of the batch's numbers that a GPU can read in place.
    pub pooled_numbers: &'a Buf,
    /// The values of each parameter. A sparse parameter has only the rows that the batch uses.
    pub weights: &'a [Buf],
    /// The batch's keys, for each of the graph's lookups.
    pub keys: &'a [BatchKeys],
    pub mode: Mode,
}

/// Whether a batch is trained on or only scored. Dropout and the in-batch loss differ between the
/// two.
#[derive(Clone, Copy)]
pub(crate) enum Mode {
    /// The seed, the rank and the step decide which values dropout drops.
    Training {
        seed: u64,
        rank: u32,
        step: u64,
    },
    Testing,
}

/// Decides which values one dropout node drops. Each value gets a random number, which is a hash of
/// `key` and the value's index. The value is dropped if that number is below `threshold`.
pub(crate) struct DropoutMask {
    pub key: u64,
    pub threshold: u32,
    /// The factor by which the values that are not dropped are multiplied.
    pub keep_scale: f32,
}

impl Dropout {
    /// Derives the mask of `node` from `mode` alone. A step that is computed again after a crash
    /// therefore drops the same values, and no mask needs to be stored.
    pub fn mask(&self, mode: Mode, node: usize) -> DropoutMask {
        let Mode::Training { seed, rank, step } = mode else {
            let keep_scale = if self.rescale == Rescale::Testing { 1.0 - self.rate } else { 1.0 };
            return DropoutMask { key: 0, threshold: 0, keep_scale };
        };
        let seeds = [seed, rank.into(), step, node as u64].map(u64::to_le_bytes);
        DropoutMask {
            key: XxHash3_64::oneshot(seeds.as_flattened()),
            threshold: (f64::from(self.rate) * f64::from(u32::MAX)) as u32,
            keep_scale: if self.rescale == Rescale::Training {
                1.0 / (1.0 - self.rate)
            } else {
                1.0
            },
        }
    }
}
