//! What a model knows of its data: the format, and each column's name, type and role.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::settings::{ImageShape, Scaling};
use crate::error::quoted;

/// The most columns of a table, and the most numbers in all of its columns together.
pub(super) const MAX_COLUMNS: usize = 100_000;

/// The format of a data set, and the name, type and role of each column. A schema has no delimiter,
/// header or text encoding, since each file may be saved in its own way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Schema {
    pub format: Format,
    pub target: Label,
    /// The columns, in the order in which the model reads them. A continued model only adds to the
    /// end, so that every column keeps its rows and weights.
    pub columns: Vec<Column>,
    /// What stands between the items of a list in a text file. `None` is white space.
    pub separator: Option<char>,
    pub scaling: Scaling,
    pub image: Option<ImageShape>,
    /// The indices in `columns` of each group's members.
    pub groups: BTreeMap<String, Vec<usize>>,
    /// The index of the column whose values are counted.
    pub counted: Option<usize>,
    /// If set, LibSVM's ids must be below this limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id_limit: Option<u64>,
    /// The model has been trained on tables of several layouts, so columns can be found only by
    /// name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub needs_header: bool,
    /// A training file with decimal commas wrote a whole number as `1.234`. So new data must show
    /// that such a number has a fraction, and it is not assumed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_thousands_points: bool,
}

/// The family of file formats that a data set is in. All files of a data set have the same one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Format {
    /// Delimited text, Parquet, or PaddleRec's slots.
    Table,
    LibSvm,
    Pictures,
}

/// How the label of each record is read.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Label {
    Classes,
    Number,
    /// The loss treats every row as a positive example, so a label column must say yes in every
    /// row.
    Positive,
    None,
}

/// One column of a table, as the model knows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Column {
    /// The name in lower case, unless another name differs only in case. `None` in a table without
    /// names.
    pub name: Option<String>,
    /// The type of the column's values, or of the items of its lists.
    #[serde(rename = "type", default, skip_serializing_if = "is_default")]
    pub value_type: ValueType,
    pub role: Role,
    /// Set for a column of hashed keys in which training saw numbers with decimals. In any other
    /// column, and in any column of an older model, a fraction stays as it is written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fractions: Option<Fractions>,
    /// Set for a numeric column of times, except in an older model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub times: Option<Times>,
    /// Set for a numeric column that holds a vector.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length: Option<usize>,
    /// If set, the values are whole numbers below this limit, and are used as keys without hashing.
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
    /// The result does not depend on this input or sample weight, so a file with a header may lack
    /// it.
    #[serde(skip)]
    pub is_unread: bool,
}

/// The type of a column's values, which decides how text becomes a number or a key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ValueType {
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

/// What makes the key of a number with decimals. The decimal mark never does.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Fractions {
    /// `0.50` and `0.5` are the same category.
    Value,
    /// The numbers are codes, and `1.10` is not `1.1`.
    Digits,
}

/// What the seconds in a column of times count.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Times {
    /// Dates and timestamps, which count from 1970.
    Dates,
    /// Times of day, and durations.
    Spans,
}

/// What the model uses a column for.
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
    /// Whether a column of this role gives keys.
    pub fn is_field(self) -> bool {
        matches!(self, Self::Category | Self::Sequence)
    }

    /// Whether a column of this role is an input of the model.
    pub fn is_feature(self) -> bool {
        self == Self::Number || self.is_field()
    }
}

impl Column {
    pub fn new(name: Option<String>, value_type: ValueType, role: Role) -> Self {
        let (length, id_limit, position) = (None, None, None);
        Self {
            name,
            value_type,
            role,
            fractions: None,
            times: None,
            length,
            id_limit,
            position,
            is_dropped: false,
            is_late: false,
            is_unread: false,
        }
    }

    /// The column as messages name it: by its header, or else by its number from 1.
    pub fn title(&self, index: usize) -> String {
        self.known_name().map_or_else(|| self.selector(index), quoted)
    }

    /// The column as an option names it.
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
    /// Creates a schema with no columns.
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
            has_thousands_points: false,
        }
    }

    pub fn count(&self, role: Role) -> usize {
        self.columns.iter().filter(|column| column.role == role).count()
    }

    /// The numbers in a row of a table.
    pub fn numbers(&self) -> usize {
        self.columns.iter().map(Column::numbers).fold(0, usize::saturating_add)
    }

    /// Whether both schemas give the same records. Types that affect no key and no number may
    /// differ.
    pub fn gives_same_records_as(&self, other: &Self) -> bool {
        let without_irrelevant_types = |schema: &Self| {
            let mut schema = schema.clone();
            for column in &mut schema.columns {
                let type_affects_number =
                    matches!(column.value_type, ValueType::Untyped | ValueType::Time);
                if !(column.role.is_field() || (column.role == Role::Number && type_affects_number))
                {
                    column.value_type = ValueType::Null;
                }
            }
            schema
        };
        without_irrelevant_types(self) == without_irrelevant_types(other)
    }

    /// Lists columns for the log. In a long list, a run of neighbours is shortened to its first and
    /// last.
    pub fn titles(&self, indices: &[usize]) -> String {
        const MAX_LISTED_IN_FULL: usize = 40;
        let title = |index: usize| self.columns[index].title(index);
        let runs = indices.chunk_by(|&a, &b| indices.len() > MAX_LISTED_IN_FULL && a + 1 == b);
        let runs = runs.map(|run| match *run {
            [first, .., last] => format!("{} to {}", title(first), title(last)),
            _ => title(run[0]),
        });
        runs.collect::<Vec<_>>().join(", ")
    }

    /// The bytes of a picture, if the records are pictures.
    pub fn pixels(&self) -> usize {
        self.image.filter(|_| self.format == Format::Pictures).map_or(0, ImageShape::values)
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

    /// The index of the counted column among the fields.
    pub fn counted_field(&self) -> Option<usize> {
        let counted = self.counted?;
        self.fields().position(|(index, _)| index == counted)
    }
}

/// For each of `columns`, finds its index among a header's `names`. Names match exactly, or else in
/// any case. Columns of the same name keep their order.
pub(super) fn fields_by_name(names: &[String], columns: &[Column]) -> Vec<Option<usize>> {
    let mut fields = vec![None; columns.len()];
    let mut is_claimed = vec![false; names.len()];
    for spelling in [str::to_owned, str::to_lowercase] {
        let mut unclaimed = HashMap::<_, Vec<usize>>::new();
        for field in (0..names.len()).rev().filter(|&field| !is_claimed[field]) {
            unclaimed.entry(spelling(&names[field])).or_default().push(field);
        }
        for (field, column) in fields.iter_mut().zip(columns) {
            if field.is_none()
                && !column.is_dropped
                && let Some(name) = &column.name
            {
                *field = unclaimed.get_mut(&spelling(name)).and_then(Vec::pop);
                if let Some(field) = *field {
                    is_claimed[field] = true;
                }
            }
        }
    }
    fields
}
