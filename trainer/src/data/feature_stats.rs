//! Measures the numbers and keys of the training records, for the encoding.

use wide::f64x2;

use super::distinct::DistinctCounter;
use super::encoding::{Encoding, FieldStats, Moments};
use super::record::{Record, RecordLayout};
use super::schema::{Schema, ValueType};
use super::settings::Scaling;
use super::value::key::MISSING_KEY;

/// Accumulates the mean and spread of each number, and counts the keys of each field, during a
/// scan.
pub(super) struct FeatureStats {
    scaling: Scaling,
    record_layout: RecordLayout,
    /// Weights are taken as multiples of the first weight, so that multiplying all weights by one
    /// factor leaves the moments bit for bit the same.
    first_weight: Option<f64>,
    total_weight: f64,
    /// How many numbers a record has.
    numbers: usize,
    /// One entry for every two numbers.
    running_moments: Vec<RunningMoments>,
    /// For each number that is a time, its index and its least and greatest value.
    time_ranges: Vec<(usize, [f64; 2])>,
    fields: Vec<KeyCounts>,
}

impl FeatureStats {
    pub fn new(schema: &Schema) -> Self {
        let record_layout = RecordLayout::new(schema);
        let types = schema
            .columns
            .iter()
            .flat_map(|column| std::iter::repeat_n(column.value_type, column.numbers()));
        let times = types.enumerate().filter(|&(_, value_type)| value_type == ValueType::Time);
        Self {
            scaling: schema.scaling,
            first_weight: None,
            total_weight: 0.0,
            time_ranges: times
                .map(|(index, _)| (index, [f64::INFINITY, f64::NEG_INFINITY]))
                .collect(),
            numbers: schema.numbers(),
            running_moments: vec![RunningMoments::default(); schema.numbers().div_ceil(2)],
            fields: vec![
                KeyCounts::default();
                record_layout.is_sequence.len() + usize::from(record_layout.is_libsvm)
            ],
            record_layout,
        }
    }

    /// Adds a record to the statistics. The record's weight must be above 0.
    #[inline]
    pub fn add(&mut self, record: &Record) {
        let weight =
            record.weight.map_or(1.0, |weight| weight / *self.first_weight.get_or_insert(weight));
        if weight > 0.0 {
            for (running, pair) in self.running_moments.iter_mut().zip(record.numbers.chunks(2)) {
                running.add([pair[0], pair[pair.len() - 1]].into(), weight);
            }
        }
        self.total_weight += weight;
        for (index, [earliest, latest]) in &mut self.time_ranges {
            let time = record.numbers[*index];
            (*earliest, *latest) = (earliest.min(time), latest.max(time));
        }
        if self.record_layout.is_libsvm {
            self.fields[0].add_list(&record.keys);
        } else if record.lengths.is_empty() {
            for (counts, &key) in self.fields.iter_mut().zip(&record.keys) {
                counts.add(key);
            }
        } else {
            self.add_key_lists(record);
        }
    }

    /// Counts the keys of a table's record in which some fields have lists of keys.
    fn add_key_lists(&mut self, record: &Record) {
        let (mut keys, mut lengths) = (&record.keys[..], record.lengths.iter());
        for (counts, &is_sequence) in self.fields.iter_mut().zip(&self.record_layout.is_sequence) {
            let length =
                if is_sequence { lengths.next().map_or(0, |&length| length as usize) } else { 1 };
            counts.add_list(
                keys.split_off(..length).expect("a record has the keys that its lengths say"),
            );
        }
    }

    /// The scaling of each number. A number that varied for the `saved` model keeps its scaling,
    /// since the model's weights were trained on it.
    pub fn moments(&self, saved: Option<&Encoding>) -> Vec<Moments> {
        let moments = |index: usize| {
            let fresh = self.fresh_moments(index);
            match saved.and_then(|saved| saved.moments.get(index)) {
                Some(&saved) if saved.std > 0.0 || fresh.std == 0.0 => saved,
                _ => fresh,
            }
        };
        (0..self.numbers).map(moments).collect()
    }

