//! A simulated pserver: the shipped shard and server, with a disk that takes its time.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use outrigger_transport::{Options, Poller, Pool, Server};

use super::chance::Chance;
use super::disk::Disk;
use super::world::Setup;
use crate::Error;
use crate::checkpoint::{DiskDone, DiskTask, Folder};
use crate::server::driver::Driver;
use crate::shard::{Limits, Shard};
use crate::store::Store;

/// What outlives a shard's process.
#[derive(Default)]
pub struct Machine {
    pub disk: Disk,
    /// The checkpoints that a shard here has been told are safe, and has not given up.
    pub promised: BTreeSet<u64>,
    /// The furthest version that a shard here has reached.
    pub furthest: u64,
}

pub struct Pserver {
    pub index: usize,
    pub driver: Driver,
    folder: Folder,
    pool: Pool,
    longest_task: Duration,
    /// When the first of the disk's tasks is carried out.
    disk_due: Option<Instant>,
}

impl Machine {
    pub fn newest_store(&self) -> Store {
        match Folder::new(self.disk.clone(), "final".into())
            .perform(DiskTask::Open, &Pool::new())
            .unwrap()
        {
            DiskDone::Loaded { store, .. } => store,
            _ => panic!("a shard's folder is empty"),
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
        let (pool, path) = (Pool::new(), format!("shard-{index}"));
        let server =
            Server::bind(&Setup::address(index), options, &Poller::new().unwrap(), now).unwrap();
        let driver = Driver::new(
            Shard::new(
                path.clone(),
                Limits { patience: options.reconnect_timeout, memory: u64::MAX },
                pool.clone(),
                now,
            ),
            server,
        );
        let folder = Folder::new(machine.disk.clone(), path.into());
        Self { index, driver, folder, pool, longest_task: setup.longest_disk_task, disk_due: None }
    }

    pub fn wake_at(&self, now: Instant) -> Instant {
        self.disk_due.into_iter().fold(self.driver.wake_at(now), Instant::min)
    }

    /// The checkpoint that is being written.
    pub fn writing(&self) -> Option<u64> {
        match self.driver.disk_tasks.front() {
            Some(DiskTask::Write { snapshot, .. }) => Some(snapshot.progress.version),
            _ => None,
        }
    }

    /// Runs one turn. Gives the process's result once it ends.
    pub fn run(
        &mut self,
        now: Instant,
        machine: &mut Machine,
        chance: &mut Chance,
    ) -> Option<Result<(), Error>> {
        if self.disk_due.take_if(|due| now >= *due).is_some() {
            match self.perform(machine)? {
                Ok(done) => {
                    match &done {
                        DiskDone::Written(version) => drop(machine.promised.insert(*version)),
                        DiskDone::Loaded { checkpoints, .. } => {
                            machine.promised.clone_from(checkpoints)
                        }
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
            self.disk_due = Some(now + chance.delay(self.longest_task));
        }
        result
    }

    /// Dies at any point of the disk's present task.
    pub fn kill(mut self, machine: &mut Machine, chance: &mut Chance) {
        machine.disk.lock().changes_left = Some(chance.below(9));
        self.perform(machine);
        machine.disk.lock().changes_left = None;
    }

    fn perform(&mut self, machine: &mut Machine) -> Option<Result<DiskDone, Error>> {
        let task = self.driver.disk_tasks.pop_front()?;
        if let DiskTask::Write { obsolete, .. } = &task {
            machine.promised.retain(|version| !obsolete.contains(version));
        }
        Some(self.folder.perform(task, &self.pool))
    }
}
