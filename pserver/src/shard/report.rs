//! A shard's status, which it reports whatever it is doing.

use std::time::{Duration, Instant};

use outrigger_transport::ConnectionId;
use prost::Message as _;

use super::metrics::RankMetrics;
use super::ranks::{RankConnection, RankSlot};
use super::state::{Activity, ShardState};
use super::{DispatchResult, Shard};
use crate::store::{KeyedRows, Store};
use crate::wire::status::{Presence, Rank, SparseTable, Stage};
use crate::wire::{self, Reply, Status};

impl Shard {
    /// Replies with the shard's status.
    pub(super) fn report(&mut self, id: ConnectionId) -> DispatchResult {
        let status = self.allocator.pool.copy(&self.status(self.now).encode_to_vec())?;
        self.reply(id, Reply::Status(Default::default()), vec![status])
    }

    pub fn status(&self, now: Instant) -> Status {
        let (metrics, identity, store) = (&self.metrics, self.state.identity(), self.state.store());
        let (tables, index_bytes) = store.map(sparse_tables).unwrap_or_default();
        let ranks = self.ranks.iter().zip(&metrics.ranks);
        Status {
            stage: self.stage().into(),
            cause: match &self.state {
                ShardState::Ended { failure: Some(failure), .. } => wire::one_line(&failure.cause),
                _ => String::new(),
            },
            folder: wire::one_line(&self.config.folder),
            position: identity.map(|identity| identity.position),
            run: identity.map_or(0, |identity| identity.run),
            progress: store.map(|store| store.progress),
            checkpoint: self.checkpoints.last().copied(),
            waited: micros(now - self.deadlines.last_progress),
            step_time: (metrics.step_seconds * 1e6) as u64,
            checkpoint_time: micros(metrics.checkpoint_time),
            memory: (self.allocator.pool.allocated_bytes() + index_bytes) as u64,
            tables,
            ranks: ranks.map(|((_, slot), metrics)| rank_status(slot, metrics)).collect(),
            steps: metrics.steps,
            time_waiting: micros(metrics.time_waiting),
            received_bytes: metrics.received_bytes,
            sent_bytes: metrics.sent_bytes,
            checkpoints_written: metrics.checkpoints_written,
            rollbacks: metrics.rollbacks,
            reconnects: metrics.reconnects,
            damaged_frames: metrics.damaged_frames,
            refused_connections: metrics.refused_connections,
            holder: self
                .copies
                .holder()
                .map(|holder| holder.address.to_string())
                .unwrap_or_default(),
            is_copy_complete: self.copies.report.is_copy_complete,
            damaged_files: self.copies.report.damaged_files,
            uploads: self.upload_status(now),
            repaired_files: self.copies.report.repaired_files,
        }
    }

    fn stage(&self) -> Stage {
        match &self.state {
            ShardState::Opening | ShardState::RollingBack { .. } => Stage::Loading,
            ShardState::Vacant => Stage::Vacant,
            ShardState::Ended { failure: Some(_), .. } => Stage::Aborted,
            ShardState::Ended { failure: None, .. } => Stage::Finished,
            ShardState::Loaded(_) if self.unstored_last_version().is_some() => Stage::Saving,
            ShardState::Loaded(_) if self.is_finished() => Stage::Finished,
            ShardState::Loaded(tables) => match tables.activity {
                Activity::Applying { .. } | Activity::Sorting(_) => Stage::Applying,
                Activity::Serving if self.is_write_awaited() => Stage::Saving,
                Activity::Serving => Stage::Serving,
            },
        }
    }
}

/// The name and the number of rows of each sparse table, and the bytes of all their indexes.
fn sparse_tables(store: &Store) -> (Vec<SparseTable>, usize) {
    let (mut tables, mut index_bytes) = (Vec::new(), 0);
    for (index, table) in store.identity.job.tables.iter().enumerate() {
        if let Some(sparse) = store.sparse(index) {
            let name = printable_name(index, &table.name);
            tables.push(SparseTable { name, rows: sparse.len() as u64 });
            index_bytes += sparse.sets().into_iter().map(KeyedRows::index_bytes).sum::<usize>();
        }
    }
    (tables, index_bytes)
}

fn rank_status(slot: &RankSlot, metrics: &RankMetrics) -> Rank {
    let presence = match (slot.connection, slot.session_id) {
        (RankConnection::Connected(_), _) => Presence::Connected,
        (RankConnection::AwaySince(_), Some(_)) => Presence::Gone,
        (RankConnection::AwaySince(_), None) => Presence::NeverCame,
    };
    Rank {
        presence: presence.into(),
        host: metrics.host.map(|host| host.to_canonical().to_string()).unwrap_or_default(),
        has_pushed: slot.closed_as.is_some(),
        lateness: (metrics.seconds_late * 1e6) as u64,
        last_share: metrics.last_share as f32,
    }
}

/// Makes a table's name safe to print. A name that this changes gets the table's index in front,
/// so that no two tables end up with the same name.
fn printable_name(index: usize, name: &str) -> String {
    let line = wire::one_line(name);
    if line == name { line } else { wire::one_line(&format!("#{index} {line}")) }
}

fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}
