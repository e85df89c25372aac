//! The rows of a CSV or TSV file.

use std::ops::Range;
use std::path::PathBuf;

use super::header::names_in;
use super::placement::Placement;
use super::plan::{ReadPlan, kept_fields};
use super::preview::FilePreview;
use super::rows::{ChunkRows, NextRow, TableRows};
use crate::data::context::ReadContext;
use crate::data::normalise::unquoted;
use crate::data::record::RowError;
use crate::data::schema::{Role, ValueType};
use crate::data::text::UNCLOSED_QUOTE_MESSAGE;
use crate::data::text::row::{Row, RowChunk};
use crate::data::value::number::is_word;
use crate::data::value::{RowValues, Value};
use crate::error::{Location, Result, quoted};

/// The data rows of one chunk of a CSV or TSV file, checked for their width and for a repeated
/// header.
#[derive(Clone)]
pub(super) struct DelimitedRows {
    chunk: RowChunk,
    path: PathBuf,
    shape: RowShape,
    /// The fields past the last column, which must be empty.
    trailing_fields: Range<usize>,
    /// Set while the current row is held back: how many empty rows must still be reported before
    /// it.
    pending_empty_rows: Option<u64>,
}

/// Tells the rows of data from rows of another width and from repeated headers.
#[derive(Clone)]
struct RowShape {
    width: usize,
    /// The fields that hold named columns, and their names.
    names: Vec<(usize, String)>,
}

impl DelimitedRows {
    /// Works out how to read the file, and leaves `preview` at the first row of data. The chunk
    /// starts empty.
    pub fn open(preview: &mut FilePreview, context: &ReadContext) -> Result<(Self, ReadPlan)> {
        let schema = context.schema;
        let Placement { start, width, fields, trailing_fields } =
            Placement::find(preview, schema, context)?;
        let names: Vec<(usize, String)> = (fields.iter().zip(&schema.columns))
            .filter_map(|(field, column)| Some(((*field)?, column.known_name()?.to_owned())))
            .collect();
        let header = match start.checked_sub(1) {
            Some(index) => names_in(&preview.rows[index]),
            None => {
                let mut header = vec![String::new(); width];
                for (field, name) in &names {
                    header[*field].clone_from(name);
                }
                header
            }
        };
        let kept =
            kept_fields(&header, context).map_err(|problem| preview.location(0).refuse(problem))?;

        let is_numeric = |role| matches!(role, Role::Number | Role::Label | Role::Weight);
        let numeric = fields
            .iter()
            .zip(&schema.columns)
            .filter(|(_, column)| is_numeric(column.role) || column.value_type == ValueType::Time);
        let mut numeric: Vec<usize> = numeric.filter_map(|(field, _)| *field).collect();
        let weights = kept.iter().zip(context.kept).filter(|(_, column)| column.is_weight());
        numeric.extend(weights.map(|(field, _)| field));
        let mut plan = ReadPlan::new(fields, kept);
        plan.locale = preview.locale(start, width, &numeric, schema.has_thousands_points)?;
        plan.category_notations = (plan.fields.iter().zip(&schema.columns))
            .filter_map(|(field, column)| field.filter(|_| column.fractions.is_some()))
            .filter_map(|field| Some((field, preview.notation_of(start, width, field)?)))
            .collect();
        let has_words =
            |&field: &usize| preview.body(start, width).any(|row| is_word(row.field(field)));
        plan.kept_with_words = plan.kept.iter().copied().filter(has_words).collect();
        if start > 1 {
            plan.header_below_title = Some(preview.location(start - 1));
        }

        let has_word = names.iter().any(|(_, name)| is_word(name.as_bytes()));
        let shape = RowShape { width, names: if has_word { names } else { Vec::new() } };
        if let Some(profile) = context.profile {
            let profile = profile.borrow();
            let fields = Placement::find(preview, &profile.table, context)?.fields;
            plan.profiled = profile.without_left_out(fields);
            let numeric: Vec<usize> =
                (0..width).filter(|&field| preview.is_numeric(start, width, field)).collect();
            plan.profile_locale = preview.locale(start, width, &numeric, false)?;
        }
        preview.skip(start);
        let (chunk, path) = (RowChunk::default(), preview.path.clone());
        Ok((Self { chunk, path, shape, trailing_fields, pending_empty_rows: None }, plan))
    }
}

