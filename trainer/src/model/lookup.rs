//! Gathers from a batch the keys to look up in a sparse table.

use std::mem;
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
    /// Whether every field has exactly one key, of weight 1, as in most tables.
    has_single_keys: bool,
}

impl Lookup {
    /// The fields of every part, one part after another.
    pub fn fields(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().flatten().copied()
    }

    /// The number that is added to the keys of each of [`fields`](Self::fields).
    pub fn salts(&self) -> impl Iterator<Item = u64> {
        self.parts.iter().flat_map(|part| 0..part.len() as u64).map(|index| self.salt(index))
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
        (
            key.wrapping_add(self.salt(index as u64)),
            starts.map(move |start| bounds[start]..bounds[start + 1]),
        )
    }

    /// The number that is added to the keys of the field at position `index` of its part.
    #[inline]
    fn salt(&self, index: u64) -> u64 {
        index.wrapping_mul(if self.keeps_ids { 0 } else { FIELD_SALT })
    }

    /// Collects this lookup's keys and their weights from `batch`.
    pub fn gather(&self, batch: &Batch, into: &mut BatchKeys) {
        let had_single_keys = mem::replace(&mut into.has_single_keys, batch.field_ends.is_empty());
        into.keys.clear();
        // With single keys, the weights and the bounds of the previous batch are still right.
        if !(had_single_keys && into.has_single_keys) {
            into.weights.clear();
            into.bounds.clear();
        }
        if into.has_single_keys {
            self.gather_single_keys(batch, into);
        } else {
            self.gather_key_lists(batch, into);
        }
        into.weights.resize(into.keys.len(), 1.0);
    }

    fn gather_single_keys(&self, batch: &Batch, BatchKeys { keys, bounds, .. }: &mut BatchKeys) {
        for fields in &self.parts {
            let salts: Vec<u64> = (0..fields.len() as u64).map(|index| self.salt(index)).collect();
            for row in batch.keys.chunks_exact(self.fields_per_row) {
                let salted = move |(&field, &salt): (&usize, &u64)| row[field].wrapping_add(salt);
                keys.extend(fields.iter().zip(&salts).map(salted));
            }
        }
        bounds.truncate(keys.len() + 1);
        bounds.extend(bounds.len()..keys.len() + 1);
    }

    fn gather_key_lists(&self, batch: &Batch, into: &mut BatchKeys) {
        let BatchKeys { keys, weights, bounds, .. } = into;
        bounds.push(0);
        for fields in &self.parts {
            for first in (0..batch.field_ends.len()).step_by(self.fields_per_row) {
                for (field, index) in fields.iter().map(|field| first + field).zip(0..) {
                    let start = field.checked_sub(1).map_or(0, |before| batch.field_ends[before]);
                    let (range, salt) = (start..batch.field_ends[field], self.salt(index));
                    if !batch.weights.is_empty() {
                        weights.extend_from_slice(&batch.weights[range.clone()]);
                    }
                    keys.extend(batch.keys[range].iter().map(|key| key.wrapping_add(salt)));
                    bounds.push(keys.len());
                }
            }
        }
    }
}

impl BatchKeys {
    /// Whether every field has exactly one key, of weight 1.
    pub fn has_single_keys(&self) -> bool {
        self.has_single_keys
    }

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reused_keys_keep_nothing_of_an_earlier_batch() {
        let lookup =
            Lookup { parts: vec![vec![1], vec![0, 1]], keeps_ids: true, fields_per_row: 2 };
        let mut into = BatchKeys::default();
        let mut gather = |keys: &[u64], weights: &[f32], field_ends: &[usize]| {
            let (keys, weights, field_ends) = (keys.into(), weights.into(), field_ends.into());
            lookup.gather(&Batch { keys, weights, field_ends, ..Batch::default() }, &mut into);
            (into.keys.clone(), into.weights.clone(), into.bounds.clone())
        };
        let one_row = (vec![6, 5, 6], vec![1.0; 3], vec![0, 1, 2, 3]);
        let two_rows = (vec![6, 8, 5, 6, 7, 8], vec![1.0; 6], vec![0, 1, 2, 3, 4, 5, 6]);
        assert_eq!(gather(&[5, 6], &[], &[]), one_row);
        assert_eq!(gather(&[5, 6, 7, 8], &[], &[]), two_rows);
        assert_eq!(gather(&[5, 6], &[], &[]), one_row);
        let lists = (vec![5, 6], vec![0.5, 2.0], vec![0, 0, 2, 2]);
        assert_eq!(gather(&[5, 6], &[0.5, 2.0], &[2, 2]), lists);
        assert_eq!(gather(&[5, 6, 7, 8], &[], &[]), two_rows);
    }
}
