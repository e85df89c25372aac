//! Decides which labels are classes, in which order, and which are outliers: labels that are
//! probably mistakes.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashMap;

use super::record::{RecordReader, label_id};
use super::settings::MAX_CLASSES;
use super::value::number::{Parsed, is_whole};
use super::value::truth::{TRUTH_WORDS, truth};
use crate::error::{Location, Result, listed, quoted};
use crate::option_names::{CLASSES, LABEL};

/// The most different labels that are counted. The limit leaves room for outliers beside the
/// classes.
const MAX_LABELS: usize = 2 * MAX_CLASSES;
const MAX_LABEL_BYTES: usize = 1_000;
/// With fewer records than this, a rare label is no sign of a mistake.
const MIN_RECORDS_TO_JUDGE_RARITY: u64 = 50;

/// Maps the hash of a label to the index of its class.
pub(super) struct ClassIndex(HashMap<u64, u32>);

impl ClassIndex {
    pub fn new(classes: &[String]) -> Self {
        let mut index: HashMap<_, _> =
            classes.iter().map(|label| label_id(label)).zip(0..).collect();
        if classes == ["0", "1"] || classes == ["-1", "1"] {
            index.extend(
                TRUTH_WORDS.iter().flat_map(|pair| pair.map(label_id).into_iter().zip(0..)),
            );
        }
        Self(index)
    }

    #[inline]
    pub fn of(&self, label_id: u64) -> Option<u32> {
        self.0.get(&label_id).copied()
    }
}

/// What the settings, the model and the data's format say of the classes before any label is read.
#[derive(Clone, Copy)]
pub(super) struct ClassHints {
    /// The number of classes, if the user gave it.
    pub declared: Option<usize>,
    /// The labels are the names of folders, so none is a typing mistake.
    pub are_folder_names: bool,
    /// The label's column has a name such as `click`, which implies two classes.
    pub is_click: bool,
    /// The label says whether the first of a pair ranks higher, so every label may be yes.
    pub is_pairwise: bool,
}

/// Counts the labels of the training data, to choose the classes from.
#[derive(Default)]
pub(super) struct LabelCounts {
    seen: BTreeMap<String, Occurrences>,
}

/// How often one label occurs, and where it occurs first.
struct Occurrences {
    count: u64,
    /// How many different labels were seen before this one.
    first_seen_order: usize,
    first_location: Location,
}

impl LabelCounts {
    /// Counts one label. The inner error says why the record is a bad line, and the outer error
    /// ends the scan.
    pub fn add(&mut self, label: &str, reader: &dyn RecordReader) -> Result<Result<(), String>> {
        if let Some(occurrences) = self.seen.get_mut(label) {
            occurrences.count += 1;
        } else if self.seen.len() == MAX_LABELS {
            return Err(reader.location().refuse(too_many_labels_message()));
        } else if label.len() > MAX_LABEL_BYTES {
            return Ok(Err(not_classes_message(&format!("is over {MAX_LABEL_BYTES} bytes long"))));
        } else {
            let occurrences = Occurrences {
                count: 1,
                first_seen_order: self.seen.len(),
                first_location: reader.location(),
            };
            self.seen.insert(label.to_owned(), occurrences);
        }
        Ok(Ok(()))
    }

    /// Finds the labels that are probably mistakes, and would otherwise become classes of their
    /// own. Returns all of them, the first of them, and where the first occurs.
    pub fn outliers(&self, hints: ClassHints) -> Option<(BTreeSet<String>, &str, Location)> {
        let (numbers, words) =
            (self.count_records(is_number), self.count_records(|label| !is_number(label)));
        let is_rare = self.rarity_rule();
        let is_outlier = |label: &str| {
            if let Some(count) = hints.declared {
                if count == 2 && truth(label).is_some() {
                    return false;
                }
                if numbers > words {
                    return !is_index(label, count);
                }
                if self.seen.len() <= count {
                    return false;
                }
            }
            if hints.are_folder_names || self.are_all_truth_values(|_| true) {
                return false;
            }
            match Parsed::plain(label.as_bytes()) {
                Parsed::Value(number) if !is_whole(number) => true,
                Parsed::Value(number) if hints.is_click && self.seen.len() > 2 => {
                    number != 0.0 && number != 1.0
                }
                Parsed::Other if are_outliers(words, numbers) => !self.is_spelling_of_binary(label),
                Parsed::Missing if numbers > words => true,
                _ => is_rare(label) && !self.is_spelling_of_binary(label),
            }
        };
        let outliers = || self.seen.iter().filter(|(label, _)| is_outlier(label));
        let (label, occurrences) =
            outliers().min_by_key(|(_, occurrences)| occurrences.first_seen_order)?;
        Some((
            outliers().map(|(label, _)| label.clone()).collect(),
            label,
            occurrences.first_location.clone(),
        ))
    }

