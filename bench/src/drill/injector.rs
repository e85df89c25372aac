//! Applies a schedule's faults when they are due, ends the lasting ones, and records those that fire.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};
use std::{fs, mem};

use outrigger_cluster::local_job::{LocalJob, TrainerCounts};
use outrigger_cluster::{Failure, Process};

use super::job_files::{self, JobFile};
use super::losses::Loss;
use super::schedule::{
    Damage, DrillPlan, Fault, FaultKind, FaultSchedule, FileDamage, ScheduledFault,
};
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
    /// The trainers' command line, without what gives each its place in the job.
    trainer_command: Vec<OsString>,
    proxies: Vec<Proxy>,
    /// The processes that SIGSTOP has stopped, each with the time at which it continues.
    stopped: Vec<(Process, Instant)>,
    network_faults: Vec<ActiveNetworkFault>,
    pending_flips: Vec<PendingFlip>,
    open_loss: Option<OpenLoss>,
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

/// The latest lost disk or damaged file, until the job has healed from it.
struct OpenLoss {
    loss: Loss,
    description: String,
    /// Since when the next loss has been waiting for this one to heal, if it has.
    awaited_since: Option<Instant>,
}

impl FaultInjector {
    pub fn new(plan: DrillPlan, trainer_command: Vec<OsString>) -> Self {
        let fired = plan.kinds.iter().map(|&kind| (kind, 0)).collect();
        let timeline = Timeline::new(plan.trainers);
        let mut schedule = FaultSchedule::new(plan);
        Self {
            next_fault: schedule.next_fault(),
            schedule,
            paused_since: None,
            start: None,
            trainer_command,
            proxies: Vec::new(),
            stopped: Vec::new(),
            network_faults: Vec::new(),
            pending_flips: Vec::new(),
            open_loss: None,
            fired,
            timeline,
        }
    }

    /// Starts this many trainers, and a proxy before each pserver if the plan needs that.
    pub fn start_trainers(
        &mut self,
        workers: usize,
        job: &mut LocalJob<'_>,
    ) -> Result<(), Failure> {
        let (plan, mut addresses) = (self.schedule.plan(), job.pservers());
        if plan.needs_proxies() {
            self.proxies = addresses.into_iter().map(start_proxy).collect::<Result<_, _>>()?;
            addresses = self.proxies.iter().map(Proxy::address).collect();
        }
        let counts = TrainerCounts { ranks: plan.trainers, workers };
        job.start_trainers(&self.trainer_command, counts, &addresses);
        Ok(())
    }

    /// Records that `rank` took `step`, counted from 1, at the time `at`.
    pub fn note_step(&mut self, rank: usize, step: u64, at: Instant) {
        self.record_network_faults();
        self.timeline.note_step(rank, step, at);
    }

