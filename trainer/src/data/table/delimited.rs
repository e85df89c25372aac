//! The rows of a CSV or TSV file.

use std::ops::Range;

use super::header::names_in;
use super::placement::{FieldMap, Placement};
use super::plan::{ReadPlan, WeightFilter, kept_fields};
use super::preview::FilePreview;
use super::rows::{NextRow, TableRows};
use crate::data::context::ReadContext;
use crate::data::normalise::unquoted;
use crate::data::profile::SharedProfile;
use crate::data::record::RowError;
use crate::data::schema::{Role, ValueType};
use crate::data::text::UNCLOSED_QUOTE_MESSAGE;
use crate::data::text::row::{Row, RowCursor, RowSource};
use crate::data::value::number::is_word;
use crate::data::value::{Locale, RowValues, Value};
use crate::error::{Location, Result, quoted};

/// The data rows of a CSV or TSV file, checked for their width and for a repeated header.
pub(super) struct DelimitedRows {
    rows: RowCursor,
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

/// Profiles the values on the thread that splits the rows, which has time to spare.
struct ProfiledRows {
    rows: FilePreview,
    shape: RowShape,
    weight_filter: Option<WeightFilter>,
    profile: SharedProfile,
    fields: FieldMap,
    locale: Locale,
}

impl RowSource for ProfiledRows {
    fn read(&mut self, row: &mut Row) -> Result<bool> {
        let has_row = self.rows.read(row)?;
        if has_row
            && self.shape.fits(row)
            && !self.weight_filter.is_some_and(|filter| filter.drops(row))
        {
            self.profile.lock().add(row, &self.fields, self.locale);
        }
        Ok(has_row)
    }
}

impl DelimitedRows {
    pub fn open(mut preview: FilePreview, context: &ReadContext) -> Result<(Self, ReadPlan)> {
        let schema = context.schema;
        let Placement { start, width, fields, trailing_fields } =
            Placement::find(&preview, schema, context)?;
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
        let numeric: Vec<usize> = numeric.filter_map(|(field, _)| *field).collect();
        let mut plan = ReadPlan::new(fields, kept);
        plan.locale = preview.locale(start, width, &numeric)?;
        if start > 1 {
            plan.header_below_title = Some(preview.location(start - 1));
        }

        let has_word = names.iter().any(|(_, name)| is_word(name.as_bytes()));
        let shape = RowShape { width, names: if has_word { names } else { Vec::new() } };
        let path = preview.path.clone();
        let rows = match context.profile.cloned() {
            Some(profile) => {
                let fields = Placement::find(&preview, &profile.lock().table, context)?.fields;
                let fields = profile.lock().without_left_out(fields);
                let numeric: Vec<usize> =
                    (0..width).filter(|&field| preview.is_numeric(start, width, field)).collect();
                let locale = preview.locale(start, width, &numeric)?;
                let (shape, weight_filter) = (shape.clone(), plan.weight_filter(context));
                RowCursor::new(
                    &path,
                    ProfiledRows {
                        rows: preview.starting_at(start),
                        shape,
                        weight_filter,
                        profile,
                        fields,
                        locale,
                    },
                )
            }
            None => RowCursor::new(&path, preview.starting_at(start)),
        };
        Ok((Self { rows: rows?, shape, trailing_fields, pending_empty_rows: None }, plan))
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

impl TableRows for DelimitedRows {
    #[inline]
    fn row(&self) -> &impl RowValues {
        self.rows.row()
    }

    #[inline]
    fn advance(&mut self) -> Result<NextRow> {
        let empty_rows = match self.pending_empty_rows.take() {
            Some(remaining) => remaining,
            None if self.rows.advance()? => {
                // In a table of one column, a blank line is how a missing value is written.
                let skipped_before = self.rows.row().skipped_before;
                skipped_before.empty_rows
                    + if self.shape.width == 1 { skipped_before.blank_lines } else { 0 }
            }
            None => return Ok(NextRow::End),
        };
        let row = self.rows.row();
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
        let row = self.rows.row();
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
        self.rows.location()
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
