//! The schema as the log shows it.

use super::encoding::Encoding;
use super::schema::{Column, Format, Fractions, Label, Role, ValueType};
use super::settings::{ImageShape, Scaling};
use crate::error::{listed, quoted};
use crate::option_names::CATEGORICAL;

impl Encoding {
    /// Logs the schema.
    pub fn log(&self) {
        for line in self.describe() {
            tracing::info!("{line}");
        }
    }

    /// The lines of the log: a summary, and then a list of columns under each heading that has any.
    pub(super) fn describe(&self) -> Vec<String> {
        let mut lines = vec![format!("{}; {}", self.describe_format(), self.describe_label())];
        for (heading, titles) in self.column_lists() {
            if !titles.is_empty() {
                lines.push(format!("{heading}: {titles}"));
            }
        }
        lines
    }

    fn describe_label(&self) -> String {
        match (self.schema.target, self.classes.as_slice()) {
            (Label::None, _) => "there is no label".to_owned(),
            (Label::Positive, _) => "every label is positive".to_owned(),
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
        }
    }

    fn describe_format(&self) -> String {
        let schema = &self.schema;
        match (schema.format, schema.image) {
            (Format::LibSvm, _) => "LibSVM features".to_owned(),
            (Format::Pictures, Some(ImageShape([channels, height, width]))) => {
                format!("pictures of {channels} channel(s), {height} high and {width} wide")
            }
            _ if schema.columns.iter().any(|column| column.name.is_some()) => {
                format!("{} named columns", schema.table_order().len())
            }
            _ => format!("{} columns and no header", schema.table_order().len()),
        }
    }

    /// Each heading, with the titles of the columns under it.
    fn column_lists(&self) -> Vec<(String, String)> {
        let schema = &self.schema;
        let scaling = match schema.scaling {
            Scaling::Standard => "standardised",
            Scaling::Log => "as standardised logarithms",
            Scaling::None => "as written",
        };
        let numeric =
            format!("numeric columns, {scaling} (name any that hold ids in {CATEGORICAL})");
        let titles = |is_listed: &dyn Fn(&Column) -> bool| {
            let indices =
                (0..schema.columns.len()).filter(|&index| is_listed(&schema.columns[index]));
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
        let roles = roles.map(|(heading, role)| {
            (heading.to_owned(), titles(&|column| column.role == role && !column.is_dropped))
        });
        let ids = ("ids kept as they are".to_owned(), titles(&|column| column.id_limit.is_some()));
        let types = [
            (ValueType::Boolean, "boolean"),
            (ValueType::Integer, "integer"),
            (ValueType::Float, "float"),
            (ValueType::Time, "time"),
            (ValueType::String, "string"),
        ];
        let types = types.map(|(value_type, name)| {
            (
                format!("of type {name}"),
                titles(&|column| column.value_type == value_type && !column.is_dropped),
            )
        });
        let vectors = schema.columns.iter().enumerate().filter_map(|(index, column)| {
            Some(format!("{} ({} numbers)", column.title(index), column.length?))
        });
        let fractions = |rule| titles(&|column| column.fractions == Some(rule));
        let notes = [
            ("categories in which 0.50 is 0.5".to_owned(), fractions(Fractions::Value)),
            ("codes in which 1.10 is not 1.1".to_owned(), fractions(Fractions::Digits)),
            ("vectors".to_owned(), listed(vectors)),
            (
                "columns with no values".to_owned(),
                titles(&|column| column.value_type == ValueType::Null),
            ),
            ("columns that only later files have".to_owned(), titles(&|column| column.is_late)),
            (
                "columns of an earlier job, which now count as missing".to_owned(),
                titles(&|column| column.is_dropped),
            ),
        ];
        let groups = schema
            .groups
            .iter()
            .map(|(name, columns)| (format!("group {}", quoted(name)), schema.titles(columns)));
        roles.into_iter().chain(types).chain([ids]).chain(notes).chain(groups).collect()
    }
}
