//! Connects a shard's state machine to its port. No clock, no disk, and no blocking.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use outrigger_transport::{ConnectionId, Disconnect, Event, Message, Server};

use crate::shard::{Shard, ShardAction};
use crate::storage::{DiskDone, DiskTask, HeldDone, HeldTask};
use crate::{Error, Severity};

/// The longest time that an ended shard stays, so that its trainers can read its last reply.
const MAX_LINGER: Duration = Duration::from_secs(3);
/// The shortest time that an aborted shard stays, for trainers that are between two connections.
const MIN_LINGER_AFTER_ABORT: Duration = Duration::from_secs(1);
/// The most replies that may wait for room in a rank's send queue. A shard sends rows only
/// while there is room, so only a few other replies ever wait behind them.
const MAX_WAITING_REPLIES: usize = 16;

/// The replies that wait for room in one connection's send queue. There is at least one.
#[derive(Default)]
struct WaitingReplies {
    replies: VecDeque<Message>,
    /// Whether the connection is to be closed gently after the last of them.
    closes: bool,
}

/// Feeds a server's events to a shard, and carries out the shard's actions. A real pserver and the
/// simulator both run a shard through this.
pub struct ShardDriver {
    pub shard: Shard,
    pub server: Server,
    /// Tasks that the caller must carry out in order, passing each result to `handle_disk`.
    pub disk_tasks: VecDeque<DiskTask>,
    /// Requests that the caller must serve from the held copies, passing each result to `handle_held`.
    pub held_tasks: VecDeque<HeldTask>,
    waiting_replies: BTreeMap<ConnectionId, WaitingReplies>,
    /// The shard's result once it has ended, with the time at which it ended.
    exit: Option<(Result<(), Error>, Instant)>,
}

impl ShardDriver {
    pub fn new(shard: Shard, server: Server) -> Self {
        Self {
            shard,
            server,
            disk_tasks: VecDeque::new(),
            held_tasks: VecDeque::new(),
            waiting_replies: BTreeMap::new(),
            exit: None,
        }
    }

    /// Takes the result of a disk task. An error means that the process must exit at once, as in a
    /// crash, and that the trainers will wait for its restart.
    pub fn handle_disk(
        &mut self,
        result: Result<DiskDone, Error>,
        now: Instant,
    ) -> Result<(), Error> {
        result
            .map(|done| self.shard.handle_disk(done, now))
            .or_else(|error| self.handle_failure(error))
    }

    /// As [`handle_disk`](Self::handle_disk), for a result from the held copies.
    pub fn handle_held(
        &mut self,
        result: Result<HeldDone, Error>,
        now: Instant,
    ) -> Result<(), Error> {
        result
            .map(|done| self.shard.handle_held(done, now))
            .or_else(|error| self.handle_failure(error))
    }

    fn handle_failure(&mut self, error: Error) -> Result<(), Error> {
        self.disk_tasks.clear();
        if self.shard.has_ended() {
            // The cause for which the shard ended came first, so that one is reported.
            return Ok(());
        }
        // A store that has failed for good, or for the whole timeout, would fail a restart too.
        if error.severity() != Severity::Fatal && !matches!(error, Error::ObjectStore { .. }) {
            return Err(error);
        }
        // A restart cannot help, so the trainers must not wait for one.
        self.shard.fail(&error);
        Ok(())
    }

    /// Does what is due. Once the shard has ended and said so to its trainers, gives its result.
    pub fn turn(&mut self, now: Instant) -> Option<Result<(), Error>> {
        self.shard.metrics.refused_connections = self.server.refusals();
        self.exchange(now);
        self.shard.handle_timeout(now);
        self.shard.work(now, &|id| self.server.has_room(id));
        self.exchange(now);
        let (result, ended_at) = self.exit.as_ref()?;
        let lingered = now - *ended_at;
        if result.is_err() && lingered < MIN_LINGER_AFTER_ABORT {
            return None;
        }
        if !self.server.is_empty() && lingered < MAX_LINGER {
            return None;
        }
        self.take_result()
    }

    /// Takes the result of a shard that has ended, without waiting for its trainers.
    pub fn take_result(&mut self) -> Option<Result<(), Error>> {
        self.exit.take().map(|(result, _)| result)
    }

    pub fn wake_at(&self, now: Instant) -> Instant {
        if self.shard.has_work(&|id| self.server.has_room(id)) {
            now
        } else {
            self.server.wake_at(now).min(self.shard.wake_at())
        }
    }

    /// Moves actions out and events in, until the server has no more events.
    fn exchange(&mut self, now: Instant) {
        loop {
            while let Some(action) = self.shard.poll_action() {
                self.perform(action, now);
            }
            let polled = self.server.poll(now);
            let has_sent = self.send_waiting_replies(now);
            let Some((id, event)) = polled else {
                if has_sent {
                    continue;
                }
                return;
            };
            let is_new = matches!(event, Event::Connected { .. });
            self.shard.handle_event(id, event, now);
            // Staged chunks go to trainers on other hosts now, since this loop may receive for long.
            if self.shard.has_staged_chunks() {
                self.shard.work(now, &|id| self.server.has_room(id));
            }
            if is_new && let Some(address) = self.server.peer_address(id) {
                self.shard.note_host(id, address.ip());
            }
        }
    }

    /// Sends the waiting replies for which there is room now, and says whether there were any.
    fn send_waiting_replies(&mut self, now: Instant) -> bool {
        let mut has_sent = false;
        self.waiting_replies.retain(|&id, WaitingReplies { replies, closes }| {
            while self.server.has_room(id)
                && let Some(reply) = replies.pop_front()
            {
                self.server.send(id, reply).expect("there is room");
                has_sent = true;
            }
            if replies.is_empty() && *closes {
                self.server.close_gently(id, now);
            }
            !replies.is_empty()
        });
        has_sent
    }

    fn send(&mut self, id: ConnectionId, reply: Message, now: Instant) {
        if !self.waiting_replies.contains_key(&id) && self.server.has_room(id) {
            return self.server.send(id, reply).expect("there is room");
        }
        // A peer with no rank must not make the shard hold more bodies, such as those of echoes.
        let may_wait = reply.body_len() == 0 || self.shard.has_rank(id);
        let replies = &mut self.waiting_replies.entry(id).or_default().replies;
        replies.push_back(reply);
        if !may_wait || replies.len() > MAX_WAITING_REPLIES {
            self.server.close(id);
            let cause = Disconnect::Dropped("it does not read its answers");
            self.shard.handle_event(id, Event::Lost { cause, unfilled: Vec::new() }, now);
        }
    }

    fn perform(&mut self, action: ShardAction, now: Instant) {
        match action {
            ShardAction::Land(id, buffers) => self.server.land(id, buffers),
            ShardAction::Send(id, reply) => self.send(id, reply, now),
            ShardAction::Close(id) => self.server.close(id),
            ShardAction::CloseGently(id) => match self.waiting_replies.get_mut(&id) {
                Some(waiting) => waiting.closes = true,
                None => self.server.close_gently(id, now),
            },
            ShardAction::Disk(task) => self.disk_tasks.push_back(task),
            ShardAction::Hold(task) => self.held_tasks.push_back(task),
            ShardAction::Exit(result) => self.exit = Some((result, now)),
        }
    }
}
