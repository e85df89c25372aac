//! Decides whether a row of a delimited file is its header.

use std::collections::HashMap;

use super::head::Head;
use super::placement::known_header;
use super::{FileColumns, Structure};
use crate::data::names;
use crate::data::request::{DataRequest, DataSpec};
use crate::data::row::Row;
use crate::data::schema::{MAX_COLUMNS, Schema};
use crate::data::settings::Selector;
use crate::data::text::TextFormat;
use crate::data::value::number::is_word;
use crate::error::Result;

const TWO_HEADERS: &str = "this row and the one above both look like headers, as with a title, units or a \
                           header of two rows; leave one row of names above the data";
const MAY_BE_HEADER: &str = "this row may be a header, or may be data; say which with --header true or \
                             --header false";
/// A row of words is a header if rows of data are this unlikely to hold only values of their own.
const HEADER_ODDS: f64 = 0.01;
/// With fewer rows than this below it, any value that repeats among them is evidence enough.
const FEW_ROWS: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Header,
    Data,
    Unsure,
}

/// The columns of a file, or `None` if it has no rows.
pub(super) fn columns(
    head: &Head,
    request: &DataRequest,
    known: Option<&Schema>,
) -> Result<Option<FileColumns>> {
    let Some(first) = head.rows.front() else { return Ok(None) };
    let width = match head.width(0) {
        Some(width @ 2..=MAX_COLUMNS) => width,
        Some(2..) => {
            let problem =
                format!("the table has more than {MAX_COLUMNS} columns; use LibSVM's format");
            return Err(head.place(0).refuse(problem));
        }
        _ => return Err(head.place(0).refuse(first.fault.unwrap_or_else(|| one_field(head)))),
    };
    let index = match known {
        Some(known) => known_header(head, &known.columns),
        // A header alone cannot be judged. Another file may name it.
        None if head.rows.len() == 1 && find(head, width, request).is_err() => return Ok(None),
        None => find(head, width, request)?,
    };
    let names: Vec<Option<String>> = match index.map(|index| &head.rows[index]) {
        Some(header) if header.len() <= MAX_COLUMNS => {
            header.fields().map(|name| Some(String::from_utf8_lossy(name).into_owned())).collect()
        }
        _ => vec![None; width],
    };
    let structures = vec![Structure::Scalar; names.len()];
    Ok(Some(FileColumns { names, structures, place: head.place(index.unwrap_or(0)) }))
}

/// It advises spaces as the delimiter only if they would make a table of the file.
fn one_field(head: &Head) -> &'static str {
    let words = |row: &Row| {
        row.field(0).split(|&byte| byte == b' ').filter(|word| !word.is_empty()).count()
    };
    let first = words(&head.rows[0]);
    let is_table = |row: &Row| words(row) == first && !row.field(0).contains(&b':');
    if first > 1 && head.format != TextFormat::Aligned && head.rows.iter().all(is_table) {
        "the line has only one field; if spaces separate the columns, pass --delimiter space"
    } else {
        "the line has only one field, and is in no format that can be read; a table needs at least \
         two columns, separated by commas, tabs, semicolons or bars"
    }
}

/// The index of the header among the rows, if there is one.
fn find(head: &Head, width: usize, request: &DataRequest) -> Result<Option<usize>> {
    let spec = request.merged();
    let verdict = |index: usize| match is_named_by_user(&head.rows[index], &spec) {
        true => Verdict::Header,
        false => judge(head, index, width),
    };
    let index = match head.has_header {
        Some(false) => return Ok(None),
        Some(true) => head.header_candidates().next_back(),
        None => head.header_candidates().rfind(|&index| verdict(index) == Verdict::Header),
    };
    let Some(index) = index else {
        return match head.header_candidates().rfind(|&index| verdict(index) == Verdict::Unsure) {
            Some(index) => Err(head.place(index).refuse(MAY_BE_HEADER)),
            None => Ok(None),
        };
    };
    if !request.options.skip_bad_lines
        && let Some(next) = head.rows.get(index + 1).filter(|next| next.len() == width)
    {
        let numeric = numeric_fields(head, index + 2, width);
        let words = numeric.iter().filter(|&&field| is_word(next.field(field))).count();
        if words > 1 && words * 2 >= numeric.len() {
            return Err(head.place(index + 1).refuse(TWO_HEADERS));
        }
    }
    Ok(Some(index))
}

