//! The server's metrics for Prometheus.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use hyper::StatusCode;
use outrigger_cluster::metrics::process_registry;
use outrigger_trainer::Unseen;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Counters<Label> = Family<[(&'static str, Label); 1], Counter>;

/// The registry, and a handle on each of the server's own metrics in it.
pub struct Metrics {
    pub registry: Registry,
    requests: Counters<u16>,
    pub request_seconds: Histogram,
    pub records: Counter,
    pub queued: Gauge,
    pub connections: Gauge,
    values: Counters<String>,
    unseen_values: Counters<String>,
}

/// The metrics of a server that follows a job.
#[derive(Default)]
pub struct FollowMetrics {
    step: ServedStep,
    bytes_read: Counter,
    failing: Gauge,
}

/// The step that is served, and since when. It has no series before the first checkpoint.
#[derive(Clone, Debug, Default)]
struct ServedStep(Arc<Mutex<Option<(u64, Instant)>>>);

/// Carries one scorer's counts of unseen values over to the metrics.
pub struct UnseenReporter {
    /// For each column, the counters of its values and of its unseen values.
    counters: Vec<[Counter; 2]>,
    reported: Vec<Unseen>,
}

impl Metrics {
    pub fn new() -> Self {
        let mut metrics = Self {
            registry: process_registry(),
            requests: Family::default(),
            // From 0.1 ms to 13 s.
            request_seconds: Histogram::new(exponential_buckets(1e-4, 2.0, 18)),
            records: Counter::default(),
            queued: Gauge::default(),
            connections: Gauge::default(),
            values: Family::default(),
            unseen_values: Family::default(),
        };
        let registry = metrics.registry.sub_registry_with_prefix("outrigger_serve");
        registry.register("requests", "Requests for scores, by status", metrics.requests.clone());
        let help = "The time from a request's headers to its scores";
        registry.register("request_seconds", help, metrics.request_seconds.clone());
        registry.register("records", "Records scored", metrics.records.clone());
        let help = "Requests that wait for a scoring thread";
        registry.register("queued_requests", help, metrics.queued.clone());
        registry.register("connections", "Open connections", metrics.connections.clone());
        let help = "Values of a categorical column, without the missing ones";
        registry.register("values", help, metrics.values.clone());
        let help = "Values of a categorical column that training never saw";
        registry.register("unseen_values", help, metrics.unseen_values.clone());
        // A series must exist before its first event for Prometheus to see that event's increase.
        for code in [200, 400, 401, 408, 413, 500, 503] {
            drop(metrics.requests.get_or_create(&[("code", code)]));
        }
        metrics
    }

    /// Adds the metrics about following a job.
    pub fn add_follower(&mut self) -> FollowMetrics {
        let metrics = FollowMetrics::default();
        let registry = self.registry.sub_registry_with_prefix("outrigger_serve");
        registry.register_collector(Box::new(metrics.step.clone()));
        let help = "The size of the checkpoints' files that have been loaded";
        registry.register("loaded_bytes", help, metrics.bytes_read.clone());
        let help = "1 while the job's checkpoints cannot be loaded";
        registry.register("load_failing", help, metrics.failing.clone());
        metrics
    }

    /// The counter of the requests for scores that ended with `status`.
    pub fn requests(&self, status: StatusCode) -> Counter {
        self.requests.get_or_create(&[("code", status.as_u16())]).clone()
    }

    /// Starts to report for a scorer whose counts are `counts`.
    pub fn unseen_reporter(&self, counts: Vec<Unseen>) -> UnseenReporter {
        let counters = |count: &Unseen| {
            let labels = [("column", count.column.clone())];
            [&self.values, &self.unseen_values].map(|family| family.get_or_create(&labels).clone())
        };
        UnseenReporter { counters: counts.iter().map(counters).collect(), reported: counts }
    }
}

impl FollowMetrics {
    pub fn loaded(&self, step: u64, bytes_read: u64) {
        self.bytes_read.inc_by(bytes_read);
        let mut served = self.step.0.lock().unwrap_or_else(PoisonError::into_inner);
        if served.is_none_or(|(served, _)| served != step) {
            *served = Some((step, Instant::now()));
        }
    }

    pub fn set_failing(&self, is_failing: bool) {
        self.failing.set(is_failing.into());
    }
}

impl Collector for ServedStep {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let served = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some((step, since)) = served else { return Ok(()) };
        let help = "The step of training from which new requests are answered";
        let series = encoder.encode_descriptor("step", help, None, MetricType::Gauge)?;
        ConstGauge::new(step as i64).encode(series)?;
        let help = "The time since the server loaded that step";
        let series =
            encoder.encode_descriptor("step_age_seconds", help, None, MetricType::Gauge)?;
        ConstGauge::new(since.elapsed().as_secs_f64()).encode(series)
    }
}

impl UnseenReporter {
    /// Adds what the scorer has counted since the last call.
    pub fn report(&mut self, counts: Vec<Unseen>) {
        for (([values, unseen], before), now) in
            self.counters.iter().zip(&self.reported).zip(&counts)
        {
            values.inc_by(now.values - before.values);
            unseen.inc_by(now.unseen - before.unseen);
        }
        self.reported = counts;
    }

    /// Leaves out what the scorer has counted since the last call.
    pub fn skip(&mut self, counts: Vec<Unseen>) {
        self.reported = counts;
    }
}
