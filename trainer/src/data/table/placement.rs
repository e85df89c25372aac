//! Finds known columns in one file: by their names in any order, or else by their positions.

use std::ops::Range;

use super::header::{HeaderVerdict, judge, known_header, names_in};
use super::preview::FilePreview;
use crate::data::context::{Purpose, ReadContext};
use crate::data::schema::{Column, Label, Role, Schema, fields_by_name};
use crate::error::Result;
use crate::option_names::{HEADER, UNWEIGHTED, WEIGHT};

/// For each column, the field of the file that holds it, if any does.
pub(super) type FieldMap = Vec<Option<usize>>;

/// Where a schema's columns are in a delimited file.
pub(super) struct Placement {
    /// How many rows come before the data.
    pub start: usize,
    /// How many fields each row has.
    pub width: usize,
    pub fields: FieldMap,
    /// Fields at the end of a row that belong to no column, as left by a delimiter after the last
    /// value.
    pub trailing_fields: Range<usize>,
}

impl Placement {
    pub fn find(preview: &FilePreview, schema: &Schema, context: &ReadContext) -> Result<Self> {
        let declared =
            || preview.header_candidates().next_back().filter(|_| preview.has_header == Some(true));
        let Some(index) = known_header(preview, &schema.columns).or_else(declared) else {
            check_has_no_header(preview, schema, context)?;
            return Self::in_order(preview, 0, schema, context.purpose);
        };
        let header = &preview.rows[index];
        let fields = by_name(&names_in(header), schema, context)
            .map_err(|problem| preview.location(index).refuse(problem))?;
        let used_fields = fields
            .iter()
            .flatten()
            .fold(header.used_len(), |used_fields, field| used_fields.max(field + 1));
        // The header and the rows need not agree on a delimiter at the end.
        let is_padded = |width: usize| {
            let mut rows = preview.body(index + 1, width);
            width == used_fields
                || (width > used_fields && rows.all(|row| row.used_len() <= used_fields))
        };
        let width =
            preview.width(index + 1).filter(|&width| is_padded(width)).unwrap_or(header.len());
        Ok(Self { start: index + 1, width, fields, trailing_fields: used_fields..width })
    }

    /// Places the columns by position. Where the label and the weight are optional, the number of
    /// fields shows whether the file has them.
    fn in_order(
        preview: &FilePreview,
        start: usize,
        schema: &Schema,
        purpose: Purpose,
    ) -> Result<Self> {
        let columns = &schema.columns;
        let without_roles = |absent: &[Role]| {
            let fields = by_position(schema, purpose, absent);
            let used_fields = fields.iter().flatten().count();
            Self { start, width: used_fields, fields, trailing_fields: used_fields..used_fields }
        };
        let with_all_columns = without_roles(&[]);
        let width = preview.width(start).unwrap_or(with_all_columns.width);
        let padded =
            |unpadded: Self| Self { width, trailing_fields: unpadded.width..width, ..unpadded };
        if width > with_all_columns.width {
            let (fitting_rows, wider_rows): (Vec<_>, Vec<_>) = preview
                .body(start, width)
                .partition(|row| row.used_len() <= with_all_columns.width);
            return Ok(if fitting_rows.len() > wider_rows.len() {
                padded(with_all_columns)
            } else {
                with_all_columns
            });
        }
        let absent_role_sets: &[&[Role]] = match purpose {
            Purpose::Training => return Ok(with_all_columns),
            Purpose::Testing | Purpose::Evaluation => &[&[], &[Role::Weight]],
            Purpose::Prediction => {
                &[&[], &[Role::Label], &[Role::Weight], &[Role::Label, Role::Weight]]
            }
        };
        let ends_in_delimiter = preview.body(start, width).all(|row| row.used_len() < width);
        let mut candidates =
            absent_role_sets.iter().map(|absent| without_roles(absent)).filter(|unpadded| {
                unpadded.width == width || (ends_in_delimiter && unpadded.width + 1 == width)
            });
        let Some(first) = candidates.next() else {
            let may_lack_label = [&[Role::Label][..], &[Role::Label, Role::Weight]]
                .into_iter()
                .any(|absent| without_roles(absent).width == width);
            if purpose == Purpose::Evaluation && may_lack_label {
                return Err(preview.location(start).refuse(format!(
                    "with no header, {width} fields are too few to hold the label too; give the \
                     file the columns of the training data"
                )));
            }
            return Ok(with_all_columns);
        };
        let moves_an_input = |other: Self| {
            let pairs = first.fields.iter().zip(other.fields).zip(columns);
            pairs.into_iter().any(|((one, other), column)| {
                *one != other && (column.role.is_feature() || purpose != Purpose::Prediction)
            })
        };
        if preview.rows.len() > start && candidates.any(moves_an_input) {
            return Err(preview.location(start).refuse(format!(
                "with no header, {width} fields do not tell whether the label or the weight is among \
                 them; give the file a header, or leave out the columns that are not needed and any \
                 delimiter at the end of a line"
            )));
        }
        let lacks_weight = |(field, column): (&Option<usize>, &Column)| {
            field.is_none()
                && column.role == Role::Weight
                && !column.is_unread
                && !column.is_dropped
        };
        if purpose == Purpose::Evaluation && first.fields.iter().zip(columns).any(lacks_weight) {
            return Err(preview.location(start).refuse(format!(
                "with no header, {width} fields are too few to hold the sample weights that \
                 training had; add them, or pass {UNWEIGHTED}"
            )));
        }
        Ok(padded(first))
    }
}

