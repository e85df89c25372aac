//! The figures for each value of a column. The records with one value are a *slice*.

use hashbrown::HashMap;
use serde::Serialize;

use super::figures::{FigureCounter, Figures, ScoredRecord, Task};
use crate::error::quoted;
use crate::option_names::{AUC_BY, BY};

const MAX_VALUES: usize = 10_000;
const MAX_VALUE_BYTES: usize = 1_000;
/// The slices of a column hold about this many different scores together. With more, the closest
/// scores of the largest slices count as ties.
const MAX_SCORES: usize = 1 << 22;

/// The figures for each value of one column.
#[derive(Debug, Serialize)]
pub(super) struct Slices {
    pub column: String,
    /// Numbers come first, in ascending order, then other text, and then the missing value.
    pub values: Vec<Slice>,
}

#[derive(Debug, Serialize)]
pub(super) struct Slice {
    /// `None` for the records in which the value is missing.
    pub value: Option<String>,
    #[serde(flatten)]
    pub figures: Figures,
}

/// Adds each record to the figures of its value.
pub(super) struct SliceCounter {
    column: String,
    /// The index in `slices` of each value. The missing value is the empty string.
    indices: HashMap<String, usize>,
    slices: Vec<FigureCounter>,
    /// How many more records can be added before the scores may be over `max_scores`.
    room: usize,
    max_scores: usize,
}

impl SliceCounter {
    pub fn new(column: String) -> Self {
        Self {
            column,
            indices: HashMap::new(),
            slices: Vec::new(),
            room: 0,
            max_scores: MAX_SCORES,
        }
    }

    pub fn add(
        &mut self,
        task: &Task,
        value: Option<&str>,
        record: ScoredRecord<'_>,
    ) -> Result<(), String> {
        let value = value.unwrap_or_default();
        let index = match self.indices.get(value) {
            Some(&index) => index,
            None => self.add_slice(task, value)?,
        };
        if self.room == 0 {
            self.make_room();
        }
        self.room -= 1;
        self.slices[index].add(task, record);
        Ok(())
    }

    /// Starts the slice of a new value, and returns its index.
    fn add_slice(&mut self, task: &Task, value: &str) -> Result<usize, String> {
        let (index, column) = (self.slices.len(), quoted(&self.column));
        if index == MAX_VALUES {
            let other_option = match task.classes {
                2 => format!(", or average AUC over the values with {AUC_BY}"),
                _ => String::new(),
            };
            return Err(format!(
                "{BY} {column} has over {MAX_VALUES} different values; choose a column with fewer{other_option}"
            ));
        }
        if value.len() > MAX_VALUE_BYTES {
            return Err(format!(
                "{BY} {column} has the value {}, of over {MAX_VALUE_BYTES} bytes; choose another column",
                quoted(value)
            ));
        }
        self.indices.insert(value.to_owned(), index);
        self.slices.push(FigureCounter::new(task));
        Ok(index)
    }

    /// Shrinks the largest slices until a sixteenth of `max_scores` is free.
    fn make_room(&mut self) {
        let scores = |slice: &FigureCounter| slice.logits().entries().len();
        loop {
            self.room = self.max_scores.saturating_sub(self.slices.iter().map(scores).sum());
            if self.room >= self.max_scores / 16 {
                return;
            }
            let largest = self.slices.iter_mut().max_by_key(|slice| scores(slice));
            largest.expect("some slice has scores").shrink();
        }
    }

    pub fn finish(self, task: &Task) -> Slices {
        let mut values: Vec<(String, usize)> = self.indices.into_iter().collect();
        values.sort_by(|(a, _), (b, _)| {
            let number = |text: &str| text.parse().unwrap_or(f64::INFINITY);
            a.is_empty().cmp(&b.is_empty()).then(number(a).total_cmp(&number(b))).then(a.cmp(b))
        });
        let slice = |(value, index): (String, usize)| Slice {
            value: Some(value).filter(|value| !value.is_empty()),
            figures: self.slices[index].figures(task),
        };
        Slices { column: self.column, values: values.into_iter().map(slice).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::loss::Sample;
    use crate::model::Loss;

    #[test]
    fn the_largest_slice_gives_up_scores_and_a_small_one_stays_exact() {
        let task = Task { loss: Loss::Logistic, classes: 2, cutoffs: Vec::new() };
        let mut counter = SliceCounter { max_scores: 1_000, ..SliceCounter::new("day".into()) };
        let mut add = |value, logit: f32, is_positive: bool| {
            let sample = Sample { outputs: &[logit], label: is_positive.into(), weight: 1.0 };
            counter.add(&task, Some(value), task.record(sample, None)).unwrap();
            let scores = counter.slices.iter().map(|slice| slice.logits().entries().len());
            assert!(scores.sum::<usize>() <= 1_000);
        };
        add("small", 1.0, false);
        add("small", 1.0f32.next_up(), true);
        // The positives from 5,000 up win every pair, and the even ones below win half of theirs.
        (0..10_000).for_each(|logit| add("large", logit as f32, logit >= 5_000 || logit % 2 == 0));
        let slices = counter.finish(&task).values;
        assert!((slices[0].figures.metrics.auc.unwrap() - 0.833_27).abs() < 0.002);
        assert_eq!(slices[1].figures.metrics.auc, Some(1.0));
    }
}
