//! Embeddings, and the layers over their sequences. All but max pooling are sparse products.

use super::sparse::{Pattern, Rows};
use super::{Layer, Mirror, Pass, Span, Tensor};
use crate::cuda::api::Context;
use crate::error::Result;
use crate::model::{Embedding, Pool, Pooling, Windows, runs};

impl Pattern for Embedding {
    fn source<'a>(&self, pass: &Pass<'a>) -> (&'a Tensor, usize) {
        (&pass.parameters[self.fields.table], self.width)
    }

    fn describe(&self, pass: &Pass<'_>, matrix: &mut Rows) {
        let (keys, first) =
            (pass.graph.keys_of(self.fields, pass.work.keys), pass.bounds(self.fields)[0]);
        let entry = |key: usize| (keys.slots[first + key] as usize, keys.weights[first + key]);
        match self.fields_per_sum {
            Some(step) => {
                runs(pass.bounds(self.fields), step).for_each(|run| matrix.push(run.map(entry)))
            }
            None => (0..pass.output().len() / self.width).for_each(|key| matrix.push([entry(key)])),
        }
    }
}

impl Pattern for Windows {
    fn source<'a>(&self, pass: &Pass<'a>) -> (&'a Tensor, usize) {
        (&pass.nodes[self.input], self.width)
    }

    fn describe(&self, pass: &Pass<'_>, matrix: &mut Rows) {
        for sequence in runs(pass.bounds(self.fields), self.fields.count) {
            for shifted in sequence.clone().flat_map(|centre| centre..centre + self.size) {
                let vector = shifted.checked_sub((self.size - 1) / 2);
                matrix.push(vector.filter(|it| sequence.contains(it)).map(|vector| (vector, 1.0)));
            }
        }
    }
}

/// The sum or the mean.
impl Pattern for Pool {
    fn source<'a>(&self, pass: &Pass<'a>) -> (&'a Tensor, usize) {
        (&pass.nodes[self.input], self.width)
    }

    fn describe(&self, pass: &Pass<'_>, matrix: &mut Rows) {
        for run in runs(pass.bounds(self.fields), self.fields_per_pool) {
            let factor = if self.pooling == Pooling::Mean { 1.0 / run.len() as f32 } else { 1.0 };
            matrix.push(run.map(|vector| (vector, factor)));
        }
    }
}

pub(super) struct Largest {
    pool: Pool,
    starts: Vec<u32>,
    mirror: Mirror<u32>,
}

impl Largest {
    pub fn new(pool: Pool, context: Context) -> Result<Self> {
        Ok(Self { pool, starts: Vec::new(), mirror: Mirror::new(context)? })
    }
}

impl Layer for Largest {
    fn forward(&mut self, pass: &Pass<'_>) -> Result<()> {
        let Pool { input, fields, width, fields_per_pool, .. } = self.pool;
        self.starts.clear();
        self.starts.push(0);
        self.starts.extend(runs(pass.bounds(fields), fields_per_pool).map(|run| run.end as u32));
        let (starts, output) = (self.mirror.set(pass.device, &self.starts)?, pass.output());
        pass.kernels().max_of_runs(output.len(), output, starts, pass.values(input), width)
    }

    fn backward(&mut self, pass: &Pass<'_>, gradient: Span<'_, f32>) -> Result<()> {
        let (starts, output, input) =
            (self.mirror.span(), pass.output(), &pass.nodes[self.pool.input]);
        input.learn(|sum| {
            pass.kernels().max_of_runs_back(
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
