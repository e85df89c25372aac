//! Samples in the form that a model reads.

use std::collections::HashMap;

use super::encoding::Encoding;
use super::record::{Packed, label_id};
use super::schema::Widths;

/// Some samples, row after row. Its buffers are reused from step to step.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Batch {
    /// Each row's class.
    pub labels: Vec<f32>,
    pub sample_weights: Vec<f32>,
    pub items: Vec<u64>,
    pub item_counts: Vec<f32>,
    /// Each row's standardised numbers.
    pub numbers: Vec<f32>,
    /// The keys of every field of every row.
    pub keys: Vec<u64>,
    /// One for each key.
    pub weights: Vec<f32>,
    /// For every field of every row, where its keys end.
    pub field_ends: Vec<usize>,
}

impl Batch {
    pub fn rows(&self) -> usize {
        self.labels.len()
    }

    pub(super) fn clear(&mut self) {
        self.labels.clear();
        self.numbers.clear();
        self.keys.clear();
        self.weights.clear();
        self.field_ends.clear();
    }

    fn push_field(&mut self, entries: impl IntoIterator<Item = (u64, f32)>) {
        for (key, weight) in entries {
            self.keys.push(key);
            self.weights.push(weight);
        }
        self.field_ends.push(self.keys.len());
    }
}

/// Applies an encoding to cached records.
pub(super) struct Encoder<'a> {
    encoding: &'a Encoding,
    layout: Widths,
    class_of_label: HashMap<u64, u32>,
}

impl<'a> Encoder<'a> {
    pub fn new(encoding: &'a Encoding) -> Self {
        let class_of_label =
            encoding.classes.iter().map(|label| label_id(label)).zip(0..).collect();
        Self { encoding, layout: encoding.schema.layout(), class_of_label }
    }

    /// Adds a row to the batch. `None` if the record was not made for this encoding.
    pub fn append(&self, record: &[u8], batch: &mut Batch) -> Option<()> {
        let record = Packed::new(record, self.layout)?;
        batch.labels.push(*self.class_of_label.get(&record.label_id)? as f32);
        let scaled = record
            .numbers()
            .zip(&self.encoding.scaling)
            .map(|(number, scaling)| scaling.apply(number));
        batch.numbers.extend(scaled);
        let start = batch.keys.len();
        batch.keys.extend(record.categories());
        batch.weights.resize(batch.keys.len(), 1.0);
        batch.field_ends.extend(start + 1..batch.keys.len() + 1);
        if self.layout.has_bag {
            batch.push_field(record.bag());
        }
        Some(())
    }
}
