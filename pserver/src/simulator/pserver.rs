//! A simulated pserver: the shipped shard, server and storage, with a disk that takes its time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::Token;
use outrigger_transport::{Options, Poller, Readiness, Server};

use super::machine::Machine;
use super::memory::SimulatedGauge;
use super::moves::{OtherDisks, SharedDisks};
use super::object_store::{Bucket, SimulatedUploader};
use super::rng::SeededRng;
use super::scenario::Scenario;
use crate::Error;
use crate::server::driver::ShardDriver;
use crate::shard::{Shard, ShardConfig};
use crate::storage::{
    CheckpointFolder, DiskDone, DiskTask, HeldCopies, StorageReport, StorageWorker, VisibleFolders,
};
use crate::store::Allocator;

/// One pserver process with one shard. It does its disk's tasks on its own turns, after a delay.
pub struct SimulatedPserver {
    pub index: usize,
    pub driver: ShardDriver,
    worker: StorageWorker,
    held_copies: HeldCopies,
    uploader: Option<SimulatedUploader>,
    gauge: SimulatedGauge,
    longest_task: Duration,
    disk_state: DiskState,
    /// When the oldest request for the held copies is served.
    held_task_due: Option<Instant>,
    /// Whether the worker's present or last task restores the folder.
    was_restoring: bool,
    /// Whether that task builds a shard of a new generation.
    was_resharding: bool,
    pub has_failed_to_reshard: bool,
    pub report: StorageReport,
    pub has_abandoned: bool,
    pub has_stalled: bool,
}

/// What a simulated pserver's disk is doing with the shard's tasks.
#[derive(Clone, Copy, PartialEq)]
enum DiskState {
    Idle,
    /// The oldest task goes to the worker at this time.
    BusyUntil(Instant),
    /// Nothing on this disk will ever be done again.
    Hung,
}

impl SimulatedPserver {
    pub fn start(
        index: usize,
        scenario: Scenario,
        options: &Options,
        machine: &Machine,
        (bucket, shared_disks): (Option<&Bucket>, &SharedDisks),
        now: Instant,
        rng: &mut SeededRng,
    ) -> Self {
        let (gauge, path) = (SimulatedGauge::default(), format!("shard-{index}"));
        let allocator = Allocator::new(scenario.chunk_config, Some(gauge.budget()))
            .with_hash_seed(rng.next_u64());
        let config = ShardConfig {
            folder: path,
            timeout: options.reconnect_timeout,
            memory_limit: u64::MAX,
            new_storage_id: rng.next_u64(),
            keeps_second_copy: scenario.keeps_second_copies,
        };
        let others = OtherDisks { all: shared_disks.clone(), own: machine.disk.clone() };
        let files =
            VisibleFolders { own: Arc::new(machine.disk.clone()), others: Some(Arc::new(others)) };
        let poller = Poller::new().unwrap();
        let server = Server::bind(&Scenario::address(index), options, &poller, now).unwrap();
        let mut folder =
            CheckpointFolder::new(files.clone(), scenario.storage_config, rng.next_u64() as u32);
        folder.always_writes_parity = scenario.always_writes_parity;
        folder.expected_shards = rng.one_in(2).then_some(scenario.layout.shards());
        let mut shard = Shard::new(config, allocator.clone(), now);
        let uploader = bucket.zip(scenario.longest_upload).map(|(bucket, longest)| {
            SimulatedUploader::start(bucket, longest, &mut shard, &mut folder)
        });
        Self {
            index,
            driver: ShardDriver::new(shard, server),
            uploader,
            worker: StorageWorker::new(folder, allocator, options.clone(), poller, now),
            held_copies: HeldCopies::new(files, scenario.storage_config, now),
            gauge,
            longest_task: scenario.longest_disk_task,
            disk_state: DiskState::Idle,
            held_task_due: None,
            was_restoring: false,
            was_resharding: false,
            has_failed_to_reshard: false,
            report: StorageReport::default(),
            has_abandoned: false,
            has_stalled: false,
        }
    }

    pub fn notify(&mut self, token: Token, readiness: Readiness) {
        if !self.worker.notify(token, readiness) {
            self.driver.server.notify(token, readiness);
        }
    }

    pub fn wake_at(&self, now: Instant) -> Instant {
        let task_due = match self.disk_state {
            DiskState::Hung => return self.driver.wake_at(now),
            DiskState::BusyUntil(due) => Some(due),
            DiskState::Idle => None,
        };
        let disk = [
            task_due,
            self.held_task_due,
            self.uploader.as_ref().and_then(SimulatedUploader::wake_at),
            self.worker.wake_at(now),
            Some(self.held_copies.wake_at()),
        ];
        disk.into_iter().flatten().fold(self.driver.wake_at(now), Instant::min)
    }

    /// The version whose checkpoint is being written.
    pub fn writing(&self) -> Option<u64> {
        self.driver.shard.writing()
    }

    pub fn is_appending(&self) -> bool {
        matches!(self.driver.disk_tasks.front(), Some(DiskTask::Append { .. }))
    }

