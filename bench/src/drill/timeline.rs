//! Says how long each fault held training up, from the steps that the ranks report. No clock.

use std::time::Instant;

use serde::Serialize;

use super::schedule::FaultKind;

/// After a fault, a rank can still push the step that it has already pulled for. Only the step after
/// that one proves a recovery.
const PROOF_STEPS: u64 = 2;

/// A fault that fired.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FaultRecord {
    /// When the fault fired, counted from the start of the faults.
    pub seconds: f64,
    /// The fault's kind.
    pub kind: FaultKind,
    /// What was done, in words.
    pub fault: String,
    /// The number of processes that the fault killed.
    pub kills: usize,
    /// The size of a killed pserver's newest checkpoint; the largest, if several were killed.
    pub checkpoint_bytes: Option<u64>,
    /// The furthest step that a rank had reached.
    pub step: u64,
    /// The time until every rank had taken a whole step beyond its furthest one. `None` if the job
    /// ended first.
    pub seconds_lost: Option<f64>,
}

impl FaultRecord {
    pub(super) fn new(kind: FaultKind, fault: String) -> Self {
        Self {
            seconds: 0.0,
            kind,
            fault,
            kills: 0,
            checkpoint_bytes: None,
            step: 0,
            seconds_lost: None,
        }
    }
}

/// How many faults of one kind fired, and how much time they cost.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FaultSummary {
    /// How many fired.
    pub fired: u64,
    /// The median of their [`FaultRecord::seconds_lost`].
    pub median_seconds_lost: Option<f64>,
    /// The largest of their [`FaultRecord::seconds_lost`].
    pub most_seconds_lost: Option<f64>,
}

impl FaultSummary {
    /// Sums up the records of this kind.
    pub fn of(kind: FaultKind, records: &[FaultRecord]) -> Self {
        let records = || records.iter().filter(|record| record.kind == kind);
        let mut lost: Vec<_> = records().filter_map(|record| record.seconds_lost).collect();
        lost.sort_by(f64::total_cmp);
        Self {
            fired: records().count() as u64,
            median_seconds_lost: lost.get(lost.len() / 2).copied(),
            most_seconds_lost: lost.last().copied(),
        }
    }
}

/// The faults that have fired, and the steps by which their recoveries are timed.
pub struct Timeline {
    /// Each rank's furthest step. Zero for a rank that has reported none.
    furthest_steps: Vec<u64>,
    /// The faults that the job has not yet recovered from.
    open: Vec<OpenFault>,
    recovered: Vec<FaultRecord>,
    /// The job's furthest step at its latest recovery, or zero before the first.
    recovered_step: u64,
}

/// A fault from which the job has not yet recovered.
struct OpenFault {
    record: FaultRecord,
    fired: Instant,
    /// When the fault had surely taken effect. Reports of earlier steps may still arrive.
    in_effect: Instant,
    /// Each rank's furthest step before the fault took effect.
    furthest_steps: Vec<u64>,
    /// The time of the latest step that counts towards the recovery.
    recovered_at: Instant,
}

impl Timeline {
    pub fn new(ranks: usize) -> Self {
        Self {
            furthest_steps: vec![0; ranks],
            open: Vec::new(),
            recovered: Vec::new(),
            recovered_step: 0,
        }
    }

    pub fn add(&mut self, record: FaultRecord, fired: Instant, in_effect: Instant) {
        let furthest_steps = self.furthest_steps.clone();
        self.open.push(OpenFault {
            record,
            fired,
            in_effect,
            furthest_steps,
            recovered_at: in_effect,
        });
    }

    /// Follows another number of workers from now on. Each must get past the job's furthest step.
    pub fn resize(&mut self, workers: usize) {
        let resized = |steps: &[u64]| vec![steps.iter().copied().max().unwrap_or(0); workers];
        self.furthest_steps = resized(&self.furthest_steps);
        self.open.iter_mut().for_each(|open| open.furthest_steps = resized(&open.furthest_steps));
    }

