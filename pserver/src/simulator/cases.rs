//! Recognizes the hard cases of the protocol as they arise, so that a run can show that it met them.

use super::network::Pid;
use super::shard::Pserver;
use super::trainer::Trainer;
use super::workload::Workload;
use super::world::{Program, Role, World};

const DIES_WRITING: &str = "1a: a shard dies in a write that trainers are past";
const PULL_IN_REPLAY: &str = "1b: a pull waits on a replay";
const JOIN_IN_REPLAY: &str = "1c: a new trainer arrives in a replay";
const DIES_PUSHING: &str = "2a: a trainer dies with a checkpoint's push unapplied somewhere";
const CLAIM_IN_WRITE: &str = "2b: a new trainer claims during a write";
const PUSH_FORGOTTEN: &str = "3: a push leaves memory before a restarted shard has applied it";
const DIES_AFTER_EXIT: &str = "4a: a process dies after a trainer has exited 0";
const DIES_AT_LAST: &str = "4b: a process dies with the last checkpoint on some shards only";
const TWINS_AT_RESTART: &str = "5a: a shard dies while two processes have one rank";
const TWIN_TAKES_BACK: &str = "5b: a finished shard goes back after a trainer has exited 0";
const SET_ASIDE: &str = "6a: a damaged checkpoint is set aside";
const EMPTY_RANK: &str = "6b: a rank with no data dies";
const DIES_AT_PASS_END: &str = "6c: a process dies at a pass's end";
const DIES_COPYING: &str = "a shard dies with a row file half written";
const BUILDS_ON_COMPACTED: &str = "a row file is deleted while checkpoints build on older ones";
const STARTS_OVER: &str = "a trainer starts over";
const PARTIAL_WRITE: &str = "a write is partial";
const FINDS_NO_JOB: &str = "a trainer hears that shard 0 has no job";
const ASKS_IN_LOAD: &str = "a trainer asks for the stored job while shard 0 loads it";

pub const CASES: [&str; 19] = [
    DIES_WRITING,
    PULL_IN_REPLAY,
    JOIN_IN_REPLAY,
    DIES_PUSHING,
    CLAIM_IN_WRITE,
    PUSH_FORGOTTEN,
    DIES_AFTER_EXIT,
    DIES_AT_LAST,
    TWINS_AT_RESTART,
    TWIN_TAKES_BACK,
    SET_ASIDE,
    EMPTY_RANK,
    DIES_AT_PASS_END,
    DIES_COPYING,
    BUILDS_ON_COMPACTED,
    STARTS_OVER,
    PARTIAL_WRITE,
    FINDS_NO_JOB,
    ASKS_IN_LOAD,
];

impl World {
    fn pservers(&self) -> impl Iterator<Item = &Pserver> {
        self.processes.values().filter_map(|process| match &process.program {
            Program::Pserver(pserver) => Some(&**pserver),
            Program::Trainer(_) => None,
        })
    }

    fn trainers(&self) -> impl Iterator<Item = &Trainer> {
        self.processes.values().filter_map(|process| match &process.program {
            Program::Trainer(trainer) => Some(&**trainer),
            Program::Pserver(_) => None,
        })
    }

    /// The version of each shard that is behind where it once was.
    fn replaying(&self) -> impl Iterator<Item = u64> {
        self.pservers().filter_map(|pserver| {
            pserver
                .driver
                .shard
                .version()
                .filter(|&version| version < self.machines[pserver.index].furthest)
        })
    }

    fn has_a_trainer_exited(&self) -> bool {
        self.done.iter().any(|role| matches!(role, Role::Rank(_)))
    }

