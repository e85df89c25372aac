//! When a key's row or its admission counter expires, and the last-update stamp that decides it.
//!
//! Time is the job's count of updates, which is the same on every shard. Whether a row has expired
//! depends only on its stamp, so no result depends on when the sweep frees the row.

use super::rows::KEY_LEN;
use crate::Table;

/// The number of `f32` values that a stamp takes in a row, where it follows the key.
pub const STAMP_LEN: usize = 2;
const OCCURRENCE_BITS: u32 = u16::BITS;
const CLOCK_MASK: u64 = u64::MAX >> OCCURRENCE_BITS;
// The clock wraps, so only ages within half of its range can be told apart.
const _: () = assert!(Table::MAX_IDLE == CLOCK_MASK / 2);

/// The last-update stamp of a row or an admission counter. The high 48 bits are the number of the
/// last update that included the key, and wrap. In a counter, the low 16 bits count the key's
/// occurrences.
#[derive(Clone, Copy)]
pub struct UpdateStamp(u64);

/// The clock by which rows expire: the number of the job's current or next update, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UpdateNumber(u64);

impl UpdateNumber {
    /// The number of the update that follows `updates` finished ones.
    pub fn after(updates: u64) -> Self {
        Self(updates.wrapping_add(1))
    }

    /// Whether a row or a counter has expired, in a table with this `evict_after`. Without
    /// `evict_after` the row is not read, since it may have no stamp.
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

    /// Reads the stamp of a row or a counter.
    #[inline(always)]
    pub fn of(row: &[f32]) -> Self {
        Self(bytemuck::cast([row[KEY_LEN], row[KEY_LEN + 1]]))
    }

    #[inline(always)]
    pub fn write_to(self, row: &mut [f32]) {
        [row[KEY_LEN], row[KEY_LEN + 1]] = bytemuck::cast(self.0);
    }

    pub fn occurrences(self) -> u16 {
        self.0 as u16
    }

    /// Converts the stamp for a later write, which happens at another time or in another job. The
    /// exported stamp holds the number of updates that have passed without the key.
    pub fn export(self, now: UpdateNumber) -> [f32; STAMP_LEN] {
        let idle = self.age(now).saturating_sub(1);
        bytemuck::cast(Self::new(UpdateNumber(idle), self.occurrences()).0)
    }

    /// Converts an exported stamp to this job's clock.
    pub fn import(values: [f32; STAMP_LEN], now: UpdateNumber) -> Self {
        let stamp = Self(bytemuck::cast(values));
        let idle = (stamp.0 >> OCCURRENCE_BITS).min(Table::MAX_IDLE);
        Self::new(UpdateNumber(now.0.wrapping_sub(1 + idle)), stamp.occurrences())
    }

    #[inline(always)]
    pub fn has_expired(self, now: UpdateNumber, evict_after: Option<u64>) -> bool {
        evict_after.is_some_and(|steps| self.age(now) > steps)
    }

    /// How many updates ago the key was last updated. It is 0 during an update that includes the
    /// key.
    #[inline(always)]
    fn age(self, now: UpdateNumber) -> u64 {
        now.0.wrapping_sub(self.0 >> OCCURRENCE_BITS) & CLOCK_MASK
    }
}
