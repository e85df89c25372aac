//! A model fitted to its data: a list of simple operations, with every name and shape resolved.
//!
//! A back end can run a [`Graph`] without checking anything. One layer of the model file may be
//! several nodes, or none.

use std::fmt;

use super::lookup::{BatchKeys, Fields, Lookup};
use super::{Activation, Parameter, Pooling, Rescale};
use crate::option_names::IGNORE;

/// A model as the back ends run it: operations in execution order, their parameters and the loss.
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
    /// For each parameter, its index in `lookups` if it is sparse.
    pub lookup_of: Vec<Option<usize>>,
    /// The number of numeric columns that no layer reads.
    pub unread_numbers: usize,
    /// The number of categorical fields that no layer reads.
    pub unread_fields: usize,
}

/// Maps a layer of the model file to its node and its parameter.
pub(crate) struct NamedLayer {
    pub name: String,
    /// The node that gives the layer's output.
    pub node: usize,
    /// The layer's bias, or its table if the layer is an embedding. Layers that share weights have
    /// the same parameter.
    pub parameter: Option<usize>,
    /// The node that applies the layer's weights. It differs from `node` in a cross layer.
    pub weights_node: Option<usize>,
}

/// One operation of a [`Graph`], with the shape of its output.
pub(crate) struct Node {
    pub op: Op,
    pub form: Form,
}

/// The shape of a node's output for one sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    /// A vector of this width. The width is 0 if the data has no columns for the node.
    Vector(usize),
    /// An image. Each back end chooses the order of its values.
    Image(Image),
    /// A vector for each key of some fields.
    Sequence { width: usize, fields: Fields },
    /// A value for each sample of the batch.
    Pairs,
}

/// The dimensions of an image, or of a convolution's feature maps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Image {
    pub channels: usize,
    pub height: usize,
    pub width: usize,
}

/// What a node computes. Inputs are indices of nodes; weights, biases and tables are indices of
/// parameters.
pub(crate) enum Op {
    /// Selects these columns of the batch's numbers.
    Numbers(Vec<usize>),
    /// Reads the batch's numbers, which are ordered channel by channel, as an image.
    Image(Image),
    /// Turns an image into a vector, channel by channel.
    Flatten(usize, Image),
    /// Gives zeros. This op stands in for an embedding when the data has no fields for it.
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
    /// Adds up the inputs, each multiplied by its factor.
    Sum(Vec<(usize, f32)>),
    /// Multiplies two inputs of the same shape, value by value.
    Product([usize; 2]),
    /// Adds up the dot products of all pairs of vectors: a factorization machine's second-order
    /// term.
    FactorizationMachine(Interaction),
    /// Gives the dot product of each pair of vectors, in the order (1, 0), (2, 0), (2, 1), (3, 0)
    /// and so on.
    DotInteraction(Interaction),
    /// Scales each vector to length 1. A vector that is almost zero becomes zero.
    Normalize(usize),
    Dot(Dot),
    /// Multiplies each sample's left vector with every sample's right vector, which gives the
    /// logits of an in-batch loss.
    AllPairs(Dot),
}

/// A fully connected layer: `activation(input × weightᵀ + bias)`, for a vector or for each vector
/// of a sequence.
#[derive(Clone, Copy)]
pub(crate) struct Dense {
    pub input: usize,
    /// `None` if the input has no width.
    pub weight: Option<usize>,
    pub bias: usize,
    pub activation: Activation,
}

/// An embedding lookup: the table's row for each key, times the key's weight.
#[derive(Clone, Copy)]
pub(crate) struct Embedding {
    pub fields: Fields,
    pub width: usize,
    /// The number of consecutive fields whose rows are added up into one vector. `None` gives a
    /// sequence.
    pub fields_per_sum: Option<usize>,
}

/// Concatenates each vector of a sequence with its neighbours, with zeros past the sequence's ends.
/// A dense layer on the result is a one-dimensional convolution.
#[derive(Clone, Copy)]
pub(crate) struct Windows {
    pub input: usize,
    pub fields: Fields,
    pub width: usize,
    pub size: usize,
}

/// Pools a sequence: the vectors of every `fields_per_pool` fields are reduced to one.
#[derive(Clone, Copy)]
pub(crate) struct Pool {
    pub input: usize,
    pub fields: Fields,
    pub width: usize,
    pub fields_per_pool: usize,
    pub pooling: Pooling,
}

/// A two-dimensional convolution with square filters, from an image of shape `from` to one of shape
/// `to`.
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

/// Two-dimensional max pooling. The last windows may reach past the image's edge.
#[derive(Clone, Copy)]
pub(crate) struct MaxPool {
    pub input: usize,
    pub from: Image,
    pub to: Image,
    pub size: usize,
    pub stride: usize,
}

