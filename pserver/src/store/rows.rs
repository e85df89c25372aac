//! The memory of a set of rows: fixed chunks with no gaps, so that growing never moves a row.

use std::hint::select_unpredictable;
use std::ops::Range;

use outrigger_transport::BufMut;
use prefetch_index::prefetch_index;

use super::Allocator;
use crate::settings::INIT_MODEL_PATH;
use crate::{Error, FailureKind, Severity};

/// The number of `f32` values that the `u64` key takes at the start of a row.
pub const KEY_LEN: usize = 2;
/// The number of values in a cache line.
pub const CACHE_LINE_LEN: usize = 16;
/// At most this many values of a row are prefetched. After that many, the processor has noticed
/// that the row is read in order.
const PREFETCHED_LEN: usize = 8 * CACHE_LINE_LEN;

/// A growable array of rows of one length, stored in chunks and addressed by row number.
pub struct RowChunks {
    /// The number of values in a row, its key included.
    row_len: usize,
    /// The number of rows in a full chunk.
    chunk_rows: u32,
    /// Multiplying by this divides by `chunk_rows`, in a fraction of a division's time.
    chunk_rows_inverse: u64,
    /// The number of rows.
    len: u32,
    chunks: Vec<BufMut>,
    pub allocator: Allocator,
}

/// The key at the start of a row.
#[inline(always)]
pub fn key_of(row: &[f32]) -> u64 {
    bytemuck::cast([row[0], row[1]])
}

impl RowChunks {
    pub fn new(row_len: usize, allocator: Allocator) -> Self {
        let chunk_rows = (allocator.chunk_config.chunk_len / row_len).max(1) as u32;
        let chunk_rows_inverse = u64::MAX / u64::from(chunk_rows);
        Self { row_len, chunk_rows, chunk_rows_inverse, len: 0, chunks: Vec::new(), allocator }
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

    /// The numbers of the rows in a chunk.
    pub fn rows_of(&self, chunk: usize) -> Range<u32> {
        let first = chunk as u32 * self.chunk_rows;
        first..first + self.chunk_rows.min(self.len - first)
    }

    #[inline(always)]
    pub fn get(&self, row: u32) -> &[f32] {
        self.run(row, 1)
    }

    /// Starts to bring the first `len` values of a row into cache. `row` may be any number.
    #[inline(always)]
    pub fn prefetch(&self, row: u32, len: usize) {
        // Fetching some other row for a missing one avoids a branch that cannot be predicted.
        let (chunk, offset) = self.locate(select_unpredictable(row < self.len, row, 0));
        let Some(chunk) = self.chunks.get(chunk).map(|chunk| &chunk[..]) else { return };
        // A row need not start at a cache line, so its end may reach into one more line.
        let last = offset + 4 * len.min(PREFETCHED_LEN) - 1;
        for line in 0..len.min(PREFETCHED_LEN).div_ceil(CACHE_LINE_LEN) {
            prefetch_index(chunk, offset + 4 * CACHE_LINE_LEN * line);
        }
        if len > KEY_LEN {
            prefetch_index(chunk, last);
        }
    }

    /// The values of `count` consecutive rows, which must lie in one chunk.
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
        let (chunk, start) = self.locate(self.len);
        let row_bytes = 4 * self.row_len;
        let full_chunk_bytes = row_bytes * self.chunk_rows as usize;
        let end = full_chunk_bytes.min(start + row_bytes * count as usize);
        if self.chunks.get(chunk).is_none_or(|chunk| chunk.len() < end) {
            // The first chunk grows fourfold at a time, so that a small table takes little memory.
            let bytes = if chunk == 0 { full_chunk_bytes.min(4 * end) } else { full_chunk_bytes };
            let mut larger = self.allocator.allocate_for_table(bytes)?;
            if start > 0 {
                let smaller = self.chunks.pop().expect("the earlier rows are in a chunk");
                larger[..start].copy_from_slice(&smaller[..start]);
            }
            self.chunks.push(larger);
        }
        self.len += ((end - start) / row_bytes) as u32;
        Ok(bytemuck::cast_slice_mut(&mut self.chunks[chunk][start..end]))
    }

    /// Removes a row by moving the last row into its place.
    pub fn swap_remove(&mut self, row: u32) {
        self.len -= 1;
        let (from_chunk, from) = self.locate(self.len);
        let (to_chunk, to) = self.locate(row);
        let source = from..from + 4 * self.row_len;
        match self.chunks.get_disjoint_mut([from_chunk, to_chunk]) {
            Ok([last, other]) => other[to..][..source.len()].copy_from_slice(&last[source]),
            // Both rows are in the same chunk.
            Err(_) => self.chunks[to_chunk].copy_within(source, to),
        }
        if from == 0 {
            self.chunks.pop();
        }
    }

    /// Removes all rows of the last chunk, which must exist.
    pub fn pop_chunk(&mut self) {
        self.len = self.rows_of(self.chunks.len() - 1).start;
        self.chunks.pop();
    }

    /// The index of a row's chunk, and the row's byte offset within that chunk.
    #[inline(always)]
    fn locate(&self, row: u32) -> (usize, usize) {
        let chunk = (((u128::from(row) + 1) * u128::from(self.chunk_rows_inverse)) >> 64) as usize;
        (chunk, 4 * self.row_len * (row as usize - chunk * self.chunk_rows as usize))
    }
}
