//! Everything that a shard holds at one version: what a checkpoint saves, and a step changes.

mod bits;
mod dense;
mod index;
mod init;
mod journal;
mod keyed;
mod order;
mod retention;
mod rows;
mod rule;
mod sets;
mod snapshot;
mod space;
mod sparse;
mod step;

use std::collections::BTreeMap;
use std::sync::Arc;

use outrigger_transport::Buf;

pub use bits::Bits;
pub use dense::Dense;
pub use init::Initializer;
pub use keyed::Keyed;
pub use order::KeyOrder;
pub use retention::{MARK_LEN, Mark, Now};
pub use rows::{KEY_LEN, key_of};
pub use sets::Set;
pub use snapshot::{Groups, SavedRows, Snapshot, bytes_in};
pub use space::{Grain, Space};
pub use sparse::Sparse;
pub use step::{Part, Push, RowSums, Step};

use crate::wire::{Place, Progress};
use crate::{Error, Job, Shape, Table};

/// What a shard learns from its first claim, and keeps for good.
#[derive(Debug, PartialEq)]
pub struct Identity {
    pub job: Job,
    pub place: Place,
    /// Tells this shard's folder from any other.
    pub origin: u64,
    /// The origin of shard 0.
    pub run: u64,
}

pub struct Store {
    pub identity: Arc<Identity>,
    pub progress: Progress,
    pub tables: Vec<StoredTable<Sparse>>,
    /// The ranks' states for this version, where they sent any.
    pub states: BTreeMap<u32, Buf>,
    pub space: Space,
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
    pub fn new(identity: Arc<Identity>, space: &Space) -> Result<Self, Error> {
        let seed = identity.job.seed;
        Self::build(identity, space, |table, plane, start, values| {
            match plane {
                0 => Initializer::new(seed, table).fill(0, start, values),
                _ => values.fill(table.optimizer.first_state()[plane - 1]),
            }
            Ok(())
        })
    }

    /// With no rows. Calls `fill(table, plane, index of the first value, values)` for each chunk
    /// of the dense tables, in order.
    pub fn build<E: From<Error>>(
        identity: Arc<Identity>,
        space: &Space,
        mut fill: impl FnMut(&Table, usize, usize, &mut [f32]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut tables = Vec::new();
        for table in &identity.job.tables {
            let values = match table.shape {
                Shape::Dense { len } => {
                    let (range, space) =
                        (identity.place.dense_range(len), space.for_table(&table.name));
                    let fill = |plane, start, values: &mut [f32]| {
                        fill(table, plane, range.start + start, values)
                    };
                    Values::Dense(Dense::build(range.len(), table.planes(), &space, fill)?)
                }
                Shape::Sparse { width, .. } => {
                    Values::Sparse(Sparse::new(table, width, identity.job.seed, space))
                }
            };
            tables.push(StoredTable { updates: 0, values });
        }
        let (progress, states) = Default::default();
        Ok(Self { identity, progress, tables, states, space: space.clone() })
    }

    /// What the dense tables of a job take at this place, optimizer state included.
    pub fn dense_bytes(job: &Job, place: Place) -> u64 {
        let values = |table: &Table| match table.shape {
            Shape::Dense { len } => place.dense_range(len).len() * table.planes(),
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

    pub fn now(&self) -> Now {
        Now::after(self.progress.updates)
    }
}
