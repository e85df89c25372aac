//! Trains the model of a TOML file on CSV, TSV or LibSVM data, through a pserver [`Client`].
//!
//! [`Trainer::prepare`] reads and checks every input without touching the network, and
//! [`Trainer::run`] trains, saves the model and tests it. A trainer may be killed at any moment:
//! run again with the same [`Options`], it ends with the same bits.
//!
//! [`Client`]: outrigger_pserver::Client

mod cpu;
mod data;
mod error;
mod evaluate;
mod export;
mod folder;
mod metrics;
mod model;
mod options;
mod settings;
mod steps;
mod trainer;

pub use self::data::{DataOptions, Decimal, Delimiter, Scaling};
pub use self::error::{Error, Place, Result};
pub use self::metrics::Metrics;
pub use self::options::Options;
pub use self::steps::Progress;
pub use self::trainer::{Prepared, Report, Trainer};
