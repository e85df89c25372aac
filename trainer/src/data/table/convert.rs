//! Turns a row of a table into a record, as the schema says, and profiles the row's values.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::fast_path::FastColumn;
use super::kept::{KeptReading, copied_value};
use super::plan::ReadPlan;
use crate::data::context::Purpose;
use crate::data::label::{is_missing_label, read_label};
use crate::data::names::shell_word;
use crate::data::profile::{ColumnStats, PartialProfile};
use crate::data::record::{Record, RowError};
use crate::data::schema::{Column, Label, Role, Schema, Times, ValueType};
use crate::data::value::key::{self, KeyError};
use crate::data::value::number::{Parsed, is_formatted_number};
use crate::data::value::time::TimeKind;
use crate::data::value::{OwnedValue, RowValues, Value, split_list};
use crate::error::quoted;
use crate::option_names::{CATEGORICAL, DECIMAL, IGNORE, LABEL, SEQUENCES};

/// Converts the rows of one file into records: each column's value becomes numbers, keys, a label
/// or a weight.
pub(super) struct RowConverter<'a> {
    schema: &'a Schema,
    pub purpose: Purpose,
    pub plan: ReadPlan,
    /// The fields that options name, and what becomes of each.
    pub kept: Vec<(usize, KeptReading)>,
    /// Whether errors say how to mend a file or its options. A request has neither.
    pub gives_remedies: bool,
    /// The fast path of each column of the schema, if it has one.
    fast_columns: Vec<Option<FastColumn>>,
    /// The profile's columns that no fast path counts, each with its field.
    profiled_apart: Vec<(usize, usize)>,
    /// A buffer for the canonical spelling of a key.
    spelling: Vec<u8>,
}

/// A column of the schema, and the field of this file that holds it.
#[derive(Clone, Copy)]
struct PlacedColumn<'a> {
    column: &'a Column,
    index: usize,
    field: usize,
    gives_remedies: bool,
}

impl<'a> RowConverter<'a> {
    pub fn new(schema: &'a Schema, purpose: Purpose, plan: ReadPlan) -> Self {
        let mut profiled = plan.profiled.clone();
        // A fast path parses a number once, so the profile must use the same decimal mark.
        let can_share_parsing = plan.locale.notation == plan.profile_locale.notation;
        let mut profile_column_of: BTreeMap<usize, usize> = (profiled.iter().zip(0..))
            .filter_map(|(field, index)| Some((field.filter(|_| can_share_parsing)?, index)))
            .collect();
        let fast_column = |(column, &field): (&Column, &Option<usize>)| {
            let mut fast = FastColumn::of(column, schema.target, field?)?;
            fast.profile_column = profile_column_of.remove(&fast.field);
            if let Some(index) = fast.profile_column {
                profiled[index] = None;
            }
            Some(fast)
        };
        let fast_columns = schema.columns.iter().zip(&plan.fields).map(fast_column).collect();
        let profiled_apart =
            (0..).zip(profiled).filter_map(|(index, field)| Some((index, field?))).collect();
        Self {
            schema,
            purpose,
            plan,
            kept: Vec::new(),
            gives_remedies: true,
            fast_columns,
            profiled_apart,
            spelling: Vec::new(),
        }
    }

    /// Fills the empty `record` from `row`. Adds all of the row's values to `profile`, even if the
    /// row turns out to be bad.
    pub fn convert(
        &mut self,
        row: &impl RowValues,
        record: &mut Record,
        PartialProfile(profile): &mut PartialProfile,
    ) -> Result<(), RowError> {
        for &(column, field) in &self.profiled_apart {
            profile[column].add_field(row, field, self.plan.profile_locale);
        }
        let (mut outcome, mut index) = (Ok(()), 0);
        loop {
            index += self.convert_usual_values(index, row, record, profile);
            let Some(fast) = self.fast_columns.get(index) else { break };
            if let Some(FastColumn { field, profile_column: Some(column), .. }) = *fast {
                profile[column].add_field(row, field, self.plan.profile_locale);
            }
            outcome = outcome.and_then(|()| self.convert_column(row, index, record));
            index += 1;
        }
        outcome.and_then(|()| self.convert_kept(row, record))
    }

