//! Tables: delimited text, Parquet and PaddleRec's slots. Each format gives rows of typed values,
//! and one [`reader::TableReader`] turns those into records.

mod convert;
mod delimited;
mod fast_path;
mod header;
mod json;
mod kept;
#[cfg(feature = "parquet")]
mod parquet;
mod placement;
mod plan;
mod preview;
mod reader;
mod rows;
mod slots;

use std::path::Path;

use self::delimited::DelimitedRows;
pub use self::json::BadRecord;
pub(crate) use self::json::JsonReader;
#[cfg(feature = "parquet")]
use self::parquet::ParquetFile;
use self::plan::ReadPlan;
use self::preview::FilePreview;
#[cfg(feature = "parquet")]
use self::reader::TableReader;
use self::reader::TextTable;
pub(super) use self::rows::FileColumns;
use self::slots::SlotRows;
use super::context::{ReadContext, format_mismatch_message};
use super::files::Source;
use super::listing::SourceKind;
use super::parallel::ParallelReader;
use super::record::RecordReader;
use super::request::{DataRequest, DataSpec};
use super::schema::{Format, Schema};
use super::text::{TextFormat, TextRows};
use super::value::Structure;
use crate::error::{Location, Result};

/// An open file in any of the formats that have lines or rows.
#[allow(clippy::large_enum_variant, reason = "there is one for each open file, and briefly")]
pub(super) enum TableFile {
    Delimited(FilePreview),
    Slots(TextRows),
    #[cfg(feature = "parquet")]
    Parquet(ParquetFile),
    /// LibSVM has no columns, and is read by its own reader.
    LibSvm,
}

impl TableFile {
    pub fn open(source: &Source, spec: &DataSpec) -> Result<Self> {
        if matches!(source.kind, SourceKind::Parquet) {
            return Self::open_parquet(&source.path);
        }
        let rows = TextRows::open(&source.path, spec, None)?;
        Ok(match rows.format {
            TextFormat::LibSvm => Self::LibSvm,
            TextFormat::Slots => Self::Slots(rows),
            TextFormat::Delimited(_) | TextFormat::Aligned => {
                Self::Delimited(FilePreview::read(&source.path, rows, spec)?)
            }
        })
    }

    #[cfg(feature = "parquet")]
    fn open_parquet(path: &Path) -> Result<Self> {
        ParquetFile::open(path).map(Self::Parquet)
    }

    #[cfg(not(feature = "parquet"))]
    fn open_parquet(path: &Path) -> Result<Self> {
        Err(Location::file(path).refuse(
            "this build cannot read Parquet; build with --features parquet, or convert the file to CSV",
        ))
    }

    /// Whether the file is a text file without any row.
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Delimited(preview) if preview.rows.is_empty())
    }

    /// The file's columns, or `None` if it is empty. The names of columns that are `known` from
    /// another file or a saved model help to find the header.
    pub fn columns(
        self,
        path: &Path,
        request: &DataRequest,
        known: Option<&Schema>,
    ) -> Result<Option<FileColumns>> {
        let location = Location::file(path);
        let named = |names: Vec<String>, structures| {
            Ok(Some(FileColumns {
                names: names.into_iter().map(Some).collect(),
                structures,
                location,
            }))
        };
        match self {
            Self::Delimited(preview) => header::columns(&preview, request, known),
            Self::Slots(rows) => {
                let names = slots::names(path, rows)?;
                let structures = vec![Structure::Slot; names.len()];
                named(names, structures)
            }
            #[cfg(feature = "parquet")]
            Self::Parquet(file) => named(file.names(), file.structures()),
            Self::LibSvm => {
                Err(Location::file(path).refuse(format_mismatch_message(Format::Table)))
            }
        }
    }

    pub fn reader<'a>(
        self,
        path: &Path,
        context: &ReadContext<'a>,
    ) -> Result<Box<dyn RecordReader + 'a>> {
        let refuse = |problem| Location::file(path).refuse(problem);
        Ok(match self {
            Self::Delimited(mut preview) => {
                let (rows, plan) = DelimitedRows::open(&mut preview, context)?;
                Box::new(ParallelReader::new(path, preview, TextTable { rows, plan }, context))
            }
            Self::Slots(text) => {
                let names = slots::wanted_names(context);
                let plan = ReadPlan::by_name(&names, context).map_err(refuse)?;
                let rows = SlotRows::new(path, &names);
                Box::new(ParallelReader::new(path, text, TextTable { rows, plan }, context))
            }
            #[cfg(feature = "parquet")]
            Self::Parquet(file) => {
                let mut plan = ReadPlan::by_name(&file.names(), context).map_err(refuse)?;
                let rows = file.rows(&mut plan, context)?;
                Box::new(TableReader::new(rows, plan, context))
            }
            Self::LibSvm => return Err(refuse(format_mismatch_message(Format::Table))),
        })
    }
}
