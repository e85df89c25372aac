//! Answers pulls a slice at a time, so that some rows travel while others are gathered.
//!
//! A pull that came a version ahead gets its rows while the ranks still compute. Its last reply
//! follows the step, and brings again the rows that the step has changed. The step updates
//! those rows first, so that the reply leaves before the other rows are updated.

use std::collections::{BTreeMap, VecDeque};

use outrigger_transport::{Buf, BufMut, ConnectionId};

use super::inbox::Inbox;
use super::state::{LoadedTables, ShardState};
use super::{Dispatch, DispatchResult, Shard, protocol_violation};
use crate::store::{
    MIN_SHARED_ROWS, RankPush, RowHints, Sparse, StagedChunks, StepChanges, Store, UpdateNumber,
    UrgentKeys,
};
use crate::wire::{MAX_PULLS, Progress, Pull, PullId, Pulled, Reply};
use crate::workers::Workers;
use crate::{Content, Error};

/// Finding a row takes about as long as gathering this many values.
const GATHER_LOOKUP_COST: usize = 16;

/// Says whether a connection's send queue takes another message.
pub type HasRoom<'a> = &'a dyn Fn(ConnectionId) -> bool;

/// A pull that the shard has accepted, and has not finished answering.
pub struct OpenPull {
    id: u64,
    version: u64,
    /// The rank whose state the last reply brings, if any.
    state_of: Option<u32>,
    sparse_parts: Vec<SparsePart>,
    /// The table and the plane of each dense part that has not been sent whole. Their values follow
    /// all rows.
    dense_parts: VecDeque<(usize, usize)>,
    /// How many chunks of the first of `dense_parts` have been sent.
    sent_chunks: usize,
}

/// The rows of one table that a pull asks for.
struct SparsePart {
    table: usize,
    keys: Buf,
    stored_only: bool,
    /// The number of each sent key's row, as `u32` values.
    rows: BufMut,
    /// How many of the keys' rows have been sent.
    sent: usize,
    /// The positions of the rows that a step has changed since they were sent.
    changed: Vec<u32>,
}

impl OpenPull {
    fn has_sent_all_rows(&self) -> bool {
        self.sparse_parts.iter().all(|part| part.sent == part.keys().len())
    }

    /// Whether the last reply needs only the dense tables and the changed rows.
    fn can_finish_early(&self) -> bool {
        self.has_sent_all_rows() && self.state_of.is_none()
    }

    /// The next chunk of the dense parts, if it has been staged.
    fn next_staged_chunk<'a>(&self, staged: &'a StagedChunks) -> Option<&'a Buf> {
        let &(table, plane) = self.dense_parts.front()?;
        Some(&staged.get(&table)?.get(self.sent_chunks)?[plane])
    }

    /// Takes the next values of a pull ahead: a slice of rows, or else a staged chunk.
    fn next_early_values(
        &mut self,
        tables: &LoadedTables,
        workers: &Workers,
    ) -> Result<Vec<Buf>, Error> {
        if !self.has_sent_all_rows() {
            return self.next_rows(&tables.store, workers);
        }
        let chunk = self.next_staged_chunk(&tables.staged).expect("the pull is due").clone();
        let dense = tables.store.dense(self.dense_parts[0].0).expect("the table is dense");
        self.sent_chunks += 1;
        if self.sent_chunks == dense.weights().len() {
            self.dense_parts.pop_front();
            self.sent_chunks = 0;
        }
        Ok(vec![chunk])
    }

    /// Gathers the next rows: up to a slice for each thread.
    fn next_rows(&mut self, store: &Store, workers: &Workers) -> Result<Vec<Buf>, Error> {
        let slice_len = store.allocator.chunk_config.pull_slice_len;
        let (mut jobs, mut budget, mut count) = (Vec::new(), slice_len * workers.threads(), 0);
        for part in &mut self.sparse_parts {
            let table = part.table_in(store);
            let row_cost = table.width() + GATHER_LOOKUP_COST;
            let keys = &part.keys.as_slice::<u64>()[part.sent..];
            let keys = &keys[..keys.len().min(budget.div_ceil(row_cost))];
            let rows = &mut part.rows.as_mut_slice::<u32>()[part.sent..][..keys.len()];
            let job_rows = slice_len.div_ceil(row_cost);
            for (keys, rows) in keys.chunks(job_rows).zip(rows.chunks_mut(job_rows)) {
                let weights = store.allocator.allocate_scratch(4 * table.width() * keys.len())?;
                jobs.push((table, keys, rows, part.stored_only, weights));
            }
            part.sent += keys.len();
            count += keys.len();
            budget = budget.saturating_sub(row_cost * keys.len());
        }
        let now = store.now();
        workers.run(
            count >= MIN_SHARED_ROWS,
            &mut jobs,
            |(table, keys, rows, stored_only, weights)| {
                table.gather(keys, rows, *stored_only, now, weights.as_mut_slice());
            },
        );
        Ok(jobs.into_iter().map(|(.., weights)| weights.freeze()).collect())
    }

    /// Adds to `body` what follows the rows in the last reply, and returns that reply's head.
    /// `progress` is that of the pull's version.
    fn finish(
        &mut self,
        store: &Store,
        progress: Progress,
        body: &mut Vec<Buf>,
    ) -> Result<Pulled, Error> {
        for &(table, plane) in &self.dense_parts {
            let chunks = store.dense(table).expect("the table is dense").plane(plane);
            body.extend_from_slice(&chunks[std::mem::take(&mut self.sent_chunks)..]);
        }
        let mut changed_rows = Vec::new();
        if self.sparse_parts.iter().any(|part| !part.changed.is_empty()) {
            for part in &mut self.sparse_parts {
                changed_rows.push(part.changed.len() as u64);
                body.extend(part.changed_rows(store, UpdateNumber::after(progress.updates))?);
            }
        }
        body.extend(self.state_of.and_then(|rank| store.states.get(&rank)).cloned());
        Ok(Pulled { id: self.id, progress: Some(progress), changed_rows, ..Pulled::default() })
    }
}

