//! Runs a [`Graph`] on the processor, forward and backward.
//!
//! Sums run in the order of the batch, never in that of a sparse table's rows, which depends on the
//! sharding. Buffers grow to the largest batch and are then reused.

mod activation;
mod combine;
mod dense;
mod embedding;
mod loss;
mod matrix;
#[cfg(test)]
mod tests;

use crate::data::Batch;
use crate::model::{Graph, Op};

/// What a pass over one batch reads.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub batch: &'a Batch,
    /// The values of each parameter. Of a sparse one, only the rows that the batch uses.
    pub parameters: &'a [&'a [f32]],
    /// For each key of the batch, its row among those.
    pub slots: &'a [u32],
}

/// One kind of node. Each matrix has a row for each sample, and at least one column.
trait Layer {
    /// Overwrites `output`. `earlier` holds the outputs of the nodes before this one.
    fn forward(&self, inputs: Inputs<'_>, earlier: &[Vec<f32>], output: &mut [f32]);

    /// Adds to the gradients of the layer's parameters and inputs.
    fn backward(&self, inputs: Inputs<'_>, earlier: &[Vec<f32>], flow: Backflow<'_, '_>);
}

/// A layer's part in the backward pass.
struct Backflow<'a, 'b> {
    output: &'a [f32],
    /// Nothing reads this afterwards, so the layer may change it.
    output_gradient: &'a mut [f32],
    /// One for each earlier node. It is empty if no parameter would be changed by it.
    earlier_gradients: &'a mut [Vec<f32>],
    parameter_gradients: &'a mut [&'b mut [f32]],
}

/// The batch's numbers, as the first node.
struct Numbers;

impl Layer for Numbers {
    fn forward(&self, inputs: Inputs<'_>, _: &[Vec<f32>], output: &mut [f32]) {
        output.copy_from_slice(&inputs.batch.numbers);
    }

    fn backward(&self, _: Inputs<'_>, _: &[Vec<f32>], _: Backflow<'_, '_>) {}
}

pub(crate) struct Network<'a> {
    graph: &'a Graph,
    layers: Vec<Box<dyn Layer + 'a>>,
    /// For each node, whether its output depends on a parameter.
    learns: Vec<bool>,
    outputs: Vec<Vec<f32>>,
    gradients: Vec<Vec<f32>>,
}

impl<'a> Network<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut layers: Vec<Box<dyn Layer>> = Vec::new();
        let mut learns = Vec::new();
        for node in &graph.nodes {
            let any_learns = |inputs: &[usize]| inputs.iter().any(|&input| learns[input]);
            let (layer, layer_learns): (Box<dyn Layer>, bool) = match &node.op {
                Op::Numbers => (Box::new(Numbers), false),
                Op::Dense(dense) => (Box::new(*dense), true),
                Op::Embedding(embedding) => (Box::new(*embedding), embedding.table.is_some()),
                Op::Concat(inputs) => (Box::new(combine::Concat(inputs)), any_learns(inputs)),
                Op::Sum(inputs) => (Box::new(combine::Sum(inputs)), any_learns(inputs)),
            };
            layers.push(layer);
            learns.push(layer_learns);
        }
        let buffers = vec![Vec::new(); graph.nodes.len()];
        Self { graph, layers, learns, outputs: buffers.clone(), gradients: buffers }
    }

    /// Returns the logits, a row for each sample.
    pub fn forward(&mut self, inputs: Inputs<'_>) -> &[f32] {
        for (index, (node, layer)) in self.graph.nodes.iter().zip(&self.layers).enumerate() {
            let (earlier, rest) = self.outputs.split_at_mut(index);
            let output = &mut rest[0];
            output.resize(inputs.batch.rows() * node.width, 0.0);
            if !output.is_empty() {
                layer.forward(inputs, earlier, output);
            }
        }
        &self.outputs[self.layers.len() - 1]
    }

    /// Returns the sum of the samples' losses, and adds its gradient to `parameter_gradients`,
    /// which have the shapes of `inputs.parameters`.
    pub fn differentiate(
        &mut self,
        inputs: Inputs<'_>,
        parameter_gradients: &mut [&mut [f32]],
    ) -> f64 {
        self.forward(inputs);
        for ((gradient, output), &learns) in
            self.gradients.iter_mut().zip(&self.outputs).zip(&self.learns)
        {
            gradient.clear();
            gradient.resize(if learns { output.len() } else { 0 }, 0.0);
        }

        let (last, width) = (self.layers.len() - 1, self.graph.logits());
        let rows = self.outputs[last]
            .chunks_exact(width)
            .zip(self.gradients[last].chunks_exact_mut(width));
        let loss = rows
            .zip(&inputs.batch.labels.iter().map(|&label| label as u32).collect::<Vec<_>>())
            .map(|((logits, gradient), &label)| {
                self.graph.loss.differentiate(logits, label, gradient)
            })
            .sum();

        for (index, layer) in self.layers.iter().enumerate().rev() {
            let (earlier_gradients, rest) = self.gradients.split_at_mut(index);
            let output_gradient = &mut rest[0];
            if !output_gradient.is_empty() {
                let output = &self.outputs[index];
                let flow =
                    Backflow { output, output_gradient, earlier_gradients, parameter_gradients };
                layer.backward(inputs, &self.outputs[..index], flow);
            }
        }
        loss
    }
}
