//! Gives a table's columns the roles that the user and the model ask for.

use std::collections::BTreeMap;

use glob::Pattern;

use super::request::{DataSpec, Needs, Target};
use super::row::normalised;
use super::schema::{Column, Format, Label, Role, Schema};
use super::values::{Scaling, Selector};
use crate::error::{listed, quoted};

/// Names that mark the label when the user names none, best first.
const LABEL_NAMES: [&str; 6] = ["label", "target", "class", "click", "clicked", "y"];

/// A table as its first rows suggest it.
pub(super) struct Guess {
    pub columns: Vec<Column>,
    /// For each column, whether it holds any value, and whether all its numbers are whole.
    pub traits: Vec<Traits>,
    pub scaling: Scaling,
}

#[derive(Clone, Copy)]
pub(super) struct Traits {
    pub has_values: bool,
    pub is_whole: bool,
}

impl Guess {
    pub fn into_schema(mut self, spec: &DataSpec, needs: &Needs) -> Result<Schema, String> {
        for (selectors, flag, role) in [
            (&spec.categorical, "--categorical", Role::Category),
            (&spec.sequences, "--sequences", Role::Sequence),
            (&spec.ignore, "--ignore", Role::Ignored),
        ] {
            for selector in selectors {
                for index in self.all(selector, flag)? {
                    self.columns[index].role = role;
                }
            }
        }
        if let Some(weight) = &spec.weight {
            let index = self.one(weight, "--weight")?;
            self.columns[index].role = Role::Weight;
        }
        let target = self.choose_label(spec, needs.target)?;
        let groups = self.groups(spec)?;
        self.limit_ids(needs, &groups);
        let counted = needs.counted.as_ref().map(|name| self.choose_counted(name)).transpose()?;

        let schema = Schema {
            columns: self.columns,
            scaling: spec.scaling.unwrap_or(self.scaling),
            separator: spec.separator,
            image: spec.image,
            groups,
            counted,
            ..Schema::new(Format::Table, target)
        };
        let numbers = schema.count(Role::Number);
        match spec.image {
            Some(shape) if shape.values() != numbers => Err(format!(
                "the model file's image of {:?} has {} values, but the table has {numbers} numeric columns; \
                 correct one or the other",
                shape.0,
                shape.values()
            )),
            _ => Ok(schema),
        }
    }

    fn choose_label(&mut self, spec: &DataSpec, target: Target) -> Result<Label, String> {
        let is_free =
            |&index: &usize| matches!(self.columns[index].role, Role::Number | Role::Category);
        let free = || (0..self.columns.len()).filter(is_free);
        let called = |wanted: &&str| {
            free().find(|&index| {
                self.columns[index]
                    .name
                    .as_ref()
                    .is_some_and(|name| name.eq_ignore_ascii_case(wanted))
            })
        };
        let named = spec.label.as_ref().map(|label| self.one(label, "--label")).transpose()?;
        let index = match (named.or_else(|| LABEL_NAMES.iter().find_map(called)), target) {
            (Some(index), _) => index,
            (None, Target::OptionalClasses | Target::None) => return Ok(Label::None),
            (None, _) => {
                (free().rfind(|&index| self.traits[index].has_values).or(free().next_back()))
                    .ok_or("no column is left to be the label; name one with --label")?
            }
        };
        if self.columns[index].role == Role::Weight {
            return Err("--label and --weight name the same column; change one of them".to_owned());
        }
        // A label that the model has no use for must not become one of its inputs.
        self.columns[index].role = if target == Target::None { Role::Ignored } else { Role::Label };
        Ok(target.label())
    }

    fn groups(&self, spec: &DataSpec) -> Result<BTreeMap<String, Vec<usize>>, String> {
        let mut groups = BTreeMap::new();
        for (name, selectors) in &spec.groups {
            let mut members = Vec::new();
            let mut is_free: Vec<bool> =
                self.columns.iter().map(|column| column.role.is_feature()).collect();
            for selector in selectors {
                let found = self.matching(selector);
                if !found.iter().any(|&index| self.columns[index].role.is_feature()) {
                    return Err(format!(
                        "{} of the group {} is none of the input columns; name them with --group {name}=A,B, where each is {}",
                        quoted(selector.text()),
                        quoted(name),
                        self.choices()
                    ));
                }
                members
                    .extend(found.into_iter().filter(|&index| std::mem::take(&mut is_free[index])));
            }
            groups.insert(name.clone(), members);
        }
        Ok(groups)
    }