    /// Reads the fields that options name, once the schema's columns are in `record`.
    fn convert_kept(&self, row: &impl RowValues, record: &mut Record) -> Result<(), RowError> {
        for &(field, ref reading) in &self.kept {
            match reading {
                KeptReading::Copy => record.kept.push(copied_value(row, field)),
                KeptReading::Class => {
                    record.kept.push(OwnedValue::String(record.label.clone().into()))
                }
                KeptReading::Group(grouping) => {
                    record.kept.push(grouping.name(row, field, &self.plan))
                }
                KeptReading::Weight(column) => {
                    let placed = PlacedColumn { column, index: field, field, gives_remedies: true };
                    record.weight = Some(self.weight(row.value(field), placed)?);
                }
            }
        }
        Ok(())
    }

    /// The index of the first column whose value `convert` refuses in this row.
    pub fn first_bad_column(&mut self, row: &impl RowValues) -> Option<usize> {
        let mut record = Record::default();
        (0..self.schema.columns.len())
            .find(|&index| self.convert_column(row, index, &mut record).is_err())
    }

    /// Converts and profiles the columns from `first` on, up to one that needs the general path.
    /// Returns how many columns that were.
    #[inline(never)]
    fn convert_usual_values(
        &self,
        first: usize,
        row: &impl RowValues,
        record: &mut Record,
        profile: &mut [ColumnStats],
    ) -> usize {
        let columns = &self.fast_columns[first..];
        for (count, fast) in columns.iter().enumerate() {
            let Some(fast) = fast else { return count };
            if !fast.convert(
                row.value(fast.field),
                self.schema.scaling,
                &self.plan,
                record,
                profile,
            ) {
                return count;
            }
        }
        columns.len()
    }

