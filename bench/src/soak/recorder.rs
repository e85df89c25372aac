//! Accumulates what a probe sees, until it is taken as a sample.

use std::mem;
use std::time::Instant;

use crate::histogram::DurationHistogram;
use crate::protocol::{LinkEventKind, LinkSample};

/// The most events in one link's sample. Further events are left out, but still counted.
const MAX_EVENTS: usize = 32;

/// The sample of one link that is being recorded. The probe's thread writes it, and another takes it.
pub struct SampleRecorder {
    pub sample: LinkSample,
    pub round_trips: DurationHistogram,
    started: Instant,
    /// How long the soak had run at `started`. A host may join late, for example after a restart.
    seconds_at_start: f64,
}

impl SampleRecorder {
    pub fn new(started: Instant, seconds_at_start: f64) -> Self {
        Self {
            sample: LinkSample::default(),
            round_trips: DurationHistogram::coarse(),
            started,
            seconds_at_start,
        }
    }

    pub fn record_event(&mut self, kind: LinkEventKind, text: String) {
        if self.sample.events.len() < MAX_EVENTS {
            let seconds = self.seconds_at_start + self.started.elapsed().as_secs_f64();
            self.sample.events.push((seconds, kind, text));
        }
    }

    /// Returns the sample so far, and resets the counts, round trips and events.
    pub fn take(&mut self) -> LinkSample {
        let LinkSample { counts, events, outage, usage, is_done, .. } = &mut self.sample;
        LinkSample {
            counts: mem::take(counts),
            round_trips: self.round_trips.take(),
            events: mem::take(events),
            outage: outage.clone(),
            usage: *usage,
            is_done: *is_done,
        }
    }
}
