//! The result of one command, in the form in which it is printed as JSON and saved.

use std::slice;

use serde::{Deserialize, Serialize};

use super::side_by_side::SideBySide;
use crate::context::RunContext;
use crate::soak::SoakResult;
use crate::{LatencyResult, StepResult, ThroughputResult};

/// All that one command has measured, and so the contents of one saved file.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Measurement {
    /// A benchmark or a soak over one transport.
    Single(Box<Report>),
    /// A benchmark over several transports.
    SideBySide(SideBySide),
}

impl Measurement {
    /// The run over each transport. There is at least one.
    pub fn runs(&self) -> &[Report] {
        match self {
            Self::Single(report) => slice::from_ref(report),
            Self::SideBySide(several) => several.runs(),
        }
    }

    /// The command's name.
    pub fn command(&self) -> &'static str {
        self.runs()[0].results.command()
    }

    /// A description that covers all runs.
    pub fn context(&self) -> RunContext {
        match self {
            Self::Single(report) => report.context.clone(),
            Self::SideBySide(several) => several.context(),
        }
    }
}

impl From<Report> for Measurement {
    fn from(report: Report) -> Self {
        Self::Single(Box::new(report))
    }
}

/// The outcome of one benchmark or soak over one transport: the description of the run, and its figures.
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
