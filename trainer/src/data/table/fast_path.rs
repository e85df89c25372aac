//! Converts and profiles the usual values of a column in one go, so that each is parsed or hashed
//! once. The results are those of the general path, which handles all other values.

use super::plan::ReadPlan;
use crate::data::profile::ColumnStats;
use crate::data::record::Record;
use crate::data::schema::{Column, Label, Role, ValueType};
use crate::data::settings::Scaling;
use crate::data::value::number::{Parsed, ShortNumber};
use crate::data::value::{Value, key};

/// A column of the schema whose usual values take a fast path.
#[derive(Clone, Copy)]
pub(super) struct FastColumn {
    kind: Kind,
    /// The file's field that holds the column.
    pub field: usize,
    /// The column of the profile to which the fast path adds each value, if any.
    pub profile_column: Option<usize>,
}

/// What the usual values of a column are.
#[derive(Clone, Copy)]
enum Kind {
    Number,
    Word,
    Id,
    /// A class's label of one digit.
    Digit,
}

impl FastColumn {
    /// Returns `None` if the column has no fast path.
    pub fn of(column: &Column, target: Label, field: usize) -> Option<Self> {
        let kind = match (column.role, column.value_type) {
            _ if column.length.is_some() || column.id_limit.is_some() => return None,
            (Role::Number, ValueType::Integer | ValueType::Float) => Kind::Number,
            (Role::Category, ValueType::String | ValueType::Untyped) => Kind::Word,
            (Role::Category, ValueType::Integer) => Kind::Id,
            (Role::Label, _) if target == Label::Classes => Kind::Digit,
            _ => return None,
        };
        Some(Self { kind, field, profile_column: None })
    }

    /// Adds a usual value to `record` and to `profile`. Returns false, and changes nothing, for any
    /// other value.
    #[inline(always)]
    pub fn convert(
        &self,
        value: Value<'_>,
        scaling: Scaling,
        plan: &ReadPlan,
        record: &mut Record,
        profile: &mut [ColumnStats],
    ) -> bool {
        let stats = self.profile_column.map(|column| &mut profile[column]);
        match (self.kind, value) {
            // Hashed ids of eight bytes are common, and a constant length saves many branches.
            (Kind::Word, Value::Text(text)) if let Ok(id) = <&[u8; 8]>::try_from(text) => {
                return convert_word(id, plan, record, stats);
            }
            (Kind::Word, Value::Text(text)) => return convert_word(text, plan, record, stats),
            (Kind::Digit, Value::Text(text @ &[digit @ b'0'..=b'9'])) => {
                record.label.push(digit.into());
                if let Some(stats) = stats {
                    let number = ShortNumber { digits: (digit - b'0').into(), decimals: None };
                    stats.add_short_text(number, text);
                }
                return true;
            }
            (Kind::Number, Value::Text(b"")) => {
                record.numbers.push(f64::NAN);
                return true;
            }
            (Kind::Number, Value::Text(text))
                if let Some(number) = plan.locale.notation.read_short(text) =>
            {
                record.numbers.push(scaling.apply_to_short(number));
                if let Some(stats) = stats {
                    stats.add_short_text(number, text);
                }
                return true;
            }
            (Kind::Number, _) => match value.number(plan.locale) {
                Parsed::Value(number) if (number as f32).is_finite() => {
                    record.numbers.push(scaling.apply(number))
                }
                Parsed::Missing => record.numbers.push(f64::NAN),
                _ => return false,
            },
            (Kind::Word, Value::String(text)) if key::is_plain_word(text) => {
                record.keys.push(key::hash(text))
            }
            (Kind::Id, Value::Text(text)) if key::is_plain_id(text) => {
                record.keys.push(key::hash(text))
            }
            _ => return false,
        }
        if let Some(stats) = stats {
            stats.add(value, plan.profile_locale);
        }
        true
    }
}

/// Does the work of [`FastColumn::convert`] for text in a column of words.
#[inline(always)]
fn convert_word(
    text: &[u8],
    plan: &ReadPlan,
    record: &mut Record,
    stats: Option<&mut ColumnStats>,
) -> bool {
    if !key::is_plain_word(text) {
        return false;
    }
    let key = key::hash(text);
    record.keys.push(key);
    if let Some(stats) = stats {
        stats.add_plain_text(text, key, plan.profile_locale);
    }
    true
}
