//! The memory of a set of rows: fixed chunks with no gaps, so that growing never moves a row.

use std::hint::select_unpredictable;
use std::ops::{Deref, Range};

use outrigger_transport::BufMut;
use prefetch_index::prefetch_index;

use super::Allocator;
use crate::settings::{PORTS_NUM, PSERVERS};
use crate::workers::Workers;
use crate::{Error, FailureKind, Severity};

/// The number of `f32` values that the `u64` key takes at the start of a row.
pub const KEY_LEN: usize = 2;
/// The number of values in a cache line.
pub const CACHE_LINE_LEN: usize = 16;
/// At most this many values of a row are prefetched. After that many, the processor has noticed
/// that the row is read in order.
const PREFETCHED_LEN: usize = 8 * CACHE_LINE_LEN;
/// A row of at most this many values seldom spans two cache lines, so only one is prefetched.
const SHORT_ROW_LEN: usize = 4;

/// A growable array of rows of one length, stored in chunks and addressed by row number.
pub struct RowChunks {
    shape: RowShape,
    chunks: Vec<BufMut>,
    pub allocator: Allocator,
}

/// The numbers that say where each row lies.
#[derive(Clone, Copy)]
struct RowShape {
    /// The size of a row, its key included.
    row_bytes: usize,
    /// The number of rows in a full chunk.
    chunk_rows: u32,
    /// Multiplying by this divides by `chunk_rows`, in a fraction of a division's time.
    chunk_rows_inverse: u64,
    /// The number of rows.
    len: u32,
}

/// The rows, borrowed for a loop over many keys. The compiler keeps a view's fields in registers,
/// whereas it would read those of [`RowChunks`] again for each key.
pub struct RowView<Chunks> {
    shape: RowShape,
    chunks: Chunks,
}

impl RowShape {
    /// The index of a row's chunk, and the row's byte offset within that chunk.
    #[inline(always)]
    fn locate(self, row: u32) -> (usize, usize) {
        let chunk = (((u128::from(row) + 1) * u128::from(self.chunk_rows_inverse)) >> 64) as u32;
        (chunk as usize, self.row_bytes * (row - chunk * self.chunk_rows) as usize)
    }
}

impl<'a> RowView<&'a [BufMut]> {
    /// The first `len` values of a row, if there is such a row.
    #[inline(always)]
    pub fn get(&self, row: u32, len: usize) -> Option<&'a [f32]> {
        let (chunk, offset) = self.shape.locate(row);
        (row < self.shape.len)
            .then(|| bytemuck::cast_slice(&self.chunks[chunk][offset..offset + 4 * len]))
    }
}

impl RowView<&mut [BufMut]> {
    /// A whole row, if there is such a row.
    #[inline(always)]
    pub fn get_mut(&mut self, row: u32) -> Option<&mut [f32]> {
        let ((chunk, offset), len) = (self.shape.locate(row), self.shape.row_bytes / 4);
        (row < self.shape.len)
            .then(|| bytemuck::cast_slice_mut(&mut self.chunks[chunk][offset..offset + 4 * len]))
    }
}

impl<Chunks: Deref<Target = [BufMut]>> RowView<Chunks> {
    /// The index of a row's chunk.
    #[inline(always)]
    pub fn chunk_of(&self, row: u32) -> usize {
        self.shape.locate(row).0
    }

    /// Starts to bring the first `len` values of a row into cache. `row` may be any number.
    #[inline(always)]
    pub fn prefetch(&self, row: u32, len: usize) {
        // Fetching some other row for a missing one avoids a branch that cannot be predicted.
        let (chunk, offset) = self.shape.locate(select_unpredictable(row < self.shape.len, row, 0));
        if let Some(chunk) = self.chunks.get(chunk) {
            prefetch_bytes(chunk, offset, 4 * len);
        }
    }
}

/// Starts to bring `len` bytes into cache, or as many as `PREFETCHED_LEN` allows.
#[inline(always)]
fn prefetch_bytes(bytes: &[u8], offset: usize, len: usize) {
    prefetch_index(bytes, offset);
    if len > 4 * SHORT_ROW_LEN {
        let last = offset + len.min(4 * PREFETCHED_LEN) - 1;
        let mut next = offset + 4 * CACHE_LINE_LEN;
        while next < last {
            prefetch_index(bytes, next);
            next += 4 * CACHE_LINE_LEN;
        }
        // A row need not start at a cache line, so its end may reach into one more line.
        prefetch_index(bytes, last);
    }
}

/// The key at the start of a row.
#[inline(always)]
pub fn key_of(row: &[f32]) -> u64 {
    bytemuck::cast([row[0], row[1]])
}

/// Copies a row with its key. A row of the usual lengths is copied as two pieces of a constant length, which may
/// overlap, because calling `memcpy` would take longer than the copy.
#[inline(always)]
pub fn copy_whole_row(target: &mut [f32], source: &[f32]) {
    let mut copy_ends = |len: usize| {
        let last = source.len() - len;
        target[..len].copy_from_slice(&source[..len]);
        target[last..][..len].copy_from_slice(&source[last..]);
    };
    match source.len() {
        4..8 => copy_ends(4),
        8..16 => copy_ends(8),
        16..=32 => copy_ends(16),
        _ => target.copy_from_slice(source),
    }
}

