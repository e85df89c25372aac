//! A shard's range of a dense table.
//!
//! The values lie in shared, copy-on-write chunks. A pull sends the chunks as they are, and a
//! snapshot only clones their handles. An update copies a chunk only if a pull or a snapshot still
//! holds it.

use std::mem;

use outrigger_transport::{Buf, BufMut};

use super::Allocator;
use super::kernel::{self, OptimizerKernel, OptimizerState};
use crate::{Error, vectors};

/// Gradients are added this many at a time, so that the sums never leave the L1 cache.
const BLOCK_LEN: usize = 1024;

/// A shard's range of a dense table: its weights and their optimizer state, in chunks.
#[derive(Clone)]
pub struct Dense {
    /// The weights' chunks, then those of each plane of optimizer state.
    planes: Vec<Vec<Buf>>,
}

/// One chunk of a dense table in each plane. The planes that the optimizer does not use are empty.
pub type DenseChunk = [Buf; 3];

impl Dense {
    /// Calls `fill(plane, index of the first value, values)` for each chunk, plane by plane.
    pub fn build<E: From<Error>>(
        len: usize,
        planes: usize,
        allocator: &Allocator,
        mut fill: impl FnMut(usize, usize, &mut [f32]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let chunk_len = allocator.chunk_config.dense_len;
        let mut chunk = |plane, start: usize| -> Result<Buf, E> {
            let mut chunk = allocator.allocate_for_table(4 * chunk_len.min(len - start))?;
            fill(plane, start, chunk.as_mut_slice())?;
            Ok(chunk.freeze())
        };
        let mut built_planes = Vec::with_capacity(planes);
        for plane in 0..planes {
            let chunks = (0..len).step_by(chunk_len).map(|start| chunk(plane, start));
            built_planes.push(chunks.collect::<Result<_, E>>()?);
        }
        Ok(Self { planes: built_planes })
    }

    /// The chunks of the weights, in order.
    pub fn weights(&self) -> &[Buf] {
        &self.planes[0]
    }

    /// The chunks of one plane, in order.
    pub fn plane(&self, plane: usize) -> &[Buf] {
        &self.planes[plane]
    }

    /// Cuts values for the whole range into the same chunks as the weights.
    pub fn cut(&self, values: &Buf) -> Vec<Buf> {
        let mut end = 0;
        let next = |chunk: &Buf| {
            end += chunk.len();
            values.slice(end - chunk.len()..end)
        };
        self.weights().iter().map(next).collect()
    }

    /// All chunks, plane by plane, in the order in which `build` fills them.
    pub fn into_chunks(self) -> impl Iterator<Item = Buf> {
        self.planes.into_iter().flatten()
    }

    /// Replaces one chunk of a plane. `values` covers the whole range.
    pub fn write_chunk(
        &mut self,
        plane: usize,
        index: usize,
        values: &[f32],
        allocator: &Allocator,
    ) -> Result<(), Error> {
        let mut chunk = make_writable(mem::take(&mut self.planes[plane][index]), allocator)?;
        let target = chunk.as_mut_slice::<f32>();
        target.copy_from_slice(&values[index * allocator.chunk_config.dense_len..][..target.len()]);
        self.planes[plane][index] = chunk.freeze();
        Ok(())
    }

    /// Replaces a plane's values from the index `start` on.
    pub fn write_at(
        &mut self,
        plane: usize,
        mut start: usize,
        mut values: &[f32],
        allocator: &Allocator,
    ) -> Result<(), Error> {
        let chunk_len = allocator.chunk_config.dense_len;
        while !values.is_empty() {
            let slot = &mut self.planes[plane][start / chunk_len];
            let mut chunk = make_writable(mem::take(slot), allocator)?;
            let target = &mut chunk.as_mut_slice::<f32>()[start % chunk_len..];
            let len = target.len().min(values.len());
            target[..len].copy_from_slice(&values[..len]);
            (*slot, start, values) = (chunk.freeze(), start + len, &values[len..]);
        }
        Ok(())
    }

    /// Adds the ranks' gradients for one chunk in their order, and applies the sum.
    pub fn update_chunk(
        &mut self,
        index: usize,
        gradients: &[Buf],
        kernel: &OptimizerKernel,
        allocator: &Allocator,
    ) -> Result<(), Error> {
        let chunk = self.replace_chunk(index, DenseChunk::default());
        self.replace_chunk(index, update(chunk, gradients, kernel, allocator)?);
        Ok(())
    }

    /// As `update_chunk`, but returns the result and leaves the table as it is.
    pub fn updated_chunk(
        &self,
        index: usize,
        gradients: &[Buf],
        kernel: &OptimizerKernel,
        allocator: &Allocator,
    ) -> Result<DenseChunk, Error> {
        let share = |plane: usize| self.planes.get(plane).map(|chunks| chunks[index].clone());
        let chunk = std::array::from_fn(|plane| share(plane).unwrap_or_default());
        update(chunk, gradients, kernel, allocator)
    }

    /// Replaces a chunk in every plane, and returns the old chunk.
    pub fn replace_chunk(&mut self, index: usize, mut chunk: DenseChunk) -> DenseChunk {
        for (plane, values) in self.planes.iter_mut().zip(&mut chunk) {
            mem::swap(&mut plane[index], values);
        }
        chunk
    }
}

/// Updates a chunk, in place unless something else holds it.
fn update(
    chunk: DenseChunk,
    gradients: &[Buf],
    kernel: &OptimizerKernel,
    allocator: &Allocator,
) -> Result<DenseChunk, Error> {
    let [weights, first, second] = chunk.map(|plane| make_writable(plane, allocator));
    let mut planes = [weights?, first?, second?];
    let [weights, first, second] = planes.each_mut().map(BufMut::as_mut_slice::<f32>);
    vectors::with_widest_simd(
        #[inline(always)]
        || sum_and_apply(weights, [first, second], gradients, kernel),
    );
    Ok(planes.map(BufMut::freeze))
}

#[inline(always)]
fn sum_and_apply(
    weights: &mut [f32],
    [first_state, second_state]: OptimizerState<'_>,
    gradients: &[Buf],
    kernel: &OptimizerKernel,
) {
    let (first_gradient, other_gradients) =
        gradients.split_first().expect("an update has a gradient");
    if other_gradients.is_empty() {
        kernel.apply(weights, [first_state, second_state], first_gradient.as_slice());
        return;
    }
    let (mut first_state, mut second_state) =
        (first_state.chunks_mut(BLOCK_LEN), second_state.chunks_mut(BLOCK_LEN));
    let mut sums = [0.0; BLOCK_LEN];
    for (weights, start) in weights.chunks_mut(BLOCK_LEN).zip((0..).step_by(BLOCK_LEN)) {
        let sums = &mut sums[..weights.len()];
        sums.copy_from_slice(&first_gradient.as_slice()[start..][..weights.len()]);
        for gradient in other_gradients {
            kernel::add(sums, &gradient.as_slice()[start..]);
        }
        let state =
            [first_state.next().unwrap_or_default(), second_state.next().unwrap_or_default()];
        kernel.apply(weights, state, sums);
    }
}

/// Returns the chunk itself if nothing else holds it, and otherwise a copy.
fn make_writable(chunk: Buf, allocator: &Allocator) -> Result<BufMut, Error> {
    chunk.try_into_mut().or_else(|shared| {
        let mut copy = allocator.allocate_scratch(shared.len())?;
        copy.copy_from_slice(&shared);
        Ok(copy)
    })
}
