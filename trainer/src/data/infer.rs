//! Works out the schema from the first rows of the training data: the format, whether there is a
//! header, which column is the label, and which of the others hold numbers.
//!
//! A column that is nearly all numbers counts as numeric, so that the reader refuses its stray word
//! instead of quietly turning every number into a category.

use std::path::PathBuf;

use super::cell::{Cell, is_formatted_number};
use super::dialect::Dialect;
use super::rows::{Row, Rows};
use super::schema::{Column, Role, Schema};
use super::table::wrong_width;
use crate::error::{Result, listed, quoted};

const MAX_COLUMNS: usize = 100_000;
const SAMPLE_ROWS: usize = 10_000;
const SAMPLE_BYTES: usize = 4 << 20;
/// Names that mark the label when the user names none, best first.
const LABEL_NAMES: [&str; 5] = ["label", "target", "class", "click", "y"];

const ONE_FIELD: &str = "the line has only one field; a table needs a label and at least one more \
                         column, separated by commas, tabs, semicolons or bars";
const TITLE: &str = "the next row looks like a header, so this is a title or the header has two \
                     rows; leave one row of names above the data";

/// What the user says about the columns, each by its name or its number from 1.
#[derive(Clone, Debug, Default)]
pub struct ColumnHints {
    /// The column to predict.
    pub label: Option<String>,
    /// Columns that hold categories, although they may look like numbers.
    pub categorical: Vec<String>,
}

pub(super) fn infer(files: &[PathBuf], hints: &ColumnHints) -> Result<Option<Schema>> {
    for (index, path) in files.iter().enumerate() {
        let mut rows = Rows::open(path, None)?;
        if !rows.advance()? {
            continue;
        }
        let place = rows.place();
        let schema = match rows.dialect() {
            Dialect::LibSvm => libsvm_schema(hints),
            Dialect::Table { .. } => Sample::read(rows, &files[index + 1..])?.schema(hints),
        };
        return schema.map(Some).map_err(|problem| place.refuse(problem));
    }
    Ok(None)
}

fn libsvm_schema(hints: &ColumnHints) -> Result<Schema, String> {
    if hints.label.as_ref().is_some_and(|label| label != "1") || !hints.categorical.is_empty() {
        return Err(
            "a LibSVM file has no columns to name; leave out --label and --categorical".to_owned()
        );
    }
    Ok(Schema::LibSvm)
}

struct Sample {
    /// Either the header or data.
    first: Row,
    rest: Vec<Row>,
    bytes: usize,
}

impl Sample {
    /// Takes the row on which `rows` stands and those after it, going on to later files if they are few.
    fn read(mut rows: Rows, later_files: &[PathBuf]) -> Result<Self> {
        let mut sample = Self { first: rows.row().clone(), rest: Vec::new(), bytes: 0 };
        if sample.first.len() > MAX_COLUMNS {
            let problem =
                format!("the table has more than {MAX_COLUMNS} columns; use LibSVM's format");
            return Err(rows.place().refuse(problem));
        }
        sample.extend(&mut rows)?;
        for path in later_files {
            if sample.is_full() {
                break;
            }
            let mut rows = Rows::open(path, None)?;
            if rows.advance()? && sample.lines_up_with(rows.row()) {
                sample.extend(&mut rows)?;
            }
        }
        Ok(sample)
    }

    fn is_full(&self) -> bool {
        self.rest.len() >= SAMPLE_ROWS || self.bytes >= SAMPLE_BYTES
    }

    fn extend(&mut self, rows: &mut Rows) -> Result<()> {
        while !self.is_full() && rows.advance()? {
            if rows.row().len() != self.first.len() {
                return Err(rows.place().refuse(wrong_width(rows.row().len(), self.first.len())));
            }
            self.bytes += rows.row().bytes();
            self.rest.push(rows.row().clone());
        }
        Ok(())
    }

    /// False for the first row of a file that has other columns, or ours in another order.
    fn lines_up_with(&self, row: &Row) -> bool {
        fn sorted(row: &Row) -> Vec<&[u8]> {
            let mut fields: Vec<_> = row.fields().collect();
            fields.sort_unstable();
            fields
        }
        row.len() == self.first.len()
            && (row.fields().eq(self.first.fields()) || sorted(row) != sorted(&self.first))
    }

    fn column(&self, index: usize) -> impl Iterator<Item = &[u8]> {
        self.rest.iter().map(move |row| row.field(index))
    }

    fn schema(&self, hints: &ColumnHints) -> Result<Schema, String> {
        if self.first.len() < 2 {
            return Err(ONE_FIELD.to_owned());
        }
        let mut tallies: Vec<Tally> =
            (0..self.first.len()).map(|index| self.column(index).collect()).collect();
        if self.has_title(&tallies) {
            return Err(TITLE.to_owned());
        }
        let has_header = self.has_header(&tallies, hints);
        if !has_header {
            tallies.iter_mut().zip(self.first.fields()).for_each(|(tally, text)| tally.add(text));
        }

        let mut columns: Vec<Column> = (self.first.fields().zip(&tallies).enumerate())
            .map(|(index, (first, tally))| Column {
                name: has_header.then(|| String::from_utf8_lossy(first).into_owned()),
                role: if first.is_empty() && self.column(index).all(<[u8]>::is_empty) {
                    Role::Blank
                } else if first.is_empty() && has_header && index == 0 {
                    Role::RowNumber
                } else if tally.is_numeric() {
                    Role::Number
                } else {
                    Role::Category
                },
            })
            .collect();

        let label = match &hints.label {
            Some(label) => find(&columns, label, "--label")?,
            None => default_label(&columns, &tallies),
        };
        let categorical =
            hints.categorical.iter().map(|name| find(&columns, name, "--categorical"));
        let categorical = categorical.collect::<Result<Vec<_>, _>>()?;
        for (index, (column, tally)) in columns.iter_mut().zip(&tallies).enumerate() {
            if index == label {
                column.role = Role::Label;
            } else if categorical.contains(&index) {
                column.role = Role::Category;
            } else if column.role == Role::Category && tally.numbers > tally.words + tally.ids {
                let (title, word) =
                    (column.title(index), self.column(index).find(|text| is_word(text)));
                tracing::warn!(
                    "column {title} is mostly numbers, but counts as categorical for values such as {}",
                    quoted(word.unwrap_or(self.first.field(index)))
                );
            }
        }
        Ok(Schema::Table { columns })
    }

