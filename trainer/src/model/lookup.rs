//! Picks out of a batch the keys that a sparse table is asked for.

use std::ops::Range;

use crate::data::Batch;

/// Added to a key once for each field before its own, so that equal values of different columns
/// get different rows, while two groups that share a table agree column by column.
const PLACE_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// What the layers that use one table read. Tables that read the same have one lookup.
#[derive(Clone, PartialEq)]
pub(crate) struct Lookup {
    /// The fields of each layer.
    pub(super) parts: Vec<Vec<usize>>,
    /// The table has a declared size, and takes ids as they are.
    pub(super) keeps_ids: bool,
    pub(super) fields_per_row: usize,
}

/// The fields that one layer reads, among those of a table's lookup.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Fields {
    pub table: usize,
    pub first: usize,
    pub count: usize,
}

/// A lookup's keys in one batch: part by part, then row by row, then field by field.
#[derive(Clone, Default)]
pub(crate) struct BatchKeys {
    pub keys: Vec<u64>,
    /// One for each key.
    pub weights: Vec<f32>,
    /// For each key, its row among those that were fetched. Whoever fetches them fills this in.
    pub slots: Vec<u32>,
    /// Where each field's keys start, and where the last one's end.
    bounds: Vec<usize>,
}

impl Lookup {
    /// The fields of every part, one part after another.
    pub fn fields(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().flatten().copied()
    }

    /// The part that holds this position of [`fields`](Self::fields), and where that part begins.
    pub(super) fn part_at(&self, position: usize) -> (usize, &[usize]) {
        let mut first = 0;
        for part in &self.parts {
            if position < first + part.len() {
                return (first, part);
            }
            first += part.len();
        }
        panic!("position {position} is past the lookup's {first} fields");
    }

    /// For the field at this position: what a value's `key` becomes in it, and where each row has
    /// its keys among those that were gathered.
    pub fn field_keys(
        &self,
        position: usize,
        key: u64,
        gathered: &BatchKeys,
        rows: usize,
    ) -> (u64, impl Iterator<Item = Range<usize>>) {
        let (first, part) = self.part_at(position);
        let (place, bounds) = (position - first, &gathered.bounds[rows * first..]);
        let starts = (0..rows).map(move |row| row * part.len() + place);
        (self.placed(key, place as u64), starts.map(move |start| bounds[start]..bounds[start + 1]))
    }

    #[inline]
    fn placed(&self, key: u64, place: u64) -> u64 {
        key.wrapping_add(place.wrapping_mul(if self.keeps_ids { 0 } else { PLACE_STEP }))
    }

    pub fn gather(&self, batch: &Batch, into: &mut BatchKeys) {
        let BatchKeys { keys, weights, bounds, .. } = into;
        keys.clear();
        weights.clear();
        bounds.clear();
        bounds.push(0);
        let placed = |key: u64, place: u64| self.placed(key, place);
        let has_single_keys = batch.field_ends.iter().copied().eq(1..batch.keys.len() + 1);
        for fields in &self.parts {
            for first in (0..batch.field_ends.len()).step_by(self.fields_per_row) {
                let places = fields.iter().map(|field| first + field).enumerate();
                if has_single_keys {
                    bounds.extend(keys.len() + 1..keys.len() + fields.len() + 1);
                    weights.extend(places.clone().map(|(_, field)| batch.weights[field]));
                    keys.extend(
                        places.map(|(place, field)| placed(batch.keys[field], place as u64)),
                    );
                    continue;
                }
                for (place, field) in places {
                    let start = field.checked_sub(1).map_or(0, |before| batch.field_ends[before]);
                    let range = start..batch.field_ends[field];
                    weights.extend_from_slice(&batch.weights[range.clone()]);
                    keys.extend(batch.keys[range].iter().map(|&key| placed(key, place as u64)));
                    bounds.push(keys.len());
                }
            }
        }
    }
}

impl BatchKeys {
    /// Where the keys of each of one layer's fields start, row after row, and where the last end.
    pub fn bounds(&self, fields: Fields, rows: usize) -> &[usize] {
        &self.bounds[rows * fields.first..=rows * (fields.first + fields.count)]
    }
}

/// The keys of every `step` fields that `bounds` has, counted from its first key.
#[inline]
pub(crate) fn runs(bounds: &[usize], step: usize) -> impl Iterator<Item = Range<usize>> {
    let firsts = (0..bounds.len() - 1).step_by(step);
    firsts.map(move |field| bounds[field] - bounds[0]..bounds[field + step] - bounds[0])
}
