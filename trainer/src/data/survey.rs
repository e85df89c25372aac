//! Watches the training records go by, to learn their labels and the spread of their numbers.

use std::collections::BTreeSet;

use super::classes::{Expected, Labels, stray_problem};
use super::encoding::Moments;
use super::record::{Reader, Record};
use super::schema::{Label, Role, Schema};
use super::values::Scaling;
use crate::error::Result;

pub(super) struct Survey<'a> {
    schema: &'a Schema,
    expected: Expected,
    /// Labels that an earlier survey found to be mistakes.
    strays: &'a BTreeSet<String>,
    pub labels: Labels,
    spreads: Vec<Spread>,
}

impl<'a> Survey<'a> {
    pub fn new(schema: &'a Schema, expected: Expected, strays: &'a BTreeSet<String>) -> Self {
        let spreads = vec![Spread::default(); schema.count(Role::Number)];
        Self { schema, expected, strays, labels: Labels::default(), spreads }
    }

    /// The inner error makes the record a bad line, which leaves no trace.
    pub fn add(&mut self, record: &Record, reader: &dyn Reader) -> Result<Result<(), String>> {
        if self.schema.target == Label::Classes {
            if self.strays.contains(&record.label) {
                return Ok(Err(stray_problem(&record.label, self.expected)));
            }
            if let Err(problem) = self.labels.add(&record.label, reader)? {
                return Ok(Err(problem));
            }
        }
        self.spreads
            .iter_mut()
            .zip(&record.numbers)
            .for_each(|(spread, &number)| spread.add(number));
        Ok(Ok(()))
    }

    pub fn moments(&self) -> Vec<Moments> {
        match self.schema.scaling {
            Scaling::None => vec![Moments::IDENTITY; self.spreads.len()],
            Scaling::Standard | Scaling::Log => self.spreads.iter().map(Spread::moments).collect(),
        }
    }
}

/// Welford's running mean and sum of squared deviations.
#[derive(Clone, Default)]
struct Spread {
    count: f64,
    mean: f64,
    squares: f64,
}

impl Spread {
    fn add(&mut self, number: f32) {
        if !number.is_nan() {
            let deviation = f64::from(number) - self.mean;
            self.count += 1.0;
            self.mean += deviation / self.count;
            self.squares += deviation * (f64::from(number) - self.mean);
        }
    }

    fn moments(&self) -> Moments {
        Moments { mean: self.mean, std: (self.squares / self.count.max(1.0)).sqrt() }
    }
}
