//! Dot products and cosines.

use super::matrix::{Matrix, Target, add_scaled, dot};
use super::{Backflow, Layer, Mode, Pass};
use crate::backend::{LEAST_LENGTH, RULED_OUT};
use crate::model::Dot;

pub(super) struct Normalize(pub usize);

fn inverse_length(vector: &[f32]) -> f32 {
    let length = dot(vector, vector).sqrt();
    if length < LEAST_LENGTH { 0.0 } else { length.recip() as f32 }
}

impl Layer for Normalize {
    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]) {
        let width = output.len() / pass.rows();
        for (unit, vector) in
            output.chunks_exact_mut(width).zip(pass.earlier[self.0].chunks_exact(width))
        {
            let factor = inverse_length(vector);
            unit.iter_mut().zip(vector).for_each(|(unit, value)| *unit = factor * value);
        }
    }

    fn backward(&mut self, pass: &Pass<'_>, flow: Backflow<'_, '_, '_>) {
        let width = flow.output.len() / pass.rows();
        let inputs = pass.earlier[self.0]
            .chunks_exact(width)
            .zip(flow.earlier[self.0].values().chunks_exact_mut(width));
        let outputs = flow.output.chunks_exact(width).zip(flow.gradient.chunks_exact_mut(width));
        for ((vector, sum), (unit, gradient)) in inputs.zip(outputs) {
            add_scaled(gradient, -dot(gradient, unit) as f32, unit);
            add_scaled(sum, inverse_length(vector), gradient);
        }
    }
}

impl Layer for Dot {
    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]) {
        let width = pass.graph.nodes[self.inputs[0]].form.width();
        let [left, right] = self.inputs.map(|input| pass.earlier[input].chunks_exact(width));
        for (score, (left, right)) in output.iter_mut().zip(left.zip(right)) {
            *score = self.scale * dot(left, right) as f32;
        }
    }

    fn backward(&mut self, pass: &Pass<'_>, flow: Backflow<'_, '_, '_>) {
        let width = pass.graph.nodes[self.inputs[0]].form.width();
        for (input, other) in self.sides() {
            let rows = flow.earlier[input]
                .values()
                .chunks_exact_mut(width)
                .zip(pass.earlier[other].chunks_exact(width));
            for ((sum, other), gradient) in rows.zip(&*flow.gradient) {
                add_scaled(sum, self.scale * gradient, other);
            }
        }
    }
}

/// A popular item is in more batches, and so is more often a wrong answer. In training, taking the
/// logarithm of its count off its logits makes up for that.
pub(super) struct AllPairs(pub Dot);

impl Layer for AllPairs {
    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]) {
        let (rows, batch) = (pass.rows(), pass.inputs.batch);
        let [left, right] = self.0.inputs.map(|input| Matrix::new(&pass.earlier[input], rows));
        Target::new(output, rows).multiply_with(pass.crew, left, right.transposed());
        let corrections: Vec<f32> = match pass.inputs.mode {
            Mode::Training { .. } => batch.item_counts.iter().copied().map(libm::logf).collect(),
            Mode::Testing => vec![0.0; rows],
        };
        for (row, logits) in output.chunks_exact_mut(rows).enumerate() {
            for (logit, correction) in logits.iter_mut().zip(&corrections) {
                *logit = self.0.scale * *logit - correction;
            }
            for (column, (logit, item)) in logits.iter_mut().zip(&batch.items).enumerate() {
                if *item == batch.items[row] && column != row {
                    *logit = RULED_OUT;
                }
            }
        }
    }

    fn backward(&mut self, pass: &Pass<'_>, flow: Backflow<'_, '_, '_>) {
        let rows = pass.rows();
        flow.gradient.iter_mut().for_each(|gradient| *gradient *= self.0.scale);
        let gradient = Matrix::new(flow.gradient, rows);
        for ((input, other), gradient) in
            self.0.sides().into_iter().zip([gradient, gradient.transposed()])
        {
            if flow.earlier[input].is_wanted() {
                let other = Matrix::new(&pass.earlier[other], rows);
                flow.earlier[input].target(rows).multiply_with(pass.crew, gradient, other);
            }
        }
    }
}