impl RowChunks {
    pub fn new(row_len: usize, allocator: Allocator) -> Self {
        let chunk_rows = (allocator.chunk_config.chunk_len / row_len).max(1) as u32;
        let chunk_rows_inverse = u64::MAX / u64::from(chunk_rows);
        let shape = RowShape { row_bytes: 4 * row_len, chunk_rows, chunk_rows_inverse, len: 0 };
        Self { shape, chunks: Vec::new(), allocator }
    }

    /// An array of `len` rows, for the caller to fill.
    pub fn with_len(
        row_len: usize,
        len: u32,
        allocator: Allocator,
        workers: &Workers,
    ) -> Result<Self, Error> {
        let mut rows = Self::new(row_len, allocator);
        let RowShape { row_bytes, chunk_rows, .. } = rows.shape;
        // As in `append`, only a table's first chunk may be smaller than a full one.
        let chunk_bytes = row_bytes * chunk_rows.min(len) as usize;
        let chunks = (0..len.div_ceil(chunk_rows)).map(|_| rows.allocator.take(chunk_bytes));
        rows.chunks =
            rows.allocator.populate_for_table(chunks.collect::<Result<_, _>>()?, workers)?;
        rows.shape.len = len;
        Ok(rows)
    }

    #[inline(always)]
    pub fn view(&self) -> RowView<&[BufMut]> {
        RowView { shape: self.shape, chunks: &self.chunks }
    }

    #[inline(always)]
    pub fn view_mut(&mut self) -> RowView<&mut [BufMut]> {
        RowView { shape: self.shape, chunks: &mut self.chunks }
    }

    pub fn len(&self) -> u32 {
        self.shape.len
    }

    pub fn row_len(&self) -> usize {
        self.shape.row_bytes / 4
    }

    pub fn bytes(&self) -> usize {
        self.shape.row_bytes * self.shape.len as usize
    }

    pub fn chunk_rows(&self) -> u32 {
        self.shape.chunk_rows
    }

    pub fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    /// The numbers of the rows in a chunk.
    pub fn rows_of(&self, chunk: usize) -> Range<u32> {
        let first = chunk as u32 * self.shape.chunk_rows;
        first..first + self.shape.chunk_rows.min(self.shape.len - first)
    }

    #[inline(always)]
    pub fn get(&self, row: u32) -> &[f32] {
        self.run(row, 1)
    }

    /// The values of `count` consecutive rows, which must lie in one chunk.
    #[inline(always)]
    pub fn run(&self, first: u32, count: u32) -> &[f32] {
        let (chunk, offset) = self.shape.locate(first);
        bytemuck::cast_slice(&self.chunks[chunk][offset..][..self.shape.row_bytes * count as usize])
    }

    #[inline(always)]
    pub fn get_mut(&mut self, row: u32) -> &mut [f32] {
        let (chunk, offset) = self.shape.locate(row);
        bytemuck::cast_slice_mut(&mut self.chunks[chunk][offset..][..self.shape.row_bytes])
    }

    /// Adds up to `count` rows, as many as fit one chunk, for the caller to fill.
    pub fn append(&mut self, count: u32) -> Result<&mut [f32], Error> {
        if self.shape.len.checked_add(count).is_none() {
            return Err(Error::Aborted {
                cause: format!(
                    "a shard holds fewer than 2^32 rows of one table; start the job again with \
                     more shards, by {PSERVERS} or {PORTS_NUM}"
                ),
                severity: Severity::Fatal,
                kind: FailureKind::Other,
                origin: None,
            });
        }
        let (chunk, start) = self.shape.locate(self.shape.len);
        let row_bytes = self.shape.row_bytes;
        let full_chunk_bytes = row_bytes * self.shape.chunk_rows as usize;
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
        self.shape.len += ((end - start) / row_bytes) as u32;
        Ok(bytemuck::cast_slice_mut(&mut self.chunks[chunk][start..end]))
    }

    /// Removes a row by moving the last row into its place.
    pub fn swap_remove(&mut self, row: u32) {
        self.shape.len -= 1;
        let (from_chunk, from) = self.shape.locate(self.shape.len);
        let (to_chunk, to) = self.shape.locate(row);
        let source = from..from + self.shape.row_bytes;
        match self.chunks.get_disjoint_mut([from_chunk, to_chunk]) {
            Ok([last, other]) => other[to..][..source.len()].copy_from_slice(&last[source]),
            // Both rows are in the same chunk.
            Err(_) => self.chunks[to_chunk].copy_within(source, to),
        }
        if from == 0 {
            self.chunks.pop();
        }
    }

    /// Removes the rows from `len` on.
    pub fn truncate(&mut self, len: u32) {
        self.shape.len = self.shape.len.min(len);
        self.chunks.truncate(self.shape.len.div_ceil(self.shape.chunk_rows) as usize);
    }

    /// Removes all rows of the last chunk, which must exist.
    pub fn pop_chunk(&mut self) {
        self.shape.len = self.rows_of(self.chunks.len() - 1).start;
        self.chunks.pop();
    }
}
