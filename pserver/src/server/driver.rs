//! Connects a shard's state machine to its port. No clock, no disk, and no blocking.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use outrigger_transport::{Disconnect, Event, Server};

use crate::Error;
use crate::checkpoint::DiskTask;
use crate::shard::{Shard, ShardAction};

/// How long an ended shard stays to tell its trainers, at most.
const LAST_WORDS: Duration = Duration::from_secs(3);
/// How long an aborted shard stays at least, for trainers that are between two connections.
const REDIAL: Duration = Duration::from_secs(1);

pub struct ShardDriver {
    pub shard: Shard,
    pub server: Server,
    /// For the caller to carry out in order, and to report to the shard.
    pub disk_tasks: VecDeque<DiskTask>,
    exit: Option<(Result<(), Error>, Instant)>,
}

impl ShardDriver {
    pub fn new(shard: Shard, server: Server) -> Self {
        Self { shard, server, disk_tasks: VecDeque::new(), exit: None }
    }

    /// Does what is due. Once the shard has ended and said so to its trainers, gives the result.
    pub fn turn(&mut self, now: Instant) -> Option<Result<(), Error>> {
        self.shard.metrics.refused_connections = self.server.refusals();
        self.exchange(now);
        self.shard.handle_timeout(now);
        self.shard.work(now);
        self.exchange(now);
        let is_over = |(result, ended): &mut (Result<(), Error>, Instant)| match now - *ended {
            stayed if stayed < REDIAL && result.is_err() => false,
            stayed => self.server.is_empty() || stayed >= LAST_WORDS,
        };
        self.exit.take_if(is_over).map(|(result, _)| result)
    }

    /// The result of a shard that has ended, without waiting for its trainers.
    pub fn into_result(self) -> Option<Result<(), Error>> {
        self.exit.map(|(result, _)| result)
    }

    pub fn wake_at(&self, now: Instant) -> Instant {
        if self.shard.has_work() { now } else { self.server.wake_at(now).min(self.shard.wake_at()) }
    }

    /// Moves actions out and events in, until the server has no more.
    fn exchange(&mut self, now: Instant) {
        loop {
            while let Some(action) = self.shard.poll_action() {
                self.perform(action, now);
            }
            let Some((id, event)) = self.server.poll(now) else { return };
            let is_new = matches!(event, Event::Connected { .. });
            self.shard.handle_event(id, event, now);
            if is_new && let Some(address) = self.server.peer_address(id) {
                self.shard.note_host(id, address.ip());
            }
        }
    }

    fn perform(&mut self, action: ShardAction, now: Instant) {
        match action {
            ShardAction::Land(id, buffers) => self.server.land(id, buffers),
            ShardAction::Send(id, message) => {
                if self.server.send(id, message).is_err() {
                    self.server.close(id);
                    let cause = Disconnect::Dropped("it does not read its answers");
                    self.shard.handle_event(id, Event::Lost { cause, unfilled: Vec::new() }, now);
                }
            }
            ShardAction::Close(id) => self.server.close(id),
            ShardAction::CloseGently(id) => self.server.close_gently(id, now),
            ShardAction::Disk(task) => self.disk_tasks.push_back(task),
            ShardAction::Exit(result) => self.exit = Some((result, now)),
        }
    }
}
