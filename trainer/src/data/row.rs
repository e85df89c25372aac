//! A row of a text file, and the thread that splits a file into rows.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::prefetch::Prefetcher;
use super::text::Fields;
use crate::error::{Location, Result};

pub(super) const MAX_ROW_BYTES: usize = 4 << 20;
/// Rows cross between the threads about this many bytes at a time.
const CHUNK_BYTES: usize = 128 << 10;
const MAX_CHUNK_ROWS: usize = 2048;
/// A longer row's memory is not used again, or in time every place in a chunk would hold as much.
const REUSED_ROW_BYTES: usize = 4 << 10;

pub(super) trait Rows: Send {
    /// Replaces `row` with the next one. Returns false at the end.
    fn read(&mut self, row: &mut Row) -> Result<bool>;
}

/// Its fields are UTF-8 in normal form C, and come without the spaces and quotes around them.
#[derive(Clone, Default)]
pub(super) struct Row {
    pub raw: Fields,
    /// The fields as the file has them, if normalising changed any.
    pub original: Option<Fields>,
    /// The line on which the row begins, from 1.
    pub line: u64,
    /// Why the row cannot be used.
    pub fault: Option<&'static str>,
    /// How many rows without a value came directly before this one.
    pub gap: Gap,
}

/// Rows that hold no value.
#[derive(Clone, Copy, Default)]
pub(super) struct Gap {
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

    /// How many fields hold anything.
    pub fn filled(&self) -> usize {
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

/// Text in normal form C, with plain spaces for no-break ones and no byte-order marks.
pub(super) fn normalised(text: &str) -> Cow<'_, str> {
    let is_invisible = |character: char| matches!(character, '\u{feff}' | '\u{200b}');
    let is_odd_space = |character: char| !character.is_ascii() && character.is_whitespace();
    let is_normal = || {
        is_nfc_quick(text.chars()) == IsNormalized::Yes
            && !text.contains(|character| is_invisible(character) || is_odd_space(character))
    };
    if text.is_ascii() || is_normal() {
        return text.into();
    }
    let visible = text.nfc().filter(|&character| !is_invisible(character));
    visible.map(|character| if is_odd_space(character) { ' ' } else { character }).collect()
}

/// The parser leaves the quotes on a field of a tab-separated file, or on one that follows a space.
#[inline]
pub(super) fn unquoted(field: &[u8]) -> &[u8] {
    if matches!(field, [first, ..] if *first > b'"') && matches!(field, [.., last] if *last > b' ')
    {
        return field;
    }
    match field.trim_ascii() {
        [b'"', inside @ .., b'"'] => inside.trim_ascii(),
        field => field,
    }
}

/// Walks through rows that another thread splits off.
pub(super) struct RowCursor {
    chunks: Prefetcher<RowChunk>,
    /// How many of the current chunk's rows have been moved to.
    taken: usize,
    path: PathBuf,
}

#[derive(Default)]
struct RowChunk {
    /// The rows from `len` on are kept for their memory.
    rows: Vec<Row>,
    len: usize,
}

impl RowCursor {
    pub fn new(path: &Path, mut rows: impl Rows + 'static) -> Result<Self> {
        let chunks = Prefetcher::<RowChunk>::spawn(move |producer| {
            loop {
                let mut chunk = producer.spare();
                let has_more = chunk.fill(&mut rows);
                if !producer.send(chunk) || !has_more? {
                    return Ok(());
                }
            }
        })?;
        Ok(Self { chunks, taken: 0, path: path.to_owned() })
    }

    /// Moves to the next row. Do not call it again after false, which is the end, or an error.
    pub fn advance(&mut self) -> Result<bool> {
        while self.taken == self.chunks.chunk.len {
            if !self.chunks.advance()? {
                return Ok(false);
            }
            self.taken = 0;
        }
        self.taken += 1;
        Ok(true)
    }

    #[inline]
    pub fn row(&self) -> &Row {
        &self.chunks.chunk.rows[self.taken - 1]
    }

    pub fn place(&self) -> Location {
        Location::line(&self.path, self.row().line)
    }
}

impl RowChunk {
    /// Returns false if the file has ended.
    fn fill(&mut self, rows: &mut impl Rows) -> Result<bool> {
        self.len = 0;
        self.rows.retain(|row| row.bytes() <= REUSED_ROW_BYTES);
        let mut bytes = 0;
        while bytes < CHUNK_BYTES && self.len < MAX_CHUNK_ROWS {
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
