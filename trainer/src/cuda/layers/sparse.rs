//! Layers that are a sparse matrix, which the batch's keys decide, times a dense one.
//!
//! The usual backward pass scatters with atomics, whose order varies. Here the host transposes the
//! sparse matrix, and the same kernel gathers: each row's terms in the order of the batch. A hot
//! key makes a long row, which is cut into chunks so that many threads share it.

use super::{Device, Layer, LayerContext, Span, Tensor, UploadBuffer};
use crate::cuda::api::{Buffer, Context, Entry, OutputSpan};
use crate::error::Result;

/// A row with more entries is cut into chunks of at least this length.
const MIN_CHUNK_LEN: u32 = 64;

/// Describes a layer whose output is a sparse matrix times a dense one, such as an embedding
/// lookup.
pub(super) trait SparsePattern {
    /// Returns the dense matrix, and its width.
    fn source<'a>(&self, ctx: &LayerContext<'a>) -> (&'a Tensor, usize);

    /// Builds the sparse matrix: one row for each row of the output. Its columns are rows of the
    /// dense matrix.
    fn describe(&self, ctx: &LayerContext<'_>, matrix: &mut SparseMatrix);
}

/// A sparse matrix on the host, in compressed sparse row (CSR) form.
#[derive(Default)]
pub(super) struct SparseMatrix {
    /// Where each row's entries start, and where the last one's end.
    starts: Vec<u32>,
    entries: Vec<Entry>,
}

impl SparseMatrix {
    fn clear(&mut self) {
        self.starts.clear();
        self.starts.push(0);
        self.entries.clear();
    }

    /// Appends a row, given as the column and the weight of each entry.
    pub fn push(&mut self, entries: impl IntoIterator<Item = (usize, f32)>) {
        let entry = |(column, weight)| Entry { column: column as u32, weight };
        self.entries.extend(entries.into_iter().map(entry));
        self.starts.push(self.entries.len() as u32);
    }

    /// Writes the transpose to `other`, by a counting sort, which keeps the order of each column's
    /// entries.
    fn transpose_into(&self, columns: usize, other: &mut Self) {
        let Self { starts, entries } = other;
        starts.clear();
        starts.resize(columns + 2, 0);
        for entry in &self.entries {
            starts[entry.column as usize + 2] += 1;
        }
        for column in 2..starts.len() {
            starts[column] += starts[column - 1];
        }
        entries.resize(self.entries.len(), Entry::default());
        // `starts[column + 1]` now holds the column's start. It serves as the column's cursor, and
        // so ends up as the next column's start.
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

/// The rows of a sparse matrix, cut into chunks that are summed apart.
#[derive(Default)]
struct Chunks {
    /// Where each chunk's entries start, and where the last one's end.
    starts: Vec<u32>,
    /// Each row's first chunk, and the number of chunks.
    first_of_row: Vec<u32>,
}

impl Chunks {
    /// Cuts the rows with these `starts`. A row's chunks depend on its length alone, and are about
    /// as many as they are long, which keeps both rounds of sums short.
    fn cut(&mut self, starts: &[u32]) {
        self.starts.clear();
        self.first_of_row.clear();
        for row in starts.windows(2) {
            self.first_of_row.push(self.starts.len() as u32);
            let chunk_len = (row[1] - row[0]).isqrt().max(MIN_CHUNK_LEN);
            self.starts.extend((row[0]..row[1]).step_by(chunk_len as usize));
        }
        self.first_of_row.push(self.starts.len() as u32);
        self.starts.extend(starts.last());
    }
}

/// A sparse matrix on the host, with its copy on a GPU.
struct DeviceSparseMatrix {
    host: SparseMatrix,
    chunks: Chunks,
    first_chunks: UploadBuffer<u32>,
    chunk_sums: Buffer<f32>,
    starts: UploadBuffer<u32>,
    entries: UploadBuffer<Entry>,
}

impl DeviceSparseMatrix {
    fn new(context: Context) -> Result<Self> {
        Ok(Self {
            host: SparseMatrix::default(),
            chunks: Chunks::default(),
            first_chunks: UploadBuffer::new(context)?,
            chunk_sums: Buffer::new(context),
            starts: UploadBuffer::new(context)?,
            entries: UploadBuffer::new(context)?,
        })
    }

    fn multiply(
        &mut self,
        device: &Device,
        target: OutputSpan<'_>,
        source: Span<'_, f32>,
        width: usize,
    ) -> Result<()> {
        assert_eq!(target.span.len(), (self.host.starts.len() - 1) * width);
        let (kernels, entries) = (device.kernels(), self.entries.set(device, &self.host.entries)?);
        if self.host.starts.windows(2).all(|row| row[1] - row[0] <= MIN_CHUNK_LEN) {
            let starts = self.starts.set(device, &self.host.starts)?;
            return kernels.sparse_product(
                target.span.len(),
                target,
                starts,
                entries,
                source,
                width,
            );
        }
        self.chunks.cut(&self.host.starts);
        let starts = self.starts.set(device, &self.chunks.starts)?;
        let sums = self.chunk_sums.resize((starts.len() - 1).saturating_mul(width))?;
        kernels.sparse_product(sums.len(), sums.overwritten(), starts, entries, source, width)?;
        let first_chunks = self.first_chunks.set(device, &self.chunks.first_of_row)?;
        kernels.sum_of_runs(target.span.len(), target, first_chunks, sums, width)
    }
}

/// Runs a [`SparsePattern`] as a layer: the sparse product forward, and its transpose backward.
pub(super) struct SparseProduct<P> {
    pattern: P,
    matrix: DeviceSparseMatrix,
    transposed: DeviceSparseMatrix,
}

impl<P> SparseProduct<P> {
    pub fn new(pattern: P, context: Context) -> Result<Self> {
        Ok(Self {
            pattern,
            matrix: DeviceSparseMatrix::new(context)?,
            transposed: DeviceSparseMatrix::new(context)?,
        })
    }
}

impl<P: SparsePattern> Layer for SparseProduct<P> {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let (source, width) = self.pattern.source(ctx);
        self.matrix.host.clear();
        self.pattern.describe(ctx, &mut self.matrix.host);
        self.matrix.multiply(ctx.device, ctx.output().overwritten(), source.values(), width)
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let (source, width) = self.pattern.source(ctx);
        source.add_gradient(|sum| {
            self.matrix.host.transpose_into(sum.span.len() / width, &mut self.transposed.host);
            self.transposed.multiply(ctx.device, sum, gradient, width)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_thread_sums_more_than_the_square_root_of_a_long_row() {
        let mut chunks = Chunks::default();
        chunks.cut(&[0, 3, 3, 133, 40_133]);
        assert_eq!(chunks.first_of_row, [0, 1, 1, 4, 204]);
        assert_eq!(chunks.starts[..6], [0, 3, 67, 131, 133, 333]);
        assert_eq!(chunks.starts[203..], [39_933, 40_133]);
    }

    #[test]
    fn transposing_keeps_the_order_of_the_batch_and_the_empty_columns() {
        let (mut matrix, mut transposed) = (SparseMatrix::default(), SparseMatrix::default());
        matrix.clear();
        matrix.push([(2, 1.0), (0, 2.0), (2, 3.0)]);
        matrix.push([]);
        matrix.push([(2, 4.0)]);
        matrix.transpose_into(4, &mut transposed);
        assert_eq!(transposed.starts, [0, 1, 1, 4, 4]);
        let entries: Vec<_> =
            transposed.entries.iter().map(|entry| (entry.column, entry.weight)).collect();
        assert_eq!(entries, [(0, 2.0), (0, 1.0), (0, 3.0), (2, 4.0)]);
    }
}
