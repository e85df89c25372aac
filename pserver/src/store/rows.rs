//! The memory of a set of rows: fixed chunks with no gaps, so that growing never moves a row.

use std::ops::Range;

use outrigger_transport::BufMut;
use prefetch_index::prefetch_index;

use super::Allocator;
use crate::settings::INIT_MODEL_PATH;
use crate::{Error, FailureKind, Severity};

/// A row starts with its key, in the place of this many values.
pub const KEY_LEN: usize = 2;
const LINE_LEN: usize = 16;
/// Past this many values, the processor has noticed that a row is read in order.
const PREFETCHED_LEN: usize = 8 * LINE_LEN;

pub struct RowChunks {
    /// The values of a row, its key included.
    row_len: usize,
    chunk_rows: u32,
    len: u32,
    chunks: Vec<BufMut>,
    pub allocator: Allocator,
}

/// Starts to bring a row into cache.
#[inline(always)]
pub fn prefetch(row: &[f32]) {
    // A row need not start on a line, so it may reach into one more.
    let (end, mut index) = (row.len().min(PREFETCHED_LEN), 0);
    while index < end {
        prefetch_index(row, index);
        index += LINE_LEN;
    }
    prefetch_index(row, end.saturating_sub(1));
}

#[inline(always)]
pub fn key_of(row: &[f32]) -> u64 {
    bytemuck::cast([row[0], row[1]])
}

impl RowChunks {
    pub fn new(row_len: usize, allocator: Allocator) -> Self {
        let chunk_rows = (allocator.chunk_config.chunk_len / row_len).max(1) as u32;
        Self { row_len, chunk_rows, len: 0, chunks: Vec::new(), allocator }
    }

    pub fn len(&self) -> u32 {
        self.len
    }

    pub fn row_len(&self) -> usize {
        self.row_len
    }

    pub fn bytes(&self) -> usize {
        4 * self.row_len * self.len as usize
    }

    pub fn chunk_rows(&self) -> u32 {
        self.chunk_rows
    }

    pub fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    pub fn rows_of(&self, chunk: usize) -> Range<u32> {
        let first = chunk as u32 * self.chunk_rows;
        first..first + self.chunk_rows.min(self.len - first)
    }

    #[inline(always)]
    pub fn get(&self, row: u32) -> &[f32] {
        self.run(row, 1)
    }

    /// Neighbours in one chunk.
    #[inline(always)]
    pub fn run(&self, first: u32, count: u32) -> &[f32] {
        let (chunk, offset) = self.locate(first);
        bytemuck::cast_slice(&self.chunks[chunk][offset..][..4 * self.row_len * count as usize])
    }

    #[inline(always)]
    pub fn get_mut(&mut self, row: u32) -> &mut [f32] {
        let (chunk, offset) = self.locate(row);
        bytemuck::cast_slice_mut(&mut self.chunks[chunk][offset..][..4 * self.row_len])
    }

    /// Adds up to `count` rows, as many as fit one chunk, for the caller to fill.
    pub fn append(&mut self, count: u32) -> Result<&mut [f32], Error> {
        if self.len.checked_add(count).is_none() {
            return Err(Error::Aborted {
                cause: format!(
                    "a shard holds fewer than 2^32 rows of one table; start a new job on more \
                     shards, with this one as its {INIT_MODEL_PATH}"
                ),
                severity: Severity::Fatal,
                kind: FailureKind::Other,
                origin: None,
            });
        }
        let ((chunk, start), row_bytes) = (self.locate(self.len), 4 * self.row_len);
        let full = row_bytes * self.chunk_rows as usize;
        let end = full.min(start + row_bytes * count as usize);
        if self.chunks.get(chunk).is_none_or(|chunk| chunk.len() < end) {
            // A small table stays small.
            let mut larger = self.allocator.allocate_for_table(if chunk == 0 {
                full.min(4 * end)
            } else {
                full
            })?;
            if let Some(smaller) = self.chunks.pop_if(|_| start > 0) {
                larger[..start].copy_from_slice(&smaller[..start]);
            }
            self.chunks.push(larger);
        }
        self.len += ((end - start) / row_bytes) as u32;
        Ok(bytemuck::cast_slice_mut(&mut self.chunks[chunk][start..end]))
    }

    /// The last row takes the place of this one.
    pub fn swap_remove(&mut self, row: u32) {
        self.len -= 1;
        let ((from_chunk, from), (to_chunk, to)) = (self.locate(self.len), self.locate(row));
        let source = from..from + 4 * self.row_len;
        match self.chunks.get_disjoint_mut([from_chunk, to_chunk]) {
            Ok([last, other]) => other[to..][..source.len()].copy_from_slice(&last[source]),
            Err(_) => self.chunks[to_chunk].copy_within(source, to),
        }
        self.chunks.pop_if(|_| from == 0);
    }

    /// A row's chunk, and its first byte in that.
    #[inline(always)]
    fn locate(&self, row: u32) -> (usize, usize) {
        ((row / self.chunk_rows) as usize, 4 * self.row_len * (row % self.chunk_rows) as usize)
    }
}
