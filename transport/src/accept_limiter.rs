//! Bounds what pending connections cost a server. No I/O, no clock.
//!
//! A connection is *pending* while it has not passed the token's check, and again while it is closing.
//! While the limiter holds back `accept`, new connections wait in the kernel's backlog, which takes
//! neither descriptors nor time from this process.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use crate::ConnectionId;

/// The limit on pending connections, summed over all servers that share a [`PendingCount`].
const MAX_PENDING: u64 = 256;
/// Each server may have this many pending connections, however many the other servers have.
const RESERVED_PENDING: usize = 4;
/// A pending connection is not evicted before it is this old, so that a flood of connections cannot
/// cut a real peer's handshake short.
const EVICTION_GRACE: Duration = Duration::from_millis(200);
/// Each failed handshake delays the next accept by this much, once `PENALTY_BURST` is used up. A
/// full backlog of failing connections still drains well within a real peer's handshake timeout.
const PENALTY: Duration = Duration::from_millis(1);
/// Penalties can add up to this much before they delay anything.
const PENALTY_BURST: Duration = Duration::from_millis(256);

/// The number of pending connections of all servers whose options are clones of each other.
#[derive(Clone, Debug, Default)]
pub(crate) struct PendingCount(Arc<AtomicUsize>);

/// Decides when a server may accept its next connection, and which pending one it must evict.
pub(crate) struct AcceptLimiter {
    /// This server's pending connections, each with the time at which it became pending.
    pending: BTreeMap<ConnectionId, Instant>,
    shared_count: PendingCount,
    /// The limit on `shared_count`.
    max_pending: usize,
    /// The time at which the penalties so far will have run out.
    penalized_until: Instant,
    /// How many connections have ended without passing the handshake.
    refusals: u64,
}

impl AcceptLimiter {
    /// Pending connections are limited to an eighth of the limit on open files, which leaves the
    /// rest for the job's own connections and files.
    pub fn new(shared_count: PendingCount, now: Instant) -> Self {
        let max_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            pending: BTreeMap::new(),
            shared_count,
            max_pending: MAX_PENDING.min(max_files / 8) as usize,
            penalized_until: now,
            refusals: 0,
        }
    }

    /// When the next connection may be accepted.
    pub fn next_accept_at(&self, now: Instant) -> Instant {
        let penalties = self.penalized_until.saturating_duration_since(now);
        let after_penalties = now + penalties.saturating_sub(PENALTY_BURST);
        match self.pending.values().next() {
            Some(&oldest) if self.is_full() => after_penalties.max(oldest + EVICTION_GRACE),
            _ => after_penalties,
        }
    }

    /// Whether accepting a connection must evict the oldest pending one.
    pub fn is_full(&self) -> bool {
        self.pending.len() >= RESERVED_PENDING
            && self.shared_count.0.load(Ordering::Relaxed) >= self.max_pending
    }

    /// The pending connection that was accepted first.
    pub fn oldest(&self) -> Option<ConnectionId> {
        self.pending.keys().next().copied()
    }

    /// Counts a connection as pending, unless it is counted already.
    pub fn add_pending(&mut self, id: ConnectionId, now: Instant) {
        if let Entry::Vacant(entry) = self.pending.entry(id) {
            entry.insert(now);
            self.shared_count.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn remove_pending(&mut self, id: ConnectionId) {
        if self.pending.remove(&id).is_some() {
            self.shared_count.0.fetch_sub(1, Ordering::Relaxed);
        }
    }

    /// Records that a connection has ended without passing the handshake.
    pub fn count_refusal(&mut self, now: Instant) {
        self.refusals += 1;
        self.penalized_until = self.penalized_until.max(now) + PENALTY;
    }

    pub fn refusals(&self) -> u64 {
        self.refusals
    }
}

impl Drop for AcceptLimiter {
    fn drop(&mut self) {
        self.shared_count.0.fetch_sub(self.pending.len(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Accepts connections until the limiter asks for a wait, and returns their number.
    fn fill(limiter: &mut AcceptLimiter, now: Instant) -> usize {
        let mut accepted = 0;
        while accepted < 1000 && limiter.next_accept_at(now) == now {
            limiter.add_pending(ConnectionId(accepted), now);
            accepted += 1;
        }
        accepted
    }

    #[test]
    fn a_flood_at_one_server_leaves_another_its_reserved_connections() {
        let (count, now) = (PendingCount::default(), Instant::now());
        let mut flooded = AcceptLimiter::new(count.clone(), now);
        let mut other = AcceptLimiter::new(count, now);
        flooded.max_pending = 100;
        other.max_pending = 100;
        assert_eq!(fill(&mut flooded, now), 100);
        assert_eq!(fill(&mut other, now), 4);
        assert_eq!(other.next_accept_at(now) - now, Duration::from_millis(200));
        drop(flooded);
        assert_eq!(other.next_accept_at(now), now);
    }

    #[test]
    fn refusals_are_taken_at_a_thousand_a_second_after_a_burst() {
        let start = Instant::now();
        let mut limiter = AcceptLimiter::new(PendingCount::default(), start);
        let mut now = start;
        for _ in 0..2257 {
            now = limiter.next_accept_at(now);
            limiter.count_refusal(now);
        }
        assert_eq!(now - start, Duration::from_secs(2));
    }
}
