//! Watching a job from outside its threads: what a shard or a client says of itself, and two ways to it.
//!
//! An [`Observer`] asks shards over the network. A [`Monitor`] reads within their process.

mod monitor;
mod observer;
mod shard;

pub use monitor::Monitor;
pub(crate) use monitor::Publisher;
pub use observer::{Observer, Silence};
pub use shard::{Presence, RankStatus, ShardCounts, ShardStatus, Stage};

use std::time::Duration;

use crate::Stats;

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
