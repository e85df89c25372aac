//! A model fitted to its data: a list of simple operations, with every name and shape resolved.
//!
//! A back end can run a [`Graph`] without checking anything. One layer of the model file may be
//! several nodes, or none.

use std::fmt;

use super::lookup::{BatchKeys, Fields, Lookup};
use super::{Activation, Parameter, Pooling, Rescale};

pub(crate) struct Graph {
    /// Each node's inputs come before it.
    pub nodes: Vec<Node>,
    /// The layers of the model file, in its order.
    pub layers: Vec<NamedLayer>,
    /// The node that the loss reads.
    pub output: usize,
    pub loss: Loss,
    pub parameters: Vec<Parameter>,
    pub lookups: Vec<Lookup>,
    /// For each parameter, its lookup if it is sparse.
    pub lookup_of: Vec<Option<usize>>,
    /// How many numeric columns, and how many others, reach no layer.
    pub unread_columns: [usize; 2],
}

pub(crate) struct NamedLayer {
    pub name: String,
    /// The node that gives its output.
    pub node: usize,
    /// Its bias, or its table if it is an embedding. Layers that share have the same.
    pub parameter: Option<usize>,
}

pub(crate) struct Node {
    pub op: Op,
    pub form: Form,
}

/// What a node gives for one sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    /// Of width 0 if the data has nothing to put in it.
    Vector(usize),
    /// Each back end lays its values out as it likes.
    Image(Image),
    /// A vector for each key of some fields.
    Sequence { width: usize, fields: Fields },
    /// A value for each sample of the batch.
    Pairs,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Image {
    pub channels: usize,
    pub height: usize,
    pub width: usize,
}

/// Inputs are indices of nodes; weights, biases and tables are indices of parameters.
pub(crate) enum Op {
    /// These of the batch's numbers.
    Numbers(Vec<usize>),
    /// The batch's numbers, which lie channel by channel.
    Image(Image),
    /// An image as a vector, channel by channel.
    Flatten(usize, Image),
    Zeros,
    Dense(Dense),
    Embedding(Embedding),
    Windows(Windows),
    Pool(Pool),
    Conv(Conv),
    MaxPool(MaxPool),
    Lrn(Lrn),
    Activation(usize, Activation),
    Dropout(Dropout),
    Concat(Vec<usize>),
    /// Inputs, and a factor for each.
    Sum(Vec<(usize, f32)>),
    /// Each vector at length 1, or zero if it has no direction.
    Normalize(usize),
    Dot(Dot),
    /// Each sample's left vector with every sample's right one, as logits of its item.
    AllPairs(Dot),
}

/// `activation(input × weightᵀ + bias)`, for a vector or for each vector of a sequence.
#[derive(Clone, Copy)]
pub(crate) struct Dense {
    pub input: usize,
    /// `None` if the input has no width.
    pub weight: Option<usize>,
    pub bias: usize,
    pub activation: Activation,
}

/// The row of each key, times the key's weight.
#[derive(Clone, Copy)]
pub(crate) struct Embedding {
    pub fields: Fields,
    pub width: usize,
    /// Adds up the rows of every so many fields. `None` gives a sequence.
    pub fields_per_sum: Option<usize>,
}

/// Each vector of a sequence beside its neighbours, with zeros past the sequence's ends.
#[derive(Clone, Copy)]
pub(crate) struct Windows {
    pub input: usize,
    pub fields: Fields,
    pub width: usize,
    pub size: usize,
}

/// One vector for the keys of every so many fields of a sequence.
#[derive(Clone, Copy)]
pub(crate) struct Pool {
    pub input: usize,
    pub fields: Fields,
    pub width: usize,
    pub fields_per_pool: usize,
    pub pooling: Pooling,
}

#[derive(Clone, Copy)]
pub(crate) struct Conv {
    pub input: usize,
    pub from: Image,
    pub to: Image,
    pub size: usize,
    pub stride: usize,
    pub padding: usize,
    pub weight: usize,
    pub bias: usize,
    pub activation: Activation,
}

/// The last windows may reach past the image's edge.
#[derive(Clone, Copy)]
pub(crate) struct MaxPool {
    pub input: usize,
    pub from: Image,
    pub to: Image,
    pub size: usize,
    pub stride: usize,
}

/// `x × (1 + alpha / size × Σx²)^−beta`, summed over `size` neighbouring channels, an odd number.
#[derive(Clone, Copy)]
pub(crate) struct Lrn {
    pub input: usize,
    pub image: Image,
    pub size: usize,
    pub alpha: f32,
    pub beta: f32,
}

#[derive(Clone, Copy)]
pub(crate) struct Dropout {
    pub input: usize,
    pub rate: f32,
    pub rescale: Rescale,
}

