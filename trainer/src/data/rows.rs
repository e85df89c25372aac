//! Splits a text file into rows of fields, and knows the line on which each row begins.
//!
//! Blank rows are passed over. No input makes it hold much more than [`MAX_LINE_BYTES`].

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use csv::ByteRecord;

use super::dialect::Dialect;
use super::text::Text;
use crate::error::{Error, Place, Result};

const MAX_LINE_BYTES: usize = 4 << 20;
const BUFFER_BYTES: usize = 64 << 10;

/// One row. Its fields come without the spaces and quotes around them.
#[derive(Clone, Default)]
pub(super) struct Row(ByteRecord);

impl Row {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn field(&self, index: usize) -> &[u8] {
        bare(&self.0[index])
    }

    pub fn fields(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(bare)
    }

    pub fn bytes(&self) -> usize {
        self.0.as_slice().len() + self.len()
    }
}

/// The parser leaves the quotes on a field of a tab-separated file, or on one that follows a space.
#[inline]
fn bare(field: &[u8]) -> &[u8] {
    if matches!(field, [first, ..] if *first > b'"') && matches!(field, [.., last] if *last > b' ')
    {
        return field;
    }
    match field.trim_ascii() {
        [b'"', inside @ .., b'"'] => inside.trim_ascii(),
        field => field,
    }
}

pub(super) struct Rows {
    path: PathBuf,
    dialect: Dialect,
    parser: csv::Reader<Rationed>,
    row: Row,
    line: u64,
}

impl Rows {
    /// Opens a file in the given dialect, or else in the one that it appears to have.
    pub fn open(path: &Path, dialect: Option<Dialect>) -> Result<Self> {
        let text = Text::open(path)?;
        let dialect = dialect.unwrap_or_else(|| Dialect::of(text.peek()));
        let delimiter = match dialect {
            Dialect::Table { delimiter } => delimiter,
            Dialect::LibSvm => b' ',
        };
        let parser = csv::ReaderBuilder::new()
            .delimiter(delimiter)
            // Tab-separated logs hold raw text, in which a quote is an ordinary character.
            .quoting(!delimiter.is_ascii_whitespace())
            .has_headers(false)
            .flexible(true)
            .buffer_capacity(BUFFER_BYTES)
            .from_reader(Rationed { text, bytes_left: 0, ran_dry: false });
        Ok(Self { path: path.to_owned(), dialect, parser, row: Row::default(), line: 0 })
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// The row that `advance` last moved to.
    pub fn row(&self) -> &Row {
        &self.row
    }

    /// Trades that row for one whose memory may be used, and gives its line.
    pub fn swap_row(&mut self, other: &mut Row) -> u64 {
        std::mem::swap(&mut self.row, other);
        self.line
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn place(&self) -> Place {
        Place::line(&self.path, self.line)
    }

    /// Moves to the next row that holds anything. Returns false at the end of the file.
    pub fn advance(&mut self) -> Result<bool> {
        while self.read_row()? {
            if self.row.fields().any(|field| !field.is_empty()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn read_row(&mut self) -> Result<bool> {
        self.parser.get_mut().bytes_left = MAX_LINE_BYTES + 2 * BUFFER_BYTES;
        let found = self.parser.read_byte_record(&mut self.row.0);
        let found =
            found.map_err(|cause| Error::unreadable(&self.path)(io::Error::other(cause)))?;

        // Every line has its newline, so a complete row never sees the text run dry.
        let Rationed { bytes_left, ran_dry, .. } = *self.parser.get_ref();
        let bytes = self.row.0.as_slice();
        let has_controls = bytes.iter().fold(false, |found, &byte| found | (byte < b' '));
        let inner_newlines =
            if has_controls { memchr::memchr_iter(b'\n', bytes).count() } else { 0 };
        self.line = self.parser.position().line() - inner_newlines as u64 - u64::from(!ran_dry);

        let problem = if bytes_left == 0 || self.row.bytes() > MAX_LINE_BYTES + 1 {
            "the line is longer than the limit of 4 MiB; look for a quote that is never closed"
        } else if !found {
            return Ok(false);
        } else if has_controls
            && bytes.iter().any(|byte| *byte < b' ' && !byte.is_ascii_whitespace())
        {
            "the line holds binary data; remove it, or save the file as UTF-8 text"
        } else if ran_dry {
            "a quote in this row is never closed; close it, or remove it"
        } else {
            return Ok(true);
        };
        Err(self.place().refuse(problem))
    }
}

/// Text that seems to end once a row has had its ration, since the parser has no limit of its own.
struct Rationed {
    text: Text,
    bytes_left: usize,
    ran_dry: bool,
}

impl Read for Rationed {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let most = out.len().min(self.bytes_left);
        let count = self.text.read(&mut out[..most])?;
        self.bytes_left -= count;
        self.ran_dry = count == 0;
        Ok(count)
    }
}
