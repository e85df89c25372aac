//! Where a store gets its memory, and in what sizes.

use std::sync::Arc;

use outrigger_transport::{BufMut, Pool};

use crate::Error;
use crate::memory::{MemoryBudget, Reservation};

#[derive(Clone, Default)]
pub struct Allocator {
    pub pool: Pool,
    pub chunk_config: ChunkConfig,
    /// Seeds the hash of every index. It affects neither the bits nor the stored format.
    pub hash_seed: u64,
    memory_budget: Option<Arc<MemoryBudget>>,
    /// The name of the table that the memory is for.
    table: Arc<str>,
}

/// None of these reaches the bits or the format. Tests shrink them, to meet every case in a few rows.
#[derive(Clone, Copy, Debug)]
pub struct ChunkConfig {
    /// A chunk of rows has at most this many values, or one row.
    pub chunk_len: usize,
    /// Up to this many bytes of rows go into each checkpoint's own file, which then needs no other.
    pub inline_bytes: usize,
    /// Rows are copied for the disk until this many bytes wait for it.
    pub queue_bytes: usize,
}

impl Default for ChunkConfig {
    fn default() -> Self {
        Self { chunk_len: 1 << 16, inline_bytes: 16 << 20, queue_bytes: 8 << 20 }
    }
}

impl ChunkConfig {
    #[cfg(any(test, fuzzing))]
    pub const TINY: Self = Self { chunk_len: 12, inline_bytes: 0, queue_bytes: 40 };
}

impl Allocator {
    pub fn new(chunk_config: ChunkConfig, memory_budget: Option<Arc<MemoryBudget>>) -> Self {
        Self { chunk_config, memory_budget, ..Self::default() }
    }

    pub fn with_hash_seed(self, hash_seed: u64) -> Self {
        Self { hash_seed, ..self }
    }

    pub fn for_table(&self, name: &str) -> Self {
        Self { table: name.into(), ..self.clone() }
    }

    pub fn is_tight(&self) -> bool {
        self.memory_budget.as_ref().is_some_and(|memory_budget| memory_budget.is_tight())
    }

    /// Asks leave for the table to grow by so many bytes.
    pub fn charge_table(&self, bytes: usize) -> Result<(), Error> {
        self.charge(bytes, Some(&self.table))
    }

    /// Asks leave for so many bytes that are no table's.
    pub fn charge_scratch(&self, bytes: usize) -> Result<(), Error> {
        self.charge(bytes, None)
    }

    /// Memory that the table keeps.
    pub fn allocate_for_table(&self, bytes: usize) -> Result<BufMut, Error> {
        let (buffer, new_bytes) = self.take(bytes)?;
        self.charge_table(new_bytes).map(|()| buffer)
    }

    /// Memory for a passing copy.
    pub fn allocate_scratch(&self, bytes: usize) -> Result<BufMut, Error> {
        let (buffer, new_bytes) = self.take(bytes)?;
        self.charge_scratch(new_bytes).map(|()| buffer)
    }

    /// Memory that a message will fill. Keep the promises until it has.
    pub fn allocate_for_message(
        &self,
        bytes: usize,
        reservations: &mut Vec<Reservation>,
    ) -> Result<BufMut, Error> {
        let (buffer, new_bytes) = self.take(bytes)?;
        self.charge_scratch(new_bytes)?;
        reservations.extend(
            self.memory_budget.iter().filter(|_| new_bytes > 0).map(|it| it.reserve(new_bytes)),
        );
        Ok(buffer)
    }

    /// Also gives how much of it is not recycled. That costs nothing until it is touched.
    fn take(&self, bytes: usize) -> Result<(BufMut, usize), Error> {
        let before = self.pool.allocated_bytes();
        let buffer = self.pool.take(bytes)?;
        Ok((buffer, self.pool.allocated_bytes().saturating_sub(before).min(bytes)))
    }

    fn charge(&self, bytes: usize, table: Option<&Arc<str>>) -> Result<(), Error> {
        self.memory_budget
            .as_ref()
            .filter(|_| bytes > 0)
            .map_or(Ok(()), |memory_budget| memory_budget.charge(bytes, table))
    }
}
