//! A trainer's side of the protocol. No I/O, no clock, no threads.
//!
//! Links' events go in through `handle_event`. Each link takes its messages from `poll_message`
//! as it has room, so a replay is paced by its connection. A caller starts an operation, and polls
//! for its result.

mod joining;
mod leaving;
mod log;
mod peer;
mod pushing;
mod reading;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use outrigger_transport::{BufMut, Disconnect, Event, Message, Pool};

use crate::placement::Layout;
use crate::wire::{Hello, Reply, Request, RunInfo, Waiting};
use crate::{Error, FailureKind, Job, Origin, Stats};
pub use joining::Resume;
use log::PushLog;
use peer::{ConnectionState, ExpectedReply, FlapCounter, PendingRequest, ShardPeer};
use pushing::ListBackoff;
pub use pushing::StepClosing;

/// The least time between two lines about one stall, which every shard reports.
const NOTICE_PERIOD: Duration = Duration::from_secs(4);

/// Fewer broken connections than this may be chance, in a long wait for another rank.
const MOST_FUTILE: u64 = 8;

pub enum SessionAction {
    Land(usize, Vec<BufMut>),
    Reconnect(usize, Disconnect),
}

pub struct Session {
    rank: u32,
    layout: Layout,
    replay_memory: u64,
    /// How long a shard may be of no use.
    timeout: Duration,
    pool: Pool,
    peers: Vec<ShardPeer>,
    phase: Phase,
    job: Option<Job>,
    run: Option<RunInfo>,
    /// The run that an earlier process of this trainer was part of.
    pub expected_run: Option<u64>,
    /// Drawn afresh each time this trainer starts over.
    id: u64,
    log: PushLog,
    /// Set by starting over, until the caller has fetched its state.
    must_resume: bool,
    /// Whether every shard has answered a pull at the present step.
    has_pulled: bool,
    is_finished: bool,
    /// The tables in the open push.
    pushed_tables: Vec<usize>,
    pacing: ListBackoff,
    last_notice: Option<Instant>,
    stats: Stats,
    recovery: Option<RecoveryTimer>,
    actions: VecDeque<SessionAction>,
}

/// A lost connection that training has not yet got past.
struct RecoveryTimer {
    since: Instant,
    step: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Not part of the job, so connections open with no hello.
    Outside,
    Checking,
    /// One shard had no job while another had taken steps. The first answer may just be old.
    Rechecking,
    /// Claiming shard 0 alone, which decides the id and the period of a new run.
    Founding,
    Claiming,
    Member,
    /// Aborting, which takes a hello, or saying goodbye, which does not.
    Leaving {
        greets: bool,
    },
}

impl Session {
    pub fn new(
        rank: u32,
        layout: Layout,
        names: Vec<String>,
        replay_memory: u64,
        timeout: Duration,
        pool: Pool,
    ) -> Self {
        Self {
            rank,
            layout,
            replay_memory,
            timeout,
            pool,
            peers: names.into_iter().map(ShardPeer::new).collect(),
            phase: Phase::Outside,
            job: None,
            run: None,
            expected_run: None,
            id: 0,
            log: PushLog::new(0, 0, 0),
            must_resume: false,
            has_pulled: false,
            is_finished: false,
            pushed_tables: Vec::new(),
            pacing: ListBackoff::default(),
            last_notice: None,
            stats: Stats::default(),
            recovery: None,
            actions: VecDeque::new(),
        }
    }

    pub fn stats(&self) -> Stats {
        self.stats
    }

