//! Which labels are classes, in which order, and which are mistakes.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::record::{Reader, label_id};
use super::settings::MAX_CLASSES;
use super::value::number::{Parsed, is_whole};
use crate::error::{Location, Result, listed, quoted};

/// Other spellings of the labels 0 and 1.
pub(super) const TRUTH_WORDS: [[&str; 2]; 8] = [
    ["false", "true"],
    ["no", "yes"],
    ["falsch", "wahr"],
    ["faux", "vrai"],
    ["f", "t"],
    ["F", "T"],
    ["n", "y"],
    ["N", "Y"],
];
/// Leaves room for strays beside the most classes.
const MAX_LABELS: usize = 2 * MAX_CLASSES;
const MAX_LABEL_BYTES: usize = 1_000;
/// With fewer records than this, a label's rarity says nothing.
const RECORDS_TO_JUDGE_RARITY: u64 = 50;

/// Finds a label's class.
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

    pub fn of(&self, label_id: u64) -> Option<u32> {
        self.0.get(&label_id).copied()
    }
}

/// What is known of the classes before the labels are seen.
#[derive(Clone, Copy)]
pub(super) struct Expected {
    pub declared: Option<usize>,
    /// The labels name folders, so none is a slip of the hand.
    pub are_deliberate: bool,
    /// The label's column is named for a click, which has two classes.
    pub is_click: bool,
    /// The label says whether the first of a pair ranks higher. It may always be yes.
    pub is_pairwise: bool,
}

/// The labels of the training data.
#[derive(Default)]
pub(super) struct Labels {
    seen: BTreeMap<String, Occurrences>,
}

struct Occurrences {
    count: u64,
    /// How many other labels came before this one.
    rank: usize,
    first: Location,
}

impl Labels {
    pub fn add(&mut self, label: &str, reader: &dyn Reader) -> Result<Result<(), String>> {
        if let Some(occurrences) = self.seen.get_mut(label) {
            occurrences.count += 1;
        } else if self.seen.len() == MAX_LABELS {
            return Err(reader.place().refuse(too_many()));
        } else if label.len() > MAX_LABEL_BYTES {
            return Ok(Err(not_classes(&format!("is over {MAX_LABEL_BYTES} bytes long"))));
        } else {
            let occurrences =
                Occurrences { count: 1, rank: self.seen.len(), first: reader.place() };
            self.seen.insert(label.to_owned(), occurrences);
        }
        Ok(Ok(()))
    }

    /// The labels that would quietly become classes of their own, and where the first was seen.
    pub fn strays(&self, expected: Expected) -> Option<(BTreeSet<String>, &str, Location)> {
        let (numbers, words) = (self.records(is_number), self.records(|label| !is_number(label)));
        let is_rare = self.rarity_rule();
        let is_stray = |label: &str| match expected.declared {
            Some(2) if truth(label).is_some() => false,
            Some(count) if numbers > words => !is_index(label, count),
            Some(count) if self.seen.len() <= count => false,
            _ if expected.are_deliberate => false,
            _ if self.are_truths(|_| true) => false,
            _ => match Parsed::plain(label.as_bytes()) {
                Parsed::Value(number) if !is_whole(number) => true,
                Parsed::Value(number) if expected.is_click && self.seen.len() > 2 => {
                    number != 0.0 && number != 1.0
                }
                Parsed::Other if are_strays(words, numbers) => !self.is_spelling_of_binary(label),
                Parsed::Missing if numbers > words => true,
                _ => is_rare(label) && !self.is_spelling_of_binary(label),
            },
        };
        let strays = || self.seen.iter().filter(|(label, _)| is_stray(label));
        let (label, occurrences) = strays().min_by_key(|(_, occurrences)| occurrences.rank)?;
        Some((strays().map(|(label, _)| label.clone()).collect(), label, occurrences.first.clone()))
    }

