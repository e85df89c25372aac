//! Splits a text file into rows of fields, and knows the line on which each row begins.
//!
//! Rows without a value are counted and skipped. No input makes the splitter hold much more than
//! [`MAX_ROW_BYTES`].

mod fields;
mod format;
mod lines;
pub(super) mod row;
pub(super) mod tokens;
mod unsupported;

use std::borrow::Cow;
use std::mem;
use std::path::{Path, PathBuf};

use csv_core::ReadRecordResult;

use self::fields::Fields;
pub(super) use self::format::TextFormat;
use self::format::declared_delimiter;
use self::lines::{Lines, read_error};
use self::row::{LineError, MAX_ROW_BYTES, Row, RowSource, SkippedRows};
use super::normalise::{normalised, unquoted};
use super::request::DataSpec;
use crate::error::{Location, Result};

pub(super) const UNCLOSED_QUOTE_MESSAGE: &str =
    "a quote in this row is never closed; close it, or remove it";

/// Splits a text file into rows of fields, in any of the text formats.
pub(super) struct TextRows {
    path: PathBuf,
    pub format: TextFormat,
    lines: Lines,
    /// The number of the last line that was read.
    line: u64,
    /// The byte between fields. It is a newline in formats whose lines are not cut into fields.
    delimiter: u8,
    /// The parser for rows that have quotes. `None` where a quote is an ordinary character.
    quoted: Option<QuotedRows>,
    /// Set until a first line such as `sep=;`, which only names the delimiter, has been skipped.
    starts_with_sep_line: bool,
    has_ended: bool,
    /// A second buffer of fields, which is swapped with a row's while the row is rebuilt.
    spare: Fields,
}

