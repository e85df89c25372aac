//! The whole model on one GPU, for that GPU's share of a batch. Its methods only queue work.

use std::ops::Range;

use outrigger_pserver::Buf;

use super::api::{AsyncCopy, Buffer};
use super::device::{Device, Tensor};
use super::layers::{self, Layer, LayerContext};
use super::loss::LossLayer;
use crate::backend::{BackendInputs, Mode};
use crate::error::Result;
use crate::model::{Form, Graph, Op};

/// One GPU's copy of the model: its layers, and the tensors of every node and parameter.
pub(super) struct Replica<'a> {
    graph: &'a Graph,
    layers: Vec<Box<dyn Layer + 'a>>,
    /// For each node, whether it lies between a parameter and the loss.
    needs_gradient: Vec<bool>,
    /// The rows of the batch that this replica computes.
    pub share: Range<usize>,
    numbers: Buffer<f32>,
    number_upload: AsyncCopy,
    pub nodes: Vec<Tensor>,
    pub parameters: Vec<Tensor>,
    weight_uploads: Vec<WeightUpload>,
    /// For an in-batch loss, the items' vectors of the whole batch.
    pub items: Tensor,
    /// Receives another GPU's gradient of this replica's items.
    pub peer_gradient: Buffer<f32>,
    pub loss: LossLayer,
    /// Copies the graph's output to the host.
    pub output_download: AsyncCopy,
    pub device: Device,
}

/// Uploads one parameter to the GPU.
struct WeightUpload {
    copy: AsyncCopy,
    /// In testing, the buffer whose values are on the GPU already. Nothing can change the buffer
    /// while it is held here.
    resident: Buf,
}

impl<'a> Replica<'a> {
    pub fn new(graph: &'a Graph, id: u32, uses_tf32: bool) -> Result<Self> {
        let needs_dnn = graph.nodes.iter().any(|node| matches!(node.op, Op::Conv(_)));
        let device = Device::open(id, uses_tf32, needs_dnn)?;
        let context = device.context;
        let tensors = |count| (0..count).map(|_| Tensor::new(context)).collect();
        let upload =
            |_| Ok(WeightUpload { copy: AsyncCopy::new(context)?, resident: Buf::default() });
        Ok(Self {
            graph,
            layers: graph
                .nodes
                .iter()
                .map(|node| layers::new(node, &device))
                .collect::<Result<_>>()?,
            needs_gradient: graph.nodes_needing_gradient(),
            share: 0..0,
            numbers: Buffer::new(context),
            number_upload: AsyncCopy::new(context)?,
            nodes: tensors(graph.nodes.len()),
            parameters: tensors(graph.parameters.len()),
            weight_uploads: graph.parameters.iter().map(upload).collect::<Result<_>>()?,
            items: Tensor::new(context),
            peer_gradient: Buffer::new(context),
            loss: LossLayer::new(graph.loss, context)?,
            output_download: AsyncCopy::new(context)?,
            device,
        })
    }

    /// Sizes every tensor for these rows of the batch, and forgets the gradients.
    pub fn reset(
        &mut self,
        inputs: BackendInputs<'_>,
        share: Range<usize>,
        needs_gradient: bool,
    ) -> Result<()> {
        let (graph, rows) = (self.graph, inputs.batch.rows());
        for (index, (node, tensor)) in graph.nodes.iter().zip(&mut self.nodes).enumerate() {
            let vectors = match node.form {
                Form::Sequence { fields, .. } => {
                    let bounds = layers::bounds(graph, inputs, fields, &share);
                    bounds[bounds.len() - 1] - bounds[0]
                }
                Form::Pairs => share.len().saturating_mul(rows),
                _ => share.len(),
            };
            let needs_gradient =
                needs_gradient && (self.needs_gradient[index] || index == graph.output);
            tensor.reset(vectors.saturating_mul(node.form.width()), needs_gradient)?;
            if let Op::AllPairs(dot) = node.op {
                let width = graph.nodes[dot.inputs[1]].form.width();
                self.items.reset(
                    rows.saturating_mul(width),
                    needs_gradient && self.needs_gradient[dot.inputs[1]],
                )?;
            }
        }
        for (tensor, values) in self.parameters.iter_mut().zip(inputs.weights) {
            tensor.reset(values.len() / size_of::<f32>(), needs_gradient)?;
        }
        self.share = share;
        Ok(())
    }

