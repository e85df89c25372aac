//! A trainer's side of the protocol. No I/O, no clock, no threads and no randomness.
//!
//! The links' events go in through `handle_event`. Each link takes its messages from `poll_message`
//! as it has room, so a replay is paced by its connection. A caller starts an operation, and polls
//! for its result.

mod checkpoints;
mod describing;
mod joining;
mod leaving;
mod log;
mod peer;
mod phase;
mod planning;
mod pulls;
mod pushing;
mod reading;
mod recovery;
mod surveying;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use outrigger_transport::{Address, BufMut, Disconnect, Event, Message, Pool};

use crate::generation::Generation;
use crate::placement::Layout;
use crate::wire::{CopyPlace, DENSE_CHUNK_LEN, Hello, Reply, Request, Waiting, Worker};
use crate::{Error, FailureKind, Job, Origin, Stats};
use describing::JobSearch;
pub use joining::Resume;
use log::PushLog;
use peer::{ConnectionState, ExpectedReply, PendingRequest, ShardPeer};
use phase::{Joining, Membership, Phase, StepState};
pub use pulls::PendingPull;
pub use pushing::PushProgress;
use recovery::RecoveryTimer;
use surveying::Surveys;

/// The least time between two log lines about one stall, which every shard reports.
const NOTICE_PERIOD: Duration = Duration::from_secs(4);

/// Something that a session asks its driver to do with the link to one shard.
pub enum SessionAction {
    /// Receive the body that this shard has announced into these buffers.
    Land(usize, Vec<BufMut>),
    /// End the connection to this shard for this reason, and dial again.
    Reconnect(usize, Disconnect),
}

/// The settings of a session.
pub struct SessionConfig {
    pub worker: Worker,
    pub layout: Layout,
    /// The bytes of past pushes to hold for a replay.
    pub replay_memory: u64,
    /// How long a shard's connections may keep breaking before the trainer gives up.
    pub timeout: Duration,
    /// A random number, by which the shards tell this trainer from another with the same ranks.
    pub session_id: u64,
}

/// The state machine of one trainer: it takes its ranks, sends pulls and pushes to the shards, and
/// replays the pushes that a shard has lost.
pub struct Session {
    /// The `session_id` in here changes each time this trainer starts over.
    config: SessionConfig,
    pool: Pool,
    /// One peer for each shard, in the order of their indices.
    peers: Vec<ShardPeer>,
    phase: Phase,
    job_search: Option<JobSearch>,
    surveys: Surveys,
    /// The generation of the shards, once a survey has settled that.
    generation: Generation,
    /// The run that an earlier process of this trainer was part of.
    pub expected_run: Option<u64>,
    /// Whether this trainer agrees to the checkpoints that ranks request.
    pub allows_extra_checkpoints: bool,
    /// The values in a chunk of a streamed gradient. Only tests change it.
    pub dense_chunk_len: usize,
    log: PushLog,
    /// The id of the latest pull. The pull of a rank's saved state has the id 0.
    last_pull_id: u64,
    /// When a shard's stall notice was last logged.
    last_notice: Option<Instant>,
    stats: Stats,
    /// Runs from a lost connection until training has caught up again.
    recovery: Option<RecoveryTimer>,
    actions: VecDeque<SessionAction>,
}

impl Session {
    /// `shard_names` has a name for each shard, for messages.
    pub fn new(config: SessionConfig, shard_names: Vec<String>, pool: Pool) -> Self {
        assert_eq!(shard_names.len(), config.layout.shards());
        Self {
            config,
            pool,
            peers: shard_names.into_iter().map(ShardPeer::new).collect(),
            phase: Phase::Outside,
            job_search: None,
            surveys: Surveys::default(),
            generation: Generation::FIRST,
            expected_run: None,
            allows_extra_checkpoints: false,
            dense_chunk_len: DENSE_CHUNK_LEN,
            log: PushLog::new(0, 0, 0),
            last_pull_id: 0,
            last_notice: None,
            stats: Stats::default(),
            recovery: None,
            actions: VecDeque::new(),
        }
    }

    /// Tells the session each shard's address, and the index of the shard that holds its second copy.
    pub fn use_holders(&mut self, addresses: &[Address], holders: &[Option<usize>]) {
        for (shard, peer) in self.peers.iter_mut().enumerate() {
            peer.address = addresses[shard].to_string();
            peer.copy = holders[shard].map(|holder| CopyPlace {
                shard: shard as u32,
                holder: addresses[holder].to_string(),
                former_holder: String::new(),
            });
        }
    }

    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// The step to pull and push next.
    pub fn step(&self) -> u64 {
        self.log.step()
    }

