//! Recognizes the hard cases of the protocol as they arise, so that a run can show that it met them.

use super::machine::Machine;
use super::network::Pid;
use super::plan::Fault;
use super::pserver::SimulatedPserver;
use super::rewritten::{self, PlannedWrite};
use super::trainer::SimulatedTrainer;
use super::workload::Workload;
use super::world::{Program, Role, World};
use crate::storage::DiskTask;
use crate::{Error, FailureKind, Origin, StepKind};

const DIES_WRITING: &str = "a shard dies in a write that trainers are past";
const PULL_IN_REPLAY: &str = "a pull waits on a replay";
const JOIN_IN_REPLAY: &str = "a new trainer arrives in a replay";
const DIES_PUSHING: &str = "a trainer dies with a checkpoint's push unapplied somewhere";
const CLAIM_IN_WRITE: &str = "a new trainer claims during a write";
const PUSH_FORGOTTEN: &str = "a push leaves memory before a restarted shard has applied it";
const DIES_AFTER_EXIT: &str = "a process dies after a trainer has exited 0";
const DIES_AT_LAST: &str = "a process dies with the last checkpoint on some shards only";
const DOUBLED_AT_RESTART: &str = "a shard dies while two processes have one rank";
const FINISHED_ROLLS_BACK: &str = "a finished shard rolls back after a trainer has exited 0";
const SET_ASIDE: &str = "a damaged checkpoint is set aside";
const EMPTY_RANK: &str = "a rank with no data dies";
const DIES_AT_PASS_END: &str = "a process dies at a pass's end";
const DIES_COPYING: &str = "a shard dies with a row file half written";
const BUILDS_ON_COMPACTED: &str = "a row file is deleted while checkpoints build on older ones";
const STARTS_OVER: &str = "a trainer starts over";
const PARTIAL_WRITE: &str = "a write is partial";
const FINDS_NO_JOB: &str = "a trainer hears that shard 0 has no job";
const ASKS_IN_LOAD: &str = "a trainer asks for the stored job while shard 0 loads it";
const SHARD_OUT_OF_MEMORY: &str = "a shard ends the job at its memory limit";
const LOAD_OUT_OF_MEMORY: &str = "a shard meets its memory limit in a load";
const HEARS_OUT_OF_MEMORY: &str = "a trainer hears that a shard has met its memory limit";
const GIVES_UP_ON_DISK: &str = "a shard gives up on its hung disk";
const HEARS_OF_TIMEOUT: &str = "a trainer hears that a shard has waited out its timeout";
const READ_IN_REPLAY: &str = "a scan or an inspection waits on a replay";
const REPLAYS_HYPERPARAMETERS: &str = "a shard replays a step's own hyperparameters";
const REPLAYS_ROW_WISE: &str = "a shard replays row-wise Adagrad";
const REPLAYS_WRITE: &str = "a shard replays a write and gradients in one step";
const REPLAYS_CLEAR: &str = "a shard replays a clear";
const REPLAYS_INITIALIZER: &str = "a shard replays a new initializer";
const REPLAYS_HAS_MORE: &str = "a shard replays a step in which a rank has more";
const REPLAYS_LOAD: &str = "a shard replays a load";
const REPLAYS_SAVE: &str = "a shard replays a save";
const CLEARS_COPYING: &str = "a table is cleared while a checkpoint copies rows";
const DIES_SAVING: &str = "a shard dies while a trainer waits until a save is on disk";
const SAVE_AFTER_PERIOD: &str =
    "a process dies in a save that directly follows a periodic checkpoint";
const SAVE_BEFORE_PERIOD: &str =
    "a process dies in a save that directly precedes a periodic checkpoint";