    /// The general path, which converts any value of the schema's column at `index`.
    #[inline(never)]
    fn convert_column(
        &mut self,
        row: &impl RowValues,
        index: usize,
        record: &mut Record,
    ) -> Result<(), RowError> {
        let column = &self.schema.columns[index];
        let Some(field) = self.plan.fields[index] else {
            return self.add_missing_value(column, index, record);
        };
        let placed = PlacedColumn { column, index, field, gives_remedies: self.gives_remedies };
        let value = row.value(field);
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
            // Except in evaluation, the mistake may lie in the choice of the column.
            Role::Label
                if self.purpose != Purpose::Evaluation
                    && self.schema.target != Label::None
                    && is_missing_label(value) =>
            {
                return Err(RowError::BadLine(format!(
                    "the label is missing; fill it in, remove the line, or choose another column \
                     with {LABEL}"
                )));
            }
            Role::Label => read_label(value, self.schema.target, self.plan.locale, record)?,
            Role::Weight => record.weight = Some(self.weight(value, placed)?),
            Role::Ignored => {}
        }
        Ok(())
    }

    /// Adds a missing value for a column that this file lacks, or that is not read.
    fn add_missing_value(
        &mut self,
        column: &Column,
        index: usize,
        record: &mut Record,
    ) -> Result<(), RowError> {
        if column.has_key_list() {
            record.lengths.push(0);
            return Ok(());
        }
        match column.role {
            Role::Number => {
                record.numbers.resize(record.numbers.len() + column.numbers(), f64::NAN)
            }
            Role::Category if column.id_limit.is_none() => record.keys.push(key::MISSING_KEY),
            Role::Category => {
                let placed =
                    PlacedColumn { column, index, field: 0, gives_remedies: self.gives_remedies };
                self.bounded_id(Value::Null, placed, record)?
            }
            _ => {}
        }
        Ok(())
    }

    /// Reads a number, ready to be standardised. Returns NaN if the value is missing.
    #[inline]
    fn number(&self, value: Value<'_>, placed: PlacedColumn<'_>) -> Result<f64, RowError> {
        let value_type = placed.column.value_type;
        if value_type == ValueType::Time {
            return self.seconds(value, placed);
        }
        match value.number(self.plan.locale) {
            Parsed::Value(number) if (number as f32).is_finite() => Ok(match value_type {
                ValueType::Untyped => self.schema.scaling.apply_in_32_bits(number),
                _ => self.schema.scaling.apply(number),
            }),
            Parsed::Missing => Ok(f64::NAN),
            parsed => Err(not_a_number(parsed, value, placed)),
        }
    }

    /// Reads a time as a number of seconds. Returns NaN if the value is missing.
    fn seconds(&self, value: Value<'_>, placed: PlacedColumn<'_>) -> Result<f64, RowError> {
        let remedy = || {
            format!(
                "write it as 2024-01-31 or 2024-01-31 13:30:00, or pass {CATEGORICAL} {}",
                placed.selector()
            )
        };
        match value.time(self.plan.locale) {
            Parsed::Value(time) => match (placed.column.times, time.kind) {
                (Some(Times::Dates), TimeKind::Span) => {
                    Err(placed.mismatch("dates", value, remedy()))
                }
                (Some(Times::Spans), TimeKind::Date | TimeKind::Timestamp) => {
                    Err(placed.mismatch("times of day or durations", value, "write it as 13:30:00"))
                }
                _ => Ok(self.schema.scaling.apply(time.seconds())),
            },
            Parsed::Missing => Ok(f64::NAN),
            Parsed::Ambiguous => Err(ambiguous_date(value, placed)),
            Parsed::Other => Err(placed.mismatch("times", value, remedy())),
        }
    }

    /// Reads a vector of numbers. An empty list stands for a vector of missing values.
    fn vector(
        &self,
        row: &impl RowValues,
        placed: PlacedColumn<'_>,
        record: &mut Record,
    ) -> Result<(), RowError> {
        let (start, length) = (record.numbers.len(), placed.column.numbers());
        for_each_item(row, placed.field, self.schema.separator, |item| {
            record.numbers.push(self.number(item, placed)?);
            Ok(())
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

    fn weight(&self, value: Value<'_>, placed: PlacedColumn<'_>) -> Result<f64, RowError> {
        match value.number(self.plan.locale) {
            Parsed::Value(weight) if weight >= 0.0 && (weight as f32).is_finite() => {
                Ok(weight.abs())
            }
            Parsed::Ambiguous => Err(RowError::ambiguous_number(value)),
            _ => Err(placed.mismatch(
                "sample weights",
                value,
                "write a finite number that is not negative",
            )),
        }
    }

    #[inline]
    fn canonical_spelling<'v>(
        &'v mut self,
        value: Value<'v>,
        placed: PlacedColumn<'_>,
    ) -> Result<&'v [u8], RowError> {
        let Column { value_type, fractions, .. } = *placed.column;
        let locale = self.plan.category_locale(placed.field);
        key::spelling_with_fractions(value, value_type, fractions, locale, &mut self.spelling)
            .map_err(|why| key_error(why, value, placed))
    }

    /// The key of a value, which is the value itself where an embedding declares its rows.
    fn key(&mut self, value: Value<'_>, placed: PlacedColumn<'_>) -> Result<u64, RowError> {
        let spelling = match (value, placed.column.value_type) {
            // Format 1 hashed the words of a sequence as they were written.
            (Value::Text(word) | Value::String(word), ValueType::Untyped)
                if placed.column.role == Role::Sequence && word.is_ascii() =>
            {
                word.trim_ascii()
            }
            _ => self.canonical_spelling(value, placed)?,
        };
        let Some(limit) = placed.column.id_limit else { return Ok(key::hash(spelling)) };
        let id = str::from_utf8(spelling).ok().and_then(|digits| digits.parse().ok());
        id.filter(|&id| id < limit).ok_or_else(|| {
            let remedy = "correct the value, or change the embedding's `rows`";
            placed.mismatch(&format!("whole numbers below {limit}"), value, remedy)
        })
    }

    /// Reads an id for an embedding with declared rows. No row of that embedding stands for a
    /// missing id, so in `predict` a missing id gives no key.
    fn bounded_id(
        &mut self,
        value: Value<'_>,
        placed: PlacedColumn<'_>,
        record: &mut Record,
    ) -> Result<(), RowError> {
        if self.purpose.allows_missing_ids() {
            let is_missing = value.number(self.plan.locale) == Parsed::Missing;
            record.lengths.push((!is_missing).into());
            if is_missing {
                return Ok(());
            }
        }
        record.keys.push(self.key(value, placed)?);
        Ok(())
    }

    /// Adds the keys of a multi-valued column to `record`, and their count.
    fn sequence(
        &mut self,
        row: &impl RowValues,
        placed: PlacedColumn<'_>,
        record: &mut Record,
    ) -> Result<(), RowError> {
        let keys_before = record.keys.len();
        let is_format_1 = placed.column.value_type == ValueType::Untyped;
        let separator = self.schema.separator;
        let mut add = |item: Value<'_>| {
            if !matches!(item, Value::Null | Value::String(b"")) {
                record.keys.push(self.key(item, placed)?);
            }
            Ok(())
        };
        match row.value(placed.field) {
            // Format 1 did not recognise brackets around a list.
            Value::Text(text) | Value::String(text) if is_format_1 => {
                let text = String::from_utf8_lossy(text);
                let is_separator = |character: char| {
                    separator.map_or(character.is_ascii_whitespace(), |mark| character == mark)
                };
                text.split(is_separator)
                    .try_for_each(|word| add(Value::String(word.trim_ascii().as_bytes())))?;
            }
            _ => for_each_item(row, placed.field, separator, add)?,
        }
        record.lengths.push((record.keys.len() - keys_before) as u32);
        Ok(())
    }
}

