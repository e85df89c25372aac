//! A shard's side of the protocol. No I/O, no clock and no randomness.
//!
//! Events go in through `handle_*` and `work`; what to do comes out of `poll_action`. Each
//! connection's requests are served in order, and one that cannot be served yet holds up the rest.
//! A pull is only accepted in that order, and `work` sends its replies. While a step is applied,
//! keys are sorted or a checkpoint is loaded, Status, Echo and Copy are the only new requests that
//! are served. A pull that was accepted earlier may get its last reply in the middle of a step.

mod copies;
mod deadlines;
mod holding;
mod inbox;
mod loading;
mod membership;
mod metrics;
mod pulls;
mod pushes;
mod ranks;
mod reads;
mod report;
mod resharding;
mod saving;
mod state;
mod steps;
mod streams;
mod surveys;
#[cfg(test)]
mod tests;
mod uploads;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::net::IpAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use outrigger_transport::{Buf, BufMut, ConnectionId, Disconnect, Event, Message};

use crate::generation::Generation;
use crate::storage::{DiskDone, DiskTask, HeldTask};
use crate::store::{Allocator, RowSums};
use crate::wire::{Failure, List, Reply, Request, Scope, Worker};
use crate::workers::Workers;
use crate::{Error, Origin, Severity};
use copies::{CopyState, FetchState};
use deadlines::{Deadlines, name_ranks};
use inbox::Inbox;
use metrics::ShardMetrics;
use pulls::HasRoom;
use ranks::RankTable;
use resharding::GenerationState;
use saving::CheckpointWrite;
use state::{Activity, ShardState};
use surveys::RunningSurveys;
use uploads::UploadState;

/// Something that a shard asks its driver to do.
pub enum ShardAction {
    /// Receive the body that the connection has announced into these buffers.
    Land(ConnectionId, Vec<BufMut>),
    Send(ConnectionId, Message),
    Close(ConnectionId),
    /// Close the connection once the peer has read what was sent.
    CloseGently(ConnectionId),
    /// Carry out this task after all earlier ones, and pass the result to `handle_disk`.
    Disk(DiskTask),
    /// Have the held copies carry out this task, and pass the result to `handle_held`.
    Hold(HeldTask),
    /// The shard has ended. Let the closing connections drain, then stop.
    Exit(Result<(), Error>),
}

/// The settings of a shard.
pub struct ShardConfig {
    /// The path of the shard's folder, for messages.
    pub folder: String,
    /// How long a rank may stay away, and how long one call to the disk may take.
    pub timeout: Duration,
    /// The most bytes that the process can have. A job or a message that needs more is refused.
    pub memory_limit: u64,
    /// A random number, which tells this shard from others in a survey, and which becomes the storage
    /// id if this shard starts a new job.
    pub new_storage_id: u64,
    /// Whether the shard keeps a second copy where its trainers say, and looks for it there.
    pub keeps_second_copy: bool,
}

/// The state machine of one shard: it collects the ranks' pushes, applies each step to its part of
/// the tables, answers pulls, and decides when to write and load checkpoints.
pub struct Shard {
    config: ShardConfig,
    allocator: Allocator,
    /// The time given to the latest call.
    now: Instant,
    state: ShardState,
    /// The versions that are safely on disk.
    checkpoints: BTreeSet<u64>,
    /// The checkpoint that is being written.
    write: Option<CheckpointWrite>,
    copies: CopyState,
    uploads: UploadState,
    generations: GenerationState,
    surveys: RunningSurveys,
    /// Until this time, the shard asks the ranks to skip periodic checkpoints.
    pause_end: Instant,
    /// The present or the next version, if some rank asked for a checkpoint in the step before it.
    checkpoint_request: Option<u64>,
    /// The job's last version, once this process has seen it.
    last_version: Option<u64>,
    /// The workers that said goodbye while the shard had no job. It may yet fetch a finished one.
    early_goodbyes: Vec<Worker>,
    has_first_worker_left: bool,
    inboxes: BTreeMap<ConnectionId, Inbox>,
    /// Has no ranks until the shard has a job.
    ranks: RankTable,
    deadlines: Deadlines,
    pub metrics: ShardMetrics,
    /// Scratch space for adding up the ranks' sparse gradients, for each table.
    row_sums: Vec<RowSums>,
    /// The threads that share the work on rows. There are none until the driver gives some.
    pub workers: Workers,
    actions: VecDeque<ShardAction>,
}

