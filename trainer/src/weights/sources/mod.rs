//! Where the weights come from when a model is written: a live job, its checkpoints, or a saved
//! model. All give the same values in the same order.

mod checkpoints;
mod live;
mod sort;

use outrigger_pserver::{Initializer, Shape};

pub use self::checkpoints::CheckpointSource;
pub use self::live::LiveSource;
use super::input::CHUNK_BYTES;
use crate::error::{Error, Result};
use crate::model::Parameter;

/// The error for a source whose rows are out of order, or not as many as it announced.
pub const WRONG_ROWS: Error = Error::Foreign { what: "rows" };

/// Receives the next values of a table.
pub type ValueSink<'a> = &'a mut dyn FnMut(&[f32]) -> Result<()>;
/// Receives the next keys of a table, and their rows.
pub type RowSink<'a> = &'a mut dyn FnMut(&[u64], &[f32]) -> Result<()>;

/// How a file reads a key's 64 bits, which decides the order of its rows.
#[derive(Clone, Copy)]
pub enum KeyOrder {
    Unsigned,
    Signed,
}

impl KeyOrder {
    /// Maps keys to numbers that ascend in this order. Applied twice, it gives the key back.
    pub fn sort_key(self, key: u64) -> u64 {
        match self {
            Self::Unsigned => key,
            Self::Signed => key ^ (1 << 63),
        }
    }
}

/// Streams a model's weights to a file writer. A table is named by its index among the parameters.
pub trait WeightSource {
    /// Streams the values of a dense table.
    fn dense(&mut self, table: usize, sink: ValueSink<'_>) -> Result<()>;

    /// Returns the number of stored rows of a sparse table.
    fn row_count(&mut self, table: usize) -> Result<u64>;

    /// Streams the stored rows of a sparse table, by ascending key.
    fn rows(&mut self, table: usize, width: usize, sink: RowSink<'_>) -> Result<()>;
}

/// Streams every value of a dense table, or of a sparse table of a declared size. The rows that are
/// not stored get their initial values.
pub fn stream_all_values(
    source: &mut dyn WeightSource,
    table: usize,
    parameter: &Parameter,
    seed: u64,
    sink: ValueSink<'_>,
) -> Result<()> {
    let Shape::Sparse { rows: Some(rows), .. } = parameter.table.shape else {
        return source.dense(table, sink);
    };
    let (width, initializer) = (parameter.len(), Initializer::new(seed, &parameter.table));
    let (mut chunk, mut next_key) = (Vec::new(), 0);
    // Streams the rows from `next_key` up to `end`. The row `end - 1` is `stored`, unless that
    // slice is empty. Every other row gets its initial values.
    let mut add_up_to = |end: u64, stored: &[f32]| {
        for key in next_key..end {
            let start = chunk.len();
            if key + 1 == end && !stored.is_empty() {
                chunk.extend_from_slice(stored);
            } else {
                chunk.resize(start + width, 0.0);
                initializer.fill(key, 0, &mut chunk[start..]);
            }
            if 4 * chunk.len() >= CHUNK_BYTES || key + 1 == rows {
                sink(&chunk)?;
                chunk.clear();
            }
        }
        next_key = end;
        Ok(())
    };
    let mut last_key = None;
    source.rows(table, width, &mut |keys, values| {
        keys.iter().zip(values.chunks_exact(width)).try_for_each(|(&key, row)| {
            if key >= rows || last_key.is_some_and(|last_key| last_key >= key) {
                return Err(WRONG_ROWS);
            }
            last_key = Some(key);
            add_up_to(key + 1, row)
        })
    })?;
    add_up_to(rows, &[])
}
