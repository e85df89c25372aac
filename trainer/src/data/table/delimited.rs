//! The rows of a CSV or TSV file.

use std::ops::Range;

use super::head::Head;
use super::placement::{FieldMap, Placement, names_in};
use super::reader::{Plan, WeightFilter, kept_fields};
use super::{RowValues, Step, TableRows};
use crate::data::infer::SharedProfile;
use crate::data::reading::Reading;
use crate::data::record::Fault;
use crate::data::row::{Row, RowCursor, Rows, unquoted};
use crate::data::schema::{Role, Type};
use crate::data::text::UNCLOSED;
use crate::data::value::number::is_word;
use crate::data::value::{Locale, Value};
use crate::error::{Location, Result, quoted};

pub(super) struct DelimitedRows {
    rows: RowCursor,
    shape: RowShape,
    blanks: Range<usize>,
    /// If the current row has not been given yet, the empty rows that still come before it.
    empty_rows_first: Option<u64>,
}

/// What a row of data must be like.
#[derive(Clone)]
struct RowShape {
    width: usize,
    /// The fields that hold named columns, and their names.
    names: Vec<(usize, String)>,
}

/// Profiles the values on the thread that splits the rows, which has time to spare.
struct ProfiledRows {
    rows: Head,
    shape: RowShape,
    weight_filter: Option<WeightFilter>,
    profile: SharedProfile,
    fields: FieldMap,
    locale: Locale,
}

impl Rows for ProfiledRows {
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
    pub fn open(mut head: Head, reading: &Reading) -> Result<(Self, Plan)> {
        let schema = reading.schema;
        let Placement { start, width, fields, blanks } = Placement::find(&head, schema, reading)?;
        let names: Vec<(usize, String)> = (fields.iter().zip(&schema.columns))
            .filter_map(|(field, column)| Some(((*field)?, column.known_name()?.to_owned())))
            .collect();
        let header = match start.checked_sub(1) {
            Some(index) => names_in(&head.rows[index]),
            None => {
                let mut header = vec![String::new(); width];
                names.iter().for_each(|(field, name)| header[*field].clone_from(name));
                header
            }
        };
        let kept =
            kept_fields(&header, reading).map_err(|problem| head.place(0).refuse(problem))?;

        let is_numeric = |role| matches!(role, Role::Number | Role::Label | Role::Weight);
        let numeric = fields
            .iter()
            .zip(&schema.columns)
            .filter(|(_, column)| is_numeric(column.role) || column.value_type == Type::Time);
        let numeric: Vec<usize> = numeric.filter_map(|(field, _)| *field).collect();
        let mut plan = Plan::new(fields, kept);
        plan.locale = head.locale(start, width, &numeric)?;
        if start > 1 {
            plan.title_ends_at = Some(head.place(start - 1));
        }

        let has_word = names.iter().any(|(_, name)| is_word(name.as_bytes()));
        let shape = RowShape { width, names: if has_word { names } else { Vec::new() } };
        let path = head.path.clone();
        let rows = match reading.profile.cloned() {
            Some(profile) => {
                let fields = Placement::find(&head, &profile.lock().table, reading)?.fields;
                let fields = profile.lock().without_left_out(fields);
                let numeric: Vec<usize> =
                    (0..width).filter(|&field| head.is_numeric(start, width, field)).collect();
                let locale = head.locale(start, width, &numeric)?;
                let (shape, weight_filter) = (shape.clone(), plan.weight_filter(reading));
                RowCursor::new(
                    &path,
                    ProfiledRows {
                        rows: head.starting_at(start),
                        shape,
                        weight_filter,
                        profile,
                        fields,
                        locale,
                    },
                )
            }
            None => RowCursor::new(&path, head.starting_at(start)),
        };
        Ok((Self { rows: rows?, shape, blanks, empty_rows_first: None }, plan))
    }
}

impl RowShape {
    #[inline]
    fn fits(&self, row: &Row) -> bool {
        row.fault.is_none() && row.len() == self.width && !self.is_header(row)
    }

    /// As when files were joined with `cat`.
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
    fn advance(&mut self) -> Result<Step> {
        let empty_rows = match self.empty_rows_first.take() {
            Some(left) => left,
            None if self.rows.advance()? => {
                // In a table of one column, a blank line is how a missing value is written.
                let gap = self.rows.row().gap;
                gap.empty_rows + if self.shape.width == 1 { gap.blank_lines } else { 0 }
            }
            None => return Ok(Step::End),
        };
        let row = self.rows.row();
        Ok(if empty_rows > 0 {
            self.empty_rows_first = Some(empty_rows - 1);
            Step::Empty
        } else if self.shape.fits(row) {
            Step::Row
        } else if let Some(fault) = row.fault {
            Step::Bad(fault.to_owned().into())
        } else if row.len() == 0 {
            Step::End
        } else if self.shape.is_header(row) {
            Step::Bad("the header is repeated here; remove the line".to_owned().into())
        } else {
            Step::Bad(wrong_width(row, self.shape.width))
        })
    }

    #[inline]
    fn check(&self) -> Result<(), Fault> {
        let row = self.rows.row();
        match self.blanks.clone().find(|&field| !row.field(field).is_empty()) {
            None => Ok(()),
            Some(field) => Err(Fault::Line(format!(
                "field {} is past the last column, but it holds {}; remove the value, or give \
                 every file that column",
                field + 1,
                quoted(row.field(field))
            ))),
        }
    }

    fn place(&self) -> Location {
        self.rows.place()
    }
}

fn wrong_width(row: &Row, expected: usize) -> Fault {
    // It may have swallowed any number of good lines.
    if row.fields().any(|field| field.contains(&b'\n')) {
        return Fault::File(UNCLOSED.to_owned());
    }
    let remedy = if row.len() > expected {
        "put quotes, with no space before them, around a value that holds the delimiter, or if that \
         is a tab, take it out; with a saved model, give the columns that it was trained on"
    } else {
        "give every line of every file the same columns"
    };
    Fault::Line(format!(
        "the line has {} field(s), but the table has {expected}; {remedy}; and remove any note or total \
         around the table",
        row.len()
    ))
}
