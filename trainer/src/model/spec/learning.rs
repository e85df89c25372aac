//! The keys that say how weights change: optimizers, schedules and regularization.

use outrigger_pserver::{Decay, Optimizer, Schedule};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::values::{Count, Fraction, NotNegative, Positive};

/// The limit on the number of pairs in a stepped schedule.
const MAX_CHANGES: usize = 256;

/// An `optimizer` table of a model file. The variant is the optimizer's `kind`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub(crate) enum OptimizerSpec {
    Sgd {
        rate: NotNegative,
    },
    Momentum {
        rate: Positive,
        momentum: Option<Fraction>,
    },
    Adagrad {
        rate: Positive,
        epsilon: Option<Positive>,
        initial_accumulator: Option<NotNegative>,
    },
    RowwiseAdagrad {
        rate: Positive,
        epsilon: Option<Positive>,
        initial_accumulator: Option<NotNegative>,
    },
    Adam {
        rate: Positive,
        beta1: Option<Fraction>,
        beta2: Option<Fraction>,
        epsilon: Option<Positive>,
    },
    Ftrl {
        rate: Positive,
        beta: Option<NotNegative>,
        l1: Option<NotNegative>,
        l2: Option<NotNegative>,
    },
}

impl From<OptimizerSpec> for Optimizer {
    fn from(spec: OptimizerSpec) -> Self {
        let or_zero = |value: Option<NotNegative>| value.map_or(0.0, |value| value.0);
        match spec {
            OptimizerSpec::Sgd { rate } => Self::Sgd { rate: rate.0 },
            OptimizerSpec::Momentum { rate, momentum } => {
                Self::Momentum { rate: rate.0, momentum: momentum.unwrap_or(Fraction(0.9)).0 }
            }
            OptimizerSpec::Adagrad { rate, epsilon, initial_accumulator } => Self::Adagrad {
                rate: rate.0,
                epsilon: epsilon.unwrap_or(Positive(1e-10)).0,
                initial_accumulator: or_zero(initial_accumulator),
            },
            OptimizerSpec::RowwiseAdagrad { rate, epsilon, initial_accumulator } => {
                Self::RowWiseAdagrad {
                    rate: rate.0,
                    epsilon: epsilon.unwrap_or(Positive(1e-10)).0,
                    initial_accumulator: or_zero(initial_accumulator),
                }
            }
            OptimizerSpec::Adam { rate, beta1, beta2, epsilon } => Self::Adam {
                rate: rate.0,
                beta1: beta1.unwrap_or(Fraction(0.9)).0,
                beta2: beta2.unwrap_or(Fraction(0.999)).0,
                epsilon: epsilon.unwrap_or(Positive(1e-8)).0,
            },
            // Gradients are means over a batch, so the paper's beta of 1 would slow rare keys down.
            OptimizerSpec::Ftrl { rate, beta, l1, l2 } => Self::Ftrl {
                rate: rate.0,
                beta: beta.unwrap_or(NotNegative(0.01)).0,
                l1: or_zero(l1),
                l2: or_zero(l2),
            },
        }
    }
}

/// The `[regularization]` table of a model file: weight decay and gradient clipping.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Regularization {
    pub l2: Option<NotNegative>,
    pub clip_value: Option<Positive>,
    pub clip_norm: Option<Positive>,
}

/// The `[schedule]` table of a model file: how the learning rate changes with the step.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub(crate) enum ScheduleSpec {
    Constant { warmup: Option<u64> },
    Steps { warmup: Option<u64>, at: RateChanges },
    Exponential { warmup: Option<u64>, factor: Fraction, steps: Count },
    InverseSqrt { warmup: Option<u64>, steps: Count },
    Linear(DecaySpec),
    Cosine(DecaySpec),
}

/// The keys of a linear or cosine schedule, which lowers the learning rate to `floor` by step
/// `steps`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DecaySpec {
    warmup: Option<u64>,
    steps: Option<Count>,
    floor: Option<Fraction>,
}

/// The `at` key of a stepped schedule: pairs of a step and the learning rate's factor from that
/// step on.
#[derive(Debug)]
pub(crate) struct RateChanges(Vec<(u64, f32)>);

impl<'de> Deserialize<'de> for RateChanges {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let changes = Vec::<(Count, NotNegative)>::deserialize(deserializer)?;
        if changes.len() > MAX_CHANGES || !changes.is_sorted_by(|a, b| a.0.get() < b.0.get()) {
            return Err(D::Error::custom(format_args!(
                "expected up to {MAX_CHANGES} pairs [STEP, FACTOR], with rising steps"
            )));
        }
        Ok(Self(changes.into_iter().map(|(step, factor)| (step.get(), factor.0)).collect()))
    }
}

impl ScheduleSpec {
    /// Resolves the schedule for a job of `job_steps` steps. By default a decay ends with the job.
    pub fn for_job(&self, job_steps: u64) -> Schedule {
        // A job may be shorter than its warm-up.
        let end_and_floor = |DecaySpec { warmup, steps, floor }: &DecaySpec| {
            let earliest = warmup.unwrap_or(0).saturating_add(1);
            (steps.map_or(job_steps.max(earliest), Count::get), floor.map_or(0.0, |floor| floor.0))
        };
        let (warmup, decay) = match self {
            Self::Constant { warmup } => (warmup, Decay::None),
            Self::Steps { warmup, at } => (warmup, Decay::Steps(at.0.clone())),
            Self::Exponential { warmup, factor, steps } => {
                (warmup, Decay::Exponential { factor: factor.0, steps: steps.get() })
            }
            Self::InverseSqrt { warmup, steps } => {
                (warmup, Decay::InverseSqrt { steps: steps.get() })
            }
            Self::Linear(spec) => {
                let (steps, floor) = end_and_floor(spec);
                (&spec.warmup, Decay::Linear { steps, floor })
            }
            Self::Cosine(spec) => {
                let (steps, floor) = end_and_floor(spec);
                (&spec.warmup, Decay::Cosine { steps, floor })
            }
        };
        Schedule { warmup: warmup.unwrap_or(0), decay }
    }
}
