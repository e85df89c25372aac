//! Holds what a job asks of its data against the encoding of the model that it continues.

use std::num::NonZeroU32;

use super::encoding::Encoding;
use super::request::{DataSpec, Needs, Request, Target};
use super::roles::{Guess, Traits};
use super::schema::{Format, Label, Role, Schema};
use super::values::Selector;
use crate::error::quoted;

impl Encoding {
    /// Refuses a setting that this encoding would override.
    pub(super) fn check_request(&self, request: &Request) -> Result<(), String> {
        let spec = request.merged();
        let difference = match asked_of(&self.schema, &spec, &request.needs) {
            Ok(asked) => difference(&self.schema, &asked),
            Err(problem) => return Err(format!("for the saved model's columns, {problem}")),
        };
        let other_count = spec.classes.is_some_and(|count| count.0 != self.classes.len());
        match difference.or(other_count.then(|| "the number of classes".to_owned())) {
            None => Ok(()),
            Some(what) => Err(format!(
                "this job and the model in --init_model_path differ in {what}; give the flags and the \
                 [data] that it was trained with, or infer the columns anew with \
                 --load_missing_parameter_strategy rand"
            )),
        }
    }

    /// What weights that were trained under `saved` would now take for something else.
    pub fn change_from(&self, saved: &Self) -> Option<String> {
        let other_classes = self.classes != saved.classes;
        difference(&saved.schema, &self.schema).or(other_classes.then(|| "the classes".to_owned()))
    }
}

/// `known`, with the settings applied to it.
fn asked_of(known: &Schema, spec: &DataSpec, needs: &Needs) -> Result<Schema, String> {
    let scaling = spec.scaling.unwrap_or(known.scaling);
    let image = spec.image.or(known.image);
    if known.format != Format::Table {
        let is_optional = needs.target == Target::OptionalClasses && known.target == Label::None;
        let target = if is_optional { Label::None } else { needs.target.label() };
        return Ok(Schema { target, image, ..known.clone() });
    }
    let label = known.columns.iter().position(|column| column.role == Role::Label);
    let label = label.and_then(|index| NonZeroU32::new(index as u32 + 1)).map(Selector::Number);
    let spec = DataSpec {
        label: spec.label.clone().or(label),
        separator: spec.separator.or(known.separator),
        image,
        ..spec.clone()
    };
    let traits = vec![Traits { has_values: true, is_whole: false }; known.columns.len()];
    let mut asked =
        Guess { columns: known.columns.clone(), traits, scaling }.into_schema(&spec, needs)?;
    for (name, members) in &known.groups {
        asked.groups.entry(name.clone()).or_insert_with(|| members.clone());
    }
    asked.counted = asked.counted.or(known.counted);
    Ok(asked)
}

fn difference(old: &Schema, new: &Schema) -> Option<String> {
    let column =
        (0..old.columns.len()).find(|&index| new.columns.get(index) != old.columns.get(index));
    let group = new.groups.keys().find(|name| old.groups.get(*name) != new.groups.get(*name));
    let others = [
        ("the format", old.format != new.format),
        ("the kind of label", old.target != new.target),
        ("--scaling", old.scaling != new.scaling),
        ("--separator", old.separator != new.separator),
        ("the size of the pictures", old.image != new.image),
        ("the column that the loss counts", old.counted != new.counted),
        ("their columns", old != new),
    ];
    (column.map(|index| format!("column {}", old.columns[index].title(index))))
        .or(group.map(|name| format!("the group {}", quoted(name))))
        .or(others.iter().find(|(_, differs)| *differs).map(|(what, _)| what.to_string()))
}
