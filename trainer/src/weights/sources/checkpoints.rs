//! The weights in the shards' checkpoints, whose rows lie in the order in which they were made.

use outrigger_pserver::Checkpoint;

use super::sort::Sorter;
use super::{KeyOrder, RowSink, ValueSink, WeightSource};
use crate::error::Result;
use crate::weights::output::OutputFile;

/// The memory for sorting one table's rows. Larger tables are sorted on disk.
const SORT_MEMORY: usize = 64 << 20;

/// Reads a model's weights from the shards' checkpoints, and sorts the rows by key.
pub struct CheckpointSource<'a> {
    pub checkpoint: &'a Checkpoint,
    pub order: KeyOrder,
    /// The file being written. Rows are sorted in temporary files beside it.
    pub output: OutputFile<'a>,
}

impl WeightSource for CheckpointSource<'_> {
    fn dense(&mut self, table: usize, sink: ValueSink<'_>) -> Result<()> {
        self.checkpoint.dense(table, sink)
    }

    fn row_count(&mut self, table: usize) -> Result<u64> {
        Ok(self.checkpoint.row_count(table))
    }

    fn rows(&mut self, table: usize, width: usize, sink: RowSink<'_>) -> Result<()> {
        let mut sorter = Sorter::new(width, SORT_MEMORY, self.output);
        let order = self.order;
        self.checkpoint.rows(table, |key, row| sorter.add(order.sort_key(key), row))?;
        let mut keys = Vec::new();
        sorter.finish(&mut |sort_keys, rows| {
            keys.clear();
            keys.extend(sort_keys.iter().map(|&key| order.sort_key(key)));
            sink(&keys, rows)
        })
    }
}
