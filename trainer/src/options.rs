//! What the user asks of a trainer.

use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use crate::data::{DataOptions, Share};
use crate::model::Override;
use crate::weights::{MODEL_NAME, MissingParameter};

/// The options of one worker of a job. The workers differ only in `worker`, and in where their files lie.
#[derive(Clone, Debug)]
pub struct Options {
    /// The model file.
    pub model: PathBuf,
    /// Values that replace those of the model file, in this order.
    pub overrides: Vec<Override>,
    /// The training data of all ranks, in order.
    pub train_data: Vec<PathBuf>,
    /// Whether `train_data` is read by this rank alone, instead of being shared among all ranks.
    pub has_own_data: bool,
    /// The data on which rank 0 tests the model after each pass. May be empty.
    pub test_data: Vec<PathBuf>,
    /// Corrections to what is inferred about a table's columns.
    pub data: DataOptions,
    /// The directory that holds this rank's folder and, on rank 0, `model.safetensors`.
    pub save_dir: PathBuf,
    /// The object store that holds the job's checkpoints, and gets its finished model.
    pub object_store: Option<ObjectStore>,
    /// This trainer's number, below `workers`. Worker 0 has rank 0.
    pub worker: u32,
    /// How many trainer processes share the ranks. That does not change the result.
    pub workers: NonZeroU32,
    /// How many ranks share the data.
    pub trainers: NonZeroU32,
    /// Whether `trainers` counts only for a new job, and a job that has begun keeps its own number.
    pub takes_trainers_from_job: bool,
    /// Decides the initial weights and the order of the samples.
    pub seed: u64,
    /// A saved model, ours or Paddle's, from which the initial weights are loaded. An earlier job's
    /// directory gives the optimizers' state too.
    pub init_model: Option<PathBuf>,
    /// What becomes of a parameter that `init_model` lacks.
    pub missing_parameter: MissingParameter,
    /// Overrides the model file's number of passes over the data. With 0 passes, the initial
    /// weights are tested and saved.
    pub passes: Option<u64>,
    /// Overrides the model file's samples per step and trainer.
    pub batch_size: Option<NonZeroU32>,
    /// The steps between checkpoints. By default it depends on the size of a push, and
    /// checkpoints may be skipped.
    pub checkpoint_period: Option<NonZeroU64>,
    /// The bytes of past pushes that the client may hold.
    pub replay_memory: u64,
    /// The number of passes after which rank 0 saves an intermediate model.
    pub saving_period: Option<NonZeroU64>,
    /// Whether each intermediate model replaces the one before.
    pub keeps_one_pass: bool,
    /// Whether each batch's rows are pulled a step ahead. That does not change the result.
    pub looks_ahead: bool,
    /// The threads that compute the layers. Their number does not change the result.
    pub threads: NonZeroUsize,
    /// The GPUs that compute the layers, or `None` to compute on the CPU.
    pub gpus: Option<Gpus>,
    /// Whether a job may continue on other GPUs or libraries than it has used, with other bits.
    pub allows_other_gpus: bool,
}

/// A job's prefix in an object store.
#[derive(Clone, Debug)]
pub struct ObjectStore {
    /// The prefix, as `s3://BUCKET/PREFIX`.
    pub url: String,
    /// How long the upload of the model may keep failing.
    pub timeout: Duration,
}

/// NVIDIA GPUs that share each batch. Their kind, their number and the precision decide the bits.
#[derive(Clone, Debug)]
pub struct Gpus {
    /// CUDA device numbers, in the order in which the GPUs' gradients are added. A number may be
    /// repeated.
    pub ids: Vec<u32>,
    /// Whether products and convolutions may round their factors to TF32, for the tensor cores.
    pub uses_tf32: bool,
}

impl Options {
    /// Where rank 0 saves the finished model.
    pub fn model_path(&self) -> PathBuf {
        self.save_dir.join(MODEL_NAME)
    }

    /// The ranks that this worker computes.
    pub(crate) fn ranks(&self) -> Range<u32> {
        outrigger_pserver::ranks_of_worker(self.worker, self.workers, self.trainers.get())
    }

    /// A rank's part of `train_data`.
    pub(crate) fn share(&self, rank: u32) -> Share {
        if self.has_own_data {
            Share { rank: 0, ranks: 1 }
        } else {
            Share { rank, ranks: self.trainers.get() }
        }
    }

    /// Where rank 0 saves the model after `passes_done` passes. The folders count from 0, as
    /// Paddle's do.
    pub(crate) fn pass_model_path(&self, passes_done: u64) -> PathBuf {
        self.save_dir.join(format!("pass-{:05}", passes_done - 1)).join(MODEL_NAME)
    }
}