/// A full CSV parser with its buffers. Only rows that have quotes go through it.
struct QuotedRows {
    parser: csv_core::Reader,
    /// The fields without their quotes, and where each ends.
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl TextRows {
    /// Opens a file in the given format, or else recognises the format.
    pub fn open(path: &Path, spec: &DataSpec, format: Option<TextFormat>) -> Result<Self> {
        let lines = Lines::open(path, spec.encoding.unwrap_or_default())?;
        let declared = declared_delimiter(lines.peek());
        let delimiter = spec.delimiter.map(|delimiter| delimiter.0).or(declared);
        let format = format.map_or_else(|| TextFormat::recognise(lines.peek(), delimiter), Ok);
        let format = format.map_err(|advice| Location::file(path).refuse(advice))?;
        let delimiter = match format {
            TextFormat::Delimited(delimiter) => delimiter,
            TextFormat::Aligned => b' ',
            TextFormat::LibSvm | TextFormat::Slots => b'\n',
        };
        // Tab-separated logs hold raw text, in which a quote need not be closed.
        let quoted = (!b"\t\n".contains(&delimiter)).then(|| QuotedRows {
            parser: csv_core::ReaderBuilder::new().delimiter(delimiter).build(),
            bytes: Vec::new(),
            ends: Vec::new(),
        });
        Ok(Self {
            path: path.to_owned(),
            format,
            lines,
            line: 0,
            delimiter,
            quoted,
            starts_with_sep_line: declared.is_some(),
            has_ended: false,
            spare: Fields::default(),
        })
    }

    /// Appends the next line. Returns false at the end.
    fn next_line(&mut self, line: &mut Vec<u8>) -> Result<bool> {
        self.line += 1;
        self.lines.next_line(line).map_err(|cause| read_error(&self.path, cause))
    }

    /// Reads a row, even one that holds no value. Returns whether its line was blank, or `None` at
    /// the end.
    fn read_any(&mut self, row: &mut Row) -> Result<Option<bool>> {
        (row.error, row.original) = (None, None);
        if !self.next_line(row.raw.line_buffer())? {
            return Ok(None);
        }
        row.line = self.line;
        let is_plain = row.raw.split(self.delimiter);
        let is_blank = row.len() == 1 && row.raw.as_bytes().trim_ascii().is_empty();
        if row.bytes() > MAX_ROW_BYTES + 1 {
            row.error = Some(LineError::TooLong);
        } else if !is_plain {
            self.clean(row)?;
        }
        if self.format == TextFormat::Aligned {
            self.rebuild(row, |field, out| {
                if !field.is_empty() {
                    out.push(field)
                }
            });
        }
        Ok(Some(is_blank))
    }

    /// Resolves quotes, brings the text into normal form, and takes off what is around each value.
    fn clean(&mut self, row: &mut Row) -> Result<()> {
        let has_quote = memchr::memchr(b'"', row.raw.as_bytes()).is_some();
        if has_quote && let Some(mut quoted) = self.quoted.take() {
            self.read_quoted(&mut quoted, row)?;
            self.quoted = Some(quoted);
        } else if has_quote && self.delimiter == b'\t' {
            // Spreadsheets write `"a ""b"""` between tabs too.
            self.rebuild(row, |field, out| match field {
                [b'"', inside @ .., b'"'] => {
                    out.push(String::from_utf8_lossy(inside).replace("\"\"", "\"").as_bytes())
                }
                _ => out.push(field),
            });
        }
        let bytes = row.raw.as_bytes();
        let is_control = |byte: u8| (byte < b' ') & !matches!(byte, b'\t' | b'\n' | b'\x0c');
        if bytes.iter().fold(false, |found, &byte| found | is_control(byte)) {
            row.error = Some(LineError::Binary);
        } else if !bytes.is_ascii() && needs_normalising(bytes) {
            self.rebuild(row, |field, out| {
                out.push(normalised(&String::from_utf8_lossy(field)).as_bytes())
            });
            row.original = Some(mem::take(&mut self.spare));
        }
        if row.raw.iter().any(|field| unquoted(field).len() < field.len()) {
            self.rebuild(row, |field, out| out.push(unquoted(field)));
        }
        Ok(())
    }

    /// Parses the row's line anew, and as many more lines as its quotes span.
    fn read_quoted(&mut self, quoted: &mut QuotedRows, row: &mut Row) -> Result<()> {
        let (mut line, mut written, mut fields) = (mem::take(&mut self.spare), 0, 0);
        mem::swap(&mut line, &mut row.raw);
        loop {
            let input = line.as_bytes();
            quoted.bytes.resize(quoted.bytes.len().max(written + input.len() + 1), 0);
            quoted.ends.resize(quoted.ends.len().max(fields + input.len() + 1), 0);
            let (result, _, bytes, ends) = quoted.parser.read_record(
                input,
                &mut quoted.bytes[written..],
                &mut quoted.ends[fields..],
            );
            (written, fields) = (written + bytes, fields + ends);
            if result == ReadRecordResult::Record {
                break;
            }
            // There is no telling where a row with an open quote ends, so the row cannot be
            // skipped.
            let problem = if written + fields > MAX_ROW_BYTES {
                "the row is longer than the limit of 4 MiB; look for a quote that is never closed"
            } else if !self.next_line(line.line_buffer())? {
                UNCLOSED_QUOTE_MESSAGE
            } else {
                continue;
            };
            return Err(Location::line(&self.path, row.line).refuse(problem));
        }
        row.raw.clear();
        let mut start = 0;
        for &end in &quoted.ends[..fields] {
            row.raw.push(&quoted.bytes[start..end]);
            start = end;
        }
        self.spare = line;
        Ok(())
    }

    /// Replaces the row's fields with what `add` makes of each. The old ones are left in `spare`.
    fn rebuild(&mut self, row: &mut Row, add: impl Fn(&[u8], &mut Fields)) {
        self.spare.clear();
        for field in row.raw.iter() {
            add(field, &mut self.spare);
        }
        mem::swap(&mut row.raw, &mut self.spare);
    }
}

fn needs_normalising(bytes: &[u8]) -> bool {
    matches!(normalised(&String::from_utf8_lossy(bytes)), Cow::Owned(_))
}

impl RowSource for TextRows {
    /// Empty rows at the end of the file are counted in one last row that has no fields.
    fn read(&mut self, row: &mut Row) -> Result<bool> {
        row.skipped_before = SkippedRows::default();
        if self.has_ended {
            return Ok(false);
        }
        while let Some(is_blank) = self.read_any(row)? {
            if mem::take(&mut self.starts_with_sep_line) {
                continue;
            }
            if !row.raw.are_all_empty() {
                return Ok(true);
            }
            row.skipped_before.blank_lines += u64::from(is_blank);
            row.skipped_before.empty_rows += u64::from(!is_blank);
        }
        self.has_ended = true;
        Ok(row.skipped_before.empty_rows > 0)
    }
}