    /// This trainer's ranks. Until it joins a job, its own number stands in for them.
    pub fn ranks(&self) -> Range<u32> {
        let worker = self.config.worker;
        match &self.phase {
            Phase::Joining(Joining { job, .. }) | Phase::Member(Membership { job, .. }) => {
                worker.ranks(job.trainers)
            }
            _ => worker.index..worker.index.saturating_add(1),
        }
    }

    /// The rank whose push comes next.
    pub fn rank(&self) -> u32 {
        match &self.phase {
            Phase::Member(member) => self.ranks().start + member.closed_ranks,
            _ => self.ranks().start,
        }
    }

    /// Whether the job's last step has been pushed.
    pub fn is_finished(&self) -> bool {
        matches!(self.phase.step_state(), Some(StepState::Finished))
    }

    /// The job, if this trainer may take its next step.
    pub fn job(&self) -> Result<&Job, Error> {
        match &self.phase {
            Phase::Member(member) if !self.phase.must_resume() => Ok(&member.job),
            Phase::Member(_) | Phase::Joining(_) => Err(Error::StartOver),
            Phase::Outside => Err(Error::Invalid("this client has not joined a job".into())),
            Phase::Aborting | Phase::SayingGoodbye => {
                Err(Error::Invalid("this client has left its job".into()))
            }
        }
    }

    /// The present step, or `None` while this trainer does not hold its rank.
    pub fn member_step(&self) -> Option<u64> {
        self.phase.is_member().then(|| self.log.step())
    }

    /// The last common checkpoint, or `None` while this trainer does not hold its rank.
    pub fn checkpoint(&self) -> Option<u64> {
        if self.phase.is_member() { self.last_common_checkpoint() } else { None }
    }

    pub fn replay_bytes(&self) -> u64 {
        self.log.bytes()
    }

    pub fn is_leaving(&self) -> bool {
        self.phase.is_leaving()
    }

    pub fn is_connected(&self, shard: usize) -> bool {
        !self.peers[shard].is_down()
    }

    /// Whether the log holds a message that has not been given to its shard's link.
    pub fn has_unsent_pushes(&self) -> bool {
        self.peers.iter().any(|peer| match peer.connection {
            ConnectionState::Ready(cursor) => self.log.has_next(cursor),
            _ => true,
        })
    }

    /// Call until `None` before polling any link.
    pub fn poll_action(&mut self) -> Option<SessionAction> {
        self.actions.pop_front()
    }

    /// The next message for a shard: a Hello, then the pushes that it lacks, then the pending
    /// request, and then the pulls.
    pub fn poll_message(&mut self, shard: usize) -> Option<Message> {
        let peer = &mut self.peers[shard];
        match &mut peer.connection {
            ConnectionState::Down | ConnectionState::Greeting => return None,
            ConnectionState::Fresh if self.phase.says_hello() => {
                peer.connection = ConnectionState::Greeting;
                let hello = Hello {
                    worker: Some(self.config.worker),
                    session_id: self.config.session_id,
                    storage_id: peer.storage_id,
                    first: self.log.first(),
                    step: self.log.step(),
                    copy: peer.copy.clone(),
                    shard: shard as u32,
                    generation: self.generation.0,
                };
                return Some(Request::Hello(hello).with_body(Vec::new()));
            }
            ConnectionState::Fresh => {}
            // An abort must not wait behind pushes that will never be applied.
            ConnectionState::Ready(_) if matches!(self.phase, Phase::Aborting) => {}
            ConnectionState::Ready(cursor) => {
                if let Some(push) = self.log.next(cursor, shard) {
                    peer.first_unsent_step = peer.first_unsent_step.max(cursor.step);
                    return Some(push);
                }
            }
        }
        let Some(pending) = peer.pending.as_mut().filter(|pending| !pending.is_sent) else {
            return peer.pulls.next_request();
        };
        pending.is_sent = true;
        Some(pending.message.clone())
    }

    /// An error ends this trainer's part in the job.
    pub fn handle_event(&mut self, shard: usize, event: Event, now: Instant) -> Result<(), Error> {
        match event {
            Event::Connected { incarnation } => self.handle_connected(shard, incarnation),
            Event::Head { head, body_len } => self.handle_head(shard, &head, body_len),
            Event::Body(body) => {
                let reply = self.peers[shard].arriving.take().expect("a body follows its head");
                self.handle_reply(shard, reply, body, now)
            }
            Event::Lost { cause, unfilled } => self.handle_lost(shard, &cause, unfilled, now),
            _ => Ok(()),
        }
    }

