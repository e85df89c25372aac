//! Finds the weights of a key among the rows of one table in one shard.
//!
//! The index mirrors the shard's own numbering of its rows, since a checkpoint tells of an eviction
//! only by giving the row's number to another key, or by ending before that number.

use hashbrown::HashTable;

use crate::placement::mix;
use crate::store::key_of;

/// The address of a row that has not been read yet.
const UNREAD: u64 = u64::MAX;

/// The key and the address of each row.
#[derive(Clone, Default)]
pub struct RowIndex {
    /// The rows, by their numbers.
    slots: Vec<Slot>,
    /// The number of each row that has been read, by the hash of its key. While a checkpoint is
    /// being read, a key that has moved is here twice.
    numbers: HashTable<u32>,
}

#[derive(Clone, Copy)]
struct Slot {
    /// The start of the stored row: its key, and its last-update stamp if the table evicts.
    prefix: [f32; 4],
    /// Where the row's weights are among the shard's segments.
    address: u64,
}

impl RowIndex {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// A copy with `len` rows. `release` gets the address of each row that is cut off. The rows
    /// that are added must then be [set](Self::set).
    pub fn resized(&self, len: usize, mut release: impl FnMut(u64)) -> Self {
        let mut slots = Vec::with_capacity(len);
        slots.extend_from_slice(&self.slots[..len.min(self.len())]);
        slots.resize(len, Slot { prefix: [0.0; 4], address: UNREAD });
        let mut copy = Self { slots, numbers: self.numbers.clone() };
        for (number, slot) in self.slots.iter().enumerate().skip(len) {
            copy.unlist(number as u32, slot.hash());
            release(slot.address);
        }
        let added = len.saturating_sub(self.len());
        copy.numbers.reserve(added, |&number| copy.slots[number as usize].hash());
        copy
    }

    /// Puts a row in the place `number`. Returns the address of the row that was there.
    pub fn set(&mut self, number: u32, prefix: &[f32], address: u64) -> Option<u64> {
        let mut new = Slot { prefix: [0.0; 4], address };
        new.prefix[..prefix.len()].copy_from_slice(prefix);
        let old = std::mem::replace(&mut self.slots[number as usize], new);
        let was_read = old.address != UNREAD;
        if !was_read || key_of(&old.prefix) != key_of(prefix) {
            if was_read {
                self.unlist(number, old.hash());
            }
            self.numbers.insert_unique(new.hash(), number, |&it| self.slots[it as usize].hash());
        }
        was_read.then_some(old.address)
    }

    /// Whether every row has been read.
    pub fn is_complete(&self) -> bool {
        self.numbers.len() == self.slots.len()
    }

    /// The address of the key's row, if `is_live` accepts the row's prefix.
    pub fn find(&self, key: u64, is_live: impl Fn(&[f32]) -> bool) -> Option<u64> {
        let slot = |number: &u32| &self.slots[*number as usize];
        let found = slot(self.numbers.find(hash(key), |it| key_of(&slot(it).prefix) == key)?);
        is_live(&found.prefix).then_some(found.address)
    }

    fn unlist(&mut self, number: u32, hash: u64) {
        if let Ok(entry) = self.numbers.find_entry(hash, |&listed| listed == number) {
            entry.remove();
        }
    }
}

impl Slot {
    fn hash(&self) -> u64 {
        hash(key_of(&self.prefix))
    }
}

/// The keys of one shard share the high bits of `mix(key)`, so that would be a poor hash here.
fn hash(key: u64) -> u64 {
    mix(!key)
}
