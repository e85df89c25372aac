//! Divides the records among the ranks.

use serde::Serialize;

/// One rank's share of the data: the records whose number, modulo `ranks`, is `rank`.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Share {
    pub rank: u32,
    pub ranks: u32,
}

impl Share {
    /// Whether the record with this number, counted from 0 across all files, belongs to the share.
    pub(super) fn contains(self, record: u64) -> bool {
        record % u64::from(self.ranks) == u64::from(self.rank)
    }
}
