//! Embedding lookups: each key's row times the key's weight, either as a sequence or added up.

use std::iter;

use super::matrix::add_scaled;
use super::{BackwardContext, Layer, LayerContext};
use crate::model::{Embedding, runs};

/// Work on one vector of an embedding's output, and on the table's rows that it is the sum of.
trait VectorOp {
    /// Handles the output's vector number `index`. `keys` gives the slot and the weight of each of
    /// the vector's keys.
    fn run(&mut self, width: usize, index: usize, keys: impl Iterator<Item = (u32, f32)>);
}

/// The forward pass, which sums the rows of each vector.
struct SumRows<'a> {
    rows: &'a [f32],
    output: &'a mut [f32],
}

/// The backward pass, which adds the gradient of each vector to those of its rows.
struct AddToRows<'a> {
    gradient: &'a [f32],
    rows: &'a mut [f32],
}

/// Returns a vector of zeros for the widths that [`Embedding::for_each_vector`] makes constant. The
/// compiler keeps that vector in registers, and knows that it overlaps no row.
#[inline(always)]
fn registers(width: usize) -> Option<[f32; 16]> {
    matches!(width, 1 | 4 | 8 | 16).then_some([0.0; 16])
}

impl VectorOp for SumRows<'_> {
    #[inline(always)]
    fn run(&mut self, width: usize, index: usize, keys: impl Iterator<Item = (u32, f32)>) {
        let output = &mut self.output[index * width..][..width];
        let row = |slot: u32| &self.rows[slot as usize * width..][..width];
        if let Some(mut sum) = registers(width) {
            let sum = &mut sum[..width];
            for (slot, weight) in keys {
                add_scaled(sum, weight, row(slot));
            }
            output.copy_from_slice(sum);
        } else {
            output.fill(0.0);
            for (slot, weight) in keys {
                add_scaled(output, weight, row(slot));
            }
        }
    }
}

impl VectorOp for AddToRows<'_> {
    #[inline(always)]
    fn run(&mut self, width: usize, index: usize, keys: impl Iterator<Item = (u32, f32)>) {
        let gradient = &self.gradient[index * width..][..width];
        for (slot, weight) in keys {
            let row = &mut self.rows[slot as usize * width..][..width];
            if let Some(mut sum) = registers(width) {
                let sum = &mut sum[..width];
                sum.copy_from_slice(row);
                add_scaled(sum, weight, gradient);
                row.copy_from_slice(sum);
            } else {
                add_scaled(row, weight, gradient);
            }
        }
    }
}

impl Embedding {
    /// Runs `op` on every vector of the output, in order.
    #[inline(always)]
    fn for_each_vector(&self, ctx: &LayerContext<'_>, op: impl VectorOp) {
        // With a constant width, a short row takes a few instructions instead of a loop.
        match self.width {
            1 => self.for_each_vector_of_width(1, ctx, op),
            4 => self.for_each_vector_of_width(4, ctx, op),
            8 => self.for_each_vector_of_width(8, ctx, op),
            16 => self.for_each_vector_of_width(16, ctx, op),
            width => self.for_each_vector_of_width(width, ctx, op),
        }
    }

    #[inline(always)]
    fn for_each_vector_of_width(
        &self,
        width: usize,
        ctx: &LayerContext<'_>,
        mut op: impl VectorOp,
    ) {
        let (keys, bounds) = (ctx.keys(self.fields), ctx.bounds(self.fields));
        let all = bounds[0]..bounds[bounds.len() - 1];
        let (slots, weights) = (&keys.slots[all.clone()], &keys.weights[all]);
        match self.fields_per_sum {
            None => {
                for (index, (&slot, &weight)) in slots.iter().zip(weights).enumerate() {
                    op.run(width, index, iter::once((slot, weight)));
                }
            }
            // Single keys are the usual case, and need neither their bounds nor their weights.
            Some(1) if keys.has_single_keys() => {
                for (index, &slot) in slots.iter().enumerate() {
                    op.run(width, index, iter::once((slot, 1.0)));
                }
            }
            Some(fields) if keys.has_single_keys() => {
                for (index, slots) in slots.chunks_exact(fields).enumerate() {
                    op.run(width, index, slots.iter().map(|&slot| (slot, 1.0)));
                }
            }
            Some(fields) => {
                for (index, run) in runs(bounds, fields).enumerate() {
                    let slots = slots[run.clone()].iter().copied();
                    op.run(width, index, slots.zip(weights[run].iter().copied()));
                }
            }
        }
    }
}

impl Layer for Embedding {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        self.for_each_vector(ctx, SumRows { rows: ctx.parameter(self.fields.table), output });
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let rows = back.parameters[self.fields.table].values();
        self.for_each_vector(ctx, AddToRows { gradient: back.gradient, rows });
    }
}
