//! What a client says of itself.

use std::time::Duration;

/// Where a [`Client`](crate::Client) stands.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ClientStatus {
    /// What it has been through.
    pub stats: Stats,
    /// The newest checkpoint that it knows to be on every shard.
    pub checkpoint: Option<u64>,
    /// How long its caller's present call has waited for the shards.
    pub waited: Duration,
    /// The same for all calls together.
    pub time_waiting: Duration,
    /// The bytes of all bodies that it has sent.
    pub sent_bytes: u64,
    /// Those that it has received.
    pub received_bytes: u64,
    /// The bytes of past pushes that it holds for a replay.
    pub replay_bytes: u64,
    /// The number of each shard to which it has no connection, and for how long.
    pub outages: Vec<(usize, Duration)>,
}

/// What a client has been through. All are zero in an undisturbed run.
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
    /// Frames that failed their checks, here or, as far as a shard could tell, on their way there.
    pub damaged_frames: u64,
    /// The time from each lost connection until a pull got as far again.
    pub time_lost: Duration,
}
