//! Decides whether a row of a delimited file is its header.

use std::collections::HashMap;

use super::preview::FilePreview;
use super::rows::FileColumns;
use crate::data::names;
use crate::data::request::{DataRequest, DataSpec};
use crate::data::schema::{Column, MAX_COLUMNS, Schema, fields_by_name};
use crate::data::settings::Selector;
use crate::data::text::TextFormat;
use crate::data::text::row::Row;
use crate::data::value::Structure;
use crate::data::value::number::is_word;
use crate::error::Result;
use crate::option_names::{DELIMITER, HEADER};

const TWO_HEADERS_MESSAGE: &str = "this row and the one above both look like headers, as with a title, units or a \
                           header of two rows; leave one row of names above the data";
/// A row of words is a header if a row of data is at most this likely to have a new value in every
/// field.
const MAX_CHANCE_OF_DATA_ROW: f64 = 0.01;
/// With fewer rows than this below a row of words, any value that repeats among those rows is
/// enough to make the row of words a header.
const FEW_ROWS: usize = 20;

/// Whether a row looks like a header or like data.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum HeaderVerdict {
    Header,
    Data,
    Unsure,
}

/// The columns of a file, or `None` if it has no rows.
pub(super) fn columns(
    preview: &FilePreview,
    request: &DataRequest,
    known: Option<&Schema>,
) -> Result<Option<FileColumns>> {
    let Some(first) = preview.rows.front() else { return Ok(None) };
    let width = match preview.width(0) {
        Some(width @ 2..=MAX_COLUMNS) => width,
        Some(2..) => {
            let problem =
                format!("the table has more than {MAX_COLUMNS} columns; use LibSVM's format");
            return Err(preview.location(0).refuse(problem));
        }
        _ => {
            let problem = first
                .error
                .map_or_else(|| one_field_message(preview), |problem| problem.to_string());
            return Err(preview.location(0).refuse(problem));
        }
    };
    let index = match known {
        Some(known) => known_header(preview, &known.columns),
        // A file of only a header cannot be judged, but another file may name the columns.
        None if preview.rows.len() == 1 && find_header(preview, width, request).is_err() => {
            return Ok(None);
        }
        None => find_header(preview, width, request)?,
    };
    let names: Vec<Option<String>> = match index.map(|index| &preview.rows[index]) {
        Some(header) if header.len() <= MAX_COLUMNS => {
            header.fields().map(|name| Some(String::from_utf8_lossy(name).into_owned())).collect()
        }
        _ => vec![None; width],
    };
    let structures = vec![Structure::Scalar; names.len()];
    Ok(Some(FileColumns { names, structures, location: preview.location(index.unwrap_or(0)) }))
}

/// The refusal for a file with one field a line. It advises spaces as the delimiter only if they
/// would make the file a table.
fn one_field_message(preview: &FilePreview) -> String {
    let words = |row: &Row| {
        row.field(0).split(|&byte| byte == b' ').filter(|word| !word.is_empty()).count()
    };
    let first = words(&preview.rows[0]);
    let is_table = |row: &Row| words(row) == first && !row.field(0).contains(&b':');
    if first > 1 && preview.format != TextFormat::Aligned && preview.rows.iter().all(is_table) {
        format!(
            "the line has only one field; if spaces separate the columns, pass {DELIMITER} space"
        )
    } else {
        "the line has only one field, and is in no format that can be read; a table needs at least \
         two columns, separated by commas, tabs, semicolons or bars"
            .to_owned()
    }
}

