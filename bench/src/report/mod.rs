//! Results with what they were measured on: as JSON, as table rows, as a page, and compared.

mod compare;
mod curves;
mod html;
mod page;
mod read;
mod rows;
mod soak;

use serde::{Deserialize, Serialize};

pub use crate::context::Context;
use crate::soak::SoakResult;
use crate::{Latency, Step, Throughput};
pub use compare::{Change, Comparison, Thresholds, compare};
pub use page::page;
pub use rows::{Row, headline};

/// One command's result, as `--json` prints it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the types say it")]
pub struct Report {
    #[serde(flatten)]
    pub context: Context,
    #[serde(flatten)]
    pub results: Results,
}

/// What a command found.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named for its command")]
pub enum Results {
    Latency { results: Vec<Latency> },
    Throughput { results: Vec<Throughput> },
    Step { results: Vec<Step> },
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