#[derive(Clone, Copy)]
pub(crate) struct Dot {
    pub inputs: [usize; 2],
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Loss {
    /// One logit, for the second of two classes.
    Logistic,
    Softmax,
    SquaredError,
    /// A softmax over the batch's items, of which the sample's own is the right one.
    InBatch,
}

impl Graph {
    /// For each node, whether it lies between a parameter and the loss.
    pub fn learning_nodes(&self) -> Vec<bool> {
        let mut is_read = vec![false; self.nodes.len()];
        is_read[self.output] = true;
        self.nodes.iter().flat_map(|node| node.op.inputs()).for_each(|input| is_read[input] = true);
        let mut learns = Vec::new();
        for (node, is_read) in self.nodes.iter().zip(is_read) {
            let follows_parameter = node.op.parameters().next().is_some()
                || node.op.inputs().iter().any(|&input| learns[input]);
            learns.push(is_read && follows_parameter);
        }
        learns
    }

    pub fn layer(&self, name: &str) -> Option<&NamedLayer> {
        self.layers.iter().find(|layer| layer.name == name)
    }

    pub fn parameter(&self, name: &str) -> Option<&Parameter> {
        self.parameters.iter().find(|parameter| parameter.table.name == name)
    }

    pub fn lookup(&self, table: usize) -> &Lookup {
        &self.lookups[self.lookup_of[table].expect("a sparse table has a lookup")]
    }

    /// The fields of a row that one layer reads.
    pub fn fields(&self, fields: Fields) -> &[usize] {
        self.lookup(fields.table).part_at(fields.first).1
    }

    /// Of those of every lookup, the keys that hold these fields.
    pub fn keys_of<'a>(&self, fields: Fields, keys: &'a [BatchKeys]) -> &'a BatchKeys {
        &keys[self.lookup_of[fields.table].expect("a sparse table has a lookup")]
    }

    pub fn log(&self) {
        let (sparse, dense): (Vec<_>, Vec<_>) =
            self.parameters.iter().partition(|parameter| parameter.is_sparse());
        let values: usize = dense.into_iter().map(Parameter::len).sum();
        tracing::info!(
            "the model has {values} dense values and {} embedding table(s)",
            sparse.len()
        );
        let [numeric, other] = self.unread_columns;
        if numeric + other > 0 {
            tracing::warn!(
                "{numeric} numeric and {other} other column(s) reach no layer; \
                 put them in a group that a layer reads, or name them in --ignore"
            );
        }
    }

    /// Says where this model would not mean the same as Paddle's with the same weights.
    pub fn warn_of_paddle_differences(&self) {
        let differs = |node: &Node| {
            matches!(node.op, Op::Dropout(Dropout { rescale: Rescale::Training, .. }))
        };
        if self.nodes.iter().any(differs) {
            tracing::warn!(
                "Paddle's dropout scales values down in testing, and this model's scales them up in training, \
                 so the same weights give other scores; give each dropout layer rescale = \"testing\""
            );
        }
    }
}

impl Op {
    pub fn inputs(&self) -> Vec<usize> {
        match self {
            Self::Numbers(_) | Self::Image(_) | Self::Zeros | Self::Embedding(_) => Vec::new(),
            Self::Flatten(input, _)
            | Self::Dense(Dense { input, .. })
            | Self::Windows(Windows { input, .. })
            | Self::Pool(Pool { input, .. })
            | Self::Conv(Conv { input, .. })
            | Self::MaxPool(MaxPool { input, .. })
            | Self::Lrn(Lrn { input, .. })
            | Self::Activation(input, _)
            | Self::Dropout(Dropout { input, .. })
            | Self::Normalize(input) => vec![*input],
            Self::Concat(inputs) => inputs.clone(),
            Self::Sum(terms) => terms.iter().map(|term| term.0).collect(),
            Self::Dot(dot) | Self::AllPairs(dot) => dot.inputs.into(),
        }
    }

    pub fn parameters(&self) -> impl Iterator<Item = usize> + use<> {
        let tables = match *self {
            Self::Dense(Dense { weight, bias, .. }) => [weight, Some(bias)],
            Self::Conv(Conv { weight, bias, .. }) => [Some(weight), Some(bias)],
            Self::Embedding(Embedding { fields, .. }) => [Some(fields.table), None],
            _ => [None, None],
        };
        tables.into_iter().flatten()
    }
}

impl Dot {
    /// Each input with the other.
    pub fn sides(&self) -> [(usize, usize); 2] {
        [(self.inputs[0], self.inputs[1]), (self.inputs[1], self.inputs[0])]
    }
}

impl Form {
    /// The values of a vector or an image, or of each vector of a sequence.
    pub fn width(self) -> usize {
        match self {
            Self::Vector(width) | Self::Sequence { width, .. } => width,
            Self::Image(image) => image.len(),
            Self::Pairs => 1,
        }
    }

    /// The same vector or sequence, with another width.
    pub(super) fn with_width(self, width: usize) -> Self {
        match self {
            Self::Sequence { fields, .. } => Self::Sequence { width, fields },
            _ => Self::Vector(width),
        }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vector(width) => write!(f, "{width} wide"),
            Self::Image(Image { channels, height, width }) => {
                write!(f, "an image of {channels}×{height}×{width}")
            }
            Self::Sequence { width, .. } => write!(f, "a sequence, {width} wide"),
            Self::Pairs => write!(f, "a score for each item"),
        }
    }
}

impl Image {
    pub fn pixels(self) -> usize {
        self.height.saturating_mul(self.width)
    }

    pub fn len(self) -> usize {
        self.pixels().saturating_mul(self.channels)
    }
}
