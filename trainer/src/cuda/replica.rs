//! The whole model on one GPU, for that GPU's share of a batch. Its methods only queue work.

use std::ops::Range;

use outrigger_pserver::Buf;

use super::api::{Buffer, Lane};
use super::device::{Device, Mirror, Tensor};
use super::layers::{self, Layer, Pass};
use super::loss::LossLayer;
use crate::backend::{Mode, Work};
use crate::error::Result;
use crate::model::{Form, Graph, Op};

pub(super) struct Replica<'a> {
    graph: &'a Graph,
    layers: Vec<Box<dyn Layer + 'a>>,
    /// For each node, whether it lies between a parameter and the loss.
    learns: Vec<bool>,
    /// Its rows of the batch.
    pub share: Range<usize>,
    numbers: Mirror<f32>,
    pub nodes: Vec<Tensor>,
    pub parameters: Vec<Tensor>,
    arrivals: Vec<Arrival>,
    /// For an in-batch loss, the items' vectors of the whole batch.
    pub items: Tensor,
    /// Where another GPU's gradient of our own items lands.
    pub inbox: Buffer<f32>,
    pub loss: LossLayer,
    /// For the graph's output.
    pub lane: Lane,
    pub device: Device,
}

/// A parameter's way to the GPU.
struct Arrival {
    lane: Lane,
    /// In testing, what is there already. No one can change it while it is held here.
    resident: Buf,
}

impl<'a> Replica<'a> {
    pub fn new(graph: &'a Graph, id: u32, uses_tf32: bool) -> Result<Self> {
        let needs_dnn = graph.nodes.iter().any(|node| matches!(node.op, Op::Conv(_)));
        let device = Device::open(id, uses_tf32, needs_dnn)?;
        let context = device.context;
        let tensors = |count| (0..count).map(|_| Tensor::new(context)).collect();
        let arrival = |_| Ok(Arrival { lane: Lane::new(context)?, resident: Buf::default() });
        Ok(Self {
            graph,
            layers: graph
                .nodes
                .iter()
                .map(|node| layers::new(node, &device))
                .collect::<Result<_>>()?,
            learns: graph.learning_nodes(),
            share: 0..0,
            numbers: Mirror::new(context)?,
            nodes: tensors(graph.nodes.len()),
            parameters: tensors(graph.parameters.len()),
            arrivals: graph.parameters.iter().map(arrival).collect::<Result<_>>()?,
            items: Tensor::new(context),
            inbox: Buffer::new(context),
            loss: LossLayer::new(graph.loss, context)?,
            lane: Lane::new(context)?,
            device,
        })
    }

    /// Sizes every tensor for these rows of the batch, and forgets the gradients.
    pub fn reset(&mut self, work: Work<'_>, share: Range<usize>, learns: bool) -> Result<()> {
        let (graph, rows) = (self.graph, work.batch.rows());
        for (index, (node, tensor)) in graph.nodes.iter().zip(&mut self.nodes).enumerate() {
            let vectors = match node.form {
                Form::Sequence { fields, .. } => {
                    let bounds = layers::bounds(graph, work, fields, &share);
                    bounds[bounds.len() - 1] - bounds[0]
                }
                Form::Pairs => share.len().saturating_mul(rows),
                _ => share.len(),
            };
            let learns = learns && (self.learns[index] || index == graph.output);
            tensor.reset(vectors.saturating_mul(node.form.width()), learns)?;
            if let Op::AllPairs(dot) = node.op {
                let width = graph.nodes[dot.inputs[1]].form.width();
                self.items
                    .reset(rows.saturating_mul(width), learns && self.learns[dot.inputs[1]])?;
            }
        }
        for (tensor, values) in self.parameters.iter_mut().zip(work.weights) {
            tensor.reset(values.len() / size_of::<f32>(), learns)?;
        }
        self.share = share;
        Ok(())
    }

    /// In the order of their layers, so that the first can run while the last ones' still travel.
    pub fn load_weights(&mut self, work: Work<'_>) -> Result<()> {
        let tables = self.arrivals.iter_mut().zip(&self.parameters).zip(work.weights);
        for ((Arrival { lane, resident }, tensor), values) in tables {
            if !std::ptr::eq::<[u8]>(&**resident, &**values) {
                *resident = Buf::default();
                lane.upload_pooled(&self.device.transfer, values, tensor.values())?;
            }
            *resident =
                if matches!(work.mode, Mode::Testing) { values.clone() } else { Buf::default() };
        }
        Ok(())
    }

    pub fn load_batch(&mut self, work: Work<'_>) -> Result<()> {
        let (numbers, Range { start, end }) = (&work.batch.numbers, self.share.clone());
        let width = numbers.len() / work.batch.rows();
        self.numbers.set(&self.device, &numbers[start * width..end * width]).map(drop)
    }

    pub fn forward(&mut self, work: Work<'_>, node: usize) -> Result<()> {
        for table in self.graph.nodes[node].op.parameters() {
            self.arrivals[table].lane.precede(&self.device.compute)?;
        }
        if self.nodes[node].values().is_empty() {
            return Ok(());
        }
        let (layer, pass) = self.pass(work, node);
        layer.forward(&pass)
    }

    pub fn differentiate_loss(&mut self, work: Work<'_>) -> Result<()> {
        let (output, share) = (&self.nodes[self.graph.output], self.share.clone());
        output.learn(|gradient| {
            self.loss.differentiate(&self.device, work.batch, share, output.values(), gradient.span)
        })
    }

    pub fn backward(&mut self, work: Work<'_>, node: usize) -> Result<()> {
        if !self.nodes[node].learns() {
            return Ok(());
        }
        let (layer, pass) = self.pass(work, node);
        layer.backward(&pass, pass.nodes[node].gradient(&pass.device.compute)?)
    }

    /// Waits for all of its work, and gives the weights' buffers back to their pool.
    pub fn finish(&mut self) -> Result<()> {
        self.device.compute.finish()?;
        self.device.transfer.finish()?;
        self.arrivals.iter_mut().try_for_each(|arrival| arrival.lane.clear())
    }

    fn pass<'p>(&'p mut self, work: Work<'p>, node: usize) -> (&'p mut (dyn Layer + 'a), Pass<'p>) {
        let pass = Pass {
            device: &self.device,
            graph: self.graph,
            work,
            share: self.share.clone(),
            node,
            numbers: self.numbers.span(),
            nodes: &self.nodes,
            parameters: &self.parameters,
            items: &self.items,
        };
        (&mut *self.layers[node], pass)
    }
}
