//! One simulated job: its processes, the clock, a supervisor that restarts them, and the verdict.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mio::Token;
use outrigger_transport::{Address, Options, Readiness};

use super::Coverage;
use super::faults::{Fault, Plan};
use super::network::{Network, Pid};
use super::rng::SeededRng;
use super::shard::{Machine, Pserver};
use super::trainer::Trainer;
use super::workload::{Outcome, References, Workload};
use crate::placement::Layout;
use crate::store::ChunkConfig;
use crate::{Error, SERVICE, Severity};

pub const SILENCE: Duration = Duration::from_secs(3);
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(120);
const LONGEST_RESTART: Duration = Duration::from_secs(2);
/// A job that is not over this long after its last fault, or after this many events, never will be.
pub const LONGEST_RUN: Duration = Duration::from_secs(600);
const MOST_EVENTS: u64 = 2_000_000;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub workload: Workload,
    pub layout: Layout,
    pub period: u64,
    pub replay_memory: u64,
    pub longest_disk_task: Duration,
    pub chunk_config: ChunkConfig,
    window: usize,
    longest_delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Shard(usize),
    Rank(u32),
}

pub enum Program {
    Pserver(Box<Pserver>),
    Trainer(Box<Trainer>),
}

pub struct Process {
    pub program: Program,
    events: Vec<(Token, Readiness)>,
    pub frozen_until: Instant,
}

pub struct World {
    pub setup: Setup,
    pub rng: SeededRng,
    pub now: Instant,
    start: Instant,
    pub last_fault: Instant,
    pub network: Network,
    pub machines: Vec<Machine>,
    /// Each rank's result, once it has recorded one.
    pub records: Vec<Option<u64>>,
    pub processes: BTreeMap<Pid, Process>,
    next_pid: Pid,
    starts: Vec<(Instant, Role)>,
    /// Those that have exited with status 0.
    pub done: Vec<Role>,
    pub plan: Plan,
    pub cases: RefCell<BTreeSet<&'static str>>,
    events: u64,
}

pub struct Report {
    pub events: u64,
    pub duration: Duration,
    pub coverage: Coverage,
}

#[derive(Clone, Copy)]
enum Event {
    Arrival(usize),
    Turn(Pid),
    Start(usize),
}

impl Setup {
    pub fn address(shard: usize) -> Address {
        Address::new("127.0.0.1", 7000 + shard as u16)
    }
}

impl Process {
    pub fn role(&self) -> Role {
        match &self.program {
            Program::Pserver(pserver) => Role::Shard(pserver.index),
            Program::Trainer(trainer) => Role::Rank(trainer.rank),
        }
    }