/// The index of the header among the rows, if there is one.
fn find_header(
    preview: &FilePreview,
    width: usize,
    request: &DataRequest,
) -> Result<Option<usize>> {
    let spec = request.merged();
    let verdict = |index: usize| {
        if is_named_by_user(&preview.rows[index], &spec) {
            HeaderVerdict::Header
        } else {
            judge(preview, index, width)
        }
    };
    let index = match preview.has_header {
        Some(false) => return Ok(None),
        Some(true) => preview.header_candidates().next_back(),
        None => preview.header_candidates().rfind(|&index| verdict(index) == HeaderVerdict::Header),
    };
    let Some(index) = index else {
        return match preview
            .header_candidates()
            .rfind(|&index| verdict(index) == HeaderVerdict::Unsure)
        {
            Some(index) => Err(preview.location(index).refuse(format!(
                "this row may be a header, or may be data; say which with {HEADER} true or \
                 {HEADER} false"
            ))),
            None => Ok(None),
        };
    };
    if !request.options.skip_bad_lines
        && let Some(next) = preview.rows.get(index + 1).filter(|next| next.len() == width)
    {
        let numeric = numeric_fields(preview, index + 2, width);
        let words = numeric.iter().filter(|&&field| is_word(next.field(field))).count();
        if words > 1 && words * 2 >= numeric.len() {
            return Err(preview.location(index + 1).refuse(TWO_HEADERS_MESSAGE));
        }
    }
    Ok(Some(index))
}

pub(super) fn names_in(header: &Row) -> Vec<String> {
    header.fields().map(|name| String::from_utf8_lossy(name).into_owned()).collect()
}

/// Finds the row that names `columns`, or some of them, and returns its index.
pub(super) fn known_header(preview: &FilePreview, columns: &[Column]) -> Option<usize> {
    let named =
        || columns.iter().filter(|column| column.known_name().is_some() && !column.is_dropped);
    let inputs = named().filter(|column| column.role.is_feature()).count();
    // For a row that could be the header, returns how many columns the row names, and its index.
    let matches = |index: usize| {
        let row = &preview.rows[index];
        let fields = fields_by_name(&names_in(row), columns);
        let found: Vec<(usize, &Column)> = (fields.into_iter().zip(columns))
            .filter_map(|(field, column)| column.known_name().and(field).zip(Some(column)))
            .collect();
        let found_inputs = found.iter().filter(|(_, column)| column.role.is_feature()).count();
        let is_complete = found.len() == named().count() || (inputs > 1 && found_inputs == inputs);
        // A value may happen to equal its column's name, but then it tends to recur.
        let is_name = |&(field, _): &(usize, &Column)| {
            let mut below =
                preview.rows.iter().skip(index + 1).filter(|other| other.raw != row.raw);
            is_word(row.field(field)) && !below.any(|other| other.field(field) == row.field(field))
        };
        let is_header = match preview.has_header {
            Some(false) => is_complete && found.iter().any(is_name),
            _ => is_complete || found.iter().any(is_name),
        };
        (is_header && !found.is_empty()).then_some((found.len(), index))
    };
    preview.header_candidates().filter_map(matches).max().map(|(_, index)| index)
}

/// Whether the row holds a name that one of the user's settings gives to a column.
fn is_named_by_user(row: &Row, spec: &DataSpec) -> bool {
    let lists = [&spec.numeric, &spec.categorical, &spec.sequences, &spec.ignore];
    let selectors = lists.into_iter().chain(spec.groups.values()).flatten();
    let mut names = (selectors.chain(&spec.label).chain(&spec.weight))
        .map(Selector::text)
        .filter(|name| !name.is_empty() && name.parse::<usize>().is_err());
    names.any(|name| row.fields().any(|text| text.eq_ignore_ascii_case(name.as_bytes())))
}

fn numeric_fields(preview: &FilePreview, start: usize, width: usize) -> Vec<usize> {
    (0..width).filter(|&field| preview.is_numeric(start, width, field)).collect()
}

