//! Gives the rows of a Parquet file as text, so that they mean just what they would in CSV.
//!
//! It holds one page and one dictionary of each column at a time.

mod column;
mod pages;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parquet::basic::{ConvertedType, LogicalType, Repetition, Type as Physical};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::schema::types::{ColumnDescriptor, SchemaDescriptor, Type, TypePtr};

use self::column::Column;
use self::pages::Budget;
use super::head::Form;
use crate::data::guard::guarded;
use crate::data::row::{MAX_ROW_BYTES, Row, Rows, normalised};
use crate::data::schema::MAX_COLUMNS;
use crate::error::{Error, Place, Result};

/// Where pandas keeps its row numbers.
const PANDAS_INDEX: &str = "__index_level_0__";
const TOO_LONG: &str = "the row is longer than the limit of 4 MiB; shorten or remove it";

/// A column at the top of the file's schema.
struct Field {
    name: String,
    form: Form,
    /// Its place among the file's stored columns.
    leaf: usize,
}

pub(super) struct ParquetRows {
    path: PathBuf,
    file: Arc<File>,
    metadata: ParquetMetaData,
    fields: Vec<Field>,
    next_group: usize,
    /// Of the open row group, one for each field. A nested one is not read.
    columns: Vec<Option<Box<dyn Column>>>,
    rows_left: i64,
    rows_read: u64,
    text: Vec<u8>,
}

impl ParquetRows {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::unreadable(path))?;
        let metadata = guarded(|| read_footer(&file))
            .map_err(|cause| unreadable(Place::file(path), &cause))?;
        Ok(Self {
            path: path.to_owned(),
            file: Arc::new(file),
            fields: fields(metadata.file_metadata().schema_descr()),
            metadata,
            next_group: 0,
            columns: Vec::new(),
            rows_left: 0,
            rows_read: 0,
            text: Vec::new(),
        })
    }

    pub fn header(&self) -> Row {
        Row { raw: self.fields.iter().map(|field| &field.name).collect(), ..Row::default() }
    }

    pub fn forms(&self) -> Vec<Form> {
        self.fields.iter().map(|field| field.form).collect()
    }

    fn read_unguarded(&mut self, row: &mut Row) -> ParquetResult<bool> {
        while self.rows_left == 0 {
            for mut column in self.columns.drain(..).flatten() {
                if column.write_next(&mut self.text, 0)? {
                    return Err(malformed("a column has more rows than the footer says"));
                }
            }
            if self.next_group == self.metadata.num_row_groups() {
                return Ok(false);
            }
            self.open_group()?;
        }
        row.raw.clear();
        for column in &mut self.columns {
            self.text.clear();
            let room = (MAX_ROW_BYTES + 1).saturating_sub(row.bytes());
            if let Some(column) = column
                && !column.write_next(&mut self.text, room)?
            {
                return Err(malformed("a column has fewer rows than the footer says"));
            }
            row.raw.push_field(&self.text);
        }
        self.rows_left -= 1;
        self.rows_read += 1;
        row.line = self.rows_read;
        row.fault = (row.bytes() > MAX_ROW_BYTES).then_some(TOO_LONG);
        Ok(true)
    }

    fn open_group(&mut self) -> ParquetResult<()> {
        let (group, budget) = (self.metadata.row_group(self.next_group), Budget::default());
        self.next_group += 1;
        self.rows_left = group.num_rows();
        for field in &self.fields {
            let open = || column::open(&self.file, group.column(field.leaf), field.form, &budget);
            self.columns.push((field.form != Form::Nested).then(open).transpose()?);
        }
        Ok(())
    }
}

impl Rows for ParquetRows {
    fn read(&mut self, row: &mut Row) -> Result<bool> {
        guarded(|| self.read_unguarded(row))
            .map_err(|cause| unreadable(Place::line(&self.path, self.rows_read + 1), &cause))
    }
}

fn read_footer(file: &File) -> ParquetResult<ParquetMetaData> {
    let metadata = ParquetMetaDataReader::new().parse_and_finish(file)?;
    let mut groups = metadata.row_groups().iter();
    let rows = groups.try_fold(0, |sum: i64, group| {
        sum.checked_add(group.num_rows()).filter(|_| group.num_rows() >= 0)
    });
    if rows != Some(metadata.file_metadata().num_rows()) {
        return Err(malformed("its counts of rows disagree"));
    } else if metadata.file_metadata().schema_descr().num_columns() > MAX_COLUMNS {
        return Err(malformed(format!("it has more than {MAX_COLUMNS} columns")));
    }
    Ok(metadata)
}

fn malformed(why: impl Into<String>) -> ParquetError {
    ParquetError::General(why.into())
}

fn unreadable(place: Place, cause: &str) -> Error {
    let cause = cause.trim_start_matches("Parquet error: ");
    place.refuse(format!(
        "the Parquet file is damaged, or of a kind that cannot be read ({cause:.200}); fetch or write it again"
    ))
}

fn fields(schema: &SchemaDescriptor) -> Vec<Field> {
    let leaves: Vec<usize> = (0..schema.num_columns()).collect();
    let by_root =
        leaves.chunk_by(|&a, &b| schema.get_column_root_idx(a) == schema.get_column_root_idx(b));
    let field = |leaves: &[usize]| {
        let (leaf, root) = (leaves[0], schema.get_column_root(leaves[0]));
        let form = if leaves.len() == 1 { form(root, &schema.column(leaf)) } else { Form::Nested };
        Field { name: normalised(root.name().as_bytes()).into_owned(), form, leaf }
    };
    by_root.map(field).filter(|field| field.name != PANDAS_INDEX).collect()
}

fn form(root: &Type, leaf: &ColumnDescriptor) -> Form {
    let info = root.get_basic_info();
    let is_list = match children(root) {
        [] => info.has_repetition() && info.repetition() == Repetition::REPEATED,
        [items] => {
            info.converted_type() == ConvertedType::LIST
                && matches!(children(items), [] | [_])
                && children(items).iter().all(|item| item.is_primitive())
        }
        _ => false,
    };
    // A vector's numbers would make poor keys.
    let has_fractions = matches!(leaf.physical_type(), Physical::FLOAT | Physical::DOUBLE)
        || leaf.logical_type_ref() == Some(&LogicalType::Float16);
    match leaf.max_rep_level() {
        0 if root.is_primitive() => Form::Value,
        1 if is_list && !has_fractions => Form::List,
        _ => Form::Nested,
    }
}

fn children(node: &Type) -> &[TypePtr] {
    if node.is_group() { node.get_fields() } else { &[] }
}
