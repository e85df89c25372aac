//! Finds the columns that the user's settings name.

use std::collections::BTreeMap;
use std::fmt::Display;

use outrigger_pserver::Setting;

use crate::data::names::{pattern, shell_word};
use crate::data::normalise::normalised;
use crate::data::request::DataSpec;
use crate::data::schema::{Column, Role};
use crate::data::settings::Selector;
use crate::error::{listed, quoted};
use crate::option_names::{CATEGORICAL, GROUP, IGNORE, LABEL, NUMERIC, SEQUENCES, WEIGHT};

/// The most columns that the advice in one message names.
const MAX_ADVISED_COLUMNS: usize = 100;

/// Resolves the names, numbers and patterns in the user's settings against the columns of a table.
#[derive(Clone, Copy)]
pub(super) struct ColumnSelection<'a>(pub &'a [Column]);

impl ColumnSelection<'_> {
    /// For each column, the role that a setting gives it.
    pub fn roles(&self, spec: &DataSpec) -> Result<Vec<Option<Role>>, String> {
        let (patterns, numeric): (Vec<_>, Vec<_>) =
            spec.numeric.iter().cloned().partition(|selector| selector.text().contains('*'));
        let mut roles = vec![None; self.0.len()];
        // A later setting overrides an earlier one, so that a name beats a pattern.
        for (selectors, option, role) in [
            (&patterns, NUMERIC, Role::Number),
            (&spec.categorical, CATEGORICAL, Role::Category),
            (&spec.sequences, SEQUENCES, Role::Sequence),
            (&numeric, NUMERIC, Role::Number),
            (&spec.ignore, IGNORE, Role::Ignored),
        ] {
            for selector in selectors {
                for index in self.at_least_one(selector, option)? {
                    roles[index] = Some(role);
                }
            }
        }
        let named = spec
            .categorical
            .iter()
            .chain(&spec.sequences)
            .filter(|selector| !selector.text().contains('*'));
        if let Some(index) = named
            .flat_map(|selector| self.matching(selector))
            .find(|&index| roles[index] == Some(Role::Number))
        {
            let title = self.0[index].title(index);
            return Err(format!(
                "column {title} is named both as numeric and as categorical; choose one"
            ));
        }
        if let Some(weight) = &spec.weight {
            roles[self.exactly_one(weight, WEIGHT)?] = Some(Role::Weight);
        }
        if let Some(label) = &spec.label {
            let index = self.exactly_one(label, LABEL)?;
            if roles[index] == Some(Role::Weight) {
                return Err(format!(
                    "{LABEL} and {WEIGHT} name the same column; change one of them"
                ));
            }
            roles[index] = Some(Role::Label);
        }
        Ok(roles)
    }

    /// The members of each group. `is_input` says which columns a group may have.
    pub fn groups(
        &self,
        spec: &DataSpec,
        is_input: impl Fn(usize) -> bool,
    ) -> Result<BTreeMap<String, Vec<usize>>, String> {
        let mut groups = BTreeMap::new();
        for (name, selectors) in &spec.groups {
            let mut members = Vec::new();
            let mut can_be_added: Vec<bool> = (0..self.0.len()).map(&is_input).collect();
            for selector in selectors {
                let found = self.matching(selector);
                if !found.iter().any(|&index| is_input(index)) {
                    return Err(format!(
                        "{} of the group {} is none of the input columns; name them with {GROUP} {name}=A,B, where each is {}",
                        quoted(selector.text()),
                        quoted(name),
                        self.choices()
                    ));
                }
                for index in found {
                    if can_be_added[index] {
                        can_be_added[index] = false;
                        members.push(index);
                    }
                }
            }
            groups.insert(name.clone(), members);
        }
        Ok(groups)
    }

    /// The option and value that the user can type to name the columns at `indices`. The value
    /// repeats the columns in `already_named`, since it replaces that list.
    pub fn advice(&self, option: Setting, already_named: &[Selector], indices: &[usize]) -> String {
        let selector = |&index: &usize| {
            let name = Selector::Text(self.0[index].selector(index));
            let is_usable = !name.text().contains([',', '*'])
                && !name.text().starts_with('-')
                && self.matching(&name) == [index];
            if is_usable { name.text() } else { (index + 1).to_string() }
        };
        let columns: Vec<String> = already_named
            .iter()
            .map(Selector::text)
            .chain(indices.iter().take(MAX_ADVISED_COLUMNS).map(selector))
            .collect();
        format!("{option} {}", shell_word(&columns.join(",")))
    }

    /// Finds the columns that a selector names. It is tried as an exact name, as a name in any
    /// case, and then as a number or a pattern.
    pub fn matching(&self, selector: &Selector) -> Vec<usize> {
        let text = selector.text();
        let wanted = normalised(text.trim());
        let named = |fits: &dyn Fn(&str) -> bool| -> Vec<usize> {
            let fits = |&index: &usize| fits(self.0[index].name.as_deref().unwrap_or_default());
            (0..self.0.len()).filter(fits).collect()
        };
        let lower = wanted.to_lowercase();
        if matches!(selector, Selector::Text(_)) && !wanted.is_empty() {
            for found in
                [named(&|name| name == wanted), named(&|name| name.to_lowercase() == lower)]
            {
                if !found.is_empty() {
                    return found;
                }
            }
        }
        match (wanted.parse::<usize>(), pattern(&lower)) {
            (Ok(number), _) if (1..=self.0.len()).contains(&number) => vec![number - 1],
            (_, Some(pattern)) => named(&|name| pattern.matches(&name.to_lowercase())),
            _ => Vec::new(),
        }
    }

    /// Like `matching`, but refuses a selector that names no column. `option` is for the message.
    fn at_least_one(
        &self,
        selector: &Selector,
        option: impl Display,
    ) -> Result<Vec<usize>, String> {
        let found = Some(self.matching(selector)).filter(|found| !found.is_empty());
        found.ok_or_else(|| {
            format!("{option} {} is not a column; give {}", quoted(selector.text()), self.choices())
        })
    }

    /// Like `at_least_one`, but also refuses a selector that names several columns.
    pub fn exactly_one(&self, selector: &Selector, option: impl Display) -> Result<usize, String> {
        match *self.at_least_one(selector, &option)? {
            [index] => Ok(index),
            ref several => Err(format!(
                "{option} {} fits columns {}; give the number instead",
                quoted(selector.text()),
                listed(several.iter().map(|index| (index + 1).to_string()))
            )),
        }
    }

    /// Describes, for a message, the numbers and names by which the user can select a column.
    fn choices(&self) -> String {
        let names = listed(self.0.iter().filter_map(|column| column.name.as_ref().map(quoted)));
        let by_name = if names.is_empty() { ", since there is no header" } else { ", or one of " };
        format!("a number from 1 to {}{by_name}{names}", self.0.len())
    }
}
