//! Recognises the layout of Criteo's click logs, whose categories can look like numbers.

use super::tally::is_word;
use crate::data::number::Cell;
use crate::data::row::Row;
use crate::data::schema::Role;

const INTEGERS: usize = 13;
const CATEGORIES: usize = 26;
pub(super) const WIDTH: usize = 1 + INTEGERS + CATEGORIES;

/// Whether most rows are a label, 13 numbers and 26 categories of eight hexadecimal digits.
pub(super) fn is_layout_of<'a>(rows: impl Iterator<Item = &'a Row> + Clone) -> bool {
    let fits = |row: &&Row| {
        let is_field = |(index, text): (usize, &[u8])| match role(index) {
            _ if index == 0 => matches!(Cell::plain(text), Cell::Number(0.0 | 1.0)),
            _ if text.is_empty() => true,
            Role::Number => !is_word(text),
            _ => text.len() == 8 && text.iter().all(u8::is_ascii_hexdigit),
        };
        row.len() >= WIDTH
            && (2 + INTEGERS..=WIDTH).contains(&row.used_len())
            && row.fields().enumerate().all(is_field)
    };
    rows.clone().filter(fits).count() * 2 > rows.count()
}

pub(super) fn role(index: usize) -> Role {
    if index <= INTEGERS { Role::Number } else { Role::Category }
}

/// The names that Criteo's documents use.
pub(super) fn names() -> Vec<String> {
    let numbered = |letter: char, count| (1..=count).map(move |number| format!("{letter}{number}"));
    ["label".to_owned()]
        .into_iter()
        .chain(numbered('i', INTEGERS))
        .chain(numbered('c', CATEGORIES))
        .collect()
}
