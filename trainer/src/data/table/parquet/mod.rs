//! Reads a Parquet file by its types. Another thread decodes the columns, a batch of rows at a
//! time.

mod column;
mod durations;
mod pages;
mod types;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{
    ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader, ParquetStatisticsPolicy,
};

use self::column::{ColumnBatch, ColumnReader};
use self::types::Field;
use super::plan::ReadPlan;
use super::rows::{NextRow, TableRows};
use crate::data::catch_panic::catch_panic;
use crate::data::context::ReadContext;
use crate::data::prefetch::{Prefetcher, Producer};
use crate::data::schema::{MAX_COLUMNS, ValueType};
use crate::data::value::{RowValues, Structure, Value};
use crate::error::{Error, Location, Result, quoted};
use crate::option_names::IGNORE;

/// A batch holds about this many values, in all of its columns together.
const BATCH_VALUES: i64 = 16 << 10;

/// An open Parquet file whose footer has been read.
pub(in crate::data) struct ParquetFile {
    path: PathBuf,
    file: Arc<File>,
    metadata: ParquetMetaData,
    fields: Vec<Field>,
}

/// The decoded rows that cross from the decoding thread to the reader in one message.
#[derive(Default)]
struct RowBatch {
    /// The values of each field. The batch of a field that is not read is empty.
    columns: Vec<ColumnBatch>,
    rows: usize,
}

