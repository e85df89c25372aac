//! Keeps a soak's timeline and events in constant memory, and builds the soak's result from them.

use serde::{Deserialize, Serialize};

use super::health::{Health, LinkResult};
use super::suspects::{Suspect, suspects};
use crate::protocol::{LinkEventKind, SoakCounts};
use crate::{Percentiles, ResourceUsage};

/// When the timeline reaches this length, neighbouring entries merge in pairs. Must be even.
const MAX_INTERVALS: usize = 360;
/// A soak's result keeps this many events, the earliest ones.
const MAX_EVENTS: usize = 1000;

/// Something that happened on one link during a soak, such as a stall or a lost connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "`from` dialled `to`")]
pub struct LinkEvent {
    /// The time since the start of the soak.
    pub seconds: f64,
    pub kind: LinkEventKind,
    pub from: String,
    pub to: String,
    pub text: String,
}

/// The counts and round-trip times of all links over one period of a soak. When intervals merge,
/// the result has the highest times and resource usage of its parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "`start` and `end` are seconds, and the times are round trips")]
pub struct Interval {
    pub start: f64,
    pub end: f64,
    #[serde(flatten)]
    pub counts: SoakCounts,
    pub p50_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
    /// The resource usage of the process that coordinates the soak.
    pub near: ResourceUsage,
    /// The highest resource usage of any server.
    pub far: ResourceUsage,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<LinkEvent>,
}

/// Why a soak ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EndReason {
    /// The planned duration passed.
    Finished,
    /// A signal or a [`Stopper`](crate::Stopper) stopped the soak.
    Interrupted,
    /// Every probe gave up on its peer.
    Abandoned,
    /// The log has no end record: the soak was killed, or is still running.
    Unfinished,
}

/// The result of a whole soak: its verdict, its totals, each link's figures and the timeline.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the types say it")]
pub struct SoakResult {
    /// The worst link's health.
    pub verdict: Health,
    pub suspects: Vec<Suspect>,
    pub ending: EndReason,
    pub seconds: f64,
    #[serde(flatten)]
    pub counts: SoakCounts,
    /// TCP's retransmissions in both directions. `None` over RDMA.
    pub retransmissions: Option<u64>,
    /// The rate in one direction, summed over all links.
    pub bytes_per_second: f64,
    /// The round-trip times under load, over all message sizes.
    pub round_trip: Percentiles,
    pub links: Vec<LinkResult>,
    /// At most 360 intervals.
    pub timeline: Vec<Interval>,
    /// The first thousand events.
    pub events: Vec<LinkEvent>,
}

/// The cumulative results of all links, from the start of the soak until `seconds`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub seconds: f64,
    pub round_trip: Percentiles,
    pub links: Vec<LinkResult>,
}

/// A soak's intervals and events so far, thinned out to fit a fixed amount of memory.
#[derive(Default)]
pub struct History {
    timeline: Vec<Interval>,
    /// How often the timeline has been merged. Each entry covers 2 to the power of this many
    /// intervals.
    halvings: u32,
    /// The number of intervals added so far.
    added: u64,
    events: Vec<LinkEvent>,
}

impl Interval {
    /// The rate in one direction, summed over all links.
    pub fn bytes_per_second(&self) -> f64 {
        self.counts.bytes as f64 / (self.end - self.start).max(1e-9)
    }

    /// Merges the following interval into this one.
    fn absorb(&mut self, next: &Self) {
        self.end = next.end;
        self.counts.add(&next.counts);
        self.p50_us = self.p50_us.max(next.p50_us);
        self.p99_us = self.p99_us.max(next.p99_us);
        self.max_us = self.max_us.max(next.max_us);
        self.near = self.near.max(next.near);
        self.far = self.far.max(next.far);
    }
}

impl SoakResult {
    /// Up to `count` links, the least healthy and then the slowest first.
    pub fn worst_links(&self, count: usize) -> Vec<&LinkResult> {
        let mut links: Vec<_> = self.links.iter().collect();
        links.sort_by(|a, b| {
            b.health.cmp(&a.health).then(a.bytes_per_second.total_cmp(&b.bytes_per_second))
        });
        links.truncate(count);
        links
    }
}

impl History {
    pub fn add(&mut self, mut interval: Interval) {
        let events_left = MAX_EVENTS - self.events.len();
        self.events.extend(std::mem::take(&mut interval.events).into_iter().take(events_left));
        if self.added >> self.halvings == MAX_INTERVALS as u64 {
            let merge = |[first, second]: &[Interval; 2]| {
                let mut merged = first.clone();
                merged.absorb(second);
                merged
            };
            self.timeline = self.timeline.as_chunks().0.iter().map(merge).collect();
            self.halvings += 1;
        }
        match self.timeline.get_mut((self.added >> self.halvings) as usize) {
            Some(last) => last.absorb(&interval),
            None => self.timeline.push(interval),
        }
        self.added += 1;
    }

    /// Builds the soak's result from this history and the final totals.
    pub fn conclude(
        self,
        Totals { seconds, round_trip, links }: Totals,
        ending: EndReason,
    ) -> SoakResult {
        let mut counts = SoakCounts::default();
        for link in &links {
            counts.add(&link.counts);
        }
        let worst = links.iter().map(|link| link.health).max().unwrap_or_default();
        SoakResult {
            verdict: if counts.verified == 0 { worst.max(Health::Untested) } else { worst },
            suspects: suspects(&links),
            ending,
            seconds,
            counts,
            retransmissions: counts.retransmissions(),
            bytes_per_second: counts.bytes as f64 / seconds.max(1e-9),
            round_trip,
            links,
            timeline: self.timeline,
            events: self.events,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_week_of_intervals_fits_the_same_memory_and_keeps_its_sums_and_peaks() {
        let mut history = History::default();
        for second in 0..60_480u32 {
            let (start, text) = (10.0 * f64::from(second), String::new);
            history.add(Interval {
                start,
                end: start + 10.0,
                counts: SoakCounts { bytes: 30, ..SoakCounts::default() },
                p50_us: 1.0,
                p99_us: 1.0,
                max_us: if second == 777 { 9.0 } else { 1.0 },
                near: ResourceUsage::default(),
                far: ResourceUsage::default(),
                events: vec![LinkEvent {
                    seconds: start,
                    kind: LinkEventKind::Stall,
                    from: text(),
                    to: text(),
                    text: text(),
                }],
            });
        }
        let History { timeline, events, .. } = history;
        // 60,480 intervals, 256 to an entry.
        assert_eq!((timeline.len(), events.len()), (237, 1000));
        assert_eq!((timeline[1].start, timeline[236].end), (2560.0, 604_800.0));
        assert!(timeline.iter().all(|entry| entry.bytes_per_second() == 3.0));
        assert_eq!(timeline.iter().position(|entry| entry.max_us == 9.0), Some(3));
    }
}
