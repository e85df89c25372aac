//! How files become a model's input: the schema, the scaling of numbers and the classes.
//!
//! Rank 0's encoding is the job's. It is published through the shards and saved with the model.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::layout::{Group, Layout};
use super::schema::{Column, Format, Label, MAX_COLUMNS, Role, Schema};
use super::settings::{ImageShape, MAX_CLASSES, Scaling};

/// Everything needed to turn a file's values into a model's input. A saved model stores its
/// encoding, so that new data is read as the training data was.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Encoding {
    #[serde(flatten)]
    pub(super) schema: Schema,
    /// The scaling of each number of a row.
    pub(super) moments: Vec<Moments>,
    /// What training saw of each field. Empty in a model of format 1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) fields: Vec<FieldStats>,
    /// The label of each class. With two classes, the second is the positive one.
    pub classes: Vec<String>,
}

/// The mean and standard deviation by which one numeric input is standardised.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Moments {
    pub mean: f64,
    pub std: f64,
    /// For a column of times, the earliest and latest time in the data that set the scale. Other
    /// times are clamped to this range, since every later day would otherwise push the scores
    /// further from anything that was trained.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub range: Option<[f64; 2]>,
}

/// What training saw of a categorical or multi-valued column.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct FieldStats {
    /// Values recurred in training, so new data is expected to have some of the same values.
    pub repeats: bool,
    /// Some rows had no value.
    pub has_missing: bool,
    /// The column had one value, or none.
    pub is_constant: bool,
}

/// The name and training statistics of a categorical or multi-valued column, for `predict`'s report
/// of unseen values.
pub(crate) struct FieldSummary {
    pub name: String,
    pub stats: Option<FieldStats>,
}

impl Moments {
    pub const IDENTITY: Self = Self { mean: 0.0, std: 1.0, range: None };
}

impl Encoding {
    /// Lets a file lack training's column of sample weights, and skips that column if it is there.
    pub fn leave_weights_unread(&mut self) {
        for column in &mut self.schema.columns {
            column.is_unread |= column.role == Role::Weight;
        }
    }

    pub fn layout(&self) -> Layout {
        let schema = &self.schema;
        let (mut numbers, mut fields) = (0, 0);
        // For each column, its indices among a row's numbers or among a row's fields.
        let mut ranges = Vec::new();
        for column in &schema.columns {
            let (next_index, count) = if column.role.is_field() {
                (&mut fields, 1)
            } else {
                (&mut numbers, column.numbers())
            };
            ranges.push(*next_index..*next_index + count);
            *next_index += count;
        }
        let group = |columns: &[usize]| {
            let indices = |accepts_role: fn(Role) -> bool| {
                let columns =
                    columns.iter().filter(|&&index| accepts_role(schema.columns[index].role));
                columns.flat_map(|&index| ranges[index].clone()).collect()
            };
            Group { numbers: indices(|role| role == Role::Number), fields: indices(Role::is_field) }
        };
        Layout {
            numbers: numbers + schema.pixels(),
            image: schema.image.map(|shape| shape.0),
            fields: fields + usize::from(schema.format == Format::LibSvm),
            classes: self.classes.len(),
            groups: schema
                .groups
                .iter()
                .map(|(name, columns)| (name.clone(), group(columns)))
                .collect(),
        }
    }

    /// The field that identifies an item, if the loss has one.
    pub fn item_field(&self) -> Option<usize> {
        self.schema.counted_field()
    }

    /// Returns this encoding for files that need only the columns of `inputs`. Every other input
    /// is read as missing.
    pub fn reading_only(&self, inputs: &Group) -> Self {
        let [numbers, fields] = [&inputs.numbers, &inputs.fields].map(BTreeSet::from_iter);
        let (mut encoding, mut number, mut field) = (self.clone(), 0, 0);
        for column in &mut encoding.schema.columns {
            // A group has all of a column's numbers or none, so the first one tells.
            column.is_unread = match column.role {
                Role::Number => !numbers.contains(&number),
                role => role.is_field() && !fields.contains(&field),
            };
            number += column.numbers();
            field += usize::from(column.role.is_field());
        }
        encoding
    }