    fn note<const N: usize>(&self, cases: [(&'static str, bool); N]) {
        self.cases
            .borrow_mut()
            .extend(cases.into_iter().filter(|(_, arose)| *arose).map(|(name, _)| name));
    }

    pub fn note_turn(&self, pid: Pid) {
        match &self.processes[&pid].program {
            Program::Trainer(trainer) => {
                let (step, is_replaying) = (trainer.step(), self.replaying().next().is_some());
                let is_successor = trainer.is_resuming() && step == 0;
                let is_loading = |pserver: &Pserver| {
                    pserver.index == 0 && pserver.driver.shard.version().is_none()
                };
                self.note([
                    (PULL_IN_REPLAY, trainer.is_pulling() && is_replaying),
                    (JOIN_IN_REPLAY, is_successor && is_replaying),
                    (
                        CLAIM_IN_WRITE,
                        is_successor && self.pservers().any(|pserver| pserver.writing().is_some()),
                    ),
                    (
                        PUSH_FORGOTTEN,
                        self.setup.replay_memory == 0
                            && self
                                .replaying()
                                .any(|version| version + 2 == step.saturating_sub(1)),
                    ),
                    (STARTS_OVER, trainer.driver.session.stats().restarts > 0),
                    (FINDS_NO_JOB, trainer.has_found_no_job),
                    (ASKS_IN_LOAD, trainer.awaits_stored_job() && self.pservers().any(is_loading)),
                ]);
            }
            Program::Pserver(_) => self.note([(
                TWIN_TAKES_BACK,
                self.has_a_trainer_exited() && self.is_a_finished_shard_back(),
            )]),
        }
    }

    pub fn is_a_finished_shard_back(&self) -> bool {
        let last = self.setup.workload.steps + 1;
        self.pservers().any(|pserver| {
            self.machines[pserver.index].promised.contains(&last)
                && pserver.driver.shard.version().is_some_and(|version| version < last)
        })
    }

    pub fn note_kill(&self, pid: Pid) {
        let finished = self
            .machines
            .iter()
            .filter(|machine| machine.promised.contains(&(self.setup.workload.steps + 1)))
            .count();
        self.note([
            (DIES_AFTER_EXIT, self.has_a_trainer_exited()),
            (DIES_AT_LAST, (1..self.machines.len()).contains(&finished)),
            (DIES_AT_PASS_END, self.trainers().any(|trainer| Workload::ends_pass(trainer.step()))),
        ]);
        match &self.processes[&pid].program {
            Program::Pserver(pserver) => {
                let is_past = |version| self.trainers().any(|trainer| trainer.step() > version);
                let has_twin = |one: &Trainer| {
                    self.trainers().filter(|other| other.rank == one.rank).count() > 1
                };
                self.note([
                    (DIES_WRITING, pserver.writing().is_some_and(is_past)),
                    (DIES_COPYING, pserver.is_appending()),
                    (TWINS_AT_RESTART, self.trainers().any(has_twin)),
                ]);
            }
            Program::Trainer(trainer) => {
                let step = trainer.step();
                let is_unapplied = self.machines.iter().any(|machine| machine.furthest < step);
                self.note([
                    (DIES_PUSHING, step.is_multiple_of(self.setup.period) && is_unapplied),
                    (EMPTY_RANK, trainer.rank == 3),
                ]);
            }
        }
    }

    pub fn note_end(&self) {
        let is_set_aside = self
            .machines
            .iter()
            .any(|machine| !machine.disk.lock().versions(".damaged").is_empty());
        assert!(!is_set_aside || self.plan.has_damaged(), "a checkpoint was damaged by no fault");
        let partial_writes = self.network.lock().partial_writes;
        self.note([
            (SET_ASIDE, is_set_aside),
            (BUILDS_ON_COMPACTED, self.machines.iter().any(|machine| machine.has_compacted)),
            (PARTIAL_WRITE, partial_writes > 0),
        ]);
        (0..self.machines.len()).for_each(|machine| self.check_listed(machine));
    }

    /// Every checkpoint that a shard has listed must load.
    pub fn check_listed(&self, machine: usize) {
        if !self.plan.has_damaged() {
            for &version in &self.machines[machine].promised {
                let found = self.machines[machine].store(version).version();
                assert_eq!(found, version, "a listed checkpoint does not load");
            }
        }
    }
}
