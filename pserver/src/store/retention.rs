//! When a key has a row: the layout of rows and counters, and the mark that dates them.
//!
//! Time is the job's count of updates, which is the same on every shard. Whether a row has expired
//! follows from its mark alone, so it does not matter when the sweep comes by.

use super::rows::KEY_LEN;
use crate::{Shape, Table};

/// A mark follows the key, in the place of this many values.
pub const MARK_LEN: usize = 2;
const SIGHTING_BITS: u32 = u16::BITS;
const CLOCK_MASK: u64 = u64::MAX >> SIGHTING_BITS;

/// A sparse table keeps two sets of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Set {
    /// A key, a mark if the table evicts, the weights, and each plane of state.
    Rows,
    /// A key that is yet to be admitted, and its mark.
    Counters,
}

/// The update that last held a key, in 48 bits that wrap, and a counter's sightings in 16.
#[derive(Clone, Copy)]
pub struct Mark(u64);

/// The number of the job's present or next update, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Now(u64);

impl Set {
    pub const ALL: [Self; 2] = [Self::Rows, Self::Counters];

    /// The sets of a job are numbered table by table.
    pub fn number(self, table: usize) -> usize {
        2 * table + self as usize
    }

    /// The table and the set of a number.
    pub fn numbered(number: usize) -> (usize, Self) {
        (number / 2, Self::ALL[number % 2])
    }
}

impl Table {
    /// The values before a row's weights.
    pub(crate) fn head_len(&self, set: Set) -> usize {
        KEY_LEN + if set == Set::Counters || self.evict_after.is_some() { MARK_LEN } else { 0 }
    }

    /// The weights and their state. `None` if the table is dense.
    pub(crate) fn body_len(&self, set: Set) -> Option<usize> {
        let Shape::Sparse { width, .. } = self.shape else { return None };
        Some(if set == Set::Rows { width as usize * self.planes() } else { 0 })
    }

    pub(crate) fn row_len(&self, set: Set) -> Option<usize> {
        Some(self.head_len(set) + self.body_len(set)?)
    }
}

impl Now {
    pub fn after(updates: u64) -> Self {
        Self(updates.wrapping_add(1))
    }

    /// Takes a row or a counter of a table with this `evict_after`.
    #[inline(always)]
    pub fn has_expired(self, row: &[f32], evict_after: Option<u64>) -> bool {
        evict_after.is_some() && Mark::of(row).has_expired(self, evict_after)
    }
}

impl Mark {
    /// The longest that a key can be told to have been idle.
    pub const MAX_IDLE: u64 = CLOCK_MASK / 2;

    #[inline(always)]
    pub fn new(now: Now, sightings: u16) -> Self {
        Self(now.0 << SIGHTING_BITS | u64::from(sightings))
    }

    #[inline(always)]
    pub fn of(row: &[f32]) -> Self {
        Self(bytemuck::cast([row[KEY_LEN], row[KEY_LEN + 1]]))
    }

    #[inline(always)]
    pub fn put(self, row: &mut [f32]) {
        [row[KEY_LEN], row[KEY_LEN + 1]] = bytemuck::cast(self.0);
    }

    pub fn sightings(self) -> u16 {
        self.0 as u16
    }

    /// Between jobs, whose clocks differ, a mark holds the updates that have passed without the key.
    pub fn leaving(self, now: Now) -> [f32; MARK_LEN] {
        let idle = self.age(now).saturating_sub(1);
        bytemuck::cast(Self::new(Now(idle), self.sightings()).0)
    }

    pub fn arriving(values: [f32; MARK_LEN], now: Now) -> Self {
        let mark = Self(bytemuck::cast(values));
        let idle = (mark.0 >> SIGHTING_BITS).min(Self::MAX_IDLE);
        Self::new(Now(now.0.wrapping_sub(1 + idle)), mark.sightings())
    }

    #[inline(always)]
    pub fn has_expired(self, now: Now, evict_after: Option<u64>) -> bool {
        evict_after.is_some_and(|steps| self.age(now) > steps)
    }

    /// 0 within the update that holds the key.
    #[inline(always)]
    fn age(self, now: Now) -> u64 {
        now.0.wrapping_sub(self.0 >> SIGHTING_BITS) & CLOCK_MASK
    }
}