/// Local response normalization: `x × (1 + alpha / size × Σx²)^−beta`. The sum is over `size`
/// neighbouring channels, and `size` is odd.
#[derive(Clone, Copy)]
pub(crate) struct Lrn {
    pub input: usize,
    pub image: Image,
    pub size: usize,
    pub alpha: f32,
    pub beta: f32,
}

/// Sets a random share `rate` of the input's values to zero in training.
#[derive(Clone, Copy)]
pub(crate) struct Dropout {
    pub input: usize,
    pub rate: f32,
    pub rescale: Rescale,
}

/// The dot product of two vectors, times `scale`.
#[derive(Clone, Copy)]
pub(crate) struct Dot {
    pub inputs: [usize; 2],
    pub scale: f32,
}

/// The vectors whose pairs are multiplied. For each sample, `input` has `count` vectors of `width`
/// values side by side. Neither number is 0.
#[derive(Clone, Copy)]
pub(crate) struct Interaction {
    pub input: usize,
    pub count: usize,
    pub width: usize,
}

/// The loss function that a graph's output feeds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Loss {
    /// One logit, for the second of two classes.
    Logistic,
    Softmax,
    SquaredError,
    /// A softmax over the batch's items, in which a sample's own item is the correct class.
    InBatch,
}

impl Graph {
    /// For each node, whether it lies between a parameter and the loss.
    pub fn nodes_needing_gradient(&self) -> Vec<bool> {
        let mut is_read = vec![false; self.nodes.len()];
        is_read[self.output] = true;
        for input in self.nodes.iter().flat_map(|node| node.op.inputs()) {
            is_read[input] = true;
        }
        let mut needs_gradient = Vec::new();
        for (node, is_read) in self.nodes.iter().zip(is_read) {
            let follows_parameter = node.op.parameters().next().is_some()
                || node.op.inputs().iter().any(|&input| needs_gradient[input]);
            needs_gradient.push(is_read && follows_parameter);
        }
        needs_gradient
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

    /// Returns the indices, within a row of the batch, of the fields that one layer reads.
    pub fn fields(&self, fields: Fields) -> &[usize] {
        self.lookup(fields.table).part_at(fields.first).1
    }

    /// Picks the entry for `fields` from `keys`, which has an entry for each lookup.
    pub fn keys_of<'a>(&self, fields: Fields, keys: &'a [BatchKeys]) -> &'a BatchKeys {
        &keys[self.lookup_of[fields.table].expect("a sparse table has a lookup")]
    }

    /// Logs the model's size, and warns of columns that no layer reads.
    pub fn log(&self) {
        let (sparse, dense): (Vec<_>, Vec<_>) =
            self.parameters.iter().partition(|parameter| parameter.is_sparse());
        let values: usize = dense.into_iter().map(Parameter::len).sum();
        tracing::info!(
            "the model has {values} dense values and {} embedding table(s)",
            sparse.len()
        );
        let (numeric, other) = (self.unread_numbers, self.unread_fields);
        if numeric + other > 0 {
            tracing::warn!(
                "{numeric} numeric and {other} other column(s) reach no layer; \
                 put them in a group that a layer reads, or name them in {IGNORE}"
            );
        }
    }

    /// Warns if this model would score differently from Paddle's with the same weights.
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
    /// Returns the nodes that this op reads.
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
            | Self::FactorizationMachine(Interaction { input, .. })
            | Self::DotInteraction(Interaction { input, .. })
            | Self::Normalize(input) => vec![*input],
            Self::Concat(inputs) => inputs.clone(),
            Self::Sum(terms) => terms.iter().map(|term| term.0).collect(),
            Self::Product(inputs) => inputs.into(),
            Self::Dot(dot) | Self::AllPairs(dot) => dot.inputs.into(),
        }
    }

    /// Yields the parameters that this op uses: the weight or table, and then the bias.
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
    /// Pairs each input with the other input, by which its gradient is multiplied.
    pub fn sides(&self) -> [(usize, usize); 2] {
        [(self.inputs[0], self.inputs[1]), (self.inputs[1], self.inputs[0])]
    }
}

impl Interaction {
    pub fn pairs(self) -> usize {
        Self::pairs_among(self.count)
    }

    /// The number of pairs among `count` vectors. That is also the index of the pair (`count`, 0).
    #[inline]
    pub fn pairs_among(count: usize) -> usize {
        count.saturating_mul(count.saturating_sub(1)) / 2
    }
}

impl Form {
    /// The number of values in a vector or an image, or in each vector of a sequence.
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