    /// Whether the second row is a header, or part of one.
    fn has_title(&self, tallies: &[Tally]) -> bool {
        self.rest.first().is_some_and(|second| {
            let (words, numeric) = words_above_numbers(second, tallies);
            words > 1 && words * 2 >= numeric
        })
    }

    fn has_header(&self, tallies: &[Tally], hints: &ColumnHints) -> bool {
        let recurs = |index: usize| self.column(index).any(|text| text == self.first.field(index));

        let mut names = hints
            .label
            .iter()
            .chain(&hints.categorical)
            .filter(|name| name.parse::<usize>().is_err());
        let named_by_user =
            names.any(|name| self.first.fields().any(|text| text == name.as_bytes()));
        // What pandas writes for columns that have no names.
        let counts_up = self.first.len() > 3
            && (self.first.fields().enumerate())
                .all(|(index, text)| text == index.to_string().as_bytes());
        if named_by_user || counts_up {
            return true;
        }

        match words_above_numbers(&self.first, tallies) {
            (_, 0) => !(0..tallies.len())
                .any(|index| !self.first.field(index).is_empty() && recurs(index)),
            // One word among many numbers is more likely a bad value than a header.
            (words, numeric) => words * 2 >= numeric,
        }
    }
}

fn is_word(text: &[u8]) -> bool {
    Cell::of(text) == Cell::Word && !is_formatted_number(text)
}

/// How many numeric columns have a word in `row`, and how many there are.
fn words_above_numbers(row: &Row, tallies: &[Tally]) -> (usize, usize) {
    let numeric = || row.fields().zip(tallies).filter(|(_, tally)| tally.is_numeric());
    (numeric().filter(|(text, _)| is_word(text)).count(), numeric().count())
}

/// How often each kind of value occurs in a column.
#[derive(Default)]
struct Tally {
    numbers: usize,
    words: usize,
    /// Whole numbers with more digits than any measurement has.
    ids: usize,
}

impl Tally {
    fn add(&mut self, text: &[u8]) {
        match Cell::of(text) {
            Cell::Missing => {}
            Cell::Number(_) if text.len() > 15 && text.iter().all(u8::is_ascii_digit) => {
                self.ids += 1
            }
            Cell::Word if !is_formatted_number(text) => self.words += 1,
            Cell::Number(_) | Cell::Word => self.numbers += 1,
        }
    }

    fn is_empty(&self) -> bool {
        self.numbers + self.words + self.ids == 0
    }

    fn is_numeric(&self) -> bool {
        self.numbers > self.words + self.ids && are_strays(self.words as u64, self.numbers as u64)
    }
}

impl<'a> FromIterator<&'a [u8]> for Tally {
    fn from_iter<I: IntoIterator<Item = &'a [u8]>>(values: I) -> Self {
        let mut tally = Self::default();
        values.into_iter().for_each(|text| tally.add(text));
        tally
    }
}

/// Whether so few words among so many numbers are mistakes.
pub(super) fn are_strays(words: u64, numbers: u64) -> bool {
    words < numbers && words <= (numbers / 100).max(1)
}

fn find(columns: &[Column], wanted: &str, flag: &str) -> Result<usize, String> {
    let mut named =
        (0..columns.len()).filter(|&index| columns[index].name.as_deref() == Some(wanted));
    match (named.next(), named.next(), wanted.parse::<usize>()) {
        (Some(index), None, _) => Ok(index),
        (Some(first), Some(second), _) => Err(format!(
            "{flag} {} fits columns {} and {}; give the number instead",
            quoted(wanted),
            first + 1,
            second + 1
        )),
        (None, _, Ok(number)) if (1..=columns.len()).contains(&number) => Ok(number - 1),
        _ => {
            let names =
                listed(columns.iter().filter_map(|column| column.name.as_ref().map(quoted)));
            let by_name =
                if names.is_empty() { ", since there is no header" } else { ", or one of " };
            Err(format!(
                "{flag} {} is not a column; give a number from 1 to {}{by_name}{names}",
                quoted(wanted),
                columns.len()
            ))
        }
    }
}

/// The column with a label's name, or else the last one that holds anything.
fn default_label(columns: &[Column], tallies: &[Tally]) -> usize {
    let called = |wanted: &&str| {
        columns.iter().position(|column| {
            column.name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(wanted))
        })
    };
    (LABEL_NAMES.iter().find_map(called))
        .or_else(|| tallies.iter().rposition(|tally| !tally.is_empty()))
        .unwrap_or(columns.len() - 1)
}