    /// Whether a task or the upkeep is waiting for the holder.
    pub fn awaits_holder(&self) -> bool {
        !self.worker.is_idle()
    }

    pub fn is_restoring(&self) -> bool {
        self.was_restoring && self.awaits_holder()
    }

    pub fn is_resharding(&self) -> bool {
        self.was_resharding && self.awaits_holder()
    }

    pub fn is_disk_hung(&self) -> bool {
        self.disk_state == DiskState::Hung
    }

    /// Makes the disk hang in its present task, and says whether it had one.
    pub fn hang_disk(&mut self, now: Instant) -> bool {
        let is_busy = matches!(self.disk_state, DiskState::BusyUntil(_));
        if is_busy {
            self.disk_state = DiskState::Hung;
            self.driver.shard.note_disk_call(Some(now));
        }
        is_busy
    }

    /// Runs one turn. Gives the process's result once it ends.
    pub fn run(
        &mut self,
        now: Instant,
        machine: &mut Machine,
        rng: &mut SeededRng,
    ) -> Option<Result<(), Error>> {
        self.gauge.set(machine.memory_pressure(now));
        if !self.is_disk_hung()
            && let Err(error) = self.run_disk(now, machine).and_then(|()| self.run_held_copies(now))
        {
            return Some(Err(error));
        }
        if let Some(event) = self.uploader.as_mut().and_then(|uploader| uploader.run(now, rng)) {
            self.driver.shard.handle_upload(event, now);
        }
        let result = self.driver.turn(now);
        let version = self.driver.shard.version().unwrap_or(0);
        machine.furthest_version = machine.furthest_version.max(version);
        if self.disk_state == DiskState::Idle
            && self.worker.is_idle()
            && !self.driver.disk_tasks.is_empty()
        {
            let longest =
                if self.is_appending() { self.longest_task / 8 } else { self.longest_task };
            self.disk_state = DiskState::BusyUntil(now + rng.delay(longest));
        }
        if self.held_task_due.is_none() && !self.driver.held_tasks.is_empty() {
            self.held_task_due = Some(now + rng.delay(self.longest_task / 32));
        }
        result
    }

    fn run_disk(&mut self, now: Instant, machine: &mut Machine) -> Result<(), Error> {
        let mut row_files_before_retiring = None;
        if matches!(self.disk_state, DiskState::BusyUntil(due) if now >= due) {
            self.disk_state = DiskState::Idle;
            if let Some(DiskTask::Retire(_)) = self.driver.disk_tasks.front() {
                row_files_before_retiring = Some(machine.disk.lock().row_files().len());
            }
            self.submit_oldest_task(machine);
        }
        self.worker.turn(now);
        if let Some(before) = row_files_before_retiring {
            let left = machine.disk.lock().row_files().len();
            machine.has_compacted |= left < before && left > machine.durable_checkpoints.len();
        }
        while let Some(result) = self.worker.poll_result() {
            match &result {
                Ok(DiskDone::Report(report)) => self.report = *report,
                Ok(DiskDone::Abandoned) => self.has_abandoned = true,
                Ok(DiskDone::Stalled { .. }) => self.has_stalled = true,
                Ok(DiskDone::NotResharded(_)) => self.has_failed_to_reshard = true,
                Ok(done) => machine.note_disk_done(done),
                Err(_) => {}
            }
            self.driver.handle_disk(result, now)?;
        }
        Ok(())
    }

    fn run_held_copies(&mut self, now: Instant) -> Result<(), Error> {
        let mut result = self.held_copies.upkeep(now).transpose();
        if result.is_none() && self.held_task_due.take_if(|due| now >= *due).is_some() {
            result =
                self.driver.held_tasks.pop_front().map(|task| self.held_copies.serve(task, now));
        }
        result.map_or(Ok(()), |result| self.driver.handle_held(result, now))
    }

    /// Says whether there was one.
    fn submit_oldest_task(&mut self, machine: &mut Machine) -> bool {
        let Some(task) = self.driver.disk_tasks.pop_front() else { return false };
        machine.note_task(&task);
        self.was_restoring = matches!(task, DiskTask::Restore(..) | DiskTask::RestoreFromStore(_));
        self.was_resharding = matches!(task, DiskTask::Reshard(_));
        self.worker.submit(task);
        true
    }

    /// Ends the process after a random number of the changes that its disk's work would make.
    pub fn kill(mut self, now: Instant, machine: &mut Machine, rng: &mut SeededRng) {
        machine.disk.lock().changes_until_death = Some(rng.below(20));
        if rng.one_in(2) {
            for task in self.driver.held_tasks.drain(..) {
                let _ = self.held_copies.serve(task, now);
            }
        }
        // This takes a reply that has already arrived.
        self.worker.turn(now);
        self.worker.hang_up();
        while !self.worker.is_idle() || self.submit_oldest_task(machine) {
            self.worker.turn(now);
        }
        machine.disk.lock().changes_until_death = None;
        if let Some(uploader) = self.uploader {
            uploader.kill(rng);
        }
    }
}
