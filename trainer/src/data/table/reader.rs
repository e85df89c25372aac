//! Turns the rows of a table into records, as the schema says.

use std::fmt::Display;

use super::placement::{FieldMap, by_name};
use super::{OutputType, RowValues, Step, TableRows};
use crate::data::infer::SharedProfile;
use crate::data::names::shell_word;
use crate::data::reading::{Purpose, Reading};
use crate::data::record::{Fault, Next, Reader, Record};
use crate::data::row::normalised;
use crate::data::schema::{Column, Role, Schema, Type};
use crate::data::value::key::{self, NoKey};
use crate::data::value::label::read_label;
use crate::data::value::number::{Parsed, is_formatted_number};
use crate::data::value::{Locale, OwnedValue, Value, split_list};
use crate::error::{Location, Result, listed, quoted};

/// Which fields of one file are read, and how.
pub(super) struct Plan {
    /// For each column of the schema.
    pub fields: FieldMap,
    pub locale: Locale,
    /// For each column of the profile's table. Empty unless the reader profiles the values itself.
    pub profiled: FieldMap,
    /// The fields that are copied to the output.
    pub kept: Vec<usize>,
    pub kept_types: Vec<OutputType>,
    /// The header, if there are titles above it.
    pub title_ends_at: Option<Location>,
}

impl Plan {
    pub fn new(fields: FieldMap, kept: Vec<usize>) -> Self {
        Self {
            fields,
            locale: Locale::PLAIN,
            profiled: Vec::new(),
            kept_types: vec![OutputType::String; kept.len()],
            kept,
            title_ends_at: None,
        }
    }

    /// For a format that always names its columns.
    pub fn by_name(names: &[String], reading: &Reading) -> Result<Self, String> {
        let mut plan =
            Self::new(by_name(names, reading.schema, reading)?, kept_fields(names, reading)?);
        if let Some(profile) = reading.profile {
            let profile = profile.lock();
            plan.profiled = profile.without_left_out(by_name(names, &profile.table, reading)?);
        }
        Ok(plan)
    }

    /// Forgets the fields whose values are not needed.
    pub fn remove_unread(&mut self, reading: &Reading) {
        for (field, column) in self.fields.iter_mut().zip(&reading.schema.columns) {
            let is_read = match column.role {
                Role::Ignored => false,
                Role::Label | Role::Weight => reading.purpose != Purpose::Prediction,
                Role::Number | Role::Category | Role::Sequence => true,
            };
            *field = field.filter(|_| is_read);
        }
    }

    /// `None` if rows of weight 0 are kept.
    pub fn weight_filter(&self, reading: &Reading) -> Option<WeightFilter> {
        let index = reading.schema.columns.iter().position(|column| column.role == Role::Weight)?;
        let field = self.fields[index].filter(|_| reading.drops_zero_weights)?;
        Some(WeightFilter { field, locale: self.locale })
    }
}

/// Tells the rows whose weight is 0.
#[derive(Clone, Copy)]
pub(super) struct WeightFilter {
    field: usize,
    locale: Locale,
}

impl WeightFilter {
    pub fn drops(self, row: &impl RowValues) -> bool {
        row.value(self.field).number(self.locale) == Parsed::Value(0.0)
    }
}

/// The field of each column that `--keep` gives by its name or its number.
pub(super) fn kept_fields(names: &[String], reading: &Reading) -> Result<Vec<usize>, String> {
    let find = |wanted: &String| {
        let wanted = normalised(wanted.trim());
        let lower_case = wanted.to_lowercase();
        let number =
            wanted.parse::<usize>().ok().filter(|number| (1..=names.len()).contains(number));
        (names.iter().position(|name| *name == wanted))
            .or_else(|| names.iter().position(|name| name.to_lowercase() == lower_case))
            .or(number.map(|number| number - 1))
            .ok_or_else(|| {
                let known = listed(names.iter().filter(|name| !name.is_empty()).map(quoted));
                let by_name = if known.is_empty() { "" } else { ", or one of " };
                format!(
                    "--keep {} is not a column; give a number from 1 to {}{by_name}{known}",
                    quoted(&*wanted),
                    names.len()
                )
            })
    };
    reading.kept.iter().map(find).collect()
}

pub(super) struct TableReader<'a, R> {
    rows: R,
    converter: Converter<'a>,
    weight_filter: Option<WeightFilter>,
    profile: Option<&'a SharedProfile>,
}

impl<'a, R: TableRows> TableReader<'a, R> {
    pub fn new(rows: R, mut plan: Plan, reading: &Reading<'a>) -> Self {
        plan.remove_unread(reading);
        let (schema, purpose) = (reading.schema, reading.purpose);
        let weight_filter = plan.weight_filter(reading);
        let profile = reading.profile.filter(|_| !plan.profiled.is_empty());
        let shortcuts = plan
            .fields
            .iter()
            .zip(&schema.columns)
            .map(|(&field, column)| Shortcut::of(column, field))
            .collect();
        let converter = Converter { schema, purpose, plan, shortcuts, spelling: Vec::new() };
        Self { rows, converter, weight_filter, profile }
    }
}

