//! Decides which fields of one file are read, profiled or copied to the output.

use std::collections::BTreeMap;

use super::placement::{FieldMap, by_name};
use crate::data::context::{KeptColumn, Purpose, ReadContext};
use crate::data::normalise::normalised;
use crate::data::schema::Role;
use crate::data::value::number::{DecimalNotation, Parsed};
use crate::data::value::{Locale, OutputType, RowValues};
use crate::error::{Location, Result, listed, quoted};

/// Which fields of one file are read, and how.
#[derive(Clone)]
pub(super) struct ReadPlan {
    /// The file's field for each column of the schema.
    pub fields: FieldMap,
    pub locale: Locale,
    /// The decimal mark of each field of categories whose own values show one. Codes such as `1.10`
    /// keep their point in a file of decimal commas, so categories have no say in `locale`.
    pub category_notations: BTreeMap<usize, DecimalNotation>,
    /// The file's field for each column of the profile. Empty if no profile is collected.
    pub profiled: FieldMap,
    /// The locale for the profile, which cannot depend on the schema that is inferred from it.
    pub profile_locale: Locale,
    /// The fields that are copied to the output.
    pub kept: Vec<usize>,
    pub kept_types: Vec<OutputType>,
    /// The kept fields that have a word in the first rows of a delimited file.
    pub kept_with_words: Vec<usize>,
    /// The location of the header, if there are titles above it.
    pub header_below_title: Option<Location>,
}

impl ReadPlan {
    pub fn new(fields: FieldMap, kept: Vec<usize>) -> Self {
        Self {
            fields,
            locale: Locale::PLAIN,
            category_notations: BTreeMap::new(),
            profiled: Vec::new(),
            profile_locale: Locale::PLAIN,
            kept_types: vec![OutputType::String; kept.len()],
            kept,
            kept_with_words: Vec::new(),
            header_below_title: None,
        }
    }

    /// The plan for a file that always names its columns: Parquet or slots.
    pub fn by_name(names: &[String], context: &ReadContext) -> Result<Self, String> {
        let mut plan =
            Self::new(by_name(names, context.schema, context)?, kept_fields(names, context)?);
        if let Some(profile) = context.profile {
            let profile = profile.borrow();
            plan.profiled = profile.without_left_out(by_name(names, &profile.table, context)?);
        }
        Ok(plan)
    }

    /// How a field writes its categories.
    pub fn category_locale(&self, field: usize) -> Locale {
        let own = self.category_notations.get(&field).copied();
        Locale { notation: own.unwrap_or(self.locale.notation), ..self.locale }
    }

    /// Clears the fields whose values are not needed.
    pub fn remove_unread(&mut self, context: &ReadContext) {
        for (field, column) in self.fields.iter_mut().zip(&context.schema.columns) {
            let is_read = match column.role {
                Role::Ignored => false,
                Role::Label | Role::Weight => {
                    context.purpose != Purpose::Prediction && !column.is_unread
                }
                Role::Number | Role::Category | Role::Sequence => !column.is_unread,
            };
            *field = field.filter(|_| is_read);
        }
    }

    /// Returns `None` if rows of weight 0 are kept.
    pub fn weight_filter(&self, context: &ReadContext) -> Option<WeightFilter> {
        let index = context.schema.columns.iter().position(|column| column.role == Role::Weight)?;
        let field = self.fields[index].filter(|_| context.drops_zero_weights)?;
        Some(WeightFilter { field, locale: self.locale })
    }
}

/// Recognises the rows whose sample weight is 0, which training leaves out.
#[derive(Clone, Copy)]
pub(super) struct WeightFilter {
    field: usize,
    locale: Locale,
}

impl WeightFilter {
    pub fn drops(self, row: &impl RowValues) -> bool {
        row.value(self.field).number(self.locale) == Parsed::Value(0.0)
    }
}

/// Finds the field of each column that is copied into the records, by name or by number. Refuses a
/// column that one option gives twice.
pub(super) fn kept_fields(names: &[String], context: &ReadContext) -> Result<Vec<usize>, String> {
    let find = |KeptColumn { name, option }: &KeptColumn| {
        let wanted = normalised(name.trim());
        let lower_case = wanted.to_lowercase();
        let number =
            wanted.parse::<usize>().ok().filter(|number| (1..=names.len()).contains(number));
        (names.iter().position(|name| *name == wanted))
            .or_else(|| names.iter().position(|name| name.to_lowercase() == lower_case))
            .or(number.map(|number| number - 1))
            .ok_or_else(|| {
                let known = listed(names.iter().filter(|name| !name.is_empty()).map(quoted));
                let by_name = if known.is_empty() { "" } else { ", or one of " };
                format!(
                    "{option} {} is not a column; give a number from 1 to {}{by_name}{known}",
                    quoted(&*wanted),
                    names.len()
                )
            })
    };
    let mut fields = Vec::new();
    for wanted @ KeptColumn { name, option } in context.kept {
        let field = find(wanted)?;
        let mut earlier = fields.iter().zip(context.kept);
        if earlier.any(|(&other, kept)| other == field && kept.option == *option) {
            return Err(format!(
                "{option} {} names a column a second time; name each column once",
                quoted(name)
            ));
        }
        fields.push(field);
    }
    Ok(fields)
}
