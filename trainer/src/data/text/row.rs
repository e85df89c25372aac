//! A row of a text file, and the thread that splits a file into rows.

use std::path::{Path, PathBuf};

use super::fields::Fields;
use crate::data::prefetch::Prefetcher;
use crate::error::{Location, Result};
use crate::option_names::ENCODING;

pub(super) const MAX_ROW_BYTES: usize = 4 << 20;
/// A thread takes about this many bytes of rows at a time.
pub(in crate::data) const CHUNK_BYTES: usize = 128 << 10;
const MAX_CHUNK_ROWS: usize = 2048;
/// The memory of a longer row is not reused. Otherwise every row of a chunk would in time hold that
/// much.
const MAX_REUSED_ROW_BYTES: usize = 4 << 10;

/// A text file that is read row by row.
pub(in crate::data) trait RowSource: Send {
    /// Replaces `row` with the next one. Returns false at the end.
    fn read(&mut self, row: &mut Row) -> Result<bool>;
}

/// One row of a text file. The fields are UTF-8 in normal form C, without the spaces and quotes
/// around them.
#[derive(Clone, Default)]
pub(in crate::data) struct Row {
    /// The fields as text, before any is parsed as a number or a time.
    pub raw: Fields,
    /// The fields as the file has them, if normalising changed any.
    pub original: Option<Fields>,
    /// The line on which the row begins, from 1.
    pub line: u64,
    /// Why the row cannot be used.
    pub error: Option<LineError>,
    /// How many rows without a value came directly before this one.
    pub skipped_before: SkippedRows,
}

/// Why a line of text cannot be split into usable fields.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(in crate::data) enum LineError {
    #[error("the line is longer than the limit of 4 MiB; shorten or remove it")]
    TooLong,
    #[error(
        "the line holds binary data or control characters; remove them, or if the file is UTF-16 \
         without a byte-order mark, pass {ENCODING} utf-16le"
    )]
    Binary,
}

/// Counts the rows without any value that were skipped before a row.
#[derive(Clone, Copy, Default)]
pub(in crate::data) struct SkippedRows {
    /// Rows of bare delimiters or quotes.
    pub empty_rows: u64,
    pub blank_lines: u64,
}

impl Row {
    pub fn len(&self) -> usize {
        self.raw.len()
    }

    #[inline(always)]
    pub fn field(&self, index: usize) -> &[u8] {
        self.raw.get(index)
    }

    pub fn fields(&self) -> impl Iterator<Item = &[u8]> {
        self.raw.iter()
    }

    /// The number of fields that are not empty.
    pub fn non_empty_count(&self) -> usize {
        self.fields().filter(|field| !field.is_empty()).count()
    }

    /// The length without the empty fields at the end.
    pub fn used_len(&self) -> usize {
        (0..self.len()).rfind(|&index| !self.field(index).is_empty()).map_or(0, |last| last + 1)
    }

    pub fn bytes(&self) -> usize {
        self.raw.as_bytes().len()
    }
}

/// Steps through the rows of a text file, while a background thread splits the file into rows.
pub(in crate::data) struct RowCursor {
    chunks: Prefetcher<RowChunk>,
    path: PathBuf,
}

/// Consecutive rows of a file, with a cursor that steps through them.
#[derive(Clone, Default)]
pub(in crate::data) struct RowChunk {
    /// Only the first `len` rows are valid. The others are kept to reuse their memory.
    rows: Vec<Row>,
    len: usize,
    /// How many rows have been visited, including the current row.
    visited: usize,
}

impl RowCursor {
    pub fn new(path: &Path, mut rows: impl RowSource + 'static) -> Result<Self> {
        let chunks = Prefetcher::<RowChunk>::spawn(move |producer| {
            loop {
                let mut chunk = producer.spare();
                let has_more = chunk.fill(&mut rows, CHUNK_BYTES);
                if !producer.send(chunk) || !has_more? {
                    return Ok(());
                }
            }
        })?;
        Ok(Self { chunks, path: path.to_owned() })
    }

    /// Moves to the next row, or returns false at the end. Do not call it again after the end or an
    /// error.
    pub fn advance(&mut self) -> Result<bool> {
        while !self.chunks.chunk.advance() {
            if !self.chunks.advance()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline]
    pub fn row(&self) -> &Row {
        self.chunks.chunk.row()
    }

    pub fn location(&self) -> Location {
        Location::line(&self.path, self.row().line)
    }
}

impl RowChunk {
    /// Moves to the next row, or returns false at the chunk's end.
    #[inline]
    pub fn advance(&mut self) -> bool {
        let has_row = self.visited < self.len;
        self.visited += usize::from(has_row);
        has_row
    }

    #[inline]
    pub fn row(&self) -> &Row {
        &self.rows[self.visited - 1]
    }

    /// Replaces the chunk's rows with about `wanted_bytes` of the file's next rows. Returns false if
    /// the file has ended. After an error, the chunk holds the rows before the error.
    pub fn fill(&mut self, rows: &mut dyn RowSource, wanted_bytes: usize) -> Result<bool> {
        (self.len, self.visited) = (0, 0);
        self.rows.retain(|row| row.bytes() <= MAX_REUSED_ROW_BYTES);
        let mut bytes = 0;
        while bytes < wanted_bytes && self.len < MAX_CHUNK_ROWS {
            if self.len == self.rows.len() {
                self.rows.push(Row::default());
            }
            if !rows.read(&mut self.rows[self.len])? {
                return Ok(false);
            }
            bytes += self.rows[self.len].bytes();
            self.len += 1;
        }
        Ok(true)
    }
}
