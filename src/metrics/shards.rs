//! A pserver's metrics. Each series has its shard's `port`, and its number once it has a job.

use std::fmt;

use outrigger_pserver::status::{Monitor, Presence, RankStatus, ShardStatus, Stage};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::{Counter, Gauge};

use super::figure::{self, Figure, Labels};

#[rustfmt::skip]
const OF_SHARD: &[Figure<ShardStatus>] = &[
    Figure(Gauge, "outrigger_shard_step", "The step that the shard takes next.",
        |it| Some(it.step? as f64)),
    Figure(Gauge, "outrigger_shard_samples", "The samples of all ranks in the steps before that one.",
        |it| it.step.map(|_| it.samples as f64)),
    Figure(Gauge, "outrigger_shard_loading", "1 while it loads a checkpoint.",
        |it| Some((it.stage == Stage::Loading).into())),
    Figure(Gauge, "outrigger_shard_finished", "1 once the job's last step is on its disk.",
        |it| Some((it.stage == Stage::Finished).into())),
    Figure(Gauge, "outrigger_shard_stall_seconds", "The time since its last step, load or checkpoint.",
        |it| Some(it.waited.as_secs_f64())),
    Figure(Gauge, "outrigger_shard_step_seconds", "The time from one step to the next, over recent steps.",
        |it| Some(it.step_time.as_secs_f64())),
    Figure(Gauge, "outrigger_shard_checkpoint_step", "The step of its newest checkpoint.",
        |it| Some(it.checkpoint? as f64)),
    Figure(Gauge, "outrigger_shard_checkpoint_seconds", "How long the last checkpoint took to write.",
        |it| Some(it.checkpoint_time.as_secs_f64())),
    Figure(Gauge, "outrigger_shard_memory_bytes", "Its tables, their indexes and its buffers.",
        |it| Some(it.memory as f64)),
    Figure(Counter, "outrigger_shard_steps", "Steps applied, replayed ones included.",
        |it| Some(it.counts.steps as f64)),
    Figure(Counter, "outrigger_shard_wait_seconds", "The time from each step's first push until it could be applied.",
        |it| Some(it.counts.time_waiting.as_secs_f64())),
    Figure(Counter, "outrigger_shard_received_bytes", "Keys, gradients and states from ranks.",
        |it| Some(it.counts.received_bytes as f64)),
    Figure(Counter, "outrigger_shard_sent_bytes", "Weights and states to ranks.",
        |it| Some(it.counts.sent_bytes as f64)),
    Figure(Counter, "outrigger_shard_checkpoints", "Checkpoints written.",
        |it| Some(it.counts.checkpoints as f64)),
    Figure(Counter, "outrigger_shard_rollbacks", "Returns to a checkpoint for a trainer.",
        |it| Some(it.counts.rollbacks as f64)),
    Figure(Counter, "outrigger_shard_reconnects", "The times that a rank came again.",
        |it| Some(it.counts.reconnects as f64)),
    Figure(Counter, "outrigger_shard_damaged_frames", "Frames from ranks that failed their checks.",
        |it| Some(it.counts.damaged_frames as f64)),
    Figure(Counter, "outrigger_shard_refused_connections", "Connections that never passed the handshake.",
        |it| Some(it.counts.refused_connections as f64)),
];

#[rustfmt::skip]
const OF_RANK: &[Figure<RankStatus>] = &[
    Figure(Gauge, "outrigger_shard_rank_connected", "1 while the rank is connected.",
        |it| Some((it.presence == Presence::Connected).into())),
    Figure(Gauge, "outrigger_shard_rank_lateness_seconds", "The time from a step's first push to the rank's, over recent steps.",
        |it| Some(it.lateness.as_secs_f64())),
];

/// With their ports.
#[derive(Debug)]
pub struct Shards(pub Vec<(u16, Monitor<ShardStatus>)>);

impl Collector for Shards {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let latest: Vec<_> = self.0.iter().map(|(port, it)| (*port, it.latest())).collect();
        let shards: Vec<_> = latest.iter().map(|(port, it)| (labels(*port, it), &**it)).collect();
        figure::encode_all(&mut encoder, OF_SHARD, &shards)?;

        let rows = shards.iter().flat_map(|(labels, status)| {
            status.rows.iter().map(|(table, rows)| (with(labels, "table", table), *rows as f64))
        });
        figure::encode(
            &mut encoder,
            Gauge,
            "outrigger_shard_rows",
            "Rows of a sparse table.",
            rows,
        )?;

        let ranks = shards.iter().flat_map(|(labels, status)| {
            status.ranks.iter().enumerate().map(|(rank, it)| (with(labels, "rank", rank), it))
        });
        figure::encode_all(&mut encoder, OF_RANK, &ranks.collect::<Vec<_>>())
    }
}

fn labels(port: u16, status: &ShardStatus) -> Labels {
    let shard = status.index.map(|index| ("shard", index.to_string()));
    shard.into_iter().chain([("port", port.to_string())]).collect()
}

fn with(labels: &Labels, name: &'static str, value: impl ToString) -> Labels {
    labels.iter().cloned().chain([(name, value.to_string())]).collect()
}
