//! Where a store gets its memory, and in what sizes.

use std::sync::Arc;

use outrigger_transport::{BufMut, Pool};

use crate::Error;
use crate::memory::{Gauge, Promise};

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

    pub fn is_tight(&self) -> bool {
        self.gauge.as_ref().is_some_and(|gauge| gauge.is_tight())
    }

    /// Asks leave for the table to grow by so many bytes.
    pub fn announce(&self, bytes: usize) -> Result<(), Error> {
        self.allow(bytes, Some(&self.table))
    }

    /// Asks leave for so many bytes that are no table's.
    pub fn announce_scratch(&self, bytes: usize) -> Result<(), Error> {
        self.allow(bytes, None)
    }

    /// Memory that the table keeps.
    pub fn grow(&self, bytes: usize) -> Result<BufMut, Error> {
        let (buffer, new_bytes) = self.take(bytes)?;
        self.announce(new_bytes).map(|()| buffer)
    }

    /// Memory for a passing copy.
    pub fn borrow(&self, bytes: usize) -> Result<BufMut, Error> {
        let (buffer, new_bytes) = self.take(bytes)?;
        self.announce_scratch(new_bytes).map(|()| buffer)
    }

    /// Memory that a message will fill. Keep the promises until it has.
    pub fn set_aside(&self, bytes: usize, promises: &mut Vec<Promise>) -> Result<BufMut, Error> {
        let (buffer, new_bytes) = self.take(bytes)?;
        self.announce_scratch(new_bytes)?;
        promises
            .extend(self.gauge.iter().filter(|_| new_bytes > 0).map(|it| it.promise(new_bytes)));
        Ok(buffer)
    }

    /// Also gives how much of it is not recycled. That costs nothing until it is touched.
    fn take(&self, bytes: usize) -> Result<(BufMut, usize), Error> {
        let before = self.pool.allocated_bytes();
        let buffer = self.pool.take(bytes)?;
        Ok((buffer, self.pool.allocated_bytes().saturating_sub(before).min(bytes)))
    }

    fn allow(&self, bytes: usize, table: Option<&Arc<str>>) -> Result<(), Error> {
        self.gauge.as_ref().filter(|_| bytes > 0).map_or(Ok(()), |gauge| gauge.allow(bytes, table))
    }
}
