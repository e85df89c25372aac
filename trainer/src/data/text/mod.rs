//! Splits a text file into rows of fields, and knows the line on which each row begins.
//!
//! Blank rows are passed over. No input makes it hold much more than [`MAX_ROW_BYTES`].

mod dialect;
mod lines;
pub(super) mod pairs;

use std::io::{self, Read};
use std::mem;
use std::path::{Path, PathBuf};

use csv::ByteRecord;

pub(super) use self::dialect::Dialect;
use self::lines::{CHUNK_BYTES, Lines};
use super::row::{MAX_ROW_BYTES, Row, Rows};
use crate::error::{Error, Place, Result};

const TOO_LONG: &str = "the line is longer than the limit of 4 MiB; shorten or remove it";
const BINARY: &str =
    "the line holds binary data or control characters; remove them, or save the file as UTF-8 text";
pub(super) const UNCLOSED: &str = "a quote in this row is never closed; close it, or remove it";

pub(super) struct TextRows {
    path: PathBuf,
    pub dialect: Dialect,
    parser: csv::Reader<Rationed>,
    starts_with_sep_line: bool,
    spare: ByteRecord,
}

impl TextRows {
    /// Opens a file in the given dialect, or else in the one that it appears to have.
    pub fn open(path: &Path, dialect: Option<Dialect>) -> Result<Self> {
        let text = Lines::open(path)?;
        let declared = Dialect::declared(text.peek());
        let dialect = dialect.or(declared).unwrap_or_else(|| Dialect::of(text.peek()));
        let delimiter = match dialect {
            Dialect::Table { delimiter } => delimiter,
            Dialect::LibSvm => b' ',
        };
        let parser = csv::ReaderBuilder::new()
            .delimiter(delimiter)
            // Tab-separated logs hold raw text, in which a quote is an ordinary character.
            .quoting(delimiter != b'\t' && dialect != Dialect::LibSvm)
            .has_headers(false)
            .flexible(true)
            .buffer_capacity(CHUNK_BYTES)
            .from_reader(Rationed { text, bytes_left: 0, ran_dry: false });
        let starts_with_sep_line = declared.is_some();
        Ok(Self {
            path: path.to_owned(),
            dialect,
            parser,
            starts_with_sep_line,
            spare: ByteRecord::new(),
        })
    }

    fn read_any(&mut self, row: &mut Row) -> Result<bool> {
        self.parser.get_mut().bytes_left = MAX_ROW_BYTES + 4 * CHUNK_BYTES;
        let found = self.parser.read_byte_record(&mut row.raw);
        let found =
            found.map_err(|cause| Error::unreadable(&self.path)(io::Error::other(cause)))?;

        // Every line has its newline, so a complete row never sees the text run dry.
        let Rationed { bytes_left, ran_dry, .. } = *self.parser.get_ref();
        let bytes = row.raw.as_slice();
        let is_plain =
            bytes.iter().fold(true, |is_plain, &byte| is_plain & (byte as i8 >= b' ' as i8));
        let inner_newlines = if is_plain { 0 } else { memchr::memchr_iter(b'\n', bytes).count() };
        row.line = self.parser.position().line() - inner_newlines as u64 - u64::from(!ran_dry);

        // Where such a row ends is anyone's guess, so it cannot be skipped.
        if bytes_left == 0 {
            let problem =
                "the row is longer than the limit of 4 MiB; look for a quote that is never closed";
            return Err(Place::line(&self.path, row.line).refuse(problem));
        } else if found && ran_dry {
            return Err(Place::line(&self.path, row.line).refuse(UNCLOSED));
        }
        row.fault = None;
        if row.bytes() > MAX_ROW_BYTES + 1 {
            row.fault = Some(TOO_LONG);
        } else if !is_plain && bytes.iter().any(|byte| *byte < b' ' && !byte.is_ascii_whitespace())
        {
            row.fault = Some(BINARY);
        } else if !is_plain && !bytes.is_ascii() {
            row.normalise(&mut self.spare);
        }
        let is_tabbed = self.dialect == Dialect::Table { delimiter: b'\t' };
        if is_tabbed && memchr::memchr(b'"', row.raw.as_slice()).is_some() {
            row.undouble_quotes(&mut self.spare);
        }
        Ok(found)
    }
}

impl Rows for TextRows {
    fn read(&mut self, row: &mut Row) -> Result<bool> {
        row.hollow_line = None;
        while self.read_any(row)? {
            if mem::take(&mut self.starts_with_sep_line) {
                continue;
            } else if row.fields().any(|field| !field.is_empty()) {
                return Ok(true);
            } else if row.len() > 1 {
                row.hollow_line.get_or_insert(row.line);
            }
        }
        Ok(false)
    }
}

/// Text that seems to end once a row has had its ration, since the parser has no limit of its own.
struct Rationed {
    text: Lines,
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
