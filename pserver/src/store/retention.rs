//! How long a key keeps its row or its counter, and the mark that dates them.
//!
//! Time is the job's count of updates, which is the same on every shard. Whether a row has expired
//! follows from its mark alone, so it does not matter when the sweep comes by.

use super::rows::KEY_LEN;
use crate::Table;

/// A mark follows the key, in the place of this many values.
pub const STAMP_LEN: usize = 2;
const OCCURRENCE_BITS: u32 = u16::BITS;
const CLOCK_MASK: u64 = u64::MAX >> OCCURRENCE_BITS;
// The clock wraps, so only ages within half of its range can be told apart.
const _: () = assert!(Table::MAX_IDLE == CLOCK_MASK / 2);

/// The update that last held a key, in 48 bits that wrap, and a counter's sightings in 16.
#[derive(Clone, Copy)]
pub struct UpdateStamp(u64);

/// The number of the job's present or next update, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UpdateNumber(u64);

impl UpdateNumber {
    pub fn after(updates: u64) -> Self {
        Self(updates.wrapping_add(1))
    }

    /// Takes a row or a counter of a table with this `evict_after`.
    #[inline(always)]
    pub fn has_expired(self, row: &[f32], evict_after: Option<u64>) -> bool {
        evict_after.is_some() && UpdateStamp::of(row).has_expired(self, evict_after)
    }
}

impl UpdateStamp {
    #[inline(always)]
    pub fn new(now: UpdateNumber, occurrences: u16) -> Self {
        Self(now.0 << OCCURRENCE_BITS | u64::from(occurrences))
    }

    #[inline(always)]
    pub fn of(row: &[f32]) -> Self {
        Self(bytemuck::cast([row[KEY_LEN], row[KEY_LEN + 1]]))
    }

    #[inline(always)]
    pub fn put(self, row: &mut [f32]) {
        [row[KEY_LEN], row[KEY_LEN + 1]] = bytemuck::cast(self.0);
    }

    pub fn occurrences(self) -> u16 {
        self.0 as u16
    }

    /// Between jobs, whose clocks differ, a mark holds the updates that have passed without the key.
    pub fn export(self, now: UpdateNumber) -> [f32; STAMP_LEN] {
        let idle = self.age(now).saturating_sub(1);
        bytemuck::cast(Self::new(UpdateNumber(idle), self.occurrences()).0)
    }

    pub fn import(values: [f32; STAMP_LEN], now: UpdateNumber) -> Self {
        let stamp = Self(bytemuck::cast(values));
        let idle = (stamp.0 >> OCCURRENCE_BITS).min(Table::MAX_IDLE);
        Self::new(UpdateNumber(now.0.wrapping_sub(1 + idle)), stamp.occurrences())
    }

    #[inline(always)]
    pub fn has_expired(self, now: UpdateNumber, evict_after: Option<u64>) -> bool {
        evict_after.is_some_and(|steps| self.age(now) > steps)
    }

    /// 0 within the update that holds the key.
    #[inline(always)]
    fn age(self, now: UpdateNumber) -> u64 {
        now.0.wrapping_sub(self.0 >> OCCURRENCE_BITS) & CLOCK_MASK
    }
}
