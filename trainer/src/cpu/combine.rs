//! Layers that make one matrix of several.

use super::matrix::add;
use super::{Backflow, Inputs, Layer};

/// Sets the rows of these nodes side by side.
pub(super) struct Concat<'a>(pub &'a [usize]);

impl Concat<'_> {
    /// Each input that has any width: its node, its first column in the output, and its width.
    fn parts(
        &self,
        earlier: &[Vec<f32>],
        rows: usize,
    ) -> impl Iterator<Item = (usize, usize, usize)> {
        let widths = self.0.iter().map(move |&node| (node, earlier[node].len() / rows));
        widths.filter(|&(_, width)| width > 0).scan(0, |end, (node, width)| {
            *end += width;
            Some((node, *end - width, width))
        })
    }
}

impl Layer for Concat<'_> {
    fn forward(&self, inputs: Inputs<'_>, earlier: &[Vec<f32>], output: &mut [f32]) {
        let rows = inputs.batch.rows();
        let output_width = output.len() / rows;
        for (node, column, width) in self.parts(earlier, rows) {
            for (whole, part) in
                output.chunks_exact_mut(output_width).zip(earlier[node].chunks_exact(width))
            {
                whole[column..column + width].copy_from_slice(part);
            }
        }
    }

    fn backward(&self, inputs: Inputs<'_>, earlier: &[Vec<f32>], flow: Backflow<'_, '_>) {
        let rows = inputs.batch.rows();
        let output_width = flow.output.len() / rows;
        for (node, column, width) in self.parts(earlier, rows) {
            let parts = flow.earlier_gradients[node].chunks_exact_mut(width);
            for (whole, part) in flow.output_gradient.chunks_exact(output_width).zip(parts) {
                add(part, &whole[column..column + width]);
            }
        }
    }
}

/// Adds these nodes, which have one width.
pub(super) struct Sum<'a>(pub &'a [usize]);

impl Layer for Sum<'_> {
    fn forward(&self, _: Inputs<'_>, earlier: &[Vec<f32>], output: &mut [f32]) {
        output.fill(0.0);
        self.0.iter().for_each(|&node| add(output, &earlier[node]));
    }

    fn backward(&self, _: Inputs<'_>, _: &[Vec<f32>], flow: Backflow<'_, '_>) {
        self.0
            .iter()
            .for_each(|&node| add(&mut flow.earlier_gradients[node], flow.output_gradient));
    }
}
