//! What a shard says of itself.

use std::net::IpAddr;
use std::time::Duration;

use prost::Message as _;

use crate::wire::{self, one_line, status};

/// Where a shard stands. Its text holds no control characters.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ShardStatus {
    /// What it is doing.
    pub stage: Stage,
    /// Where its checkpoints are.
    pub folder: String,
    /// Its number, once it has a job.
    pub index: Option<u32>,
    /// How many shards that job has.
    pub shards: u64,
    /// Names the run of that job.
    pub run: Option<u64>,
    /// The step that it takes next. `None` with no job, and during a load.
    pub step: Option<u64>,
    /// The earlier steps that ran an optimizer.
    pub updates: u64,
    /// Their weight, which for a trainer is its samples.
    pub samples: u64,
    /// The step of its newest checkpoint.
    pub checkpoint: Option<u64>,
    /// How long the last one took to write.
    pub checkpoint_time: Duration,
    /// The time since its last step, load or checkpoint.
    pub waited: Duration,
    /// The time from one step to the next, over recent steps.
    pub step_time: Duration,
    /// The bytes of its tables, their indexes and its buffers.
    pub memory: u64,
    /// The name of each sparse table, and its rows here.
    pub rows: Vec<(String, u64)>,
    /// In the order of their numbers.
    pub ranks: Vec<RankStatus>,
    /// What it has done since its process started.
    pub counts: ShardCounts,
}

/// What a shard is doing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// It reads a checkpoint, or makes the first weights.
    #[default]
    Loading,
    /// No trainer has brought it a job.
    Vacant,
    /// It answers pulls, and waits for pushes.
    Serving,
    /// It applies a step, or sorts a table that is being saved.
    Applying,
    /// Ranks wait for the checkpoint that it is writing.
    Saving,
    /// The job's last step is on its disk.
    Finished,
    /// The job has failed, for this cause.
    Aborted(String),
}

/// A rank, as one shard sees it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RankStatus {
    /// Whether it is connected.
    pub presence: Presence,
    /// Where its last connection came from.
    pub host: Option<IpAddr>,
    /// Whether it has pushed the present step.
    pub has_pushed: bool,
    /// The time from a step's first push to this rank's, over recent steps.
    pub lateness: Duration,
    /// The share of those steps in which its push came last.
    pub last_share: f64,
}

/// Whether a rank is connected to a shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Presence {
    /// It has not joined since the shard's process started.
    #[default]
    NeverCame,
    /// It is.
    Connected,
    /// It was.
    Gone,
}

/// What a shard has done since its process started.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ShardCounts {
    /// Steps applied, replayed ones included.
    pub steps: u64,
    /// The time from each step's first push until it began to be applied.
    pub time_waiting: Duration,
    /// The bytes of the keys, gradients and states that ranks sent.
    pub received_bytes: u64,
    /// The bytes of the weights and states sent to them.
    pub sent_bytes: u64,
    /// Checkpoints written.
    pub checkpoints: u64,
    /// The times that it went back to a checkpoint for a trainer.
    pub rollbacks: u64,
    /// The times that a rank came again.
    pub reconnects: u64,
    /// Frames from ranks that failed their checks.
    pub damaged_frames: u64,
    /// Connections that ended without passing the handshake.
    pub refused_connections: u64,
}

impl ShardStatus {
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        wire::Status::decode(bytes).ok().map(Self::from_wire)
    }

    pub(crate) fn from_wire(status: wire::Status) -> Self {
        let (time, progress) = (Duration::from_micros, status.progress.unwrap_or_default());
        let shards =
            |it: wire::ShardPosition| u64::from(it.dense_shards) + u64::from(it.sparse_shards);
        Self {
            stage: match status.stage() {
                status::Stage::Loading => Stage::Loading,
                status::Stage::Vacant => Stage::Vacant,
                status::Stage::Serving => Stage::Serving,
                status::Stage::Applying => Stage::Applying,
                status::Stage::Saving => Stage::Saving,
                status::Stage::Finished => Stage::Finished,
                status::Stage::Aborted => Stage::Aborted(one_line(&status.cause)),
            },
            folder: one_line(&status.folder),
            index: status.position.map(|position| position.index),
            shards: status.position.map_or(0, shards),
            run: status.position.map(|_| status.run),
            step: status.progress.map(|progress| progress.version),
            updates: progress.updates,
            samples: progress.total_samples,
            checkpoint: status.checkpoint,
            checkpoint_time: time(status.checkpoint_time),
            waited: time(status.waited),
            step_time: time(status.step_time),
            memory: status.memory,
            rows: status.tables.iter().map(|table| (one_line(&table.name), table.rows)).collect(),
            ranks: status.ranks.iter().map(RankStatus::from_wire).collect(),
            counts: ShardCounts {
                steps: status.steps,
                time_waiting: time(status.time_waiting),
                received_bytes: status.received_bytes,
                sent_bytes: status.sent_bytes,
                checkpoints: status.checkpoints_written,
                rollbacks: status.rollbacks,
                reconnects: status.reconnects,
                damaged_frames: status.damaged_frames,
                refused_connections: status.refused_connections,
            },
        }
    }
}

impl RankStatus {
    fn from_wire(rank: &status::Rank) -> Self {
        let is_share = (0.0..=1.0).contains(&rank.last_share);
        Self {
            presence: match rank.presence() {
                status::Presence::NeverCame => Presence::NeverCame,
                status::Presence::Connected => Presence::Connected,
                status::Presence::Gone => Presence::Gone,
            },
            host: rank.host.parse().ok(),
            has_pushed: rank.has_pushed,
            lateness: Duration::from_micros(rank.lateness),
            last_share: if is_share { rank.last_share.into() } else { 0.0 },
        }
    }
}
