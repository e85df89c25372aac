//! Watching a job from outside its threads: the status of a shard or a client, and two ways to read it.
//!
//! An [`Observer`] asks shards over the network. A [`Monitor`] reads a status within the same process.

pub(crate) mod client;
mod monitor;
mod observer;
mod shard;

pub use client::ClientStatus;
pub(crate) use monitor::Publisher;
pub use monitor::{LONGEST_AGE, Monitor};
pub use observer::{Observer, Silence};
pub use shard::{Presence, RankStatus, ShardCounts, ShardStatus, Stage, UploadStatus};