impl<R: TableRows> Reader for TableReader<'_, R> {
    fn read(&mut self, record: &mut Record) -> Result<Next> {
        let converted = loop {
            match self.rows.advance()? {
                Step::End => return Ok(Next::End),
                Step::Bad(fault) => break Err(fault),
                Step::Empty if self.converter.purpose == Purpose::Prediction => {
                    break self.converter.convert(&EmptyRow, record);
                }
                Step::Empty => {}
                Step::Row
                    if self.weight_filter.is_some_and(|filter| filter.drops(self.rows.row())) => {}
                Step::Row => {
                    if let Some(profile) = self.profile {
                        profile.lock().add(
                            self.rows.row(),
                            &self.converter.plan.profiled,
                            Locale::PLAIN,
                        );
                    }
                    break self
                        .rows
                        .check()
                        .and_then(|()| self.converter.convert(self.rows.row(), record));
                }
            }
        };
        Next::of(converted, self)
    }

    fn place(&self) -> Location {
        self.rows.place()
    }

    fn title_ends_at(&self) -> Option<Location> {
        self.converter.plan.title_ends_at.clone()
    }

    fn kept_types(&self) -> Vec<OutputType> {
        self.converter.plan.kept_types.clone()
    }
}

struct EmptyRow;

impl RowValues for EmptyRow {
    fn value(&self, _: usize) -> Value<'_> {
        Value::Null
    }

    fn item(&self, _: usize, _: usize) -> Value<'_> {
        Value::Null
    }
}

struct Converter<'a> {
    schema: &'a Schema,
    purpose: Purpose,
    plan: Plan,
    /// One for each column.
    shortcuts: Vec<Shortcut>,
    /// Room for the spelling of a key.
    spelling: Vec<u8>,
}

/// A quick way to read the usual values of a column, from the given field. It gives what the
/// general way would, and leaves every other value to that.
#[derive(Clone, Copy)]
enum Shortcut {
    Number(usize),
    Word(usize),
    Id(usize),
    None,
}

impl Shortcut {
    fn of(column: &Column, field: Option<usize>) -> Self {
        let field = field.filter(|_| column.length.is_none() && column.id_limit.is_none());
        match (field, column.role, column.value_type) {
            (Some(field), Role::Number, Type::Integer | Type::Float) => Self::Number(field),
            (Some(field), Role::Category, Type::String | Type::Untyped) => Self::Word(field),
            (Some(field), Role::Category, Type::Integer) => Self::Id(field),
            _ => Self::None,
        }
    }
}

/// A column of the schema, and the field of this file that holds it.
#[derive(Clone, Copy)]
struct Placed<'a> {
    column: &'a Column,
    index: usize,
    field: usize,
}

impl<'a> Converter<'a> {
    fn convert(&mut self, row: &impl RowValues, record: &mut Record) -> Result<(), Fault> {
        let (scaling, locale) = (self.schema.scaling, self.plan.locale);
        for index in 0..self.shortcuts.len() {
            match self.shortcuts[index] {
                Shortcut::Number(field) => match row.value(field).number(locale) {
                    Parsed::Value(number) if (number as f32).is_finite() => {
                        record.numbers.push(scaling.apply(number))
                    }
                    Parsed::Missing => record.numbers.push(f64::NAN),
                    _ => self.convert_column(row, index, record)?,
                },
                Shortcut::Word(field) => match row.value(field) {
                    Value::Text(text) | Value::String(text) if key::is_plain_word(text) => {
                        record.keys.push(key::hash(text))
                    }
                    _ => self.convert_column(row, index, record)?,
                },
                Shortcut::Id(field) => match row.value(field) {
                    Value::Text(text) if key::is_plain_id(text) => {
                        record.keys.push(key::hash(text))
                    }
                    _ => self.convert_column(row, index, record)?,
                },
                Shortcut::None => self.convert_column(row, index, record)?,
            }
        }
        record.kept.extend(self.plan.kept.iter().map(|&field| kept_value(row, field)));
        Ok(())
    }

