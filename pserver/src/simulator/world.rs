//! One simulated job: its processes, the clock, a supervisor that restarts them, and the verdict.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use mio::Token;
use outrigger_disk::Files;
use outrigger_transport::{Options, Readiness};

use super::machine::Machine;
use super::moves::Moves;
use super::network::{Network, Pid};
use super::object_store::Bucket;
use super::plan::{Fault, FaultPlan};
use super::pserver::SimulatedPserver;
use super::rng::SeededRng;
use super::scenario::Scenario;
use super::trainer::SimulatedTrainer;
use super::workload::{JobResult, Workload};
use crate::{Error, FailureKind, SERVICE, Severity};

/// How long a link hears nothing before it drops its connection.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(3);
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(120);
const LONGEST_RESTART: Duration = Duration::from_secs(2);
/// A job that is not over this long after its last fault counts as hung.
pub const LONGEST_RUN: Duration = Duration::from_secs(600);
/// A job that is not over after this many events counts as hung.
const MAX_EVENTS: u64 = 2_000_000;

/// The part that a process plays in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Shard(usize),
    /// The trainer with this index among the workers.
    Worker(u32),
}

/// The code that a simulated process runs, with all of its memory.
pub enum Program {
    Pserver(Box<SimulatedPserver>),
    Trainer(Box<SimulatedTrainer>),
}

/// A simulated process: a program, and what the simulated kernel keeps for it.
pub struct Process {
    pub program: Program,
    /// The readiness events of its sockets since its last turn.
    events: Vec<(Token, Readiness)>,
    pub frozen_until: Instant,
}

/// Everything in one simulated run: the clock, the network, the machines and the processes.
pub struct World {
    pub scenario: Scenario,
    pub rng: SeededRng,
    pub now: Instant,
    start: Instant,
    pub last_fault: Instant,
    pub network: Network,
    /// One machine for each shard.
    pub machines: Vec<Machine>,
    pub bucket: Option<Bucket>,
    pub moves: Moves,
    /// How many trainers share the ranks now.
    pub workers: NonZeroU32,
    /// Each rank's result, once it has recorded one.
    pub records: Vec<Option<u64>>,
    pub processes: BTreeMap<Pid, Process>,
    next_pid: Pid,
    /// The processes that the supervisor will start, and when.
    pub starts: Vec<(Instant, Role)>,
    /// The roles whose process has exited with status 0.
    pub done: Vec<Role>,
    pub plan: FaultPlan,
    /// The hard cases that have arisen so far.
    pub cases: RefCell<BTreeSet<&'static str>>,
    event_count: u64,
    /// A digest of every event so far, with its time.
    trace: DefaultHasher,
}

/// What happened in a run that ended well. One seed always gives the same report.
#[derive(Debug, PartialEq)]
pub struct RunReport {
    /// A digest of every event with its time, and of every file that is left on the disks.
    trace: u64,
    /// The name of each fault that fired, and of each hard case that arose.
    pub faults_and_cases: Vec<String>,
}

/// The results that runs must reach: for each workload, that of an undisturbed run on one shard.
#[derive(Default)]
pub struct References(BTreeMap<Workload, JobResult>);

/// One thing that can happen next in a simulation.
#[derive(Clone, Copy, Hash)]
enum WorldEvent {
    /// Bytes, or the close of the connection, arrive at this endpoint.
    Arrival(usize),
    /// This process runs until it would sleep.
    Turn(Pid),
    /// The process with this index in `starts` starts.
    Start(usize),
}

impl References {
    fn of(&mut self, workload: Workload) -> &JobResult {
        self.0.entry(workload).or_insert_with(|| {
            World::with(Scenario::reference(workload), FaultPlan::default(), SeededRng::new(0))
                .run_to_end()
        })
    }
}

impl Process {
    pub fn role(&self) -> Role {
        match &self.program {
            Program::Pserver(pserver) => Role::Shard(pserver.index),
            Program::Trainer(trainer) => Role::Worker(trainer.worker),
        }
    }