impl PlacedColumn<'_> {
    fn selector(self) -> String {
        shell_word(&self.column.selector(self.index))
    }

    /// The bad line for a `value` that does not suit a column which holds `kind`.
    #[cold]
    fn mismatch(self, kind: &str, value: Value<'_>, remedy: impl Display) -> RowError {
        let (title, value) = (self.column.title(self.index), quoted(value.to_string()));
        let problem = format!("column {title} holds {kind}, but here it is {value}");
        RowError::BadLine(if self.gives_remedies {
            format!("{problem}; {remedy}")
        } else {
            problem
        })
    }
}

/// Visits the items of a list, of text that holds a list, or the one value of any other field.
fn for_each_item(
    row: &impl RowValues,
    field: usize,
    separator: Option<char>,
    mut visit: impl FnMut(Value<'_>) -> Result<(), RowError>,
) -> Result<(), RowError> {
    match row.value(field) {
        Value::List(length) => (0..length).try_for_each(|index| visit(row.item(field, index))),
        Value::Text(text) | Value::String(text) => {
            split_list(text, separator, |item| visit(Value::String(item)))
        }
        Value::Null => Ok(()),
        value => visit(value),
    }
}

#[cold]
fn not_a_number(parsed: Parsed<f64>, value: Value<'_>, placed: PlacedColumn<'_>) -> RowError {
    let remedy = match (parsed, value) {
        (Parsed::Ambiguous, _) => return RowError::ambiguous_number(value),
        (Parsed::Value(_), _) => {
            "write a finite number, or leave the field empty if it is unknown".to_owned()
        }
        (_, Value::Text(text)) if is_formatted_number(text) => format!(
            "write numbers plainly, as in -1234.5, give the decimal mark with {DECIMAL}, or name the \
             column in {CATEGORICAL} or {SEQUENCES}"
        ),
        _ => format!(
            "correct the value, remove the line if it is no data, or name the column in {CATEGORICAL}"
        ),
    };
    placed.mismatch("numbers", value, remedy)
}

#[cold]
fn ambiguous_date(value: Value<'_>, placed: PlacedColumn<'_>) -> RowError {
    if !placed.gives_remedies {
        return placed.mismatch("dates, written as in 2024-01-31", value, "");
    }
    RowError::Fatal(format!(
        "the date {} does not say which of its numbers is the day; write dates as in 2024-01-31, \
         or name the column in {IGNORE}",
        quoted(value.to_string())
    ))
}

fn key_error(why: KeyError, value: Value<'_>, placed: PlacedColumn<'_>) -> RowError {
    match why {
        KeyError::AmbiguousDate => ambiguous_date(value, placed),
        KeyError::AmbiguousNumber => RowError::ambiguous_number(value),
        KeyError::NoDigits => RowError::Fatal(format!(
            "column {} holds codes in which 1.10 is not 1.1, but {} is a float, which may stand for \
             several of them; give the column as strings",
            placed.column.title(placed.index),
            quoted(value.to_string())
        )),
        KeyError::List => placed.mismatch(
            "one category",
            value,
            format!("give it one value, or name it in {SEQUENCES}"),
        ),
        // The rest of the column has been rounded too, so skipping this line would not help.
        KeyError::Rounded => RowError::Fatal(format!(
            "column {} holds whole numbers as ids, but {} is a float that has lost digits, as after \
             a join in pandas; save the column as integers or strings",
            placed.column.title(placed.index),
            quoted(value.to_string())
        )),
    }
}
