//! What a trainer tells its caller as it goes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::metrics::Metrics;

/// Something that happened in training, as [`Trainer::run`](crate::Trainer::run) reports it to its
/// caller. Steps count from 1 and across passes. Passes count from 1.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum TrainingEvent {
    /// This rank takes part in the job for the first time.
    Began,
    /// This rank has pushed a step.
    Step(Progress),
    /// Something failed, and training goes on.
    Recovered {
        /// The last step that is done. Later steps that were reported before will be reported
        /// again.
        step: u64,
        /// What the rank recovered from.
        cause: Recovery,
    },
    /// Rank 0 has tested the model at the end of a pass.
    Tested {
        /// The pass, or 0 if the job has no passes.
        pass: u64,
        /// The last step of the pass.
        step: u64,
        /// The result of the test.
        metrics: Metrics,
    },
}

/// A step that this rank has just pushed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The pass, from 1.
    pub pass: u64,
    /// The step, from 1 and across passes. After a restart it goes back to a checkpoint.
    pub step: u64,
    /// The number of samples that this rank had in the step.
    pub samples: u64,
    /// The sum of the losses of those samples.
    pub loss: f64,
    /// The frames that have failed their checksums since this process started.
    pub damaged_frames: u64,
}

/// What a rank has recovered from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Recovery {
    /// This rank was restarted, and went back to a checkpoint.
    TrainerRestarted,
    /// This rank could not replay all the steps that a shard had lost, and went back to a
    /// checkpoint.
    StartedOver,
    /// A shard was restarted, and caught up.
    PserverRestarted,
    /// A connection broke, or the shards went back for another trainer that was restarted.
    Reconnected,
}

impl fmt::Display for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TrainerRestarted => "this trainer was restarted, and went back to a checkpoint",
            Self::StartedOver => {
                "a pserver lost more than could be replayed, and the job went back to a checkpoint"
            }
            Self::PserverRestarted => "a pserver was restarted, and caught up",
            Self::Reconnected => "a connection broke, or another trainer was restarted",
        })
    }
}