    fn wake_at(&self, now: Instant) -> Option<Instant> {
        if !self.events.is_empty() {
            return Some(now.max(self.frozen_until));
        }
        let due = match &self.program {
            Program::Pserver(pserver) => pserver.wake_at(now),
            Program::Trainer(trainer) => trainer.wake_at()?,
        };
        Some(due.max(self.frozen_until))
    }
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = SeededRng::new(seed);
        let scenario = Scenario::random(&mut rng);
        let plan = FaultPlan::random(&mut rng, scenario);
        Self::with(scenario, plan, rng)
    }

    fn with(scenario: Scenario, plan: FaultPlan, mut rng: SeededRng) -> Self {
        let now = Instant::now();
        let (shards, trainers) = (scenario.layout.shards(), scenario.workload.trainers);
        let workers = Self::choose_workers(trainers, &mut rng);
        let roles = (0..shards).map(Role::Shard).chain((0..workers.get()).map(Role::Worker));
        let network_rng = SeededRng::new(rng.next_u64());
        Self {
            scenario,
            now,
            start: now,
            last_fault: now,
            network: Network::new(now, network_rng, scenario.window, scenario.longest_delay),
            machines: (0..shards).map(Machine::new).collect(),
            bucket: scenario.longest_upload.map(|_| Bucket::default()),
            moves: Moves::default(),
            workers,
            records: vec![None; trainers as usize],
            processes: BTreeMap::new(),
            next_pid: 0,
            starts: roles.map(|role| (now + rng.delay(LONGEST_RESTART), role)).collect(),
            done: Vec::new(),
            plan,
            cases: RefCell::default(),
            event_count: 0,
            trace: DefaultHasher::new(),
            rng,
        }
    }

    pub fn choose_workers(trainers: u32, rng: &mut SeededRng) -> NonZeroU32 {
        let workers =
            if rng.one_in(2) { trainers } else { rng.within(1..=trainers as usize) as u32 };
        NonZeroU32::new(workers).unwrap()
    }

    /// Panics unless the job ends with the bits of an undisturbed run.
    pub fn run(mut self, references: &mut References) -> RunReport {
        let expected = references.of(self.scenario.workload);
        tracing::info!("{:?}", self.scenario);
        assert_eq!(self.run_to_end(), *expected);
        for machine in &self.machines {
            machine.disk.lock().hash_files(&mut self.trace);
        }
        let faults = self.plan.fired.iter().map(|fault| format!("{fault:?}"));
        let cases = self.cases.take().into_iter().map(String::from);
        RunReport { trace: self.trace.finish(), faults_and_cases: faults.chain(cases).collect() }
    }

    fn run_to_end(&mut self) -> JobResult {
        let mut due = Vec::new();
        while !self.processes.is_empty() || !self.starts.is_empty() {
            assert!(
                self.now - self.last_fault < LONGEST_RUN && self.event_count < MAX_EVENTS,
                "the job hangs"
            );
            self.find_due_events(&mut due);
            let (event, _) = self.rng.pick(&due).unwrap();
            self.run_event(event);
            self.follow_moves();
            self.maybe_inject_fault();
            self.deliver_readiness();
        }
        self.note_end();
        let stores: Vec<_> = (0..self.machines.len()).map(|shard| self.last_store(shard)).collect();
        let digests = self.records.iter().map(|record| record.unwrap()).collect();
        self.scenario.workload.result(digests, &stores)
    }

    /// Moves the clock to the next event, and lists all events that are due by then.
    fn find_due_events(&mut self, due: &mut Vec<(WorldEvent, Instant)>) {
        let mut network = self.network.lock();
        due.clear();
        due.extend(network.arrivals().map(|(end, at)| (WorldEvent::Arrival(end), at)));
        for (&pid, process) in &self.processes {
            if let Some(at) = process.wake_at(self.now) {
                due.push((WorldEvent::Turn(pid), at));
            }
        }
        for (index, (at, _)) in self.starts.iter().enumerate() {
            due.push((WorldEvent::Start(index), *at));
        }
        let next = due.iter().map(|(_, at)| *at).min();
        self.now = self.now.max(next.expect("every process waits, with no deadline"));
        network.now = self.now;
        due.retain(|(_, at)| *at <= self.now);
    }

    fn run_event(&mut self, event: WorldEvent) {
        self.event_count += 1;
        (self.now - self.start, event).hash(&mut self.trace);
        match event {
            WorldEvent::Arrival(end) => self.network.lock().deliver(end),
            WorldEvent::Turn(pid) => self.run_process(pid),
            WorldEvent::Start(index) => {
                let (_, role) = self.starts.swap_remove(index);
                self.spawn(role);
            }
        }
    }

    /// Hands the network's readiness events to their processes, if those still live.
    fn deliver_readiness(&mut self) {
        for (pid, token, readiness) in self.network.lock().events.drain(..) {
            if let Some(process) = self.processes.get_mut(&pid) {
                process.events.push((token, readiness));
            }
        }
    }

    pub fn spawn(&mut self, role: Role) {
        let pid = self.next_pid;
        self.next_pid += 1;
        self.log(format_args!("{role:?} starts as process {pid}"));
        let mut options = Options::new(self.network.transport_of(pid), SERVICE);
        options.reconnect_timeout = RECONNECT_TIMEOUT;
        options.silence_timeout = SILENCE_TIMEOUT;
        options.incarnation = self.rng.next_u64();
        let (scenario, now, rng) = (self.scenario, self.now, &mut self.rng);
        let program = match role {
            Role::Shard(index) => {
                let (machine, bucket) =
                    (&self.machines[index], (self.bucket.as_ref(), &self.moves.shared_disks));
                let pserver =
                    SimulatedPserver::start(index, scenario, &options, machine, bucket, now, rng);
                Program::Pserver(pserver.into())
            }
            Role::Worker(worker) => {
                let worker = (worker, self.workers);
                let trainer =
                    SimulatedTrainer::start(worker, scenario, &options, &self.records, now, rng);
                Program::Trainer(trainer.into())
            }
        };
        self.processes.insert(pid, Process { program, events: Vec::new(), frozen_until: now });
    }

    fn run_process(&mut self, pid: Pid) {
        let role = self.processes[&pid].role();
        let _span = tracing::info_span!("", at = ?(self.now - self.start), pid, ?role).entered();
        match self.run_program(pid) {
            None => self.note_turn(pid),
            Some(Ok(())) => {
                self.log(format_args!("{role:?} exits 0"));
                self.check_stored_at_exit(role);
                self.done.push(role);
                self.processes.remove(&pid);
                self.wake_suspended_trainers();
            }
            // The job is over, and a process that this one needs to repair a loss may have exited.
            Some(Err(error)) if self.plan.has_damaged() && self.is_over() => {
                self.log(format_args!("{role:?} exits after the job's end: {error}"));
                self.done.push(role);
                self.processes.remove(&pid);
            }
            Some(Err(error)) => {
                self.log(format_args!("{role:?} exits: {error}"));
                assert!(self.is_expected(role, &error), "{role:?} failed: {error}");
                self.note_failure(pid, &error);
                self.processes.remove(&pid);
                self.restart_later(role);
            }
        }
    }

    /// Gives a process one turn, and gives its result if it ends.
    fn run_program(&mut self, pid: Pid) -> Option<Result<(), Error>> {
        let stored_job = self.stored_job();
        let Process { program, events, .. } = self.processes.get_mut(&pid).unwrap();
        match program {
            Program::Pserver(pserver) => {
                for (token, readiness) in events.drain(..) {
                    pserver.notify(token, readiness);
                }
                pserver.run(self.now, &mut self.machines[pserver.index], &mut self.rng)
            }
            Program::Trainer(trainer) => {
                for (token, readiness) in events.drain(..) {
                    trainer.driver.notify(token, readiness);
                }
                let result = trainer.run(self.now, stored_job, &mut self.records, &mut self.rng);
                let may_start_over = self.scenario.replay_memory < u64::MAX
                    || self.plan.has_fired(Fault::DamagedFile)
                    || self.plan.needs_store()
                    || self.plan.has_fired(Fault::SecondProcess);
                assert!(
                    may_start_over || trainer.driver.session.stats().restarts == 0,
                    "a trainer with enough replay memory started over"
                );
                let has_save = |machine: &Machine| {
                    machine.durable_checkpoints.last().unwrap_or(&0) >= &trainer.saved_version
                };
                assert!(
                    self.plan.has_damaged() || self.machines.iter().all(has_save),
                    "a save that a trainer has waited for is not on every disk"
                );
                result
            }
        }
    }

    /// Whether every rank has recorded its result, and some process has exited.
    fn is_over(&self) -> bool {
        self.records.iter().all(Option::is_some) && !self.done.is_empty()
    }

    /// Whether a fault that has fired explains this failure of a process.
    fn is_expected(&self, role: Role, error: &Error) -> bool {
        let is_explained_by_kind = match error.kind() {
            FailureKind::Memory => self.plan.has_fired(Fault::MemoryShortage),
            // While one shard's disk hangs, another shard may give up on the ranks that wait for it.
            FailureKind::Timeout => self.plan.has_fired(Fault::HungDisk),
            _ => false,
        };
        if is_explained_by_kind {
            return true;
        }
        match (role, error) {
            (Role::Shard(_), Error::Disk { .. }) => self.plan.has_fired(Fault::FullDisk),
            // The shard has not yet noticed that the earlier workers are dead.
            (Role::Worker(_), Error::Refused { reason, severity: Severity::Transient, .. })
                if reason.contains("but a running one has") =>
            {
                self.plan.has_fired(Fault::OtherWorkers)
            }
            (Role::Worker(_), Error::Refused { reason, .. })
                if reason.contains("stop them all before") =>
            {
                self.plan.has_fired(Fault::OtherShards)
            }
            (Role::Worker(_), Error::Aborted { cause, .. }) if cause.contains("keep changing") => {
                self.plan.has_fired(Fault::OtherShards)
            }
            (Role::Worker(worker), _) if self.plan.doubled_workers.contains(&worker) => match error
            {
                Error::Refused { reason, severity: Severity::Fatal, .. } => {
                    reason.contains("has taken rank")
                }
                // The replaced process slept until its lists, or the job, were out of date.
                Error::Inconsistent(cause) => cause.contains("no checkpoint is on every shard"),
                Error::Transport(_) => {
                    crate::ranks_of_worker(worker, self.workers, self.scenario.workload.trainers)
                        .all(|rank| self.records[rank as usize].is_some())
                }
                // Two replaced processes outlived the job, and kept rolling a shard back and forth.
                _ => {
                    error.kind() == FailureKind::Timeout && self.records.iter().all(Option::is_some)
                }
            },
            _ => false,
        }
    }

    /// Plans a new process for `role`, unless the role is done or another process fills it.
    pub fn restart_later(&mut self, role: Role) {
        if let (Role::Shard(shard), Some(bucket)) = (role, &self.bucket)
            && self.pservers().all(|pserver| pserver.index != shard)
        {
            bucket.free_leases(self.machines[shard].disk.path());
        }
        let fills_role = |(pid, process): (&Pid, &Process)| {
            process.role() == role && !self.plan.suspended_trainers.contains(pid)
        };
        let is_starting = self.starts.iter().any(|(_, starting)| *starting == role);
        if !self.done.contains(&role) && !is_starting && !self.processes.iter().any(fills_role) {
            self.starts.push((self.now + self.rng.delay(LONGEST_RESTART), role));
        }
    }

    pub fn log(&self, line: std::fmt::Arguments<'_>) {
        tracing::info!(parent: None, "{:?}: {line}", self.now - self.start);
    }
}
