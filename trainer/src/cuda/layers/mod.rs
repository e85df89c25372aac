//! Each kind of node, as calls of cuBLAS, cuDNN and our kernels. `crate::cpu` defines the results.

mod bias;
mod conv;
mod dense;
mod images;
mod interaction;
mod sequences;
mod similarity;
mod sparse;
mod vectors;

use std::ops::Range;

use super::api::{Buffer, Kernels, Span};
use super::device::{Device, Tensor, UploadBuffer};
use crate::backend::BackendInputs;
use crate::error::Result;
use crate::model::{Fields, Graph, Node, Op, Pooling};

/// Queues the work of one kind of node on a GPU. A layer is not run if its output is empty.
pub(super) trait Layer {
    /// Overwrites the output.
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()>;

    /// Runs after `forward`, and adds to the gradients of the layer's parameters and inputs.
    /// `gradient` is the output's gradient. Nothing reads it afterwards, so the layer may change
    /// it.
    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()>;
}

/// What a layer works on in both the forward and the backward pass: the GPU, the batch and all the
/// tensors.
pub(super) struct LayerContext<'a> {
    pub device: &'a Device,
    pub graph: &'a Graph,
    pub inputs: BackendInputs<'a>,
    /// This GPU's rows of the batch.
    pub share: Range<usize>,
    /// The index of the layer's own node.
    pub node: usize,
    /// The numeric columns of this GPU's rows.
    pub numbers: Span<'a, f32>,
    pub nodes: &'a [Tensor],
    pub parameters: &'a [Tensor],
    /// For an in-batch loss, the items' vectors of the whole batch.
    pub items: &'a Tensor,
}

impl<'a> LayerContext<'a> {
    fn kernels(&self) -> Kernels<'a> {
        self.device.kernels()
    }

    fn rows(&self) -> usize {
        self.share.len()
    }

    fn values(&self, node: usize) -> Span<'a, f32> {
        self.nodes[node].values()
    }

    fn output(&self) -> Span<'a, f32> {
        self.values(self.node)
    }

    fn width(&self, node: usize) -> usize {
        self.graph.nodes[node].form.width()
    }

    fn bounds(&self, fields: Fields) -> &'a [usize] {
        bounds(self.graph, self.inputs, fields, &self.share)
    }
}

/// Returns where the keys of each field start in the rows `share`, and where the last ones end.
pub(super) fn bounds<'a>(
    graph: &Graph,
    inputs: BackendInputs<'a>,
    fields: Fields,
    share: &Range<usize>,
) -> &'a [usize] {
    let all = graph.keys_of(fields, inputs.keys).bounds(fields, inputs.batch.rows());
    &all[share.start * fields.count..=share.end * fields.count]
}

/// Makes the layer that computes `node` on `device`.
pub(super) fn new<'a>(node: &'a Node, device: &Device) -> Result<Box<dyn Layer + 'a>> {
    let context = device.context;
    Ok(match node.op {
        Op::Numbers(ref columns) => Box::new(vectors::Numbers::new(columns, device)?),
        Op::Image(_) => Box::new(images::ImageInput),
        Op::Flatten(input, _) => Box::new(vectors::WeightedSum(vec![(input, 1.0)])),
        Op::Zeros => Box::new(vectors::WeightedSum(Vec::new())),
        Op::Dense(dense) => Box::new(dense::DenseLayer::new(dense, context)),
        Op::Embedding(embedding) => Box::new(sparse::SparseProduct::new(embedding, context)?),
        Op::Windows(windows) => Box::new(sparse::SparseProduct::new(windows, context)?),
        Op::Pool(pool) if pool.pooling == Pooling::Max => {
            Box::new(sequences::SequenceMaxPool::new(pool, context)?)
        }
        Op::Pool(pool) => Box::new(sparse::SparseProduct::new(pool, context)?),
        Op::Conv(conv) => Box::new(conv::ConvLayer::new(conv, device)),
        Op::MaxPool(pool) => Box::new(images::MaxPoolLayer { pool, argmax: Buffer::new(context) }),
        Op::Lrn(lrn) => Box::new(images::LrnLayer { lrn, shares: Buffer::new(context) }),
        Op::Activation(input, function) => Box::new(vectors::ActivationLayer { input, function }),
        Op::Dropout(dropout) => Box::new(dropout),
        Op::Concat(ref inputs) => Box::new(vectors::Concat(inputs)),
        Op::Sum(ref terms) => Box::new(vectors::WeightedSum(terms.clone())),
        Op::Product(inputs) => Box::new(vectors::Product(inputs)),
        Op::FactorizationMachine(vectors) => Box::new(interaction::FactorizationMachine(vectors)),
        Op::DotInteraction(vectors) => Box::new(interaction::DotInteraction(vectors)),
        Op::Normalize(input) => Box::new(similarity::Normalize::new(input, context)),
        Op::Dot(dot) => Box::new(dot),
        Op::AllPairs(dot) => Box::new(similarity::AllPairs::new(dot, context)?),
    })
}
