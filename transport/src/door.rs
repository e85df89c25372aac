//! Bounds what strangers cost a server: connections that have not passed the handshake, or are
//! closing. No I/O, no clock.
//!
//! While the door is shut, new connections wait in the kernel's backlog, which takes neither
//! descriptors nor time from this process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use crate::ConnectionId;

/// Of all servers that share a [`Crowd`].
const MAX_STRANGERS: u64 = 256;
/// Each server may have this many, however large the crowd at the others.
const OWN_STRANGERS: usize = 4;
/// A stranger is not pushed out sooner, so that a crowd cannot cut a real peer's handshake short.
const GRACE: Duration = Duration::from_millis(200);
/// Each failed handshake keeps the door shut for this long, once `FORGIVEN` is used up. A full
/// backlog of them still drains well within a real peer's time for its handshake.
const PENALTY: Duration = Duration::from_millis(1);
const FORGIVEN: Duration = Duration::from_millis(256);

/// Counts the strangers of all servers whose options are clones of each other.
#[derive(Clone, Debug, Default)]
pub(crate) struct Crowd(Arc<AtomicUsize>);

pub(crate) struct Door {
    /// With the time since when each is one.
    strangers: BTreeMap<ConnectionId, Instant>,
    crowd: Crowd,
    most: usize,
    /// When the penalties so far have run out.
    penalized_until: Instant,
    refusals: u64,
}

impl Door {
    /// The crowd gets an eighth of the limit on open files, since RDMA takes several for each.
    pub fn new(crowd: Crowd, now: Instant) -> Self {
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let most = MAX_STRANGERS.min(files / 8) as usize;
        Self { strangers: BTreeMap::new(), crowd, most, penalized_until: now, refusals: 0 }
    }

    /// When the next connection may be accepted.
    pub fn opens_at(&self, now: Instant) -> Instant {
        let penalty = self.penalized_until.saturating_duration_since(now).saturating_sub(FORGIVEN);
        let grace = self.strangers.values().next().filter(|_| self.is_full());
        grace.map_or(now, |&since| since + GRACE).max(now + penalty)
    }

    /// Whether a new stranger must push out the oldest.
    pub fn is_full(&self) -> bool {
        self.strangers.len() >= OWN_STRANGERS && self.crowd.0.load(Ordering::Relaxed) >= self.most
    }

    pub fn oldest(&self) -> Option<ConnectionId> {
        self.strangers.keys().next().copied()
    }

    pub fn enter(&mut self, id: ConnectionId, now: Instant) {
        self.strangers.entry(id).or_insert_with(|| {
            self.crowd.0.fetch_add(1, Ordering::Relaxed);
            now
        });
    }

    pub fn leave(&mut self, id: ConnectionId) {
        if self.strangers.remove(&id).is_some() {
            self.crowd.0.fetch_sub(1, Ordering::Relaxed);
        }
    }

    /// A connection has ended without passing the handshake.
    pub fn count_refusal(&mut self, now: Instant) {
        self.refusals += 1;
        self.penalized_until = self.penalized_until.max(now) + PENALTY;
    }

    pub fn refusals(&self) -> u64 {
        self.refusals
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.crowd.0.fetch_sub(self.strangers.len(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_at_one_server_leaves_another_its_own_few() {
        let (crowd, now) = (Crowd::default(), Instant::now());
        let [mut besieged, mut other] = [(); 2].map(|()| Door::new(crowd.clone(), now));
        (besieged.most, other.most) = (100, 100);
        let fill = |door: &mut Door| {
            let mut admit = |id| (door.opens_at(now) == now).then(|| door.enter(id, now));
            (0..1000).map(ConnectionId).map_while(&mut admit).count()
        };
        assert_eq!([fill(&mut besieged), fill(&mut other)], [100, 4]);
        assert_eq!(other.opens_at(now) - now, Duration::from_millis(200));
        drop(besieged);
        assert_eq!(other.opens_at(now), now);
    }

    #[test]
    fn refusals_are_taken_at_a_thousand_a_second_after_a_burst() {
        let start = Instant::now();
        let (mut door, mut now) = (Door::new(Crowd::default(), start), start);
        for _ in 0..2257 {
            now = door.opens_at(now);
            door.count_refusal(now);
        }
        assert_eq!(now - start, Duration::from_secs(2));
    }
}
