//! The keys of a model file.

mod layers;
mod learning;
mod values;

use serde::Deserialize;
use toml::Spanned;

pub(crate) use self::layers::{Activation, Pooling, Rescale};
pub(super) use self::layers::{
    ConvSpec, CrossSpec, EmbeddingSpec, InitSpec, InteractionSpec, LayerSpec, SimilaritySpec,
    WeightsSpec,
};
use self::learning::{OptimizerSpec, Regularization, ScheduleSpec};
pub(super) use self::values::{Count, Width};
use crate::best_pass::Criterion;
use crate::data::{DataRequirements, DataSpec, Target};

/// The name of a layer, or of some of the data.
pub(crate) type Name = Spanned<String>;

/// The whole content of a model file, as the user wrote it and before it is fitted to any data.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ModelSpec {
    #[serde(default)]
    pub training: TrainingSpec,
    #[serde(default)]
    pub data: DataSpec,
    pub optimizer: OptimizerSpec,
    pub schedule: Option<ScheduleSpec>,
    #[serde(default)]
    pub regularization: Regularization,
    #[serde(rename = "layer")]
    pub(super) layers: Vec<LayerSpec>,
    pub(super) loss: LossSpec,
}

/// The `[training]` table of a model file. Its keys are settings of a job, and no part of the
/// model's identity.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct TrainingSpec {
    pub num_passes: u64,
    pub batch_size: Count<{ u32::MAX as u64 }>,
    /// The metric whose best pass gives the job's model.
    pub keep_best: Option<Spanned<Criterion>>,
    /// The job ends after this many passes in a row that are not the best.
    pub patience: Option<Spanned<Count<{ u32::MAX as u64 }>>>,
}

impl Default for TrainingSpec {
    fn default() -> Self {
        Self { num_passes: 1, batch_size: Count(128), keep_best: None, patience: None }
    }
}

/// The `[loss]` table of a model file. The variant is the loss's `kind`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub(super) enum LossSpec {
    CrossEntropy { input: Name },
    SquaredError { input: Name },
    Pairwise { inputs: [Name; 2] },
    InBatch { input: Name, item: String },
}

impl ModelSpec {
    /// Returns what the model requires of its data: the kind of label, and the limits on ids.
    pub fn needs(&self) -> DataRequirements {
        let (target, counted) = match &self.loss {
            LossSpec::CrossEntropy { .. } => (Target::Classes, None),
            LossSpec::SquaredError { .. } => (Target::Number, None),
            LossSpec::Pairwise { .. } => (Target::OptionalClasses, None),
            LossSpec::InBatch { item, .. } => (Target::None, Some(item.clone())),
        };
        let id_limit = |layer: &LayerSpec| match layer {
            LayerSpec::Embedding(EmbeddingSpec { input, rows: Some(rows), .. }) => {
                Some((split_group(input).0.map(str::to_owned), rows.get()))
            }
            _ => None,
        };
        DataRequirements {
            target,
            id_limits: self.layers.iter().filter_map(id_limit).collect(),
            counted,
        }
    }
}

/// Splits an input's name into its group and its part: `user.numbers` is the `numbers` of the group
/// `user`.
pub(super) fn split_group(name: &Name) -> (Option<&str>, &str) {
    let name = name.get_ref();
    name.rsplit_once('.').map_or((None, name), |(group, part)| (Some(group), part))
}