    /// Uploads the weights in the order of their layers, so that the first layer can run while
    /// later weights are still being copied.
    pub fn load_weights(&mut self, inputs: BackendInputs<'_>) -> Result<()> {
        let tables = self.weight_uploads.iter_mut().zip(&self.parameters).zip(inputs.weights);
        for ((WeightUpload { copy, resident }, tensor), values) in tables {
            // Skip the upload if the GPU holds this very buffer already.
            if !std::ptr::eq::<[u8]>(&**resident, &**values) {
                *resident = Buf::default();
                copy.upload_pooled(&self.device.transfer, values, tensor.values())?;
            }
            *resident =
                if matches!(inputs.mode, Mode::Testing) { values.clone() } else { Buf::default() };
        }
        Ok(())
    }

    pub fn load_batch(&mut self, inputs: BackendInputs<'_>) -> Result<()> {
        let (numbers, Range { start, end }) = (inputs.pooled_numbers, self.share.clone());
        let row_bytes = numbers.len() / inputs.batch.rows();
        let share = numbers.slice(start * row_bytes..end * row_bytes);
        let target = self.numbers.resize(share.len() / size_of::<f32>())?;
        self.number_upload.upload_pooled(&self.device.compute, &share, target)
    }

    pub fn forward(&mut self, inputs: BackendInputs<'_>, node: usize) -> Result<()> {
        for table in self.graph.nodes[node].op.parameters() {
            self.weight_uploads[table].copy.make_stream_wait(&self.device.compute)?;
        }
        if self.nodes[node].values().is_empty() {
            return Ok(());
        }
        let (layer, ctx) = self.layer_and_context(inputs, node);
        layer.forward(&ctx)
    }

    /// Computes the loss, and writes the gradient of the graph's output.
    pub fn differentiate_loss(&mut self, inputs: BackendInputs<'_>) -> Result<()> {
        let (output, share) = (&self.nodes[self.graph.output], self.share.clone());
        output.add_gradient(|gradient| {
            self.loss.differentiate(
                &self.device,
                inputs.batch,
                share,
                output.values(),
                gradient.span,
            )
        })
    }

    pub fn backward(&mut self, inputs: BackendInputs<'_>, node: usize) -> Result<()> {
        if !self.nodes[node].needs_gradient() {
            return Ok(());
        }
        let (layer, ctx) = self.layer_and_context(inputs, node);
        layer.backward(&ctx, ctx.nodes[node].gradient(&ctx.device.compute)?)
    }

    /// Waits for all the replica's work, and gives the uploaded buffers back to their pools.
    pub fn finish(&mut self) -> Result<()> {
        self.device.compute.finish()?;
        self.device.transfer.finish()?;
        self.number_upload.clear()?;
        self.weight_uploads.iter_mut().try_for_each(|upload| upload.copy.clear())
    }

    fn layer_and_context<'p>(
        &'p mut self,
        inputs: BackendInputs<'p>,
        node: usize,
    ) -> (&'p mut (dyn Layer + 'a), LayerContext<'p>) {
        let ctx = LayerContext {
            device: &self.device,
            graph: self.graph,
            inputs,
            share: self.share.clone(),
            node,
            numbers: self.numbers.span(),
            nodes: &self.nodes,
            parameters: &self.parameters,
            items: &self.items,
        };
        (&mut *self.layers[node], ctx)
    }
}
