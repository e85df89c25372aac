//! The event pipe: everything that a child process tells the supervisor that started it.
//!
//! The pipe is a Unix socket, which the child finds as its stdin. Each `ChildEvent` is one line of JSON.
//! Both ends are the same executable, so the format may change freely. Log lines travel as events
//! too, and are for people alone: no decision depends on their text.
//!
//! The only message in the other direction is the drill's [`FlipRequest`].

mod flips;
mod reporter;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::failure::Failure;
use crate::log::LogRecord;
pub(crate) use flips::FLIPS_VARIABLE;
pub use flips::{FlipRequest, bit_flipper};
pub use reporter::{Reporter, connect, reporter};

/// Set in a child's environment. The value is the shortest time between two [`ChildEvent::Step`]s, in
/// milliseconds.
pub(crate) const PIPE_VARIABLE: &str = "OUTRIGGER_EVENT_PIPE";

/// Says where this process listens, in the log and to its supervisor. Scripts rely on the wording.
pub fn announce(address: SocketAddr) {
    tracing::info!("listening on {address}");
    if let Some(supervisor) = reporter() {
        supervisor.listening(address);
    }
}

/// One message from a child to its supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ChildEvent {
    /// The child is alive. A thread of its own sends this, however busy the other threads are.
    Heartbeat,
    /// The child accepts connections at this address.
    Listening(SocketAddr),
    /// The child has completed this step of the job.
    Step { step: u64, at: MonotonicTime },
    /// All shards of the child have a checkpoint of this step, or of a later one.
    Checkpoint { step: u64 },
    /// The child has learned of this many more frames that failed their checksums.
    Damaged { frames: u64 },
    /// The child has flipped the bit that the latest [`FlipRequest`] asked for.
    Flipped { at: MonotonicTime },
    /// A line for the supervisor's log.
    Log(LogRecord),
    /// A line of the child's result, which it would otherwise print on stdout.
    Output(String),
    /// The child is about to exit, for this reason.
    Failed(Failure),
}

/// A reading of the host's monotonic clock. Unlike an `Instant`, it can be sent to another process.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct MonotonicTime(Duration);

impl MonotonicTime {
    pub fn now() -> Self {
        let time = clock_gettime(ClockId::Monotonic);
        Self(Duration::try_from(time).expect("the monotonic clock is never negative"))
    }

    pub fn to_instant(self) -> Instant {
        let age = Self::now().0.saturating_sub(self.0);
        Instant::now() - age
    }
}
