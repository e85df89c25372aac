//! Adds samples up: by link over the whole soak, and over all links by interval.

use std::mem;

use super::history::{Event, Interval, Standing};
use super::link::{LinkResult, Yardstick};
use crate::protocol::{Counts, Sample};
use crate::times::Times;
use crate::{Percentiles, Usage};

/// The most events in one interval. The counts miss none.
const MAX_EVENTS: usize = 256;

pub struct Tally {
    /// By host, and then by peer.
    links: Vec<Vec<LinkTally>>,
    round_trips: Times,
    /// The present interval's.
    recent: Recent,
    interval_start: f64,
}

struct LinkTally {
    from: String,
    to: String,
    counts: Counts,
    round_trips: Times,
    outage: Option<String>,
    far_usage: Usage,
}

struct Recent {
    counts: Counts,
    round_trips: Times,
    events: Vec<Event>,
}

impl Recent {
    fn new() -> Self {
        Self { counts: Counts::default(), round_trips: Times::coarse(), events: Vec::new() }
    }
}

impl Tally {
    /// Takes each host's name and peers.
    pub fn new<'a>(hosts: impl Iterator<Item = (&'a str, impl Iterator<Item = String>)>) -> Self {
        let link = |from: &str, to| LinkTally {
            from: from.into(),
            to,
            counts: Counts::default(),
            round_trips: Times::coarse(),
            outage: None,
            far_usage: Usage::default(),
        };
        let links = hosts.map(|(from, peers)| peers.map(|to| link(from, to)).collect()).collect();
        Self { links, round_trips: Times::coarse(), recent: Recent::new(), interval_start: 0.0 }
    }

    pub fn add(&mut self, host: usize, samples: Vec<Sample>) {
        for (link, sample) in self.links[host].iter_mut().zip(samples) {
            link.counts.add(&sample.counts);
            self.recent.counts.add(&sample.counts);
            for times in
                [&mut link.round_trips, &mut self.recent.round_trips, &mut self.round_trips]
            {
                times.add(&sample.round_trips);
            }
            (link.outage, link.far_usage) = (sample.outage, sample.usage);
            let room = MAX_EVENTS - self.recent.events.len();
            self.recent.events.extend(sample.events.into_iter().take(room).map(
                |(seconds, kind, text)| Event {
                    seconds,
                    kind,
                    from: link.from.clone(),
                    to: link.to.clone(),
                    text,
                },
            ));
        }
    }

    pub fn close_interval(&mut self, seconds: f64) -> Interval {
        let Recent { counts, round_trips, mut events } =
            mem::replace(&mut self.recent, Recent::new());
        events.sort_by(|first, second| first.seconds.total_cmp(&second.seconds));
        let Percentiles { p50_us, p99_us, max_us, .. } = round_trips.percentiles();
        Interval {
            start: mem::replace(&mut self.interval_start, seconds),
            end: seconds,
            counts,
            p50_us,
            p99_us,
            max_us,
            near: Usage::now(),
            far: self
                .links
                .iter()
                .flatten()
                .fold(Usage::default(), |most, link| most.max(link.far_usage)),
            events,
        }
    }

    /// As of the last interval's end. `unheard` says why a host's samples are missing, if they are.
    pub fn standing(&self, max_loss: f64, unheard: impl Fn(usize) -> Option<String>) -> Standing {
        let seconds = self.interval_start;
        let mut bytes: Vec<_> = self.links.iter().flatten().map(|link| link.counts.bytes).collect();
        bytes.sort_unstable();
        let yardstick = Yardstick { max_loss, seconds, median_bytes: bytes[bytes.len() / 2] };
        let mut links = Vec::new();
        for (host, tallies) in self.links.iter().enumerate() {
            let unheard = unheard(host);
            links.extend(tallies.iter().map(
                |LinkTally { from, to, counts, round_trips, outage, .. }| {
                    let (health, symptoms) =
                        yardstick.judge(counts, [from, to], outage.as_deref(), unheard.as_deref());
                    let Percentiles { p50_us, p99_us, max_us, .. } = round_trips.percentiles();
                    let (from, to, counts) = (from.clone(), to.clone(), *counts);
                    let bytes_per_second = counts.bytes as f64 / seconds;
                    LinkResult {
                        from,
                        to,
                        health,
                        symptoms,
                        bytes_per_second,
                        p50_us,
                        p99_us,
                        max_us,
                        counts,
                    }
                },
            ));
        }
        Standing { seconds, round_trip: self.round_trips.percentiles_with_curve(), links }
    }
}