    pub fn step(&self) -> u64 {
        self.log.step()
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// The job, if this trainer may take its next step.
    pub fn job(&self) -> Result<&Job, Error> {
        match (&self.job, self.phase) {
            (_, Phase::Leaving { .. }) => {
                Err(Error::Invalid("this client has left its job".into()))
            }
            (None, _) => Err(Error::Invalid("this client has not joined a job".into())),
            _ if self.must_resume => Err(Error::StartOver),
            (Some(job), _) => Ok(job),
        }
    }

    fn take_replies(&mut self) -> impl Iterator<Item = (Reply, Vec<BufMut>)> {
        self.peers.iter_mut().filter_map(|peer| peer.reply.take())
    }

    /// `None` until this trainer has joined.
    pub fn member_step(&self) -> Option<u64> {
        (self.phase == Phase::Member).then(|| self.log.step())
    }

    pub fn checkpoint(&self) -> Option<u64> {
        self.member_step().and_then(|_| self.base().ok())
    }

    pub fn replay_bytes(&self) -> u64 {
        self.log.bytes()
    }

    pub fn is_leaving(&self) -> bool {
        matches!(self.phase, Phase::Leaving { .. })
    }

    /// Call until `None` before polling any link.
    pub fn poll_action(&mut self) -> Option<SessionAction> {
        self.actions.pop_front()
    }

    /// The next message for a shard: a hello, then the pushes it lacks, then the open question.
    pub fn poll_message(&mut self, shard: usize) -> Option<Message> {
        let peer = &mut self.peers[shard];
        match &mut peer.stage {
            ConnectionState::Down | ConnectionState::Greeting => return None,
            ConnectionState::Fresh
                if matches!(self.phase, Phase::Member | Phase::Leaving { greets: true }) =>
            {
                peer.stage = ConnectionState::Greeting;
                let (first, step) = (self.log.first(), self.log.step());
                let hello = Hello {
                    rank: self.rank,
                    id: self.id,
                    storage_id: peer.storage_id,
                    first,
                    step,
                };
                return Some(Request::Hello(hello).with_body(Vec::new()));
            }
            ConnectionState::Fresh => {}
            ConnectionState::Ready(cursor) => {
                if let Some(push) = self.log.next(cursor, shard) {
                    peer.unsent = peer.unsent.max(cursor.step);
                    return Some(push);
                }
            }
        }
        let pending = peer.pending.as_mut().filter(|pending| !pending.is_sent)?;
        pending.is_sent = true;
        Some(pending.message.clone())
    }

    /// An error ends this trainer's part in the job.
    pub fn handle_event(&mut self, shard: usize, event: Event, now: Instant) -> Result<(), Error> {
        let peer = &mut self.peers[shard];
        match event {
            Event::Connected { incarnation } => {
                peer.stage = ConnectionState::Fresh;
                if let Some(earlier) = peer.incarnation.replace(incarnation) {
                    self.stats.reconnects += 1;
                    self.stats.shard_restarts += u64::from(earlier != incarnation);
                }
            }
            Event::Head { head, body_len } => {
                let answer =
                    Reply::from_head(&head).ok_or(Disconnect::Protocol("an unknown answer".into()));
                match answer
                    .and_then(|answer| Ok((peer.land(&answer, body_len, &self.pool)?, answer)))
                {
                    Ok((buffers, answer)) => {
                        peer.arriving = Some(answer);
                        self.actions.push_back(SessionAction::Land(shard, buffers));
                    }
                    // It passed its checksum, so asking again would bring the same.
                    Err(cause) => return Err(failure(peer, &cause.to_string())),
                }
            }
            Event::Body(buffers) => {
                if let Some(answer) = peer.arriving.take() {
                    return self.handle_answer(shard, answer, buffers, now);
                }
            }
            Event::Lost { cause, unfilled } => {
                if !matches!(self.phase, Phase::Leaving { .. })
                    && !matches!(peer.stage, ConnectionState::Down)
                {
                    tracing::warn!("lost {}: {cause}; reconnecting", peer.name);
                }
                self.stats.damaged_frames += u64::from(matches!(cause, Disconnect::Damaged(_)));
                self.recovery.get_or_insert(RecoveryTimer { since: now, step: self.log.step() });
                if !peer.go_down(unfilled) {
                    return Err(failure(
                        peer,
                        "its connection ended, and the device kept its buffers",
                    ));
                }
                return self.note_loss(shard, &cause, now);
            }
            _ => {}
        }
        Ok(())
    }

    /// A link gives up on a peer that it cannot reach. This gives up on one whose connections
    /// open and then break, as on a path that drops only large packets.
    fn note_loss(&mut self, shard: usize, cause: &Disconnect, now: Instant) -> Result<(), Error> {
        let peer = &mut self.peers[shard];
        let flaps = peer.flaps.get_or_insert_with(|| FlapCounter {
            since: now,
            first_cause: cause.to_string(),
            count: 0,
        });
        flaps.count += 1;
        let (count, waited) = (flaps.count, now - flaps.since);
        if count < MOST_FUTILE || waited < self.timeout {
            return Ok(());
        }
        let cause = format!(
            "{count} connections in {waited:.1?} broke before it answered, the first with \"{}\"; test the path with `outrigger soak`",
            flaps.first_cause
        );
        Err(give_up(peer, FailureKind::Timeout, &cause))
    }

    fn handle_answer(
        &mut self,
        shard: usize,
        answer: Reply,
        body: Vec<BufMut>,
        now: Instant,
    ) -> Result<(), Error> {
        let is_leaving = self.is_leaving();
        let peer = &mut self.peers[shard];
        match answer {
            Reply::Greeted(greeted) => return self.handle_greeting(shard, greeted),
            Reply::Waiting(notice) => self.report_stall(&notice, now),
            Reply::Refused(failure) if !is_leaving => {
                let (severity, reason) = failure.into_parts();
                return Err(Error::Refused { shard: peer.name.clone(), reason, severity });
            }
            Reply::Aborted(failure) if !is_leaving => {
                return Err(failure.heard_from(Origin::Shard(shard as u32)).into_error());
            }
            answer => {
                (peer.pending, peer.flaps) = (None, None);
                let is_pull = matches!(answer, Reply::Pulled(_));
                peer.reply = Some((answer, body));
                if is_pull {
                    self.end_setback(now);
                }
                return self.handle_reply(shard);
            }
        }
        Ok(())
    }

    fn end_setback(&mut self, now: Instant) {
        let is_ready = |peer: &ShardPeer| {
            peer.pending.is_none() && matches!(peer.stage, ConnectionState::Ready(_))
        };
        let is_over = |recovery: &mut RecoveryTimer| {
            self.log.step() >= recovery.step && self.peers.iter().all(is_ready)
        };
        if let Some(recovery) = self.recovery.take_if(is_over) {
            self.stats.time_lost += now - recovery.since;
        }
    }

    fn report_stall(&mut self, notice: &Waiting, now: Instant) {
        // While a shard is missing, the ranks that the others wait for are its victims.
        if self.peers.iter().any(|peer| matches!(peer.stage, ConnectionState::Down)) {
            return;
        }
        if self.last_notice.is_none_or(|last| now - last >= NOTICE_PERIOD) {
            self.last_notice = Some(now);
            tracing::info!("{notice}");
        }
    }

    fn ask(&mut self, shard: usize, message: Message, expects: ExpectedReply) {
        self.abandon_question(shard);
        self.peers[shard].pending = Some(PendingRequest { message, expects, is_sent: false });
    }

    /// Gives up the caller's operation. Joining and leaving go on without the caller.
    pub fn abandon_questions(&mut self) {
        if self.phase == Phase::Member {
            (0..self.peers.len()).for_each(|shard| self.abandon_question(shard));
        }
    }

    fn abandon_question(&mut self, shard: usize) {
        // Its answer must not be taken for the next one's.
        if self.peers[shard].pending.take().is_some_and(|old| old.is_sent) {
            self.reconnect(shard, "an unanswered request was given up");
        }
        self.peers[shard].reply = None;
    }

    fn is_answered(&self) -> bool {
        self.peers.iter().all(|peer| peer.pending.is_none())
    }

    fn reconnect(&mut self, shard: usize, why: &'static str) {
        let peer = &mut self.peers[shard];
        if !matches!(peer.stage, ConnectionState::Down) {
            peer.stage = ConnectionState::Down;
            self.actions.push_back(SessionAction::Reconnect(shard, Disconnect::Dropped(why)));
        }
    }
}

fn failure(peer: &ShardPeer, cause: &str) -> Error {
    give_up(peer, FailureKind::Other, cause)
}

fn give_up(peer: &ShardPeer, kind: FailureKind, cause: &str) -> Error {
    Error::gave_up(kind, format!("cannot go on with {}: {cause}", peer.name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_whose_connections_always_break_is_given_up_at_the_deadline() {
        let (layout, start) = (Layout { dense: 1, sparse: 0 }, Instant::now());
        let mut session = Session::new(
            0,
            layout,
            vec!["shard 0".into()],
            0,
            Duration::from_secs(60),
            Pool::new(),
        );
        let mut flap = |second| {
            let now = start + Duration::from_secs(second);
            let cause = if second == 0 { Disconnect::Closed } else { Disconnect::Dropped("again") };
            session.handle_event(0, Event::Connected { incarnation: 1 }, now)?;
            session.handle_event(0, Event::Lost { cause, unfilled: Vec::new() }, now)
        };
        (0..60).try_for_each(&mut flap).unwrap();
        let error = flap(60).unwrap_err();
        assert_eq!((error.kind(), error.origin()), (FailureKind::Timeout, None));
        let error = error.to_string();
        assert!(
            error.contains("61 connections in 60.0s") && error.contains("closed by the peer"),
            "{error}"
        );
    }
}
