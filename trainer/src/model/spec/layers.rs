//! The keys of each kind of layer.

use serde::Deserialize;

use super::Name;
use super::learning::OptimizerSpec;
use super::values::{Count, Extent, Finite, Fraction, NotNegative, Positive, Width};

/// One `[[layer]]` table of a model file. The variant is the layer's `kind`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub(crate) enum LayerSpec {
    Dense(DenseSpec),
    Embedding(EmbeddingSpec),
    SequenceConv(SequenceConvSpec),
    SequencePool {
        name: Name,
        input: Name,
        pooling: Pooling,
    },
    Conv(ConvSpec),
    MaxPool {
        name: Name,
        input: Name,
        size: Extent<1>,
        stride: Option<Extent<1>>,
    },
    Lrn {
        name: Name,
        input: Name,
        size: Option<Extent<1>>,
        alpha: Option<Positive>,
        beta: Option<Positive>,
    },
    Relu(ElementwiseSpec),
    Tanh(ElementwiseSpec),
    Sigmoid(ElementwiseSpec),
    Dropout {
        name: Name,
        input: Name,
        rate: Fraction,
        #[serde(default)]
        rescale: Rescale,
    },
    Concat {
        name: Name,
        inputs: Vec<Name>,
    },
    Sum {
        name: Name,
        inputs: Vec<Name>,
    },
    Dot(SimilaritySpec),
    Cosine(SimilaritySpec),
    Fm(InteractionSpec),
    DotInteraction(InteractionSpec),
    Cross(CrossSpec),
}

impl LayerSpec {
    pub fn name(&self) -> &Name {
        match self {
            Self::Dense(DenseSpec { name, .. })
            | Self::Embedding(EmbeddingSpec { name, .. })
            | Self::SequenceConv(SequenceConvSpec { name, .. })
            | Self::Conv(ConvSpec { name, .. })
            | Self::Cross(CrossSpec { name, .. })
            | Self::SequencePool { name, .. }
            | Self::MaxPool { name, .. }
            | Self::Lrn { name, .. }
            | Self::Dropout { name, .. }
            | Self::Concat { name, .. }
            | Self::Sum { name, .. } => name,
            Self::Relu(layer) | Self::Tanh(layer) | Self::Sigmoid(layer) => &layer.name,
            Self::Dot(layer) | Self::Cosine(layer) => &layer.name,
            Self::Fm(layer) | Self::DotInteraction(layer) => &layer.name,
        }
    }
}

/// The keys that every layer with weights has.
#[derive(Clone, Copy)]
pub(crate) struct WeightsSpec<'a> {
    pub layer: &'a Name,
    pub share: Option<&'a Name>,
    pub init: Option<InitSpec>,
    pub optimizer: Option<OptimizerSpec>,
    pub l2: Option<NotNegative>,
    pub paddle_names: &'a [String],
}

// Declares the spec of a layer with weights. Serde's `flatten` could add the common keys, but would
// lose both the line numbers and the refusal of unknown keys.
macro_rules! layer_with_weights {
    ($spec:ident { $($(#[$attribute:meta])* $key:ident: $type:ty,)* }) => {
        /// The keys of one kind of layer with weights, including those of [`WeightsSpec`].
        #[derive(Debug, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub(crate) struct $spec {
            pub name: Name,
            pub input: Name,
            $($(#[$attribute])* pub $key: $type,)*
            share: Option<Name>,
            init: Option<InitSpec>,
            optimizer: Option<OptimizerSpec>,
            l2: Option<NotNegative>,
            #[serde(default)]
            paddle_names: Vec<String>,
        }

        impl $spec {
            pub fn weights(&self) -> WeightsSpec<'_> {
                WeightsSpec {
                    layer: &self.name,
                    share: self.share.as_ref(),
                    init: self.init,
                    optimizer: self.optimizer,
                    l2: self.l2,
                    paddle_names: &self.paddle_names,
                }
            }
        }
    };
}

layer_with_weights!(DenseSpec {
    width: Width,
    #[serde(default)]
    activation: Activation,
});

layer_with_weights!(EmbeddingSpec {
    width: Width,
    rows: Option<Count>,
    admit_after: Option<Count<{ u16::MAX as u64 }>>,
    evict_after: Option<Count<{ u32::MAX as u64 }>>,
    #[serde(default)]
    pooling: Pooling,
    #[serde(default)]
    merge: bool,
});

layer_with_weights!(SequenceConvSpec {
    width: Width,
    size: Extent<1>,
    #[serde(default)]
    activation: Activation,
});

layer_with_weights!(ConvSpec {
    channels: Width,
    size: Extent<1>,
    #[serde(default)]
    stride: Extent<1>,
    #[serde(default)]
    padding: Extent<0>,
    #[serde(default)]
    activation: Activation,
});

layer_with_weights!(CrossSpec {
    /// The cross network's first input. By default it is `input`.
    base: Option<Name>,
    /// What the weight reads. By default it is `input`, and a narrower layer gives a low rank.
    projection: Option<Name>,
});

/// The keys of an `fm` or `dot_interaction` layer.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct InteractionSpec {
    pub name: Name,
    pub inputs: Vec<Name>,
}

/// The keys of a layer that applies an activation function to each value.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ElementwiseSpec {
    pub name: Name,
    pub input: Name,
}

/// The keys of a `dot` or `cosine` layer.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SimilaritySpec {
    pub name: Name,
    pub inputs: [Name; 2],
    pub scale: Option<Positive>,
}

/// The function that a layer applies to each of its output values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Activation {
    #[default]
    Linear,
    Relu,
    Tanh,
    Sigmoid,
}

/// How a sequence of vectors is reduced to one vector. An empty sequence gives zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pooling {
    #[default]
    Sum,
    Mean,
    Max,
    /// No pooling: the output is still a sequence.
    None,
}

/// The phase in which dropout rescales the values, to make up for those that it drops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Rescale {
    /// Scale up in training, as PyTorch does.
    #[default]
    Training,
    /// Scale down in testing, as Paddle does.
    Testing,
}

/// A layer's `init` key: how the layer's initial weights are drawn.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum InitSpec {
    Zeros,
    He,
    Constant(Finite),
    Uniform(Positive),
    Normal(Positive),
}