    /// Tells the labels that are rare beside a task of two, or apart from a run of whole numbers.
    fn rarity_rule(&self) -> impl Fn(&str) -> bool {
        let records = self.records(|_| true);
        let can_judge = records >= RECORDS_TO_JUDGE_RARITY.max(10 * self.seen.len() as u64);
        let is_common =
            move |occurrences: &Occurrences| occurrences.count > (records / 10_000).clamp(1, 10);
        let common = self.seen.iter().filter(|(_, occurrences)| is_common(occurrences));
        let common: Vec<Option<i64>> = common.map(|(label, _)| label.parse().ok()).collect();
        let is_binary = common.len() == 2;
        // However large the data, labels that have under 1% beside two others are in doubt.
        let mut counts: Vec<u64> =
            self.seen.values().map(|occurrences| occurrences.count).collect();
        counts.sort_unstable_by(|a, b| b.cmp(a));
        let second = counts.get(1).copied().unwrap_or(0);
        let has_two_main = counts.iter().skip(2).sum::<u64>() * 100 < records;

        let run = common.iter().copied().collect::<Option<BTreeSet<i64>>>().and_then(|common| {
            let (mut low, mut high) = (*common.first()?, *common.last()?);
            let is_run = common.len() > 2 && high.abs_diff(low) < common.len() as u64;
            // Rare ends of a scale are classes. -1 is not one: it marks a missing label.
            while low > 0 && self.seen.contains_key(&(low - 1).to_string()) {
                low -= 1;
            }
            while high < i64::MAX && self.seen.contains_key(&(high + 1).to_string()) {
                high += 1;
            }
            is_run.then_some(low..=high)
        });
        move |label| {
            let is_apart = run
                .as_ref()
                .is_some_and(|run| !label.parse().is_ok_and(|label| run.contains(&label)));
            let is_third = has_two_main && self.seen[label].count < second;
            can_judge && (is_third || (!is_common(&self.seen[label]) && (is_binary || is_apart)))
        }
    }

    /// Whether the labels that pass `wanted` all mean yes or no.
    fn are_truths(&self, wanted: impl Fn(&Occurrences) -> bool) -> bool {
        let labels = self.seen.iter().filter(|(_, occurrences)| wanted(occurrences));
        meanings(labels.map(|(label, _)| label)).is_some()
    }

    fn is_spelling_of_binary(&self, label: &str) -> bool {
        truth(label).is_some() && self.are_truths(|occurrences| occurrences.count > 1)
    }

    fn records(&self, wanted: impl Fn(&str) -> bool) -> u64 {
        self.seen
            .iter()
            .filter(|(label, _)| wanted(label))
            .map(|(_, occurrences)| occurrences.count)
            .sum()
    }

    pub fn remove(&mut self, strays: &BTreeSet<String>) {
        self.seen.retain(|label, _| !strays.contains(label));
    }

    pub fn are_all_in(&self, classes: &ClassIndex) -> bool {
        self.seen.keys().all(|label| classes.of(label_id(label)).is_some())
    }

    /// Refuses labels that name no classes at all. To be asked before looking for strays.
    pub fn check_variety(&self, expected: Expected) -> Result<(), String> {
        let (records, count) = (self.records(|_| true), self.seen.len());
        let is_free = expected.declared.is_none() && !expected.are_deliberate;
        if is_free && records >= RECORDS_TO_JUDGE_RARITY && count as u64 * 2 > records {
            return Err(not_classes(&format!("has {count} different values in {records} records")));
        }
        let fractions = self.records(|label| {
            label.parse().is_ok_and(|number: f64| !is_whole(number) && is_number(label))
        });
        if !expected.are_deliberate && fractions > 0 && !are_strays(fractions, records - fractions)
        {
            return Err(not_classes("has fractions, such as a probability or a rating has"));
        }
        Ok(())
    }

