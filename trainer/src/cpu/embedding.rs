//! Embedding lookups: each key's row times the key's weight, either as a sequence or added up.

use std::ops::Range;

use super::matrix::add_scaled;
use super::{BackwardContext, Layer, LayerContext};
use crate::model::Embedding;

impl Embedding {
    /// Calls `visit` for every key of the batch in order, with the key's range in the output, its
    /// weight, and its range in the table.
    fn for_each_key(
        &self,
        ctx: &LayerContext<'_>,
        visit: impl FnMut(Range<usize>, f32, Range<usize>),
    ) {
        // With a constant width, a short row takes a few instructions instead of a loop.
        match self.width {
            1 => self.for_each_key_of_width(1, ctx, visit),
            4 => self.for_each_key_of_width(4, ctx, visit),
            8 => self.for_each_key_of_width(8, ctx, visit),
            16 => self.for_each_key_of_width(16, ctx, visit),
            width => self.for_each_key_of_width(width, ctx, visit),
        }
    }

    #[inline(always)]
    fn for_each_key_of_width(
        &self,
        width: usize,
        ctx: &LayerContext<'_>,
        mut visit: impl FnMut(Range<usize>, f32, Range<usize>),
    ) {
        let range_of = |index: usize| index * width..index * width + width;
        let (keys, bounds) = (ctx.keys(self.fields), ctx.bounds(self.fields));
        let (weights, slots) = (keys.weights.as_slice(), keys.slots.as_slice());
        let mut key = bounds[0];
        let Some(fields) = self.fields_per_sum else {
            for (index, key) in (key..bounds[bounds.len() - 1]).enumerate() {
                visit(range_of(index), weights[key], range_of(slots[key] as usize));
            }
            return;
        };
        for (index, ends) in bounds[1..].chunks_exact(fields).enumerate() {
            while key < ends[fields - 1] {
                visit(range_of(index), weights[key], range_of(slots[key] as usize));
                key += 1;
            }
        }
    }
}

impl Layer for Embedding {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        output.fill(0.0);
        let rows = ctx.parameter(self.fields.table);
        self.for_each_key(
            ctx,
            #[inline(always)]
            |output_range, weight, row| add_scaled(&mut output[output_range], weight, &rows[row]),
        );
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let rows = back.parameters[self.fields.table].values();
        self.for_each_key(
            ctx,
            #[inline(always)]
            |output_range, weight, row| {
                add_scaled(&mut rows[row], weight, &back.gradient[output_range])
            },
        );
    }
}