impl SparsePart {
    fn keys(&self) -> &[u64] {
        self.keys.as_slice()
    }

    fn table_in<'a>(&self, store: &'a Store) -> &'a Sparse {
        store.sparse(self.table).expect("the part's table is sparse")
    }

    /// The positions of the changed rows, and their present weights.
    fn changed_rows(&mut self, store: &Store, now: UpdateNumber) -> Result<[Buf; 2], Error> {
        let (table, allocator) = (self.table_in(store), &store.allocator);
        let mut weights = allocator.allocate_scratch(4 * table.width() * self.changed.len())?;
        table.gather_again(
            &self.changed,
            self.keys.as_slice(),
            self.rows.as_mut_slice(),
            self.stored_only,
            now,
            weights.as_mut_slice(),
        );
        Ok([allocator.pool.copy(&self.changed)?, weights.freeze()])
    }
}

impl Shard {
    /// Accepts a pull once the shard is at its version or, for a pull ahead, at the one before.
    pub(super) fn pull(&mut self, id: ConnectionId, pull: &Pull, keys: &[Buf]) -> DispatchResult {
        self.ranks_of(id)?;
        let store = &self.state.expect_loaded().store;
        let may_begin = pull.is_ahead && store.version() + 1 == pull.version;
        if store.version() != pull.version && !may_begin {
            return Ok(Dispatch::Deferred);
        }
        let (mut sparse_parts, mut dense_parts) = (Vec::new(), VecDeque::new());
        for (part, keys) in pull.parts.iter().zip(keys) {
            let plane = Content::from_wire(part.content).and_then(Content::plane);
            let plane =
                plane.ok_or_else(|| protocol_violation("a pull of whole rows or counters"))?;
            let table = part.table as usize;
            if store.sparse(table).is_none() {
                dense_parts.push_back((table, plane));
                continue;
            }
            if !dense_parts.is_empty() {
                return Err(protocol_violation("a pull of rows after a dense table"));
            }
            let rows = match self.allocator.allocate_scratch(keys.len() / 2) {
                Ok(rows) => rows,
                Err(error) => return Ok(Dispatch::Failed(error)),
            };
            let (keys, stored_only, changed) = (keys.clone(), part.stored_only, Vec::new());
            sparse_parts.push(SparsePart { table, keys, stored_only, rows, sent: 0, changed });
        }
        let open = &mut self.inboxes.get_mut(&id).expect("the connection is open").pulls;
        if open.len() >= MAX_PULLS {
            return Err(protocol_violation("too many pulls in flight"));
        }
        let Pull { id, version, state_of, .. } = *pull;
        open.push(OpenPull { id, version, state_of, sparse_parts, dense_parts, sent_chunks: 0 });
        Ok(Dispatch::Done)
    }

