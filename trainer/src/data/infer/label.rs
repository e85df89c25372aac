//! Finds the label of a table for which no setting names one.

use super::selection::ColumnSelection;
use crate::data::names;
use crate::data::profile::{ColumnStats, Profile};
use crate::data::request::Target;
use crate::data::settings::MAX_CLASSES;
use crate::data::value::Structure;
use crate::error::listed;
use crate::option_names::{IGNORE, LABEL};

/// The most distinct values that a column may have to count as a class label, unless its name marks
/// it as one or the number of classes is declared.
const MAX_GUESSED_CLASSES: u64 = 30;

/// Chooses the label's column by the columns' names and values, or explains why the user must
/// choose.
pub(super) struct LabelSearch<'a> {
    pub profile: &'a Profile,
    /// The columns that no setting gives another use.
    pub unassigned_columns: Vec<usize>,
    pub target: Target,
    pub declared_classes: Option<usize>,
}

impl LabelSearch<'_> {
    /// Returns the index of the label's column, or `None` if the loss needs no label and no column
    /// is named like one.
    pub fn find(&self) -> Result<Option<usize>, String> {
        let mut candidates = self.named_candidates();
        let chosen = if let Some(named) = self.best_named(&candidates) {
            named
        } else if self.is_optional() && candidates.is_empty() {
            return Ok(None);
        } else if let Some(last) = self.default_column() {
            last
        } else {
            return Err(self.refusal("no column is called label or click", &candidates));
        };
        self.check_usable(chosen, &candidates)?;

        candidates.push(chosen);
        candidates.extend(self.other_likely_labels(chosen));
        if candidates.iter().any(|&index| index != chosen) {
            return Err(self.refusal("several columns could be the label", &candidates));
        }
        Ok(Some(chosen))
    }

    /// Whether the loss can train without a label.
    fn is_optional(&self) -> bool {
        matches!(self.target, Target::OptionalClasses | Target::None)
    }

    /// The unassigned columns with a name such as `label` or `y`.
    fn named_labels(&self) -> impl Iterator<Item = usize> {
        self.unassigned_columns.iter().copied().filter(|&index| names::is_label(self.name(index)))
    }

    /// The unassigned columns that have any value.
    fn columns_with_values(&self) -> impl DoubleEndedIterator<Item = usize> {
        self.unassigned_columns.iter().copied().filter(|&index| self.stats(index).values() > 0)
    }

    /// The unassigned columns that are named like a label or an outcome, and whose values suit the
    /// loss.
    fn named_candidates(&self) -> Vec<usize> {
        let mut candidates = self.unassigned_columns.clone();
        candidates.retain(|&index| {
            let name = self.name(index);
            (names::is_label(name) || names::is_outcome(name))
                && self.why_not_label(index).is_none()
        });
        // Beside a column called `label`, a `class` with hundreds of values is a feature, such as a
        // genre.
        let has_ambiguous_name = |index: usize| names::is_ambiguous_label_name(self.name(index));
        let expects_few_classes = self.target != Target::Number && self.declared_classes.is_none();
        let has_clear_label = self
            .named_labels()
            .any(|index| !has_ambiguous_name(index) && self.stats(index).is_binary());
        if expects_few_classes && has_clear_label {
            candidates.retain(|&index| {
                !has_ambiguous_name(index) || self.stats(index).distinct() <= MAX_GUESSED_CLASSES
            });
        }
        candidates
    }

    /// The first column that is named as a label, with preference for one among the `candidates`.
    fn best_named(&self, candidates: &[usize]) -> Option<usize> {
        self.named_labels()
            .find(|index| candidates.contains(index))
            .or_else(|| self.named_labels().next())
    }

    /// The last column with values, which by convention is the label. There is no such default if
    /// the loss needs no label, or for slots, which have no order.
    fn default_column(&self) -> Option<usize> {
        if self.is_optional() || self.profile.structures.contains(&Structure::Slot) {
            return None;
        }
        self.columns_with_values().next_back()
    }

    /// Refuses a `chosen` column whose values do not suit the loss.
    fn check_usable(&self, chosen: usize, candidates: &[usize]) -> Result<(), String> {
        let Some(reason) = self.why_not_label(chosen) else { return Ok(()) };
        // A column that is plainly the label is refused later, when it is read, so that the message
        // can name the bad line.
        let name = self.name(chosen);
        if names::is_label(name) && !names::is_ambiguous_label_name(name) && candidates.is_empty() {
            return Ok(());
        }
        let problem = format!(
            "column {} {reason}, so the loss cannot take it as the label",
            self.title(chosen)
        );
        let mut alternatives = candidates.to_vec();
        alternatives
            .extend(self.unassigned_columns.iter().filter(|&&index| self.stats(index).is_binary()));
        Err(self.refusal(&problem, &alternatives))
    }

    /// The columns whose position or values make them as likely to be the label as `chosen`.
    fn other_likely_labels(&self, chosen: usize) -> Vec<usize> {
        let name = self.name(chosen);
        if names::is_ambiguous_label_name(name) {
            Vec::from_iter(self.alternative_to_ambiguous_name(chosen))
        } else if names::is_label(name) || names::is_outcome(name) {
            Vec::new()
        } else {
            self.alternatives_to_last_column(chosen)
        }
    }

    /// A column called `y`, `class` or `target` may be an input, and then the last column is the
    /// label.
    fn alternative_to_ambiguous_name(&self, chosen: usize) -> Option<usize> {
        let last = self.default_column()?;
        let is_alternative = if self.target == Target::Number {
            let is_first = self.columns_with_values().next() == Some(chosen);
            self.name(chosen) == "y" && !is_first && self.why_not_label(last).is_none()
        } else {
            self.stats(last).is_binary() && !self.stats(chosen).is_binary()
        };
        is_alternative.then_some(last)
    }

    /// A column that was chosen only for being last competes with a first column that looks like
    /// classes. If it is not binary itself, it also competes with every binary column.
    fn alternatives_to_last_column(&self, chosen: usize) -> Vec<usize> {
        if self.target == Target::Number {
            return Vec::new();
        }
        let is_binary = |index: usize| self.stats(index).is_binary();
        let has_fewer_classes = |index: usize| {
            self.why_not_label(index).is_none()
                && (2..self.stats(chosen).distinct()).contains(&self.stats(index).distinct())
                && self.profile.table.columns[index].name.is_none()
        };
        let first = self.columns_with_values().next();
        let mut other_likely_labels =
            Vec::from_iter(first.filter(|&first| is_binary(first) || has_fewer_classes(first)));
        if !is_binary(chosen) {
            other_likely_labels
                .extend(self.unassigned_columns.iter().filter(|&&index| is_binary(index)));
        }
        other_likely_labels
    }

    /// Says why the loss cannot take a column as its label, or returns `None` if it can.
    fn why_not_label(&self, index: usize) -> Option<String> {
        let (stats, name) = (self.stats(index), self.name(index));
        let (values, distinct) = (stats.values(), stats.distinct());
        let is_named = names::is_label(name) || names::is_outcome(name);
        let max_classes = self
            .declared_classes
            .map_or(if is_named { MAX_CLASSES as u64 } else { MAX_GUESSED_CLASSES }, |count| {
                count as u64
            });
        let reason = if !stats.lengths.is_empty() {
            "holds lists"
        } else if values == 0 {
            "has no values"
        } else if stats.times * 2 > values {
            "holds times"
        } else if !is_named && (names::is_id(name) || stats.long > 0) {
            "holds ids"
        } else if self.target == Target::Number {
            let has_words = stats.words * 2 > values && !stats.has_strings && stats.booleans == 0;
            return has_words.then(|| "holds words".to_owned());
        } else if stats.fractions * 2 > values {
            "holds fractions, which name no classes"
        } else {
            // The estimate may be a little high, and a few values may be mistakes.
            let has_too_many = distinct > max_classes + max_classes / 8 + 2
                || (values >= 50 && distinct * 2 > values);
            return has_too_many
                .then(|| format!("has about {distinct} different values in {values} records"));
        };
        Some(reason.to_owned())
    }

    /// A message that states `problem`, and shows how to name each candidate as the label.
    fn refusal(&self, problem: &str, candidates: &[usize]) -> String {
        let selection = ColumnSelection(&self.profile.table.columns);
        let mut candidates = candidates.to_vec();
        candidates.sort_unstable();
        candidates.dedup();
        let options =
            listed(candidates.iter().map(|&index| selection.advice(LABEL, &[], &[index])));
        let is_libsvm = self.profile.structures.contains(&Structure::Slot)
            && self.unassigned_columns.iter().all(|&index| self.name(index).parse::<u64>().is_ok());
        if is_libsvm {
            return "every line is id:value pairs and nothing else, as in LibSVM without labels; \
                    put the label first, or in a slot called label"
                .to_owned();
        }
        match candidates.len() {
            0 => format!("{problem}; name the label with {LABEL}, or choose another loss"),
            1 => format!("{problem}; name the label, as with {options}"),
            _ => {
                format!(
                    "{problem}; name it with one of {options}, and any other outcome in {IGNORE}"
                )
            }
        }
    }

    fn name(&self, index: usize) -> &str {
        self.profile.table.columns[index].known_name().unwrap_or_default()
    }

    fn title(&self, index: usize) -> String {
        self.profile.table.columns[index].title(index)
    }

    fn stats(&self, index: usize) -> &ColumnStats {
        &self.profile.stats[index]
    }
}
