//! A table of weights, as the model and its saved files see it.

use outrigger_pserver::{Shape, Table};

pub(crate) struct Parameter {
    pub table: Table,
    /// The shape of a dense table, or of one row of a sparse one.
    pub shape: Vec<usize>,
    pub role: Role,
    /// Paddle's files are written with the first, and read by the first that they have.
    pub paddle_names: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// `[outputs, inputs]`. Paddle's is transposed.
    Matrix,
    Bias,
    /// `[filters, channels, height, width]`
    Filters,
    FilterBias,
    Embedding,
}

impl Parameter {
    pub fn is_sparse(&self) -> bool {
        matches!(self.table.shape, Shape::Sparse { .. })
    }

    /// The values in `shape`.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }
}
