//! Sums samples in two ways: for each link over the whole soak, and over all links for each
//! interval.

use std::mem;

use super::health::{HealthCriteria, LinkResult};
use super::history::{Interval, LinkEvent, Totals};
use crate::histogram::DurationHistogram;
use crate::protocol::{LinkSample, SoakCounts};
use crate::{Percentiles, ResourceUsage};

/// The most events in one interval. Further events are left out, but still counted.
const MAX_EVENTS: usize = 256;

/// Sums the samples of all hosts into intervals and per-link totals.
pub struct Aggregator {
    /// The links, indexed by the dialling host and then by its peer.
    links: Vec<Vec<LinkStats>>,
    /// The round trips of all links over the whole soak.
    round_trips: DurationHistogram,
    current: IntervalStats,
    /// When the current interval began, in seconds since the start of the soak.
    interval_start: f64,
}

/// The sums of one link over the whole soak, and the link's latest state.
struct LinkStats {
    from: String,
    to: String,
    counts: SoakCounts,
    round_trips: DurationHistogram,
    /// Why the link has no connection now, if it has none.
    outage: Option<String>,
    server_usage: ResourceUsage,
}

/// The sums of all links over the current interval.
struct IntervalStats {
    counts: SoakCounts,
    round_trips: DurationHistogram,
    events: Vec<LinkEvent>,
}

impl IntervalStats {
    fn new() -> Self {
        Self {
            counts: SoakCounts::default(),
            round_trips: DurationHistogram::coarse(),
            events: Vec::new(),
        }
    }
}

impl Aggregator {
    /// Takes each host's name and peers.
    pub fn new<'a>(hosts: impl Iterator<Item = (&'a str, impl Iterator<Item = String>)>) -> Self {
        let link = |from: &str, to| LinkStats {
            from: from.into(),
            to,
            counts: SoakCounts::default(),
            round_trips: DurationHistogram::coarse(),
            outage: None,
            server_usage: ResourceUsage::default(),
        };
        let links = hosts.map(|(from, peers)| peers.map(|to| link(from, to)).collect()).collect();
        Self {
            links,
            round_trips: DurationHistogram::coarse(),
            current: IntervalStats::new(),
            interval_start: 0.0,
        }
    }

    pub fn add(&mut self, host: usize, samples: Vec<LinkSample>) {
        for (link, sample) in self.links[host].iter_mut().zip(samples) {
            link.counts.add(&sample.counts);
            self.current.counts.add(&sample.counts);
            for times in
                [&mut link.round_trips, &mut self.current.round_trips, &mut self.round_trips]
            {
                times.add(&sample.round_trips);
            }
            link.outage = sample.outage;
            link.server_usage = sample.usage;
            let events_left = MAX_EVENTS - self.current.events.len();
            for (seconds, kind, text) in sample.events.into_iter().take(events_left) {
                let (from, to) = (link.from.clone(), link.to.clone());
                self.current.events.push(LinkEvent { seconds, kind, from, to, text });
            }
        }
    }

    /// Ends the current interval at `seconds` since the start, and returns it.
    pub fn close_interval(&mut self, seconds: f64) -> Interval {
        let IntervalStats { counts, round_trips, mut events } =
            mem::replace(&mut self.current, IntervalStats::new());
        events.sort_by(|first, second| first.seconds.total_cmp(&second.seconds));
        let Percentiles { p50_us, p99_us, max_us, .. } = round_trips.percentiles();
        Interval {
            start: mem::replace(&mut self.interval_start, seconds),
            end: seconds,
            counts,
            p50_us,
            p99_us,
            max_us,
            near: ResourceUsage::now(),
            far: self
                .links
                .iter()
                .flatten()
                .fold(ResourceUsage::default(), |highest, link| highest.max(link.server_usage)),
            events,
        }
    }

    /// Judges every link as of the end of the last interval. `why_untested` takes a host's index, and
    /// says why that host's samples are missing, if they are.
    pub fn totals(&self, max_loss: f64, why_untested: impl Fn(usize) -> Option<String>) -> Totals {
        let seconds = self.interval_start;
        let mut bytes: Vec<_> = self.links.iter().flatten().map(|link| link.counts.bytes).collect();
        bytes.sort_unstable();
        let criteria = HealthCriteria { max_loss, seconds, median_bytes: bytes[bytes.len() / 2] };
        let mut links = Vec::new();
        for (host, host_links) in self.links.iter().enumerate() {
            let untested = why_untested(host);
            links.extend(host_links.iter().map(|link| link.result(&criteria, untested.as_deref())));
        }
        Totals { seconds, round_trip: self.round_trips.percentiles_with_curve(), links }
    }
}

impl LinkStats {
    fn result(&self, criteria: &HealthCriteria, untested: Option<&str>) -> LinkResult {
        let Self { from, to, counts, outage, .. } = self;
        let (health, symptoms) = criteria.judge(counts, [from, to], outage.as_deref(), untested);
        let Percentiles { p50_us, p99_us, max_us, .. } = self.round_trips.percentiles();
        LinkResult {
            from: from.clone(),
            to: to.clone(),
            health,
            symptoms,
            bytes_per_second: counts.bytes as f64 / criteria.seconds,
            p50_us,
            p99_us,
            max_us,
            counts: *counts,
        }
    }
}
