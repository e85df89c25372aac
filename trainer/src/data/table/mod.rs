//! Tables: delimited text, Parquet and PaddleRec's slots. Each format gives rows of typed values,
//! and one [`TableReader`] turns those into records.

mod delimited;
mod head;
mod header;
#[cfg(feature = "parquet")]
mod parquet;
mod placement;
mod reader;
mod slots;

use std::path::Path;

use self::delimited::DelimitedRows;
use self::head::Head;
#[cfg(feature = "parquet")]
use self::parquet::ParquetFile;
pub(super) use self::placement::fields_by_name;
use self::reader::{Plan, TableReader};
use self::slots::SlotRows;
use super::files::{Kind, Source};
use super::reading::{Reading, other_format};
use super::record::{Fault, Reader};
use super::request::{DataRequest, DataSpec};
use super::schema::{Format, Schema};
use super::text::{TextFormat, TextRows};
use super::value::Value;
use crate::error::{Location, Result};

/// The values of one row.
pub(super) trait RowValues {
    fn value(&self, field: usize) -> Value<'_>;

    /// An item of a field whose value is a [`Value::List`].
    fn item(&self, field: usize, index: usize) -> Value<'_>;

    /// The value as the file has it, to be copied to the output.
    fn original(&self, field: usize) -> Value<'_> {
        self.value(field)
    }
}

/// A file that is read row by row.
trait TableRows {
    fn advance(&mut self) -> Result<Step>;

    /// The current row, after a [`Step::Row`].
    fn row(&self) -> &impl RowValues;

    /// Finds a fault of the current row that depends on the schema.
    fn check(&self) -> Result<(), Fault> {
        Ok(())
    }

    fn place(&self) -> Location;
}

enum Step {
    Row,
    /// A row with no value in it.
    Empty,
    Bad(Fault),
    End,
}

/// What a file says that one of its columns holds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(feature = "parquet"), expect(dead_code))]
pub(super) enum Structure {
    Scalar,
    /// Any number of values under one name, as in PaddleRec's format.
    Slot,
    List,
    /// A struct, a map or a list of lists, which can only be left out.
    Nested,
}

/// The type in which a column is copied to a Parquet file of scores.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(feature = "parquet"), expect(dead_code))]
pub(crate) enum OutputType {
    Boolean,
    Signed,
    Unsigned,
    Float,
    Double,
    Date,
    Timestamp { has_nanoseconds: bool, is_utc: bool },
    String,
    Binary,
}

/// The columns that one file has.
pub(super) struct FileColumns {
    /// `None` for each column of a file without a header.
    pub names: Vec<Option<String>>,
    pub structures: Vec<Structure>,
    /// Where the names are.
    pub place: Location,
}

/// An open file in any of the formats that have lines or rows.
#[allow(clippy::large_enum_variant, reason = "there is one for each open file, and briefly")]
pub(super) enum TableFile {
    Delimited(Head),
    Slots(TextRows),
    #[cfg(feature = "parquet")]
    Parquet(ParquetFile),
    /// It has no columns, and has a reader of its own.
    LibSvm,
}

impl TableFile {
    pub fn open(source: &Source, spec: &DataSpec) -> Result<Self> {
        if matches!(source.kind, Kind::Parquet) {
            return Self::open_parquet(&source.path);
        }
        let rows = TextRows::open(&source.path, spec, None)?;
        Ok(match rows.format {
            TextFormat::LibSvm => Self::LibSvm,
            TextFormat::Slots => Self::Slots(rows),
            TextFormat::Delimited(_) | TextFormat::Aligned => {
                Self::Delimited(Head::read(&source.path, rows, spec)?)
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

    /// Whether it is a text file without a row.
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Delimited(head) if head.rows.is_empty())
    }

    /// The file's columns, or `None` if it is empty. The names of columns that are `known` from
    /// another file or a saved model help to find the header.
    pub fn columns(
        self,
        path: &Path,
        request: &DataRequest,
        known: Option<&Schema>,
    ) -> Result<Option<FileColumns>> {
        let place = Location::file(path);
        let named = |names: Vec<String>, structures| {
            Ok(Some(FileColumns {
                names: names.into_iter().map(Some).collect(),
                structures,
                place,
            }))
        };
        match self {
            Self::Delimited(head) => header::columns(&head, request, known),
            Self::Slots(rows) => {
                let names = slots::names(path, rows)?;
                let structures = vec![Structure::Slot; names.len()];
                named(names, structures)
            }
            #[cfg(feature = "parquet")]
            Self::Parquet(file) => named(file.names(), file.structures()),
            Self::LibSvm => Err(Location::file(path).refuse(other_format(Format::Table))),
        }
    }

    pub fn reader<'a>(self, path: &Path, reading: &Reading<'a>) -> Result<Box<dyn Reader + 'a>> {
        let refuse = |problem| Location::file(path).refuse(problem);
        Ok(match self {
            Self::Delimited(head) => {
                let (rows, plan) = DelimitedRows::open(head, reading)?;
                Box::new(TableReader::new(rows, plan, reading))
            }
            Self::Slots(rows) => {
                let names = slots::wanted_names(reading);
                let plan = Plan::by_name(&names, reading).map_err(refuse)?;
                Box::new(TableReader::new(SlotRows::open(path, rows, &names)?, plan, reading))
            }
            #[cfg(feature = "parquet")]
            Self::Parquet(file) => {
                let mut plan = Plan::by_name(&file.names(), reading).map_err(refuse)?;
                let rows = file.rows(&mut plan, reading)?;
                Box::new(TableReader::new(rows, plan, reading))
            }
            Self::LibSvm => return Err(refuse(other_format(Format::Table))),
        })
    }
}
