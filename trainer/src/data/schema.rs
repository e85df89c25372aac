//! What a model knows of its data: the format, and each column's name, type and role.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::settings::{Scaling, Shape};
use crate::error::quoted;

/// The most columns of a table, and the most numbers in all of its columns together.
pub(super) const MAX_COLUMNS: usize = 100_000;

/// It says nothing of how a file was saved, since each file may be saved in its own way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Schema {
    pub format: Format,
    pub target: Label,
    /// In the order in which the model reads them. A continued model only adds to the end, so that
    /// every column keeps its rows and weights.
    pub columns: Vec<Column>,
    /// What stands between the items of a list in a text file. `None` is white space.
    pub separator: Option<char>,
    pub scaling: Scaling,
    pub image: Option<Shape>,
    /// The indices in `columns` of each group's members.
    pub groups: BTreeMap<String, Vec<usize>>,
    /// The index of the column whose values are counted.
    pub counted: Option<usize>,
    /// What LibSVM's ids must be below.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id_limit: Option<u64>,
    /// The model has been trained on tables of several layouts, so a field's position says nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub needs_header: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Format {
    /// Delimited text, Parquet, or PaddleRec's slots.
    Table,
    LibSvm,
    Pictures,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Label {
    Classes,
    Number,
    /// The loss takes every row for a positive one, and a label must not say otherwise.
    Positive,
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Column {
    /// In lower case, unless another differs only in case. `None` in a table without names.
    pub name: Option<String>,
    /// The type of the column's values, or of the items of its lists.
    #[serde(rename = "type", default, skip_serializing_if = "is_default")]
    pub value_type: Type,
    pub role: Role,
    /// Set for a numeric column that holds a vector.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length: Option<usize>,
    /// If set, the values are whole numbers below it, and are their own keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id_limit: Option<u64>,
    /// The column's index in the training table, if that is not its index in the schema.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<usize>,
    /// The column was an input of an earlier job. It keeps its weights, and is always missing.
    #[serde(rename = "dropped", default, skip_serializing_if = "is_default")]
    pub is_dropped: bool,
    /// The first training files lack the column, and their rows count as missing it.
    #[serde(rename = "late", default, skip_serializing_if = "is_default")]
    pub is_late: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Type {
    /// A column that is not read, or one from a model of format 1, which stored no types. The
    /// values of the latter give the keys and the 32-bit numbers that the model was trained on.
    #[default]
    Untyped,
    /// The column has no values.
    Null,
    Boolean,
    Integer,
    Float,
    /// A date, a timestamp, a time of day or a duration. As a number it is in seconds.
    Time,
    String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Role {
    Label,
    Weight,
    Number,
    Category,
    Sequence,
    /// Format 1 calls a column without a name or values "blank".
    #[serde(alias = "blank")]
    Ignored,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Role {
    /// Whether it gives keys.
    pub fn is_field(self) -> bool {
        matches!(self, Self::Category | Self::Sequence)
    }

    pub fn is_feature(self) -> bool {
        self == Self::Number || self.is_field()
    }
}

impl Column {
    pub fn new(name: Option<String>, value_type: Type, role: Role) -> Self {
        let (length, id_limit, position) = (None, None, None);
        Self {
            name,
            value_type,
            role,
            length,
            id_limit,
            position,
            is_dropped: false,
            is_late: false,
        }
    }

    /// The column as messages name it: by its header, or else by its number from 1.
    pub fn title(&self, index: usize) -> String {
        self.known_name().map_or_else(|| self.selector(index), quoted)
    }

    /// The column as a flag names it.
    pub fn selector(&self, index: usize) -> String {
        let number = self.position.unwrap_or(index).saturating_add(1);
        self.known_name().map_or_else(|| number.to_string(), str::to_owned)
    }

    /// `None` if the table has no header, or the header is blank here.
    pub fn known_name(&self) -> Option<&str> {
        self.name.as_deref().filter(|name| !name.is_empty())
    }

    /// How many of a row's numbers are this column's.
    pub fn numbers(&self) -> usize {
        if self.role == Role::Number { self.length.unwrap_or(1) } else { 0 }
    }

    /// Whether a row has any number of keys in this column, and not exactly one.
    pub fn has_key_list(&self) -> bool {
        self.role == Role::Sequence || (self.role == Role::Category && self.is_dropped)
    }
}

impl Schema {
    /// One with no columns.
    pub fn new(format: Format, target: Label) -> Self {
        Self {
            format,
            target,
            columns: Vec::new(),
            separator: None,
            scaling: Scaling::None,
            image: None,
            groups: BTreeMap::new(),
            counted: None,
            id_limit: None,
            needs_header: false,
        }
    }

    pub fn count(&self, role: Role) -> usize {
        self.columns.iter().filter(|column| column.role == role).count()
    }

    /// The numbers in a row of a table.
    pub fn numbers(&self) -> usize {
        self.columns.iter().map(Column::numbers).fold(0, usize::saturating_add)
    }

    /// Whether both give the same records. Types that decide no key and no number may differ.
    pub fn reads_like(&self, other: &Self) -> bool {
        let reduced = |schema: &Self| {
            let mut schema = schema.clone();
            for column in &mut schema.columns {
                let decides = matches!(column.value_type, Type::Untyped | Type::Time);
                if !(column.role.is_field() || (column.role == Role::Number && decides)) {
                    column.value_type = Type::Null;
                }
            }
            schema
        };
        reduced(self) == reduced(other)
    }

    /// Some columns as the log lists them. Among many, a run of neighbours is given by its ends.
    pub fn titles(&self, indices: &[usize]) -> String {
        const MANY: usize = 40;
        let title = |index: usize| self.columns[index].title(index);
        let runs = indices.chunk_by(|&a, &b| indices.len() > MANY && a + 1 == b);
        let runs = runs.map(|run| match *run {
            [first, .., last] => format!("{} to {}", title(first), title(last)),
            _ => title(run[0]),
        });
        runs.collect::<Vec<_>>().join(", ")
    }

    /// The bytes of a picture, if the records are pictures.
    pub fn pixels(&self) -> usize {
        self.image.filter(|_| self.format == Format::Pictures).map_or(0, Shape::values)
    }

    /// The indices of the columns that the training table has, in that table's order.
    pub fn table_order(&self) -> Vec<usize> {
        let present = (0..self.columns.len()).filter(|&index| !self.columns[index].is_dropped);
        let mut order: Vec<usize> = present.collect();
        order.sort_by_key(|&index| self.columns[index].position.unwrap_or(index));
        order
    }

    /// The columns that give keys, each with its index.
    pub fn fields(&self) -> impl Iterator<Item = (usize, &Column)> {
        self.columns.iter().enumerate().filter(|(_, column)| column.role.is_field())
    }

    /// The counted column's place among the fields.
    pub fn counted_field(&self) -> Option<usize> {
        let counted = self.counted?;
        self.fields().position(|(index, _)| index == counted)
    }
}