    /// Ends the faults whose time is up, and applies the next one if it is due.
    pub fn turn(&mut self, job: &mut LocalJob<'_>) -> Result<(), Failure> {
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
            return Ok(());
        }
        if self.open_loss.as_ref().is_some_and(|open| self.has_healed(&open.loss, job)) {
            self.open_loss = None;
        }
        let must_wait = |open: &&mut OpenLoss| match self.next_fault.fault {
            // A resize may interrupt another one.
            Fault::Resize { .. } => !matches!(open.loss, Loss::Resize),
            ref fault => fault.is_loss(),
        };
        if let Some(open) = self.open_loss.as_mut().filter(must_wait) {
            open.awaited_since.get_or_insert(now);
            return Ok(());
        }
        // A burst opens on a steady job. A shard cannot name the rank of a connection that is still
        // being set up, so a flip there would be reported to nobody.
        if !self.next_fault.opens_burst || (self.has_recovered() && self.timeline.is_steady()) {
            self.paused_since.get_or_insert(now);
        }
        if self.paused_since.is_some_and(|since| now - since >= self.next_fault.pause) {
            self.paused_since = None;
            let due = mem::replace(&mut self.next_fault, self.schedule.next_fault());
            self.apply(due, job)?;
        }
        Ok(())
    }

    /// Describes the loss whose healing has held up the next loss for `timeout`, if there is one.
    pub fn unhealed_loss(&self, timeout: Duration) -> Option<&str> {
        let open = self.open_loss.as_ref().filter(|_| !self.has_fired_enough())?;
        (open.awaited_since?.elapsed() >= timeout).then_some(&open.description)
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

    /// A restarted pserver may still be fetching files, so the job must have recovered first.
    fn has_healed(&self, loss: &Loss, job: &LocalJob<'_>) -> bool {
        self.timeline.has_recovered() && loss.has_healed(&list_files(job), job.pservers().len())
    }

    fn apply(&mut self, due: ScheduledFault, job: &mut LocalJob<'_>) -> Result<(), Failure> {
        let now = Instant::now();
        match due.fault {
            Fault::Kill(victims) => {
                if let Some(record) = self.kill(due.kind, &victims, job) {
                    self.record(record, now, Instant::now());
                }
            }
            Fault::LoseDisk { pserver } => self.lose_disk(Process::Pserver(pserver), job)?,
            Fault::DamageFile(damage) => self.damage_file(damage, job),
            Fault::Resize { pservers, workers } => self.resize(pservers, workers, job)?,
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
        Ok(())
    }

    fn resize(
        &mut self,
        pservers: usize,
        workers: usize,
        job: &mut LocalJob<'_>,
    ) -> Result<(), Failure> {
        let (start, kills) = (Instant::now(), job.processes().count());
        self.stopped.clear();
        self.network_faults.clear();
        job.restart(pservers)?;
        self.timeline.resize(workers);
        let text = format!(
            "killed the job, and restarted it with {pservers} pserver(s) and {workers} worker(s)"
        );
        self.record_loss(
            Loss::Resize,
            FaultRecord { kills, ..FaultRecord::new(FaultKind::Resize, text) },
            start,
        );
        self.start_trainers(workers, job)
    }

    fn lose_disk(&mut self, pserver: Process, job: &mut LocalJob<'_>) -> Result<(), Failure> {
        let (start, folder) = (Instant::now(), job.folder(pserver));
        let Some(mut record) = self.kill(FaultKind::LoseDisk, &[pserver], job) else {
            return Ok(());
        };
        fs::remove_dir_all(&folder).map_err(Failure::cannot(format_args!("delete {folder:?}")))?;
        record.fault += " and deleted its folder";
        self.record_loss(Loss::Disk, record, start);
        Ok(())
    }

    fn damage_file(&mut self, planned: FileDamage, job: &mut LocalJob<'_>) {
        let (start, files) = (Instant::now(), list_files(job));
        let targets = Loss::targets(&files);
        let Some(index) = planned.file.checked_rem(targets.len() as u64) else { return };
        let file = targets[index as usize];
        // The job may have deleted the file since it was listed.
        let Ok(loss) = Loss::damage(file, planned.damage, planned.place) else { return };
        let mut record =
            FaultRecord::new(FaultKind::DamageFile, describe_damage(planned.damage, file));
        if planned.kills
            && let Some(kill) = self.kill(FaultKind::DamageFile, &[file.process], job)
        {
            record = FaultRecord { fault: format!("{}, and {}", record.fault, kill.fault), ..kill };
        }
        self.record_loss(loss, record, start);
    }

    fn record_loss(&mut self, loss: Loss, record: FaultRecord, fired: Instant) {
        let description = record.fault.clone();
        self.open_loss = Some(OpenLoss { loss, description, awaited_since: None });
        self.record(record, fired, Instant::now());
    }

    /// Kills the victims, and returns a record unless none was running. All are dead before the
    /// supervisor is next polled, and so before any is restarted.
    fn kill(
        &mut self,
        kind: FaultKind,
        victims: &[Process],
        job: &mut LocalJob<'_>,
    ) -> Option<FaultRecord> {
        let (mut dead, mut checkpoint_bytes) = (Vec::new(), None);
        for &victim in victims {
            if job.supervisor.kill(victim) {
                dead.push(victim);
                if let Process::Pserver(index) = victim {
                    checkpoint_bytes = checkpoint_bytes.max(job.checkpoint_bytes(index));
                }
            }
        }
        if dead.is_empty() {
            return None;
        }
        self.stopped.retain(|(process, _)| !dead.contains(process));
        let names: Vec<_> = dead.iter().map(Process::to_string).collect();
        let record = FaultRecord::new(kind, format!("killed {}", names.join(", ")));
        Some(FaultRecord { kills: dead.len(), checkpoint_bytes, ..record })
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

fn start_proxy(pserver: SocketAddr) -> Result<Proxy, Failure> {
    Proxy::start((Ipv4Addr::LOCALHOST, 0).into(), pserver).map_err(Failure::cannot("start a proxy"))
}

fn list_files(job: &LocalJob<'_>) -> Vec<JobFile> {
    job_files::list(&Vec::from_iter(job.processes().map(|process| (process, job.folder(process)))))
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

fn describe_damage(damage: Damage, file: &JobFile) -> String {
    let verb = match damage {
        Damage::Invert => "inverted a byte of",
        Damage::Truncate => "truncated",
        Damage::Delete => "deleted",
    };
    let copy = if file.copy_of.is_some() { "copy of " } else { "" };
    format!("{verb} {}'s {copy}{}", file.process, file.name())
}

fn describe_duration(lasts: Option<Duration>) -> String {
    lasts.map_or_else(String::new, |lasts| format!(" for {:.3} s", lasts.as_secs_f64()))
}
