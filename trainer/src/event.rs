//! What a trainer tells its caller as it goes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::metrics::Metrics;

/// Steps count from 1 and across passes, and passes from 1.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event {
    /// This rank takes part in the job for the first time.
    Began,
    /// This rank has pushed a step.
    Step(Progress),
    /// Something failed, and training goes on.
    Recovered {
        /// The last step that is done. Later ones that were reported before will be again.
        step: u64,
        /// What it was.
        cause: Recovery,
    },
    /// Rank 0 has tested the model at the end of a pass.
    Tested {
        /// The pass, or 0 in a job of none.
        pass: u64,
        /// Its last step.
        step: u64,
        /// The result.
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
    /// This rank's samples in the step.
    pub samples: u64,
    /// The sum of their losses.
    pub loss: f64,
}

/// What a rank has recovered from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Recovery {
    /// It was restarted itself, and went back to a checkpoint.
    TrainerRestarted,
    /// It could not replay all that a shard had lost, and went back to a checkpoint.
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