    /// Returns a test for labels that are suspiciously rare: beside two common classes, or outside
    /// a run of consecutive whole numbers.
    fn rarity_rule(&self) -> impl Fn(&str) -> bool {
        let records = self.count_records(|_| true);
        let can_judge = records >= MIN_RECORDS_TO_JUDGE_RARITY.max(10 * self.seen.len() as u64);
        let is_common =
            move |occurrences: &Occurrences| occurrences.count > (records / 10_000).clamp(1, 10);
        let common = self.seen.iter().filter(|(_, occurrences)| is_common(occurrences));
        let common: Vec<Option<i64>> = common.map(|(label, _)| label.parse().ok()).collect();
        let is_binary = common.len() == 2;
        // However large the data is, the other labels are suspect if two labels have over 99% of
        // the records.
        let mut counts: Vec<u64> =
            self.seen.values().map(|occurrences| occurrences.count).collect();
        counts.sort_unstable_by(|a, b| b.cmp(a));
        let second_highest_count = counts.get(1).copied().unwrap_or(0);
        let has_two_main_labels = counts.iter().skip(2).sum::<u64>() * 100 < records;

        // The range of the common labels, if they are three or more consecutive whole numbers.
        let run = common.iter().copied().collect::<Option<BTreeSet<i64>>>().and_then(|common| {
            let (mut low, mut high) = (*common.first()?, *common.last()?);
            let is_run = common.len() > 2 && high.abs_diff(low) < common.len() as u64;
            // Rare values at the ends of a scale are classes too, except -1, which marks a missing
            // label.
            while low > 0 && self.seen.contains_key(&(low - 1).to_string()) {
                low -= 1;
            }
            while high < i64::MAX && self.seen.contains_key(&(high + 1).to_string()) {
                high += 1;
            }
            is_run.then_some(low..=high)
        });
        move |label| {
            let is_outside_run = run
                .as_ref()
                .is_some_and(|run| !label.parse().is_ok_and(|label| run.contains(&label)));
            let is_beyond_main_two =
                has_two_main_labels && self.seen[label].count < second_highest_count;
            can_judge
                && (is_beyond_main_two
                    || (!is_common(&self.seen[label]) && (is_binary || is_outside_run)))
        }
    }

    /// Whether the labels that pass `is_included` all mean yes or no.
    fn are_all_truth_values(&self, is_included: impl Fn(&Occurrences) -> bool) -> bool {
        let labels = self.seen.iter().filter(|(_, occurrences)| is_included(occurrences));
        truth_values(labels.map(|(label, _)| label)).is_some()
    }

    /// Whether `label` is another spelling of yes or no, in data whose repeated labels all mean yes
    /// or no.
    fn is_spelling_of_binary(&self, label: &str) -> bool {
        truth(label).is_some() && self.are_all_truth_values(|occurrences| occurrences.count > 1)
    }

    /// Counts the records whose label passes `is_included`.
    fn count_records(&self, is_included: impl Fn(&str) -> bool) -> u64 {
        self.seen
            .iter()
            .filter(|(label, _)| is_included(label))
            .map(|(_, occurrences)| occurrences.count)
            .sum()
    }

    pub fn remove(&mut self, outliers: &BTreeSet<String>) {
        self.seen.retain(|label, _| !outliers.contains(label));
    }

    pub fn are_all_in(&self, classes: &ClassIndex) -> bool {
        self.seen.keys().all(|label| classes.of(label_id(label)).is_some())
    }

    /// Refuses labels that cannot be classes, such as ids or fractions. Call this before
    /// `outliers`.
    pub fn check_variety(&self, hints: ClassHints) -> Result<(), String> {
        let (records, count) = (self.count_records(|_| true), self.seen.len());
        let may_be_wrong_column = hints.declared.is_none() && !hints.are_folder_names;
        if may_be_wrong_column
            && records >= MIN_RECORDS_TO_JUDGE_RARITY
            && count as u64 * 2 > records
        {
            return Err(not_classes_message(&format!(
                "has {count} different values in {records} records"
            )));
        }
        let fractions = self.count_records(|label| {
            label.parse().is_ok_and(|number: f64| !is_whole(number) && is_number(label))
        });
        if !hints.are_folder_names && fractions > 0 && !are_outliers(fractions, records - fractions)
        {
            return Err(not_classes_message(
                "has fractions, such as a probability or a rating has",
            ));
        }
        Ok(())
    }

