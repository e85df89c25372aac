//! The inside of the `outrigger` command's `train`, `predict` and `export`.
//!
//! **This crate has no public API.** It is published so that the command can be installed, and any
//! release may change any of it. What lasts is the command's flags, JSON and files.

// `Trainer::prepare` reads and checks every input before it joins a job, and `Trainer::run` trains
// through a pserver's client, saves the model and tests it. A trainer may be killed at any moment:
// run again with the same `Options`, it ends with the same bits. A `Predictor` scores new data with
// the saved model, and an `Export` writes it in other forms.

mod backend;
mod batch_source;
mod best_pass;
mod checked_inputs;
mod cpu;
mod cuda;
mod data;
mod engine;
mod error;
mod evaluate;
mod event;
mod folder;
mod history;
mod json;
mod loss;
mod metrics;
mod model;
mod option_names;
mod options;
mod pinned_inputs;
mod platform;
mod predict;
mod run;
mod run_record;
mod settings;
mod steps;
mod trainer;
mod weights;

#[doc(hidden)]
pub use self::{
    cuda::{count_gpus, watch_gpus},
    data::{ClassCount, DataOptions, Decimal, Delimiter, Scaling},
    error::{Error, Location, Result},
    event::{Progress, Recovery, TrainingEvent},
    history::History,
    metrics::Metrics,
    model::Override,
    options::{Gpus, ObjectStore, Options},
    predict::evaluation::{Evaluation, EvaluationOptions, FigureTable},
    predict::{
        Prediction, Predictions, Predictor, RecordOutput, ScoringOptions, TableOptions, Unseen,
    },
    trainer::{JobLocation, Prepared, Trainer, TrainingReport},
    weights::{Export, ExportFormat, ExportPass, Exported, MissingParameter, OtherPass},
};
#[doc(hidden)]
pub use self::{data::BadRecord, predict::RecordScorer, weights::ModelLocation};
