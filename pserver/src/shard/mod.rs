//! A shard's side of the protocol. No I/O, no clock, no threads.
//!
//! Events go in through `handle_*` and `work`; what to do comes out of `poll_action`. Each
//! connection's requests are served in order, and one that cannot be served yet holds up the rest.
//! Nothing but a status or an echo is served between two versions, or during a load.

mod deadlines;
mod inbox;
mod membership;
mod metrics;
mod ranks;
mod reads;
mod report;
mod saving;
mod steps;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_transport::{Buf, BufMut, ConnectionId, Disconnect, Event, Message};

use crate::checkpoint::{DiskDone, DiskTask};
use crate::store::{Allocator, KeyOrder, PendingStep, RowSums, ShardIdentity, Store};
use crate::wire::{Failure, Reply, Request};
use crate::{Error, Origin, Severity};
use inbox::Inbox;
use metrics::ShardMetrics;
use ranks::RankTable;
use saving::CheckpointWrite;

pub enum ShardAction {
    Land(ConnectionId, Vec<BufMut>),
    Send(ConnectionId, Message),
    Close(ConnectionId),
    /// Close once what was sent has been read.
    CloseGently(ConnectionId),
    Disk(DiskTask),
    /// The last action. Let the closing connections drain, then stop.
    Exit(Result<(), Error>),
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// How long a peer may stay away.
    pub timeout: Duration,
    /// The most bytes that the process can have. A job or a message that needs more is refused.
    pub memory: u64,
}

pub struct Shard {
    /// The folder's path, for messages.
    folder: String,
    limits: Limits,
    allocator: Allocator,
    now: Instant,
    activity: Activity,
    /// `None` until the first claim or load.
    identity: Option<Arc<ShardIdentity>>,
    /// `None` then too, and during a load.
    store: Option<Store>,
    /// The versions that are safely on disk.
    checkpoints: BTreeSet<u64>,
    writing: Option<CheckpointWrite>,
    /// The job's last version, once this process has seen it.
    last_version: Option<u64>,
    inboxes: BTreeMap<ConnectionId, Inbox>,
    ranks: RankTable,
    deadlines: deadlines::Deadlines,
    pub metrics: ShardMetrics,
    row_sums: RowSums,
    key_orders: BTreeMap<usize, KeyOrder>,
    actions: VecDeque<ShardAction>,
}

enum Activity {
    Serving,
    Applying(PendingStep),
    /// Sorting this table for a scan.
    Sorting(usize),
    Loading {
        rollback: Option<Rollback>,
    },
    Ended(Option<Failure>),
}

/// A load that a Hello asked for, and waits for.
struct Rollback {
    asker: ConnectionId,
    version: u64,
}

/// What became of a request. An error refuses the trainer, and ends its connection.
type Served = Result<Turn, Failure>;

enum Turn {
    Done,
    /// Ask again when the shard has changed.
    Wait,
    /// The shard has no memory for it, which ends the job.
    Fail(Error),
}

impl Shard {
    pub fn new(folder: String, limits: Limits, allocator: Allocator, now: Instant) -> Self {
        Self {
            folder,
            limits,
            allocator,
            now,
            activity: Activity::Loading { rollback: None },
            identity: None,
            store: None,
            checkpoints: BTreeSet::new(),
            writing: None,
            last_version: None,
            inboxes: BTreeMap::new(),
            ranks: RankTable::default(),
            deadlines: deadlines::Deadlines::new(now),
            metrics: ShardMetrics::default(),
            row_sums: RowSums::default(),
            key_orders: BTreeMap::new(),
            actions: [ShardAction::Disk(DiskTask::Open)].into(),
        }
    }

    /// Call until `None` after any other method.
    pub fn poll_action(&mut self) -> Option<ShardAction> {
        self.actions.pop_front()
    }

    pub fn handle_event(&mut self, id: ConnectionId, event: Event, now: Instant) {
        self.now = now;
        let noted = match (event, self.inboxes.get_mut(&id)) {
            (Event::Connected { .. }, _) => return self.admit(id),
            (Event::Head { head, body_len }, Some(inbox)) => inbox.announce(&head, body_len),
            (Event::Body(buffers), Some(inbox)) => inbox.complete(buffers),
            (Event::Lost { cause, .. }, Some(_)) => return self.lose(id, &cause),
            _ => return,
        };
        match noted {
            Ok(()) => self.serve(id),
            Err(failure) => self.refuse(id, failure),
        }
    }

