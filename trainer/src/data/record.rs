//! One sample as a reader gives it, and as the cache stores it.

use twox_hash::XxHash3_64;

use super::schema::Widths;
use crate::error::{Place, Result};

/// A source of records: one file in one format.
pub(super) trait Reader {
    /// Fills `record`, which is empty, with the next one. Returns false at the end.
    fn read(&mut self, record: &mut Record) -> Result<bool>;

    /// Where the last record came from.
    fn place(&self) -> Place;
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Record {
    pub label: String,
    /// Not yet standardised. NaN stands for a missing value.
    pub numbers: Vec<f32>,
    pub categories: Vec<u64>,
    pub bag: Vec<(u64, f32)>,
}

impl Record {
    pub fn clear(&mut self) {
        self.label.clear();
        self.numbers.clear();
        self.categories.clear();
        self.bag.clear();
    }

    /// Appends the bytes that [`Packed`] reads.
    pub fn pack(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&label_id(&self.label).to_le_bytes());
        out.extend(self.numbers.iter().flat_map(|number| number.to_le_bytes()));
        out.extend(self.categories.iter().flat_map(|key| key.to_le_bytes()));
        for (key, weight) in &self.bag {
            out.extend_from_slice(&key.to_le_bytes());
            out.extend_from_slice(&weight.to_le_bytes());
        }
    }
}

/// Stands for a label in the cache, which is written before the classes are known and numbered.
pub(super) fn label_id(label: &str) -> u64 {
    XxHash3_64::oneshot(label.as_bytes())
}

/// A view of a packed record.
pub(super) struct Packed<'a> {
    pub label_id: u64,
    numbers: &'a [u8],
    categories: &'a [u8],
    bag: &'a [u8],
}

impl<'a> Packed<'a> {
    /// `None` if the bytes are too few for the layout.
    pub fn new(bytes: &'a [u8], layout: Widths) -> Option<Self> {
        let (label_id, rest) = bytes.split_first_chunk()?;
        let (numbers, rest) = rest.split_at_checked(layout.numbers * size_of::<f32>())?;
        let (categories, bag) = rest.split_at_checked(layout.categories * size_of::<u64>())?;
        Some(Self { label_id: u64::from_le_bytes(*label_id), numbers, categories, bag })
    }

    pub fn numbers(&self) -> impl Iterator<Item = f32> {
        self.numbers.as_chunks().0.iter().copied().map(f32::from_le_bytes)
    }

    pub fn categories(&self) -> impl Iterator<Item = u64> {
        self.categories.as_chunks().0.iter().copied().map(u64::from_le_bytes)
    }

    pub fn bag(&self) -> impl Iterator<Item = (u64, f32)> {
        let entries = self.bag.as_chunks::<12>().0.iter();
        entries.map(|&[key @ .., a, b, c, d]| {
            (u64::from_le_bytes(key), f32::from_le_bytes([a, b, c, d]))
        })
    }
}