/// Refuses a file that names none of the columns, unless its fields can be taken in order.
fn check_has_no_header(
    preview: &FilePreview,
    schema: &Schema,
    context: &ReadContext,
) -> Result<()> {
    let Some(width) = preview.width(0) else { return Ok(()) };
    if schema.needs_header && context.spec.columns.is_empty() {
        return Err(preview.location(0).refuse(
            "the model has been trained on tables with different columns, so it finds them only by \
             name; give the file a header",
        ));
    }
    // If a number or a label is read, an unknown header fails to parse and is a bad line. Otherwise
    // the header could be scored as data, so it is looked for here.
    let has_numbers = schema
        .columns
        .iter()
        .any(|column| column.numbers() > 0 && !column.is_dropped && !column.is_unread);
    let could_be_scored = context.purpose != Purpose::Training && !has_numbers;
    if !could_be_scored || preview.has_header == Some(false) {
        return Ok(());
    }
    let first_name = schema
        .fields()
        .filter(|(_, column)| !column.is_unread)
        .find_map(|(index, column)| column.known_name().map(|_| column.title(index)));
    let problem = match (judge(preview, 0, width), first_name) {
        (HeaderVerdict::Data, _) => return Ok(()),
        (HeaderVerdict::Header, Some(title)) => {
            format!("the header lacks column {title}; add or rename it")
        }
        (HeaderVerdict::Unsure, Some(title)) => format!(
            "this row may be a header, and then it lacks column {title}; add or rename that, or if \
             the row is data, pass {HEADER} false"
        ),
        (_, None) => format!(
            "this row may be a header, and the training data had none; remove it, or if it \
             is data, pass {HEADER} false"
        ),
    };
    Err(preview.location(0).refuse(problem))
}

/// Places a schema's columns in a file whose columns have these names.
pub(super) fn by_name(
    names: &[String],
    schema: &Schema,
    context: &ReadContext,
) -> Result<FieldMap, String> {
    let (columns, purpose) = (&schema.columns, context.purpose);
    let fields = fields_by_name(names, columns);
    let is_needed = |column: &Column| {
        if column.is_dropped || (column.is_late && purpose == Purpose::Training) {
            return false;
        }
        match column.role {
            Role::Ignored => false,
            Role::Weight => {
                matches!(purpose, Purpose::Training | Purpose::Evaluation) && !column.is_unread
            }
            Role::Label => purpose != Purpose::Prediction && schema.target != Label::Positive,
            Role::Number | Role::Category | Role::Sequence => !column.is_unread,
        }
    };
    let Some(missing_column) =
        (0..columns.len()).find(|&index| fields[index].is_none() && is_needed(&columns[index]))
    else {
        return Ok(fields);
    };
    // The header's names are disregarded if the model knows no names, or has its own in the model
    // file.
    let has_declared_names = !context.spec.columns.is_empty() && context.spec.header == Some(true);
    let in_order = by_position(schema, purpose, &[]);
    let used_fields = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    if (has_declared_names || columns.iter().all(|column| column.name.is_none()))
        && in_order.iter().flatten().count() == used_fields
        && fields.iter().zip(&in_order).all(|(named, placed)| named.is_none() || named == placed)
    {
        return Ok(in_order);
    }
    let column = &columns[missing_column];
    if purpose == Purpose::Evaluation && column.role == Role::Weight {
        return Err(format!(
            "the header lacks column {}, which held the sample weights in training; name their \
             column with {WEIGHT}, or pass {UNWEIGHTED}",
            column.title(missing_column)
        ));
    }
    let is_label = purpose == Purpose::Evaluation && column.role == Role::Label;
    Err(format!(
        "the header lacks column {}{}; add or rename it",
        column.title(missing_column),
        if is_label { ", which holds the labels" } else { "" }
    ))
}

/// The fields of a file that has the training table's columns in order, except those of the
/// `absent` roles.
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
