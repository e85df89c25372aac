//! Scans and inspections. Each waits for exactly its version, and changes nothing.

use outrigger_transport::ConnectionId;

use super::state::{Activity, LoadedTables};
use super::{Dispatch, DispatchResult, Shard, protocol_violation};
use crate::store::{RowSet, STAMP_LEN};
use crate::wire::{Inspect, Inspected, Reply, Scan, Scanned, page_rows};
use crate::{Content, Error};

impl Shard {
    pub(super) fn scan(&mut self, id: ConnectionId, scan: &Scan) -> DispatchResult {
        self.ranks_of(id)?;
        let LoadedTables { store, activity, key_orders, .. } = self.state.expect_loaded();
        if store.version() != scan.version {
            return Ok(Dispatch::Deferred);
        }
        let index = scan.table as usize;
        let impossible = || protocol_violation("a scan that fits no sparse table");
        let sparse = store.sparse(index).ok_or_else(impossible)?;
        let table = &store.identity.job.tables[index];
        let content = Content::from_wire(scan.content).ok_or_else(impossible)?;
        let width = content.width(table).ok_or_else(impossible)?;
        let set = RowSet::of(content);
        let (number, stored_rows) = (set.number(index), sparse.sets()[set as usize]);
        // Trainers scan one set after the other, so only the latest set's order is kept.
        key_orders.retain(|&other, _| other == number);
        let order = key_orders.entry(number).or_default();
        if !order.covers(store, stored_rows, sparse.evict_after()) {
            *activity = Activity::Sorting(number);
            return Ok(Dispatch::Deferred);
        }
        let limit = scan.limit.min(order.len().min(page_rows(width)) as u64) as usize;
        let mut keys = self.allocator.pool.take(8 * limit)?;
        let mut values = self.allocator.pool.take(4 * width * limit)?;
        let target_rows = values.as_mut_slice::<f32>().chunks_exact_mut(width);
        let targets = keys.as_mut_slice::<u64>().iter_mut().zip(target_rows);
        let mut rows = 0;
        for ((target_key, target_row), (key, row)) in
            targets.zip(order.rows(stored_rows, scan.after))
        {
            *target_key = key;
            if content == Content::Weights {
                target_row.copy_from_slice(&row[table.prefix_len(set)..][..width]);
            } else {
                let (stamp, rest) = table.export_row(set, row, store.now());
                target_row[..STAMP_LEN].copy_from_slice(&stamp);
                target_row[STAMP_LEN..].copy_from_slice(rest);
            }
            rows += 1;
        }
        let body =
            vec![keys.freeze().slice(0..8 * rows), values.freeze().slice(0..4 * width * rows)];
        self.metrics.sent_bytes += ((8 + 4 * width) * rows) as u64;
        let scanned = Scanned { rows: rows as u64, rows_in_shard: order.len() as u64 };
        self.reply(id, Reply::Scanned(scanned), body)
    }

    pub(super) fn inspect(&mut self, id: ConnectionId, inspect: &Inspect) -> DispatchResult {
        self.ranks_of(id)?;
        let store = &self.state.expect_loaded().store;
        if store.version() != inspect.version {
            return Ok(Dispatch::Deferred);
        }
        let index = inspect.table as usize;
        let table =
            store.tables.get(index).ok_or_else(|| protocol_violation("an unknown table"))?;
        let initializer = Some(store.initializer(index).to_wire());
        let inspected = Inspected { updates: table.updates, initializer };
        self.reply(id, Reply::Inspected(inspected), Vec::new())
    }

    /// Sorts a slice of the keys of the set with this number. After the last slice, the shard serves
    /// requests again.
    pub(super) fn sort_slice(&mut self, number: usize) -> Result<(), Error> {
        let LoadedTables { store, activity, key_orders, .. } = self.state.expect_loaded();
        let (index, set) = RowSet::numbered(number);
        let table = store.sparse(index).expect("only a sparse table is sorted");
        let (rows, evict_after) = (table.sets()[set as usize], table.evict_after());
        let order = key_orders.get_mut(&number).expect("the scan has begun this order");
        order.sort_some(store, rows, evict_after)?;
        if order.covers(store, rows, evict_after) {
            *activity = Activity::Serving;
            self.begin_step_if_ready();
        }
        Ok(())
    }
}
