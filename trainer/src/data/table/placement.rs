//! Finds known columns in one file: by their names in any order, or else by their positions.

use std::collections::HashMap;
use std::ops::Range;

use super::head::Head;
use super::header::{Verdict, judge};
use crate::data::reading::{Purpose, Reading};
use crate::data::row::Row;
use crate::data::schema::{Column, Label, Role, Schema};
use crate::data::value::number::is_word;
use crate::error::Result;

/// For each column, the field of the file that holds it, if any does.
pub(super) type FieldMap = Vec<Option<usize>>;

/// Where a schema's columns are in a delimited file.
pub(super) struct Placement {
    /// How many rows come before the data.
    pub start: usize,
    /// How many fields each row has.
    pub width: usize,
    pub fields: FieldMap,
    /// Fields at the end that are no column, as from a delimiter after the last value.
    pub blanks: Range<usize>,
}

impl Placement {
    pub fn find(head: &Head, schema: &Schema, reading: &Reading) -> Result<Self> {
        let declared =
            || head.header_candidates().next_back().filter(|_| head.has_header == Some(true));
        let Some(index) = known_header(head, &schema.columns).or_else(declared) else {
            check_has_no_header(head, schema, reading)?;
            return Self::in_order(head, 0, schema, reading.purpose);
        };
        let header = &head.rows[index];
        let fields = by_name(&names_in(header), schema, reading)
            .map_err(|problem| head.place(index).refuse(problem))?;
        let used =
            fields.iter().flatten().fold(header.used_len(), |used, field| used.max(field + 1));
        // The header and the rows need not agree on a delimiter at the end.
        let is_padded = |width: usize| {
            let mut rows = head.body(index + 1, width);
            width == used || (width > used && rows.all(|row| row.used_len() <= used))
        };
        let width = head.width(index + 1).filter(|&width| is_padded(width)).unwrap_or(header.len());
        Ok(Self { start: index + 1, width, fields, blanks: used..width })
    }

    /// The number of fields tells whether the label and the weight are there, where they need not be.
    fn in_order(head: &Head, start: usize, schema: &Schema, purpose: Purpose) -> Result<Self> {
        let columns = &schema.columns;
        let without = |absent: &[Role]| {
            let fields = by_position(schema, purpose, absent);
            let used = fields.iter().flatten().count();
            Self { start, width: used, fields, blanks: used..used }
        };
        let all = without(&[]);
        let width = head.width(start).unwrap_or(all.width);
        let padded = |bare: Self| Self { width, blanks: bare.width..width, ..bare };
        if width > all.width {
            let (short, others): (Vec<_>, Vec<_>) =
                head.body(start, width).partition(|row| row.used_len() <= all.width);
            return Ok(if short.len() > others.len() { padded(all) } else { all });
        }
        let may_lack: &[&[Role]] = match purpose {
            Purpose::Training => return Ok(all),
            Purpose::Testing => &[&[], &[Role::Weight]],
            Purpose::Prediction => {
                &[&[], &[Role::Label], &[Role::Weight], &[Role::Label, Role::Weight]]
            }
        };
        let ends_in_delimiter = head.body(start, width).all(|row| row.used_len() < width);
        let mut fitting = may_lack
            .iter()
            .map(|absent| without(absent))
            .filter(|bare| bare.width == width || (ends_in_delimiter && bare.width + 1 == width));
        let Some(first) = fitting.next() else { return Ok(all) };
        let moves_an_input = |other: Self| {
            let places = first.fields.iter().zip(other.fields).zip(columns);
            places.into_iter().any(|((one, other), column)| {
                *one != other && (column.role.is_feature() || purpose != Purpose::Prediction)
            })
        };
        if head.rows.len() > start && fitting.any(moves_an_input) {
            return Err(head.place(start).refuse(format!(
                "with no header, {width} fields do not tell whether the label or the weight is among \
                 them; give the file a header, or leave out the columns that are not needed and any \
                 delimiter at the end of a line"
            )));
        }
        Ok(padded(first))
    }
}

/// Refuses a file that names none of the columns, unless its fields can be taken in order.
fn check_has_no_header(head: &Head, schema: &Schema, reading: &Reading) -> Result<()> {
    let Some(width) = head.width(0) else { return Ok(()) };
    if schema.needs_header && reading.spec.columns.is_empty() {
        return Err(head.place(0).refuse(
            "the model has been trained on tables with different columns, so it finds them only by \
             name; give the file a header",
        ));
    }
    // Any other header fails as a number or a label, and so is a bad line.
    let has_numbers =
        schema.columns.iter().any(|column| column.numbers() > 0 && !column.is_dropped);
    let could_be_scored = reading.purpose != Purpose::Training && !has_numbers;
    if !could_be_scored || head.has_header == Some(false) {
        return Ok(());
    }
    let first_name = schema
        .fields()
        .find_map(|(index, column)| column.known_name().map(|_| column.title(index)));
    let problem = match (judge(head, 0, width), first_name) {
        (Verdict::Data, _) => return Ok(()),
        (Verdict::Header, Some(title)) => {
            format!("the header lacks column {title}; add or rename it")
        }
        (Verdict::Unsure, Some(title)) => format!(
            "this row may be a header, and then it lacks column {title}; add or rename that, or if \
             the row is data, pass --header false"
        ),
        (_, None) => {
            "this row may be a header, and the training data had none; remove it, or if it \
                      is data, pass --header false"
                .to_owned()
        }
    };
    Err(head.place(0).refuse(problem))
}

