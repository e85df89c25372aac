//! Layers that are a sparse matrix, which the batch's keys decide, times a dense one.
//!
//! The usual backward pass scatters with atomics, whose order varies. Here the host transposes the
//! sparse matrix, and the same kernel gathers: each row's terms in the order of the batch.

use super::{Device, Layer, Mirror, Pass, Span, Tensor};
use crate::cuda::api::{Context, Entry, Sum};
use crate::error::Result;

/// What sets such a layer apart.
pub(super) trait Pattern {
    /// The dense matrix, and its width.
    fn source<'a>(&self, pass: &Pass<'a>) -> (&'a Tensor, usize);

    /// Adds a row for each row of the output, whose columns are rows of the source.
    fn describe(&self, pass: &Pass<'_>, matrix: &mut Rows);
}

/// A sparse matrix on the host.
#[derive(Default)]
pub(super) struct Rows {
    /// Where each row's entries start, and where the last one's end.
    starts: Vec<u32>,
    entries: Vec<Entry>,
}

impl Rows {
    fn clear(&mut self) {
        self.starts.clear();
        self.starts.push(0);
        self.entries.clear();
    }

    /// Takes each entry's column and weight.
    pub fn push(&mut self, entries: impl IntoIterator<Item = (usize, f32)>) {
        let entry = |(column, weight)| Entry { column: column as u32, weight };
        self.entries.extend(entries.into_iter().map(entry));
        self.starts.push(self.entries.len() as u32);
    }

    /// A counting sort, which keeps the order of each column's entries.
    fn transpose_into(&self, columns: usize, other: &mut Self) {
        let Self { starts, entries } = other;
        starts.clear();
        starts.resize(columns + 2, 0);
        self.entries.iter().for_each(|entry| starts[entry.column as usize + 2] += 1);
        (2..starts.len()).for_each(|column| starts[column] += starts[column - 1]);
        entries.resize(self.entries.len(), Entry::default());
        // One place on, each start serves as its column's cursor, and so ends as the next one's start.
        for (row, ends) in (0..).zip(self.starts.windows(2)) {
            for &Entry { column, weight } in &self.entries[ends[0] as usize..ends[1] as usize] {
                let cursor = &mut starts[column as usize + 1];
                entries[*cursor as usize] = Entry { column: row, weight };
                *cursor += 1;
            }
        }
        starts.pop();
    }
}

/// The same, with its copy on a GPU.
struct Mirrored {
    rows: Rows,
    starts: Mirror<u32>,
    entries: Mirror<Entry>,
}

impl Mirrored {
    fn new(context: Context) -> Result<Self> {
        Ok(Self {
            rows: Rows::default(),
            starts: Mirror::new(context)?,
            entries: Mirror::new(context)?,
        })
    }

    fn multiply(
        &mut self,
        device: &Device,
        target: Sum<'_>,
        source: Span<'_, f32>,
        width: usize,
    ) -> Result<()> {
        assert_eq!(target.span.len(), (self.rows.starts.len() - 1) * width);
        let starts = self.starts.set(device, &self.rows.starts)?;
        let entries = self.entries.set(device, &self.rows.entries)?;
        device.kernels().sparse_product(target.span.len(), target, starts, entries, source, width)
    }
}

pub(super) struct Product<P> {
    pattern: P,
    matrix: Mirrored,
    transposed: Mirrored,
}

impl<P> Product<P> {
    pub fn new(pattern: P, context: Context) -> Result<Self> {
        Ok(Self { pattern, matrix: Mirrored::new(context)?, transposed: Mirrored::new(context)? })
    }
}

impl<P: Pattern> Layer for Product<P> {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        let (source, width) = self.pattern.source(pass);
        self.matrix.rows.clear();
        self.pattern.describe(pass, &mut self.matrix.rows);
        self.matrix.multiply(pass.device, pass.output().overwritten(), source.values(), width)
    }

    fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let (source, width) = self.pattern.source(pass);
        source.learn(|sum| {
            self.matrix.rows.transpose_into(sum.span.len() / width, &mut self.transposed.rows);
            self.transposed.multiply(pass.device, sum, gradient, width)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transposing_keeps_the_order_of_the_batch_and_the_empty_columns() {
        let (mut matrix, mut transposed) = (Rows::default(), Rows::default());
        matrix.clear();
        matrix.push([(2, 1.0), (0, 2.0), (2, 3.0)]);
        matrix.push([]);
        matrix.push([(2, 4.0)]);
        matrix.transpose_into(4, &mut transposed);
        assert_eq!(transposed.starts, [0, 1, 1, 4, 4]);
        let entries: Vec<_> = transposed.entries.iter().map(|it| (it.column, it.weight)).collect();
        assert_eq!(entries, [(0, 2.0), (0, 1.0), (0, 3.0), (2, 4.0)]);
    }
}
