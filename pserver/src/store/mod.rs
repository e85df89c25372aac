//! Everything that a shard holds at one version: what a checkpoint saves, and a step changes.

mod allocator;
mod bits;
mod dense;
mod dirty_tracker;
mod index;
mod init;
mod kernel;
mod keyed;
mod order;
mod retention;
mod rows;
mod sets;
mod snapshot;
mod sparse;
mod step;

use std::collections::BTreeMap;
use std::sync::Arc;

use outrigger_transport::Buf;

pub use allocator::{Allocator, ChunkConfig};
pub use bits::RowBitSet;
pub use dense::Dense;
pub use init::Initializer;
pub use keyed::KeyedRows;
pub use order::KeyOrder;
pub use retention::{STAMP_LEN, UpdateNumber, UpdateStamp};
pub use rows::{KEY_LEN, key_of};
pub use sets::RowSet;
pub use snapshot::{CopiedGroups, SavedRows, Snapshot, bytes_in};
pub use sparse::Sparse;
pub use step::{PendingStep, PushedTable, RankPush, RowSums};

use crate::wire::{Progress, ShardPosition};
use crate::{Error, Job, Shape, Table};

/// What a shard learns from its first claim, and keeps for good.
#[derive(Debug, PartialEq)]
pub struct ShardIdentity {
    pub job: Job,
    pub position: ShardPosition,
    /// Tells this shard's folder from any other.
    pub storage_id: u64,
    /// The origin of shard 0.
    pub run: u64,
}

pub struct Store {
    pub identity: Arc<ShardIdentity>,
    pub progress: Progress,
    pub tables: Vec<StoredTable<Sparse>>,
    /// The ranks' states for this version, where they sent any.
    pub states: BTreeMap<u32, Buf>,
    pub allocator: Allocator,
}

pub struct StoredTable<Rows> {
    /// The steps that updated this table, on any shard.
    pub updates: u64,
    pub values: Values<Rows>,
}

#[allow(clippy::large_enum_variant, reason = "there is one for each table")]
pub enum Values<Rows> {
    Dense(Dense),
    Sparse(Rows),
}

impl Store {
    /// Version 0.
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

    /// With no rows. Calls `fill(table, plane, index of the first value, values)` for each chunk
    /// of the dense tables, in order.
    pub fn build<E: From<Error>>(
        identity: Arc<ShardIdentity>,
        allocator: &Allocator,
        mut fill: impl FnMut(&Table, usize, usize, &mut [f32]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut tables = Vec::new();
        for table in &identity.job.tables {
            let values = match table.shape {
                Shape::Dense { len } => {
                    let (range, allocator) =
                        (identity.position.dense_range(len), allocator.for_table(&table.name));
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
        let (progress, states) = Default::default();
        Ok(Self { identity, progress, tables, states, allocator: allocator.clone() })
    }

    /// What the dense tables of a job take at this place, optimizer state included.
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

    pub fn sparse(&self, table: usize) -> Option<&Sparse> {
        match &self.tables.get(table)?.values {
            Values::Sparse(sparse) => Some(sparse),
            Values::Dense(_) => None,
        }
    }

    pub fn now(&self) -> UpdateNumber {
        UpdateNumber::after(self.progress.updates)
    }
}
