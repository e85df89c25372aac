//! Reads CSV, TSV and Parquet files whose columns are known.

mod criteo;
mod head;
mod header;
mod infer;
#[cfg(feature = "parquet")]
mod parquet;
mod placement;
mod tally;

use std::ops::Range;

pub(super) use self::head::Head;
use self::head::{Form, SAMPLE_ROWS};
pub(super) use self::infer::infer;
use self::placement::Placement;
use super::ahead::RowsAhead;
use super::cell::{self, ambiguous, read_label};
use super::files::Source;
use super::number::{Cell, Notation, is_formatted_number};
use super::reading::{Purpose, Reading, other_format};
use super::record::{Fault, Next, Reader, Record};
use super::row::{LIST_SEPARATOR, Row};
use super::schema::{Format, Role, Schema};
use super::text::{Dialect, UNCLOSED};
use crate::error::{Place, Result, quoted};

pub(super) struct TableReader<'a> {
    rows: RowsAhead,
    schema: &'a Schema,
    slots: Vec<Slot>,
    width: usize,
    blanks: Range<usize>,
    notation: Notation,
    /// Whether each row must give a record, since the output lines up with the input.
    is_aligned: bool,
}

/// A column that is read, and where this file has it.
struct Slot {
    column: usize,
    field: usize,
    role: Role,
    id_limit: Option<u64>,
    separator: Option<char>,
}

impl<'a> TableReader<'a> {
    pub fn open(source: &Source, reading: &Reading<'a, '_>) -> Result<Self> {
        let (mut head, schema) = (Head::open(source, reading.spec)?, reading.schema);
        if head.dialect == Some(Dialect::LibSvm) {
            return Err(Place::file(&source.path).refuse(other_format(Format::Table)));
        }
        let Placement { start, width, fields, blanks } =
            Placement::find(&head, &schema.columns, reading.purpose)?;
        let slots = slots(&head, &fields, reading)?;
        if start > 1 {
            tracing::info!(
                "{}: this is the header; the rows above it are left out as a title",
                head.place(start - 1)
            );
        }

        if head.notation == Notation::Unknown {
            head.extend(start + SAMPLE_ROWS)?;
        }
        let numeric = || slots.iter().filter(|slot| !slot.role.is_field());
        let numbers =
            head.body(start, width).flat_map(|row| numeric().map(|slot| row.field(slot.field)));
        let notation = head.notation.settle(numbers);

        head.rows.drain(..start);
        Ok(Self {
            rows: RowsAhead::new(&source.path, head)?,
            schema,
            slots,
            width,
            blanks,
            notation,
            is_aligned: reading.purpose == Purpose::Prediction,
        })
    }

    fn parse(&self, row: &Row, record: &mut Record) -> Result<(), Fault> {
        if let Some(fault) = row.fault {
            return Err(fault.to_owned().into());
        } else if row.len() != self.width {
            return Err(wrong_width(row, self.width));
        }
        for slot in &self.slots {
            let text = row.field(slot.field);
            match slot.role {
                Role::Number => record
                    .numbers
                    .push(self.schema.scaling.before_moments(self.number(text, slot)?)),
                Role::Category => record.keys.push(self.key(cell::category(text), slot)?),
                Role::Sequence => self.sequence(text, slot, record)?,
                Role::Label => read_label(text, self.schema.target, self.notation, record)?,
                Role::Weight => record.weight = Some(self.weight(text, slot)?),
                Role::Blank | Role::Ignored => check_blank(row, slot.field)?,
            }
        }
        self.blanks.clone().try_for_each(|field| check_blank(row, field))
    }

    /// NaN if it is missing.
    #[inline]
    fn number(&self, text: &[u8], slot: &Slot) -> Result<f32, Fault> {
        match self.notation.read(text) {
            Cell::Number(number) if (number as f32).is_finite() => Ok(number as f32),
            Cell::Missing => Ok(f32::NAN),
            cell => Err(self.not_a_number(cell, text, slot)),
        }
    }

    #[cold]
    fn not_a_number(&self, cell: Cell, text: &[u8], slot: &Slot) -> Fault {
        let remedy = match cell {
            Cell::Ambiguous => return ambiguous(text),
            Cell::Number(_) => "write a finite number, or leave the field empty if it is unknown",
            _ if is_formatted_number(text) => {
                "write numbers plainly, as in -1234.5, give the decimal mark with --decimal, or name the \
                 column in --categorical or --sequences"
            }
            _ => {
                "correct the value, remove the line if it is no data, or name the column in --categorical"
            }
        };
        self.unlike(slot, "numbers", text, remedy)
    }