    /// For each column, whether it is an input that never varied in training.
    pub(super) fn constant_columns(&self) -> Vec<bool> {
        let (mut moments, mut fields) = (self.moments.iter(), self.fields.iter());
        let is_constant = |column: &Column| match column.role {
            Role::Number => {
                moments.by_ref().take(column.numbers()).filter(|moments| moments.std > 0.0).count()
                    == 0
            }
            Role::Category | Role::Sequence => fields.next().is_some_and(|stats| stats.is_constant),
            _ => false,
        };
        self.schema.columns.iter().map(is_constant).collect()
    }

    /// For each number of the `saved` model, whether it varies now for the first time. The weights
    /// of such a number have never been trained.
    pub fn numbers_new_since(&self, saved: &Self) -> Vec<bool> {
        let pairs = saved.moments.iter().zip(&self.moments);
        pairs.map(|(saved, current)| saved.std == 0.0 && current.std > 0.0).collect()
    }

    /// Returns a summary for each field, or `None` for a column that is dropped or unread.
    pub fn field_summaries(&self) -> Vec<Option<FieldSummary>> {
        let names = self.schema.fields().map(|(index, column)| {
            (!column.is_dropped && !column.is_unread).then(|| column.selector(index))
        });
        let libsvm = (self.schema.format == Format::LibSvm).then(|| Some("features".to_owned()));
        let summary = |(field, name): (usize, Option<String>)| {
            Some(FieldSummary { name: name?, stats: self.fields.get(field).copied() })
        };
        names.chain(libsvm).enumerate().map(summary).collect()
    }

    /// Whether numeric columns are scaled before the model reads them.
    pub fn scales_numbers(&self) -> bool {
        self.schema.scaling != Scaling::None && !self.moments.is_empty()
    }

    /// Whether `other` fits the same cached records and the same model.
    pub fn is_interchangeable_with(&self, other: &Self) -> bool {
        self.schema == other.schema
            && self.classes == other.classes
            && self.moments.len() == other.moments.len()
    }

    /// Checks that the parts of the encoding agree. Call this first on an encoding that was read
    /// from a file.
    pub fn check(&self) -> Result<(), String> {
        let schema = &self.schema;
        let is_table = schema.format == Format::Table;
        let has_role = |index: usize, accepts_role: fn(Role) -> bool| {
            schema.columns.get(index).is_some_and(|column| accepts_role(column.role))
        };
        let columns_fit = schema.columns.len() <= MAX_COLUMNS
            && schema.columns.is_empty() != is_table
            && schema.count(Role::Label) == usize::from(is_table && schema.target != Label::None)
            && schema.count(Role::Weight) <= 1
            && schema.columns.iter().all(|column| {
                column.length != Some(0) && (column.role.is_feature() || !column.is_dropped)
            });
        let are_finite = |moments: &Moments| moments.mean.is_finite() && moments.std.is_finite();
        let fields_fit =
            [0, schema.fields().count() + usize::from(schema.format == Format::LibSvm)]
                .contains(&self.fields.len());
        let moments_fit =
            self.moments.len() == schema.numbers() && self.moments.iter().all(are_finite);
        let classes_fit = match schema.target {
            Label::Classes => (2..=MAX_CLASSES).contains(&self.classes.len()),
            Label::Number | Label::Positive | Label::None => self.classes.is_empty(),
        };
        let image_fits = match (schema.format, schema.image) {
            (Format::Pictures, image) => matches!(image, Some(ImageShape([1 | 3, _, _]))),
            (_, image) => image.is_none_or(|shape| shape.values() == self.moments.len()),
        };
        let groups_fit =
            schema.groups.values().flatten().all(|&index| has_role(index, Role::is_feature));
        let counted_fits = schema.counted.is_none_or(|index| has_role(index, Role::is_field));
        let parts = [
            ("columns", columns_fit),
            ("moments", moments_fit),
            ("fields", fields_fit),
            ("classes", classes_fit),
            ("image", image_fits),
            ("groups", groups_fit),
            ("counted", counted_fits),
        ];
        match parts.iter().find(|(_, fits)| !fits) {
            Some((key, _)) => Err(format!("the encoding's {key:?} does not fit the rest of it")),
            None => Ok(()),
        }
    }
}
