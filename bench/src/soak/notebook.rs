//! Where a probe writes what it sees, until that is taken as a sample.

use std::mem;
use std::time::Instant;

use crate::protocol::{EventKind, Sample};
use crate::times::Times;

/// The most events of one link in one sample. The counts miss none.
const MAX_EVENTS: usize = 32;

pub struct Notebook {
    pub sample: Sample,
    pub round_trips: Times,
    /// A moment, and the soak's time then.
    clock: (Instant, f64),
}

impl Notebook {
    pub fn new(clock: (Instant, f64)) -> Self {
        Self { sample: Sample::default(), round_trips: Times::coarse(), clock }
    }

    pub fn note(&mut self, kind: EventKind, text: String) {
        if self.sample.events.len() < MAX_EVENTS {
            self.sample.events.push((
                self.clock.1 + self.clock.0.elapsed().as_secs_f64(),
                kind,
                text,
            ));
        }
    }

    pub fn take(&mut self) -> Sample {
        let Sample { counts, events, outage, usage, is_done, .. } = &mut self.sample;
        Sample {
            counts: mem::take(counts),
            round_trips: self.round_trips.take(),
            events: mem::take(events),
            outage: outage.clone(),
            usage: *usage,
            is_done: *is_done,
        }
    }
}
