//! A simulated pserver: the shipped shard and server, with a disk that takes its time.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_transport::{Options, Poller, Server};

use super::disk::Disk;
use super::memory::{MemoryPressure, SimulatedGauge};
use super::rng::SeededRng;
use super::scenario::Scenario;
use crate::Error;
use crate::checkpoint::{CheckpointFolder, DiskDone, DiskTask};
use crate::server::driver::ShardDriver;
use crate::shard::{Shard, ShardConfig};
use crate::store::{Allocator, Store};

/// The host of one shard: the disk and the records that outlive the shard's processes.
#[derive(Default)]
pub struct Machine {
    pub disk: Disk,
    /// The checkpoints that a shard here has been told are safe, and has not given up.
    pub durable_checkpoints: BTreeSet<u64>,
    /// The highest version that a shard here has reached.
    pub furthest_version: u64,
    /// Whether a row file was deleted while a later checkpoint built on others.
    pub has_compacted: bool,
    /// The latest shortage of memory, and when it ends.
    pub memory_shortage: Option<(MemoryPressure, Instant)>,
}

/// One pserver process with one shard. It does its disk's tasks on its own turns, after a delay.
pub struct SimulatedPserver {
    pub index: usize,
    pub driver: ShardDriver,
    folder: CheckpointFolder,
    allocator: Allocator,
    gauge: SimulatedGauge,
    longest_task: Duration,
    disk_state: DiskState,
}

/// What a simulated pserver's disk is doing.
#[derive(Clone, Copy, PartialEq)]
enum DiskState {
    Idle,
    /// The oldest task is carried out at this time.
    BusyUntil(Instant),
    /// The oldest task will never be carried out.
    Hung,
}

impl Machine {
    /// Loads the newest intact checkpoint up to `version`, from a copy of the disk.
    pub fn store(&self, version: u64) -> Store {
        let mut folder = CheckpointFolder::new(Arc::new(self.disk.lock().copy()));
        match folder.perform(DiskTask::Load(version), &Allocator::default()).unwrap() {
            DiskDone::Loaded { store, .. } => store,
            _ => unreachable!(),
        }
    }

    fn memory_pressure(&self, now: Instant) -> MemoryPressure {
        match self.memory_shortage {
            Some((pressure, until)) if now < until => pressure,
            _ => MemoryPressure::None,
        }
    }

    /// Records which checkpoints the disk has told the shard are safe.
    fn note_disk_done(&mut self, done: &DiskDone) {
        match done {
            DiskDone::Written(version) => {
                self.durable_checkpoints.insert(*version);
            }
            DiskDone::Loaded { checkpoints, .. } => {
                self.durable_checkpoints.clone_from(checkpoints)
            }
            DiskDone::Retired | DiskDone::Appended { .. } => {}
            DiskDone::Blank => {
                assert!(self.durable_checkpoints.is_empty(), "a shard began again from nothing");
            }
        }
    }
}

impl SimulatedPserver {
    pub fn start(
        index: usize,
        scenario: Scenario,
        options: &Options,
        machine: &Machine,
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
        };
        let server =
            Server::bind(&Scenario::address(index), options, &Poller::new().unwrap(), now).unwrap();
        Self {
            index,
            driver: ShardDriver::new(Shard::new(config, allocator.clone(), now), server),
            folder: CheckpointFolder::new(Arc::new(machine.disk.clone())),
            allocator,
            gauge,
            longest_task: scenario.longest_disk_task,
            disk_state: DiskState::Idle,
        }
    }

    pub fn wake_at(&self, now: Instant) -> Instant {
        match self.disk_state {
            DiskState::BusyUntil(due) => due.min(self.driver.wake_at(now)),
            DiskState::Idle | DiskState::Hung => self.driver.wake_at(now),
        }
    }

    /// The version whose checkpoint is being written.
    pub fn writing(&self) -> Option<u64> {
        self.driver.shard.writing()
    }

    pub fn is_appending(&self) -> bool {
        matches!(self.driver.disk_tasks.front(), Some(DiskTask::Append { .. }))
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
        if matches!(self.disk_state, DiskState::BusyUntil(due) if now >= due) {
            self.disk_state = DiskState::Idle;
            let result = self.perform(machine).expect("a busy disk has a task");
            if let Ok(done) = &result {
                machine.note_disk_done(done);
            }
            if let Err(error) = self.driver.handle_disk(result, now) {
                return Some(Err(error));
            }
        }
        let result = self.driver.turn(now);
        let version = self.driver.shard.version().unwrap_or(0);
        machine.furthest_version = machine.furthest_version.max(version);
        if self.disk_state == DiskState::Idle && !self.driver.disk_tasks.is_empty() {
            let longest =
                if self.is_appending() { self.longest_task / 8 } else { self.longest_task };
            self.disk_state = DiskState::BusyUntil(now + rng.delay(longest));
        }
        result
    }

    /// Ends the process after a random number of the changes that its disk's tasks would make.
    pub fn kill(mut self, machine: &mut Machine, rng: &mut SeededRng) {
        machine.disk.lock().changes_until_death = Some(rng.below(20));
        while let Some(Ok(_)) = self.perform(machine) {}
        machine.disk.lock().changes_until_death = None;
    }

    /// Carries out the oldest disk task, if there is one.
    fn perform(&mut self, machine: &mut Machine) -> Option<Result<DiskDone, Error>> {
        let task = self.driver.disk_tasks.pop_front()?;
        let DiskTask::Retire(obsolete) = &task else {
            return Some(self.folder.perform(task, &self.allocator));
        };
        machine.durable_checkpoints.retain(|version| !obsolete.contains(version));
        let before = machine.disk.lock().row_files().len();
        let done = self.folder.perform(task, &self.allocator);
        let left = machine.disk.lock().row_files().len();
        machine.has_compacted |= left < before && left > machine.durable_checkpoints.len();
        Some(done)
    }
}
