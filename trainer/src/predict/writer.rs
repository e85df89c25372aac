//! The interface of a writer of score tables, and the writer of CSV and TSV.

use std::fmt::Write as _;
use std::io::{self, Write};

use crate::data::Value;

/// Writes a table of scores in one file format, a row at a time.
pub(super) trait TableWriter {
    fn write_row(&mut self, values: &mut dyn Iterator<Item = Value<'_>>) -> io::Result<()>;

    fn finish(self) -> io::Result<()>;
}

/// Writes a table of scores as CSV or TSV.
pub(super) struct DelimitedWriter<W: Write> {
    csv: csv::Writer<W>,
    /// A buffer for the text of one value.
    text: String,
}

impl<W: Write> DelimitedWriter<W> {
    pub fn new(out: W, delimiter: u8) -> Self {
        let csv = csv::WriterBuilder::new()
            .delimiter(delimiter)
            .buffer_capacity(1 << 16)
            .from_writer(out);
        Self { csv, text: String::new() }
    }
}

impl<W: Write> TableWriter for DelimitedWriter<W> {
    fn write_row(&mut self, values: &mut dyn Iterator<Item = Value<'_>>) -> io::Result<()> {
        for value in values {
            self.text.clear();
            write!(self.text, "{value}").expect("writing to a String cannot fail");
            if is_formula(&self.text) {
                self.text.insert(0, '\'');
            }
            self.csv.write_field(&self.text).map_err(io_error)?;
        }
        self.csv.write_record(None::<&[u8]>).map_err(io_error)
    }

    fn finish(mut self) -> io::Result<()> {
        self.csv.flush()
    }
}

/// Extracts the I/O error, so that the caller can still recognise a closed pipe.
fn io_error(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(cause) => cause,
        other => unreachable!("rows of one width gave {other:?}"),
    }
}

/// Whether a spreadsheet would run the text. Ids such as `-812` and `@ann` must stay as they are.
fn is_formula(text: &str) -> bool {
    let text = text.trim_start();
    text.starts_with('=') || (text.starts_with(['+', '-', '@']) && text.contains(['(', '|', '!']))
}