    /// A group that does not exist is left to the model, which can name the layer that reads it.
    fn limit_ids(&mut self, needs: &Needs, groups: &BTreeMap<String, Vec<usize>>) {
        for (group, rows) in &needs.id_limits {
            let members = match group {
                Some(group) => groups.get(group).cloned().unwrap_or_default(),
                None => (0..self.columns.len()).collect(),
            };
            // Whoever has named some of the ids has named them all.
            let are_named = members.iter().any(|&index| self.columns[index].role == Role::Category);
            for index in members {
                let column = &mut self.columns[index];
                if column.role == Role::Number && self.traits[index].is_whole && !are_named {
                    column.role = Role::Category;
                }
                if column.role.is_field() {
                    column.id_limit = Some(column.id_limit.map_or(*rows, |limit| limit.min(*rows)));
                }
            }
        }
    }

    fn choose_counted(&mut self, name: &str) -> Result<usize, String> {
        let index = self.one(&Selector::Text(name.to_owned()), "the loss's item")?;
        let column = &mut self.columns[index];
        match column.role {
            Role::Number => column.role = Role::Category,
            Role::Category | Role::Sequence => {}
            _ => {
                return Err(format!(
                    "the loss's item {} is not an input column; name one that is",
                    quoted(name)
                ));
            }
        }
        Ok(index)
    }

    /// The columns of that name, else of that name in any case, else of that number or pattern.
    fn matching(&self, selector: &Selector) -> Vec<usize> {
        let text = selector.text();
        let wanted = normalised(text.trim().as_bytes());
        let named = |fits: &dyn Fn(&str) -> bool| -> Vec<usize> {
            let fits =
                |&index: &usize| fits(self.columns[index].name.as_deref().unwrap_or_default());
            (0..self.columns.len()).filter(fits).collect()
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
            (Ok(number), _) if (1..=self.columns.len()).contains(&number) => vec![number - 1],
            (_, Some(pattern)) => named(&|name| pattern.matches(&name.to_lowercase())),
            _ => Vec::new(),
        }
    }

    fn all(&self, selector: &Selector, flag: &str) -> Result<Vec<usize>, String> {
        let found = Some(self.matching(selector)).filter(|found| !found.is_empty());
        found.ok_or_else(|| {
            format!("{flag} {} is not a column; give {}", quoted(selector.text()), self.choices())
        })
    }

    fn one(&self, selector: &Selector, flag: &str) -> Result<usize, String> {
        match *self.all(selector, flag)? {
            [index] => Ok(index),
            ref several => Err(format!(
                "{flag} {} fits columns {}; give the number instead",
                quoted(selector.text()),
                listed(several.iter().map(|index| (index + 1).to_string()))
            )),
        }
    }

    fn choices(&self) -> String {
        let names =
            listed(self.columns.iter().filter_map(|column| column.name.as_ref().map(quoted)));
        let by_name = if names.is_empty() { ", since there is no header" } else { ", or one of " };
        format!("a number from 1 to {}{by_name}{names}", self.columns.len())
    }
}

/// Only `*` is special, since brackets and question marks are common in names.
pub(super) fn pattern(text: &str) -> Option<Pattern> {
    let mut escaped = text.split('*').map(Pattern::escape).collect::<Vec<_>>().join("*");
    while escaped.contains("**") {
        escaped = escaped.replace("**", "*");
    }
    Pattern::new(&escaped).ok().filter(|_| text.contains('*'))
}

/// Names as a schema keeps them, so that the case of a header makes no difference.
pub(super) fn folded(names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<String> {
    let names: Vec<String> =
        names.into_iter().map(|name| normalised(name.as_ref()).trim().to_owned()).collect();
    let mut uses = BTreeMap::<String, usize>::new();
    names.iter().for_each(|name| *uses.entry(name.to_lowercase()).or_default() += 1);
    names
        .into_iter()
        .map(|name| Some(name.to_lowercase()).filter(|lower| uses[lower] == 1).unwrap_or(name))
        .collect()
}
