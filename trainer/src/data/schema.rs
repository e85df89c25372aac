//! How files are read as records: their format, and what each column is.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::values::{Scaling, Shape};
use crate::error::quoted;

pub(super) const MAX_COLUMNS: usize = 100_000;

/// It says nothing of how a file was saved, since each file may be saved in its own way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Schema {
    pub format: Format,
    pub target: Label,
    pub columns: Vec<Column>,
    /// `None` is white space.
    pub separator: Option<char>,
    pub scaling: Scaling,
    pub image: Option<Shape>,
    /// Places in `columns`.
    pub groups: BTreeMap<String, Vec<usize>>,
    /// The place in `columns` of the one whose values are counted.
    pub counted: Option<usize>,
    /// What LibSVM's ids must be below.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id_limit: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Format {
    Table,
    LibSvm,
    Pictures,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Label {
    Classes,
    Number,
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Column {
    /// In lower case, unless another differs only in case. `None` in a table without names.
    pub name: Option<String>,
    pub role: Role,
    /// If set, the values are whole numbers below it, and are their own keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id_limit: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Role {
    Label,
    Weight,
    Number,
    Category,
    Sequence,
    Ignored,
    /// A column with neither name nor values, which must stay so.
    Blank,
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
    pub fn new(name: Option<String>, role: Role) -> Self {
        Self { name, role, id_limit: None }
    }

    /// The column as messages name it: by its header, or else by its number from 1.
    pub fn title(&self, index: usize) -> String {
        let name = self.name.as_ref().filter(|name| !name.is_empty());
        name.map_or_else(|| (index + 1).to_string(), quoted)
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
        }
    }

    pub fn count(&self, role: Role) -> usize {
        self.columns.iter().filter(|column| column.role == role).count()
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

    /// For each field of a table, whether it is a sequence.
    pub fn fields(&self) -> impl Iterator<Item = bool> {
        let fields = self.columns.iter().filter(|column| column.role.is_field());
        fields.map(|column| column.role == Role::Sequence)
    }

    /// The counted column's place among the fields.
    pub fn counted_field(&self) -> Option<usize> {
        let before = self.columns.iter().take(self.counted?);
        Some(before.filter(|column| column.role.is_field()).count())
    }
}
