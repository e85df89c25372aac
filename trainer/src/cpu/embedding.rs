//! Gives each field the weighted sum of its keys' rows, then sets the fields side by side or adds them.

use std::ops::Range;

use super::matrix::add_scaled;
use super::{Backflow, Inputs, Layer};
use crate::model::{Embedding, Pooling};

impl Embedding {
    /// Shows `visit` every key of the batch in order: its part of the output, its weight, and its
    /// part of the table.
    fn for_each_key(
        &self,
        inputs: Inputs<'_>,
        mut visit: impl FnMut(Range<usize>, f32, Range<usize>),
    ) {
        let vector = |index: usize| index * self.row_width..(index + 1) * self.row_width;
        for (field, keys) in inputs.batch.fields().enumerate() {
            let place = match self.pooling {
                Pooling::Concat => field,
                Pooling::Sum => field / self.fields,
            };
            for key in keys {
                visit(vector(place), inputs.batch.weights[key], vector(inputs.slots[key] as usize));
            }
        }
    }
}

impl Layer for Embedding {
    fn forward(&self, inputs: Inputs<'_>, _: &[Vec<f32>], output: &mut [f32]) {
        output.fill(0.0);
        let Some(table) = self.table else { return };
        let rows = inputs.parameters[table];
        self.for_each_key(inputs, |place, weight, row| {
            add_scaled(&mut output[place], weight, &rows[row])
        });
    }

    fn backward(&self, inputs: Inputs<'_>, _: &[Vec<f32>], flow: Backflow<'_, '_>) {
        let Some(table) = self.table else { return };
        let rows = &mut *flow.parameter_gradients[table];
        self.for_each_key(inputs, |place, weight, row| {
            add_scaled(&mut rows[row], weight, &flow.output_gradient[place]);
        });
    }
}
