//! Multiplies each of some vectors with each of some others, outside of any graph.

use std::num::NonZeroUsize;

use super::matrix::{Matrix, MatrixMut};
use super::thread_pool::ThreadPool;
use crate::error::Result;

/// Computes all the dot products between two lists of vectors, on several threads.
pub(crate) struct DotProducts {
    threads: ThreadPool,
    products: Vec<f32>,
}

impl DotProducts {
    pub fn new(threads: NonZeroUsize) -> Result<Self> {
        Ok(Self { threads: ThreadPool::new(threads)?, products: Vec::new() })
    }

    /// Returns a row for each vector of `left`, with its product with each vector of `right`. Both
    /// lists hold one or more vectors of `width` values.
    pub fn compute(&mut self, left: &[f32], right: &[f32], width: usize) -> &[f32] {
        let (rows, columns) = (left.len() / width, right.len() / width);
        self.products.resize(rows * columns, 0.0);
        let (left, right) = (Matrix::new(left, rows), Matrix::new(right, columns).transposed());
        // Equal vectors must get equal products, wherever they stand in their list.
        let target = MatrixMut::new(&mut self.products, rows).in_order(true);
        target.multiply_parallel(&self.threads, left, right);
        &self.products
    }
}
