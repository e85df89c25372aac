//! Where a store gets its memory, and in what sizes.

use std::sync::Arc;

use outrigger_transport::{BufMut, Pool};

use crate::Error;
use crate::memory::Gauge;

#[derive(Clone, Default)]
pub struct Space {
    pub pool: Pool,
    pub grain: Grain,
    gauge: Option<Arc<Gauge>>,
    /// The name of the table that the memory is for.
    table: Arc<str>,
}

/// None of these reaches the bits or the format. Tests shrink them, to meet every case in a few rows.
#[derive(Clone, Copy, Debug)]
pub struct Grain {
    /// A chunk of rows has at most this many values, or one row.
    pub chunk_len: usize,
    /// Up to this many bytes of rows go into each checkpoint's own file, which then needs no other.
    pub inline_bytes: usize,
    /// Rows are copied for the disk until this many bytes wait for it.
    pub queue_bytes: usize,
}

impl Default for Grain {
    fn default() -> Self {
        Self { chunk_len: 1 << 16, inline_bytes: 16 << 20, queue_bytes: 8 << 20 }
    }
}

impl Grain {
    #[cfg(any(test, fuzzing))]
    pub const TINY: Self = Self { chunk_len: 12, inline_bytes: 0, queue_bytes: 40 };
}

impl Space {
    pub fn new(grain: Grain, gauge: Option<Arc<Gauge>>) -> Self {
        Self { grain, gauge, ..Self::default() }
    }

    pub fn for_table(&self, name: &str) -> Self {
        Self { table: name.into(), ..self.clone() }
    }

    /// Asks leave for the table to grow by so many bytes.
    pub fn announce(&self, bytes: usize) -> Result<(), Error> {
        self.gauge.as_ref().map_or(Ok(()), |gauge| gauge.allow(bytes, Some(&self.table)))
    }

    /// Memory that the table keeps.
    pub fn grow(&self, bytes: usize) -> Result<BufMut, Error> {
        self.announce(bytes)?;
        Ok(self.pool.take(bytes)?)
    }

    /// Memory for a passing copy.
    pub fn borrow(&self, bytes: usize) -> Result<BufMut, Error> {
        self.gauge.as_ref().map_or(Ok(()), |gauge| gauge.allow(bytes, None))?;
        Ok(self.pool.take(bytes)?)
    }
}
