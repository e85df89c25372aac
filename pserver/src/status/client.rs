//! The status of a client.

use std::time::Duration;

/// A snapshot of the progress and the counters of a [`Client`](crate::Client).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ClientStatus {
    /// The client's counts of reconnections, replays and restarts.
    pub stats: Stats,
    /// The step that the client pushes next.
    pub step: u64,
    /// The newest checkpoint that the client knows to be on every shard.
    pub checkpoint: Option<u64>,
    /// How long the caller's present call has waited for the shards.
    pub waited: Duration,
    /// How long all calls together have waited for the shards.
    pub time_waiting: Duration,
    /// The bytes of all message bodies that the client has sent.
    pub sent_bytes: u64,
    /// The bytes of all message bodies that the client has received.
    pub received_bytes: u64,
    /// The bytes of past pushes that the client holds for a replay.
    pub replay_bytes: u64,
    /// The index of each shard to which the client has no connection, and for how long it has had none.
    pub outages: Vec<(usize, Duration)>,
}

/// Counts the faults that a client has recovered from. All counts are zero in an undisturbed run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Connections after the first, over all shards.
    pub reconnects: u64,
    /// Steps sent again, over all shards.
    pub replayed_steps: u64,
    /// The times that this trainer started over from a checkpoint.
    pub restarts: u64,
    /// The times that a shard came back as a new process.
    pub shard_restarts: u64,
    /// Frames that failed their checks, either in this client or in a shard that reported them.
    pub damaged_frames: u64,
    /// The time from each lost connection until a pull had reached the same step again.
    pub time_lost: Duration,
}