    /// Records a rank's step, and closes the faults that all ranks have now recovered from. `at` is
    /// when the rank took the step, which may be well before now.
    pub fn note_step(&mut self, rank: usize, step: u64, at: Instant) {
        let before = self.furthest_steps[rank];
        self.furthest_steps[rank] = before.max(step);
        for open in &mut self.open {
            if at <= open.in_effect {
                open.furthest_steps[rank] = self.furthest_steps[rank];
            } else if before < open.recovery_step(rank) {
                open.recovered_at = open.recovered_at.max(at);
            }
        }
        let is_over = |open: &mut OpenFault| {
            self.furthest_steps
                .iter()
                .enumerate()
                .all(|(rank, &step)| step >= open.recovery_step(rank))
        };
        let earlier = self.recovered.len();
        self.recovered.extend(self.open.extract_if(.., is_over).map(|open| open.close(true)));
        if self.recovered.len() > earlier {
            self.recovered_step = self.furthest_step();
        }
    }

    /// Whether every rank is known to be connected to every shard, and past its handshakes.
    ///
    /// One rank can take the first step while another is still joining, and a pull that was sent
    /// ahead can carry a rank past a broken connection. But no rank takes a second step before all
    /// have taken the first, so two steps after the start or a recovery settle the matter.
    pub fn is_steady(&self) -> bool {
        self.has_recovered()
            && self.furthest_step() >= self.recovered_step.saturating_add(PROOF_STEPS)
    }

    /// Whether `rank` has reported a step. A rank with no data never does.
    pub fn has_stepped(&self, rank: usize) -> bool {
        self.furthest_steps[rank] > 0
    }

    fn furthest_step(&self) -> u64 {
        self.furthest_steps.iter().copied().max().unwrap_or(0)
    }

    pub fn has_recovered(&self) -> bool {
        self.open.is_empty()
    }

    /// The faults that the job has recovered from, in the order of those recoveries.
    pub fn recovered(&self) -> &[FaultRecord] {
        &self.recovered
    }

    /// Returns all faults: first the recovered ones, then those that are still open.
    pub fn finish(mut self) -> Vec<FaultRecord> {
        self.recovered.extend(self.open.into_iter().map(|open| open.close(false)));
        self.recovered
    }
}

impl OpenFault {
    /// The step that proves a rank's recovery. A rank with no data reports no step, and is not
    /// waited for.
    fn recovery_step(&self, rank: usize) -> u64 {
        if self.furthest_steps[rank] == 0 {
            0
        } else {
            self.furthest_steps[rank].saturating_add(PROOF_STEPS)
        }
    }

    fn close(self, has_recovered: bool) -> FaultRecord {
        FaultRecord {
            step: self.furthest_steps.into_iter().max().unwrap_or(0),
            seconds_lost: has_recovered.then(|| (self.recovered_at - self.fired).as_secs_f64()),
            ..self.record
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_job_is_steady_two_steps_after_its_start_and_after_a_recovery() {
        let (start, mut timeline) = (Instant::now(), Timeline::new(2));
        let mut steady_at = Vec::new();
        // Rank 1 reports nothing, like a rank that is still joining.
        for step in 1..=8 {
            let now = start + Duration::from_secs(step);
            timeline.note_step(0, step, now);
            if timeline.is_steady() {
                steady_at.push(step);
            }
            if step == 3 {
                timeline.add(FaultRecord::new(FaultKind::Flip, String::new()), now, now);
            }
        }
        assert_eq!(steady_at, [2, 3, 7, 8]);
    }

    #[test]
    fn late_reports_and_repeated_steps_are_no_recovery() {
        let (start, mut timeline) = (Instant::now(), Timeline::new(2));
        let at = |seconds| start + Duration::from_secs(seconds);
        timeline.note_step(0, 10, at(0));
        timeline.note_step(1, 10, at(0));
        timeline.add(FaultRecord::new(FaultKind::Kill, String::new()), at(2), at(3));
        let before_the_kill = [(0, 12, 1), (1, 12, 3)];
        for (rank, step, time) in
            before_the_kill.into_iter().chain([(0, 13, 4), (1, 5, 5), (1, 13, 6), (1, 14, 9)])
        {
            timeline.note_step(rank, step, at(time));
            assert!(!timeline.has_recovered());
        }
        timeline.note_step(0, 14, at(8));
        timeline.add(FaultRecord::new(FaultKind::Cut, String::new()), at(10), at(10));
        let records = timeline.finish();
        let found: Vec<_> =
            records.iter().map(|record| (record.step, record.seconds_lost)).collect();
        assert_eq!(found, [(12, Some(7.0)), (14, None)]);
    }
}
