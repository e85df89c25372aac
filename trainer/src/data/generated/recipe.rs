//! What the user asks of generated data, and the columns that it gets.

use std::str::FromStr;

use crate::data::names::{case_folded, matches_name};
use crate::data::request::{DataRequirements, DataSpec};
use crate::data::schema::{MAX_COLUMNS, Role};
use crate::data::settings::{MAX_CLASSES, Selector};
use crate::error::quoted;

const USAGE: &str = "write generated:ROWS[,numbers=N][,categories=N][,keys=N][,classes=N][,seed=N]";

/// The parameters of generated data, parsed from the text after `generated:`.
#[derive(Clone, Debug)]
pub(in crate::data) struct Recipe {
    pub(super) rows: u64,
    pub(super) numbers: Option<usize>,
    pub(super) categories: Option<usize>,
    /// The number of different values in each column.
    pub(super) keys: Option<u64>,
    pub classes: Option<usize>,
    pub(super) seed: u64,
}

impl FromStr for Recipe {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const MAX_COLUMNS_OF_ONE_KIND: u64 = MAX_COLUMNS as u64 / 4;
        let mut recipe =
            Self { rows: 0, numbers: None, categories: None, keys: None, classes: None, seed: 1 };
        for (index, part) in text.split(',').enumerate() {
            let (name, value) =
                if index == 0 { ("", part) } else { part.split_once('=').unwrap_or((part, "")) };
            let parse_within = |min: u64, max: u64| {
                let number = value.parse().ok().filter(|number| (min..=max).contains(number));
                number.ok_or_else(|| {
                    format!("{} needs a whole number from {min} to {max}; {USAGE}", quoted(part))
                })
            };
            match name {
                "" if index == 0 => recipe.rows = parse_within(1, u64::MAX)?,
                "numbers" => {
                    recipe.numbers = Some(parse_within(0, MAX_COLUMNS_OF_ONE_KIND)? as usize)
                }
                "categories" => {
                    recipe.categories = Some(parse_within(0, MAX_COLUMNS_OF_ONE_KIND)? as usize)
                }
                "keys" => recipe.keys = Some(parse_within(1, u64::MAX)?),
                "classes" => recipe.classes = Some(parse_within(2, MAX_CLASSES as u64)? as usize),
                "seed" => recipe.seed = parse_within(0, u64::MAX)?,
                _ => return Err(format!("{} is not a setting; {USAGE}", quoted(part))),
            }
        }
        Ok(recipe)
    }
}

impl Recipe {
    /// The columns to generate: the model file's `columns` if it has any. Otherwise they are n1…,
    /// c1…, one column for each other name that the model file uses, and a label.
    pub fn columns(&self, spec: &DataSpec, needs: &DataRequirements) -> Vec<(String, Role)> {
        let column = |role| move |name| (name, role);
        if !spec.columns.is_empty() {
            return case_folded(&spec.columns).into_iter().map(column(Role::Category)).collect();
        }
        let numbered_columns = |numbers: usize, categories: usize| -> Vec<(String, Role)> {
            let numbered =
                |letter, count| (1..=count).map(move |number| format!("{letter}{number}"));
            let numbers = numbered('n', self.numbers.unwrap_or(numbers)).map(column(Role::Number));
            let categories = numbered('c', self.categories.unwrap_or(categories));
            numbers.chain(categories.map(column(Role::Category))).collect()
        };
        let mut columns = numbered_columns(13, 26);
        // A model with groups of other columns would not read these.
        let mut grouped = spec.groups.values().flatten();
        if !spec.groups.is_empty()
            && !grouped.any(|selector| names_a_column(&columns, &selector.text()))
        {
            columns = numbered_columns(0, 0);
        }

        let inputs = spec
            .groups
            .values()
            .flatten()
            .chain(&spec.sequences)
            .chain(&spec.categorical)
            .chain(&spec.numeric)
            .chain(&spec.ignore);
        let weight_and_label = spec.weight.iter().chain(&spec.label).map(Selector::text);
        let wanted =
            needs.counted.iter().cloned().chain(inputs.map(Selector::text)).chain(weight_and_label);
        for wanted in wanted.chain(spec.label.is_none().then(|| "label".to_owned())) {
            if !names_a_column(&columns, &wanted) {
                let name = wanted.trim().to_lowercase().replace('*', "");
                columns.push((name, Role::Category));
            }
        }
        columns
    }
}

/// Whether `wanted` is a column's number, or the name or pattern of one of `columns`.
fn names_a_column(columns: &[(String, Role)], wanted: &str) -> bool {
    wanted.trim().parse::<usize>().is_ok()
        || columns.iter().any(|(name, _)| matches_name(wanted, name))
}
