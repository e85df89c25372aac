//! Writes the scores as a table, with the kept columns before them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::layer::VectorLayer;
use super::writer::{DelimitedWriter, TableWriter};
use super::{Prediction, Predictions, RecordOutput};
use crate::data::{OwnedValue, Value};
use crate::error::{Error, Location, Result};
use crate::folder;
use crate::option_names::OUTPUT;

/// Chooses the columns of a table of scores.
#[derive(Clone, Copy, Debug)]
pub struct TableOptions {
    /// With more than two classes, write a column for each class's probability instead of the best
    /// class's label.
    pub has_probabilities: bool,
}

impl Predictions<'_> {
    /// Writes CSV, TSV or Parquet, as the file's extension says. The file appears whole or not at
    /// all.
    pub fn write_file(&mut self, path: &Path, options: TableOptions) -> Result<()> {
        let identity =
            |path: &Path| fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()));
        let inputs = || self.input.files.paths().chain([&*self.predictor.path]);
        if identity(path)
            .is_some_and(|output| inputs().any(|input| identity(input) == Some(output)))
        {
            return Err(Location::file(path)
                .refuse(format!("this is the model or the data; choose another {OUTPUT}")));
        }
        let write_error = |cause| Error::Unwritable { path: path.to_owned(), cause };
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        match &*extension {
            "csv" | "tsv" | "txt" | "" => folder::replace(path, |file| {
                let delimiter = if extension == "tsv" { b'\t' } else { b',' };
                self.write_delimited(file, delimiter, options)?.map_err(write_error)
            }),
            "parquet" | "pq" => folder::replace(path, |file| {
                self.write_parquet(file, options)?.map_err(write_error)
            }),
            _ => Err(Location::file(path).refuse(format!(
                "{OUTPUT} writes CSV, TSV or Parquet; end its name in .csv, .tsv or .parquet",
            ))),
        }
    }

    /// Writes delimited text with a header. The inner error is a failure to write to `out`.
    pub fn write_delimited(
        &mut self,
        out: impl Write,
        delimiter: u8,
        options: TableOptions,
    ) -> Result<io::Result<()>> {
        // A missing column is refused before the header is written.
        self.input.kept_types()?;
        let mut writer = DelimitedWriter::new(out, delimiter);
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
        let has_labels = self.layer.is_none()
            && self.predictor.classes().len() > 2
            && !options.has_probabilities;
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

    /// The names of the kept columns, and then the names of the score columns.
    fn column_names(&self, options: TableOptions) -> Vec<String> {
        let scores = match self.predictor.classes() {
            _ if let Some(VectorLayer { name, width, .. }) = &self.layer => {
                (0..*width).map(|index| format!("{name}_{index}")).collect()
            }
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
        while let Some((output, kept)) = self.next_with_kept()? {
            let (label, numbers) = match &output {
                RecordOutput::Vector(vector) => (None, *vector),
                RecordOutput::Prediction(prediction) => match prediction {
                    Prediction::Score(score) => (None, std::slice::from_ref(score)),
                    Prediction::Class { probabilities, .. } if options.has_probabilities => {
                        (None, *probabilities)
                    }
                    Prediction::Class { best, .. } => {
                        (Some(Value::String(classes[*best].as_bytes())), &[][..])
                    }
                },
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