fn is_named_by_user(row: &Row, spec: &DataSpec) -> bool {
    let lists = [&spec.numeric, &spec.categorical, &spec.sequences, &spec.ignore];
    let selectors = lists.into_iter().chain(spec.groups.values()).flatten();
    let mut names = (selectors.chain(&spec.label).chain(&spec.weight))
        .map(Selector::text)
        .filter(|name| !name.is_empty() && name.parse::<usize>().is_err());
    names.any(|name| row.fields().any(|text| text.eq_ignore_ascii_case(name.as_bytes())))
}

fn numeric_fields(head: &Head, start: usize, width: usize) -> Vec<usize> {
    (0..width).filter(|&field| head.is_numeric(start, width, field)).collect()
}

/// Compares a row with the rows below it.
pub(super) fn judge(head: &Head, index: usize, width: usize) -> Verdict {
    let row = &head.rows[index];
    // A copy of the row says nothing, since files may have been joined with their headers.
    let below: Vec<&Row> =
        head.body(index + 1, width).filter(|other| other.raw != row.raw).collect();
    let used = (0..width).filter(|&field| below.iter().any(|other| !other.field(field).is_empty()));
    if row.filled() * 2 <= used.count() {
        return Verdict::Data;
    }
    let filled: Vec<usize> = (0..row.len()).filter(|&field| !row.field(field).is_empty()).collect();
    let recurs = |field: usize| below.iter().any(|other| other.field(field) == row.field(field));
    let recurring = filled.iter().filter(|&&field| recurs(field)).count();
    let has_usual_name = filled.iter().any(|&field| {
        !recurs(field) && names::is_usual(&String::from_utf8_lossy(row.field(field)).to_lowercase())
    });

    // pandas numbers the columns that have no names.
    if row.len() > 1
        && row.fields().enumerate().all(|(field, text)| text == field.to_string().as_bytes())
    {
        return match (row.len() > 3, recurring == row.len()) {
            (true, false) => Verdict::Header,
            (false, true) => Verdict::Data,
            _ => Verdict::Unsure,
        };
    }
    let numeric = numeric_fields(head, index + 1, width);
    let words = numeric.iter().filter(|&&field| is_word(row.field(field))).count();
    match (words, numeric.len()) {
        (_, 0) => judge_words(row, &below, &filled, recurring, has_usual_name),
        (0, _) if has_usual_name => Verdict::Unsure,
        (0, _) => Verdict::Data,
        _ if has_usual_name => Verdict::Header,
        // A bad value does not make a header of a row that is otherwise like those below it.
        _ if recurring >= 2 => Verdict::Data,
        (1, 2) if recurring == 1 => Verdict::Data,
        (words, numeric) if words * 2 >= numeric => Verdict::Header,
        _ => Verdict::Unsure,
    }
}

/// For a table that has no numeric column.
fn judge_words(
    row: &Row,
    below: &[&Row],
    filled: &[usize],
    recurring: usize,
    has_usual_name: bool,
) -> Verdict {
    let has_digit = |text: &[u8]| text.iter().any(u8::is_ascii_digit);
    let is_most = |field: usize, fits: &dyn Fn(&[u8]) -> bool| {
        below.iter().filter(|other| fits(other.field(field))).count() * 2 >= below.len()
    };
    // As u17 is like u3, and one hash is like another.
    let is_like_its_column = |field: usize| {
        let text = row.field(field);
        let letters = |text: &[u8]| {
            text.iter().copied().filter(|byte| !byte.is_ascii_digit()).collect::<Vec<_>>()
        };
        let is_alike = |other: &[u8]| {
            letters(other) == letters(text) || (text.len() >= 6 && other.len() == text.len())
        };
        has_digit(text) && is_most(field, &is_alike)
    };
    let alike = filled.iter().filter(|&&field| is_like_its_column(field)).count();
    let is_word_above_codes = |&field: &usize| {
        !below.is_empty() && !has_digit(row.field(field)) && is_most(field, &has_digit)
    };
    // The share of a column's values that occur once estimates the chance that the next one is new.
    let novelty = |&field: &usize| {
        let mut counts = HashMap::<&[u8], usize>::new();
        below.iter().for_each(|other| *counts.entry(other.field(field)).or_default() += 1);
        counts.values().filter(|&&count| count == 1).count() as f64 / below.len() as f64
    };
    let odds: f64 = filled.iter().map(novelty).product();
    match recurring {
        0 if has_usual_name || filled.iter().all(is_word_above_codes) => Verdict::Header,
        1 if has_usual_name => Verdict::Unsure,
        1.. => Verdict::Data,
        0 if alike * 2 >= filled.len() => Verdict::Data,
        0 if odds <= HEADER_ODDS || (below.len() < FEW_ROWS && odds < 1.0) => Verdict::Header,
        0 => Verdict::Unsure,
    }
}