    #[inline(never)]
    fn convert_column(
        &mut self,
        row: &impl RowValues,
        index: usize,
        record: &mut Record,
    ) -> Result<(), Fault> {
        let column = &self.schema.columns[index];
        let Some(field) = self.plan.fields[index] else {
            return self.absent(column, index, record);
        };
        let (placed, value) = (Placed { column, index, field }, row.value(field));
        match column.role {
            Role::Number if column.length.is_none() => {
                record.numbers.push(self.number(value, placed)?)
            }
            Role::Number => self.vector(row, placed, record)?,
            Role::Category if column.id_limit.is_none() => {
                record.keys.push(self.key(value, placed)?)
            }
            Role::Category => self.bounded_id(value, placed, record)?,
            Role::Sequence => self.sequence(row, placed, record)?,
            Role::Label => read_label(value, self.schema.target, self.plan.locale, record)?,
            Role::Weight => record.weight = Some(self.weight(value, placed)?),
            Role::Ignored => {}
        }
        Ok(())
    }

    /// For a column that this file lacks, or that is not read.
    fn absent(&mut self, column: &Column, index: usize, record: &mut Record) -> Result<(), Fault> {
        match column.role {
            _ if column.has_key_list() => record.lengths.push(0),
            Role::Number => {
                record.numbers.resize(record.numbers.len() + column.numbers(), f64::NAN)
            }
            Role::Category if column.id_limit.is_none() => record.keys.push(key::MISSING_KEY),
            Role::Category => {
                self.bounded_id(Value::Null, Placed { column, index, field: 0 }, record)?
            }
            _ => {}
        }
        Ok(())
    }

    /// The number that is then standardised, or NaN if it is missing.
    #[inline]
    fn number(&self, value: Value<'_>, placed: Placed<'_>) -> Result<f64, Fault> {
        let value_type = placed.column.value_type;
        if value_type == Type::Time {
            return self.seconds(value, placed);
        }
        match value.number(self.plan.locale) {
            Parsed::Value(number) if (number as f32).is_finite() => Ok(match value_type {
                Type::Untyped => self.schema.scaling.apply_in_32_bits(number),
                _ => self.schema.scaling.apply(number),
            }),
            Parsed::Missing => Ok(f64::NAN),
            parsed => Err(not_a_number(parsed, value, placed)),
        }
    }

    fn seconds(&self, value: Value<'_>, placed: Placed<'_>) -> Result<f64, Fault> {
        let remedy = || {
            format!(
                "write it as 2024-01-31 or 2024-01-31 13:30:00, or pass --categorical {}",
                placed.selector()
            )
        };
        match value.time(self.plan.locale) {
            Parsed::Value(time) => Ok(self.schema.scaling.apply(time.seconds())),
            Parsed::Missing => Ok(f64::NAN),
            Parsed::Ambiguous => Err(ambiguous_date(value)),
            Parsed::Other => Err(placed.mismatch("times", value, remedy())),
        }
    }

    /// An empty list stands for a vector of missing values.
    fn vector(
        &self,
        row: &impl RowValues,
        placed: Placed<'_>,
        record: &mut Record,
    ) -> Result<(), Fault> {
        let (start, length) = (record.numbers.len(), placed.column.numbers());
        for_each_item(row, placed.field, self.schema.separator, |item| {
            self.number(item, placed).map(|number| record.numbers.push(number))
        })?;
        match record.numbers.len() - start {
            0 => record.numbers.resize(start + length, f64::NAN),
            found if found == length => {}
            found => {
                let kind = format!("vectors of {length} numbers");
                return Err(placed.mismatch(&kind, Value::List(found), "give every row as many"));
            }
        }
        Ok(())
    }

    fn weight(&self, value: Value<'_>, placed: Placed<'_>) -> Result<f64, Fault> {
        match value.number(self.plan.locale) {
            Parsed::Value(weight) if weight >= 0.0 && (weight as f32).is_finite() => {
                Ok(weight.abs())
            }
            Parsed::Ambiguous => Err(Fault::ambiguous_number(value)),
            _ => Err(placed.mismatch(
                "sample weights",
                value,
                "write a finite number that is not negative",
            )),
        }
    }

