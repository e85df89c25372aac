//! How files become a model's input: the schema, the scaling of numbers and the classes.
//!
//! Rank 0's encoding is the job's. It is published through the shards and saved with the model.

use serde::{Deserialize, Serialize};

use super::layout::{Group, Layout};
use super::schema::{Column, Format, Label, MAX_COLUMNS, Role, Schema};
use super::values::{MAX_CLASSES, Scaling, Shape};
use crate::error::{listed, quoted};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Encoding {
    #[serde(flatten)]
    pub(super) schema: Schema,
    /// One for each numeric column.
    pub(super) moments: Vec<Moments>,
    /// The label of each class. Of two, the second is the positive one.
    pub classes: Vec<String>,
}

/// What a column's numbers are standardised by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Moments {
    pub mean: f64,
    pub std: f64,
}

impl Moments {
    pub const IDENTITY: Self = Self { mean: 0.0, std: 1.0 };

    /// A missing value counts as the mean, and so does any value of a column that never varied.
    pub fn standardise(&self, number: f32) -> f32 {
        if number.is_nan() || self.std == 0.0 {
            return 0.0;
        }
        ((f64::from(number) - self.mean) / self.std) as f32
    }
}

impl Encoding {
    pub fn layout(&self) -> Layout {
        let schema = &self.schema;
        let (mut numbers, mut fields) = (0, 0);
        let mut places = Vec::new();
        for column in &schema.columns {
            places.push(if column.role.is_field() { fields } else { numbers });
            numbers += usize::from(column.role == Role::Number);
            fields += usize::from(column.role.is_field());
        }
        let group = |columns: &[usize]| {
            let places = |wanted: fn(Role) -> bool| {
                let columns = columns.iter().filter(|&&index| wanted(schema.columns[index].role));
                columns.map(|&index| places[index]).collect()
            };
            Group { numbers: places(|role| role == Role::Number), fields: places(Role::is_field) }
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

    /// Whether the model sees other numbers than the columns hold.
    pub fn scales_numbers(&self) -> bool {
        self.schema.scaling != Scaling::None && !self.moments.is_empty()
    }

    /// Whether `other` fits the same cached records and the same model.
    pub fn is_interchangeable_with(&self, other: &Self) -> bool {
        self.schema == other.schema
            && self.classes == other.classes
            && self.moments.len() == other.moments.len()
    }

    /// An encoding that came from a file must pass this before anything else is done with it.
    pub fn check(&self) -> Result<(), String> {
        let schema = &self.schema;
        let is_table = schema.format == Format::Table;
        let has_role = |index: usize, wanted: fn(Role) -> bool| {
            schema.columns.get(index).is_some_and(|column| wanted(column.role))
        };
        let columns_fit = schema.columns.len() <= MAX_COLUMNS
            && schema.columns.is_empty() != is_table
            && schema.count(Role::Label) == usize::from(is_table && schema.target != Label::None)
            && schema.count(Role::Weight) <= 1;
        let are_finite = |moments: &Moments| moments.mean.is_finite() && moments.std.is_finite();
        let moments_fit =
            self.moments.len() == schema.count(Role::Number) && self.moments.iter().all(are_finite);
        let classes_fit = match schema.target {
            Label::Classes => (2..=MAX_CLASSES).contains(&self.classes.len()),
            Label::Number | Label::None => self.classes.is_empty(),
        };
        let image_fits = match (schema.format, schema.image) {
            (Format::Pictures, image) => matches!(image, Some(Shape([1 | 3, _, _]))),
            (_, image) => image.is_none_or(|shape| shape.values() == self.moments.len()),
        };
        let groups_fit =
            schema.groups.values().flatten().all(|&index| has_role(index, Role::is_feature));
        let counted_fits = schema.counted.is_none_or(|index| has_role(index, Role::is_field));
        let parts = [
            ("columns", columns_fit),
            ("moments", moments_fit),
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

    /// Says what was inferred, so that a wrong guess is seen before training is spent on it.
    pub fn log(&self) {
        self.describe().iter().for_each(|line| tracing::info!("{line}"));
    }

    pub(super) fn describe(&self) -> Vec<String> {
        let schema = &self.schema;
        let target = match (schema.target, self.classes.as_slice()) {
            (Label::None, _) => "there is no label".to_owned(),
            (Label::Number, _) => "the label is a number".to_owned(),
            (Label::Classes, [negative, positive]) => {
                format!("the label is {} (positive) or {}", quoted(positive), quoted(negative))
            }
            (Label::Classes, classes) => {
                format!(
                    "the label has {} classes: {}",
                    classes.len(),
                    listed(classes.iter().map(quoted))
                )
            }
        };
        let format = match (schema.format, schema.image) {
            (Format::LibSvm, _) => "LibSVM features".to_owned(),
            (Format::Pictures, Some(Shape([channels, height, width]))) => {
                format!("pictures of {channels} channel(s), {height} high and {width} wide")
            }
            _ if schema.columns.iter().any(|column| column.name.is_some()) => {
                format!("{} named columns", schema.columns.len())
            }
            _ => format!("{} columns and no header", schema.columns.len()),
        };
        let scaling = match schema.scaling {
            Scaling::Standard => "standardised",
            Scaling::Log => "as standardised logarithms",
            Scaling::None => "as written",
        };
        let numeric =
            format!("numeric columns, {scaling} (name any that hold ids in --categorical)");
        let titles = |wanted: &dyn Fn(&Column) -> bool| {
            let indices = (0..schema.columns.len()).filter(|&index| wanted(&schema.columns[index]));
            schema.titles(&indices.collect::<Vec<_>>())
        };
        let roles = [
            ("label column", Role::Label),
            ("sample weights", Role::Weight),
            (&numeric, Role::Number),
            ("categorical columns", Role::Category),
            ("multi-valued columns", Role::Sequence),
            ("columns left out", Role::Ignored),
        ];
        let roles = roles
            .map(|(heading, role)| (heading.to_owned(), titles(&|column| column.role == role)));
        let ids = ("ids kept as they are".to_owned(), titles(&|column| column.id_limit.is_some()));
        let groups = schema
            .groups
            .iter()
            .map(|(name, columns)| (format!("group {}", quoted(name)), schema.titles(columns)));
        let lists =
            roles.into_iter().chain([ids]).chain(groups).filter(|(_, titles)| !titles.is_empty());
        let lists = lists.map(|(heading, titles)| format!("{heading}: {titles}"));
        [format!("{format}; {target}")].into_iter().chain(lists).collect()
    }
}
