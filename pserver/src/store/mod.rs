//! Everything that a shard holds at one version: what a checkpoint saves, and a step changes.
//!
//! A *version* is the number of steps that have been applied. A *plane* has one `f32` for each
//! weight of a table: plane 0 is the weights, and planes 1 and 2 are optimizer state, such as
//! Adam's two moments. Lengths whose names end in `_len` count `f32` values, unless they count
//! rows.

mod allocator;
mod bits;
mod changes;
mod dense;
mod dirty_tracker;
mod filter;
mod index;
mod init;
mod kernel;
mod keyed;
mod order;
mod restore;
mod retention;
mod row_layout;
mod rows;
mod snapshot;
mod sparse;
mod step;
mod sums;
mod task;
mod undo;
mod undo_log;

use std::collections::BTreeMap;
use std::sync::Arc;

use outrigger_transport::Buf;

pub use allocator::{Allocator, ChunkConfig};
pub use bits::RowBitSet;
pub use changes::{StepChanges, UrgentKeys};
pub use dense::{Dense, DenseChunk};
pub use init::Initializer;
pub use keyed::{KeyedRows, RowHints};
pub use order::KeyOrder;
pub use restore::{PickedRow, SetAppender, SetRestorer};
pub use retention::{STAMP_LEN, UpdateNumber};
pub use row_layout::RowSet;
pub use rows::{KEY_LEN, key_of};
pub use snapshot::{CopiedGroups, SavedRows, Snapshot, bytes_in};
pub use sparse::Sparse;
pub use step::{PendingStep, PushedTable, PushedWrite, RankPush, StagedChunks, StepStage};
pub use sums::RowSums;

/// Work on fewer rows than this is not shared between threads.
pub const MIN_SHARED_ROWS: usize = 2048;

use crate::generation::Generation;
use crate::wire::{Progress, ShardName, ShardPosition};
use crate::{Error, Job, Shape, Table};

/// Which shard of which job this is. A shard learns it when the first trainer claims a rank, and
/// stores it in every checkpoint.
#[derive(Debug, PartialEq)]
pub struct ShardIdentity {
    pub job: Job,
    pub position: ShardPosition,
    /// A number that tells this shard's folder from any other.
    pub storage_id: u64,
    /// Identifies the run that all of the job's shards belong to. It is the storage id of the
    /// first generation's shard 0.
    pub run: u64,
    pub generation: Generation,
}

impl ShardIdentity {
    pub fn name(&self) -> ShardName {
        ShardName { run: self.run, generation: self.generation.0, position: Some(self.position) }
    }
}

/// One shard's part of the model at one version: its tables with their optimizer state, and the
/// job's progress.
pub struct Store {
    pub identity: Arc<ShardIdentity>,
    pub progress: Progress,
    /// The tables, in the order of [`Job::tables`].
    pub tables: Vec<StoredTable<Sparse>>,
    /// The opaque state that each rank pushed with the last step, such as its position in the data,
    /// by rank. A rank that pushed none has no entry.
    pub states: BTreeMap<u32, Buf>,
    pub allocator: Allocator,
    /// The version that the sets' undo logs lead back to, if they keep logs.
    undo_base: Option<u64>,
    /// The version that the logs before those lead back to, until the next step begins.
    previous_undo_base: Option<u64>,
}

/// A shard's part of one table. `Rows` is [`Sparse`] in a store, and only the numbers of rows in a
/// [`Snapshot`].
pub struct StoredTable<Rows> {
    /// How many steps have updated this table, on any shard.
    pub updates: u64,
    pub values: Values<Rows>,
}

/// The weights and optimizer state of a [`StoredTable`], by the kind of table.
#[allow(clippy::large_enum_variant, reason = "there is one for each table")]
pub enum Values<Rows> {
    Dense(Dense),
    Sparse(Rows),
}

impl Store {
    /// The store at version 0: dense tables have their initial values, and sparse tables no rows.
    pub fn new(identity: Arc<ShardIdentity>, allocator: &Allocator) -> Result<Self, Error> {
        let seed = identity.job.seed;
        Self::build(identity, allocator, |table, plane, start, values| {
            match plane {
                0 => Initializer::new(seed, table).fill(0, start, values),
                _ => values.fill(table.optimizer.initial_state()[plane - 1]),
            }
            Ok(())
        })
    }

    /// Builds a store whose sparse tables have no rows. Calls `fill(table, plane, index of the
    /// first value, values)` for each chunk of the dense tables, in order.
    pub fn build<E: From<Error>>(
        identity: Arc<ShardIdentity>,
        allocator: &Allocator,
        mut fill: impl FnMut(&Table, usize, usize, &mut [f32]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut tables = Vec::new();
        for table in &identity.job.tables {
            let values = match table.shape {
                Shape::Dense { len } => {
                    let range = identity.position.dense_range(len);
                    let allocator = allocator.for_table(&table.name);
                    let fill = |plane, start, values: &mut [f32]| {
                        fill(table, plane, range.start + start, values)
                    };
                    Values::Dense(Dense::build(range.len(), table.planes(), &allocator, fill)?)
                }
                Shape::Sparse { width, .. } => {
                    Values::Sparse(Sparse::new(table, width, identity.job.seed, allocator))
                }
            };
            tables.push(StoredTable { updates: 0, values });
        }
        Ok(Self {
            identity,
            progress: Progress::default(),
            tables,
            states: BTreeMap::new(),
            allocator: allocator.clone(),
            undo_base: None,
            previous_undo_base: None,
        })
    }

    /// Takes what all shards of one version have in common: the job's progress, each table's count
    /// of updates, and the initializers that resets have replaced.
    pub fn set_progress(
        &mut self,
        progress: Progress,
        table_updates: &[u64],
        initializers: &BTreeMap<usize, Initializer>,
    ) {
        self.progress = progress;
        for (table, &updates) in self.tables.iter_mut().zip(table_updates) {
            table.updates = updates;
        }
        for (&table, initializer) in initializers {
            if let Values::Sparse(sparse) = &mut self.tables[table].values {
                sparse.initializer = initializer.clone();
            }
        }
    }

    /// How many bytes the job's dense tables take on the shard at `position`, optimizer state
    /// included.
    pub fn dense_bytes(job: &Job, position: ShardPosition) -> u64 {
        let values = |table: &Table| match table.shape {
            Shape::Dense { len } => position.dense_range(len).len() * table.planes(),
            Shape::Sparse { .. } => 0,
        };
        4 * job.tables.iter().map(values).sum::<usize>() as u64
    }

    pub fn version(&self) -> u64 {
        self.progress.version
    }

    /// The table with this index, if there is one and it is sparse.
    pub fn sparse(&self, table: usize) -> Option<&Sparse> {
        match &self.tables.get(table)?.values {
            Values::Sparse(sparse) => Some(sparse),
            Values::Dense(_) => None,
        }
    }

    /// The table with this index, if there is one and it is dense.
    pub fn dense(&self, table: usize) -> Option<&Dense> {
        match &self.tables.get(table)?.values {
            Values::Dense(dense) => Some(dense),
            Values::Sparse(_) => None,
        }
    }

    /// The present initializer of the table with this index, which must be in the job.
    pub fn initializer(&self, table: usize) -> Initializer {
        let job = &self.identity.job;
        match self.sparse(table) {
            Some(sparse) => sparse.initializer.clone(),
            None => Initializer::new(job.seed, &job.tables[table]),
        }
    }

    /// The time by which rows expire: the number of the job's next update.
    pub fn now(&self) -> UpdateNumber {
        UpdateNumber::after(self.progress.updates)
    }
}
