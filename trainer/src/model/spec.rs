//! The keys of a model file. Each type refuses what is out of range while it is read, so that the
//! error carries the line.

use std::fmt;
use std::num::{NonZeroU32, NonZeroU64};

use outrigger_pserver::{Init, Optimizer};
use serde::de::{self, Deserializer, Unexpected};
use serde::{Deserialize, Serialize, Serializer};
use toml::Spanned;

const MAX_WIDTH: usize = 1 << 20;

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ModelSpec {
    /// Flags override these, so they are no part of the model's identity.
    #[serde(default, skip_serializing)]
    pub training: TrainingSpec,
    pub optimizer: OptimizerSpec,
    #[serde(rename(deserialize = "layer"))]
    pub layers: Vec<LayerSpec>,
    pub loss: LossSpec,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct TrainingSpec {
    pub num_passes: NonZeroU64,
    pub batch_size: NonZeroU32,
}

impl Default for TrainingSpec {
    fn default() -> Self {
        Self { num_passes: NonZeroU64::MIN, batch_size: const { NonZeroU32::new(128).unwrap() } }
    }
}

/// The name of a layer, or of the data's `numbers` or `categories`.
pub(crate) type Name = Spanned<String>;

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub(crate) enum LayerSpec {
    Dense {
        name: Name,
        input: Name,
        width: Width,
        #[serde(default)]
        activation: Activation,
        init: Option<InitSpec>,
        optimizer: Option<OptimizerSpec>,
    },
    Embedding {
        name: Name,
        input: Name,
        width: Width,
        #[serde(default)]
        pooling: Pooling,
        init: Option<InitSpec>,
        optimizer: Option<OptimizerSpec>,
    },
    Concat {
        name: Name,
        inputs: Vec<Name>,
    },
    Sum {
        name: Name,
        inputs: Vec<Name>,
    },
}

impl LayerSpec {
    pub fn name(&self) -> &Name {
        match self {
            Self::Dense { name, .. }
            | Self::Embedding { name, .. }
            | Self::Concat { name, .. }
            | Self::Sum { name, .. } => name,
        }
    }
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub(crate) enum LossSpec {
    CrossEntropy { input: Name },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Activation {
    #[default]
    Linear,
    Relu,
    Tanh,
    Sigmoid,
}

/// What an embedding does with the vectors of a record's fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pooling {
    #[default]
    Concat,
    Sum,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Width {
    Exactly(usize),
    /// One for two classes, or else one for each class.
    Logits,
}

impl Serialize for Width {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Exactly(width) => width.serialize(serializer),
            Self::Logits => serializer.serialize_str("logits"),
        }
    }
}

impl<'de> Deserialize<'de> for Width {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl de::Visitor<'_> for Visitor {
            type Value = Width;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "a whole number from 1 to {MAX_WIDTH}, or \"logits\"")
            }

            fn visit_i64<E: de::Error>(self, width: i64) -> Result<Width, E> {
                match usize::try_from(width) {
                    Ok(width @ 1..=MAX_WIDTH) => Ok(Width::Exactly(width)),
                    _ => Err(E::invalid_value(Unexpected::Signed(width), &self)),
                }
            }

            fn visit_str<E: de::Error>(self, word: &str) -> Result<Width, E> {
                match word {
                    "logits" => Ok(Width::Logits),
                    _ => Err(E::invalid_value(Unexpected::Str(word), &self)),
                }
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum InitSpec {
    Zeros,
    Uniform(#[serde(deserialize_with = "positive")] f32),
    Normal(#[serde(deserialize_with = "positive")] f32),
}

impl From<InitSpec> for Init {
    fn from(spec: InitSpec) -> Self {
        match spec {
            InitSpec::Zeros => Self::Constant(0.0),
            InitSpec::Uniform(bound) => Self::Uniform { bound },
            InitSpec::Normal(std) => Self::Normal { std },
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub(crate) enum OptimizerSpec {
    Sgd {
        #[serde(deserialize_with = "positive")]
        rate: f32,
    },
    Momentum {
        #[serde(deserialize_with = "positive")]
        rate: f32,
        #[serde(deserialize_with = "fraction", default = "defaults::momentum")]
        momentum: f32,
    },
    Adagrad {
        #[serde(deserialize_with = "positive")]
        rate: f32,
        #[serde(deserialize_with = "positive", default = "defaults::adagrad_epsilon")]
        epsilon: f32,
        #[serde(deserialize_with = "not_negative", default)]
        initial_accumulator: f32,
    },
    Adam {
        #[serde(deserialize_with = "positive")]
        rate: f32,
        #[serde(deserialize_with = "fraction", default = "defaults::momentum")]
        beta1: f32,
        #[serde(deserialize_with = "fraction", default = "defaults::beta2")]
        beta2: f32,
        #[serde(deserialize_with = "positive", default = "defaults::adam_epsilon")]
        epsilon: f32,
    },
}

impl From<OptimizerSpec> for Optimizer {
    fn from(spec: OptimizerSpec) -> Self {
        match spec {
            OptimizerSpec::Sgd { rate } => Self::Sgd { rate },
            OptimizerSpec::Momentum { rate, momentum } => Self::Momentum { rate, momentum },
            OptimizerSpec::Adagrad { rate, epsilon, initial_accumulator } => {
                Self::Adagrad { rate, epsilon, initial_accumulator }
            }
            OptimizerSpec::Adam { rate, beta1, beta2, epsilon } => {
                Self::Adam { rate, beta1, beta2, epsilon }
            }
        }
    }
}

mod defaults {
    pub fn momentum() -> f32 {
        0.9
    }

    pub fn beta2() -> f32 {
        0.999
    }

    pub fn adagrad_epsilon() -> f32 {
        1e-10
    }

    pub fn adam_epsilon() -> f32 {
        1e-8
    }
}

fn positive<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f32, D::Error> {
    number_where(deserializer, |number| number > 0.0, "a finite number above 0")
}

fn not_negative<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f32, D::Error> {
    number_where(deserializer, |number| number >= 0.0, "a finite number, 0 or above")
}

fn fraction<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f32, D::Error> {
    number_where(deserializer, |number| (0.0..1.0).contains(&number), "at least 0 and less than 1")
}

fn number_where<'de, D: Deserializer<'de>>(
    deserializer: D,
    allowed: fn(f32) -> bool,
    expected: &'static str,
) -> Result<f32, D::Error> {
    match f64::deserialize(deserializer)? {
        number if (number as f32).is_finite() && allowed(number as f32) => Ok(number as f32),
        number => Err(de::Error::invalid_value(Unexpected::Float(number), &expected)),
    }
}
