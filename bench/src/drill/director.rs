//! Deals a schedule's faults when they are due, ends those that last, and records those that fire.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use super::schedule::{Cue, Fault, Schedule};
use super::timeline::Timeline;
use super::{Entry, Kind, Plan, Process};
use crate::proxy::{Direction, Injection, NetworkFault, Proxy};

/// The job's processes, as a [`Director`] needs them.
pub trait Processes {
    /// Why the drill cannot go on.
    type Error;

    /// Sends SIGKILL and waits for the end. `None` if the process had ended by itself.
    fn kill(&mut self, process: Process) -> Result<Option<Killed>, Self::Error>;
    /// Starts a killed process again.
    fn restart(&mut self, process: Process) -> Result<(), Self::Error>;
    /// Sends SIGSTOP, and says whether the process has stopped.
    fn stop(&mut self, process: Process) -> Result<bool, Self::Error>;
    /// Sends SIGCONT.
    fn resume(&mut self, process: Process) -> Result<(), Self::Error>;
}

/// What a killed process left.
pub struct Killed {
    /// The size of a pserver's newest checkpoint.
    pub checkpoint_bytes: Option<u64>,
}

/// Runs one [`Plan`]. Call [`turn`](Self::turn) every few milliseconds, from the first step on.
pub struct Director {
    schedule: Schedule,
    next: Cue,
    /// What the next cue's pause counts from, once that is known.
    paused_since: Option<Instant>,
    start: Option<Instant>,
    proxies: Vec<Proxy>,
    stopped: Vec<(Process, Instant)>,
    injected: Vec<Injected>,
    fired: BTreeMap<Kind, u64>,
    timeline: Timeline,
}

struct Injected {
    injection: Injection,
    /// Taken when it fires.
    entry: Option<Entry>,
    /// `None` for a harm that strikes once.
    until: Option<Instant>,
}

impl Director {
    /// If any kind [needs a proxy](Kind::needs_proxy), there must be one before each pserver.
    pub fn new(plan: Plan, proxies: Vec<Proxy>) -> Self {
        let fired = plan.kinds.iter().map(|&kind| (kind, 0)).collect();
        let (timeline, mut schedule) = (Timeline::new(plan.trainers), Schedule::new(plan));
        let (next, stopped, injected) = (schedule.draw(), Vec::new(), Vec::new());
        let (paused_since, start) = (None, None);
        Self { schedule, next, paused_since, start, proxies, stopped, injected, fired, timeline }
    }

    /// A rank took `step`, counted from 1, at the time `at`.
    pub fn note_step(&mut self, rank: usize, step: u64, at: Instant) {
        self.collect();
        self.timeline.note_step(rank, step, at);
    }

    /// Does what is due.
    pub fn turn<P: Processes>(&mut self, processes: &mut P) -> Result<(), P::Error> {
        let now = Instant::now();
        self.start.get_or_insert(now);
        self.collect();
        self.injected.retain(|it| it.until.map_or(it.entry.is_some(), |until| now < until));
        for (process, _) in self.stopped.extract_if(.., |(_, until)| now >= *until) {
            processes.resume(process)?;
        }
        if self.has_dealt_enough() {
            return Ok(());
        }
        if !self.next.opens_burst || self.is_calm() {
            self.paused_since.get_or_insert(now);
        }
        if self.paused_since.take_if(|since| now - *since >= self.next.pause).is_some() {
            let cue = mem::replace(&mut self.next, self.schedule.draw());
            self.deal(cue, processes)?;
        }
        Ok(())
    }

    /// Whether the plan is fulfilled, and the job has recovered from all of it.
    pub fn is_done(&self) -> bool {
        self.has_dealt_enough() && self.is_calm()
    }

    /// The faults that the job has recovered from, in that order.
    pub fn recovered(&self) -> &[Entry] {
        self.timeline.closed()
    }

    /// Gives [`recovered`](Self::recovered), and then the other faults that fired.
    pub fn finish(mut self) -> Vec<Entry> {
        self.collect();
        self.timeline.finish()
    }

