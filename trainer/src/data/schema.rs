//! What the columns of a data set are, and the shape of the records that they give.

use serde::{Deserialize, Serialize};

use crate::error::quoted;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "format", rename_all = "lowercase")]
pub(crate) enum Schema {
    Table { columns: Vec<Column> },
    LibSvm,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Column {
    /// `None` in a table without a header.
    pub name: Option<String>,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Role {
    Label,
    Number,
    Category,
    /// A first column without a name, as pandas and R write it. It is left out.
    RowNumber,
    /// A column with neither name nor values, as from a delimiter at the end of each line.
    Blank,
}

impl Column {
    /// The column as messages name it: by its header, or else by its number from 1.
    pub fn title(&self, index: usize) -> String {
        self.name
            .as_ref()
            .filter(|name| !name.is_empty())
            .map_or_else(|| (index + 1).to_string(), quoted)
    }
}

impl Schema {
    pub fn layout(&self) -> Widths {
        match self {
            Self::Table { columns } => {
                let count = |role| columns.iter().filter(|column| column.role == role).count();
                Widths {
                    numbers: count(Role::Number),
                    categories: count(Role::Category),
                    has_bag: false,
                }
            }
            Self::LibSvm => Widths { numbers: 0, categories: 0, has_bag: true },
        }
    }
}

/// What every record of a data set holds besides its label.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Widths {
    pub numbers: usize,
    /// Fields of exactly one key.
    pub categories: usize,
    /// Whether a last field holds any number of keys, each with a weight.
    pub has_bag: bool,
}

impl Widths {
    /// The fields that hold keys.
    pub fn fields(&self) -> usize {
        self.categories + usize::from(self.has_bag)
    }
}
