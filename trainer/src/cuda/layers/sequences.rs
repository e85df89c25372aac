//! Embeddings, and the layers over their sequences. All but max pooling are sparse products.

use super::sparse::{SparseMatrix, SparsePattern};
use super::{Layer, LayerContext, Span, Tensor, UploadBuffer};
use crate::cuda::api::Context;
use crate::error::Result;
use crate::model::{Embedding, Pool, Pooling, Windows, runs};

impl SparsePattern for Embedding {
    fn source<'a>(&self, ctx: &LayerContext<'a>) -> (&'a Tensor, usize) {
        (&ctx.parameters[self.fields.table], self.width)
    }

    fn describe(&self, ctx: &LayerContext<'_>, matrix: &mut SparseMatrix) {
        let (keys, first) =
            (ctx.graph.keys_of(self.fields, ctx.inputs.keys), ctx.bounds(self.fields)[0]);
        let entry = |key: usize| (keys.slots[first + key] as usize, keys.weights[first + key]);
        match self.fields_per_sum {
            Some(fields_per_sum) => runs(ctx.bounds(self.fields), fields_per_sum)
                .for_each(|run| matrix.push(run.map(entry))),
            None => (0..ctx.output().len() / self.width).for_each(|key| matrix.push([entry(key)])),
        }
    }
}

impl SparsePattern for Windows {
    fn source<'a>(&self, ctx: &LayerContext<'a>) -> (&'a Tensor, usize) {
        (&ctx.nodes[self.input], self.width)
    }

    fn describe(&self, ctx: &LayerContext<'_>, matrix: &mut SparseMatrix) {
        for sequence in runs(ctx.bounds(self.fields), self.fields.count) {
            for shifted in sequence.clone().flat_map(|centre| centre..centre + self.size) {
                let vector = shifted.checked_sub((self.size - 1) / 2);
                matrix.push(
                    vector.filter(|vector| sequence.contains(vector)).map(|vector| (vector, 1.0)),
                );
            }
        }
    }
}

/// Pooling by the sum or the mean.
impl SparsePattern for Pool {
    fn source<'a>(&self, ctx: &LayerContext<'a>) -> (&'a Tensor, usize) {
        (&ctx.nodes[self.input], self.width)
    }

    fn describe(&self, ctx: &LayerContext<'_>, matrix: &mut SparseMatrix) {
        for run in runs(ctx.bounds(self.fields), self.fields_per_pool) {
            let factor = if self.pooling == Pooling::Mean { 1.0 / run.len() as f32 } else { 1.0 };
            matrix.push(run.map(|vector| (vector, factor)));
        }
    }
}

/// Pools a sequence by the elementwise maximum of its vectors.
pub(super) struct SequenceMaxPool {
    pool: Pool,
    /// Where each pooled run of vectors starts, and where the last one ends.
    starts: Vec<u32>,
    device_starts: UploadBuffer<u32>,
}

impl SequenceMaxPool {
    pub fn new(pool: Pool, context: Context) -> Result<Self> {
        Ok(Self { pool, starts: Vec::new(), device_starts: UploadBuffer::new(context)? })
    }
}

impl Layer for SequenceMaxPool {
    fn forward(&mut self, ctx: &LayerContext<'_>) -> Result<()> {
        let Pool { input, fields, width, fields_per_pool, .. } = self.pool;
        self.starts.clear();
        self.starts.push(0);
        self.starts.extend(runs(ctx.bounds(fields), fields_per_pool).map(|run| run.end as u32));
        let (starts, output) = (self.device_starts.set(ctx.device, &self.starts)?, ctx.output());
        ctx.kernels().max_of_runs(output.len(), output, starts, ctx.values(input), width)
    }

    fn backward(&mut self, ctx: &LayerContext<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let (starts, output, input) =
            (self.device_starts.span(), ctx.output(), &ctx.nodes[self.pool.input]);
        input.add_gradient(|sum| {
            ctx.kernels().max_of_runs_back(
                output.len(),
                sum,
                gradient,
                output,
                starts,
                input.values(),
                self.pool.width,
            )
        })
    }
}