    fn has_dealt_enough(&self) -> bool {
        let plan = self.schedule.plan();
        self.start.is_some_and(|start| start.elapsed() >= plan.duration)
            && self.fired.values().all(|&fired| fired >= plan.min_faults)
    }

    fn is_calm(&self) -> bool {
        self.stopped.is_empty() && self.injected.is_empty() && self.timeline.has_recovered()
    }

    fn deal<P: Processes>(&mut self, cue: Cue, processes: &mut P) -> Result<(), P::Error> {
        let now = Instant::now();
        match cue.fault {
            Fault::Kill(victims) => self.kill(cue.kind, &victims, processes)?,
            Fault::Stop { process, lasts } => {
                let is_running = self.stopped.iter().all(|(stopped, _)| *stopped != process);
                if is_running && processes.stop(process)? {
                    self.stopped.push((process, now + lasts));
                    let fault = format!("stopped {process}{}", span(Some(lasts)));
                    self.record(Entry::new(cue.kind, fault), now, Instant::now());
                }
            }
            Fault::Network { shard, harm, lasts } => self.injected.push(Injected {
                injection: self.proxies[shard].inject(harm),
                entry: Some(Entry::new(cue.kind, describe(harm, shard) + &span(lasts))),
                until: lasts.map(|lasts| now + lasts),
            }),
        }
        Ok(())
    }

    /// All are dead before any starts again.
    fn kill<P: Processes>(
        &mut self,
        kind: Kind,
        victims: &[Process],
        processes: &mut P,
    ) -> Result<(), P::Error> {
        let (start, mut dead, mut checkpoint_bytes) = (Instant::now(), Vec::new(), None);
        for &victim in victims {
            if let Some(killed) = processes.kill(victim)? {
                dead.push(victim);
                checkpoint_bytes = checkpoint_bytes.max(killed.checkpoint_bytes);
            }
        }
        if !dead.is_empty() {
            let names: Vec<_> = dead.iter().map(Process::to_string).collect();
            let entry = Entry::new(kind, format!("killed {}", names.join(", ")));
            let entry = Entry { kills: dead.len(), checkpoint_bytes, ..entry };
            self.record(entry, start, Instant::now());
        }
        self.stopped.retain(|(process, _)| !dead.contains(process));
        dead.into_iter().try_for_each(|process| processes.restart(process))
    }

    /// Records the injections that have fired since the last call.
    fn collect(&mut self) {
        let take = |it: &mut Injected| Some((it.injection.fired_at()?, it.entry.take()?));
        for (fired, entry) in self.injected.iter_mut().filter_map(take).collect::<Vec<_>>() {
            self.record(entry, fired, fired);
        }
    }

    fn record(&mut self, mut entry: Entry, fired: Instant, in_effect: Instant) {
        entry.seconds = (fired - self.start.unwrap_or(fired)).as_secs_f64();
        *self.fired.entry(entry.kind).or_default() += 1;
        self.timeline.add(entry, fired, in_effect);
    }
}

fn describe(harm: NetworkFault, shard: usize) -> String {
    let pserver = Process::Pserver(shard);
    let way = |direction| if direction == Direction::ToServer { "to" } else { "from" };
    match harm {
        NetworkFault::Flip { direction, .. } => {
            format!("flipped a bit {} {pserver}", way(direction))
        }
        NetworkFault::Cut { direction, .. } => format!("cut a stream {} {pserver}", way(direction)),
        NetworkFault::Delay(delay) => format!("delayed {pserver}'s bytes by {delay:?}"),
        NetworkFault::Stall => format!("stalled {pserver}'s bytes"),
        NetworkFault::Swallow => format!("swallowed {pserver}'s bytes"),
    }
}

fn span(lasts: Option<Duration>) -> String {
    lasts.map_or_else(String::new, |lasts| format!(" for {:.3} s", lasts.as_secs_f64()))
}