    /// Says where a new connection comes from, so that a status can name a rank's host.
    pub fn note_host(&mut self, id: ConnectionId, host: IpAddr) {
        self.inboxes.entry(id).and_modify(|inbox| inbox.host = Some(host));
    }

    pub fn handle_disk(&mut self, done: DiskDone, now: Instant) {
        self.now = now;
        match done {
            _ if matches!(self.activity, Activity::Ended(_)) => return,
            DiskDone::Retired => return,
            DiskDone::Appended { bytes } => return self.note_appended(bytes),
            DiskDone::Blank => self.activity = Activity::Serving,
            DiskDone::Loaded { store, checkpoints } => self.take_up(store, checkpoints),
            DiskDone::Written(version) => {
                self.deadlines.note_progress(now);
                self.metrics.end_write(now);
                self.writing = None;
                self.checkpoints.insert(version);
                self.begin_step_if_ready();
            }
        }
        self.serve_all();
    }

    #[cfg(any(test, fuzzing))]
    pub fn version(&self) -> Option<u64> {
        self.store.as_ref().map(Store::version)
    }

    /// The version whose checkpoint is being written.
    #[cfg(test)]
    pub fn writing(&self) -> Option<u64> {
        self.writing.as_ref().map(|writing| writing.version)
    }

    /// Whether `work` has something to do.
    pub fn has_work(&self) -> bool {
        matches!(self.activity, Activity::Applying(_) | Activity::Sorting(_))
            || self.has_rows_to_copy()
    }

    /// Does about a millisecond of what takes long.
    pub fn work(&mut self, now: Instant) {
        self.now = now;
        let was_serving = matches!(self.activity, Activity::Serving);
        match self.activity {
            Activity::Applying(_) => self.apply_slice(),
            Activity::Sorting(table) => self.sort_slice(table),
            Activity::Serving => {}
            Activity::Loading { .. } | Activity::Ended(_) => return,
        }
        let has_copied_all = self.copy_slice();
        if (has_copied_all || !was_serving) && matches!(self.activity, Activity::Serving) {
            self.serve_all();
        }
    }

    fn admit(&mut self, id: ConnectionId) {
        self.inboxes.insert(id, Inbox::default());
        if let Activity::Ended(failure) = &self.activity {
            self.dismiss(id, failure.clone().map(Reply::Aborted));
        }
    }

    fn lose(&mut self, id: ConnectionId, cause: &Disconnect) {
        let Some(rank) = self.forget(id) else { return };
        // The rank's next connection would meet the same lack.
        if let Disconnect::Unavailable(lack) = cause {
            return self.abort(Failure::new(
                Severity::Usage,
                format!("the pserver of {:?}: {lack}", self.folder),
            ));
        }
        if self.last_version.is_none() {
            tracing::warn!("lost rank {rank}: {cause}");
        }
        if let (Disconnect::Damaged(_), Some(seat)) = (cause, self.ranks.get_mut(rank)) {
            seat.damaged_frames = seat.damaged_frames.saturating_add(1);
            self.metrics.damaged_frames += 1;
        }
    }

    fn serve_all(&mut self) {
        for id in self.inboxes.keys().copied().collect::<Vec<_>>() {
            self.serve(id);
        }
    }

    fn serve(&mut self, id: ConnectionId) {
        if let Err(failure) = self.try_to_serve(id) {
            self.refuse(id, failure);
        }
    }

    fn try_to_serve(&mut self, id: ConnectionId) -> Result<(), Failure> {
        let is_serving = matches!(self.activity, Activity::Serving);
        let is_due = |(ask, _): &mut (Request, _)| {
            is_serving || matches!(ask, Request::Status(_) | Request::Echo(_))
        };
        let due = self.inboxes.get_mut(&id).and_then(|inbox| inbox.whole.take_if(is_due));
        if let Some((mut ask, body)) = due {
            match (self.dispatch(id, &mut ask, &body)?, self.inboxes.get_mut(&id)) {
                (Turn::Wait, Some(inbox)) => inbox.whole = Some((ask, body)),
                (Turn::Fail(error), _) => self.fail(&error),
                _ => {}
            }
        }
        self.land_if_due(id)
    }

