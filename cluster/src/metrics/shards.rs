//! A pserver's metrics. Each series has the label `port`, and also `shard` once the shard has a job.

use std::fmt;

use outrigger_pserver::Pserver;
use outrigger_pserver::status::{Monitor, Presence, RankStatus, ShardStatus, Stage};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::{Counter, Gauge};

use super::family::{self, Labels, MetricDef};

#[rustfmt::skip]
const SHARD_METRICS: &[MetricDef<ShardStatus>] = &[
    MetricDef(Gauge, "outrigger_shard_step", "The step that the shard takes next.",
        |status| Some(status.step? as f64)),
    MetricDef(Gauge, "outrigger_shard_samples", "The samples of all ranks in the steps that the shard has taken.",
        |status| status.step.map(|_| status.samples as f64)),
    MetricDef(Gauge, "outrigger_shard_loading", "1 while the shard loads a checkpoint.",
        |status| Some((status.stage == Stage::Loading).into())),
    MetricDef(Gauge, "outrigger_shard_finished", "1 once the job's last step is on the shard's disk.",
        |status| Some((status.stage == Stage::Finished).into())),
    MetricDef(Gauge, "outrigger_shard_stall_seconds", "The time since the shard's last step, load or checkpoint.",
        |status| Some(status.waited.as_secs_f64())),
    MetricDef(Gauge, "outrigger_shard_step_seconds", "The time from one step to the next, over recent steps.",
        |status| Some(status.step_time.as_secs_f64())),
    MetricDef(Gauge, "outrigger_shard_checkpoint_step", "The step of the shard's newest checkpoint.",
        |status| Some(status.checkpoint? as f64)),
    MetricDef(Gauge, "outrigger_shard_checkpoint_seconds", "How long the last checkpoint took to write.",
        |status| Some(status.checkpoint_time.as_secs_f64())),
    MetricDef(Gauge, "outrigger_shard_copy_complete", "1 while another pserver has all of the shard's checkpoints.",
        |status| status.holder.as_ref().map(|_| status.is_copy_complete.into())),
    MetricDef(Gauge, "outrigger_shard_damaged_files", "Files that are known to be damaged, and have not been replaced yet.",
        |status| Some(status.damaged_files as f64)),
    MetricDef(Counter, "outrigger_shard_repaired_files", "Files that were repaired from parity or from the second copy.",
        |status| Some(status.counts.repaired_files as f64)),
    MetricDef(Gauge, "outrigger_shard_uploaded_step", "The step of the shard's newest checkpoint in the object store.",
        |status| Some(status.uploads?.step? as f64)),
    MetricDef(Gauge, "outrigger_shard_upload_lag_steps", "How many steps the object store is behind the shard.",
        |status| Some(status.step?.saturating_sub(status.uploads?.step?) as f64)),
    MetricDef(Gauge, "outrigger_shard_upload_seconds", "For how long an upload has been running, or 0.",
        |status| Some(status.uploads?.running_time.as_secs_f64())),
    MetricDef(Counter, "outrigger_shard_upload_failures", "Attempts to upload a checkpoint that failed.",
        |status| Some(status.uploads?.failures as f64)),
    MetricDef(Gauge, "outrigger_shard_memory_bytes", "The memory of the shard's tables, indexes and buffers.",
        |status| Some(status.memory as f64)),
    MetricDef(Counter, "outrigger_shard_steps", "Steps applied, replayed ones included.",
        |status| Some(status.counts.steps as f64)),
    MetricDef(Counter, "outrigger_shard_wait_seconds", "The time from each step's first push until the step could be applied.",
        |status| Some(status.counts.time_waiting.as_secs_f64())),
    MetricDef(Counter, "outrigger_shard_received_bytes", "Keys, gradients and states from ranks.",
        |status| Some(status.counts.received_bytes as f64)),
    MetricDef(Counter, "outrigger_shard_sent_bytes", "Weights and states to ranks.",
        |status| Some(status.counts.sent_bytes as f64)),
    MetricDef(Counter, "outrigger_shard_checkpoints", "Checkpoints written.",
        |status| Some(status.counts.checkpoints as f64)),
    MetricDef(Counter, "outrigger_shard_rollbacks", "The times that the shard went back to a checkpoint for a trainer.",
        |status| Some(status.counts.rollbacks as f64)),
    MetricDef(Counter, "outrigger_shard_reconnects", "The times that a rank connected again.",
        |status| Some(status.counts.reconnects as f64)),
    MetricDef(Counter, "outrigger_shard_damaged_frames", "Frames from ranks that failed their checks.",
        |status| Some(status.counts.damaged_frames as f64)),
    MetricDef(Counter, "outrigger_shard_refused_connections", "Connections that never passed the handshake.",
        |status| Some(status.counts.refused_connections as f64)),
];

#[rustfmt::skip]
const RANK_METRICS: &[MetricDef<RankStatus>] = &[
    MetricDef(Gauge, "outrigger_shard_rank_connected", "1 while the rank is connected.",
        |status| Some((status.presence == Presence::Connected).into())),
    MetricDef(Gauge, "outrigger_shard_rank_lateness_seconds", "The time from a step's first push to the rank's, over recent steps.",
        |status| Some(status.lateness.as_secs_f64())),
];

/// Reads the latest status of each of a pserver's shards at each scrape.
#[derive(Debug)]
pub struct ShardCollector {
    /// Each shard's port, and the monitor of its status.
    shards: Vec<(u16, Monitor<ShardStatus>)>,
}

impl ShardCollector {
    pub fn new(pserver: &mut Pserver) -> Self {
        let ports = pserver.addresses().into_iter().map(|address| address.port());
        Self { shards: ports.zip(pserver.monitors()).collect() }
    }
}

impl Collector for ShardCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let latest: Vec<_> =
            self.shards.iter().map(|(port, monitor)| (*port, monitor.latest())).collect();
        let shards: Vec<_> =
            latest.iter().map(|(port, status)| (labels(*port, status), &**status)).collect();
        family::encode_all(&mut encoder, SHARD_METRICS, &shards)?;

        let rows = shards.iter().flat_map(|(labels, status)| {
            status
                .rows
                .iter()
                .map(|(table, rows)| (with_label(labels, "table", table), *rows as f64))
        });
        family::encode(
            &mut encoder,
            Gauge,
            "outrigger_shard_rows",
            "Rows of a sparse table.",
            rows,
        )?;

        let ranks = shards.iter().flat_map(|(labels, status)| {
            status
                .ranks
                .iter()
                .enumerate()
                .map(|(rank, status)| (with_label(labels, "rank", rank), status))
        });
        family::encode_all(&mut encoder, RANK_METRICS, &ranks.collect::<Vec<_>>())
    }
}

fn labels(port: u16, status: &ShardStatus) -> Labels {
    let shard = status.index.map(|index| ("shard", index.to_string()));
    shard.into_iter().chain([("port", port.to_string())]).collect()
}

fn with_label(labels: &Labels, name: &'static str, value: impl ToString) -> Labels {
    labels.iter().cloned().chain([(name, value.to_string())]).collect()
}
