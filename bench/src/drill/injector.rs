//! Applies a schedule's faults when they are due, ends the lasting ones, and records those that fire.

use std::collections::BTreeMap;
use std::mem;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use outrigger_cluster::Process;
use outrigger_cluster::local_job::LocalJob;

use super::schedule::{DrillPlan, Fault, FaultKind, FaultSchedule, ScheduledFault};
use super::timeline::{FaultRecord, Timeline};
use crate::proxy::{Direction, Injection, NetworkFault, Proxy};

/// Carries out one [`DrillPlan`]. Call [`turn`](Self::turn) every few milliseconds, from the job's
/// first step on.
pub struct FaultInjector {
    schedule: FaultSchedule,
    next_fault: ScheduledFault,
    /// When the pause before the next fault began, if it has.
    paused_since: Option<Instant>,
    /// The time of the first turn.
    start: Option<Instant>,
    proxies: Vec<Proxy>,
    /// The processes that SIGSTOP has stopped, each with the time at which it continues.
    stopped: Vec<(Process, Instant)>,
    network_faults: Vec<ActiveNetworkFault>,
    pending_flips: Vec<PendingFlip>,
    /// How many faults of each kind have fired.
    fired: BTreeMap<FaultKind, u64>,
    timeline: Timeline,
}

/// A fault that a proxy has been told to apply. Dropping it ends the fault.
struct ActiveNetworkFault {
    injection: Injection,
    /// The fault's record, until the fault fires and the record moves to the timeline.
    record: Option<FaultRecord>,
    /// When the fault ends. `None` for one that strikes once.
    until: Option<Instant>,
}

/// A flip that a process has been asked for, and has yet to report.
struct PendingFlip {
    receiver: Process,
    /// Gets the time of the flip, or is closed if the process ends first.
    applied_at: Receiver<Instant>,
}

impl FaultInjector {
    /// If the plan [needs proxies](DrillPlan::needs_proxies), there must be one before each pserver.
    pub fn new(plan: DrillPlan, proxies: Vec<Proxy>) -> Self {
        let fired = plan.kinds.iter().map(|&kind| (kind, 0)).collect();
        let timeline = Timeline::new(plan.trainers);
        let mut schedule = FaultSchedule::new(plan);
        Self {
            next_fault: schedule.next_fault(),
            schedule,
            paused_since: None,
            start: None,
            proxies,
            stopped: Vec::new(),
            network_faults: Vec::new(),
            pending_flips: Vec::new(),
            fired,
            timeline,
        }
    }

    /// Records that `rank` took `step`, counted from 1, at the time `at`.
    pub fn note_step(&mut self, rank: usize, step: u64, at: Instant) {
        self.record_network_faults();
        self.timeline.note_step(rank, step, at);
    }

    /// Ends the faults whose time is up, and applies the next one if it is due.
    pub fn turn(&mut self, job: &mut LocalJob<'_>) {
        let now = Instant::now();
        self.start.get_or_insert(now);
        self.record_network_faults();
        self.network_faults.retain(|fault| match fault.until {
            Some(until) => now < until,
            None => fault.record.is_some(),
        });
        for (process, _) in self.stopped.extract_if(.., |(_, until)| now >= *until) {
            job.supervisor.resume(process);
        }
        if self.has_fired_enough() {
            return;
        }
        // A burst opens on a steady job. A shard cannot name the rank of a connection that is still
        // being set up, so a flip there would be reported to nobody.
        if !self.next_fault.opens_burst || (self.has_recovered() && self.timeline.is_steady()) {
            self.paused_since.get_or_insert(now);
        }
        if self.paused_since.is_some_and(|since| now - since >= self.next_fault.pause) {
            self.paused_since = None;
            let due = mem::replace(&mut self.next_fault, self.schedule.next_fault());
            self.apply(due, job);
        }
    }

    /// Whether the plan is fulfilled, and the job has recovered from all of it.
    pub fn is_done(&self) -> bool {
        self.has_fired_enough() && self.has_recovered()
    }

    /// The faults that the job has recovered from, in the order of those recoveries.
    pub fn recovered(&self) -> &[FaultRecord] {
        self.timeline.recovered()
    }

    /// Returns all faults that fired: first those in [`recovered`](Self::recovered), then the rest.
    pub fn finish(mut self) -> Vec<FaultRecord> {
        self.record_network_faults();
        self.timeline.finish()
    }

    /// Whether the planned time has passed, and each kind of fault has fired often enough.
    fn has_fired_enough(&self) -> bool {
        let plan = self.schedule.plan();
        self.start.is_some_and(|start| start.elapsed() >= plan.duration)
            && self.fired.values().all(|&fired| fired >= plan.min_faults)
    }