    /// The label of each class. There must be no strays left.
    pub fn classes(&self, expected: Expected) -> Result<Vec<String>, String> {
        let indices = |count: usize| (0..count).map(|index| index.to_string()).collect();
        let meanings = meanings(self.seen.keys());
        let is_binary = meanings.as_ref().is_some_and(|meanings| {
            meanings.len() == 2
                || expected.declared == Some(2)
                || (expected.is_pairwise && meanings.contains(&true))
        });
        let mut labels: Vec<String> = self.seen.keys().cloned().collect();
        // Stable, so that words keep their order by bytes, after the numbers.
        labels.sort_by(|a, b| {
            let value = |label: &str| label.parse().unwrap_or(f64::INFINITY);
            value(a).total_cmp(&value(b))
        });
        if let ([label], Some(_), false) = (&labels[..], expected.declared, expected.is_pairwise) {
            tracing::warn!(
                "every label is {}, so there is little to learn; check --label",
                quoted(label)
            );
        }
        match expected.declared {
            None | Some(2) if is_binary => Ok(indices(2)),
            _ if expected.is_pairwise && labels != ["-1", "1"] => Err(format!(
                "a pairwise loss needs a label that says whether the first input ranks higher, as 1 or 0, \
                 but the labels are {}; write them so, or choose another column with --label",
                listed(labels.iter().map(quoted))
            )),
            Some(count) if labels.iter().all(|label| is_index(label, count)) => Ok(indices(count)),
            Some(count) if labels.len() > count => Err(format!(
                "there are {} labels, but {count} classes are declared; correct the labels, or --classes",
                labels.len()
            )),
            Some(count) => {
                labels.extend((labels.len()..count).map(|index| format!("(unused {index})")));
                Ok(labels)
            }
            None if labels.len() < 2 || meanings.is_some() => Err(format!(
                "every label is {}, so there is nothing to learn; choose another column with --label, \
                 or add records of another class",
                quoted(labels.concat())
            )),
            None if labels.len() > MAX_CLASSES => Err(too_many()),
            None => Ok(labels),
        }
    }
}

pub(super) fn stray_problem(label: &str, expected: Expected) -> String {
    let label = quoted(label);
    match expected.declared {
        Some(count) => format!(
            "the label {label} is out of range for the {count} declared classes, which are \
             numbered from 0; correct or remove the line"
        ),
        None => format!(
            "the label {label} is unlike those of the other records; correct or remove the line, or \
             if it is a class, declare their number with --classes"
        ),
    }
}

/// Whether so few words among so many numbers are mistakes.
pub(super) fn are_strays(words: u64, numbers: u64) -> bool {
    words < numbers && words <= (numbers / 100).max(1)
}

fn is_number(label: &str) -> bool {
    matches!(Parsed::plain(label.as_bytes()), Parsed::Value(_))
}

fn is_index(label: &str, count: usize) -> bool {
    label.parse().is_ok_and(|index: usize| index < count)
}

/// What the labels mean, if each is a yes or a no. `F` beside `N` shows that letters name classes.
fn meanings<'a>(labels: impl Iterator<Item = &'a String>) -> Option<BTreeSet<bool>> {
    let (mut meanings, mut letters) = (BTreeSet::new(), [None; 2]);
    for label in labels {
        let meaning = truth(label)?;
        meanings.insert(meaning);
        if let &[letter @ b'A'..=b'z'] = label.as_bytes() {
            let letter = letter.to_ascii_lowercase();
            if *letters[usize::from(meaning)].get_or_insert(letter) != letter {
                return None;
            }
        }
    }
    Some(meanings)
}

pub(super) fn truth(label: &str) -> Option<bool> {
    let mut pairs = [["0", "1"]].iter().chain(&TRUTH_WORDS);
    pairs.find(|pair| pair.contains(&label)).map(|pair| pair[1] == label)
}

fn too_many() -> String {
    not_classes(&format!("has over {MAX_CLASSES} different values"))
}

fn not_classes(why: &str) -> String {
    format!(
        "the label {why}, so it does not name classes; choose another column with --label, or a \
         loss that predicts a number"
    )
}
