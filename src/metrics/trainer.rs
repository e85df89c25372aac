//! A trainer's metrics. Each series has its `rank`.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use outrigger_pserver::Client;
use outrigger_pserver::status::{ClientStatus, Monitor};
use outrigger_trainer::{Event, Progress, Recovery};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType as Kind;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::figure::{self, Figure};

#[rustfmt::skip]
const OF_CLIENT: &[Figure<ClientStatus>] = &[
    Figure(Kind::Gauge, "stall_seconds", "How long its present pull or push has waited.",
        |it| Some(it.waited.as_secs_f64())),
    Figure(Kind::Gauge, "missing_shards", "Shards to which it has no connection.",
        |it| Some(it.outages.len() as f64)),
    Figure(Kind::Gauge, "checkpoint_step", "The newest checkpoint that it knows to be on every shard.",
        |it| Some(it.checkpoint? as f64)),
    Figure(Kind::Gauge, "replay_bytes", "Past pushes that it holds for a replay.",
        |it| Some(it.replay_bytes as f64)),
    Figure(Kind::Counter, "wait_seconds", "Time spent waiting for shards, and so for other ranks.",
        |it| Some(it.time_waiting.as_secs_f64())),
    Figure(Kind::Counter, "sent_bytes", "Keys, gradients and states to shards.",
        |it| Some(it.sent_bytes as f64)),
    Figure(Kind::Counter, "received_bytes", "Weights and states from shards.",
        |it| Some(it.received_bytes as f64)),
    Figure(Kind::Counter, "reconnects", "Connections after the first, over all shards.",
        |it| Some(it.stats.reconnects as f64)),
    Figure(Kind::Counter, "damaged_frames", "Frames that failed their checks, in either direction.",
        |it| Some(it.stats.damaged_frames as f64)),
    Figure(Kind::Counter, "replayed_steps", "Steps sent again, over all shards.",
        |it| Some(it.stats.replayed_steps as f64)),
    Figure(Kind::Counter, "lost_seconds", "The time from each lost connection until training got as far again.",
        |it| Some(it.stats.time_lost.as_secs_f64())),
    Figure(Kind::Counter, "restarts", "The times that it started over from a checkpoint.",
        |it| Some(it.stats.restarts as f64)),
    Figure(Kind::Counter, "shard_restarts", "The times that a shard came back as a new process.",
        |it| Some(it.stats.shard_restarts as f64)),
];

type Level = Gauge<f64, AtomicU64>;

/// Keeps the figures of training itself.
pub struct Training {
    step: Level,
    pass: Level,
    loss: Level,
    resumed: Level,
    steps: Counter,
    samples: Counter,
    total_loss: Counter<f64, AtomicU64>,
    step_seconds: Histogram,
    test: Family<[(&'static str, &'static str); 1], Level>,
    /// `None` if more than a step has happened since.
    last_step: Option<Instant>,
}

impl Training {
    pub(super) fn register(registry: &mut Registry, client: &Client, steps: u64) -> Self {
        let rank = ("rank".into(), client.rank().to_string().into());
        let it =
            registry.sub_registry_with_prefix("outrigger_trainer").sub_registry_with_label(rank);
        it.register_collector(Box::new(Connections(client.monitor())));
        it.register("last_step", "The step with which the job ends", ConstGauge::new(steps));
        // From 100 µs to 105 s.
        let times = Histogram::new(exponential_buckets(1e-4, 2.0, 21));
        Self {
            step: add(it, "step", "The step that it has pushed last", Level::default()),
            pass: add(it, "pass", "That step's pass, from 1", Level::default()),
            loss: add(it, "loss", "The mean loss of its samples in that step", Level::default()),
            resumed: add(
                it,
                "resumed",
                "1 if this process took over from another",
                Level::default(),
            ),
            steps: add(it, "steps", "Steps pushed", Counter::default()),
            samples: add(it, "samples", "Its samples in those steps", Counter::default()),
            total_loss: add(
                it,
                "sample_loss",
                "The sum of those samples' losses",
                Counter::default(),
            ),
            step_seconds: add(it, "step_seconds", "The time from one push to the next", times),
            test: add(it, "test", "Rank 0's figures at its last test", Family::default()),
            last_step: None,
        }
    }

    pub fn record(&mut self, event: Event) {
        match event {
            Event::Step(progress) => self.record_step(progress),
            Event::Recovered { cause: Recovery::TrainerRestarted, .. } => {
                self.resumed.set(1.0);
            }
            Event::Tested { metrics, .. } => {
                self.last_step = None;
                for (name, value) in [
                    ("auc", metrics.auc),
                    ("log_loss", metrics.log_loss),
                    ("accuracy", metrics.accuracy),
                    ("mean_squared_error", metrics.mean_squared_error),
                ] {
                    value.map(|value| self.test.get_or_create(&[("figure", name)]).set(value));
                }
            }
            _ => {}
        }
    }

    fn record_step(&mut self, Progress { pass, step, samples, loss, .. }: Progress) {
        let now = Instant::now();
        if let Some(before) = self.last_step.replace(now) {
            self.step_seconds.observe((now - before).as_secs_f64());
        }
        self.step.set(step as f64);
        self.pass.set(pass as f64);
        self.loss.set(loss / samples as f64);
        self.steps.inc();
        self.samples.inc_by(samples);
        // A counter never falls, and one NaN would stay for good.
        self.total_loss.inc_by(if loss.is_finite() { loss.max(0.0) } else { 0.0 });
    }
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

#[derive(Debug)]
struct Connections(Monitor<ClientStatus>);

impl Collector for Connections {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let status = self.0.latest();
        figure::encode_all(&mut encoder, OF_CLIENT, &[(Vec::new(), &*status)])?;
        let outages = status.outages.iter();
        let outages =
            outages.map(|(shard, time)| (vec![("shard", shard.to_string())], time.as_secs_f64()));
        let help = "How long it has had no connection to this shard. Absent while it has one.";
        figure::encode(&mut encoder, Kind::Gauge, "outage_seconds", help, outages)
    }
}
