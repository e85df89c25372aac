//! A soak's course in constant memory, and its result.

use serde::{Deserialize, Serialize};

use super::blame::{Suspect, suspects};
use super::link::{Health, LinkResult};
use crate::protocol::{Counts, EventKind};
use crate::{Percentiles, Usage};

/// When the timeline is this long, neighbours merge. It must be even.
const MAX_INTERVALS: usize = 360;
const MAX_EVENTS: usize = 1000;

/// Something that happened on a link.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "`from` dialled `to`")]
pub struct Event {
    /// Since the start.
    pub seconds: f64,
    pub kind: EventKind,
    pub from: String,
    pub to: String,
    pub text: String,
}

/// All links over a stretch of time. In a merged one, times and usage are the highest of its parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "`start` and `end` are seconds, and the times are round trips")]
pub struct Interval {
    pub start: f64,
    pub end: f64,
    #[serde(flatten)]
    pub counts: Counts,
    pub p50_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
    /// Of the process that reports.
    pub near: Usage,
    /// The highest of any server.
    pub far: Usage,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<Event>,
}

/// Why a soak is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ending {
    /// Its time was up.
    Finished,
    /// It was asked to stop.
    Interrupted,
    /// Its peers stayed away.
    Abandoned,
    /// Its log has no end: it was killed, or still runs.
    Unfinished,
}

/// A whole soak.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the types say it")]
pub struct SoakResult {
    /// The worst link's health.
    pub verdict: Health,
    pub suspects: Vec<Suspect>,
    pub ending: Ending,
    pub seconds: f64,
    #[serde(flatten)]
    pub counts: Counts,
    /// TCP's, both ways. `None` over RDMA.
    pub retransmissions: Option<u64>,
    /// One way, over all links.
    pub bytes_per_second: f64,
    /// Under load, over all sizes.
    pub round_trip: Percentiles,
    pub links: Vec<LinkResult>,
    /// At most 360 intervals.
    pub timeline: Vec<Interval>,
    /// The first thousand.
    pub events: Vec<Event>,
}

/// All links from the start until `seconds`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Standing {
    pub seconds: f64,
    pub round_trip: Percentiles,
    pub links: Vec<LinkResult>,
}

#[derive(Default)]
pub struct History {
    timeline: Vec<Interval>,
    /// Each entry of the timeline takes 2 to the power of this many intervals.
    halvings: u32,
    added: u64,
    events: Vec<Event>,
}

impl Interval {
    /// One way, over all links.
    pub fn bytes_per_second(&self) -> f64 {
        self.counts.bytes as f64 / (self.end - self.start).max(1e-9)
    }

    fn absorb(&mut self, next: &Self) {
        self.end = next.end;
        self.counts.add(&next.counts);
        self.p50_us = self.p50_us.max(next.p50_us);
        self.p99_us = self.p99_us.max(next.p99_us);
        self.max_us = self.max_us.max(next.max_us);
        (self.near, self.far) = (self.near.max(next.near), self.far.max(next.far));
    }
}

impl History {
    pub fn add(&mut self, mut interval: Interval) {
        let room = MAX_EVENTS - self.events.len();
        self.events.extend(std::mem::take(&mut interval.events).into_iter().take(room));
        if self.added >> self.halvings == MAX_INTERVALS as u64 {
            let merge = |[first, second]: &mut [Interval; 2]| {
                first.absorb(second);
                first.clone()
            };
            self.timeline = self.timeline.as_chunks_mut().0.iter_mut().map(merge).collect();
            self.halvings += 1;
        }
        match self.timeline.get_mut((self.added >> self.halvings) as usize) {
            Some(last) => last.absorb(&interval),
            None => self.timeline.push(interval),
        }
        self.added += 1;
    }

    pub fn conclude(
        self,
        Standing { seconds, round_trip, links }: Standing,
        ending: Ending,
    ) -> SoakResult {
        let mut counts = Counts::default();
        links.iter().for_each(|link| counts.add(&link.counts));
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
                counts: Counts { bytes: 30, ..Counts::default() },
                p50_us: 1.0,
                p99_us: 1.0,
                max_us: if second == 777 { 9.0 } else { 1.0 },
                near: Usage::default(),
                far: Usage::default(),
                events: vec![Event {
                    seconds: start,
                    kind: EventKind::Stall,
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
