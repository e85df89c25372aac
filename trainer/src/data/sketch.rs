//! Adds up the weights of items in a fixed 32 MiB: a count-min sketch with conservative update.
//!
//! A count is never too low. It is too high only if each of an item's counters is shared, which is
//! rare below some hundred thousand different items.

use twox_hash::XxHash3_64;

use super::value::key::{MISSING_KEY, hash};

const ROWS: usize = 4;
const ROW_BITS: u32 = 20;

/// Hashes all the keys of a field into one item.
pub(super) fn item(keys: &[u64]) -> u64 {
    keys.iter().fold(0, |hash, key| XxHash3_64::oneshot_with_seed(hash, &key.to_le_bytes()))
}

/// The [`item`] of each row that names no item: a row without an id, or a spreadsheet's totals.
pub(crate) fn non_items() -> Vec<u64> {
    let words = ["Total", "Totals", "Grand Total", "Grand total", "Sum", "Summe", "Gesamt"];
    let spellings = words.iter().flat_map(|&word| {
        [word.to_owned(), format!("{word}:"), word.to_lowercase(), word.to_uppercase()]
    });
    let keys = spellings.map(|spelling| hash(spelling.as_bytes())).chain([MISSING_KEY]);
    keys.map(|key| item(&[key])).chain([item(&[])]).collect()
}

/// Estimates the total weight of each item in the training data, for the `in_batch` loss.
pub(super) struct CountMinSketch {
    /// The counters are little-endian f64, as the cache stores them.
    counters: Vec<[u8; 8]>,
}

impl CountMinSketch {
    pub fn new() -> Self {
        Self { counters: vec![[0; 8]; ROWS << ROW_BITS] }
    }

    pub fn add(&mut self, item: u64, weight: f64) {
        let count = self.count(item) + weight;
        for index in counter_indices(item) {
            self.counters[index] =
                f64::from_le_bytes(self.counters[index]).max(count).to_le_bytes();
        }
    }

    pub fn count(&self, item: u64) -> f64 {
        counter_indices(item)
            .map(|index| f64::from_le_bytes(self.counters[index]))
            .fold(f64::MAX, f64::min)
    }

    pub fn bytes(&self) -> &[u8] {
        self.counters.as_flattened()
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.counters.as_flattened_mut()
    }
}

fn counter_indices(item: u64) -> impl Iterator<Item = usize> {
    (0..ROWS).map(move |row| {
        let hash = XxHash3_64::oneshot_with_seed(row as u64, &item.to_le_bytes());
        (row << ROW_BITS) + (hash >> (u64::BITS - ROW_BITS)) as usize
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_never_low_and_seldom_high() {
        let mut sketch = CountMinSketch::new();
        let times = |key: u64| 1 + key as u32 % 3;
        for key in 0..200_000 {
            (0..times(key)).for_each(|_| sketch.add(item(&[key]), 1.0));
        }
        assert!((0..200_000).all(|key| sketch.count(item(&[key])) >= times(key).into()));
        // (1 - e^(-200,000 / 2^20))^4 of the items share all four counters: about 180.
        let too_high =
            (0..200_000).filter(|&key| sketch.count(item(&[key])) > times(key).into()).count();
        assert!(too_high < 250, "{too_high}");
    }
}
