//! Splits a file into rows on a thread of its own, while the caller parses the rows before.

use std::mem;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use super::rows::{Row, Rows};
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
    /// With their lines. Those past `len` are kept for their memory.
    rows: Vec<(Row, u64)>,
    len: usize,
    /// Set in the last batch.
    end: Option<Result<()>>,
}

impl RowsAhead {
    /// It starts after the row on which `rows` stands, or with that one if it is `unread`.
    pub fn new(mut rows: Rows, mut unread: bool) -> Result<Self> {
        let (fill, filled) = mpsc::sync_channel(QUEUED_BATCHES);
        let (used, reuse) = mpsc::sync_channel::<Batch>(QUEUED_BATCHES + 2);
        let path = rows.path().to_owned();
        let split = move || {
            loop {
                let mut batch = reuse.try_recv().unwrap_or_default();
                batch.fill(&mut rows, &mut unread);
                let is_last = batch.end.is_some();
                if fill.send(batch).is_err() || is_last {
                    return;
                }
            }
        };
        thread::Builder::new()
            .name("rows".into())
            .spawn(split)
            .map_err(Error::unreadable(&path))?;
        Ok(Self { filled, used, batch: Batch::default(), taken: 0, path })
    }

    /// As [`Rows::advance`]. Do not call it again after the end or an error.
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
        &self.batch.rows[self.taken - 1].0
    }

    pub fn place(&self) -> Place {
        Place::line(&self.path, self.batch.rows[self.taken - 1].1)
    }
}

impl Batch {
    fn fill(&mut self, rows: &mut Rows, unread: &mut bool) {
        self.len = 0;
        self.rows.retain(|(row, _)| row.bytes() <= KEPT_ROW_BYTES);
        let mut bytes = 0;
        while bytes < BATCH_BYTES && self.len < MOST_ROWS {
            match if mem::take(unread) { Ok(true) } else { rows.advance() } {
                Ok(true) => bytes += rows.row().bytes(),
                end => return self.end = Some(end.map(drop)),
            }
            if self.len == self.rows.len() {
                self.rows.push(Default::default());
            }
            let (row, line) = &mut self.rows[self.len];
            *line = rows.swap_row(row);
            self.len += 1;
        }
    }
}
