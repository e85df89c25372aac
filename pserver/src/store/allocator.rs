//! Where a store gets its memory, and in what sizes.

use std::sync::Arc;

use outrigger_transport::{BufMut, Pool};

use crate::Error;
use crate::memory::{MemoryBudget, Reservation};
use crate::wire::DENSE_CHUNK_LEN;
use crate::workers::Workers;

/// The smallest size of a page of memory.
const PAGE_BYTES: usize = 4096;
/// A thread touches this many buffers in a row, so that two threads seldom share a huge page.
const BUFFERS_PER_JOB: usize = 32;

/// Gives a store its buffers, and charges them to the process's memory budget, if there is one.
#[derive(Clone, Default)]
pub struct Allocator {
    pub pool: Pool,
    pub chunk_config: ChunkConfig,
    /// Seeds the hash of every index. The seed affects neither the model's bits nor the stored
    /// format.
    pub hash_seed: u64,
    memory_budget: Option<Arc<MemoryBudget>>,
    /// The name of the table that the memory is for.
    table: Arc<str>,
}

/// The sizes in which values are allocated, sent, and copied for checkpoints. They affect
/// neither the model's bits nor the stored format. Tests shrink them, to reach every case with a few
/// rows.
#[derive(Clone, Copy, Debug)]
pub struct ChunkConfig {
    /// The values in a chunk of a dense table. Trainers must stream gradients in the same size.
    pub dense_len: usize,
    /// A chunk of rows has at most this many values, or one row.
    pub chunk_len: usize,
    /// If all rows together take at most this many bytes, they go into the checkpoint's own file,
    /// and the checkpoint needs no row files.
    pub inline_bytes: usize,
    /// Copying rows for a checkpoint pauses while this many bytes are waiting for the disk.
    pub queue_bytes: usize,
    /// A reply to a pull has about this many values, with each row's lookup counted as a few more.
    /// That is few enough to stay in a core's own cache until the reply has been sent.
    pub pull_slice_len: usize,
    /// A store keeps an undo log only if its rows take at least this many bytes. Fewer rows load
    /// quickly anyway.
    pub undo_from_bytes: usize,
    /// The undo log is dropped when it outgrows this percentage of the rows' bytes.
    pub undo_percent: usize,
    /// A load uses several threads if the rows take at least this many bytes.
    pub threaded_load_bytes: usize,
}

impl Default for ChunkConfig {
    fn default() -> Self {
        Self {
            dense_len: DENSE_CHUNK_LEN,
            chunk_len: 1 << 16,
            inline_bytes: 16 << 20,
            queue_bytes: 8 << 20,
            pull_slice_len: 1 << 17,
            undo_from_bytes: 128 << 20,
            undo_percent: 25,
            threaded_load_bytes: 32 << 20,
        }
    }
}

impl ChunkConfig {
    #[cfg(any(test, fuzzing))]
    pub const TINY: Self = Self {
        dense_len: 2,
        chunk_len: 12,
        inline_bytes: 0,
        queue_bytes: 40,
        pull_slice_len: 40,
        undo_from_bytes: 0,
        undo_percent: 1000,
        threaded_load_bytes: usize::MAX,
    };
}

impl Allocator {
    pub fn new(chunk_config: ChunkConfig, memory_budget: Option<Arc<MemoryBudget>>) -> Self {
        Self { chunk_config, memory_budget, ..Self::default() }
    }

    pub fn with_hash_seed(self, hash_seed: u64) -> Self {
        Self { hash_seed, ..self }
    }

    /// An allocator that charges table memory to the table of this name.
    pub fn for_table(&self, name: &str) -> Self {
        Self { table: name.into(), ..self.clone() }
    }

    /// Whether the process is close to its memory limit.
    pub fn is_tight(&self) -> bool {
        self.memory_budget.as_ref().is_some_and(|memory_budget| memory_budget.is_tight())
    }

    /// Charges `bytes` of the table's growth to the memory budget. Fails if they do not fit.
    pub fn charge_table(&self, bytes: usize) -> Result<(), Error> {
        self.charge(bytes, Some(&self.table))
    }

    /// Charges `bytes` of scratch memory, which belongs to no table, to the memory budget. Fails if
    /// they do not fit.
    pub fn charge_scratch(&self, bytes: usize) -> Result<(), Error> {
        self.charge(bytes, None)
    }

    /// Allocates a buffer that the table keeps.
    pub fn allocate_for_table(&self, bytes: usize) -> Result<BufMut, Error> {
        let (buffer, new_bytes) = self.take(bytes)?;
        self.charge_table(new_bytes)?;
        Ok(buffer)
    }

    /// Charges many buffers to the table at once, and makes the system provide their pages. Each
    /// buffer comes with the number of its bytes that are newly allocated.
    pub(super) fn populate_for_table(
        &self,
        mut buffers: Vec<(BufMut, usize)>,
        workers: &Workers,
    ) -> Result<Vec<BufMut>, Error> {
        let new_bytes = |buffers: &[(BufMut, usize)]| buffers.iter().map(|(_, new)| new).sum();
        self.charge_table(new_bytes(&buffers))?;
        // Other shards must count this memory while the system does not count it yet.
        let reserve = |bytes| self.memory_budget.as_ref().map(|budget| budget.reserve(bytes));
        let jobs = buffers.chunks_mut(BUFFERS_PER_JOB);
        let mut jobs: Vec<_> = jobs.map(|job| (reserve(new_bytes(job)), job)).collect();
        workers.run(true, &mut jobs, |(reservation, job)| {
            for (buffer, _) in job.iter_mut() {
                buffer.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 0);
            }
            *reservation = None;
        });
        Ok(buffers.into_iter().map(|(buffer, _)| buffer).collect())
    }

    /// Allocates a buffer for a temporary copy.
    pub fn allocate_scratch(&self, bytes: usize) -> Result<BufMut, Error> {
        let (buffer, new_bytes) = self.take(bytes)?;
        self.charge_scratch(new_bytes)?;
        Ok(buffer)
    }

    /// Allocates a buffer for the body of an incoming message, and adds its reservation to
    /// `reservations`. Keep the reservations until the body has arrived: the system does not count
    /// memory that has not been touched yet.
    pub fn allocate_for_message(
        &self,
        bytes: usize,
        reservations: &mut Vec<Reservation>,
    ) -> Result<BufMut, Error> {
        let (buffer, new_bytes) = self.take(bytes)?;
        self.charge_scratch(new_bytes)?;
        if let Some(budget) = &self.memory_budget
            && new_bytes > 0
        {
            reservations.push(budget.reserve(new_bytes));
        }
        Ok(buffer)
    }

    /// Takes a buffer from the pool, and also returns how many of its bytes are newly allocated and
    /// not recycled. New memory costs nothing until it is touched, so it may be charged afterwards.
    pub(super) fn take(&self, bytes: usize) -> Result<(BufMut, usize), Error> {
        let allocated_before = self.pool.allocated_bytes();
        let buffer = self.pool.take(bytes)?;
        Ok((buffer, self.pool.allocated_bytes().saturating_sub(allocated_before).min(bytes)))
    }

    fn charge(&self, bytes: usize, table: Option<&Arc<str>>) -> Result<(), Error> {
        match &self.memory_budget {
            Some(budget) if bytes > 0 => budget.charge(bytes, table),
            _ => Ok(()),
        }
    }
}
