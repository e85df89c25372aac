//! The status of a shard.

use std::net::IpAddr;
use std::time::Duration;

use prost::Message as _;

use crate::wire::{self, one_line, status};

/// A snapshot of a shard's progress, ranks and counters. Its strings hold no control characters.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ShardStatus {
    /// What the shard is doing.
    pub stage: Stage,
    /// The folder of the shard's checkpoints.
    pub folder: String,
    /// The shard's index in its job, once it has a job.
    pub index: Option<u32>,
    /// How many shards the job has.
    pub shards: u64,
    /// The id of the run that the shard is part of.
    pub run: Option<u64>,
    /// The step that the shard takes next. It is `None` with no job, and during a load.
    pub step: Option<u64>,
    /// The earlier steps that ran an optimizer.
    pub updates: u64,
    /// The samples that all ranks have pushed in the earlier steps.
    pub samples: u64,
    /// The step of the shard's newest checkpoint.
    pub checkpoint: Option<u64>,
    /// How long the latest checkpoint took to write.
    pub checkpoint_time: Duration,
    /// The address of the shard that holds this shard's second copy, if there is one.
    pub holder: Option<String>,
    /// Whether that holder has every checkpoint, so that the job would survive the loss of this disk.
    pub is_copy_complete: bool,
    /// The files in the shard's folder that are known to be damaged, and have not been replaced yet.
    pub damaged_files: u64,
    /// How far the shard's uploads have come, if its job has an object store.
    pub uploads: Option<UploadStatus>,
    /// The time since the shard's last step, load or checkpoint.
    pub waited: Duration,
    /// The time from one step to the next, over recent steps.
    pub step_time: Duration,
    /// The bytes of the shard's tables, indexes and buffers.
    pub memory: u64,
    /// The name of each sparse table, and its number of rows on this shard.
    pub rows: Vec<(String, u64)>,
    /// The status of each rank, in rank order.
    pub ranks: Vec<RankStatus>,
    /// What the shard has done since its process started.
    pub counts: ShardCounts,
}

/// The uploads of a shard's checkpoints to its job's object store.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct UploadStatus {
    /// The step of the newest checkpoint that the shard's process has found or put in the store.
    pub step: Option<u64>,
    /// For how long an upload has been running. It is zero between uploads.
    pub running_time: Duration,
    /// The attempts to upload that have failed since the process started.
    pub failures: u64,
}

/// What a shard is doing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// The shard reads a checkpoint, or makes the initial weights.
    #[default]
    Loading,
    /// No trainer has brought the shard a job.
    Vacant,
    /// The shard answers pulls, and waits for pushes.
    Serving,
    /// The shard applies a step, or sorts a table that is being saved.
    Applying,
    /// Ranks wait for the checkpoint that the shard is writing, or for the upload of its last one.
    Saving,
    /// The job's last step is on the shard's disk.
    Finished,
    /// The job has failed, for this cause.
    Aborted(String),
}

/// A rank, as one shard sees it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RankStatus {
    /// Whether the rank is connected.
    pub presence: Presence,
    /// Where the rank's last connection came from.
    pub host: Option<IpAddr>,
    /// Whether the rank has pushed the present step.
    pub has_pushed: bool,
    /// The time from a step's first push to this rank's, over recent steps.
    pub lateness: Duration,
    /// The share of recent steps in which this rank's push came last.
    pub last_share: f64,
}

/// Whether a rank is connected to a shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Presence {
    /// The rank has not joined since the shard's process started.
    #[default]
    NeverCame,
    /// The rank is connected now.
    Connected,
    /// The rank was connected earlier, and is not now.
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
    /// The bytes of the weights and states sent to the ranks.
    pub sent_bytes: u64,
    /// Checkpoints written.
    pub checkpoints: u64,
    /// The times that the shard rolled back to a checkpoint for a trainer.
    pub rollbacks: u64,
    /// The times that a rank connected again.
    pub reconnects: u64,
    /// Frames from ranks that failed their checks.
    pub damaged_frames: u64,
    /// Connections that ended without passing the handshake.
    pub refused_connections: u64,
    /// Files that were repaired from parity or from the second copy.
    pub repaired_files: u64,
}

impl ShardStatus {
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        wire::Status::decode(bytes).ok().map(Self::from_wire)
    }

    pub(crate) fn from_wire(status: wire::Status) -> Self {
        let (time, progress) = (Duration::from_micros, status.progress.unwrap_or_default());
        let shards = |position: wire::ShardPosition| {
            u64::from(position.dense_shards) + u64::from(position.sparse_shards)
        };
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
            holder: (!status.holder.is_empty()).then(|| one_line(&status.holder)),
            is_copy_complete: status.is_copy_complete,
            damaged_files: status.damaged_files,
            uploads: status.uploads.map(|uploads| UploadStatus {
                step: uploads.stored,
                running_time: time(uploads.running_time),
                failures: uploads.failed_attempts,
            }),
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
                repaired_files: status.repaired_files,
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
