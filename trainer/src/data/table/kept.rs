//! Reads the columns that an option names: to copy them, to group by them, or as sample weights.

use super::plan::ReadPlan;
use crate::data::context::ReadContext;
use crate::data::schema::{Column, Role, ValueType};
use crate::data::value::{OwnedValue, RowValues, Value};

/// What becomes of a kept field's values.
pub(super) enum KeptReading {
    /// They are copied as the file has them.
    Copy,
    /// They are the sample weights. The column is for messages.
    Weight(Column),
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
            Self::Copy
        };
        plan.kept.iter().enumerate().map(|(index, &field)| (field, reading(index))).collect()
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
