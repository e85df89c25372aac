//! Gathers from a batch the keys to look up in a sparse table.

use std::ops::Range;

use crate::data::Batch;

/// A salt that is added to a key once for each field before the key's own. Equal values of
/// different columns then get different rows, while two groups that share a table still agree
/// column by column.
const FIELD_SALT: u64 = 0x9e37_79b9_7f4a_7c15;

/// The fields of a batch whose keys are looked up in one sparse table. Tables that read the same
/// fields share one lookup.
#[derive(Clone, PartialEq)]
pub(crate) struct Lookup {
    /// For each layer that uses the table, the fields that the layer reads. Equal lists appear
    /// once.
    pub(super) parts: Vec<Vec<usize>>,
    /// Whether the table has a declared size, and so takes ids as row numbers, without a salt.
    pub(super) keeps_ids: bool,
    /// The number of fields in each row of a batch.
    pub(super) fields_per_row: usize,
}

/// The fields that one embedding layer reads: `count` fields from position `first` in the lookup of
/// `table`.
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
    /// The weight of each key.
    pub weights: Vec<f32>,
    /// For each key, the index of its row among the fetched rows. The code that fetches the rows
    /// fills this in.
    pub slots: Vec<u32>,
    /// Where each field's keys start, and where the last one's end.
    bounds: Vec<usize>,
}

impl Lookup {
    /// The fields of every part, one part after another.
    pub fn fields(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().flatten().copied()
    }

    /// Finds the part that holds this position of [`fields`](Self::fields). Returns the part's
    /// first position, and the part.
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

    /// For the field at `position`, returns `key` with the field's salt, and the range of
    /// `gathered.keys` that each of the `rows` has in that field.
    pub fn field_keys(
        &self,
        position: usize,
        key: u64,
        gathered: &BatchKeys,
        rows: usize,
    ) -> (u64, impl Iterator<Item = Range<usize>>) {
        let (first, part) = self.part_at(position);
        let (index, bounds) = (position - first, &gathered.bounds[rows * first..]);
        let starts = (0..rows).map(move |row| row * part.len() + index);
        (self.salted(key, index as u64), starts.map(move |start| bounds[start]..bounds[start + 1]))
    }

    /// Salts `key` for the field at position `index` of its part.
    #[inline]
    fn salted(&self, key: u64, index: u64) -> u64 {
        key.wrapping_add(index.wrapping_mul(if self.keeps_ids { 0 } else { FIELD_SALT }))
    }

    /// Collects this lookup's keys and their weights from `batch`.
    pub fn gather(&self, batch: &Batch, into: &mut BatchKeys) {
        let BatchKeys { keys, weights, bounds, .. } = into;
        keys.clear();
        weights.clear();
        bounds.clear();
        bounds.push(0);
        let salted = |key: u64, index: u64| self.salted(key, index);
        // The usual batch has exactly one key in every field, and takes a faster path.
        let has_single_keys = batch.field_ends.iter().copied().eq(1..batch.keys.len() + 1);
        for fields in &self.parts {
            for first in (0..batch.field_ends.len()).step_by(self.fields_per_row) {
                let indexed_fields = fields.iter().map(|field| first + field).enumerate();
                if has_single_keys {
                    bounds.extend(keys.len() + 1..keys.len() + fields.len() + 1);
                    weights.extend(indexed_fields.clone().map(|(_, field)| batch.weights[field]));
                    keys.extend(
                        indexed_fields
                            .map(|(index, field)| salted(batch.keys[field], index as u64)),
                    );
                    continue;
                }
                for (index, field) in indexed_fields {
                    let start = field.checked_sub(1).map_or(0, |before| batch.field_ends[before]);
                    let range = start..batch.field_ends[field];
                    weights.extend_from_slice(&batch.weights[range.clone()]);
                    keys.extend(batch.keys[range].iter().map(|&key| salted(key, index as u64)));
                    bounds.push(keys.len());
                }
            }
        }
    }
}

impl BatchKeys {
    /// Returns where the keys of each of one layer's fields start, row after row, and where the
    /// last field's keys end.
    pub fn bounds(&self, fields: Fields, rows: usize) -> &[usize] {
        &self.bounds[rows * fields.first..=rows * (fields.first + fields.count)]
    }
}

/// Yields the range of keys of each group of `fields_per_run` fields in `bounds`. The ranges count
/// from the first key of `bounds`.
#[inline]
pub(crate) fn runs(bounds: &[usize], fields_per_run: usize) -> impl Iterator<Item = Range<usize>> {
    let firsts = (0..bounds.len() - 1).step_by(fields_per_run);
    firsts.map(move |field| bounds[field] - bounds[0]..bounds[field + fields_per_run] - bounds[0])
}