/// The outcome of an attempt to serve a request.
enum Dispatch {
    Done,
    /// The request cannot be served yet. It is tried again whenever the shard has changed.
    Deferred,
    /// The shard has no memory for the request, which ends the job.
    Failed(Error),
}

/// An error refuses the trainer, and ends its connection.
type DispatchResult = Result<Dispatch, Failure>;

impl Shard {
    pub fn new(config: ShardConfig, allocator: Allocator, now: Instant) -> Self {
        Self {
            config,
            allocator,
            now,
            state: ShardState::Opening,
            checkpoints: BTreeSet::new(),
            write: None,
            copies: CopyState::default(),
            uploads: UploadState::default(),
            generations: GenerationState::default(),
            surveys: RunningSurveys::default(),
            pause_end: now,
            checkpoint_request: None,
            last_version: None,
            early_goodbyes: Vec::new(),
            has_first_worker_left: false,
            inboxes: BTreeMap::new(),
            ranks: RankTable::default(),
            deadlines: Deadlines::new(now),
            metrics: ShardMetrics::default(),
            row_sums: Vec::new(),
            workers: Workers::default(),
            actions: [ShardAction::Disk(DiskTask::Open)].into(),
        }
    }

    /// Call until `None` after any other method.
    pub fn poll_action(&mut self) -> Option<ShardAction> {
        self.actions.pop_front()
    }

    pub fn handle_event(&mut self, id: ConnectionId, event: Event, now: Instant) {
        self.now = now;
        let received = match (event, self.inboxes.get_mut(&id)) {
            (Event::Connected { incarnation }, _) => return self.handle_connected(id, incarnation),
            (Event::Head { head, body_len }, Some(inbox)) => inbox.receive_head(&head, body_len),
            (Event::Body(buffers), Some(inbox)) => inbox.receive_body(buffers),
            (Event::Lost { cause, .. }, Some(_)) => return self.handle_lost(id, &cause),
            // The shard has already closed this connection.
            _ => return,
        };
        match received {
            Ok(()) => self.serve(id),
            Err(failure) => self.refuse(id, failure),
        }
    }

    /// Records where a new connection comes from, so that a status can name a rank's host.
    pub fn note_host(&mut self, id: ConnectionId, host: IpAddr) {
        if let Some(inbox) = self.inboxes.get_mut(&id) {
            inbox.host = Some(host);
        }
    }

    /// Takes a report, or the result of the oldest disk task that had none yet.
    pub fn handle_disk(&mut self, done: DiskDone, now: Instant) {
        self.now = now;
        if self.has_ended() {
            return;
        }
        match done {
            DiskDone::Nothing => return,
            DiskDone::Report(report) => {
                self.copies.report = report;
                return;
            }
            DiskDone::Appended { bytes } => return self.handle_appended(bytes),
            DiskDone::Blank => {
                assert!(matches!(self.state, ShardState::Opening), "only Open finds no job");
                self.generations.open.get_or_insert(Generation::FIRST);
                self.become_vacant();
            }
            DiskDone::Skipped => self.become_vacant(),
            DiskDone::Unloadable(generation, damage) => self.handle_unloadable(generation, damage),
            DiskDone::SurveyedStore(findings) => self.handle_surveyed(Scope::Store, findings),
            DiskDone::NotResharded(failure) => self.handle_not_resharded(failure),
            DiskDone::Located { holder, found } => self.handle_located(&holder, found),
            DiskDone::Fetched(checkpoints) => {
                self.checkpoints = checkpoints;
                (self.copies.fetch, self.copies.stall) = (FetchState::Done, None);
                (self.copies.former_holder, self.uploads.is_fetching) = (None, false);
                self.begin_due_uploads();
            }
            DiskDone::LocatedInStore { shard, found } => self.handle_located_in_store(shard, found),
            DiskDone::NotUploaded { version, cause } => self.handle_not_uploaded(version, &cause),
            DiskDone::Stalled { cause, has_progressed } => {
                self.handle_stalled(cause, has_progressed)
            }
            DiskDone::Abandoned => self.handle_abandoned(),
            DiskDone::Loaded { store, checkpoints } => self.handle_loaded(store, checkpoints),
            DiskDone::Written(version) => self.handle_written(version),
        }
        self.serve_all();
    }