pub(super) fn names_in(header: &Row) -> Vec<String> {
    header.fields().map(|name| String::from_utf8_lossy(name).into_owned()).collect()
}

/// The index of the row that names these columns, or some of them.
pub(super) fn known_header(head: &Head, columns: &[Column]) -> Option<usize> {
    let named =
        || columns.iter().filter(|column| column.known_name().is_some() && !column.is_dropped);
    let inputs = named().filter(|column| column.role.is_feature()).count();
    let matches = |index: usize| {
        let row = &head.rows[index];
        let fields = fields_by_name(&names_in(row), columns);
        let found: Vec<(usize, &Column)> = (fields.into_iter().zip(columns))
            .filter_map(|(field, column)| column.known_name().and(field).zip(Some(column)))
            .collect();
        let found_inputs = found.iter().filter(|(_, column)| column.role.is_feature()).count();
        let is_complete = found.len() == named().count() || (inputs > 1 && found_inputs == inputs);
        // A value may happen to equal its column's name, but then it tends to recur.
        let is_name = |&(field, _): &(usize, &Column)| {
            let mut below = head.rows.iter().skip(index + 1).filter(|other| other.raw != row.raw);
            is_word(row.field(field)) && !below.any(|other| other.field(field) == row.field(field))
        };
        let is_header = match head.has_header {
            Some(false) => is_complete && found.iter().any(is_name),
            _ => is_complete || found.iter().any(is_name),
        };
        (is_header && !found.is_empty()).then_some((found.len(), index))
    };
    head.header_candidates().filter_map(matches).max().map(|(_, index)| index)
}

/// Places a schema's columns in a file whose columns have these names.
pub(super) fn by_name(
    names: &[String],
    schema: &Schema,
    reading: &Reading,
) -> Result<FieldMap, String> {
    let (columns, purpose) = (&schema.columns, reading.purpose);
    let fields = fields_by_name(names, columns);
    let is_needed = |column: &Column| match column.role {
        _ if column.is_dropped || (column.is_late && purpose == Purpose::Training) => false,
        Role::Ignored => false,
        Role::Weight => purpose == Purpose::Training,
        Role::Label => purpose != Purpose::Prediction && schema.target != Label::Positive,
        Role::Number | Role::Category | Role::Sequence => true,
    };
    let Some(lacking) =
        (0..columns.len()).find(|&index| fields[index].is_none() && is_needed(&columns[index]))
    else {
        return Ok(fields);
    };
    // A header's names count for nothing if the model knows none, or has its own in the model file.
    let has_own_names = !reading.spec.columns.is_empty() && reading.spec.header == Some(true);
    let in_order = by_position(schema, purpose, &[]);
    let used = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    if (has_own_names || columns.iter().all(|column| column.name.is_none()))
        && in_order.iter().flatten().count() == used
        && fields.iter().zip(&in_order).all(|(named, placed)| named.is_none() || named == placed)
    {
        return Ok(in_order);
    }
    Err(format!("the header lacks column {}; add or rename it", columns[lacking].title(lacking)))
}

/// The fields of a file that has the training table's columns, but for those of the `absent` roles.
fn by_position(schema: &Schema, purpose: Purpose, absent: &[Role]) -> FieldMap {
    let mut fields = vec![None; schema.columns.len()];
    let is_present = |&index: &usize| {
        let column = &schema.columns[index];
        !(absent.contains(&column.role) || (column.is_late && purpose == Purpose::Training))
    };
    for (field, index) in schema.table_order().into_iter().filter(is_present).enumerate() {
        fields[index] = Some(field);
    }
    fields
}

/// Matches names exactly, and then in any case. Columns of one name keep their order.
pub(in crate::data) fn fields_by_name(names: &[String], columns: &[Column]) -> Vec<Option<usize>> {
    let mut fields = vec![None; columns.len()];
    let mut is_claimed = vec![false; names.len()];
    for spelling in [str::to_owned, str::to_lowercase] {
        let mut unclaimed = HashMap::<_, Vec<usize>>::new();
        for field in (0..names.len()).rev().filter(|&field| !is_claimed[field]) {
            unclaimed.entry(spelling(&names[field])).or_default().push(field);
        }
        for (field, column) in fields.iter_mut().zip(columns) {
            if let (None, Some(name), false) = (*field, &column.name, column.is_dropped) {
                *field = unclaimed.get_mut(&spelling(name)).and_then(Vec::pop);
                field.inspect(|&field| is_claimed[field] = true);
            }
        }
    }
    fields
}
