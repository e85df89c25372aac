//! Runs a [`Graph`] on the processor, forward and backward.
//!
//! Sums run in the order of the batch, never in that of a sparse table's rows, which depends on the
//! sharding. An image lies pixel by pixel, with its channels together.

mod activation;
mod buffer;
mod combine;
mod conv;
mod crew;
mod dense;
mod dropout;
mod embedding;
mod inputs;
mod lrn;
mod matrix;
mod max_pool;
mod sequence;
mod similarity;
#[cfg(test)]
pub(crate) mod tests;

use std::num::NonZeroUsize;

use outrigger_pserver::{Buf, BufMut};

use self::buffer::{Buffer, Sum};
use self::crew::Crew;
pub(crate) use self::matrix::dot;
use crate::backend::{Backend, Mode, Offer, Work};
use crate::data::Batch;
use crate::error::{Error, Result};
use crate::model::{BatchKeys, Fields, Form, Graph, Node, Op};

/// What a pass over one batch reads.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub batch: &'a Batch,
    /// The values of each parameter. Of a sparse one, only the rows that the batch uses.
    pub parameters: &'a [&'a [f32]],
    /// One for each of the graph's lookups.
    pub keys: &'a [BatchKeys],
    pub mode: Mode,
}

/// One kind of node. It is not run for an empty output.
trait Layer {
    /// Precedes `forward`, and sets aside any working memory that may be too large to be had.
    fn reserve(&mut self, _: &Pass<'_>) -> Result<()> {
        Ok(())
    }

    /// Overwrites `output`.
    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]);

    /// Follows `forward`, and adds to the gradients of the layer's parameters and inputs.
    fn backward(&mut self, pass: &Pass<'_>, flow: Backflow<'_, '_, '_>);
}

/// What a layer reads in either direction.
struct Pass<'a> {
    graph: &'a Graph,
    inputs: Inputs<'a>,
    /// The outputs of the nodes before this one.
    earlier: &'a [Buffer],
    crew: &'a Crew,
}

/// A layer's part in the backward pass.
struct Backflow<'a, 'b, 'c> {
    output: &'a [f32],
    /// The output's. Nothing reads it afterwards, so the layer may change it.
    gradient: &'a mut [f32],
    /// The gradients of the nodes before this one.
    earlier: &'a mut [Sum<'b>],
    parameters: &'a mut [Sum<'c>],
}

impl<'a> Pass<'a> {
    fn rows(&self) -> usize {
        self.inputs.batch.rows()
    }

    fn parameter(&self, parameter: usize) -> &'a [f32] {
        self.inputs.parameters[parameter]
    }

    fn keys(&self, fields: Fields) -> &'a BatchKeys {
        self.graph.keys_of(fields, self.inputs.keys)
    }

    fn bounds(&self, fields: Fields) -> &'a [usize] {
        self.keys(fields).bounds(fields, self.rows())
    }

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

pub(crate) struct Network<'a> {
    graph: &'a Graph,
    crew: Crew,
    layers: Vec<Box<dyn Layer + 'a>>,
    /// For each node, whether it lies between a parameter and the loss.
    learns: Vec<bool>,
    outputs: Vec<Buffer>,
    gradients: Vec<Buffer>,
}

impl<'a> Network<'a> {
    pub fn new(graph: &'a Graph, threads: NonZeroUsize) -> Result<Self> {
        let buffers = vec![Buffer::default(); graph.nodes.len()];
        Ok(Self {
            graph,
            crew: Crew::new(threads)?,
            layers: graph.nodes.iter().map(layer).collect(),
            learns: graph.learning_nodes(),
            outputs: buffers.clone(),
            gradients: buffers,
        })
    }

    /// Returns the graph's output, a row for each sample.
    pub fn forward(&mut self, inputs: Inputs<'_>) -> Result<&[f32]> {
        for (index, (node, layer)) in self.graph.nodes.iter().zip(&mut self.layers).enumerate() {
            let (earlier, rest) = self.outputs.split_at_mut(index);
            let pass = Pass { graph: self.graph, inputs, earlier, crew: &self.crew };
            let output = take(&mut rest[0], pass.len(node.form))?;
            if !output.is_empty() {
                layer.reserve(&pass)?;
                layer.forward(&pass, output);
            }
        }
        Ok(&self.outputs[self.graph.output])
    }