/// Decides whether the row at `index` is a header, by comparing it with the rows below it.
pub(super) fn judge(preview: &FilePreview, index: usize, width: usize) -> HeaderVerdict {
    let row = &preview.rows[index];
    // Copies of the row are ignored, since files may have been joined with their headers.
    let below: Vec<&Row> =
        preview.body(index + 1, width).filter(|other| other.raw != row.raw).collect();
    let used_fields =
        (0..width).filter(|&field| below.iter().any(|other| !other.field(field).is_empty()));
    if row.non_empty_count() * 2 <= used_fields.count() {
        return HeaderVerdict::Data;
    }
    let non_empty: Vec<usize> =
        (0..row.len()).filter(|&field| !row.field(field).is_empty()).collect();
    let recurs = |field: usize| below.iter().any(|other| other.field(field) == row.field(field));
    let recurring = non_empty.iter().filter(|&&field| recurs(field)).count();
    let has_typical_name = non_empty.iter().any(|&field| {
        !recurs(field)
            && names::is_typical_column_name(
                &String::from_utf8_lossy(row.field(field)).to_lowercase(),
            )
    });

    // pandas numbers the columns that have no names.
    if row.len() > 1
        && row.fields().enumerate().all(|(field, text)| text == field.to_string().as_bytes())
    {
        return match (row.len() > 3, recurring == row.len()) {
            (true, false) => HeaderVerdict::Header,
            (false, true) => HeaderVerdict::Data,
            _ => HeaderVerdict::Unsure,
        };
    }
    let numeric = numeric_fields(preview, index + 1, width);
    let words = numeric.iter().filter(|&&field| is_word(row.field(field))).count();
    if numeric.is_empty() {
        return judge_words(row, &below, &non_empty, recurring, has_typical_name);
    }
    // A bad value does not make a header of a row that is otherwise like the rows below it.
    let is_like_data = recurring >= 2 || (words == 1 && numeric.len() == 2 && recurring == 1);
    if words == 0 {
        if has_typical_name { HeaderVerdict::Unsure } else { HeaderVerdict::Data }
    } else if has_typical_name {
        HeaderVerdict::Header
    } else if is_like_data {
        HeaderVerdict::Data
    } else if words * 2 >= numeric.len() {
        HeaderVerdict::Header
    } else {
        HeaderVerdict::Unsure
    }
}

/// Judges a row of a table that has no numeric column. `recurring` of its `non_empty` fields have a
/// value that occurs again below.
fn judge_words(
    row: &Row,
    below: &[&Row],
    non_empty: &[usize],
    recurring: usize,
    has_typical_name: bool,
) -> HeaderVerdict {
    let has_digit = |text: &[u8]| text.iter().any(u8::is_ascii_digit);
    let holds_for_most_rows = |field: usize, fits: &dyn Fn(&[u8]) -> bool| {
        below.iter().filter(|other| fits(other.field(field))).count() * 2 >= below.len()
    };
    // A value resembles its column as u17 resembles u3, or as one hash resembles another.
    let is_like_its_column = |field: usize| {
        let text = row.field(field);
        let letters = |text: &[u8]| {
            text.iter().copied().filter(|byte| !byte.is_ascii_digit()).collect::<Vec<_>>()
        };
        let is_alike = |other: &[u8]| {
            letters(other) == letters(text) || (text.len() >= 6 && other.len() == text.len())
        };
        has_digit(text) && holds_for_most_rows(field, &is_alike)
    };
    let alike = non_empty.iter().filter(|&&field| is_like_its_column(field)).count();
    let is_word_above_codes = |&field: &usize| {
        !below.is_empty() && !has_digit(row.field(field)) && holds_for_most_rows(field, &has_digit)
    };
    // The share of a column's values that occur once estimates the chance that the next one is new.
    let chance_of_new_value = |&field: &usize| {
        let mut counts = HashMap::<&[u8], usize>::new();
        for other in below {
            *counts.entry(other.field(field)).or_default() += 1;
        }
        counts.values().filter(|&&count| count == 1).count() as f64 / below.len() as f64
    };
    let chance_all_new: f64 = non_empty.iter().map(chance_of_new_value).product();
    match recurring {
        0 if has_typical_name || non_empty.iter().all(is_word_above_codes) => HeaderVerdict::Header,
        1 if has_typical_name => HeaderVerdict::Unsure,
        1.. => HeaderVerdict::Data,
        0 if alike * 2 >= non_empty.len() => HeaderVerdict::Data,
        0 if chance_all_new <= MAX_CHANCE_OF_DATA_ROW
            || (below.len() < FEW_ROWS && chance_all_new < 1.0) =>
        {
            HeaderVerdict::Header
        }
        0 => HeaderVerdict::Unsure,
    }
}
