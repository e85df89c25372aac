//! Samples in the form that a model reads.

use super::classes::ClassIndex;
use super::encoding::Encoding;
use super::record::RecordLayout;
use super::schema::Label;
use super::sketch::{self, CountMinSketch};
use super::standardiser::Standardiser;

/// A batch of samples, stored row after row. The buffers are reused from step to step.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Batch {
    /// Each row's class index, or the number to predict. It is 1 for data without a label.
    pub labels: Vec<f32>,
    /// Each row's sample weight, as a multiple of the data's mean weight. Empty if the data has no
    /// weight column.
    pub sample_weights: Vec<f32>,
    /// Each row's scaled numbers, or its pixels from 0 to 1.
    pub numbers: Vec<f32>,
    /// The keys of every field of every row. Equal values have equal keys, whatever their column.
    pub keys: Vec<u64>,
    /// The multiplier of each key, which is the feature's value in LibSVM. Empty for a table, where
    /// every multiplier is 1.
    pub weights: Vec<f32>,
    /// For every field of every row, the index in `keys` at which the field ends. A field may
    /// have no key. The list is empty if the schema gives every field exactly one key.
    pub field_ends: Vec<usize>,
    /// For a loss that needs the frequencies of one column's values: a hash of each row's whole
    /// value in that column.
    pub items: Vec<u64>,
    /// In a training set, how often each of `items` occurs in the data of all ranks. With sample
    /// weights, the count is the item's total weight divided by the row's own weight. A row then
    /// acts as a negative example for the other rows in proportion to its weight.
    pub item_counts: Vec<f32>,
}

impl Batch {
    pub fn rows(&self) -> usize {
        self.labels.len()
    }

    /// About how much memory the batch takes.
    pub fn bytes(&self) -> usize {
        let floats = self.labels.len() + self.numbers.len() + self.weights.len();
        floats * size_of::<f32>() + (self.keys.len() + self.field_ends.len()) * size_of::<u64>()
    }

    pub fn clear(&mut self) {
        self.labels.clear();
        self.sample_weights.clear();
        self.numbers.clear();
        self.keys.clear();
        self.weights.clear();
        self.field_ends.clear();
        self.items.clear();
        self.item_counts.clear();
    }
}

/// Turns packed records into the rows of a batch, by scaling numbers and numbering classes.
pub(super) struct Encoder<'a> {
    pub record_layout: RecordLayout,
    standardiser: Standardiser,
    classes: ClassIndex,
    /// The field whose values become the batch's `items`, if the loss needs any.
    counted_field: Option<usize>,
    /// The total weight of each item. Only a training set has counts.
    counts: Option<&'a CountMinSketch>,
    weighting: Weighting,
}

/// How the sample weights in the files are interpreted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Weighting {
    /// Only the ratios between weights matter, so each weight is divided by `mean`.
    Relative { mean: f64 },
    /// Weights are used unchanged. A job that began under format 1 must keep this behaviour when it
    /// resumes.
    AsWritten,
}

impl<'a> Encoder<'a> {
    pub fn new(
        encoding: &Encoding,
        record_layout: RecordLayout,
        counts: Option<&'a CountMinSketch>,
        weighting: Weighting,
    ) -> Self {
        Self {
            record_layout,
            standardiser: Standardiser::new(&encoding.moments),
            classes: ClassIndex::new(&encoding.classes),
            counted_field: encoding.schema.counted_field(),
            counts,
            weighting,
        }
    }

    /// Adds a row to the batch. Returns `None` if the record was not packed for this encoding.
    #[inline]
    pub fn append(&self, record: &[u8], batch: &mut Batch) -> Option<()> {
        let record = self.record_layout.unpack(record)?;
        batch.labels.push(match self.record_layout.label {
            Label::Classes => self.classes.of(record.label)? as f32,
            Label::Number => f32::from_bits(record.label as u32),
            Label::Positive | Label::None => 1.0,
        });
        let weight = record.weight.first().copied().map(f64::from_le_bytes);
        let (mean_weight, row_weight) = match self.weighting {
            Weighting::Relative { mean } => (mean, weight.unwrap_or(1.0)),
            Weighting::AsWritten => (1.0, 1.0),
        };
        batch.sample_weights.extend(weight.map(|weight| (weight / mean_weight) as f32));
        self.standardiser.append(record.numbers, &mut batch.numbers);
        batch.numbers.extend(record.pixels.iter().map(|&pixel| f32::from(pixel) / 255.0));

        let (first_key, first_field) = (batch.keys.len(), batch.field_ends.len());
        batch.keys.extend(record.keys.iter().copied().map(u64::from_le_bytes));
        if self.record_layout.is_libsvm {
            batch.weights.extend(record.values.iter().copied().map(f32::from_le_bytes));
            batch.field_ends.push(batch.keys.len());
        } else if !record.lengths.is_empty() {
            let (mut end, mut lengths) = (first_key, record.lengths.iter());
            for &is_sequence in &self.record_layout.is_sequence {
                end += if is_sequence { u32::from_le_bytes(*lengths.next()?) as usize } else { 1 };
                batch.field_ends.push(end);
            }
        }

        if let Some(field) = self.counted_field {
            let keys = match &batch.field_ends[first_field..] {
                [] => first_key + field..first_key + field + 1,
                ends => field.checked_sub(1).map_or(first_key, |before| ends[before])..ends[field],
            };
            let item = sketch::item(&batch.keys[keys]);
            batch.items.push(item);
            let count = self.counts.map(|counts| counts.count(item) / row_weight);
            batch.item_counts.extend(count.map(|count| (count as f32).min(f32::MAX)));
        }
        Some(())
    }
}
