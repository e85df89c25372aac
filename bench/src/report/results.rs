//! The result of one command, in the form in which it is printed as JSON and saved.

use serde::{Deserialize, Serialize};

use crate::context::RunContext;
use crate::soak::SoakResult;
use crate::{LatencyResult, StepResult, ThroughputResult};

/// The whole outcome of one benchmark or soak: the description of the run, and its figures.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the types say it")]
pub struct Report {
    #[serde(flatten)]
    pub context: RunContext,
    #[serde(flatten)]
    pub results: Results,
}

/// The figures of a [`Report`], by the command that measured them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named for its command")]
pub enum Results {
    Latency { results: Vec<LatencyResult> },
    Throughput { results: Vec<ThroughputResult> },
    Step { results: Vec<StepResult> },
    Soak(Box<SoakResult>),
}

impl Results {
    /// The command's name.
    pub fn command(&self) -> &'static str {
        match self {
            Self::Latency { .. } => "latency",
            Self::Throughput { .. } => "throughput",
            Self::Step { .. } => "step",
            Self::Soak(_) => "soak",
        }
    }
}
