//! A simulated pserver: the shipped shard and server, with a disk that takes its time.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use outrigger_transport::{Options, Poller, Server};

use super::disk::Disk;
use super::rng::SeededRng;
use super::world::Setup;
use crate::Error;
use crate::checkpoint::{CheckpointFolder, DiskDone, DiskTask};
use crate::server::driver::ShardDriver;
use crate::shard::{Limits, Shard};
use crate::store::{Allocator, Store};

/// What outlives a shard's process.
#[derive(Default)]
pub struct Machine {
    pub disk: Disk,
    /// The checkpoints that a shard here has been told are safe, and has not given up.
    pub promised: BTreeSet<u64>,
    /// The furthest version that a shard here has reached.
    pub furthest: u64,
    /// Whether a row file was deleted while a later checkpoint built on others.
    pub has_compacted: bool,
}

pub struct Pserver {
    pub index: usize,
    pub driver: ShardDriver,
    folder: CheckpointFolder,
    allocator: Allocator,
    longest_task: Duration,
    /// When the first of the disk's tasks is carried out.
    disk_due: Option<Instant>,
}

impl Machine {
    /// The newest intact checkpoint up to this version.
    pub fn store(&self, version: u64) -> Store {
        let mut folder = CheckpointFolder::new(self.disk.lock().copy(), "copy".into());
        match folder.perform(DiskTask::Load(version), &Allocator::default()).unwrap() {
            DiskDone::Loaded { store, .. } => store,
            _ => unreachable!(),
        }
    }
}

impl Pserver {
    pub fn start(
        index: usize,
        setup: Setup,
        options: &Options,
        machine: &Machine,
        now: Instant,
    ) -> Self {
        let (allocator, path) =
            (Allocator::new(setup.chunk_config, None), format!("shard-{index}"));
        let server =
            Server::bind(&Setup::address(index), options, &Poller::new().unwrap(), now).unwrap();
        let driver = ShardDriver::new(
            Shard::new(
                path.clone(),
                Limits { timeout: options.reconnect_timeout, memory: u64::MAX },
                allocator.clone(),
                now,
            ),
            server,
        );
        let folder = CheckpointFolder::new(machine.disk.clone(), path.into());
        Self {
            index,
            driver,
            folder,
            allocator,
            longest_task: setup.longest_disk_task,
            disk_due: None,
        }
    }

    pub fn wake_at(&self, now: Instant) -> Instant {
        self.disk_due.into_iter().fold(self.driver.wake_at(now), Instant::min)
    }

    /// The checkpoint that is being written.
    pub fn writing(&self) -> Option<u64> {
        self.driver.shard.writing()
    }

    pub fn is_appending(&self) -> bool {
        matches!(self.driver.disk_tasks.front(), Some(DiskTask::Append { .. }))
    }

    /// Runs one turn. Gives the process's result once it ends.
    pub fn run(
        &mut self,
        now: Instant,
        machine: &mut Machine,
        rng: &mut SeededRng,
    ) -> Option<Result<(), Error>> {
        if self.disk_due.take_if(|due| now >= *due).is_some() {
            match self.perform(machine)? {
                Ok(done) => {
                    match &done {
                        DiskDone::Written(version) => drop(machine.promised.insert(*version)),
                        DiskDone::Loaded { checkpoints, .. } => {
                            machine.promised.clone_from(checkpoints)
                        }
                        DiskDone::Retired | DiskDone::Appended { .. } => {}
                        DiskDone::Blank => {
                            assert!(machine.promised.is_empty(), "a shard began again from nothing")
                        }
                    }
                    self.driver.shard.handle_disk(done, now);
                }
                Err(error) => return Some(Err(error)),
            }
        }
        let result = self.driver.turn(now);
        machine.furthest = machine.furthest.max(self.driver.shard.version().unwrap_or(0));
        if self.disk_due.is_none() && !self.driver.disk_tasks.is_empty() {
            let is_small = matches!(self.driver.disk_tasks[0], DiskTask::Append { .. });
            let longest = self.longest_task / if is_small { 8 } else { 1 };
            self.disk_due = Some(now + rng.delay(longest));
        }
        result
    }

    /// Dies at any point of the disk's tasks.
    pub fn kill(mut self, machine: &mut Machine, rng: &mut SeededRng) {
        machine.disk.lock().changes_left = Some(rng.below(20));
        while let Some(Ok(_)) = self.perform(machine) {}
        machine.disk.lock().changes_left = None;
    }

    fn perform(&mut self, machine: &mut Machine) -> Option<Result<DiskDone, Error>> {
        let task = self.driver.disk_tasks.pop_front()?;
        let DiskTask::Retire(obsolete) = &task else {
            return Some(self.folder.perform(task, &self.allocator));
        };
        machine.promised.retain(|version| !obsolete.contains(version));
        let before = machine.disk.lock().row_files().len();
        let done = self.folder.perform(task, &self.allocator);
        let left = machine.disk.lock().row_files().len();
        machine.has_compacted |= left < before && left > machine.promised.len();
        Some(done)
    }
}