    /// Returns the label of each class. Any outliers must have been removed.
    pub fn classes(&self, hints: ClassHints) -> Result<Vec<String>, String> {
        let indices = |count: usize| (0..count).map(|index| index.to_string()).collect();
        let truth_values = truth_values(self.seen.keys());
        let is_binary = truth_values.as_ref().is_some_and(|truth_values| {
            truth_values.len() == 2
                || hints.declared == Some(2)
                || (hints.is_pairwise && truth_values.contains(&true))
        });
        let mut labels: Vec<String> = self.seen.keys().cloned().collect();
        // The sort is stable, so words stay in the order of their bytes, after the numbers.
        labels.sort_by(|a, b| {
            let value = |label: &str| label.parse().unwrap_or(f64::INFINITY);
            value(a).total_cmp(&value(b))
        });
        if let ([label], Some(_), false) = (&labels[..], hints.declared, hints.is_pairwise) {
            tracing::warn!(
                "every label is {}, so there is little to learn; check {LABEL}",
                quoted(label)
            );
        }
        let is_declared_binary = matches!(hints.declared, None | Some(2));
        if is_binary && is_declared_binary {
            return Ok(indices(2));
        }
        if hints.is_pairwise && labels != ["-1", "1"] {
            return Err(format!(
                "a pairwise loss needs a label that says whether the first input ranks higher, as 1 or 0, \
                 but the labels are {}; write them so, or choose another column with {LABEL}",
                listed(labels.iter().map(quoted))
            ));
        }
        match hints.declared {
            Some(count) if labels.iter().all(|label| is_index(label, count)) => Ok(indices(count)),
            Some(count) if labels.len() > count => Err(format!(
                "there are {} labels, but {count} classes are declared; correct the labels, or {CLASSES}",
                labels.len()
            )),
            Some(count) => {
                labels.extend((labels.len()..count).map(|index| format!("(unused {index})")));
                Ok(labels)
            }
            None if labels.len() < 2 || truth_values.is_some() => Err(format!(
                "every label is {}, so there is nothing to learn; choose another column with {LABEL}, \
                 or add records of another class",
                quoted(labels.concat())
            )),
            None if labels.len() > MAX_CLASSES => Err(too_many_labels_message()),
            None => Ok(labels),
        }
    }
}

/// The message for a record whose label is an outlier.
pub(super) fn outlier_problem(label: &str, hints: ClassHints) -> String {
    let label = quoted(label);
    match hints.declared {
        Some(count) => format!(
            "the label {label} is out of range for the {count} declared classes, which are \
             numbered from 0; correct or remove the line"
        ),
        None => format!(
            "the label {label} is unlike those of the other records; correct or remove the line, or \
             if it is a class, declare their number with {CLASSES}"
        ),
    }
}

/// Whether there are so few `words` among `numbers` that the words are probably mistakes.
pub(super) fn are_outliers(words: u64, numbers: u64) -> bool {
    words < numbers && words <= (numbers / 100).max(1)
}

fn is_number(label: &str) -> bool {
    matches!(Parsed::plain(label.as_bytes()), Parsed::Value(_))
}

/// Whether `label` is a whole number from 0 to `count - 1`.
fn is_index(label: &str, count: usize) -> bool {
    label.parse().is_ok_and(|index: usize| index < count)
}

/// The truth values of the labels, or `None` unless each label is a yes or a no. Two different
/// letters for the same answer, such as `F` and `N`, show that the letters name classes.
fn truth_values<'a>(labels: impl Iterator<Item = &'a String>) -> Option<BTreeSet<bool>> {
    let (mut truth_values, mut letters) = (BTreeSet::new(), [None; 2]);
    for label in labels {
        let meaning = truth(label)?;
        truth_values.insert(meaning);
        if let &[letter @ b'A'..=b'z'] = label.as_bytes() {
            let letter = letter.to_ascii_lowercase();
            if *letters[usize::from(meaning)].get_or_insert(letter) != letter {
                return None;
            }
        }
    }
    Some(truth_values)
}

fn too_many_labels_message() -> String {
    not_classes_message(&format!("has over {MAX_CLASSES} different values"))
}

fn not_classes_message(why: &str) -> String {
    format!(
        "the label {why}, so it does not name classes; choose another column with {LABEL}, or a \
         loss that predicts a number"
    )
}