const DIES_AHEAD: &str = "a shard dies with a pull ahead in flight";
const DIES_STREAMING: &str = "a trainer dies while a shard has staged chunks";
const AHEAD_IN_REPLAY: &str = "a pull ahead waits on a replay";
const AHEAD_OF_CLEAR: &str = "a pull is ahead of a step that clears a table";
const SKIPS: &str = "a periodic checkpoint is skipped";
const FILLS_IN: &str = "a shard writes a checkpoint that was skipped before a crash";
const WAITS_FOR_ROOM: &str = "a trainer waits for a checkpoint because its replay memory is full";
const UNDOES: &str = "a shard rolls back by its undo log";
const UNDOES_CHECKPOINT: &str = "a shard undoes the period before its newest checkpoint";
const DAMAGES_COPY: &str = "a file of a second copy is damaged";
const DAMAGES_PARITY: &str = "a parity file is damaged";
const DAMAGES_UNFINISHED: &str = "a file is damaged before it has its name";
const REPAIRS_FROM_PARITY: &str = "a file is repaired from parity";
const REPAIRS_FROM_COPY: &str = "a file is repaired from the second copy";
const REWRITES_ROWS: &str = "a shard learns that it cannot build on its row files";
const ABANDONS: &str = "a checkpoint is abandoned";
const STALLS: &str = "a task stalls because the holder is away";
const LOSES_DISK_SENDING: &str = "a disk is lost while its shard waits for the holder";
const LOSES_DISK_HOLDING: &str = "a holder's disk is lost while an owner waits for it";
const LOSES_AGAIN: &str = "a disk is lost after an earlier loss has healed";
const DIES_BETWEEN_RANKS: &str = "a trainer dies when only some of its ranks have pushed";
const DIES_IN_EXTRA: &str = "a shard dies while it writes a checkpoint that a rank has requested";
const HEALS_ALONE: &str = "a loss heals while the trainers are frozen";
const DIES_RESTORING: &str = "a process dies while a shard is restored";
const GOES_BACK_TO_STORE: &str = "a running shard fetches the object store's older versions";
const AWAITS_LAST_UPLOAD: &str = "a process dies while the last version waits for the object store";
const DIES_MOVING: &str = "a process dies while a shard is built from earlier ones";
const MOVES_IN_MOVE: &str = "the shards change again before a move has finished";
const DAMAGES_IN_MOVE: &str = "a file is damaged in the middle of a move";
const MOVES_FROM_STORE: &str = "a move reads the object store";
const MOVES_UNTRAINED: &str = "a job moves at version 0";
const MOVE_FAILS: &str = "a move finds its version damaged beyond repair";

/// A run of the default number of seeds fails unless each of these cases arises.
pub const CASES: [&str; 69] = [
    DIES_WRITING,
    PULL_IN_REPLAY,
    JOIN_IN_REPLAY,
    DIES_PUSHING,
    CLAIM_IN_WRITE,
    PUSH_FORGOTTEN,
    DIES_AFTER_EXIT,
    DIES_AT_LAST,
    DOUBLED_AT_RESTART,
    FINISHED_ROLLS_BACK,
    SET_ASIDE,
    EMPTY_RANK,
    DIES_AT_PASS_END,
    DIES_COPYING,
    BUILDS_ON_COMPACTED,
    STARTS_OVER,
    PARTIAL_WRITE,
    FINDS_NO_JOB,
    ASKS_IN_LOAD,
    SHARD_OUT_OF_MEMORY,
    LOAD_OUT_OF_MEMORY,
    HEARS_OUT_OF_MEMORY,
    GIVES_UP_ON_DISK,
    HEARS_OF_TIMEOUT,
    READ_IN_REPLAY,
    REPLAYS_HYPERPARAMETERS,
    REPLAYS_ROW_WISE,
    REPLAYS_WRITE,
    REPLAYS_CLEAR,
    REPLAYS_INITIALIZER,
    REPLAYS_HAS_MORE,
    REPLAYS_LOAD,
    REPLAYS_SAVE,
    CLEARS_COPYING,
    DIES_SAVING,
    SAVE_AFTER_PERIOD,
    SAVE_BEFORE_PERIOD,
    DIES_AHEAD,
    DIES_STREAMING,
    AHEAD_IN_REPLAY,
    AHEAD_OF_CLEAR,
    SKIPS,
    FILLS_IN,
    WAITS_FOR_ROOM,
    UNDOES,
    UNDOES_CHECKPOINT,
    DAMAGES_COPY,
    DAMAGES_PARITY,
    DAMAGES_UNFINISHED,
    REPAIRS_FROM_PARITY,
    REPAIRS_FROM_COPY,
    REWRITES_ROWS,
    ABANDONS,
    STALLS,
    LOSES_DISK_SENDING,
    LOSES_DISK_HOLDING,
    LOSES_AGAIN,
    HEALS_ALONE,
    DIES_BETWEEN_RANKS,
    DIES_IN_EXTRA,
    DIES_RESTORING,
    GOES_BACK_TO_STORE,
    AWAITS_LAST_UPLOAD,
    DIES_MOVING,
    MOVES_IN_MOVE,
    DAMAGES_IN_MOVE,
    MOVES_FROM_STORE,
    MOVES_UNTRAINED,
    MOVE_FAILS,
];