    fn has_recovered(&self) -> bool {
        self.stopped.is_empty()
            && self.network_faults.is_empty()
            && self.pending_flips.is_empty()
            && self.timeline.has_recovered()
    }

    fn apply(&mut self, due: ScheduledFault, job: &mut LocalJob<'_>) {
        let now = Instant::now();
        match due.fault {
            Fault::Kill(victims) => self.kill(due.kind, &victims, job),
            Fault::Stop { process, lasts } => {
                let is_running = self.stopped.iter().all(|(stopped, _)| *stopped != process);
                if is_running && job.supervisor.pause(process) {
                    self.stopped.push((process, now + lasts));
                    let text = format!("stopped {process}{}", describe_duration(Some(lasts)));
                    self.record(FaultRecord::new(due.kind, text), now, Instant::now());
                }
            }
            // A rank that takes no steps may never receive enough bytes for the flip.
            Fault::Flip { receiver: Process::Trainer(rank), .. }
                if !self.timeline.has_stepped(rank) => {}
            Fault::Flip { receiver, request } => {
                if let Some(applied_at) = job.supervisor.flip_bit(receiver, request) {
                    self.pending_flips.push(PendingFlip { receiver, applied_at });
                }
            }
            Fault::Network { shard, fault, lasts } => {
                let text = describe(fault, shard) + &describe_duration(lasts);
                self.network_faults.push(ActiveNetworkFault {
                    injection: self.proxies[shard].inject(fault),
                    record: Some(FaultRecord::new(due.kind, text)),
                    until: lasts.map(|lasts| now + lasts),
                });
            }
        }
    }

    /// Kills the victims. All are dead before the supervisor is next polled, and so before any is
    /// restarted.
    fn kill(&mut self, kind: FaultKind, victims: &[Process], job: &mut LocalJob<'_>) {
        let (start, mut dead, mut checkpoint_bytes) = (Instant::now(), Vec::new(), None);
        for &victim in victims {
            if job.supervisor.kill(victim) {
                dead.push(victim);
                if let Process::Pserver(index) = victim {
                    checkpoint_bytes = checkpoint_bytes.max(job.checkpoint_bytes(index));
                }
            }
        }
        if dead.is_empty() {
            return;
        }
        self.stopped.retain(|(process, _)| !dead.contains(process));
        let names: Vec<_> = dead.iter().map(Process::to_string).collect();
        let record = FaultRecord::new(kind, format!("killed {}", names.join(", ")));
        let record = FaultRecord { kills: dead.len(), checkpoint_bytes, ..record };
        self.record(record, start, Instant::now());
    }

    /// Records the network faults and flips that have fired since the last call.
    fn record_network_faults(&mut self) {
        for index in 0..self.network_faults.len() {
            let fault = &mut self.network_faults[index];
            if let Some(fired) = fault.injection.fired_at()
                && let Some(record) = fault.record.take()
            {
                self.record(record, fired, fired);
            }
        }
        for flip in mem::take(&mut self.pending_flips) {
            match flip.applied_at.try_recv() {
                Ok(fired) => {
                    let text = format!("flipped a bit to {}", flip.receiver);
                    self.record(FaultRecord::new(FaultKind::Flip, text), fired, fired);
                }
                Err(TryRecvError::Empty) => self.pending_flips.push(flip),
                Err(TryRecvError::Disconnected) => {}
            }
        }
    }

    /// Counts a fault, and adds it to the timeline. The fault began at `fired`, and had surely
    /// taken effect at `in_effect`.
    fn record(&mut self, mut record: FaultRecord, fired: Instant, in_effect: Instant) {
        record.seconds = (fired - self.start.unwrap_or(fired)).as_secs_f64();
        *self.fired.entry(record.kind).or_default() += 1;
        self.timeline.add(record, fired, in_effect);
    }
}

fn describe(fault: NetworkFault, shard: usize) -> String {
    let pserver = Process::Pserver(shard);
    let preposition = |direction| if direction == Direction::ToServer { "to" } else { "from" };
    match fault {
        NetworkFault::Flip { direction, .. } => {
            format!("flipped a bit {} {pserver}", preposition(direction))
        }
        NetworkFault::Cut { direction, .. } => {
            format!("cut a stream {} {pserver}", preposition(direction))
        }
        NetworkFault::Delay(delay) => format!("delayed {pserver}'s bytes by {delay:?}"),
        NetworkFault::Stall => format!("stalled {pserver}'s bytes"),
        NetworkFault::Swallow => format!("swallowed {pserver}'s bytes"),
    }
}

fn describe_duration(lasts: Option<Duration>) -> String {
    lasts.map_or_else(String::new, |lasts| format!(" for {:.3} s", lasts.as_secs_f64()))
}
