//! A running job's weights at its present step. Memory holds one dense table, or two pages of rows.

use std::sync::mpsc;
use std::{panic, thread};

use outrigger_pserver::{Client, Rows, Want};

use super::{RowSink, ValueSink, WRONG_ROWS, WeightSource};
use crate::error::{Error, Result};

/// A table is scanned in about this many pages. A small page stays in cache, but a shard searches
/// the whole table for the start of each page.
const PAGES: usize = 64;
const MIN_PAGE_BYTES: usize = 512 << 10;
const MAX_PAGE_BYTES: usize = 8 << 20;

/// Pulls a model's weights from the shards of a running job.
pub struct LiveSource<'a>(pub &'a mut Client);

impl WeightSource for LiveSource<'_> {
    fn dense(&mut self, table: usize, sink: ValueSink<'_>) -> Result<()> {
        sink(self.0.pull(&[Want::Dense(table)])?.values[0].as_slice())
    }

    fn row_count(&mut self, table: usize) -> Result<u64> {
        Ok(self.0.scan(table, None, 1)?.total)
    }

    /// Scans in a second thread, so that the shards find the next page while the sink writes the
    /// previous one.
    fn rows(&mut self, table: usize, width: usize, sink: RowSink<'_>) -> Result<()> {
        let mut rows_left = self.row_count(table)? as usize;
        let row_bytes = size_of::<u64>() + width * size_of::<f32>();
        let page_rows = (rows_left / PAGES)
            .clamp(MIN_PAGE_BYTES.div_ceil(row_bytes), MAX_PAGE_BYTES.div_ceil(row_bytes));
        let (page_sender, pages) = mpsc::sync_channel::<Rows>(0);
        let scan = move || {
            let mut last_key = None;
            while rows_left > 0 {
                let page = self.0.scan(table, last_key, page_rows)?;
                last_key = Some(*page.keys.last().ok_or(WRONG_ROWS)?);
                rows_left = rows_left.checked_sub(page.keys.len()).ok_or(WRONG_ROWS)?;
                if page_sender.send(page).is_err() {
                    break;
                }
            }
            Ok::<_, Error>(())
        };
        thread::scope(|scope| {
            let scanner = thread::Builder::new().spawn_scoped(scope, scan).map_err(|cause| {
                Error::Storage { path: "a thread to save the model".into(), cause }
            })?;
            let sink_result = pages.into_iter().try_for_each(|page| sink(&page.keys, &page.values));
            // The client's error takes precedence over the sink's, since the caller must handle a
            // `StartOver`.
            scanner.join().unwrap_or_else(|payload| panic::resume_unwind(payload)).and(sink_result)
        })
    }
}
