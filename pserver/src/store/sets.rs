//! The two sets of rows that a sparse table keeps, and what lies where in a row.

use super::retention::STAMP_LEN;
use super::rows::KEY_LEN;
use crate::wire::Content;
use crate::{Shape, Table};

/// A sparse table keeps two sets of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowSet {
    /// A key, a mark if the table evicts, the weights, and each plane of state.
    Rows,
    /// A key that is yet to be admitted, and its mark.
    Counters,
}

impl RowSet {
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
    /// The values stored for each weight, itself included.
    pub(crate) fn planes(&self) -> usize {
        1 + self.optimizer.initial_state().len()
    }

    /// The values before a row's weights.
    pub(crate) fn head_len(&self, set: RowSet) -> usize {
        KEY_LEN + if set == RowSet::Counters || self.evict_after.is_some() { STAMP_LEN } else { 0 }
    }

    /// The weights and their state. `None` if the table is dense.
    pub(crate) fn body_len(&self, set: RowSet) -> Option<usize> {
        let Shape::Sparse { width, .. } = self.shape else { return None };
        Some(if set == RowSet::Rows { width as usize * self.planes() } else { 0 })
    }

    pub(crate) fn row_len(&self, set: RowSet) -> Option<usize> {
        Some(self.head_len(set) + self.body_len(set)?)
    }
}

impl Content {
    /// The values for each key, or for each weight of a dense table. `None` if the table has no such.
    pub fn width(self, table: &Table) -> Option<usize> {
        match (table.shape, self) {
            (Shape::Dense { .. }, _) => (self.plane()? < table.planes()).then_some(1),
            (Shape::Sparse { width, .. }, Self::Weights) => Some(width as usize),
            (_, Self::WholeRows) => Some(STAMP_LEN + table.body_len(RowSet::Rows)?),
            (_, Self::Counters) => (table.admit_after > 1).then_some(STAMP_LEN),
            (_, Self::FirstState | Self::SecondState) => None,
        }
    }
}
