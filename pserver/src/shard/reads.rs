//! Pulls and scans. Each waits for exactly its version, and changes nothing.

use outrigger_transport::{Buf, ConnectionId};

use super::state::{Activity, LoadedTables};
use super::{Dispatch, DispatchResult, Shard, protocol_violation};
use crate::Error;
use crate::store::Values;
use crate::wire::{Pull, Reply, Scan, Scanned, page_rows};

impl Shard {
    pub(super) fn pull(&mut self, id: ConnectionId, pull: &Pull, keys: &[Buf]) -> DispatchResult {
        let rank = self.rank_of(id)?;
        let store = &self.state.expect_loaded().store;
        if store.version() != pull.version {
            return Ok(Dispatch::Deferred);
        }
        let mut body = Vec::new();
        for (part, keys) in pull.parts.iter().zip(keys) {
            match &store.tables[part.table as usize].values {
                Values::Dense(dense) => body.extend_from_slice(dense.weights()),
                Values::Sparse(sparse) => {
                    let keys = keys.as_slice::<u64>();
                    let bytes = 4 * sparse.width() * keys.len();
                    let mut weights = match self.allocator.allocate_scratch(bytes) {
                        Ok(weights) => weights,
                        Err(error) => return Ok(Dispatch::Failed(error)),
                    };
                    sparse.gather(keys, part.stored_only, store.now(), weights.as_mut_slice());
                    body.push(weights.freeze());
                }
            }
        }
        if pull.wants_state
            && let Some(state) = store.states.get(&rank)
        {
            body.push(state.clone());
        }
        let progress = store.progress;
        self.metrics.sent_bytes += body.iter().map(|buffer| buffer.len() as u64).sum::<u64>();
        self.reply(id, Reply::Pulled(progress), body)
    }

    pub(super) fn scan(&mut self, id: ConnectionId, scan: &Scan) -> DispatchResult {
        self.rank_of(id)?;
        let LoadedTables { store, activity, key_orders } = self.state.expect_loaded();
        if store.version() != scan.version {
            return Ok(Dispatch::Deferred);
        }
        let index = scan.table as usize;
        let table =
            store.sparse(index).ok_or_else(|| protocol_violation("a scan of no sparse table"))?;
        // Trainers scan one table after the other, so only the latest table's order is kept.
        key_orders.retain(|&table, _| table == index);
        let order = key_orders.entry(index).or_default();
        if !order.covers(store, table) {
            *activity = Activity::Sorting(index);
            return Ok(Dispatch::Deferred);
        }
        let width = table.width();
        let limit = scan.limit.min(order.len().min(page_rows(width)) as u64) as usize;
        let mut keys = self.allocator.pool.take(8 * limit)?;
        let mut weights = self.allocator.pool.take(4 * width * limit)?;
        let target_rows = weights.as_mut_slice::<f32>().chunks_exact_mut(width);
        let targets = keys.as_mut_slice::<u64>().iter_mut().zip(target_rows);
        let mut rows = 0;
        for ((target_key, target_row), (key, row)) in targets.zip(order.rows(table, scan.after)) {
            *target_key = key;
            target_row.copy_from_slice(row);
            rows += 1;
        }
        let body =
            vec![keys.freeze().slice(0..8 * rows), weights.freeze().slice(0..4 * width * rows)];
        self.metrics.sent_bytes += ((8 + 4 * width) * rows) as u64;
        let scanned = Scanned { rows: rows as u64, rows_in_shard: order.len() as u64 };
        self.reply(id, Reply::Scanned(scanned), body)
    }

    /// Sorts a slice of a table's keys. After the last slice, the shard serves requests again.
    pub(super) fn sort_slice(&mut self, index: usize) -> Result<(), Error> {
        let LoadedTables { store, activity, key_orders } = self.state.expect_loaded();
        let table = store.sparse(index).expect("only a sparse table is sorted");
        let order = key_orders.get_mut(&index).expect("the scan has begun this order");
        order.sort_some(store, table)?;
        if order.covers(store, table) {
            *activity = Activity::Serving;
            self.begin_step_if_ready();
        }
        Ok(())
    }
}
