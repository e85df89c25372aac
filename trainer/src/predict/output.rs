//! Writes the scores as a table, with the kept columns before them.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{Prediction, Predictions};
use crate::data::{OwnedValue, Value};
use crate::error::{Error, Location, Result};
use crate::folder;

/// What a table of scores holds.
#[derive(Clone, Copy, Debug)]
pub struct TableOptions {
    /// With more than two classes, a column for each one's probability, and not the best one's label.
    pub has_probabilities: bool,
}

/// One row of the table at a time.
pub(super) trait TableWriter {
    fn write_row(&mut self, values: &mut dyn Iterator<Item = Value<'_>>) -> io::Result<()>;

    fn finish(self) -> io::Result<()>;
}

impl Predictions<'_> {
    /// Writes CSV, TSV or Parquet, as the file's extension says. The file appears whole or not at all.
    pub fn write_file(&mut self, path: &Path, options: TableOptions) -> Result<()> {
        let identity =
            |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
        let inputs = || self.input.files.paths().chain([&*self.predictor.path]);
        if identity(path)
            .is_some_and(|output| inputs().any(|input| identity(input) == Some(output)))
        {
            return Err(Location::file(path)
                .refuse("this is the model or the data; choose another --output"));
        }
        let failure = |cause| Error::Unwritable { path: path.to_owned(), cause };
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        match &*extension {
            "csv" | "tsv" | "txt" | "" => folder::replace(path, |file| {
                let delimiter = if extension == "tsv" { b'\t' } else { b',' };
                self.write_delimited(file, delimiter, options)?.map_err(failure)
            }),
            "parquet" | "pq" => {
                folder::replace(path, |file| self.write_parquet(file, options)?.map_err(failure))
            }
            _ => Err(Location::file(path).refuse(
                "--output writes CSV, TSV or Parquet; end its name in .csv, .tsv or .parquet",
            )),
        }
    }

    /// Writes text with a header. The inner error is that of `out`.
    pub fn write_delimited(
        &mut self,
        out: impl Write,
        delimiter: u8,
        options: TableOptions,
    ) -> Result<io::Result<()>> {
        // A missing column is refused before the header is written.
        self.input.kept_types()?;
        let csv = csv::WriterBuilder::new()
            .delimiter(delimiter)
            .buffer_capacity(1 << 16)
            .from_writer(out);
        let mut writer = DelimitedWriter { csv, text: String::new() };
        let names = self.column_names(options);
        match writer.write_row(&mut names.iter().map(|name| Value::String(name.as_bytes()))) {
            Ok(()) => self.write_rows(writer, options),
            failed => Ok(failed),
        }
    }

    #[cfg(feature = "parquet")]
    fn write_parquet(&mut self, file: &File, options: TableOptions) -> Result<io::Result<()>> {
        use crate::data::OutputType;
        let (names, mut types) = (self.column_names(options), self.input.kept_types()?);
        let has_labels = self.predictor.classes().len() > 2 && !options.has_probabilities;
        types.resize(names.len(), if has_labels { OutputType::String } else { OutputType::Float });
        match super::parquet_output::ParquetWriter::new(file, &names, &types) {
            Ok(writer) => self.write_rows(writer, options),
            Err(cause) => Ok(Err(cause)),
        }
    }

    #[cfg(not(feature = "parquet"))]
    fn write_parquet(&mut self, _: &File, _: TableOptions) -> Result<io::Result<()>> {
        Ok(Err(io::Error::other("this build cannot write Parquet")))
    }

    /// The kept columns, and then those of the scores.
    fn column_names(&self, options: TableOptions) -> Vec<String> {
        let scores = match self.predictor.classes() {
            classes @ [_, _, _, ..] if options.has_probabilities => {
                classes.iter().map(|class| format!("probability_{class}")).collect()
            }
            [_, _, _, ..] => vec!["class".to_owned()],
            _ => vec!["score".to_owned()],
        };
        let mut names = self.keep.clone();
        for mut name in scores {
            while self.keep.iter().any(|kept| kept.eq_ignore_ascii_case(&name)) {
                name.insert_str(0, "predicted_");
            }
            names.push(name);
        }
        names
    }

    fn write_rows(
        &mut self,
        mut writer: impl TableWriter,
        options: TableOptions,
    ) -> Result<io::Result<()>> {
        let classes = self.predictor.classes();
        while let Some((prediction, kept)) = self.next_with_kept()? {
            let (label, numbers) = match &prediction {
                Prediction::Score(score) => (None, std::slice::from_ref(score)),
                Prediction::Class { probabilities, .. } if options.has_probabilities => {
                    (None, *probabilities)
                }
                Prediction::Class { best, .. } => {
                    (Some(Value::String(classes[*best].as_bytes())), &[][..])
                }
            };
            let mut values = kept
                .iter()
                .map(OwnedValue::get)
                .chain(label)
                .chain(numbers.iter().copied().map(Value::Float));
            if let Err(cause) = writer.write_row(&mut values) {
                return Ok(Err(cause));
            }
        }
        Ok(writer.finish())
    }
}

struct DelimitedWriter<W: Write> {
    csv: csv::Writer<W>,
    text: String,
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

/// Keeps the kind of error, so that a closed pipe is still known as one.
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