    fn weight(&self, text: &[u8], slot: &Slot) -> Result<f32, Fault> {
        match self.notation.read(text) {
            Cell::Number(weight) if weight >= 0.0 && (weight as f32).is_finite() => {
                Ok(weight as f32 + 0.0)
            }
            Cell::Ambiguous => Err(ambiguous(text)),
            _ => Err(self.unlike(
                slot,
                "sample weights",
                text,
                "write a finite number that is not negative",
            )),
        }
    }

    #[inline]
    fn key(&self, text: &[u8], slot: &Slot) -> Result<u64, Fault> {
        let Some(limit) = slot.id_limit else { return Ok(cell::key(text)) };
        cell::id(text).filter(|&id| id < limit).ok_or_else(|| {
            let remedy = "correct the value, or change the embedding's `rows`";
            self.unlike(slot, &format!("whole numbers below {limit}"), text, remedy)
        })
    }

    fn sequence(&self, text: &[u8], slot: &Slot, record: &mut Record) -> Result<(), Fault> {
        let before = record.keys.len();
        let text = String::from_utf8_lossy(text);
        let is_separator = |character: char| {
            slot.separator
                .map_or(character.is_ascii_whitespace(), |separator| character == separator)
        };
        for word in text.split(is_separator).map(str::trim_ascii).filter(|word| !word.is_empty()) {
            record.keys.push(self.key(word.as_bytes(), slot)?);
        }
        record.lengths.push((record.keys.len() - before) as u32);
        Ok(())
    }

    fn unlike(&self, slot: &Slot, kind: &str, text: &[u8], remedy: &str) -> Fault {
        let title = self.schema.columns[slot.column].title(slot.column);
        Fault::Line(format!(
            "column {title} holds {kind}, but here it is {}; {remedy}",
            quoted(text)
        ))
    }

    /// As when files were joined with `cat`.
    #[inline]
    fn is_header(&self, row: &Row) -> bool {
        let has_name = |slot: &Slot| {
            let name = self.schema.columns[slot.column].name.as_ref();
            name.is_some_and(|name| row.field(slot.field).eq_ignore_ascii_case(name.as_bytes()))
        };
        self.slots.len() > 1 && self.slots.iter().all(has_name)
    }
}

impl Reader for TableReader<'_> {
    fn read(&mut self, record: &mut Record) -> Result<Next> {
        if !self.rows.advance()? {
            Ok(Next::End)
        } else if let Some(line) = self.rows.row().hollow_line.filter(|_| self.is_aligned) {
            Err(Place { line: Some(line), ..self.place() }.refuse(
                "the row has no values, and passing over it would shift the later scores; \
                 remove it, or write NA in a field to have it scored",
            ))
        } else if self.is_header(self.rows.row()) {
            Ok(Next::Bad("the header is repeated here; remove the line".to_owned()))
        } else {
            Next::of(self.parse(self.rows.row(), record), self)
        }
    }

    fn place(&self) -> Place {
        self.rows.place()
    }
}

fn slots(head: &Head, fields: &[Option<usize>], reading: &Reading) -> Result<Vec<Slot>> {
    let mut slots = Vec::new();
    for (index, (column, field)) in reading.schema.columns.iter().zip(fields).enumerate() {
        let is_read = match column.role {
            Role::Ignored => false,
            Role::Label | Role::Weight => reading.purpose != Purpose::Prediction,
            _ => true,
        };
        let Some(field) = field.filter(|_| is_read) else { continue };
        let separator = match (head.form(field), column.role) {
            (Form::Value, _) => reading.schema.separator,
            (Form::List, Role::Sequence) => Some(LIST_SEPARATOR),
            (form, _) => {
                let problem = match form {
                    Form::List => "holds lists; name it in --sequences, or in --ignore",
                    _ => {
                        "holds nested values or vectors; give each value a column, or name it in --ignore"
                    }
                };
                return Err(Place::file(&head.path)
                    .refuse(format!("column {} {problem}", column.title(index))));
            }
        };
        slots.push(Slot {
            column: index,
            field,
            role: column.role,
            id_limit: column.id_limit,
            separator,
        });
    }
    Ok(slots)
}

fn check_blank(row: &Row, field: usize) -> Result<(), Fault> {
    match row.field(field) {
        [] => Ok(()),
        text => Err(Fault::Line(format!(
            "column {} is empty in the first rows, but here it is {}; give the column a name, or its \
             number in --categorical",
            field + 1,
            quoted(text)
        ))),
    }
}

fn wrong_width(row: &Row, expected: usize) -> Fault {
    // It may have swallowed any number of good lines.
    if row.raw.as_slice().contains(&b'\n') {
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
