//! Pulls and scans. Each waits for exactly its version, and changes nothing.

use outrigger_transport::{Buf, ConnectionId};

use super::{Activity, Served, Shard, Turn, violation};
use crate::store::Values;
use crate::wire::{Pull, Reply, Scan, Scanned, page_rows};

impl Shard {
    pub(super) fn pull(&mut self, id: ConnectionId, pull: &Pull, keys: &[Buf]) -> Served {
        let rank = self.rank_of(id)?;
        let Some(store) = self.store.as_ref().filter(|store| store.version() == pull.version)
        else {
            return Ok(Turn::Wait);
        };
        let mut body = Vec::new();
        for (part, keys) in pull.parts.iter().zip(keys) {
            match &store.tables[part.table as usize].values {
                Values::Dense(dense) => body.extend_from_slice(dense.weights()),
                Values::Sparse(sparse) => {
                    let keys = keys.as_slice::<u64>();
                    let mut weights =
                        match self.allocator.allocate_scratch(4 * sparse.width() * keys.len()) {
                            Ok(weights) => weights,
                            Err(error) => return Ok(Turn::Fail(error)),
                        };
                    sparse.gather(keys, part.stored_only, store.now(), weights.as_mut_slice());
                    body.push(weights.freeze());
                }
            }
        }
        body.extend(store.states.get(&rank).filter(|_| pull.wants_state).cloned());
        self.metrics.sent_bytes += body.iter().map(|buffer| buffer.len() as u64).sum::<u64>();
        self.answer(id, Reply::Pulled(store.progress), body)
    }

    pub(super) fn scan(&mut self, id: ConnectionId, scan: &Scan) -> Served {
        self.rank_of(id)?;
        let Some(store) = self.store.as_ref().filter(|store| store.version() == scan.version)
        else {
            return Ok(Turn::Wait);
        };
        let index = scan.table as usize;
        let table = store.sparse(index).ok_or_else(|| violation("a scan of no sparse table"))?;
        // Tables are saved one after the other, so one order is enough.
        self.key_orders.retain(|&table, _| table == index);
        let order = self.key_orders.entry(index).or_default();
        if !order.covers(store, table) {
            self.activity = Activity::Sorting(index);
            return Ok(Turn::Wait);
        }
        let width = table.width();
        let limit = scan.limit.min(order.len().min(page_rows(width)) as u64) as usize;
        let (mut keys, mut weights) =
            (self.allocator.pool.take(8 * limit)?, self.allocator.pool.take(4 * width * limit)?);
        let targets = keys
            .as_mut_slice::<u64>()
            .iter_mut()
            .zip(weights.as_mut_slice::<f32>().chunks_exact_mut(width));
        let mut rows = 0;
        for ((key, row), found) in targets.zip(order.rows(table, scan.after)) {
            *key = found.0;
            row.copy_from_slice(found.1);
            rows += 1;
        }
        let body =
            vec![keys.freeze().slice(0..8 * rows), weights.freeze().slice(0..4 * width * rows)];
        self.metrics.sent_bytes += ((8 + 4 * width) * rows) as u64;
        let scanned = Scanned { rows: rows as u64, rows_in_shard: order.len() as u64 };
        self.answer(id, Reply::Scanned(scanned), body)
    }

    pub(super) fn sort_slice(&mut self, index: usize) {
        if let Some(store) = &self.store
            && let Some(table) = store.sparse(index)
        {
            let order = self.key_orders.entry(index).or_default();
            if let Err(error) = order.sort_some(store, table) {
                return self.fail(&error);
            }
            if !order.covers(store, table) {
                return;
            }
        }
        self.activity = Activity::Serving;
        self.begin_step_if_ready();
    }
}
