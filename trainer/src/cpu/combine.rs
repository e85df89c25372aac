//! Layers that combine the outputs of several nodes: concatenation, weighted sum and product.

use super::matrix::add_scaled;
use super::{BackwardContext, Layer, LayerContext};

/// Concatenates the rows of these nodes. None of the nodes is empty.
pub(super) struct Concat<'a>(pub &'a [usize]);

impl Concat<'_> {
    /// Calls `visit` with each input node, its first column in the output, its width and the
    /// output's width.
    fn for_each_part(
        &self,
        ctx: &LayerContext<'_>,
        mut visit: impl FnMut(usize, usize, usize, usize),
    ) {
        let width = |&node: &usize| ctx.graph.nodes[node].form.width();
        let (mut column, output_width) = (0, self.0.iter().map(width).sum());
        for node in self.0 {
            visit(*node, column, width(node), output_width);
            column += width(node);
        }
    }
}

impl Layer for Concat<'_> {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        self.for_each_part(ctx, |node, column, width, output_width| {
            let parts = ctx.node_outputs[node].chunks_exact(width);
            for (output_row, part) in output.chunks_exact_mut(output_width).zip(parts) {
                output_row[column..column + width].copy_from_slice(part);
            }
        });
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        self.for_each_part(ctx, |node, column, width, output_width| {
            let rows = back.gradient.chunks_exact(output_width);
            back.node_gradients[node].add_parts(width, rows.map(|row| &row[column..][..width]));
        });
    }
}

/// Adds up these nodes, each multiplied by its factor. All have the same shape.
pub(super) struct WeightedSum<'a>(pub &'a [(usize, f32)]);

impl Layer for WeightedSum<'_> {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        output.fill(0.0);
        for &(node, factor) in self.0 {
            add_scaled(output, factor, &ctx.node_outputs[node]);
        }
    }

    fn backward(&mut self, _: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        for &(node, factor) in self.0 {
            add_scaled(back.node_gradients[node].values(), factor, back.gradient);
        }
    }
}

/// Multiplies two nodes of the same shape, value by value.
pub(super) struct Product(pub [usize; 2]);

impl Layer for Product {
    fn forward(&mut self, ctx: &LayerContext<'_>, output: &mut [f32]) {
        let [left, right] = self.0.map(|node| ctx.node_outputs[node].iter());
        for (product, (left, right)) in output.iter_mut().zip(left.zip(right)) {
            *product = left * right;
        }
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, back: BackwardContext<'_, '_, '_>) {
        let [left, right] = self.0;
        for (node, other) in [(left, right), (right, left)] {
            let factors = back.gradient.iter().zip(ctx.node_outputs[other].iter());
            for (sum, (gradient, other)) in
                back.node_gradients[node].values().iter_mut().zip(factors)
            {
                *sum += gradient * other;
            }
        }
    }
}
