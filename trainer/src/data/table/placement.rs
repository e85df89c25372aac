//! Finds known columns in one file: by its header in any order, or else in their own order.

use std::collections::{HashMap, HashSet};

use super::head::Head;
use super::tally::is_word;
use crate::data::reading::Purpose;
use crate::data::row::Row;
use crate::data::schema::{Column, Role};
use crate::error::{OneLine, Result, listed, quoted};

pub(super) struct Placement {
    /// How many rows come before the data.
    pub start: usize,
    /// How many fields each row has.
    pub width: usize,
    /// For each column, the field that holds it, if any does.
    pub fields: Vec<Option<usize>>,
    /// Fields at the end that are no column, as from a delimiter after the last value.
    pub blanks: std::ops::Range<usize>,
}

impl Placement {
    pub fn find(head: &Head, columns: &[Column], purpose: Purpose) -> Result<Self> {
        let may_lack = |column: &Column| match column.role {
            Role::Ignored | Role::Blank => true,
            Role::Weight => purpose != Purpose::Training,
            Role::Label => purpose == Purpose::Prediction,
            Role::Number | Role::Category | Role::Sequence => false,
        };
        let needed = columns.iter().filter(|column| !may_lack(column)).count();
        let header = head.header_candidates().rev().find_map(|index| {
            let fields = fields_by_name(&head.rows[index], columns);
            let found = fields
                .iter()
                .zip(columns)
                .filter(|(field, column)| field.is_some() && !may_lack(column));
            // No row of data has a word for a number, let alone that column's name.
            let names_a_number = found.clone().any(|(_, column)| {
                column.role == Role::Number
                    && column.name.as_ref().is_some_and(|name| is_word(name.as_bytes()))
            });
            (names_a_number || found.count() * 2 > needed).then_some((index, fields))
        });
        let (index, fields) = match (header, head.has_header) {
            (Some(header), _) => header,
            (None, Some(true)) if !head.rows.is_empty() => {
                let index = head.header_candidates().next_back().unwrap_or(0);
                (index, fields_by_name(&head.rows[index], columns))
            }
            (None, _) => return Self::in_order(head, 0, columns, purpose),
        };

        let header = &head.rows[index];
        let lacking = (0..columns.len())
            .find(|&column| fields[column].is_none() && !may_lack(&columns[column]));
        let Some(lacking) = lacking else {
            if purpose == Purpose::Training {
                warn_of_unused(head, index, &fields);
            }
            let used =
                fields.iter().flatten().fold(header.used_len(), |used, field| used.max(field + 1));
            // The header and the rows need not agree on a delimiter at the end.
            let is_padded = |width: usize| {
                let mut rows = head.body(index + 1, width);
                width == used || (width > used && rows.all(|row| row.used_len() <= used))
            };
            let width =
                head.width(index + 1).filter(|&width| is_padded(width)).unwrap_or(header.len());
            return Ok(Self { start: index + 1, width, fields, blanks: used..width });
        };
        // The model file may give other names to columns whose header the user vouches for.
        let is_renamed = head.has_header == Some(true)
            && header.used_len() == columns.len()
            && (head.dialect.is_some() || columns.iter().all(|column| column.name.is_none()))
            && fields
                .iter()
                .enumerate()
                .all(|(column, field)| field.is_none_or(|field| field == column));
        if is_renamed {
            return Self::in_order(head, index + 1, columns, purpose);
        }
        let title = columns[lacking].title(lacking);
        Err(head.place(index).refuse(format!("the header lacks column {title}; add or rename it")))
    }

    /// The number of fields tells whether the label and the weight are there, where they need not be.
    fn in_order(head: &Head, start: usize, columns: &[Column], purpose: Purpose) -> Result<Self> {
        let width = head.width(start).unwrap_or(columns.len());
        let without = |absent: &[Role]| {
            let mut fields = 0..;
            let place =
                |column: &Column| if absent.contains(&column.role) { None } else { fields.next() };
            let fields: Vec<_> = columns.iter().map(place).collect();
            let used = fields.iter().flatten().count();
            Self { start, width: used, fields, blanks: used..used }
        };
        let padded = |bare: Self| Self { width, blanks: bare.width..width, ..bare };
        let all = without(&[]);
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

fn warn_of_unused(head: &Head, header: usize, fields: &[Option<usize>]) {
    let (row, used) = (&head.rows[header], fields.iter().flatten().collect::<HashSet<_>>());
    let unused =
        (0..row.len()).filter(|field| !used.contains(field) && !row.field(*field).is_empty());
    let names: Vec<_> = unused.map(|field| quoted(row.field(field))).collect();
    if !names.is_empty() {
        let (place, names) = (head.place(header), OneLine(listed(names)));
        tracing::warn!(
            "{place}: leaving out {names}, which the first file or the starting model lacks"
        );
    }
}

/// For each column, the field of `header` that has its name: exactly, or else in another case.
fn fields_by_name(header: &Row, columns: &[Column]) -> Vec<Option<usize>> {
    let mut fields = vec![None; columns.len()];
    let mut is_claimed = vec![false; header.len()];
    for spelling in [str::to_owned, str::to_lowercase] {
        let mut unclaimed = HashMap::<_, Vec<usize>>::new();
        for field in (0..header.len()).rev().filter(|&field| !is_claimed[field]) {
            unclaimed
                .entry(spelling(&String::from_utf8_lossy(header.field(field))))
                .or_default()
                .push(field);
        }
        for (field, column) in fields.iter_mut().zip(columns).filter(|(field, _)| field.is_none()) {
            *field =
                column.name.as_ref().and_then(|name| unclaimed.get_mut(&spelling(name))?.pop());
            field.inspect(|&field| is_claimed[field] = true);
        }
    }
    fields
}