    pub fn has_rank(&self, id: ConnectionId) -> bool {
        self.inboxes.get(&id).is_some_and(|inbox| inbox.ranks.is_some())
    }

    pub fn has_ended(&self) -> bool {
        self.state.has_ended()
    }

    #[cfg(any(test, fuzzing))]
    pub fn version(&self) -> Option<u64> {
        self.state.store().map(|store| store.version())
    }

    /// The version whose checkpoint is being written.
    #[cfg(test)]
    pub fn writing(&self) -> Option<u64> {
        self.write.as_ref().map(|write| write.version)
    }

    /// The version whose rows are being copied for its checkpoint.
    #[cfg(test)]
    pub fn copying(&self) -> Option<u64> {
        self.writing().filter(|_| self.is_copying())
    }

    /// Whether `work` has something to do.
    pub fn has_work(&self, has_room: HasRoom) -> bool {
        let ShardState::Loaded(tables) = &self.state else { return false };
        !matches!(tables.activity, Activity::Serving)
            || self.write.as_ref().is_some_and(|write| write.can_copy_more(&tables.store))
            || self.due_pulls(false, has_room).next().is_some()
            || self.due_pulls(true, has_room).next().is_some()
    }

    /// Does up to about a millisecond of the long-running tasks: applying a step, sorting keys for
    /// a scan, answering pulls, and copying rows for a checkpoint.
    pub fn work(&mut self, now: Instant, has_room: HasRoom) {
        self.now = now;
        if let Err(error) = self.work_one_slice(has_room) {
            self.fail(&error);
        }
    }

    fn work_one_slice(&mut self, has_room: HasRoom) -> Result<(), Error> {
        let ShardState::Loaded(tables) = &self.state else { return Ok(()) };
        let was_serving = matches!(tables.activity, Activity::Serving);
        match tables.activity {
            Activity::Applying { .. } => self.apply_slice(has_room)?,
            Activity::Sorting(set) => self.sort_slice(set)?,
            Activity::Serving => {}
        }
        if !was_serving && self.state.serves_requests() {
            self.serve_all();
        }
        // A rank is waiting for these replies, so they must leave before any other work is done.
        self.answer_pulls(false, has_room)?;
        if self.actions.iter().any(|action| matches!(action, ShardAction::Send(..))) {
            return Ok(());
        }
        self.answer_pulls(true, has_room)?;
        if self.is_copying() && self.due_pulls(true, has_room).next().is_none() {
            self.copy_slice()?;
            if !self.is_copying() && self.state.serves_requests() {
                self.serve_all();
            }
        }
        Ok(())
    }

    fn handle_connected(&mut self, id: ConnectionId, incarnation: u64) {
        self.inboxes.insert(id, Inbox::new(incarnation));
        match &self.state {
            ShardState::Ended { failure: Some(failure), .. } => {
                self.close_gently(id, Some(Reply::Aborted(failure.clone())));
            }
            ShardState::Ended { failure: None, .. } => self.close(id),
            _ => {}
        }
    }

