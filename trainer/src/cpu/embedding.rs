//! Gives each field the weighted sum of its keys' rows, then sets the fields side by side or adds them.

use std::ops::Range;

use super::matrix::add_scaled;
use super::{Backflow, Inputs, Layer};
use crate::data::Batch;
use crate::model::{Embedding, Pooling};

impl Embedding {
    /// Shows `visit` every key of the batch in order: its part of the output, its weight, and its
    /// part of the table.
    fn for_each_key(&self, inputs: Inputs<'_>, visit: impl FnMut(Range<usize>, f32, Range<usize>)) {
        // With the width known, a short row takes a few instructions in place of a loop.
        match self.row_width {
            1 => self.walk(1, inputs, visit),
            4 => self.walk(4, inputs, visit),
            8 => self.walk(8, inputs, visit),
            16 => self.walk(16, inputs, visit),
            width => self.walk(width, inputs, visit),
        }
    }

    #[inline(always)]
    fn walk(
        &self,
        width: usize,
        inputs: Inputs<'_>,
        mut visit: impl FnMut(Range<usize>, f32, Range<usize>),
    ) {
        let vector = |index: usize| index * width..index * width + width;
        let Batch { field_ends, weights, .. } = inputs.batch;
        let fields_per_place = match self.pooling {
            Pooling::Concat => 1,
            Pooling::Sum => self.fields,
        };
        let mut key = 0;
        for (place, ends) in field_ends.chunks_exact(fields_per_place).enumerate() {
            while key < ends[fields_per_place - 1] {
                visit(vector(place), weights[key], vector(inputs.slots[key] as usize));
                key += 1;
            }
        }
    }
}

impl Layer for Embedding {
    fn forward(&self, inputs: Inputs<'_>, _: &[Vec<f32>], output: &mut [f32]) {
        output.fill(0.0);
        let Some(table) = self.table else { return };
        let rows = inputs.parameters[table];
        self.for_each_key(
            inputs,
            #[inline(always)]
            |place, weight, row| add_scaled(&mut output[place], weight, &rows[row]),
        );
    }

    fn backward(&self, inputs: Inputs<'_>, _: &[Vec<f32>], flow: Backflow<'_, '_>) {
        let Some(table) = self.table else { return };
        let rows = &mut *flow.parameter_gradients[table];
        self.for_each_key(
            inputs,
            #[inline(always)]
            |place, weight, row| {
                add_scaled(&mut rows[row], weight, &flow.output_gradient[place]);
            },
        );
    }
}
