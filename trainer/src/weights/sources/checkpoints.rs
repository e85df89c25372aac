//! The weights in the shards' checkpoints, whose rows lie in the order in which they were made.

use outrigger_pserver::Checkpoint;

use super::sort::Sorter;
use super::{RowSink, Source, ValueSink};
use crate::error::Result;
use crate::weights::output::Output;

const SORT_MEMORY: usize = 64 << 20;

pub struct Checkpoints<'a> {
    pub checkpoint: &'a Checkpoint,
    /// Rows are sorted in temporary files beside it.
    pub output: Output<'a>,
}

impl Source for Checkpoints<'_> {
    fn dense(&mut self, table: usize, sink: ValueSink<'_>) -> Result<()> {
        self.checkpoint.dense(table, sink)
    }

    fn row_count(&mut self, table: usize) -> Result<u64> {
        Ok(self.checkpoint.row_count(table))
    }

    fn rows(&mut self, table: usize, width: usize, sink: RowSink<'_>) -> Result<()> {
        let mut sorter = Sorter::new(width, SORT_MEMORY, self.output);
        self.checkpoint.rows(table, |key, row| sorter.add(key, row))?;
        sorter.finish(sink)
    }
}