impl RowShape {
    /// Whether the row is a usable row of data.
    #[inline]
    fn fits(&self, row: &Row) -> bool {
        row.error.is_none() && row.len() == self.width && !self.is_header(row)
    }

    /// Whether the row repeats the header, as happens when files are joined with `cat`.
    #[inline]
    fn is_header(&self, row: &Row) -> bool {
        let has_name = |(field, name): &(usize, String)| {
            row.field(*field).eq_ignore_ascii_case(name.as_bytes())
        };
        !self.names.is_empty() && self.names.iter().all(has_name)
    }
}

impl RowValues for Row {
    #[inline(always)]
    fn value(&self, field: usize) -> Value<'_> {
        Value::Text(self.field(field))
    }

    fn item(&self, _: usize, _: usize) -> Value<'_> {
        unreachable!("a field of text is never a list")
    }

    fn original(&self, field: usize) -> Value<'_> {
        Value::Text(
            self.original
                .as_ref()
                .map_or(self.field(field), |original| unquoted(original.get(field))),
        )
    }
}

impl ChunkRows for DelimitedRows {
    fn chunk(&mut self) -> &mut RowChunk {
        &mut self.chunk
    }
}

impl TableRows for DelimitedRows {
    #[inline]
    fn row(&self) -> &impl RowValues {
        self.chunk.row()
    }

    #[inline]
    fn advance(&mut self) -> Result<NextRow> {
        let empty_rows = match self.pending_empty_rows.take() {
            Some(remaining) => remaining,
            None if self.chunk.advance() => {
                // In a table of one column, a blank line is how a missing value is written.
                let skipped_before = self.chunk.row().skipped_before;
                skipped_before.empty_rows
                    + if self.shape.width == 1 { skipped_before.blank_lines } else { 0 }
            }
            None => return Ok(NextRow::End),
        };
        let row = self.chunk.row();
        Ok(if empty_rows > 0 {
            self.pending_empty_rows = Some(empty_rows - 1);
            NextRow::Empty
        } else if self.shape.fits(row) {
            NextRow::Row
        } else if let Some(error) = row.error {
            NextRow::Bad(error.to_string().into())
        } else if row.len() == 0 {
            NextRow::End
        } else if self.shape.is_header(row) {
            NextRow::Bad("the header is repeated here; remove the line".to_owned().into())
        } else {
            NextRow::Bad(wrong_width(row, self.shape.width))
        })
    }

    #[inline]
    fn check(&self) -> Result<(), RowError> {
        let row = self.chunk.row();
        match self.trailing_fields.clone().find(|&field| !row.field(field).is_empty()) {
            None => Ok(()),
            Some(field) => Err(RowError::BadLine(format!(
                "field {} is past the last column, but it holds {}; remove the value, or give \
                 every file that column",
                field + 1,
                quoted(row.field(field))
            ))),
        }
    }

    fn location(&self) -> Location {
        Location::line(&self.path, self.chunk.row().line)
    }
}

/// The error for a row that does not have the `expected` number of fields.
fn wrong_width(row: &Row, expected: usize) -> RowError {
    // A field with a line break suggests an open quote, which may have swallowed any number of good
    // lines.
    if row.fields().any(|field| field.contains(&b'\n')) {
        return RowError::Fatal(UNCLOSED_QUOTE_MESSAGE.to_owned());
    }
    let remedy = if row.len() > expected {
        "put quotes, with no space before them, around a value that holds the delimiter, or if that \
         is a tab, take it out; with a saved model, give the columns that it was trained on"
    } else {
        "give every line of every file the same columns"
    };
    RowError::BadLine(format!(
        "the line has {} field(s), but the table has {expected}; {remedy}; and remove any note or total \
         around the table",
        row.len()
    ))
}