    /// Returns the sum of the samples' losses, and adds its gradient to `parameters`, which have
    /// the shapes of `inputs.parameters`. None is left blank.
    fn differentiate(&mut self, inputs: Inputs<'_>, parameters: &mut [Sum<'_>]) -> Result<f64> {
        self.forward(inputs)?;
        let mut gradients = Vec::with_capacity(self.layers.len());
        for ((gradient, output), &learns) in
            self.gradients.iter_mut().zip(&self.outputs).zip(&self.learns)
        {
            gradients.push(Sum::blank(take(gradient, if learns { output.len() } else { 0 })?));
        }
        let output = self.graph.output;
        let loss = self.graph.loss.differentiate(
            &self.outputs[output],
            inputs.batch,
            gradients[output].values(),
        );

        for (index, layer) in self.layers.iter_mut().enumerate().rev() {
            let (earlier, rest) = gradients.split_at_mut(index);
            if rest[0].is_wanted() {
                let pass = Pass {
                    graph: self.graph,
                    inputs,
                    earlier: &self.outputs[..index],
                    crew: &self.crew,
                };
                let (output, gradient) = (&self.outputs[index], rest[0].values());
                layer.backward(&pass, Backflow { output, gradient, earlier, parameters });
            }
        }
        for parameter in parameters {
            parameter.values();
        }
        Ok(loss)
    }
}

/// It offers no gradient early, since sending it would take the same cores as the layers.
impl Backend for Network<'_> {
    fn outputs(&mut self, Work { batch, weights, keys, mode }: Work<'_>) -> Result<&[f32]> {
        self.forward(Inputs { batch, parameters: &views(weights), keys, mode })
    }

    fn gradients(
        &mut self,
        Work { batch, weights, keys, mode }: Work<'_>,
        gradients: &mut [BufMut],
        _: &mut Offer<'_>,
    ) -> Result<f64> {
        let sums = gradients.iter_mut().zip(&self.graph.parameters).map(|(buffer, parameter)| {
            match parameter.is_sparse() {
                true => Sum::begun(buffer.as_mut_slice()),
                false => Sum::blank(buffer.as_mut_slice()),
            }
        });
        let inputs = Inputs { batch, parameters: &views(weights), keys, mode };
        self.differentiate(inputs, &mut sums.collect::<Vec<_>>())
    }
}

fn views(buffers: &[Buf]) -> Vec<&[f32]> {
    buffers.iter().map(Buf::as_slice).collect()
}

fn take(buffer: &mut Buffer, len: usize) -> Result<&mut [f32]> {
    buffer.reserve(len).map_err(|_| Error::BatchTooLarge { values: len as u64 })?;
    Ok(buffer.take(len))
}

fn layer(node: &Node) -> Box<dyn Layer + '_> {
    match node.op {
        Op::Numbers(ref columns) => Box::new(inputs::Numbers(columns)),
        Op::Image(image) => Box::new(inputs::Pictures(image)),
        Op::Flatten(input, image) => Box::new(inputs::Flatten { input, image }),
        Op::Zeros => Box::new(combine::Terms(&[])),
        Op::Dense(dense) => Box::new(dense::DenseLayer::new(dense)),
        Op::Embedding(embedding) => Box::new(embedding),
        Op::Windows(windows) => Box::new(windows),
        Op::Pool(pool) => Box::new(pool),
        Op::Conv(conv) => conv::layer(conv),
        Op::MaxPool(pool) => Box::new(pool),
        Op::Lrn(lrn) => Box::new(lrn),
        Op::Activation(input, function) => Box::new(activation::Activate { input, function }),
        Op::Dropout(dropout) => Box::new(dropout),
        Op::Concat(ref inputs) => Box::new(combine::Concat(inputs)),
        Op::Sum(ref terms) => Box::new(combine::Terms(terms)),
        Op::Normalize(input) => Box::new(similarity::Normalize(input)),
        Op::Dot(dot) => Box::new(dot),
        Op::AllPairs(dot) => Box::new(similarity::AllPairs(dot)),
    }
}