    fn handle_lost(&mut self, id: ConnectionId, cause: &Disconnect) {
        let Some(ranks) = self.remove_connection(id) else { return };
        // This host lacks something that the transport needs, so a new connection would fail too.
        if let Disconnect::Unavailable(problem) = cause {
            return self.abort(self.own_failure(Severity::Usage, problem));
        }
        if self.last_version.is_none() {
            tracing::warn!("lost {}: {cause}", name_ranks(&Vec::from_iter(ranks.clone())));
        }
        if let Disconnect::Damaged(_) = cause {
            let slot = &mut self.ranks[ranks.start];
            slot.unreported_damaged_frames = slot.unreported_damaged_frames.saturating_add(1);
            self.metrics.damaged_frames += 1;
        }
    }

    fn connections_where(&self, is_wanted: impl Fn(&Inbox) -> bool) -> Vec<ConnectionId> {
        let wanted = self.inboxes.iter().filter(|(_, inbox)| is_wanted(inbox));
        wanted.map(|(&id, _)| id).collect()
    }

    fn serve_all(&mut self) {
        for id in self.connections_where(|_| true) {
            self.serve(id);
        }
    }

    /// Serves the connection's complete request and starts to receive its next one, as far as the
    /// shard's state allows.
    fn serve(&mut self, id: ConnectionId) {
        let served = self.dispatch_if_due(id).and_then(|()| self.land_if_due(id));
        if let Err(failure) = served {
            self.refuse(id, failure);
        }
    }

    /// Tries to serve the connection's complete request, if the shard's state allows that.
    fn dispatch_if_due(&mut self, id: ConnectionId) -> Result<(), Failure> {
        // Serving another connection may have closed this one.
        let Some(inbox) = self.inboxes.get_mut(&id) else { return Ok(()) };
        if inbox.owner.is_being_served {
            return Ok(());
        }
        let serves_requests = self.state.serves_requests();
        let is_due = |(request, _): &mut (Request, _)| {
            serves_requests
                || matches!(request, Request::Status(_) | Request::Echo(_) | Request::Copy(_))
        };
        let Some((mut request, body)) = inbox.complete.take_if(is_due) else { return Ok(()) };
        match self.dispatch(id, &mut request, &body)? {
            Dispatch::Done => {}
            Dispatch::Deferred => {
                // The connection is gone if the request has ended the job.
                if let Some(inbox) = self.inboxes.get_mut(&id) {
                    inbox.complete = Some((request, body));
                }
            }
            Dispatch::Failed(error) => self.fail(&error),
        }
        Ok(())
    }

    /// Serves one request. A successful Claim is answered with the list of checkpoints. The request
    /// is rewritten as a List, so that a deferred reply does not claim the rank twice.
    fn dispatch(
        &mut self,
        id: ConnectionId,
        request: &mut Request,
        body: &[Buf],
    ) -> DispatchResult {
        if self.is_superseded(id, request) {
            self.close(id);
            return Ok(Dispatch::Done);
        }
        match request {
            Request::Describe(describe) => self.describe(id, describe),
            Request::Check(claim) => self.check(id, claim, body),
            Request::Survey(survey) => self.survey(id, survey),
            Request::Reshard(reshard) => self.reshard(id, reshard, body),
            Request::Claim(claim) => match self.claim(id, claim, body)? {
                Some(outcome) => Ok(outcome),
                None => {
                    *request = Request::List(List { version: 0 });
                    self.list(id, 0)
                }
            },
            Request::Hello(hello) => self.hello(id, hello),
            Request::List(list) => self.list(id, list.version),
            Request::Goodbye(worker) => self.goodbye(id, *worker),
            Request::MayLeave(_) => self.reply(id, self.may_leave_reply(), Vec::new()),
            Request::Echo(empty) => self.reply(id, Reply::Echoed(*empty), body.to_vec()),
            Request::Status(_) => self.report(id),
            Request::Copy(request) => self.hold(id, request, body),
            Request::Push(push) => self.push(id, push, body),
            Request::Pull(pull) => self.pull(id, pull, body),
            Request::Scan(scan) => self.scan(id, scan),
            Request::Inspect(inspect) => self.inspect(id, inspect),
            Request::Abort(failure) => {
                let rank = self.ranks_of(id)?.start;
                self.abort(failure.clone().heard_from(Origin::Rank(rank)));
                Ok(Dispatch::Done)
            }
        }
    }

