//! Brings the batch's numbers in, and turns images between our layout and the usual one.

use super::matrix::{set, transpose};
use super::{Backflow, Layer, Pass};
use crate::model::Image;

/// Of moving one value to its transposed place.
const COST: usize = 64;

/// These columns of the batch's numbers.
pub(super) struct Numbers<'a>(pub &'a [usize]);

impl Layer for Numbers<'_> {
    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]) {
        let numbers = &pass.inputs.batch.numbers;
        if numbers.len() == output.len() && self.0.is_sorted() {
            return output.copy_from_slice(numbers);
        }
        let rows = numbers.chunks_exact(numbers.len() / pass.rows());
        for (output, row) in output.chunks_exact_mut(self.0.len()).zip(rows) {
            output.iter_mut().zip(self.0).for_each(|(output, &column)| *output = row[column]);
        }
    }

    fn backward(&mut self, _: &Pass<'_>, _: Backflow<'_, '_, '_>) {}
}

pub(super) struct Pictures(pub Image);

impl Layer for Pictures {
    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]) {
        transpose_each(pass, &pass.inputs.batch.numbers, self.0.channels, output);
    }

    fn backward(&mut self, _: &Pass<'_>, _: Backflow<'_, '_, '_>) {}
}

pub(super) struct Flatten {
    pub input: usize,
    pub image: Image,
}

impl Layer for Flatten {
    fn forward(&mut self, pass: &Pass<'_>, output: &mut [f32]) {
        transpose_each(pass, &pass.earlier[self.input], self.image.pixels(), output);
    }

    fn backward(&mut self, pass: &Pass<'_>, flow: Backflow<'_, '_, '_>) {
        let len = self.image.len();
        let samples = flow.gradient.chunks_exact(len).zip(flow.earlier[self.input].chunks(len));
        pass.crew.each(flow.gradient.len() * COST, samples, |(gradient, mut sum), _| {
            transpose(gradient, self.image.channels, sum.values(), |sum, value| *sum += value);
        });
    }
}

/// Each sample of `source` is `rows` rows.
fn transpose_each(pass: &Pass<'_>, source: &[f32], rows: usize, target: &mut [f32]) {
    let len = source.len() / pass.rows();
    let samples = source.chunks_exact(len).zip(target.chunks_exact_mut(len));
    pass.crew.each(source.len() * COST, samples, |(source, target), _| {
        transpose(source, rows, target, set)
    });
}
