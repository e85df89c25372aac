//! Watching a job from outside its threads: what a shard or a client says of itself, and two ways to it.
//!
//! An [`Observer`] asks shards over the network. A [`Monitor`] reads within their process.

pub(crate) mod client;
mod monitor;
mod observer;
mod shard;

pub use client::ClientStatus;
pub use monitor::Monitor;
pub(crate) use monitor::Publisher;
pub use observer::{Observer, Silence};
pub use shard::{Presence, RankStatus, ShardCounts, ShardStatus, Stage};
