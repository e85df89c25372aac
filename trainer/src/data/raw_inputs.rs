//! Describes a row's numbers and fields, for an exported model that scales and looks them up itself.

use serde::Serialize;

use super::encoding::Encoding;
use super::schema::{Column, Format, Fractions, ValueType};
use super::settings::Scaling;

/// Where each number and each field of a table's row comes from, in the order of a batch.
pub(crate) struct RawInputs {
    pub numbers: Vec<RawNumber>,
    pub fields: Vec<RawField>,
    pub scaling: Scaling,
    /// What stands between the items of a list in a text file. `None` is white space.
    pub separator: Option<char>,
}

/// What the caller of an exported model must know of a column.
#[derive(Clone, Serialize)]
pub(crate) struct InputColumn {
    /// The column's name, or else its number from 1.
    pub name: String,
    #[serde(rename = "type")]
    value_type: ValueType,
    #[serde(skip_serializing_if = "Option::is_none")]
    fractions: Option<Fractions>,
    /// For a number in a column of vectors, its index in the vector.
    #[serde(skip_serializing_if = "Option::is_none")]
    item: Option<usize>,
    /// If set, the values are whole numbers below this limit, and are used as keys without hashing.
    #[serde(skip_serializing_if = "Option::is_none")]
    id_limit: Option<u64>,
}

/// One number of a row, and how it is standardised.
pub(crate) struct RawNumber {
    /// `None` for a dropped column, which is always missing.
    pub column: Option<InputColumn>,
    pub mean: f64,
    pub std: f64,
    /// The range to which the number is clamped first.
    pub range: Option<[f64; 2]>,
    /// Whether the number is rounded to 32 bits before it is standardised, as in format 1.
    pub is_32_bit: bool,
}

/// One categorical or multi-valued column.
pub(crate) struct RawField {
    /// `None` for a dropped column, which has no key.
    pub column: Option<InputColumn>,
    pub has_key_list: bool,
}

impl Encoding {
    /// Returns `None` if the data is no table.
    pub fn raw_inputs(&self) -> Option<RawInputs> {
        let schema = &self.schema;
        let input = |index: usize, column: &Column, item: usize| {
            (!column.is_dropped).then(|| InputColumn {
                name: column.selector(index),
                value_type: column.value_type,
                fractions: column.fractions,
                item: column.length.map(|_| item),
                id_limit: column.id_limit,
            })
        };
        let places = (schema.columns.iter().enumerate()).flat_map(|(index, column)| {
            (0..column.numbers()).map(move |item| (index, column, item))
        });
        let numbers = places.zip(&self.moments).map(|((index, column, item), moments)| RawNumber {
            column: input(index, column, item),
            mean: moments.mean,
            std: moments.std,
            range: moments.range,
            is_32_bit: column.value_type == ValueType::Untyped,
        });
        let fields = schema.fields().map(|(index, column)| RawField {
            column: input(index, column, 0),
            has_key_list: column.has_key_list(),
        });
        (schema.format == Format::Table).then(|| RawInputs {
            numbers: numbers.collect(),
            fields: fields.collect(),
            scaling: schema.scaling,
            separator: schema.separator,
        })
    }
}
