//! Reads the columns that an option names: to copy them, to group by them, or as sample weights.

use super::plan::ReadPlan;
use crate::data::context::{Purpose, ReadContext};
use crate::data::schema::{Column, Fractions, Label, Role, ValueType};
use crate::data::value::number::{Parsed, is_whole};
use crate::data::value::{Locale, OwnedValue, RowValues, Value, key};

/// What becomes of a kept field's values.
pub(super) enum KeptReading {
    /// They are copied as the file has them.
    Copy,
    /// They are the sample weights. The column is for messages.
    Weight(Column),
    /// They are the labels, and each record is grouped by its class.
    Class,
    /// They name groups of records, so each value gets one spelling.
    Group(Grouping),
}

/// Which values of a column are the same, and which are missing.
#[derive(Clone, Copy)]
pub(super) enum Grouping {
    Category(ValueType, Option<Fractions>),
    Number,
    Time,
    /// The model has no type for the column. `has_words` says whether the first rows have a word.
    Unread {
        has_words: bool,
    },
}

impl KeptReading {
    /// The reading of each kept field of `plan`.
    pub fn list(plan: &ReadPlan, context: &ReadContext) -> Vec<(usize, Self)> {
        let reading = |index: usize| {
            let kept = &context.kept[index];
            if kept.is_weight() {
                let name = Some(kept.name.clone());
                return Self::Weight(Column::new(name, ValueType::Float, Role::Weight));
            }
            if context.purpose != Purpose::Evaluation {
                return Self::Copy;
            }
            let field = plan.kept[index];
            let unread = Grouping::Unread { has_words: plan.kept_with_words.contains(&field) };
            let position = plan.fields.iter().position(|&other| other == Some(field));
            let Some(column) = position.map(|position| &context.schema.columns[position]) else {
                return Self::Group(unread);
            };
            Self::Group(match (column.role, column.value_type) {
                (Role::Label, _) if context.schema.target == Label::Classes => return Self::Class,
                (Role::Ignored | Role::Sequence, _) => unread,
                _ if column.length.is_some() => unread,
                (_, ValueType::Time) => Grouping::Time,
                (Role::Category, kind) if column.id_limit.is_none() => {
                    Grouping::Category(kind, column.fractions)
                }
                _ => Grouping::Number,
            })
        };
        plan.kept.iter().enumerate().map(|(index, &field)| (field, reading(index))).collect()
    }
}

impl Grouping {
    /// The name of the row's group, which is empty if the value is missing.
    pub fn name(self, row: &impl RowValues, field: usize, plan: &ReadPlan) -> OwnedValue {
        let value = row.value(field);
        let (locale, fractions) = match self {
            Self::Category(_, fractions) => (plan.category_locale(field), fractions),
            _ => (plan.locale, None),
        };
        let (value, kind) = match self {
            Self::Category(kind, _) => (value, kind),
            Self::Number => match (value, value.number(locale)) {
                (Value::Text(_) | Value::String(_), Parsed::Value(number)) if !is_whole(number) => {
                    (Value::Double(number), ValueType::Float)
                }
                _ => (value, ValueType::Float),
            },
            Self::Time => match value.time(locale) {
                Parsed::Value(time) => {
                    (Value::Time(time.with_midnight_as_date()), ValueType::String)
                }
                _ => (value, ValueType::Time),
            },
            Self::Unread { has_words } if is_missing_in_unread_column(value, has_words) => {
                (Value::Null, ValueType::String)
            }
            Self::Unread { .. } => (value, ValueType::String),
        };
        // Only a list has no spelling here, since any other such value has made its line bad.
        key::spelling_with_fractions(value, kind, fractions, locale, &mut Vec::new())
            .map_or_else(|_| copied_value(row, field), |name| OwnedValue::String(name.to_vec()))
    }
}

/// Among words, `NA` may be Namibia and `None` an answer. Every other missing value is missing.
fn is_missing_in_unread_column(value: Value<'_>, has_words: bool) -> bool {
    let may_be_word =
        |text: &[u8]| text.eq_ignore_ascii_case(b"NA") || text.eq_ignore_ascii_case(b"None");
    match value {
        Value::String(text) if may_be_word(text) => false,
        Value::Text(text) if has_words && may_be_word(text) => false,
        _ => value.number(Locale::PLAIN) == Parsed::Missing,
    }
}

/// The value that `predict` copies to its output. A list is copied as its items, with spaces
/// between them.
pub(super) fn copied_value(row: &impl RowValues, field: usize) -> OwnedValue {
    match row.original(field) {
        Value::List(length) => {
            let items: Vec<_> =
                (0..length).map(|index| row.item(field, index).to_string()).collect();
            OwnedValue::String(items.join(" ").into_bytes())
        }
        value => OwnedValue::new(value),
    }
}
