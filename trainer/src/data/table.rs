//! Reads CSV and TSV files whose columns are known.

use std::collections::HashMap;
use std::path::Path;

use twox_hash::XxHash3_64;

use super::ahead::RowsAhead;
use super::cell::{Cell, is_formatted_number, read_label};
use super::dialect::Dialect;
use super::record::{Reader, Record};
use super::rows::{Row, Rows};
use super::schema::{Column, Role};
use crate::error::{Place, Result, quoted};

pub(super) struct TableReader<'a> {
    rows: RowsAhead,
    columns: &'a [Column],
    /// For each column, the field of this file that holds it. Only unused ones may have none.
    fields: Vec<Option<usize>>,
    width: usize,
}

impl<'a> TableReader<'a> {
    /// A file with a header may have its columns in any order. One without has them in ours.
    pub fn open(path: &Path, columns: &'a [Column]) -> Result<Self> {
        let mut rows = Rows::open(path, None)?;
        if rows.dialect() == Dialect::LibSvm {
            let problem = "this is a LibSVM file, but the training data is a table; use one format";
            return Err(Place::file(path).refuse(problem));
        }
        let has_rows = rows.advance()?;
        let header = match has_rows {
            true => {
                match_header(rows.row(), columns).map_err(|problem| rows.place().refuse(problem))?
            }
            false => None,
        };
        let starts_with_data = has_rows && header.is_none();
        Ok(Self {
            width: if header.is_some() { rows.row().len() } else { columns.len() },
            fields: header.unwrap_or_else(|| (0..columns.len()).map(Some).collect()),
            columns,
            rows: RowsAhead::new(rows, starts_with_data)?,
        })
    }

    fn parse(&self, record: &mut Record) -> Result<(), String> {
        let row = self.rows.row();
        if row.len() != self.width {
            return Err(wrong_width(row.len(), self.width));
        }
        for (index, (column, field)) in self.columns.iter().zip(&self.fields).enumerate() {
            let text = field.map_or(&[][..], |field| row.field(field));
            match column.role {
                Role::Label => {
                    read_label(text, &mut record.label)?;
                    if column.name.as_ref() == Some(&record.label)
                        && is_repeated_header(row, self.columns)
                    {
                        return Err("the header is repeated here; remove the line".to_owned());
                    }
                }
                Role::Number => record.numbers.push(read_number(text, column, index)?),
                Role::Category => {
                    // The seed keeps equal values of different columns apart.
                    let seed = record.categories.len() as u64;
                    record.categories.push(XxHash3_64::oneshot_with_seed(seed, text));
                }
                Role::Blank if !text.is_empty() => {
                    return Err(format!(
                        "column {} is empty in the first rows, but here it is {}; \
                         give the column a name, or its number in --categorical",
                        column.title(index),
                        quoted(text)
                    ));
                }
                Role::RowNumber | Role::Blank => {}
            }
        }
        Ok(())
    }
}

impl Reader for TableReader<'_> {
    fn read(&mut self, record: &mut Record) -> Result<bool> {
        if !self.rows.advance()? {
            return Ok(false);
        }
        self.parse(record).map_err(|problem| self.place().refuse(problem))?;
        Ok(true)
    }

    fn place(&self) -> Place {
        self.rows.place()
    }
}

pub(super) fn wrong_width(found: usize, expected: usize) -> String {
    let remedy = if found > expected {
        "put quotes around values that hold the delimiter"
    } else {
        "give every line of every file the same columns"
    };
    format!(
        "the line has {found} fields, but the table has {expected}; {remedy}, and remove any title \
         or note around the table"
    )
}

fn is_repeated_header(row: &Row, columns: &[Column]) -> bool {
    matches!(match_header(row, columns), Ok(Some(_)))
}

/// The field that holds each column, or `None` if the row names too few of them to be a header.
fn match_header(row: &Row, columns: &[Column]) -> Result<Option<Vec<Option<usize>>>, String> {
    let mut unclaimed = HashMap::<_, Vec<usize>>::new();
    for field in (0..row.len()).rev() {
        unclaimed.entry(String::from_utf8_lossy(row.field(field))).or_default().push(field);
    }
    let found: Vec<Option<usize>> =
        columns.iter().map(|column| unclaimed.get_mut(column.name.as_deref()?)?.pop()).collect();
    if found.iter().flatten().count() * 2 <= columns.len() {
        return Ok(None);
    }
    let is_needed = |column: &Column| !matches!(column.role, Role::RowNumber | Role::Blank);
    match (0..columns.len()).find(|&index| found[index].is_none() && is_needed(&columns[index])) {
        Some(index) => Err(format!(
            "the header lacks column {} of the training data; add or rename it",
            columns[index].title(index)
        )),
        None => Ok(Some(found)),
    }
}

fn read_number(text: &[u8], column: &Column, index: usize) -> Result<f32, String> {
    let remedy = match Cell::of(text) {
        Cell::Number(number) if (number as f32).is_finite() => return Ok(number as f32),
        Cell::Missing => return Ok(f32::NAN),
        Cell::Number(_) => "write a finite number, or leave the field empty if it is unknown",
        Cell::Word if is_formatted_number(text) => {
            "write numbers plainly, as in -1234.5, or name the column in --categorical"
        }
        Cell::Word => {
            "correct the value, remove the line if it is no data, or name the column in --categorical"
        }
    };
    Err(format!(
        "column {} holds numbers, but here it is {}; {remedy}",
        column.title(index),
        quoted(text)
    ))
}