    #[inline]
    fn spell<'v>(&'v mut self, value: Value<'v>, placed: Placed<'_>) -> Result<&'v [u8], Fault> {
        key::spelling(value, placed.column.value_type, self.plan.locale, &mut self.spelling)
            .map_err(|why| no_key(why, value, placed))
    }

    /// The key of a value, which is the value itself where an embedding declares its rows.
    fn key(&mut self, value: Value<'_>, placed: Placed<'_>) -> Result<u64, Fault> {
        let spelling = match (value, placed.column.value_type) {
            // Format 1 took the words of a sequence as they were written.
            (Value::Text(word) | Value::String(word), Type::Untyped)
                if placed.column.role == Role::Sequence && word.is_ascii() =>
            {
                word.trim_ascii()
            }
            _ => self.spell(value, placed)?,
        };
        let Some(limit) = placed.column.id_limit else { return Ok(key::hash(spelling)) };
        let id = str::from_utf8(spelling).ok().and_then(|digits| digits.parse().ok());
        id.filter(|&id| id < limit).ok_or_else(|| {
            let remedy = "correct the value, or change the embedding's `rows`";
            placed.mismatch(&format!("whole numbers below {limit}"), value, remedy)
        })
    }

    /// No row of such a table stands for a missing id, so in `predict` it gives no key.
    fn bounded_id(
        &mut self,
        value: Value<'_>,
        placed: Placed<'_>,
        record: &mut Record,
    ) -> Result<(), Fault> {
        if self.purpose == Purpose::Prediction {
            let is_missing = value.number(self.plan.locale) == Parsed::Missing;
            record.lengths.push((!is_missing).into());
            if is_missing {
                return Ok(());
            }
        }
        self.key(value, placed).map(|key| record.keys.push(key))
    }

    fn sequence(
        &mut self,
        row: &impl RowValues,
        placed: Placed<'_>,
        record: &mut Record,
    ) -> Result<(), Fault> {
        let before = record.keys.len();
        let is_format_1 = placed.column.value_type == Type::Untyped;
        let separator = self.schema.separator;
        let mut add = |item: Value<'_>| match item {
            Value::Null | Value::String(b"") => Ok(()),
            item => self.key(item, placed).map(|key| record.keys.push(key)),
        };
        match row.value(placed.field) {
            // Format 1 knew no brackets around a list.
            Value::Text(text) | Value::String(text) if is_format_1 => {
                let text = String::from_utf8_lossy(text);
                let splits = |character: char| {
                    separator.map_or(character.is_ascii_whitespace(), |mark| character == mark)
                };
                text.split(splits)
                    .try_for_each(|word| add(Value::String(word.trim_ascii().as_bytes())))?;
            }
            _ => for_each_item(row, placed.field, separator, add)?,
        }
        record.lengths.push((record.keys.len() - before) as u32);
        Ok(())
    }
}

impl Placed<'_> {
    fn selector(self) -> String {
        shell_word(&self.column.selector(self.index))
    }

    #[cold]
    fn mismatch(self, kind: &str, value: Value<'_>, remedy: impl Display) -> Fault {
        let (title, value) = (self.column.title(self.index), quoted(value.to_string()));
        Fault::Line(format!("column {title} holds {kind}, but here it is {value}; {remedy}"))
    }
}

/// Visits the items of a list, of text that holds a list, or the one value of any other field.
fn for_each_item(
    row: &impl RowValues,
    field: usize,
    separator: Option<char>,
    mut visit: impl FnMut(Value<'_>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    match row.value(field) {
        Value::List(length) => (0..length).try_for_each(|index| visit(row.item(field, index))),
        Value::Text(text) | Value::String(text) => {
            split_list(text, separator, |item| visit(Value::String(item)))
        }
        Value::Null => Ok(()),
        value => visit(value),
    }
}

/// A list is copied as its items, with spaces between them.
fn kept_value(row: &impl RowValues, field: usize) -> OwnedValue {
    match row.original(field) {
        Value::List(length) => {
            let items: Vec<_> =
                (0..length).map(|index| row.item(field, index).to_string()).collect();
            OwnedValue::String(items.join(" ").into_bytes())
        }
        value => OwnedValue::new(value),
    }
}

#[cold]
fn not_a_number(parsed: Parsed<f64>, value: Value<'_>, placed: Placed<'_>) -> Fault {
    let remedy = match (parsed, value) {
        (Parsed::Ambiguous, _) => return Fault::ambiguous_number(value),
        (Parsed::Value(_), _) => "write a finite number, or leave the field empty if it is unknown",
        (_, Value::Text(text)) if is_formatted_number(text) => {
            "write numbers plainly, as in -1234.5, give the decimal mark with --decimal, or name the \
             column in --categorical or --sequences"
        }
        _ => {
            "correct the value, remove the line if it is no data, or name the column in --categorical"
        }
    };
    placed.mismatch("numbers", value, remedy)
}

#[cold]
fn ambiguous_date(value: Value<'_>) -> Fault {
    Fault::File(format!(
        "the date {} does not say which of its numbers is the day; write dates as in 2024-01-31, \
         or name the column in --ignore",
        quoted(value.to_string())
    ))
}

fn no_key(why: NoKey, value: Value<'_>, placed: Placed<'_>) -> Fault {
    match why {
        NoKey::AmbiguousDate => ambiguous_date(value),
        NoKey::List => {
            placed.mismatch("one category", value, "give it one value, or name it in --sequences")
        }
        // The rest of the column has been rounded too.
        NoKey::Rounded => Fault::File(format!(
            "column {} holds whole numbers as ids, but {} is a float that has lost digits, as after \
             a join in pandas; save the column as integers or strings",
            placed.column.title(placed.index),
            quoted(value.to_string())
        )),
    }
}
