//! The harms in force, and what they do to each chunk of bytes.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::pair::Pair;
use super::{Direction, Harm};
use crate::threads::lock;

#[derive(Default)]
pub struct Traps {
    state: Mutex<State>,
    /// Signalled when a trap is withdrawn, or the proxy closes.
    relief: Condvar,
}

#[derive(Default)]
struct State {
    traps: BTreeMap<u64, Trap>,
    next_id: u64,
    pairs: Vec<Weak<Pair>>,
    connections: u64,
    forwarded: [u64; 2],
    is_closed: bool,
}

struct Trap {
    harm: Harm,
    fired: Arc<OnceLock<Instant>>,
    /// A flip or a cut that has been given to a pump.
    is_sprung: bool,
    /// The connections that it has swallowed from, which this keeps open.
    victims: Vec<Arc<Pair>>,
}

pub enum Fate {
    Passes,
    /// Nothing more may pass this way on this connection, not even its end.
    Swallowed,
    /// A bit is flipped, or the chunk is to be cut short. Write it, and call [`Traps::settle`].
    Struck {
        id: u64,
        cut_at: Option<usize>,
    },
}

impl Traps {
    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn set(&self, harm: Harm, fired: Arc<OnceLock<Instant>>) -> u64 {
        let mut state = self.lock();
        let id = state.next_id;
        state.next_id += 1;
        state.traps.insert(id, Trap { harm, fired, is_sprung: false, victims: Vec::new() });
        id
    }

    pub fn withdraw(&self, id: u64) {
        let trap = self.lock().traps.remove(&id);
        trap.iter().flat_map(|trap| &trap.victims).for_each(|pair| pair.cut());
        self.relief.notify_all();
    }

    pub fn admit(&self, pair: &Arc<Pair>) {
        let mut state = self.lock();
        state.pairs.retain(|pair| pair.strong_count() > 0);
        state.pairs.push(Arc::downgrade(pair));
        state.connections += 1;
        if state.is_closed {
            pair.cut();
        }
    }

    pub fn close(&self) {
        let mut state = self.lock();
        state.is_closed = true;
        state.traps.clear();
        state.pairs.iter().filter_map(Weak::upgrade).for_each(|pair| pair.cut());
        self.relief.notify_all();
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

    /// Waits out stalls and delays, and decides. An empty chunk stands for the connection's end.
    pub fn judge(&self, pair: &Arc<Pair>, direction: Direction, chunk: &mut [u8]) -> Fate {
        let mut state = self.hold(chunk);
        if let Some(trap) = state.traps.values_mut().find(|trap| trap.harm == Harm::Swallow) {
            trap.touch(chunk);
            trap.victims.push(pair.clone());
            return Fate::Swallowed;
        }
        let fate = state.strike(direction, chunk);
        state.forwarded[direction as usize] += match fate {
            Fate::Struck { cut_at: Some(len), .. } => len,
            _ => chunk.len(),
        } as u64;
        fate
    }

    fn hold(&self, chunk: &[u8]) -> MutexGuard<'_, State> {
        let is_stalled = |state: &mut State| {
            let stall = state.traps.values().find(|trap| trap.harm == Harm::Stall);
            stall.inspect(|trap| trap.touch(chunk)).is_some()
        };
        let state =
            self.relief.wait_while(self.lock(), is_stalled).unwrap_or_else(PoisonError::into_inner);
        let mut delay = Duration::ZERO;
        for trap in state.traps.values() {
            if let Harm::Delay(each) = trap.harm {
                trap.touch(chunk);
                delay = delay.saturating_add(each);
            }
        }
        if delay.is_zero() {
            return state;
        }
        let waited = self.relief.wait_timeout_while(state, delay, |state| !state.is_closed);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// A trap whose bytes could not be written is set again.
    pub fn settle(&self, id: u64, written_at: Option<Instant>) {
        if let Some(trap) = self.lock().traps.get_mut(&id) {
            match written_at {
                Some(time) => drop(trap.fired.set(time)),
                None => trap.is_sprung = false,
            }
        }
    }
}

impl State {
    /// One trap at most strikes a chunk, so that two flips never undo each other.
    fn strike(&mut self, way: Direction, chunk: &mut [u8]) -> Fate {
        let (mut fate, len) = (Fate::Passes, chunk.len() as u64);
        for (&id, trap) in self.traps.iter_mut().filter(|(_, trap)| !trap.is_sprung && len > 0) {
            let (after, bit) = match &mut trap.harm {
                Harm::Flip { direction, after, bit } if *direction == way => (after, Some(*bit)),
                Harm::Cut { direction, after } if *direction == way => (after, None),
                _ => continue,
            };
            let is_due = *after < len || (*after == len && bit.is_none());
            if is_due && matches!(fate, Fate::Passes) {
                let at = *after as usize;
                if let Some(bit) = bit {
                    chunk[at] ^= 1 << (bit % 8);
                }
                trap.is_sprung = true;
                fate = Fate::Struck { id, cut_at: bit.is_none().then_some(at) };
            }
            *after = after.saturating_sub(len);
        }
        fate
    }
}

impl Trap {
    fn touch(&self, chunk: &[u8]) {
        if !chunk.is_empty() {
            self.fired.get_or_init(Instant::now);
        }
    }
}
