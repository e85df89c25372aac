//! The states of a shard. Each state holds the data that exists only in that state.

use std::collections::BTreeMap;
use std::sync::Arc;

use outrigger_transport::ConnectionId;

use crate::store::{KeyOrder, PendingStep, ShardIdentity, StagedChunks, Store};
use crate::wire::Failure;

/// Where a shard is in its life.
pub enum ShardState {
    /// The disk is reading or restoring the shard's folder, or writing version 0 of a new job.
    Opening,
    /// The folder holds no intact checkpoint, and no trainer has brought a job or named a second copy.
    Vacant,
    /// The tables are in memory.
    Loaded(Box<LoadedTables>),
    /// The disk is loading an earlier checkpoint, or undoing the tables' changes since then.
    RollingBack { identity: Arc<ShardIdentity>, rollback: Rollback },
    /// The job has finished or, with a failure, has been aborted. The shard only turns peers away.
    Ended {
        failure: Option<Failure>,
        /// The state before the end, which the shard's last status describes.
        previous: Box<ShardState>,
    },
}

/// A shard's tables in memory, and the work that is under way on them.
pub struct LoadedTables {
    pub store: Store,
    pub activity: Activity,
    /// The dense chunks of the next version that were computed while pushes still arrived.
    pub staged: StagedChunks,
    /// The key order of the set of rows that was last scanned, by the set's number.
    pub key_orders: BTreeMap<usize, KeyOrder>,
}

/// What a shard is doing with its loaded tables.
pub enum Activity {
    /// No step is partly applied, so requests can be served.
    Serving,
    /// A step is partly applied.
    Applying { step: PendingStep, makes_checkpoint: bool },
    /// The keys of the set of rows with this number are being sorted for a scan.
    Sorting(usize),
}

/// A return to an earlier checkpoint, for a trainer that cannot replay from the shard's version.
#[derive(Clone, Copy)]
pub struct Rollback {
    /// The connection whose Hello is answered once the checkpoint has loaded.
    pub requester: ConnectionId,
    pub version: u64,
}

impl ShardState {
    pub fn loaded(store: Store) -> Self {
        let (staged, key_orders) = Default::default();
        Self::Loaded(Box::new(LoadedTables {
            store,
            activity: Activity::Serving,
            staged,
            key_orders,
        }))
    }

    /// The shard's job and its position in that job, once they are known.
    pub fn identity(&self) -> Option<&Arc<ShardIdentity>> {
        match self {
            Self::Opening | Self::Vacant => None,
            Self::Loaded(tables) => Some(&tables.store.identity),
            Self::RollingBack { identity, .. } => Some(identity),
            Self::Ended { previous, .. } => previous.identity(),
        }
    }

    /// The store, if one is in memory. A step may be partly applied to it.
    pub fn store(&self) -> Option<&Store> {
        match self {
            Self::Opening | Self::Vacant | Self::RollingBack { .. } => None,
            Self::Loaded(tables) => Some(&tables.store),
            Self::Ended { previous, .. } => previous.store(),
        }
    }

    /// The store, if no step is partly applied and the shard is free to serve it.
    pub fn serving_store(&self) -> Option<&Store> {
        match self {
            Self::Loaded(tables) if matches!(tables.activity, Activity::Serving) => {
                Some(&tables.store)
            }
            _ => None,
        }
    }

    /// The tables, for code that runs only while they are loaded.
    #[track_caller]
    pub fn expect_loaded(&mut self) -> &mut LoadedTables {
        match self {
            Self::Loaded(tables) => tables,
            _ => panic!("the shard's tables are not loaded"),
        }
    }

    /// Whether the shard serves every kind of request now, and not only Status, Echo and Copy.
    pub fn serves_requests(&self) -> bool {
        matches!(self, Self::Vacant) || self.serving_store().is_some()
    }

    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Ended { .. })
    }
}