    /// The connections that have room for a reply to a pull of the present version or, with
    /// `is_ahead`, for values of the next version. Each comes with the index of its oldest such pull.
    pub(super) fn due_pulls<'a>(
        &'a self,
        is_ahead: bool,
        has_room: HasRoom<'a>,
    ) -> impl Iterator<Item = (ConnectionId, usize)> {
        let version = self.state.serving_store().map(|store| store.version() + u64::from(is_ahead));
        let has_early_values = move |pull: &OpenPull, inbox: &Inbox| {
            let ShardState::Loaded(tables) = &self.state else { return false };
            // Over loopback the cores limit a transfer, and both directions at once take longer
            // than one after the other.
            let is_remote = inbox.host.is_some_and(|host| !host.is_loopback());
            !pull.has_sent_all_rows()
                || (is_remote && pull.next_staged_chunk(&tables.staged).is_some())
        };
        self.inboxes.iter().filter_map(move |(&id, inbox)| {
            let is_due = |pull: &OpenPull| {
                Some(pull.version) == version && (!is_ahead || has_early_values(pull, inbox))
            };
            let index = inbox.pulls.iter().position(is_due)?;
            has_room(id).then_some((id, index))
        })
    }

    /// Sends one reply for each of the [`due_pulls`](Self::due_pulls).
    pub(super) fn answer_pulls(&mut self, is_ahead: bool, has_room: HasRoom) -> Result<(), Error> {
        let due: Vec<_> = self.due_pulls(is_ahead, has_room).collect();
        for (id, index) in due {
            let tables = &*self.state.expect_loaded();
            let pull = &mut self.inboxes.get_mut(&id).expect("the connection is open").pulls[index];
            let progress = tables.store.progress;
            let values = if is_ahead {
                pull.next_early_values(tables, &self.workers)?
            } else {
                pull.next_rows(&tables.store, &self.workers)?
            };
            if is_ahead || !pull.has_sent_all_rows() {
                let reply = Reply::Values(PullId { id: pull.id });
                self.send_values(id, reply, values);
            } else {
                self.finish_pull(id, index, progress, values)?;
            }
        }
        Ok(())
    }

    /// Finishes the pulls that wait only for the urgent keys, once the step that leads to `progress`
    /// has updated those.
    pub(super) fn finish_pulls_early(
        &mut self,
        progress: Progress,
        has_room: HasRoom,
    ) -> Result<(), Error> {
        for id in self.connections_where(|inbox| !inbox.pulls.is_empty()) {
            // A connection's pulls of one version are answered in order.
            if self.inboxes[&id].pulls[0].can_finish_early() && has_room(id) {
                self.finish_pull(id, 0, progress, Vec::new())?;
            }
        }
        Ok(())
    }

    /// Sends the last reply to a connection's pull with this index. `body` has the last of its rows.
    fn finish_pull(
        &mut self,
        id: ConnectionId,
        index: usize,
        progress: Progress,
        mut body: Vec<Buf>,
    ) -> Result<(), Error> {
        let is_last_unstored = self.unstored_last_version().is_some();
        let inbox = self.inboxes.get_mut(&id).expect("the connection is open");
        let (rank, mut pull) =
            (inbox.ranks.as_ref().expect("only a rank may pull").start, inbox.pulls.remove(index));
        let mut pulled = pull.finish(&self.state.expect_loaded().store, progress, &mut body)?;
        if inbox.reported_checkpoints != self.checkpoints && !is_last_unstored {
            inbox.reported_checkpoints.clone_from(&self.checkpoints);
            pulled.checkpoints = self.listed_versions();
        }
        pulled.is_writing = self.is_writing() || is_last_unstored;
        (pulled.wants_pause, pulled.is_uploading) = (self.wants_pause(), self.is_uploading());
        pulled.is_checkpoint_requested = self.checkpoint_request == Some(progress.version);
        for SparsePart { table, keys, rows, .. } in pull.sparse_parts {
            self.ranks[rank].hints.insert(table, RowHints { keys, rows: rows.freeze() });
        }
        self.send_values(id, Reply::Pulled(pulled), body);
        Ok(())
    }

    fn send_values(&mut self, id: ConnectionId, reply: Reply, body: Vec<Buf>) {
        self.metrics.sent_bytes += body.iter().map(|buffer| buffer.len() as u64).sum::<u64>();
        self.send(id, reply, body);
    }

    /// Notes, in each pull ahead, which of the rows sent so far the step of `pushes` will change.
    /// Call it before that step begins. Returns the changed keys of the pulls that can finish early,
    /// if there are any such pulls.
    pub(super) fn note_changes(&mut self, pushes: &[RankPush]) -> Option<UrgentKeys> {
        let store = &self.state.expect_loaded().store;
        let mut changes = StepChanges::new(store, pushes);
        let mut urgent = None::<BTreeMap<usize, Vec<u64>>>;
        for inbox in self.inboxes.values_mut() {
            // Only a peer that breaks the protocol pushes before its pull has been answered.
            inbox.pulls.retain(|pull| pull.version > store.version());
            for part in inbox.pulls.iter_mut().flat_map(|pull| &mut pull.sparse_parts) {
                let keys = &part.keys.as_slice()[..part.sent];
                part.changed = changes.positions_among(part.table, keys, part.rows.as_slice());
            }
            if let Some(pull) = inbox.pulls.first().filter(|pull| pull.can_finish_early()) {
                let urgent = urgent.get_or_insert_default();
                for part in &pull.sparse_parts {
                    let keys = part.keys();
                    let changed = part.changed.iter().map(|&position| keys[position as usize]);
                    urgent.entry(part.table).or_default().extend(changed);
                }
            }
        }
        urgent.map(|keys| UrgentKeys::new(&keys, store))
    }
}
