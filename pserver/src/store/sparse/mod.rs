//! A shard's share of a sparse table: each key's weights, and its optimizer state beside them.

mod gather;
mod update;

pub use update::RowGradients;

use super::Allocator;
use super::index::NO_ROW;
use super::init::Initializer;
use super::keyed::{KeyedRows, PREFETCH_DISTANCE};
use super::retention::{STAMP_LEN, UpdateNumber, UpdateStamp};
use super::row_layout::RowSet;
use crate::{Content, Error, Table};

/// A shard's share of a sparse (embedding) table. It admits keys, updates their rows and evicts
/// them.
pub struct Sparse {
    /// The number of weights in a row.
    width: usize,
    /// The number of values before a row's weights.
    prefix_len: usize,
    rows: KeyedRows,
    /// The admission counters of the keys that have no row yet.
    counters: KeyedRows,
    admit_after: u32,
    evict_after: Option<u64>,
    /// The job's initializer, until a reset replaces it.
    pub initializer: Initializer,
    /// The initial value of each plane of optimizer state, in a row that a write creates.
    initial_state: [f32; 2],
}

impl Sparse {
    /// An empty table. `seed` is the job's seed.
    pub fn new(table: &Table, width: u32, seed: u64, allocator: &Allocator) -> Self {
        let [rows, counters] = RowSet::ALL.map(|set| {
            let row_len = table.row_len(set).expect("the table is sparse");
            KeyedRows::new(row_len, allocator.for_table(&table.name))
        });
        Self {
            width: width as usize,
            prefix_len: table.prefix_len(RowSet::Rows),
            rows,
            counters,
            admit_after: table.admit_after,
            evict_after: table.evict_after,
            initializer: Initializer::new(seed, table),
            initial_state: table.optimizer.padded_initial_state(),
        }
    }

    /// The number of rows, including expired rows that the sweep has not freed yet.
    pub fn len(&self) -> usize {
        self.rows.len() as usize
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn evict_after(&self) -> Option<u64> {
        self.evict_after
    }

    /// The table's sets, in the order of [`RowSet::ALL`].
    pub fn sets(&self) -> [&KeyedRows; 2] {
        [&self.rows, &self.counters]
    }

    pub fn sets_mut(&mut self) -> [&mut KeyedRows; 2] {
        [&mut self.rows, &mut self.counters]
    }

    pub fn into_sets(self) -> [KeyedRows; 2] {
        [self.rows, self.counters]
    }

    fn has_expired(&self, row: u32, now: UpdateNumber) -> bool {
        now.has_expired(self.rows.get(row), self.evict_after)
    }

    /// Whether `row` is live at `now`, and has expired at `later` unless it is updated.
    #[inline(always)]
    pub fn expires_between(&self, row: u32, now: UpdateNumber, later: UpdateNumber) -> bool {
        row != NO_ROW && self.has_expired(row, later) && !self.has_expired(row, now)
    }

    /// Gives a key its initial values and optimizer state, in its expired row if it has one, and
    /// otherwise in a new row. The caller writes the stamp.
    fn initialize_row(
        &mut self,
        key: u64,
        expired: Option<u32>,
        initial_state: [f32; 2],
    ) -> Result<u32, Error> {
        let row = match expired {
            Some(row) => row,
            None => self.rows.add(key)?,
        };
        let (weights, state) = self.rows.change(row)?[self.prefix_len..].split_at_mut(self.width);
        self.initializer.fill(key, 0, weights);
        // A row-wise optimizer's only plane is shorter than the row.
        for (plane, value) in state.chunks_mut(self.width).zip(initial_state) {
            plane.fill(value);
        }
        Ok(row)
    }

    /// Frees some rows or counters, and returns their bytes. Returns `None` once the table is empty.
    /// Until then no key may be looked up.
    pub fn clear_some(&mut self) -> Result<Option<usize>, Error> {
        match self.rows.clear_some()? {
            None => self.counters.clear_some(),
            freed => Ok(freed),
        }
    }

    /// Stores the rows or counters of a write. A written key needs no admission.
    pub fn write(
        &mut self,
        keys: &[u64],
        values: &[f32],
        content: Content,
        now: UpdateNumber,
    ) -> Result<(), Error> {
        let row_len = (values.len() / keys.len().max(1)).max(1);
        for (position, (&key, values)) in keys.iter().zip(values.chunks_exact(row_len)).enumerate()
        {
            let key_to_prefetch = keys[keys.len().min(position + PREFETCH_DISTANCE) - 1];
            // Every content but plain weights starts with an exported stamp.
            let (stamp, body) = match values.split_first_chunk::<STAMP_LEN>() {
                Some((&stamp, body)) if content != Content::Weights => (stamp, body),
                _ => ([0.0; STAMP_LEN], values),
            };
            let stamp = UpdateStamp::import(stamp, now);
            if stamp.has_expired(now, self.evict_after) {
                continue;
            }
            if content == Content::Counters {
                self.counters.prefetch_key(key_to_prefetch);
                let row = self.counters.find_or_add(key)?;
                stamp.write_to(self.counters.change(row)?);
                continue;
            }
            self.rows.prefetch_key(key_to_prefetch);
            let row = match self.rows.find(key) {
                Some(row) if !self.has_expired(row, now) => row,
                expired => self.initialize_row(key, expired, self.initial_state)?,
            };
            let row = self.rows.change(row)?;
            row[self.prefix_len..][..body.len()].copy_from_slice(body);
            if self.evict_after.is_some() {
                stamp.write_to(row);
            }
        }
        Ok(())
    }
}

/// Calls `work(width)`. For the usual short rows the width is then a constant, so that inlined code
/// takes a few instructions for each row, and no loop.
#[inline(always)]
fn with_constant_width<T>(width: usize, work: impl FnOnce(usize) -> T) -> T {
    match width {
        1 => work(1),
        8 => work(8),
        16 => work(16),
        _ => work(width),
    }
}
