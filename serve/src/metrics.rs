//! The server's metrics for Prometheus.

use hyper::StatusCode;
use outrigger_cluster::metrics::process_registry;
use outrigger_trainer::Unseen;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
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