    /// May replace `ask` with what is left of it to do.
    fn dispatch(&mut self, id: ConnectionId, ask: &mut Request, body: &[Buf]) -> Served {
        if self.is_overtaken(id, ask) {
            self.close(id);
            return Ok(Turn::Done);
        }
        match ask {
            Request::Describe(describe) => self.describe(id, describe),
            Request::Check(claim) => self.check(id, claim, body),
            Request::Claim(claim) => match self.claim(id, claim, body)? {
                Turn::Done => {
                    *ask = Request::List(Default::default());
                    self.list(id)
                }
                other => Ok(other),
            },
            Request::Hello(hello) => self.hello(id, hello),
            Request::List(_) => self.list(id),
            Request::GoodbyeFromRank(rank) => self.goodbye(id, *rank),
            Request::MayLeave(_) => self.answer(id, self.farewell(), Vec::new()),
            Request::Echo(empty) => self.answer(id, Reply::Echoed(*empty), body.to_vec()),
            Request::Status(_) => self.report(id),
            Request::Push(push) => self.push(id, push, body),
            Request::Pull(pull) => self.pull(id, pull, body),
            Request::Scan(scan) => self.scan(id, scan),
            Request::Abort(failure) => {
                let rank = self.rank_of(id)?;
                self.abort(failure.clone().heard_from(Origin::Rank(rank)));
                Ok(Turn::Done)
            }
        }
    }

    fn rank_of(&self, id: ConnectionId) -> Result<u32, Failure> {
        self.inboxes
            .get(&id)
            .and_then(|inbox| inbox.rank)
            .ok_or_else(|| violation("it has no rank"))
    }

    fn answer(&mut self, id: ConnectionId, answer: Reply, body: Vec<Buf>) -> Served {
        self.actions.push_back(ShardAction::Send(id, answer.with_body(body)));
        Ok(Turn::Done)
    }

    fn refuse(&mut self, id: ConnectionId, failure: Failure) {
        tracing::warn!("refused a trainer: {}", failure.cause);
        self.dismiss(id, Some(Reply::Refused(failure)));
    }

    fn dismiss(&mut self, id: ConnectionId, last_words: Option<Reply>) {
        self.forget(id);
        self.actions
            .extend(last_words.map(|answer| ShardAction::Send(id, answer.with_body(Vec::new()))));
        self.actions.push_back(ShardAction::CloseGently(id));
    }

    fn close(&mut self, id: ConnectionId) {
        self.forget(id);
        self.actions.push_back(ShardAction::Close(id));
    }

    /// Gives the connection's rank. Its closed push stays, until the rank speaks again.
    fn forget(&mut self, id: ConnectionId) -> Option<u32> {
        let inbox = self.inboxes.remove(&id)?;
        if !inbox.is_onlooker() {
            self.deadlines.last_company = self.now;
        }
        inbox.rank.inspect(|&rank| self.ranks.leave(rank, self.now))
    }

    /// Ends the job, for a fault of this shard's own that a restart would meet again.
    pub fn fail(&mut self, error: &Error) {
        let cause = format!("the pserver of {:?}: {error}", self.folder);
        self.abort(Failure::new(error.severity(), cause).with_kind(error.kind()));
    }

    fn abort(&mut self, failure: Failure) {
        self.end(Some(failure));
    }

    fn end(&mut self, failure: Option<Failure>) {
        self.activity = Activity::Ended(failure.clone());
        // First, so that they see the ranks as they were.
        let watchers = self.inboxes.iter().filter(|(_, inbox)| inbox.is_watching);
        for id in watchers.map(|(id, _)| *id).collect::<Vec<_>>() {
            let _ = self.report(id);
            self.dismiss(id, None);
        }
        for id in self.inboxes.keys().copied().collect::<Vec<_>>() {
            self.dismiss(id, failure.clone().map(Reply::Aborted));
        }
        let result = failure.map_or(Ok(()), |failure| Err(failure.into_error()));
        self.actions.push_back(ShardAction::Exit(result));
    }
}

/// A request that no trainer of ours would make.
fn violation(what: &str) -> Failure {
    Failure::new(
        Severity::Fatal,
        format!("its request breaks the protocol ({what}); run one release everywhere"),
    )
}