    /// The scaling that the scanned data alone gives a number.
    fn fresh_moments(&self, index: usize) -> Moments {
        if self.scaling == Scaling::None {
            return Moments::IDENTITY;
        }
        let (moments, weight) = self.running_moments[index / 2].moments_and_weight(index % 2);
        let has_missing = weight < self.total_weight;
        match self.time_ranges.binary_search_by_key(&index, |&(index, _)| index) {
            Ok(found) => {
                let range =
                    Some(self.time_ranges[found].1).filter(|[earliest, latest]| earliest < latest);
                Moments { range, ..moments }
            }
            // A column that is 1 or empty means yes or no. Centred on its mean, both cases would
            // become 0.
            Err(_) if moments.std == 0.0 && has_missing => {
                Moments { std: moments.mean.abs(), ..Moments::IDENTITY }
            }
            Err(_) => moments,
        }
    }

    /// What training will have seen of each field, including what the `saved` model saw.
    /// `will_train` is false for a job that continues a model with no passes.
    pub fn field_stats(&self, saved: Option<&Encoding>, will_train: bool) -> Vec<FieldStats> {
        let saved_fields = saved.map_or(0, |saved| saved.layout().fields);
        let stats = |(index, counts): (usize, &KeyCounts)| {
            let distinct = counts.distinct.estimate();
            let fresh = FieldStats {
                repeats: counts.keys > 0 && distinct * 5 <= counts.keys * 4,
                has_missing: counts.has_missing,
                is_constant: counts.min_key >= counts.max_key
                    && !(counts.has_missing && counts.keys > 0),
            };
            match saved.and_then(|saved| saved.fields.get(index)) {
                Some(saved) => FieldStats {
                    repeats: saved.repeats || (will_train && fresh.repeats),
                    has_missing: saved.has_missing || fresh.has_missing,
                    is_constant: saved.is_constant && fresh.is_constant,
                },
                // A model of format 1 stored no statistics of its fields.
                None if index < saved_fields => FieldStats { is_constant: false, ..fresh },
                // A column that is added without any training has no embedding rows, so new data
                // cannot be expected to match it.
                None => FieldStats { repeats: will_train && fresh.repeats, ..fresh },
            }
        };
        self.fields.iter().enumerate().map(stats).collect()
    }
}

/// The running means and sums of squared deviations of two numbers, by West's weighted form of
/// Welford's algorithm. Vector instructions need no branch for missing values, which come at random.
#[derive(Clone, Default)]
struct RunningMoments {
    weight: f64x2,
    mean: f64x2,
    squared_deviations: f64x2,
}

impl RunningMoments {
    #[inline]
    fn add(&mut self, numbers: f64x2, weight: f64) {
        let deviation = numbers - self.mean;
        let total = self.weight + weight;
        // In this form the first value becomes the mean exactly, so a constant has no spread.
        let mean = self.mean + deviation / if weight == 1.0 { total } else { total / weight };
        let squared_deviations = self.squared_deviations + weight * deviation * (numbers - mean);
        let is_missing = numbers.is_nan();
        self.weight = is_missing.select(self.weight, total);
        self.mean = is_missing.select(self.mean, mean);
        self.squared_deviations = is_missing.select(self.squared_deviations, squared_deviations);
    }

    /// The moments of one of the two numbers, and the weight of the records that have that number.
    fn moments_and_weight(&self, lane: usize) -> (Moments, f64) {
        let [weight, mean, squared_deviations] =
            [self.weight, self.mean, self.squared_deviations].map(|pair| pair.to_array()[lane]);
        let variance = if weight > 0.0 { squared_deviations / weight } else { 0.0 };
        (Moments { mean, std: variance.sqrt(), range: None }, weight)
    }
}

/// Counts the keys of one field, without those of missing values.
#[derive(Clone)]
struct KeyCounts {
    keys: u64,
    distinct: DistinctCounter,
    min_key: u64,
    max_key: u64,
    has_missing: bool,
}

impl Default for KeyCounts {
    fn default() -> Self {
        Self {
            keys: 0,
            distinct: DistinctCounter::default(),
            min_key: u64::MAX,
            max_key: 0,
            has_missing: false,
        }
    }
}

impl KeyCounts {
    #[inline]
    fn add(&mut self, key: u64) {
        if key == MISSING_KEY {
            self.has_missing = true;
            return;
        }
        self.keys += 1;
        self.distinct.add_number(key);
        (self.min_key, self.max_key) = (self.min_key.min(key), self.max_key.max(key));
    }

    fn add_list(&mut self, keys: &[u64]) {
        self.has_missing |= keys.is_empty();
        for &key in keys {
            self.add(key);
        }
    }
}