impl ParquetFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::unreadable(path))?;
        let metadata = catch_panic(|| read_footer(&file))
            .map_err(|cause| unreadable(Location::file(path), &cause))?;
        let fields = types::fields(metadata.file_metadata());
        Ok(Self { path: path.to_owned(), file: Arc::new(file), metadata, fields })
    }

    pub fn names(&self) -> Vec<String> {
        self.fields.iter().map(|field| field.name.clone()).collect()
    }

    pub fn structures(&self) -> Vec<Structure> {
        self.fields.iter().map(|field| field.structure).collect()
    }

    /// Starts to decode the fields that `plan` uses, and gives `plan` the types of the kept
    /// columns.
    pub(super) fn rows(
        mut self,
        plan: &mut ReadPlan,
        context: &ReadContext,
    ) -> Result<ParquetRows> {
        plan.remove_unread(context);
        for (field, column) in plan.fields.iter().zip(&context.schema.columns) {
            if let Some(field) = *field
                && column.value_type == ValueType::Untyped
                && column.role.is_feature()
            {
                self.fields[field].kind = self.fields[field].kind.as_in_format_1();
            }
        }
        plan.kept_types = plan.kept.iter().map(|&field| self.fields[field].output_type()).collect();
        let mut wanted: Vec<usize> =
            plan.fields.iter().chain(&plan.profiled).flatten().chain(&plan.kept).copied().collect();
        wanted.sort_unstable();
        wanted.dedup();
        if let Some(field) = wanted
            .iter()
            .map(|&field| &self.fields[field])
            .find(|field| field.structure == Structure::Nested)
        {
            return Err(Location::file(&self.path).refuse(format!(
                "column {} holds nested values, such as a struct, a map or lists of lists; give each \
                 value a column of its own, or name it in {IGNORE}",
                quoted(&field.name)
            )));
        }
        let (path, decoded_fields) = (self.path.clone(), wanted.clone());
        let batches = Prefetcher::spawn(move |producer| self.decode(&wanted, producer))?;
        Ok(ParquetRows { path, batches, decoded_fields, row: 0, rows_read: 0 })
    }

    /// Decodes the `wanted` fields of every row group. Runs on the background thread.
    fn decode(&self, wanted: &[usize], producer: &Producer<RowBatch>) -> Result<()> {
        let mut rows_read = 0;
        for group in self.metadata.row_groups() {
            let failure = |rows_read: u64, field: usize, cause: String| {
                let name = quoted(&self.fields[field].name);
                if has_signed_footer(&self.file) {
                    return Location::file(&self.path).refuse(format!(
                        "column {name} is encrypted; save the Parquet file without encryption"
                    ));
                }
                let cause = format!("in column {name}: {cause}");
                unreadable(Location::line(&self.path, rows_read + 1), &cause)
            };
            let mut readers = Vec::new();
            let mut values_in_group = 0i64;
            for &field in wanted {
                let open = || {
                    let chunk = group.column(self.fields[field].leaf);
                    values_in_group = values_in_group.saturating_add(chunk.num_values());
                    ColumnReader::open(&self.file, chunk, &self.fields[field])
                };
                readers.push((
                    field,
                    catch_panic(open).map_err(|cause| failure(rows_read, field, cause))?,
                ));
            }
            let batch_rows =
                (BATCH_VALUES / (values_in_group / group.num_rows().max(1)).max(1)).max(1) as u64;
            let mut rows_left = group.num_rows() as u64;
            loop {
                let mut batch = producer.spare();
                batch.rows = batch_rows.min(rows_left) as usize;
                batch.columns.resize_with(self.fields.len(), ColumnBatch::default);
                for (field, reader) in &mut readers {
                    // Asking for a row past the end shows that the column has no more.
                    let read = || match reader
                        .read(batch.rows.max(1), &mut batch.columns[*field])?
                    {
                        rows if rows == batch.rows => Ok(()),
                        _ => Err(malformed("it has another number of rows than the footer says")),
                    };
                    catch_panic(read).map_err(|cause| failure(rows_read, *field, cause))?;
                }
                if batch.rows == 0 {
                    break;
                }
                rows_left -= batch.rows as u64;
                rows_read += batch.rows as u64;
                if !producer.send(batch) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

/// The rows of a Parquet file, which a background thread decodes.
pub(super) struct ParquetRows {
    path: PathBuf,
    batches: Prefetcher<RowBatch>,
    /// The fields that are decoded.
    decoded_fields: Vec<usize>,
    /// The current row's index in its batch.
    row: usize,
    rows_read: u64,
}

impl RowValues for ParquetRows {
    #[inline(always)]
    fn value(&self, field: usize) -> Value<'_> {
        self.batches.chunk.columns[field].value(self.row)
    }

    #[inline]
    fn item(&self, field: usize, index: usize) -> Value<'_> {
        self.batches.chunk.columns[field].item(self.row, index)
    }
}

impl TableRows for ParquetRows {
    fn row(&self) -> &impl RowValues {
        self
    }

    #[inline]
    fn advance(&mut self) -> Result<NextRow> {
        self.row += 1;
        if self.row >= self.batches.chunk.rows {
            if !self.batches.advance()? {
                return Ok(NextRow::End);
            }
            self.row = 0;
        }
        self.rows_read += 1;
        let is_empty = self.decoded_fields.iter().all(|&field| self.value(field) == Value::Null);
        Ok(if is_empty { NextRow::Empty } else { NextRow::Row })
    }

    fn location(&self) -> Location {
        Location::line(&self.path, self.rows_read)
    }
}

fn read_footer(file: &File) -> ParquetResult<ParquetMetaData> {
    // Statistics are not needed, and some writers put other things in their place.
    let options = ParquetMetaDataOptions::new()
        .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .with_encoding_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .with_size_stats_policy(ParquetStatisticsPolicy::SkipAll);
    let metadata =
        ParquetMetaDataReader::new().with_metadata_options(Some(options)).parse_and_finish(file)?;
    let mut groups = metadata.row_groups().iter();
    let rows = groups.try_fold(0, |sum: i64, group| {
        sum.checked_add(group.num_rows()).filter(|_| group.num_rows() >= 0)
    });
    // Some writers leave the total at 0, and other readers go by the row groups.
    if rows.is_none_or(|rows| ![rows, 0].contains(&metadata.file_metadata().num_rows())) {
        return Err(malformed("its counts of rows disagree"));
    }
    if metadata.file_metadata().schema_descr().num_columns() > MAX_COLUMNS {
        return Err(malformed(format!("it has more than {MAX_COLUMNS} columns")));
    }
    Ok(metadata)
}

/// Whether the file has encrypted columns and a plain footer. Such a file has a signature of 28
/// bytes after the footer, which itself ends in a zero. Eight more bytes end every Parquet file.
fn has_signed_footer(file: &File) -> bool {
    let mut end = [0; 1 + 28 + 8];
    let start =
        file.metadata().ok().and_then(|metadata| metadata.len().checked_sub(end.len() as u64));
    start.is_some_and(|start| file.read_exact_at(&mut end, start).is_ok())
        && end[0] == 0
        && end[28] != 0
}

fn malformed(why: impl Into<String>) -> ParquetError {
    ParquetError::General(why.into())
}

fn unreadable(location: Location, cause: &str) -> Error {
    let cause = cause.replace("Parquet error: ", "");
    location.refuse(format!(
        "the Parquet file is damaged, or of a kind that cannot be read ({cause:.200}); fetch or write it again"
    ))
}
