//! Gives each key's row times its weight: one by one as a sequence, or added up.

use std::ops::Range;

use super::matrix::add_scaled;
use super::{Backflow, Layer, Pass};
use crate::model::Embedding;

impl Embedding {
    /// Shows `visit` every key of the batch in order: its part of the output, its weight, and its
    /// part of the table.
    fn for_each_key(&self, pass: &Pass<'_>, visit: impl FnMut(Range<usize>, f32, Range<usize>)) {
        // With the width known, a short row takes a few instructions in place of a loop.
        match self.width {
            1 => self.walk(1, pass, visit),
            4 => self.walk(4, pass, visit),
            8 => self.walk(8, pass, visit),
            16 => self.walk(16, pass, visit),
            width => self.walk(width, pass, visit),
        }
    }

    #[inline(always)]
    fn walk(
        &self,
        width: usize,
        pass: &Pass<'_>,
        mut visit: impl FnMut(Range<usize>, f32, Range<usize>),
    ) {
        let vector = |index: usize| index * width..index * width + width;
        let (keys, bounds) = (pass.keys(self.fields), pass.bounds(self.fields));
        let (weights, slots) = (keys.weights.as_slice(), keys.slots.as_slice());
        let mut key = bounds[0];
        let Some(fields) = self.fields_per_sum else {
            for (place, key) in (key..bounds[bounds.len() - 1]).enumerate() {
                visit(vector(place), weights[key], vector(slots[key] as usize));
            }
            return;
        };
        for (place, ends) in bounds[1..].chunks_exact(fields).enumerate() {
            while key < ends[fields - 1] {
                visit(vector(place), weights[key], vector(slots[key] as usize));
                key += 1;
            }
        }
    }
}

impl Layer for Embedding {
    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]) {
        output.fill(0.0);
        let rows = pass.parameter(self.fields.table);
        self.for_each_key(
            pass,
            #[inline(always)]
            |place, weight, row| add_scaled(&mut output[place], weight, &rows[row]),
        );
    }

    fn backward(&mut self, pass: &Pass<'_>, flow: Backflow<'_, '_, '_>) {
        let rows = flow.parameters[self.fields.table].values();
        self.for_each_key(
            pass,
            #[inline(always)]
            |place, weight, row| add_scaled(&mut rows[row], weight, &flow.gradient[place]),
        );
    }
}
