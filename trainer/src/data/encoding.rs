//! How records become a model's input: the columns, the scaling of numbers and the classes.
//!
//! Rank 0's encoding is the job's. It is published through the shards and saved with the model.

use serde::{Deserialize, Serialize};

use super::schema::{Role, Schema};
use crate::error::{listed, quoted};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Encoding {
    #[serde(flatten)]
    pub schema: Schema,
    /// One for each numeric column.
    pub scaling: Vec<Scaling>,
    /// The labels in ascending order. Of two, the second is the positive one.
    pub classes: Vec<String>,
}

/// A column's mean and standard deviation in the training data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Scaling {
    pub mean: f64,
    pub std: f64,
}

impl Scaling {
    /// A missing value counts as the mean, and so does any value of a column that never varied.
    pub fn apply(&self, number: f32) -> f32 {
        if number.is_nan() || self.std == 0.0 {
            return 0.0;
        }
        ((f64::from(number) - self.mean) / self.std) as f32
    }
}

impl Encoding {
    pub fn layout(&self) -> super::Layout {
        let widths = self.schema.layout();
        super::Layout {
            numbers: widths.numbers,
            fields: widths.fields(),
            classes: self.classes.len(),
            ..Default::default()
        }
    }

    pub fn check(&self) -> Result<(), String> {
        match self.classes.len() >= 2 && self.scaling.len() == self.schema.layout().numbers {
            true => Ok(()),
            false => Err("its classes or scaling do not fit its columns".to_owned()),
        }
    }

    /// Whether `other` fits the same cached records and the same model.
    pub fn is_interchangeable_with(&self, other: &Self) -> bool {
        self.schema == other.schema
            && self.classes == other.classes
            && self.scaling.len() == other.scaling.len()
    }

    /// Says what was inferred, so that a wrong guess is seen before training is spent on it.
    pub fn log(&self) {
        let classes = match self.classes.as_slice() {
            [negative, positive] => {
                format!("{} (positive) or {}", quoted(positive), quoted(negative))
            }
            classes => format!("{} classes, {}", classes.len(), listed(classes.iter().map(quoted))),
        };
        let Schema::Table { columns } = &self.schema else {
            return tracing::info!("LibSVM features; the label is {classes}");
        };
        let titles = |role| {
            let columns = columns.iter().enumerate().filter(|(_, column)| column.role == role);
            listed(columns.map(|(index, column)| column.title(index)))
        };
        let header = if columns.iter().any(|column| column.name.is_some()) { "a" } else { "no" };
        tracing::info!(
            "{} columns and {header} header; the label is column {}: {classes}",
            columns.len(),
            titles(Role::Label)
        );
        for (role, heading) in [
            (Role::Number, "numeric columns (name any that hold ids in --categorical)"),
            (Role::Category, "categorical columns"),
            (Role::RowNumber, "column left out as row numbers, for having no name"),
        ] {
            let titles = titles(role);
            if !titles.is_empty() {
                tracing::info!("{heading}: {titles}");
            }
        }
    }
}
