//! Runs a folder's tasks and its upkeep, one at a time. No clock, and no waiting for the network, so
//! a disk thread and the simulator run the same code.

use std::collections::VecDeque;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use outrigger_transport::{Options, Poller};

use super::holder_link::{HolderClient, HolderLink};
use super::{CheckpointFolder, DiskDone, DiskTask, StorageReport};
use crate::Error;
use crate::store::Allocator;

/// A task or a piece of upkeep that is under way. It has the folder, and gives it back at its end.
type Running =
    Pin<Box<dyn Future<Output = (Box<CheckpointFolder>, Result<Option<DiskDone>, Error>)>>>;

/// Owns a shard's folder, and the link to the holder of its second copy.
pub struct StorageWorker {
    /// `None` while `running` has the folder, and after a failure.
    folder: Option<Box<CheckpointFolder>>,
    running: Option<Running>,
    tasks: VecDeque<DiskTask>,
    results: VecDeque<Result<DiskDone, Error>>,
    allocator: Allocator,
    client: HolderClient,
    link: HolderLink,
    poller: Poller,
    next_scrub: Instant,
    last_report: StorageReport,
}

impl StorageWorker {
    pub fn new(
        folder: CheckpointFolder,
        allocator: Allocator,
        options: Options,
        poller: Poller,
        now: Instant,
    ) -> Self {
        Self {
            client: folder.holder_client.clone(),
            link: HolderLink::new(folder.holder_client.clone(), options),
            next_scrub: now + folder.config.pause_between_scrubs,
            folder: Some(Box::new(folder)),
            running: None,
            tasks: VecDeque::new(),
            results: VecDeque::new(),
            allocator,
            poller,
            last_report: StorageReport::default(),
        }
    }

    /// After a failure, tasks are dropped: they could complete a checkpoint that lacks rows.
    pub fn submit(&mut self, task: DiskTask) {
        if self.folder.is_some() || self.running.is_some() {
            self.tasks.push_back(task);
        }
    }

    /// Call until `None` after each turn.
    pub fn poll_result(&mut self) -> Option<Result<DiskDone, Error>> {
        self.results.pop_front()
    }

    /// Whether no task and no upkeep is under way or queued.
    pub fn is_idle(&self) -> bool {
        self.running.is_none() && self.tasks.is_empty()
    }

    /// Makes tasks stall at once where they would wait for the holder.
    pub fn hang_up(&self) {
        self.client.hang_up();
    }

    /// Works on one task or piece of upkeep, until it ends or must wait for the holder.
    pub fn turn(&mut self, now: Instant) {
        self.link.turn(&self.poller, now);
        if let Some(folder) = self.folder.take() {
            self.begin_next(folder, now);
        }
        let Some(running) = &mut self.running else { return };
        let polled = running.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        if let Poll::Ready((folder, result)) = polled {
            self.running = None;
            self.finish(folder, result);
        }
    }

    fn begin_next(&mut self, mut folder: Box<CheckpointFolder>, now: Instant) {
        folder.is_protection_due |= mem::take(&mut self.link.has_lost_connection);
        if let Some(task) = self.tasks.pop_front() {
            let allocator = self.allocator.clone();
            self.running = Some(Box::pin(async move {
                let result = folder.run(task, &allocator).await;
                (folder, result.map(Some))
            }));
            return;
        }
        // The link stays open between tasks, so that the loss of the holder is noticed.
        let holder = folder.holder().filter(|_| folder.catalog.identity().is_some());
        self.link.point_at(holder.as_ref().map(|holder| &holder.address), &self.poller, now);
        if self.can_restore_protection(&folder) {
            self.running = Some(Box::pin(async move {
                let result = folder.restore_protection().await;
                (folder, result.map(|()| None))
            }));
        } else if folder.is_ready_for_upkeep() && now >= self.next_scrub {
            let scrubbed = folder.scrub_chunk().map(|pause| self.next_scrub = now + pause);
            self.finish(folder, scrubbed.map(|()| None));
        } else {
            self.finish(folder, Ok(None));
        }
    }

    fn can_restore_protection(&self, folder: &CheckpointFolder) -> bool {
        folder.is_protection_due
            && folder.is_ready_for_upkeep()
            && (folder.holder().is_none() || self.link.is_connected())
    }

    fn finish(
        &mut self,
        mut folder: Box<CheckpointFolder>,
        result: Result<Option<DiskDone>, Error>,
    ) {
        folder.is_protection_due |= mem::take(&mut self.link.has_lost_connection);
        // The report comes first, since a result may make the shard begin its next checkpoint.
        let report = folder.report();
        if mem::replace(&mut self.last_report, report) != report {
            self.results.push_back(Ok(DiskDone::Report(report)));
        }
        if result.is_ok() {
            self.folder = Some(folder);
        } else {
            self.tasks.clear();
        }
        self.results.extend(result.transpose());
    }

    /// When `turn` next has work, even with no event.
    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let own = match &self.folder {
            Some(folder) if !self.tasks.is_empty() || self.can_restore_protection(folder) => {
                Some(now)
            }
            Some(folder) if folder.is_ready_for_upkeep() => Some(self.next_scrub),
            _ => None,
        };
        own.into_iter().chain(self.link.wake_at(now)).min()
    }

    /// Sleeps until the next turn is due, the link has an event, or the poller's waker is woken.
    pub fn wait(&mut self, now: Instant) -> Result<(), Error> {
        let until = self.wake_at(now);
        let links = self.link.link.as_mut().map(|(_, link)| link);
        Ok(match links {
            Some(link) => self.poller.wait(until, link),
            None => self.poller.wait(until, &mut |_, _| {}),
        }?)
    }

    /// Takes an event of the simulated network, and says whether it was for the link.
    #[cfg(test)]
    pub fn notify(&mut self, token: mio::Token, readiness: outrigger_transport::Readiness) -> bool {
        let is_for_link = token == super::holder_link::TOKEN;
        if is_for_link && let Some((_, link)) = &mut self.link.link {
            link.notify(readiness);
        }
        is_for_link
    }
}
