//! Trains the model of a TOML file on tables, sequences or pictures, through a pserver [`Client`].
//!
//! [`Trainer::prepare`] reads and checks every input before it joins a job, and
//! [`Trainer::run`] trains, saves the model and tests it. A trainer may be killed at any moment:
//! run again with the same [`Options`], it ends with the same bits. A [`Predictor`] scores new
//! data with the saved model, and an [`Export`] writes it in other forms.
//!
//! [`Client`]: outrigger_pserver::Client

mod backend;
mod cpu;
mod cuda;
mod data;
mod engine;
mod error;
mod evaluate;
mod event;
mod folder;
mod loss;
mod metrics;
mod model;
mod options;
mod predict;
mod run;
mod settings;
mod steps;
mod trainer;
mod weights;

pub use self::data::{DataOptions, Decimal, Delimiter, Scaling};
pub use self::error::{Error, Place, Result};
pub use self::event::{Event, Progress, Recovery};
pub use self::metrics::Metrics;
pub use self::options::{Gpus, Options};
pub use self::predict::{Prediction, Predictions, Predictor};
pub use self::trainer::{Prepared, Report, Trainer};
pub use self::weights::{Export, Exported, Format, MissingParameter};
