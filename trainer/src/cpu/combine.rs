//! Layers that make one matrix of several.

use super::matrix::{add, add_scaled};
use super::{Backflow, Layer, Pass};

/// Sets the rows of these nodes side by side. None is empty.
pub(super) struct Concat<'a>(pub &'a [usize]);

impl Concat<'_> {
    /// Shows `visit` each input with its first column in the output, its width and the output's.
    fn for_each_part(&self, pass: &Pass<'_>, mut visit: impl FnMut(usize, usize, usize, usize)) {
        let width = |&node: &usize| pass.graph.nodes[node].form.width();
        let (mut column, whole_width) = (0, self.0.iter().map(width).sum());
        for node in self.0 {
            visit(*node, column, width(node), whole_width);
            column += width(node);
        }
    }
}

impl Layer for Concat<'_> {
    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]) {
        self.for_each_part(pass, |node, column, width, whole_width| {
            let parts = pass.earlier[node].chunks_exact(width);
            for (whole, part) in output.chunks_exact_mut(whole_width).zip(parts) {
                whole[column..column + width].copy_from_slice(part);
            }
        });
    }

    fn backward(&mut self, pass: &Pass<'_>, flow: Backflow<'_, '_, '_>) {
        self.for_each_part(pass, |node, column, width, whole_width| {
            let parts = flow.earlier[node].values().chunks_exact_mut(width);
            for (whole, part) in flow.gradient.chunks_exact(whole_width).zip(parts) {
                add(part, &whole[column..column + width]);
            }
        });
    }
}

/// Adds these nodes, which have one form, each times its factor.
pub(super) struct Terms<'a>(pub &'a [(usize, f32)]);

impl Layer for Terms<'_> {
    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]) {
        output.fill(0.0);
        self.0.iter().for_each(|&(node, factor)| add_scaled(output, factor, &pass.earlier[node]));
    }

    fn backward(&mut self, _: &Pass<'_>, flow: Backflow<'_, '_, '_>) {
        for &(node, factor) in self.0 {
            add_scaled(flow.earlier[node].values(), factor, flow.gradient);
        }
    }
}
