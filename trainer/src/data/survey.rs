//! Watches the training records go by, and ends with their [`Encoding`].

use std::collections::BTreeMap;

use super::cell::Cell;
use super::encoding::{Encoding, Scaling};
use super::infer::are_strays;
use super::record::{Reader, Record};
use super::schema::Schema;
use crate::error::{Place, Result, quoted};

const MAX_CLASSES: usize = 10_000;
const MAX_LABEL_BYTES: usize = 1_000;
/// With fewer records than this, a label's rarity says nothing.
const RECORDS_TO_JUDGE_RARITY: u64 = 50;

pub(super) struct Survey {
    moments: Vec<Moments>,
    classes: BTreeMap<String, Sightings>,
}

struct Sightings {
    count: u64,
    first: Place,
}

impl Survey {
    pub fn new(schema: &Schema) -> Self {
        Self {
            moments: vec![Moments::default(); schema.layout().numbers],
            classes: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, record: &Record, reader: &dyn Reader) -> Result<()> {
        self.moments
            .iter_mut()
            .zip(&record.numbers)
            .for_each(|(moments, &number)| moments.add(number));
        if let Some(sightings) = self.classes.get_mut(&record.label) {
            sightings.count += 1;
        } else if self.classes.len() == MAX_CLASSES {
            return Err(reader
                .place()
                .refuse(not_classes(format!("has over {MAX_CLASSES} different values"))));
        } else if record.label.len() > MAX_LABEL_BYTES {
            return Err(reader
                .place()
                .refuse(not_classes(format!("is over {MAX_LABEL_BYTES} bytes long"))));
        } else {
            self.classes
                .insert(record.label.clone(), Sightings { count: 1, first: reader.place() });
        }
        Ok(())
    }

    /// `data` is the place to blame for a fault of the labels as a whole.
    pub fn finish(self, schema: Schema, data: Place) -> Result<Encoding> {
        let (records, count) = (self.records(|_| true), self.classes.len());
        if count < 2 {
            let Some(label) = self.classes.keys().next() else {
                return Err(super::no_records(data));
            };
            return Err(data.refuse(format!(
                "every label is {}, so there is nothing to learn; choose another column with --label",
                quoted(label)
            )));
        }
        if records >= RECORDS_TO_JUDGE_RARITY && count as u64 * 2 > records {
            return Err(data.refuse(not_classes(format!(
                "has {count} different values in {records} records"
            ))));
        }
        if let Some((label, sightings)) = self.stray_label() {
            return Err(sightings.first.clone().refuse(format!(
                "the label {} is unlike those of the other records; correct or remove the line",
                quoted(label)
            )));
        }

        let mut classes: Vec<String> = self.classes.into_keys().collect();
        // Stable, so that words keep their order by bytes, after the numbers.
        classes.sort_by(|a, b| {
            let value = |label: &str| label.parse().unwrap_or(f64::INFINITY);
            value(a).total_cmp(&value(b))
        });
        Ok(Encoding {
            schema,
            scaling: self.moments.iter().map(Moments::scaling).collect(),
            classes,
        })
    }

    fn records(&self, wanted: impl Fn(Cell) -> bool) -> u64 {
        let classes = self.classes.iter().filter(|(label, _)| wanted(Cell::of(label.as_bytes())));
        classes.map(|(_, sightings)| sightings.count).sum()
    }

    /// A label that would quietly become a class of its own: a word among numbers, or a lone third
    /// value in a task of two.
    fn stray_label(&self) -> Option<(&String, &Sightings)> {
        let numbers = self.records(|cell| matches!(cell, Cell::Number(_)));
        let words = self.records(|cell| cell == Cell::Word);
        let recurring = self.classes.values().filter(|sightings| sightings.count > 1).count();
        let is_binary = recurring == 2 && self.records(|_| true) >= RECORDS_TO_JUDGE_RARITY;
        self.classes.iter().find(|(label, sightings)| match Cell::of(label.as_bytes()) {
            Cell::Word if are_strays(words, numbers) => true,
            Cell::Missing if numbers > words => true,
            _ => is_binary && sightings.count == 1,
        })
    }
}

fn not_classes(why: String) -> String {
    format!("the label {why}, so it does not name classes; choose another column with --label")
}

/// Welford's running mean and sum of squared deviations.
#[derive(Clone, Default)]
struct Moments {
    count: f64,
    mean: f64,
    squares: f64,
}

impl Moments {
    fn add(&mut self, number: f32) {
        if !number.is_nan() {
            let deviation = f64::from(number) - self.mean;
            self.count += 1.0;
            self.mean += deviation / self.count;
            self.squares += deviation * (f64::from(number) - self.mean);
        }
    }

    fn scaling(&self) -> Scaling {
        Scaling { mean: self.mean, std: (self.squares / self.count.max(1.0)).sqrt() }
    }
}
