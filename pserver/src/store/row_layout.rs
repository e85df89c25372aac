//! The two sets of rows that a sparse table keeps, and the layout of a row in each.

use super::retention::{STAMP_LEN, UpdateNumber, UpdateStamp};
use super::rows::KEY_LEN;
use crate::{Content, Optimizer, Shape, Table};

/// One of the two sets of rows that a sparse table keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowSet {
    /// The admitted keys. A row is a key, a stamp if the table evicts, the weights, and their
    /// optimizer state.
    Rows,
    /// The admission counters of keys that have not occurred `admit_after` times yet. A counter is
    /// a key and a stamp.
    Counters,
}

impl RowSet {
    pub const ALL: [Self; 2] = [Self::Rows, Self::Counters];

    /// The set that holds this content of a sparse table.
    pub fn of(content: Content) -> Self {
        if content == Content::Counters { Self::Counters } else { Self::Rows }
    }

    /// The number of this set of the table with index `table`. A job's sets are numbered table by
    /// table.
    pub fn number(self, table: usize) -> usize {
        2 * table + self as usize
    }

    /// The inverse of [`number`](Self::number): the table's index, and the set.
    pub fn numbered(number: usize) -> (usize, Self) {
        (number / 2, Self::ALL[number % 2])
    }
}

impl Table {
    /// The number of planes: one for the weights, and one for each kind of optimizer state.
    pub(crate) fn planes(&self) -> usize {
        1 + self.optimizer.initial_state().len()
    }

    /// The number of values before a row's weights: the key, and the stamp if there is one.
    pub(crate) fn prefix_len(&self, set: RowSet) -> usize {
        let has_stamp = set == RowSet::Counters || self.evict_after.is_some();
        if has_stamp { KEY_LEN + STAMP_LEN } else { KEY_LEN }
    }

    /// The number of values that a row's weights and optimizer state take. `None` if the table is
    /// dense.
    pub(crate) fn weights_and_state_len(&self, set: RowSet) -> Option<usize> {
        let Shape::Sparse { width, .. } = self.shape else { return None };
        Some(match (set, self.optimizer) {
            (RowSet::Counters, _) => 0,
            (RowSet::Rows, Optimizer::RowWiseAdagrad { .. }) => width as usize + 1,
            (RowSet::Rows, _) => width as usize * self.planes(),
        })
    }

    /// The number of values in a whole row. `None` if the table is dense.
    pub(crate) fn row_len(&self, set: RowSet) -> Option<usize> {
        Some(self.prefix_len(set) + self.weights_and_state_len(set)?)
    }

    /// Converts a stored row of `set` into what a write of whole rows or counters takes: the
    /// exported stamp, and the values that follow it.
    pub(crate) fn export_row<'a>(
        &self,
        set: RowSet,
        row: &'a [f32],
        now: UpdateNumber,
    ) -> ([f32; STAMP_LEN], &'a [f32]) {
        let prefix_len = self.prefix_len(set);
        let has_stamp = prefix_len > KEY_LEN;
        let stamp = if has_stamp { UpdateStamp::of(row).export(now) } else { [0.0; STAMP_LEN] };
        (stamp, &row[prefix_len..])
    }
}

impl Content {
    /// How many values this content has for each key of a sparse table, or for each weight of a
    /// dense table. `None` if the table has no such content.
    pub fn width(self, table: &Table) -> Option<usize> {
        match (table.shape, self) {
            (Shape::Dense { .. }, _) => (self.plane()? < table.planes()).then_some(1),
            (Shape::Sparse { width, .. }, Self::Weights) => Some(width as usize),
            (_, Self::WholeRows) => Some(STAMP_LEN + table.weights_and_state_len(RowSet::Rows)?),
            (_, Self::Counters) => (table.admit_after > 1).then_some(STAMP_LEN),
            (_, Self::FirstState | Self::SecondState) => None,
        }
    }
}
