//! A table of weights, as the model and its saved files see it.

use outrigger_pserver::{Shape, Table};

/// One trainable tensor of the model: its table on the shards, its shape and its names in Paddle's
/// files.
pub(crate) struct Parameter {
    pub table: Table,
    /// The shape of a dense table, or of one row of a sparse one.
    pub shape: Vec<usize>,
    pub role: ParameterRole,
    /// The parameter's names in Paddle's files. Writing uses the first name, and reading uses the
    /// first that the file has.
    pub paddle_names: Vec<String>,
}

/// What a parameter is to its layer, which decides the parameter's shape in Paddle's files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ParameterRole {
    /// A dense layer's weight, `[outputs, inputs]`. Paddle stores the transpose.
    Matrix,
    Bias,
    /// A convolution's weight, `[filters, channels, height, width]`.
    Filters,
    FilterBias,
    Embedding,
}

impl Parameter {
    /// A table of a job that describes no model. The pservers know only a dense table's length, so
    /// it counts as a vector.
    pub fn from_table(table: Table) -> Self {
        let (len, role) = match table.shape {
            Shape::Dense { len } => (len as usize, ParameterRole::Bias),
            Shape::Sparse { width, .. } => (width as usize, ParameterRole::Embedding),
        };
        Self { table, shape: vec![len], role, paddle_names: Vec::new() }
    }

    pub fn is_sparse(&self) -> bool {
        matches!(self.table.shape, Shape::Sparse { .. })
    }

    /// The number of values in `shape`.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }
}
