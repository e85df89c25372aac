//! The proxy's active faults, and what they do to each chunk of bytes.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::connection::RelayedConnection;
use super::fault::{Direction, NetworkFault};
use crate::parallel::lock;

/// The active faults and the open connections of one proxy, shared by all its threads.
#[derive(Default)]
pub struct FaultTable {
    state: Mutex<TableState>,
    /// Signalled when a fault is withdrawn, or the proxy closes.
    changed: Condvar,
}

/// The contents of a [`FaultTable`], behind its lock.
#[derive(Default)]
struct TableState {
    faults: BTreeMap<u64, ActiveFault>,
    next_id: u64,
    open_connections: Vec<Weak<RelayedConnection>>,
    /// The number of connections ever made.
    connections: u64,
    /// The bytes forwarded, indexed by [`Direction`].
    forwarded: [u64; 2],
    is_closed: bool,
}

/// A fault that has been injected and not yet withdrawn.
struct ActiveFault {
    fault: NetworkFault,
    /// When the fault first affected a byte.
    fired: Arc<OnceLock<Instant>>,
    /// Whether a flip or a cut has been applied to a chunk, and so must not be applied again.
    is_applied: bool,
    /// The connections whose bytes this fault has swallowed. Holding them keeps their sockets open.
    swallowed: Vec<Arc<RelayedConnection>>,
}

/// What a relay thread must do with a chunk that it has read.
#[derive(PartialEq, Eq)]
pub enum ChunkAction {
    Forward,
    /// Forward nothing more in this direction on this connection, not even its end.
    Discard,
    /// Fault `id` has flipped a bit of the chunk, or cuts the connection after `cut_at` bytes.
    /// Write the chunk, and then call [`FaultTable::confirm`].
    ForwardFaulty {
        id: u64,
        cut_at: Option<usize>,
    },
}

impl FaultTable {
    fn lock(&self) -> MutexGuard<'_, TableState> {
        lock(&self.state)
    }

    /// Activates `fault`, and returns its id. `fired` is set when the fault first affects a byte.
    pub fn insert(&self, fault: NetworkFault, fired: Arc<OnceLock<Instant>>) -> u64 {
        let mut state = self.lock();
        let id = state.next_id;
        state.next_id += 1;
        state
            .faults
            .insert(id, ActiveFault { fault, fired, is_applied: false, swallowed: Vec::new() });
        id
    }

    pub fn withdraw(&self, id: u64) {
        let withdrawn = self.lock().faults.remove(&id);
        if let Some(active) = withdrawn {
            for connection in &active.swallowed {
                connection.cut();
            }
        }
        self.changed.notify_all();
    }

    pub fn add_connection(&self, connection: &Arc<RelayedConnection>) {
        let mut state = self.lock();
        state.open_connections.retain(|open| open.strong_count() > 0);
        state.open_connections.push(Arc::downgrade(connection));
        state.connections += 1;
        if state.is_closed {
            connection.cut();
        }
    }

    /// Withdraws all faults, and cuts all connections, including any that are added later.
    pub fn close(&self) {
        let mut state = self.lock();
        state.is_closed = true;
        state.faults.clear();
        for connection in state.open_connections.iter().filter_map(Weak::upgrade) {
            connection.cut();
        }
        self.changed.notify_all();
    }

    pub fn is_closed(&self) -> bool {
        self.lock().is_closed
    }

    pub fn connections(&self) -> u64 {
        self.lock().connections
    }

    pub fn forwarded(&self, direction: Direction) -> u64 {
        self.lock().forwarded[direction as usize]
    }

    /// Waits out stalls and delays, and then applies the other faults to `chunk`. An empty chunk
    /// stands for the connection's end.
    pub fn apply(
        &self,
        connection: &Arc<RelayedConnection>,
        direction: Direction,
        chunk: &mut [u8],
    ) -> ChunkAction {
        let mut state = self.wait_out_stalls_and_delays(chunk);
        if let Some(swallow) = state.find(NetworkFault::Swallow) {
            swallow.mark_fired(chunk);
            swallow.swallowed.push(connection.clone());
            return ChunkAction::Discard;
        }
        let action = state.flip_or_cut(direction, chunk);
        let forwarded = match action {
            ChunkAction::ForwardFaulty { cut_at: Some(len), .. } => len,
            _ => chunk.len(),
        };
        state.forwarded[direction as usize] += forwarded as u64;
        action
    }

    fn wait_out_stalls_and_delays(&self, chunk: &[u8]) -> MutexGuard<'_, TableState> {
        let mut state = self.lock();
        while let Some(stall) = state.find(NetworkFault::Stall) {
            stall.mark_fired(chunk);
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        let mut total_delay = Duration::ZERO;
        for active in state.faults.values() {
            if let NetworkFault::Delay(delay) = active.fault {
                active.mark_fired(chunk);
                total_delay = total_delay.saturating_add(delay);
            }
        }
        if total_delay.is_zero() {
            return state;
        }
        let waited = self.changed.wait_timeout_while(state, total_delay, |state| !state.is_closed);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Records when the chunk with flip or cut `id` was written. If the write failed, `written_at` is
    /// `None`, and the fault applies again to a later chunk.
    pub fn confirm(&self, id: u64, written_at: Option<Instant>) {
        if let Some(active) = self.lock().faults.get_mut(&id) {
            match written_at {
                Some(time) => {
                    active.fired.get_or_init(|| time);
                }
                None => active.is_applied = false,
            }
        }
    }
}

impl TableState {
    fn find(&mut self, fault: NetworkFault) -> Option<&mut ActiveFault> {
        self.faults.values_mut().find(|active| active.fault == fault)
    }

    /// Counts `chunk` against each pending flip and cut, and applies the first that is due. At most
    /// one applies to a chunk, so that two flips never undo each other.
    fn flip_or_cut(&mut self, chunk_direction: Direction, chunk: &mut [u8]) -> ChunkAction {
        let mut action = ChunkAction::Forward;
        if chunk.is_empty() {
            return action;
        }
        let len = chunk.len() as u64;
        for (&id, active) in self.faults.iter_mut().filter(|(_, active)| !active.is_applied) {
            let (after, bit) = match &mut active.fault {
                NetworkFault::Flip { direction, after, bit } if *direction == chunk_direction => {
                    (after, Some(*bit))
                }
                NetworkFault::Cut { direction, after } if *direction == chunk_direction => {
                    (after, None)
                }
                _ => continue,
            };
            let is_cut = bit.is_none();
            let is_due = *after < len || (*after == len && is_cut);
            if is_due && action == ChunkAction::Forward {
                let offset = *after as usize;
                if let Some(bit) = bit {
                    chunk[offset] ^= 1 << (bit % 8);
                }
                active.is_applied = true;
                action = ChunkAction::ForwardFaulty { id, cut_at: is_cut.then_some(offset) };
            }
            *after = after.saturating_sub(len);
        }
        action
    }
}

impl ActiveFault {
    /// Records that the fault has affected `chunk`. A connection's end does not count.
    fn mark_fired(&self, chunk: &[u8]) {
        if !chunk.is_empty() {
            self.fired.get_or_init(Instant::now);
        }
    }
}
