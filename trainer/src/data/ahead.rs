//! Splits a file into rows on a thread of its own, while the caller parses the rows before.

use std::mem;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use super::row::{Row, Rows};
use crate::error::{Error, Place, Result};

/// Rows cross between the threads about this many bytes at a time.
const BATCH_BYTES: usize = 128 << 10;
const MOST_ROWS: usize = 2048;
/// A longer row's memory is not used again, or in time every place in a batch would hold as much.
const KEPT_ROW_BYTES: usize = 4 << 10;
const QUEUED_BATCHES: usize = 4;

/// Dropping it ends the thread.
pub(super) struct RowsAhead {
    filled: Receiver<Batch>,
    used: SyncSender<Batch>,
    batch: Batch,
    /// Counts the batch's rows that were moved to.
    taken: usize,
    path: PathBuf,
}

#[derive(Default)]
struct Batch {
    /// Those past `len` are kept for their memory.
    rows: Vec<Row>,
    len: usize,
    /// Set in the last batch.
    end: Option<Result<()>>,
}

impl RowsAhead {
    pub fn new(path: &Path, mut rows: impl Rows + 'static) -> Result<Self> {
        let (fill, filled) = mpsc::sync_channel(QUEUED_BATCHES);
        let (used, reuse) = mpsc::sync_channel::<Batch>(QUEUED_BATCHES + 2);
        let split = move || {
            loop {
                let mut batch = reuse.try_recv().unwrap_or_default();
                batch.fill(&mut rows);
                let is_last = batch.end.is_some();
                if fill.send(batch).is_err() || is_last {
                    return;
                }
            }
        };
        thread::Builder::new().name("rows".into()).spawn(split).map_err(Error::unreadable(path))?;
        Ok(Self { filled, used, batch: Batch::default(), taken: 0, path: path.to_owned() })
    }

    /// Moves to the next row. Do not call it again after false, which is the end, or an error.
    pub fn advance(&mut self) -> Result<bool> {
        while self.taken == self.batch.len {
            if let Some(end) = self.batch.end.take() {
                return end.map(|()| false);
            }
            let next = self.filled.recv().expect("the thread sends its last batch before it ends");
            let _ = self.used.try_send(mem::replace(&mut self.batch, next));
            self.taken = 0;
        }
        self.taken += 1;
        Ok(true)
    }

    pub fn row(&self) -> &Row {
        &self.batch.rows[self.taken - 1]
    }

    pub fn place(&self) -> Place {
        Place::line(&self.path, self.row().line)
    }
}

impl Batch {
    fn fill(&mut self, rows: &mut impl Rows) {
        self.len = 0;
        self.rows.retain(|row| row.bytes() <= KEPT_ROW_BYTES);
        let mut bytes = 0;
        while bytes < BATCH_BYTES && self.len < MOST_ROWS {
            if self.len == self.rows.len() {
                self.rows.push(Row::default());
            }
            match rows.read(&mut self.rows[self.len]) {
                Ok(true) => bytes += self.rows[self.len].bytes(),
                end => return self.end = Some(end.map(drop)),
            }
            self.len += 1;
        }
    }
}
