//! Chooses the pass with the best test metric.
//!
//! The choice is part of rank 0's state, which the shards store in every checkpoint. A restarted job
//! repeats the passes since then with the same weights, and so makes the same choice. The shards
//! also hold [that pass's model](crate::weights::best_model).

use serde::{Deserialize, Serialize};

use crate::metrics::Metrics;
use crate::model::Loss;

/// The test metric by which passes are compared.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Criterion {
    Auc,
    LogLoss,
    Accuracy,
    MeanSquaredError,
}

/// The best pass so far.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BestPass {
    pub pass: u64,
    /// The pass's last step.
    pub step: u64,
    pub metrics: Metrics,
    /// The size of the pass's model file, or 0 if that has not been sent to the shards.
    pub file_bytes: u64,
}

impl BestPass {
    /// Whether a checkpoint with this many `updates` has gone beyond the pass. It then holds the pass's
    /// whole model file. Otherwise its own weights are the pass's, and the file that it holds may be
    /// outdated or half overwritten.
    pub fn is_before(&self, updates: u64) -> bool {
        self.step < updates
    }
}

impl Criterion {
    /// Whether a model with this loss and this many classes has the metric.
    pub fn applies_to(self, loss: Loss, classes: usize) -> bool {
        match self {
            Self::MeanSquaredError => loss == Loss::SquaredError,
            Self::Auc => loss == Loss::Logistic || (loss == Loss::Softmax && classes == 2),
            Self::LogLoss | Self::Accuracy => loss != Loss::SquaredError,
        }
    }

    /// Whether the test has given the metric a finite value.
    pub fn is_defined_in(self, metrics: &Metrics) -> bool {
        self.signed_value(metrics).is_some()
    }

    /// The metric, negated if lower is better. `None` if it is undefined.
    fn signed_value(self, metrics: &Metrics) -> Option<f64> {
        let value = match self {
            Self::Auc => metrics.auc?,
            Self::LogLoss => -metrics.log_loss?,
            Self::Accuracy => metrics.accuracy?,
            Self::MeanSquaredError => -metrics.mean_squared_error?,
        };
        value.is_finite().then_some(value)
    }

    /// Whether `metrics` beat those of the `best` pass. Of two equal passes, the earlier one wins.
    pub fn improves(self, metrics: &Metrics, best: Option<&BestPass>) -> bool {
        self.signed_value(metrics) > best.and_then(|best| self.signed_value(&best.metrics))
    }
}
