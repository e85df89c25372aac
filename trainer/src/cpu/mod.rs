//! Runs a [`Graph`] on the processor, forward and backward.
//!
//! Sums run in the order of the batch, never in that of a sparse table's rows, which depends on the
//! sharding. Images are stored channels-last: pixel by pixel, with a pixel's channels together.

mod accumulator;
mod activation;
pub(crate) mod arithmetic;
mod buffer;
mod combine;
mod conv;
mod dense;
mod dot_products;
mod dropout;
mod embedding;
mod inputs;
mod interaction;
mod lrn;
mod matrix;
mod max_pool;
mod sequence;
mod similarity;
#[cfg(test)]
pub(crate) mod tests;
mod thread_pool;

use std::num::NonZeroUsize;

use outrigger_pserver::{Buf, BufMut};

use self::accumulator::Accumulator;
use self::buffer::Buffer;
pub(crate) use self::dot_products::DotProducts;
pub(crate) use self::matrix::dot;
use self::thread_pool::ThreadPool;
use crate::backend::{Backend, BackendInputs, GradientCallback, Mode};
use crate::data::Batch;
use crate::error::{Error, Result};
use crate::model::{BatchKeys, Fields, Form, Graph, Node, Op};

/// One batch, with the weights and the keys that the CPU's [`Network`] needs to compute the batch.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub batch: &'a Batch,
    /// The values of each parameter. A sparse parameter has only the rows that the batch uses.
    pub parameters: &'a [&'a [f32]],
    /// The batch's keys, for each of the graph's lookups.
    pub keys: &'a [BatchKeys],
    pub mode: Mode,
}

/// Computes one kind of node on the CPU. A layer is not run if its output is empty.
trait Layer {
    /// Runs before `forward`, and reserves any workspace whose allocation may fail.
    fn reserve(&mut self, _: &LayerContext<'_>) -> Result<()> {
        Ok(())
    }

    /// Overwrites `output`.
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]);

    /// Runs after `forward`, and adds to the gradients of the layer's parameters and inputs.
    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>);
}

/// What a layer reads in both the forward and the backward pass: the batch, the weights and the
/// earlier nodes' outputs.
struct LayerContext<'a> {
    graph: &'a Graph,
    inputs: Inputs<'a>,
    /// The outputs of the nodes before this one.
    node_outputs: &'a [Buffer],
    threads: &'a ThreadPool,
}

/// The gradients that a layer reads and adds to in the backward pass.
struct BackwardContext<'a, 'b, 'c> {
    output: &'a [f32],
    /// The gradient of the output. Nothing reads it afterwards, so the layer may change it.
    gradient: &'a mut [f32],
    /// The gradients of the nodes before this one.
    node_gradients: &'a mut [Accumulator<'b>],
    /// The gradients of the parameters.
    parameters: &'a mut [Accumulator<'c>],
}

impl<'a> LayerContext<'a> {
    fn rows(&self) -> usize {
        self.inputs.batch.rows()
    }

    fn parameter(&self, parameter: usize) -> &'a [f32] {
        self.inputs.parameters[parameter]
    }

    fn keys(&self, fields: Fields) -> &'a BatchKeys {
        self.graph.keys_of(fields, self.inputs.keys)
    }

    /// Returns where the keys of each of `fields` start, row after row, and where the last ones
    /// end.
    fn bounds(&self, fields: Fields) -> &'a [usize] {
        self.keys(fields).bounds(fields, self.rows())
    }

    /// The number of values that a node of this form gives for the batch.
    fn len(&self, form: Form) -> usize {
        match form {
            Form::Sequence { width, fields } => {
                let bounds = self.bounds(fields);
                (bounds[bounds.len() - 1] - bounds[0]).saturating_mul(width)
            }
            Form::Pairs => self.rows().saturating_mul(self.rows()),
            _ => self.rows().saturating_mul(form.width()),
        }
    }
}

/// The CPU back end: a graph's layers, with buffers for each node's output and gradient.
pub(crate) struct Network<'a> {
    graph: &'a Graph,
    threads: ThreadPool,
    layers: Vec<Box<dyn Layer + 'a>>,
    /// For each node, whether it lies between a parameter and the loss.
    needs_gradient: Vec<bool>,
    outputs: Vec<Buffer>,
    gradients: Vec<Buffer>,
}

impl<'a> Network<'a> {
    pub fn new(graph: &'a Graph, threads: NonZeroUsize) -> Result<Self> {
        let buffers = vec![Buffer::default(); graph.nodes.len()];
        Ok(Self {
            graph,
            threads: ThreadPool::new(threads)?,
            layers: graph.nodes.iter().map(new_layer).collect(),
            needs_gradient: graph.nodes_needing_gradient(),
            outputs: buffers.clone(),
            gradients: buffers,
        })
    }

    /// Returns the graph's output, a row for each sample.
    pub fn forward(&mut self, inputs: Inputs<'_>) -> Result<&[f32]> {
        for (index, (node, layer)) in self.graph.nodes.iter().zip(&mut self.layers).enumerate() {
            let (earlier, current_and_later) = self.outputs.split_at_mut(index);
            let ctx = LayerContext {
                graph: self.graph,
                inputs,
                node_outputs: earlier,
                threads: &self.threads,
            };
            let output = try_resize(&mut current_and_later[0], ctx.len(node.form))?;
            if !output.is_empty() {
                layer.reserve(&ctx)?;
                layer.forward(&ctx, output);
            }
        }
        Ok(&self.outputs[self.graph.output])
    }