    /// The ranks that a connection holds. Only a shard that has a job gives out ranks.
    fn ranks_of(&self, id: ConnectionId) -> Result<Range<u32>, Failure> {
        let ranks = self.inboxes.get(&id).and_then(|inbox| inbox.ranks.clone());
        ranks.ok_or_else(|| protocol_violation("it has no rank"))
    }

    fn send(&mut self, id: ConnectionId, reply: Reply, body: Vec<Buf>) {
        self.actions.push_back(ShardAction::Send(id, reply.with_body(body)));
    }

    /// Sends the reply that completes a request.
    fn reply(&mut self, id: ConnectionId, reply: Reply, body: Vec<Buf>) -> DispatchResult {
        self.send(id, reply, body);
        Ok(Dispatch::Done)
    }

    fn refuse(&mut self, id: ConnectionId, failure: Failure) {
        tracing::warn!("refused a trainer: {}", failure.cause);
        self.close_gently(id, Some(Reply::Refused(failure)));
    }

    fn close_gently(&mut self, id: ConnectionId, last_reply: Option<Reply>) {
        self.remove_connection(id);
        if let Some(reply) = last_reply {
            self.send(id, reply, Vec::new());
        }
        self.actions.push_back(ShardAction::CloseGently(id));
    }

    fn close(&mut self, id: ConnectionId) {
        self.remove_connection(id);
        self.actions.push_back(ShardAction::Close(id));
    }

    /// Forgets a connection, and gives the ranks that it held. A complete push of such a rank still
    /// counts, until the rank connects again.
    fn remove_connection(&mut self, id: ConnectionId) -> Option<Range<u32>> {
        let inbox = self.inboxes.remove(&id)?;
        if !inbox.is_observer() {
            self.deadlines.last_trainer_seen = self.now;
        }
        let ranks = inbox.ranks?;
        ranks.clone().for_each(|rank| self.ranks[rank].disconnect(id, self.now));
        Some(ranks)
    }

    /// Ends the job, for a fault of this shard's own that a restart would meet again.
    pub fn fail(&mut self, error: &Error) {
        self.abort(self.own_failure(error.severity(), &error.to_string()).with_kind(error.kind()));
    }

    /// A failure whose message names this shard by its folder.
    fn own_failure(&self, severity: Severity, cause: &str) -> Failure {
        Failure::new(severity, format!("the pserver of {:?}: {cause}", self.config.folder))
    }

    fn abort(&mut self, failure: Failure) {
        self.end(Some(failure));
    }

    /// Closes every connection and asks the driver to exit. A `failure` is sent to the trainers
    /// first.
    fn end(&mut self, failure: Option<Failure>) {
        assert!(!self.has_ended(), "a shard ends only once");
        let previous = Box::new(mem::replace(&mut self.state, ShardState::Opening));
        self.state = ShardState::Ended { failure: failure.clone(), previous };
        // Observers get their last status first, so that it still shows the ranks as connected.
        for id in self.connections_where(Inbox::is_watching_status) {
            // If there is no memory for the status, the observer only sees its connection end.
            let _ = self.report(id);
            self.close_gently(id, None);
        }
        // A gentle close waits for the peer to hang up, which the owner of a held copy never does.
        for id in self.connections_where(Inbox::is_copy_owner) {
            self.close(id);
        }
        for id in self.connections_where(|_| true) {
            self.close_gently(id, failure.clone().map(Reply::Aborted));
        }
        let result = failure.map_or(Ok(()), |failure| Err(failure.into_error()));
        self.actions.push_back(ShardAction::Exit(result));
    }
}

/// The refusal of a request that no trainer of this release would make.
fn protocol_violation(what: &str) -> Failure {
    Failure::new(
        Severity::Fatal,
        format!("its request breaks the protocol ({what}); run one release everywhere"),
    )
}