impl World {
    pub fn pservers(&self) -> impl Iterator<Item = &SimulatedPserver> {
        self.processes.values().filter_map(|process| match &process.program {
            Program::Pserver(pserver) => Some(&**pserver),
            Program::Trainer(_) => None,
        })
    }

    pub fn trainers(&self) -> impl Iterator<Item = &SimulatedTrainer> {
        self.processes.values().filter_map(|process| match &process.program {
            Program::Trainer(trainer) => Some(&**trainer),
            Program::Pserver(_) => None,
        })
    }

    /// The version of each shard that is behind where it once was.
    fn replaying(&self) -> impl Iterator<Item = u64> {
        self.pservers().filter_map(|pserver| {
            let furthest = self.machines[pserver.index].furthest_version;
            pserver.driver.shard.version().filter(|&version| version < furthest)
        })
    }

    fn has_a_trainer_exited(&self) -> bool {
        self.done.iter().any(|role| matches!(role, Role::Worker(_)))
    }

    /// Records each case that is paired with `true`.
    fn note<const N: usize>(&self, cases: [(&'static str, bool); N]) {
        for (name, has_arisen) in cases {
            if has_arisen {
                self.cases.borrow_mut().insert(name);
            }
        }
    }

    pub fn note_turn(&self, pid: Pid) {
        match &self.processes[&pid].program {
            Program::Trainer(trainer) => {
                let (step, is_replaying) = (trainer.step(), self.replaying().next().is_some());
                let is_new_trainer = trainer.is_resuming() && step == 0;
                // With no replay memory, a trainer holds only its last two pushes.
                let has_forgotten_a_push = self.scenario.replay_memory == 0
                    && self.replaying().any(|version| version + 3 == step);
                let is_loading = |pserver: &SimulatedPserver| {
                    pserver.index == 0 && pserver.driver.shard.version().is_none()
                };
                let is_ahead = trainer.has_pull_ahead();
                let mut writes = self.scenario.workload.planned_writes(step);
                self.note([
                    (AHEAD_IN_REPLAY, is_ahead && is_replaying),
                    (AHEAD_OF_CLEAR, is_ahead && writes.any(|write| write == PlannedWrite::Clear)),
                    (WAITS_FOR_ROOM, trainer.is_waiting_for_room()),
                    (PULL_IN_REPLAY, trainer.is_pulling() && is_replaying),
                    (READ_IN_REPLAY, trainer.is_reading_tables() && is_replaying),
                    (JOIN_IN_REPLAY, is_new_trainer && is_replaying),
                    (
                        CLAIM_IN_WRITE,
                        is_new_trainer
                            && self.pservers().any(|pserver| pserver.writing().is_some()),
                    ),
                    (PUSH_FORGOTTEN, has_forgotten_a_push),
                    (STARTS_OVER, trainer.driver.session.stats().restarts > 0),
                    (FINDS_NO_JOB, trainer.has_found_no_job),
                    (ASKS_IN_LOAD, trainer.awaits_stored_job() && self.pservers().any(is_loading)),
                ]);
            }
            Program::Pserver(pserver) => {
                self.note([(
                    FINISHED_ROLLS_BACK,
                    self.has_a_trainer_exited() && self.has_finished_shard_rolled_back(),
                )]);
                if let Some(DiskTask::Revert { version, store }) = pserver.driver.disk_tasks.front()
                {
                    let is_past_checkpoint =
                        *version < store.version() && store.can_undo_to(store.version());
                    self.note([(UNDOES, true), (UNDOES_CHECKPOINT, is_past_checkpoint)]);
                }
                if let Some(DiskTask::Reshard(task)) = pserver.driver.disk_tasks.front() {
                    let reads_store = !task.shards_in_store.is_empty();
                    self.note([
                        (MOVES_FROM_STORE, reads_store),
                        (MOVES_UNTRAINED, task.version == 0),
                    ]);
                }
                let has_holder = self.scenario.holder_of(pserver.index).is_some();
                let has_repaired = pserver.report.repaired_files > 0 && self.plan.has_damaged();
                assert!(
                    self.plan.has_damaged() || !pserver.has_abandoned,
                    "a file was damaged by no fault"
                );
                self.note([
                    (REPAIRS_FROM_PARITY, has_repaired && !has_holder),
                    (
                        REPAIRS_FROM_COPY,
                        has_repaired && !self.scenario.always_writes_parity && has_holder,
                    ),
                    (REWRITES_ROWS, pserver.report.must_rewrite_rows),
                    (ABANDONS, pserver.has_abandoned),
                    (STALLS, pserver.has_stalled),
                    (MOVE_FAILS, pserver.has_failed_to_reshard),
                    (
                        GOES_BACK_TO_STORE,
                        matches!(
                            pserver.driver.disk_tasks.front(),
                            Some(DiskTask::FetchFromStore(_))
                        ),
                    ),
                ]);
                self.note_steps(pserver);
            }
        }
    }

    /// Records what is in the steps that a shard replays, or applies while it copies rows.
    fn note_steps(&self, pserver: &SimulatedPserver) {
        let (workload, shard) = (self.scenario.workload, &pserver.driver.shard);
        let Some(step) = shard.version() else { return };
        let clears = |step| workload.planned_writes(step).any(|write| write == PlannedWrite::Clear);
        self.note([(CLEARS_COPYING, shard.copying().is_some_and(|from| (from..step).any(clears)))]);
        let Machine { durable_checkpoints, furthest_version, .. } = &self.machines[pserver.index];
        let (period, written) = (self.scenario.period.steps(), shard.writing());
        let lacks_it = !durable_checkpoints.contains(&step) && written != Some(step);
        let is_on_another_disk =
            self.machines.iter().any(|it| it.durable_checkpoints.contains(&step));
        let is_excused = shard.has_ended()
            || self.plan.has_damaged()
            || self.moves.is_unfinished
            || self.plan.has_fired(Fault::SecondProcess);
        assert!(
            !(lacks_it && is_on_another_disk) || is_excused,
            "a shard has skipped a checkpoint that another shard has"
        );
        let is_before_another = |version| durable_checkpoints.last() > Some(&version);
        self.note([
            (SKIPS, lacks_it && step.is_multiple_of(period) && step == *furthest_version),
            (FILLS_IN, written.is_some_and(is_before_another) && !self.plan.has_damaged()),
        ]);
        if step >= self.machines[pserver.index].furthest_version.min(workload.steps) {
            return;
        }
        let has_gradients = workload.total_samples(step) > 0;
        let has_write =
            |is_wanted: fn(PlannedWrite) -> bool| workload.planned_writes(step).any(is_wanted);
        self.note([
            (REPLAYS_HYPERPARAMETERS, has_gradients && rewritten::rate(step) != rewritten::rate(0)),
            (REPLAYS_ROW_WISE, has_gradients),
            (
                REPLAYS_WRITE,
                has_gradients && has_write(|write| matches!(write, PlannedWrite::Rows { .. })),
            ),
            (REPLAYS_CLEAR, clears(step)),
            (
                REPLAYS_INITIALIZER,
                has_write(|write| matches!(write, PlannedWrite::InitialValue(_))),
            ),
            (REPLAYS_HAS_MORE, workload.has_more(step)),
            (REPLAYS_LOAD, workload.kind(step) == StepKind::Load),
            (REPLAYS_SAVE, workload.kind(step) == StepKind::Save),
        ]);
    }

    pub fn has_finished_shard_rolled_back(&self) -> bool {
        let last = self.scenario.workload.steps + 1;
        self.pservers().any(|pserver| {
            self.machines[pserver.index].durable_checkpoints.contains(&last)
                && pserver.driver.shard.version().is_some_and(|version| version < last)
        })
    }

    pub fn note_damage(&self, name: &str) {
        self.note([
            (DAMAGES_COPY, name.contains("copy-of")),
            (DAMAGES_IN_MOVE, self.moves.is_unfinished),
            (DAMAGES_PARITY, name.ends_with(".parity")),
            (DAMAGES_UNFINISHED, name.ends_with(".part")),
        ]);
    }

    pub fn note_lost_disk(&self, machine: usize) {
        let mut waiting = self.pservers().filter(|it| it.awaits_holder()).map(|it| it.index);
        self.note([
            (
                LOSES_DISK_SENDING,
                self.pservers().any(|it| it.index == machine && it.awaits_holder()),
            ),
            (
                LOSES_DISK_HOLDING,
                waiting.any(|owner| self.scenario.holder_of(owner) == Some(machine)),
            ),
            (LOSES_AGAIN, self.plan.has_damaged()),
        ]);
    }

    pub fn note_change_of_shards(&self) {
        let has_begun = self.machines.iter().any(|it| it.generation != self.generation());
        self.note([(MOVES_IN_MOVE, self.moves.is_unfinished && has_begun)]);
    }

    pub fn note_healing(&self) {
        self.note([(HEALS_ALONE, true)]);
    }

    pub fn note_kill(&self, pid: Pid) {
        let last = self.scenario.workload.steps + 1;
        let has_last = |machine: &&Machine| machine.durable_checkpoints.contains(&last);
        let finished = self.machines.iter().filter(has_last).count();
        let (workload, period) = (self.scenario.workload, self.scenario.period.steps());
        // Whether a shard writes a save that is off the period, and this far from a periodic checkpoint.
        let is_saving_beside = |offset: i64| {
            self.pservers().filter_map(SimulatedPserver::writing).any(|version| {
                !version.is_multiple_of(period)
                    && workload.kind(version - 1) == StepKind::Save
                    && version.wrapping_add_signed(offset).is_multiple_of(period)
            })
        };
        self.note([
            (SAVE_AFTER_PERIOD, is_saving_beside(-1)),
            (SAVE_BEFORE_PERIOD, is_saving_beside(1)),
            (DIES_RESTORING, self.pservers().any(SimulatedPserver::is_restoring)),
            (DIES_MOVING, self.pservers().any(SimulatedPserver::is_resharding)),
            (DIES_AFTER_EXIT, self.has_a_trainer_exited()),
            (DIES_AT_LAST, (1..self.machines.len()).contains(&finished)),
            (
                AWAITS_LAST_UPLOAD,
                self.pservers().any(|it| it.driver.shard.unstored_last_version().is_some()),
            ),
            (DIES_AT_PASS_END, self.trainers().any(|trainer| Workload::ends_pass(trainer.step()))),
        ]);
        match &self.processes[&pid].program {
            Program::Pserver(pserver) => {
                let is_past = |version| self.trainers().any(|trainer| trainer.step() > version);
                let is_extra = |version: u64| {
                    !version.is_multiple_of(period)
                        && self.scenario.workload.kind(version - 1) == StepKind::Update
                };
                let is_doubled = |one: &SimulatedTrainer| {
                    self.trainers().filter(|other| other.worker == one.worker).count() > 1
                };
                self.note([
                    (DIES_WRITING, pserver.writing().is_some_and(is_past)),
                    (DIES_SAVING, self.trainers().any(SimulatedTrainer::is_waiting_until_saved)),
                    (DIES_AHEAD, self.trainers().any(SimulatedTrainer::has_pull_ahead)),
                    (DIES_COPYING, pserver.is_appending()),
                    (DIES_IN_EXTRA, pserver.writing().is_some_and(is_extra)),
                    (DOUBLED_AT_RESTART, self.trainers().any(is_doubled)),
                ]);
            }
            Program::Trainer(trainer) => {
                let step = trainer.step();
                let is_unapplied =
                    self.machines.iter().any(|machine| machine.furthest_version < step);
                self.note([
                    (DIES_PUSHING, step.is_multiple_of(period) && is_unapplied),
                    (DIES_STREAMING, self.pservers().any(|it| it.driver.shard.has_staged_chunks())),
                    (EMPTY_RANK, trainer.ranks.contains(&3)),
                    (DIES_BETWEEN_RANKS, trainer.is_between_ranks()),
                ]);
            }
        }
    }

    pub fn note_failure(&self, pid: Pid, error: &Error) {
        let is_memory = error.kind() == FailureKind::Memory;
        let is_timeout = error.kind() == FailureKind::Timeout;
        match &self.processes[&pid].program {
            Program::Pserver(pserver) => {
                assert_eq!(error.origin(), None, "no simulated trainer aborts its job");
                self.note([
                    (SHARD_OUT_OF_MEMORY, is_memory),
                    (LOAD_OUT_OF_MEMORY, is_memory && pserver.driver.shard.version().is_none()),
                    (GIVES_UP_ON_DISK, is_timeout && pserver.is_disk_hung()),
                ]);
            }
            Program::Trainer(_) => {
                let is_from_shard = matches!(error.origin(), Some(Origin::Shard(_)));
                self.note([
                    (HEARS_OUT_OF_MEMORY, is_memory && is_from_shard),
                    (HEARS_OF_TIMEOUT, is_timeout && is_from_shard),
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
        self.check_durable_checkpoints();
    }
}