    fn handle_head(&mut self, shard: usize, head: &[u8], body_len: u64) -> Result<(), Error> {
        let peer = &mut self.peers[shard];
        match peer.receive_head(head, body_len, &self.pool) {
            Ok(buffers) => {
                self.actions.push_back(SessionAction::Land(shard, buffers));
                Ok(())
            }
            // The head passed its checksum, so asking again would bring the same reply.
            Err(cause) => Err(peer.give_up(FailureKind::Other, &cause.to_string())),
        }
    }

    fn handle_reply(
        &mut self,
        shard: usize,
        reply: Reply,
        body: Vec<BufMut>,
        now: Instant,
    ) -> Result<(), Error> {
        let is_leaving = self.is_leaving();
        let peer = &mut self.peers[shard];
        match reply {
            Reply::Greeted(greeted) => self.handle_greeting(shard, greeted),
            Reply::Waiting(notice) => {
                self.report_stall(&notice, now);
                Ok(())
            }
            Reply::Refused(failure) if !is_leaving => Err(failure.into_refusal(peer.name.clone())),
            Reply::Aborted(failure) if !is_leaving => {
                Err(failure.heard_from(Origin::Shard(shard as u32)).into_error())
            }
            Reply::Values(_) => peer.receive_values(body, None),
            Reply::Pulled(pulled) if pulled.id != 0 => {
                let progress = pulled.progress.unwrap_or_default();
                peer.receive_values(body, Some(progress))?;
                peer.flaps = None;
                self.stop_recovery_timer_if_caught_up(now);
                self.learn_from_pull(shard, &pulled)
            }
            reply => {
                if let Some(PendingRequest { expects: ExpectedReply::Listed { version }, .. }) =
                    peer.pending.take()
                {
                    peer.idle_disk_version = peer.idle_disk_version.max(version);
                }
                peer.flaps = None;
                let is_pull = matches!(reply, Reply::Pulled(_));
                peer.reply = Some((reply, body));
                if is_pull {
                    self.stop_recovery_timer_if_caught_up(now);
                }
                self.learn_from_reply(shard)
            }
        }
    }

    /// Logs a shard's notice that a step is stalled, at most once in each `NOTICE_PERIOD`.
    fn report_stall(&mut self, notice: &Waiting, now: Instant) {
        // While a shard is down, the ranks that a notice names are only waiting for that shard.
        if self.peers.iter().any(ShardPeer::is_down) {
            return;
        }
        if self.last_notice.is_none_or(|last| now - last >= NOTICE_PERIOD) {
            self.last_notice = Some(now);
            tracing::info!("{notice}");
        }
    }

    /// Makes `message` the one pending request to a shard, in place of any earlier request.
    fn request(&mut self, shard: usize, message: Message, expects: ExpectedReply) {
        self.cancel_request(shard);
        self.peers[shard].pending = Some(PendingRequest { message, expects, is_sent: false });
    }

    /// Gives up the caller's operation. Joining and leaving go on without the caller.
    pub fn cancel_operation(&mut self) {
        if self.phase.is_member() {
            for shard in 0..self.peers.len() {
                self.cancel_request(shard);
            }
        }
    }

    fn cancel_request(&mut self, shard: usize) {
        // Only pulls have ids, so a late reply on this connection would be mistaken for the reply
        // to the next request.
        if self.peers[shard].pending.take().is_some_and(|old| old.is_sent) {
            self.reconnect(shard, "an unanswered request was given up");
        }
        self.peers[shard].reply = None;
    }

    /// Whether every shard has answered its pending request.
    fn is_answered(&self) -> bool {
        self.peers.iter().all(|peer| peer.pending.is_none())
    }

    fn take_replies(&mut self) -> impl Iterator<Item = (Reply, Vec<BufMut>)> {
        self.peers.iter_mut().filter_map(|peer| peer.reply.take())
    }

    /// Asks the driver to drop the connection to a shard and to dial again, unless it is down
    /// already.
    fn reconnect(&mut self, shard: usize, why: &'static str) {
        let peer = &mut self.peers[shard];
        if !peer.is_down() {
            peer.connection = ConnectionState::Down;
            self.actions.push_back(SessionAction::Reconnect(shard, Disconnect::Dropped(why)));
        }
    }
}
