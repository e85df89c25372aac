//! The metrics that Prometheus expects of every process.

use std::time::SystemTime;
use std::{fmt, fs};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::{Counter, Gauge};
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};

use super::family::{self, MetricDef};

#[rustfmt::skip]
const METRICS: &[MetricDef<ProcessCollector>] = &[
    MetricDef(Gauge, "process_start_time_seconds", "When the process started, since the epoch. Each change is a restart.",
        |process| Some(process.start.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs_f64())),
    MetricDef(Counter, "process_cpu_seconds", "Processor time, spinning included.", |_| cpu_seconds()),
    MetricDef(Gauge, "process_resident_memory_bytes", "Resident memory.", |_| resident_bytes()),
    MetricDef(Gauge, "process_open_fds", "Open files and sockets.",
        |_| Some(fs::read_dir("/proc/self/fd").ok()?.count() as f64)),
    MetricDef(Gauge, "process_max_fds", "The limit on open files and sockets.",
        |_| Some(getrlimit(Resource::Nofile).current? as f64)),
];

/// Reads the `process_*` metrics from the system at each scrape.
#[derive(Debug)]
pub struct ProcessCollector {
    start: SystemTime,
}

impl ProcessCollector {
    pub fn new() -> Self {
        Self { start: SystemTime::now() }
    }
}

impl Collector for ProcessCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        family::encode_all(&mut encoder, METRICS, &[(Vec::new(), self)])
    }
}

fn cpu_seconds() -> Option<f64> {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    Some(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}

fn resident_bytes() -> Option<f64> {
    let sizes = fs::read_to_string("/proc/self/statm").ok()?;
    let pages: f64 = sizes.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as f64)
}
