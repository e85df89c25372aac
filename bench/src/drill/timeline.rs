//! Says how long each fault held training up, from the steps that the ranks report. No clock.

use std::time::Instant;

use serde::Serialize;

use super::Kind;

/// A rank can still push the step that it has pulled for. Only the one after shows a recovery.
const PROOF_STEPS: u64 = 2;

/// A fault that fired.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Entry {
    /// When, from the start of the faults.
    pub seconds: f64,
    /// Its kind.
    pub kind: Kind,
    /// What was done, in words.
    pub fault: String,
    /// The processes that it killed.
    pub kills: usize,
    /// The largest of the newest checkpoints of the pservers that it killed.
    pub checkpoint_bytes: Option<u64>,
    /// The furthest step that a rank had reached.
    pub step: u64,
    /// Until every rank had taken a whole step beyond its furthest. `None` if the job ended first.
    pub seconds_lost: Option<f64>,
}

impl Entry {
    pub(super) fn new(kind: Kind, fault: String) -> Self {
        let (seconds, kills, step) = Default::default();
        Self { seconds, kind, fault, kills, checkpoint_bytes: None, step, seconds_lost: None }
    }
}

/// The faults of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Tally {
    /// How many fired.
    pub fired: u64,
    /// The median of their [`Entry::seconds_lost`].
    pub median_seconds_lost: Option<f64>,
    /// The largest.
    pub most_seconds_lost: Option<f64>,
}

impl Tally {
    /// Sums up the entries of this kind.
    pub fn of(kind: Kind, entries: &[Entry]) -> Self {
        let entries = || entries.iter().filter(|entry| entry.kind == kind);
        let mut lost: Vec<_> = entries().filter_map(|entry| entry.seconds_lost).collect();
        lost.sort_by(f64::total_cmp);
        Self {
            fired: entries().count() as u64,
            median_seconds_lost: lost.get(lost.len() / 2).copied(),
            most_seconds_lost: lost.last().copied(),
        }
    }
}

pub struct Timeline {
    /// By rank. Zero for one that has reported none.
    furthest: Vec<u64>,
    open: Vec<Open>,
    closed: Vec<Entry>,
}

struct Open {
    entry: Entry,
    fired: Instant,
    /// When it had surely taken effect. Steps taken before may still be on their way here.
    in_effect: Instant,
    furthest: Vec<u64>,
    /// When the last rank so far got past.
    passed: Instant,
}

impl Timeline {
    pub fn new(ranks: usize) -> Self {
        Self { furthest: vec![0; ranks], open: Vec::new(), closed: Vec::new() }
    }

    pub fn add(&mut self, entry: Entry, fired: Instant, in_effect: Instant) {
        let furthest = self.furthest.clone();
        self.open.push(Open { entry, fired, in_effect, furthest, passed: in_effect });
    }

    /// `at` is when the rank took the step, which may be well before now.
    pub fn note_step(&mut self, rank: usize, step: u64, at: Instant) {
        let before = self.furthest[rank];
        self.furthest[rank] = before.max(step);
        for open in &mut self.open {
            if at <= open.in_effect {
                open.furthest[rank] = self.furthest[rank];
            } else if before < open.goal(rank) {
                open.passed = open.passed.max(at);
            }
        }
        let is_over = |open: &mut Open| {
            self.furthest.iter().enumerate().all(|(rank, &step)| step >= open.goal(rank))
        };
        self.closed.extend(self.open.extract_if(.., is_over).map(|open| open.close(true)));
    }

    pub fn has_recovered(&self) -> bool {
        self.open.is_empty()
    }

    /// In the order of their recoveries.
    pub fn closed(&self) -> &[Entry] {
        &self.closed
    }

    pub fn finish(mut self) -> Vec<Entry> {
        self.closed.extend(self.open.into_iter().map(|open| open.close(false)));
        self.closed
    }
}

impl Open {
    /// A rank with no data reports no step, and is not waited for.
    fn goal(&self, rank: usize) -> u64 {
        if self.furthest[rank] == 0 { 0 } else { self.furthest[rank].saturating_add(PROOF_STEPS) }
    }

    fn close(self, has_recovered: bool) -> Entry {
        Entry {
            step: self.furthest.into_iter().max().unwrap_or(0),
            seconds_lost: has_recovered.then(|| (self.passed - self.fired).as_secs_f64()),
            ..self.entry
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn late_news_and_repeated_steps_are_no_recovery() {
        let (start, mut timeline) = (Instant::now(), Timeline::new(2));
        let at = |seconds| start + Duration::from_secs(seconds);
        timeline.note_step(0, 10, at(0));
        timeline.note_step(1, 10, at(0));
        timeline.add(Entry::new(Kind::Kill, String::new()), at(2), at(3));
        let before_the_kill = [(0, 12, 1), (1, 12, 3)];
        for (rank, step, time) in
            before_the_kill.into_iter().chain([(0, 13, 4), (1, 5, 5), (1, 13, 6), (1, 14, 9)])
        {
            timeline.note_step(rank, step, at(time));
            assert!(!timeline.has_recovered());
        }
        timeline.note_step(0, 14, at(8));
        timeline.add(Entry::new(Kind::Cut, String::new()), at(10), at(10));
        let entries = timeline.finish();
        let found: Vec<_> = entries.iter().map(|entry| (entry.step, entry.seconds_lost)).collect();
        assert_eq!(found, [(12, Some(7.0)), (14, None)]);
    }
}