    fn wake_at(&self, now: Instant) -> Option<Instant> {
        let due = match &self.program {
            _ if !self.events.is_empty() => Some(now),
            Program::Pserver(pserver) => Some(pserver.wake_at(now)),
            Program::Trainer(trainer) => trainer.wake_at(),
        };
        due.map(|due| due.max(self.frozen_until))
    }
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = SeededRng::new(seed);
        let millis = Duration::from_millis;
        let setup = Setup {
            workload: Workload {
                trainers: rng.pick(&[1, 2, 2, 2, 3, 3, 3, 4]).unwrap(),
                steps: rng.within(7..=12) as u64,
            },
            layout: Layout {
                dense: rng.pick(&[1, 2, 2, 2, 3]).unwrap(),
                sparse: rng.one_in(6).into(),
            },
            period: rng.pick(&[1, 2, 2, 3, 3, 5]).unwrap(),
            replay_memory: if rng.one_in(3) { 0 } else { u64::MAX },
            longest_disk_task: millis(rng.pick(&[1, 20, 200]).unwrap()),
            chunk_config: ChunkConfig {
                inline_bytes: rng.pick(&[0, 0, 200, usize::MAX]).unwrap(),
                ..ChunkConfig::TINY
            },
            window: rng.pick(&[150, 1000, 1 << 16, 1 << 16]).unwrap(),
            longest_delay: millis(rng.pick(&[1, 1, 10]).unwrap()),
        };
        let plan = Plan::new(&mut rng, setup);
        Self::with(setup, plan, rng)
    }

    pub fn undisturbed(workload: Workload) -> Self {
        let (layout, short) = (Layout { dense: 1, sparse: 0 }, Duration::from_micros(10));
        let setup = Setup {
            workload,
            layout,
            period: 100,
            replay_memory: 0,
            longest_disk_task: short,
            chunk_config: ChunkConfig::default(),
            window: 1 << 16,
            longest_delay: short,
        };
        Self::with(setup, Plan::default(), SeededRng::new(0))
    }

    fn with(setup: Setup, plan: Plan, mut rng: SeededRng) -> Self {
        let now = Instant::now();
        let roles = (0..setup.layout.shards())
            .map(Role::Shard)
            .chain((0..setup.workload.trainers).map(Role::Rank));
        Self {
            setup,
            now,
            start: now,
            last_fault: now,
            network: Network::new(
                now,
                SeededRng::new(rng.word()),
                setup.window,
                setup.longest_delay,
            ),
            machines: (0..setup.layout.shards()).map(|_| Machine::default()).collect(),
            records: vec![None; setup.workload.trainers as usize],
            processes: BTreeMap::new(),
            next_pid: 0,
            starts: roles.map(|role| (now + rng.delay(LONGEST_RESTART), role)).collect(),
            done: Vec::new(),
            plan,
            cases: RefCell::default(),
            events: 0,
            rng,
        }
    }

    /// Panics unless the job ends with the bits of an undisturbed run.
    pub fn run(mut self, references: &mut References) -> Report {
        let expected = references.of(self.setup.workload);
        tracing::info!("{:?}", self.setup);
        assert_eq!(self.run_to_end(), *expected);
        let mut coverage = Coverage::new();
        for name in self
            .plan
            .fired
            .iter()
            .map(|fault| format!("{fault:?}"))
            .chain(self.cases.take().into_iter().map(String::from))
        {
            *coverage.entry(name).or_default() += 1;
        }
        Report { events: self.events, duration: self.now - self.start, coverage }
    }

    pub fn run_to_end(&mut self) -> Outcome {
        let mut due = Vec::new();
        while !self.processes.is_empty() || !self.starts.is_empty() {
            assert!(
                self.now - self.last_fault < LONGEST_RUN && self.events < MOST_EVENTS,
                "the job hangs"
            );
            self.events += 1;
            self.find_due_events(&mut due);
            match self.rng.pick(&due).unwrap().0 {
                Event::Arrival(end) => self.network.lock().deliver(end),
                Event::Turn(pid) => self.run_process(pid),
                Event::Start(index) => {
                    let (_, role) = self.starts.swap_remove(index);
                    self.spawn(role);
                }
            }
            self.maybe_strike();
            for (pid, token, readiness) in self.network.lock().events.drain(..) {
                self.processes
                    .get_mut(&pid)
                    .into_iter()
                    .for_each(|process| process.events.push((token, readiness)));
            }
        }
        self.note_end();
        let stores: Vec<_> = self.machines.iter().map(|machine| machine.store(u64::MAX)).collect();
        assert!(
            stores.iter().all(|store| store.progress.is_last),
            "the last step is not on every disk"
        );
        self.setup
            .workload
            .outcome(self.records.iter().map(|record| record.unwrap()).collect(), &stores)
    }

    /// Moves the clock to the next event, and lists all that are due by then.
    fn find_due_events(&mut self, due: &mut Vec<(Event, Instant)>) {
        let mut wires = self.network.lock();
        due.clear();
        due.extend(wires.arrivals().map(|(end, at)| (Event::Arrival(end), at)));
        due.extend(
            self.processes
                .iter()
                .filter_map(|(&pid, process)| Some((Event::Turn(pid), process.wake_at(self.now)?))),
        );
        due.extend(
            self.starts.iter().enumerate().map(|(index, (at, _))| (Event::Start(index), *at)),
        );
        self.now = self.now.max(
            due.iter().map(|(_, at)| *at).min().expect("every process waits, with no deadline"),
        );
        wires.now = self.now;
        due.retain(|(_, at)| *at <= self.now);
    }

    pub fn spawn(&mut self, role: Role) {
        let pid = self.next_pid;
        self.next_pid += 1;
        self.log(format_args!("{role:?} starts as process {pid}"));
        let mut options = Options::new(self.network.transport_of(pid), SERVICE);
        (options.reconnect_timeout, options.silence_timeout) = (RECONNECT_TIMEOUT, SILENCE);
        options.incarnation = self.rng.word();
        let program = match role {
            Role::Shard(index) => Program::Pserver(
                Pserver::start(index, self.setup, &options, &self.machines[index], self.now).into(),
            ),
            Role::Rank(rank) => {
                let has_record = self.records[rank as usize].is_some();
                Program::Trainer(
                    Trainer::start(rank, self.setup, &options, has_record, self.now).into(),
                )
            }
        };
        self.processes.insert(pid, Process { program, events: Vec::new(), frozen_until: self.now });
    }

    fn run_process(&mut self, pid: Pid) {
        let process = self.processes.get_mut(&pid).unwrap();
        let role = process.role();
        let _span = tracing::info_span!("", at = ?(self.now - self.start), pid, ?role).entered();
        let events = process.events.drain(..);
        let result = match &mut process.program {
            Program::Pserver(pserver) => {
                events
                    .for_each(|(token, readiness)| pserver.driver.server.notify(token, readiness));
                pserver.run(self.now, &mut self.machines[pserver.index], &mut self.rng)
            }
            Program::Trainer(trainer) => {
                events.for_each(|(token, readiness)| trainer.driver.notify(token, readiness));
                let result = trainer.run(
                    self.now,
                    !self.machines[0].promised.is_empty(),
                    &mut self.records[trainer.rank as usize],
                    &mut self.rng,
                );
                let may_start_over = self.setup.replay_memory == 0
                    || self.plan.has_damaged()
                    || self.plan.has_fired(Fault::SecondProcess);
                assert!(
                    may_start_over || trainer.driver.session.stats().restarts == 0,
                    "a trainer that held 2K pushes started over"
                );
                result
            }
        };
        match result {
            None => self.note_turn(pid),
            Some(Ok(())) => {
                self.log(format_args!("{role:?} exits 0"));
                self.done.push(role);
                self.processes.remove(&pid);
                self.wake_sleepers();
            }
            Some(Err(error)) => {
                self.log(format_args!("{role:?} exits: {error}"));
                self.processes.remove(&pid);
                assert!(self.is_excused(role, &error), "{role:?} failed: {error}");
                self.restart_later(role);
            }
        }
    }

    fn is_excused(&self, role: Role, error: &Error) -> bool {
        match (role, error) {
            (Role::Shard(_), Error::Disk { .. }) => self.plan.has_fired(Fault::FullDisk),
            (Role::Rank(rank), _) if self.plan.doubled_ranks.contains(&rank) => match error {
                Error::Refused { reason, severity: Severity::Fatal, .. } => {
                    reason.contains("has taken rank")
                }
                // The replaced process slept until its lists, or the job, were out of date.
                Error::Inconsistent(cause) => cause.contains("no checkpoint is on every shard"),
                Error::Transport(_) => self.records[rank as usize].is_some(),
                _ => false,
            },
            _ => false,
        }
    }

    pub fn restart_later(&mut self, role: Role) {
        let stands_in = |(pid, process): (&Pid, &Process)| {
            process.role() == role && !self.plan.sleepers.contains(pid)
        };
        let is_starting = self.starts.iter().any(|(_, starting)| *starting == role);
        if !self.done.contains(&role) && !is_starting && !self.processes.iter().any(stands_in) {
            self.starts.push((self.now + self.rng.delay(LONGEST_RESTART), role));
        }
    }

    pub fn log(&self, line: std::fmt::Arguments<'_>) {
        tracing::info!(parent: None, "{:?}: {line}", self.now - self.start);
    }
}
