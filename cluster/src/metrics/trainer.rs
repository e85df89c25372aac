//! A trainer's metrics. Each series has the label `rank`.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use outrigger_pserver::Client;
use outrigger_pserver::status::{ClientStatus, Monitor};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType as Kind;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::family::{self, MetricDef};

#[rustfmt::skip]
const CLIENT_METRICS: &[MetricDef<ClientStatus>] = &[
    MetricDef(Kind::Gauge, "stall_seconds", "How long the present pull or push has waited.",
        |status| Some(status.waited.as_secs_f64())),
    MetricDef(Kind::Gauge, "missing_shards", "Shards to which the trainer has no connection.",
        |status| Some(status.outages.len() as f64)),
    MetricDef(Kind::Gauge, "checkpoint_step", "The newest checkpoint that the trainer knows to be on every shard.",
        |status| Some(status.checkpoint? as f64)),
    MetricDef(Kind::Gauge, "replay_bytes", "Past pushes that the trainer holds for a replay.",
        |status| Some(status.replay_bytes as f64)),
    MetricDef(Kind::Counter, "wait_seconds", "Time spent waiting for shards, and so for other ranks.",
        |status| Some(status.time_waiting.as_secs_f64())),
    MetricDef(Kind::Counter, "sent_bytes", "Keys, gradients and states to shards.",
        |status| Some(status.sent_bytes as f64)),
    MetricDef(Kind::Counter, "received_bytes", "Weights and states from shards.",
        |status| Some(status.received_bytes as f64)),
    MetricDef(Kind::Counter, "reconnects", "Connections after the first, over all shards.",
        |status| Some(status.stats.reconnects as f64)),
    MetricDef(Kind::Counter, "damaged_frames", "Frames that failed their checks, in either direction.",
        |status| Some(status.stats.damaged_frames as f64)),
    MetricDef(Kind::Counter, "replayed_steps", "Steps sent again, over all shards.",
        |status| Some(status.stats.replayed_steps as f64)),
    MetricDef(Kind::Counter, "lost_seconds", "The time from each lost connection until training got as far again.",
        |status| Some(status.stats.time_lost.as_secs_f64())),
    MetricDef(Kind::Counter, "restarts", "The times that the trainer started over from a checkpoint.",
        |status| Some(status.stats.restarts as f64)),
    MetricDef(Kind::Counter, "shard_restarts", "The times that a shard came back as a new process.",
        |status| Some(status.stats.shard_restarts as f64)),
];

type FloatGauge = Gauge<f64, AtomicU64>;

/// The metrics that the training loop updates: its step, loss and test results.
pub struct TrainerMetrics {
    step: FloatGauge,
    pass: FloatGauge,
    loss: FloatGauge,
    resumed: FloatGauge,
    steps: Counter,
    samples: Counter,
    total_loss: Counter<f64, AtomicU64>,
    step_seconds: Histogram,
    test: Family<[(&'static str, &'static str); 1], FloatGauge>,
    /// When the last step was pushed. `None` after a test, whose time belongs to no step.
    last_step: Option<Instant>,
}

impl TrainerMetrics {
    pub(super) fn register(registry: &mut Registry, client: &Client, steps: u64) -> Self {
        let rank = ("rank".into(), client.rank().to_string().into());
        let registry =
            registry.sub_registry_with_prefix("outrigger_trainer").sub_registry_with_label(rank);
        registry.register_collector(Box::new(ClientCollector(client.monitor())));
        registry.register("last_step", "The step with which the job ends", ConstGauge::new(steps));
        // From 100 µs to 105 s.
        let times = Histogram::new(exponential_buckets(1e-4, 2.0, 21));
        Self {
            step: add(
                registry,
                "step",
                "The step that the trainer has pushed last",
                FloatGauge::default(),
            ),
            pass: add(registry, "pass", "The pass of the last step, from 1", FloatGauge::default()),
            loss: add(
                registry,
                "loss",
                "The mean loss of the trainer's samples in the last step",
                FloatGauge::default(),
            ),
            resumed: add(
                registry,
                "resumed",
                "1 if this process took over from another",
                FloatGauge::default(),
            ),
            steps: add(registry, "steps", "Steps pushed", Counter::default()),
            samples: add(
                registry,
                "samples",
                "The trainer's samples in the steps pushed",
                Counter::default(),
            ),
            total_loss: add(
                registry,
                "sample_loss",
                "The sum of the losses of the trainer's samples",
                Counter::default(),
            ),
            step_seconds: add(
                registry,
                "step_seconds",
                "The time from one push to the next",
                times,
            ),
            test: add(registry, "test", "Rank 0's results at its last test", Family::default()),
            last_step: None,
        }
    }

    /// Notes that this process took over from an earlier one of the same rank.
    pub fn record_resume(&mut self) {
        self.resumed.set(1.0);
    }

    /// Records a test's results by name. A result that the model's loss does not have is `None`.
    pub fn record_test(&mut self, results: &[(&'static str, Option<f64>)]) {
        self.last_step = None;
        for &(name, value) in results {
            if let Some(value) = value {
                self.test.get_or_create(&[("figure", name)]).set(value);
            }
        }
    }

    /// Records a pushed step. `loss` is the sum over its `samples`.
    pub fn record_step(&mut self, pass: u64, step: u64, samples: u64, loss: f64) {
        let now = Instant::now();
        if let Some(before) = self.last_step.replace(now) {
            self.step_seconds.observe((now - before).as_secs_f64());
        }
        self.step.set(step as f64);
        self.pass.set(pass as f64);
        self.loss.set(loss / samples as f64);
        self.steps.inc();
        self.samples.inc_by(samples);
        // A counter never falls, and one NaN would stay in it forever.
        self.total_loss.inc_by(if loss.is_finite() { loss.max(0.0) } else { 0.0 });
    }
}

/// Registers `metric`, and returns a handle with which to update it.
fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

/// Reads the latest status of a trainer's client at each scrape.
#[derive(Debug)]
struct ClientCollector(Monitor<ClientStatus>);

impl Collector for ClientCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let status = self.0.latest();
        family::encode_all(&mut encoder, CLIENT_METRICS, &[(Vec::new(), &*status)])?;
        let outages = status.outages.iter();
        let outages =
            outages.map(|(shard, time)| (vec![("shard", shard.to_string())], time.as_secs_f64()));
        let help =
            "How long the trainer has had no connection to this shard. Absent while connected.";
        family::encode(&mut encoder, Kind::Gauge, "outage_seconds", help, outages)
    }
}
