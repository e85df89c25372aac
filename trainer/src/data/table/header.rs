//! Finds the header of a table whose columns are not yet known.

use super::head::Head;
use super::tally::{Tally, is_word};
use crate::data::request::DataSpec;
use crate::data::row::Row;
use crate::data::values::Selector;
use crate::error::Result;

const TWO_HEADERS: &str = "this row and the one above both look like headers, as with a title, units or a \
                           header of two rows; leave one row of names above the data";

/// The header's place among the rows, if there is one.
pub(super) fn find(
    head: &Head,
    width: usize,
    spec: &DataSpec,
    expects_bad_lines: bool,
) -> Result<Option<usize>> {
    if head.dialect.is_none() {
        return Ok(Some(0));
    }
    let below = |index| Below::new(head, index, width, expects_bad_lines);
    let found = match head.has_header {
        Some(false) => None,
        Some(true) => head.header_candidates().next_back(),
        None => head.header_candidates().rev().find(|&index| {
            is_named_by_user(&head.rows[index], spec)
                || below(index).is_headed_by(&head.rows[index])
        }),
    };
    let Some(index) = found else { return Ok(None) };

    if !expects_bad_lines
        && let Some(next) = head.rows.get(index + 1).filter(|next| next.len() == width)
    {
        let (words, numeric) = below(index + 1).words_above_numbers(next);
        if words > 1 && words * 2 >= numeric {
            return Err(head.place(index + 1).refuse(TWO_HEADERS));
        }
    }
    Ok(Some(index))
}

fn is_named_by_user(row: &Row, spec: &DataSpec) -> bool {
    let lists =
        [&spec.categorical, &spec.sequences, &spec.ignore].into_iter().chain(spec.groups.values());
    let selectors = lists.flatten().chain(&spec.label).chain(&spec.weight);
    let mut names = selectors
        .map(Selector::text)
        .filter(|name| !name.is_empty() && name.parse::<usize>().is_err());
    names.any(|name| row.fields().any(|text| text.eq_ignore_ascii_case(name.as_bytes())))
}

/// The rows below a possible header.
struct Below<'a> {
    rows: Vec<&'a Row>,
    numeric: Vec<usize>,
    /// How many columns hold anything.
    filled: usize,
}

impl<'a> Below<'a> {
    fn new(head: &'a Head, header: usize, width: usize, expects_bad_lines: bool) -> Self {
        let rows: Vec<&Row> = head.body(header + 1, width).collect();
        let tallies: Vec<Tally> =
            (0..width).map(|field| rows.iter().map(|row| row.field(field)).collect()).collect();
        Self {
            numeric: (0..width)
                .filter(|&field| tallies[field].is_numeric(expects_bad_lines))
                .collect(),
            filled: tallies.iter().filter(|tally| tally.values() > 0).count(),
            rows,
        }
    }

    /// How many numeric columns have a word in `row`, and how many there are.
    fn words_above_numbers(&self, row: &Row) -> (usize, usize) {
        (
            self.numeric.iter().filter(|&&field| is_word(row.field(field))).count(),
            self.numeric.len(),
        )
    }

    fn is_headed_by(&self, row: &Row) -> bool {
        // What pandas writes for columns that have no names.
        let counts_up = row.len() > 3
            && row.fields().enumerate().all(|(index, text)| text == index.to_string().as_bytes());
        // A copy of the row says nothing, since files may have been joined with their headers.
        let others: Vec<_> = self.rows.iter().filter(|other| other.raw != row.raw).collect();
        let recurs = |&field: &usize| {
            !row.field(field).is_empty()
                && others.iter().any(|other| other.field(field) == row.field(field))
        };
        let recurring = || (0..row.len()).filter(recurs).count();
        // A bad value does not make a header of a row that is otherwise like those below it.
        row.filled() * 2 > self.filled
            && match self.words_above_numbers(row) {
                _ if counts_up => true,
                (_, 0) | (1, 2) => recurring() == 0,
                (words, numeric) => words * 2 >= numeric && recurring() < 2,
            }
    }
}
