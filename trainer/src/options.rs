//! What the user asks of a trainer.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;

use crate::data::DataOptions;

/// One rank's part in a job. The ranks differ only in `rank`, and in where their files lie.
#[derive(Clone, Debug)]
pub struct Options {
    /// The model file.
    pub model: PathBuf,
    /// The training data of all ranks, in order.
    pub train_data: Vec<PathBuf>,
    /// What rank 0 tests the finished model on. May be empty.
    pub test_data: Vec<PathBuf>,
    /// Corrections to what is inferred about a table's columns.
    pub data: DataOptions,
    /// Takes this rank's folder and, from rank 0, `model.safetensors`.
    pub save_dir: PathBuf,
    /// This trainer's number, below `trainers`.
    pub rank: u32,
    /// How many trainers share the data.
    pub trainers: NonZeroU32,
    /// Decides the first weights and the order of the samples.
    pub seed: u64,
    /// Overrides the model file's passes over the data.
    pub passes: Option<NonZeroU64>,
    /// Overrides the model file's samples per step and trainer.
    pub batch_size: Option<NonZeroU32>,
    /// The steps between checkpoints. By default, as many as `replay_memory` allows.
    pub checkpoint_period: Option<NonZeroU64>,
    /// The bytes of past pushes that the client may hold.
    pub replay_memory: u64,
}
