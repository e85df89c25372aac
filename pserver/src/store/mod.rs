//! Everything that a shard holds at one version: what a checkpoint saves, and a step changes.

mod dense;
mod index;
mod init;
mod order;
mod rows;
mod rule;
mod sparse;
mod step;

use std::collections::BTreeMap;
use std::sync::Arc;

use outrigger_transport::{Buf, Pool};

pub use dense::Dense;
pub use init::Initializer;
pub use order::KeyOrder;
pub use rows::{KEY_LEN, key_of};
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
}

/// A store as it was at one version. It shares the memory that has not changed since.
pub struct Snapshot {
    pub identity: Arc<Identity>,
    pub progress: Progress,
    pub tables: Vec<StoredTable<SharedRows>>,
    pub states: BTreeMap<u32, Buf>,
}

pub struct SharedRows {
    pub row_bytes: usize,
    pub chunks: Vec<Buf>,
}

pub struct StoredTable<Rows> {
    /// The steps that updated this table, on any shard.
    pub updates: u64,
    pub values: Values<Rows>,
}

pub enum Values<Rows> {
    Dense(Dense),
    Sparse(Rows),
}

impl Store {
    /// Version 0.
    pub fn new(identity: Arc<Identity>, pool: &Pool) -> Result<Self, Error> {
        let mut tables = Vec::new();
        for table in &identity.job.tables {
            let initializer = Initializer::new(identity.job.seed, table);
            let state = table.optimizer.first_state();
            let values = match table.shape {
                Shape::Dense { len } => {
                    let range = identity.place.dense_range(len);
                    Values::Dense(Dense::build(
                        range.len(),
                        table.planes(),
                        pool,
                        |plane, start, values| {
                            match plane {
                                0 => initializer.fill(0, range.start + start, values),
                                _ => values.fill(state[plane - 1]),
                            }
                            Ok::<_, Error>(())
                        },
                    )?)
                }
                Shape::Sparse { width, .. } => {
                    Values::Sparse(Sparse::new(width as usize, initializer, &table.optimizer, pool))
                }
            };
            tables.push(StoredTable { updates: 0, values });
        }
        Ok(Self { identity, progress: Progress::default(), tables, states: BTreeMap::new() })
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

    pub fn snapshot(&mut self) -> Result<Snapshot, Error> {
        let share = |table: &mut StoredTable<Sparse>| {
            let values = match &mut table.values {
                Values::Dense(dense) => Values::Dense(dense.clone()),
                Values::Sparse(sparse) => Values::Sparse(SharedRows {
                    row_bytes: sparse.row_bytes(),
                    chunks: sparse.share()?,
                }),
            };
            Ok(StoredTable { updates: table.updates, values })
        };
        Ok(Snapshot {
            identity: self.identity.clone(),
            progress: self.progress,
            tables: self.tables.iter_mut().map(share).collect::<Result<_, Error>>()?,
            states: self.states.clone(),
        })
    }
}
