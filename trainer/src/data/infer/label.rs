//! Finds the label of a table for which no setting names one.

use super::profile::Profile;
use super::selection::Selection;
use super::stats::ColumnStats;
use crate::data::names;
use crate::data::request::Target;
use crate::data::settings::MAX_CLASSES;
use crate::data::table::Structure;
use crate::error::listed;

/// A last column with more values than this is not taken for classes unless their number is declared.
const MOST_UNNAMED_CLASSES: u64 = 30;

pub(super) struct LabelSearch<'a> {
    pub profile: &'a Profile,
    /// The columns that no setting gives another use.
    pub free: Vec<usize>,
    pub target: Target,
    pub declared_classes: Option<usize>,
}

impl LabelSearch<'_> {
    /// `None` if the loss needs no label, and no column is named like one.
    pub fn find(&self) -> Result<Option<usize>, String> {
        let called = |is_name: fn(&str) -> bool| {
            self.free.iter().copied().filter(move |&index| is_name(self.name(index)))
        };
        let named: Vec<usize> = called(names::is_label).collect();
        let mut candidates: Vec<usize> =
            called(|name| names::is_label(name) || names::is_outcome(name)).collect();
        candidates.retain(|&index| self.objection(index).is_none());
        // Beside a column called `label`, a `class` with hundreds of values is a feature, such as a genre.
        let is_weak = |index: usize| names::is_weak_label(self.name(index));
        let expects_few_classes = self.target != Target::Number && self.declared_classes.is_none();
        if expects_few_classes
            && named.iter().any(|&index| !is_weak(index) && self.stats(index).is_binary())
        {
            candidates.retain(|&index| {
                !is_weak(index) || self.stats(index).distinct() <= MOST_UNNAMED_CLASSES
            });
        }
        let is_optional = matches!(self.target, Target::OptionalClasses | Target::None);
        let chosen = named
            .iter()
            .copied()
            .find(|index| candidates.contains(index))
            .or(named.first().copied());
        let has_order = !self.profile.structures.contains(&Structure::Slot);
        let mut filled = self.free.iter().copied().filter(|&index| self.stats(index).values() > 0);
        let (first, last) = (filled.clone().next(), filled.next_back());

        let chosen = match (chosen, last) {
            (Some(chosen), _) => chosen,
            (None, _) if is_optional && candidates.is_empty() => return Ok(None),
            (None, Some(last)) if has_order && !is_optional => last,
            (None, _) => {
                return Err(self.refusal("no column is called label or click", &candidates));
            }
        };
        if let Some(objection) = self.objection(chosen) {
            // A column that is plainly the label is refused when it is read, with the line at fault.
            if !names::is_label(self.name(chosen))
                || names::is_weak_label(self.name(chosen))
                || !candidates.is_empty()
            {
                let problem = format!(
                    "column {} {objection}, so the loss cannot take it as the label",
                    self.title(chosen)
                );
                candidates.extend(self.free.iter().filter(|&&index| self.stats(index).is_binary()));
                return Err(self.refusal(&problem, &candidates));
            }
        }
        candidates.push(chosen);
        let is_binary =
            |index: usize| self.target != Target::Number && self.stats(index).is_binary();
        if !names::is_label(self.name(chosen)) {
            let has_fewer_classes = |&first: &usize| {
                self.target != Target::Number
                    && self.objection(first).is_none()
                    && (2..self.stats(chosen).distinct()).contains(&self.stats(first).distinct())
                    && self.profile.table.columns[first].name.is_none()
            };
            if !names::is_outcome(self.name(chosen)) {
                candidates
                    .extend(first.filter(|first| is_binary(*first) || has_fewer_classes(first)));
                candidates.extend(
                    self.free.iter().filter(|&&index| is_binary(index) && !is_binary(chosen)),
                );
            }
        } else if names::is_weak_label(self.name(chosen)) && has_order && !is_optional {
            let is_rival = |&last: &usize| match self.target {
                Target::Number => {
                    self.name(chosen) == "y"
                        && first != Some(chosen)
                        && self.objection(last).is_none()
                }
                _ => is_binary(last) && !is_binary(chosen),
            };
            candidates.extend(last.filter(is_rival));
        }
        candidates.sort_unstable();
        candidates.dedup();
        match candidates[..] {
            [only] => Ok(Some(only)),
            _ => Err(self.refusal("several columns could be the label", &candidates)),
        }
    }

    /// Why the loss cannot take a column as its label.
    fn objection(&self, index: usize) -> Option<String> {
        let (stats, name) = (self.stats(index), self.name(index));
        let (values, distinct) = (stats.values(), stats.distinct());
        let is_named = names::is_label(name) || names::is_outcome(name);
        let most = self
            .declared_classes
            .map_or(if is_named { MAX_CLASSES as u64 } else { MOST_UNNAMED_CLASSES }, |count| {
                count as u64
            });
        Some(match self.target {
            _ if !stats.lengths.is_empty() => "holds lists".to_owned(),
            _ if values == 0 => "has no values".to_owned(),
            _ if stats.times * 2 > values => "holds times".to_owned(),
            _ if !is_named && (names::is_id(name) || stats.long > 0) => "holds ids".to_owned(),
            Target::Number
                if stats.words * 2 > values && !stats.has_strings && stats.booleans == 0 =>
            {
                "holds words".to_owned()
            }
            Target::Number => return None,
            _ if stats.fractions * 2 > values => {
                "holds fractions, which name no classes".to_owned()
            }
            // The estimate may be a little high, and a few values may be mistakes.
            _ if distinct > most + most / 8 + 2 || (values >= 50 && distinct * 2 > values) => {
                format!("has about {distinct} different values in {values} records")
            }
            _ => return None,
        })
    }

    /// A message that states `problem`, and gives a `--label` flag for each candidate.
    fn refusal(&self, problem: &str, candidates: &[usize]) -> String {
        let selection = Selection(&self.profile.table.columns);
        let mut candidates = candidates.to_vec();
        candidates.sort_unstable();
        candidates.dedup();
        let flags =
            listed(candidates.iter().map(|&index| selection.advice("--label", &[], &[index])));
        let is_libsvm = self.profile.structures.contains(&Structure::Slot)
            && self.free.iter().all(|&index| self.name(index).parse::<u64>().is_ok());
        match candidates.len() {
            _ if is_libsvm => {
                "every line is id:value pairs and nothing else, as in LibSVM without labels; \
                               put the label first, or in a slot called label"
                    .to_owned()
            }
            0 => format!("{problem}; name the label with --label, or choose another loss"),
            1 => format!("{problem}; name the label, as with {flags}"),
            _ => {
                format!("{problem}; name it with one of {flags}, and any other outcome in --ignore")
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