    /// What a node gave in the latest [`forward`](Self::forward).
    pub fn node_output(&self, node: usize) -> &[f32] {
        &self.outputs[node]
    }

    /// Returns the sum of the samples' losses, and adds the gradient of that sum to `parameters`,
    /// which have the shapes of `inputs.parameters`. Every gradient is initialized afterwards.
    fn differentiate(
        &mut self,
        inputs: Inputs<'_>,
        parameters: &mut [Accumulator<'_>],
    ) -> Result<f64> {
        self.forward(inputs)?;
        let mut gradients = Vec::with_capacity(self.layers.len());
        for ((gradient, output), &needs_gradient) in
            self.gradients.iter_mut().zip(&self.outputs).zip(&self.needs_gradient)
        {
            gradients.push(Accumulator::uninitialized(try_resize(
                gradient,
                if needs_gradient { output.len() } else { 0 },
            )?));
        }
        let output = self.graph.output;
        let loss = self.graph.loss.differentiate(
            &self.outputs[output],
            inputs.batch,
            gradients[output].values(),
        );

        for (index, layer) in self.layers.iter_mut().enumerate().rev() {
            let (earlier, current_and_later) = gradients.split_at_mut(index);
            if current_and_later[0].is_needed() {
                let ctx = LayerContext {
                    graph: self.graph,
                    inputs,
                    node_outputs: &self.outputs[..index],
                    threads: &self.threads,
                };
                let (output, gradient) = (&self.outputs[index], current_and_later[0].values());
                layer.backward(
                    &ctx,
                    BackwardContext { output, gradient, node_gradients: earlier, parameters },
                );
            }
        }
        // Zero the gradients that no layer has added to.
        for parameter in parameters {
            parameter.values();
        }
        Ok(loss)
    }
}

/// The CPU reports no gradient early, since sending it would take the same cores as the layers.
impl Backend for Network<'_> {
    fn outputs(
        &mut self,
        BackendInputs { batch, weights, keys, mode, .. }: BackendInputs<'_>,
    ) -> Result<&[f32]> {
        self.forward(Inputs { batch, parameters: &as_slices(weights), keys, mode })
    }

    fn gradients(
        &mut self,
        BackendInputs { batch, weights, keys, mode, .. }: BackendInputs<'_>,
        gradients: &mut [BufMut],
        _: &mut GradientCallback<'_>,
    ) -> Result<f64> {
        let sums = gradients.iter_mut().zip(&self.graph.parameters).map(|(buffer, parameter)| {
            if parameter.is_sparse() {
                Accumulator::initialized(buffer.as_mut_slice())
            } else {
                Accumulator::uninitialized(buffer.as_mut_slice())
            }
        });
        let inputs = Inputs { batch, parameters: &as_slices(weights), keys, mode };
        self.differentiate(inputs, &mut sums.collect::<Vec<_>>())
    }
}

fn as_slices(buffers: &[Buf]) -> Vec<&[f32]> {
    buffers.iter().map(Buf::as_slice).collect()
}

/// Resizes `buffer`, and reports a lack of memory as an error.
fn try_resize(buffer: &mut Buffer, len: usize) -> Result<&mut [f32]> {
    buffer.reserve(len).map_err(|_| Error::BatchTooLarge { values: len as u64 })?;
    Ok(buffer.resize(len))
}

fn new_layer(node: &Node) -> Box<dyn Layer + '_> {
    match node.op {
        Op::Numbers(ref columns) => Box::new(inputs::Numbers(columns)),
        Op::Image(image) => Box::new(inputs::ImageInput(image)),
        Op::Flatten(input, image) => Box::new(inputs::Flatten { input, image }),
        Op::Zeros => Box::new(combine::WeightedSum(&[])),
        Op::Dense(dense) => Box::new(dense::DenseLayer::new(dense)),
        Op::Embedding(embedding) => Box::new(embedding),
        Op::Windows(windows) => Box::new(windows),
        Op::Pool(pool) => Box::new(pool),
        Op::Conv(conv) => conv::layer(conv),
        Op::MaxPool(pool) => Box::new(pool),
        Op::Lrn(lrn) => Box::new(lrn),
        Op::Activation(input, function) => {
            Box::new(activation::ActivationLayer { input, function })
        }
        Op::Dropout(dropout) => Box::new(dropout),
        Op::Concat(ref inputs) => Box::new(combine::Concat(inputs)),
        Op::Sum(ref terms) => Box::new(combine::WeightedSum(terms)),
        Op::Product(inputs) => Box::new(combine::Product(inputs)),
        Op::FactorizationMachine(vectors) => Box::new(interaction::FactorizationMachine(vectors)),
        Op::DotInteraction(vectors) => Box::new(interaction::DotInteraction(vectors)),
        Op::Normalize(input) => Box::new(similarity::Normalize(input)),
        Op::Dot(dot) => Box::new(dot),
        Op::AllPairs(dot) => Box::new(similarity::AllPairs(dot)),
    }
}
