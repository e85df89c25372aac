//! What a caller asks of a session. Each operation has a start, and a poll that gives its result.

use std::time::{Duration, Instant};

use outrigger_transport::{Buf, BufMut};

use super::log::PushLog;
use super::peer::{Expects, Peer, Stage};
use super::{Phase, Session};
use crate::client::tensors::{self, Page, Parcel, Selection};
use crate::client::{Pulled, Resume, Rows, Want};
use crate::wire::{self, Answer, Ask, Close, Failure, MAX_BLOB, Progress, StepKind, page_rows};
use crate::{Error, Job, Shape};

const FIRST_LIST_DELAY: Duration = Duration::from_millis(1);
const LONGEST_LIST_DELAY: Duration = Duration::from_millis(100);

/// Spaces out the lists of one wait for the base.
#[derive(Default)]
pub struct Pacing {
    delay: Duration,
    next_list: Option<Instant>,
}

impl Session {
    /// When a poll should next be called, even with no event.
    pub fn wake_at(&self) -> Option<Instant> {
        self.pacing.next_list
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

    fn take_replies(&mut self) -> impl Iterator<Item = (Answer, Vec<BufMut>)> {
        self.peers.iter_mut().filter_map(|peer| peer.reply.take())
    }

    pub fn describe(&mut self) -> Result<(), Error> {
        if self.phase != Phase::Outside {
            return Err(Error::Invalid("this client has already joined a job".into()));
        }
        self.ask(0, Ask::Describe(Default::default()).with_body(Vec::new()), Expects::Job);
        Ok(())
    }

    pub fn poll_described(&mut self) -> Result<Option<Job>, Error> {
        let Some((_, body)) = self.peers[0].reply.take() else { return Ok(None) };
        Job::decode(&body[0]).map(Some).map_err(|problem| super::failure(&self.peers[0], &problem))
    }

    /// Follows `join`, or an `Error::StartOver`: waits for the rank, and fetches its state.
    pub fn poll_resumed(&mut self) -> Result<Option<Resume>, Error> {
        match self.job() {
            Err(Error::StartOver) => {}
            other => return other.and(Err(Error::Invalid("there is nothing to resume".into()))),
        }
        if self.phase != Phase::Member || !self.is_answered() {
            return Ok(None);
        }
        let (step, keeper) = (self.step(), self.layout.shard_of_rank(self.rank));
        if let Some((Answer::Pulled(progress), body)) = self.peers[keeper].reply.take() {
            (self.must_resume, self.has_pulled, self.is_finished) = (false, true, progress.is_last);
            self.take_replies().for_each(drop);
            let run = self.run.map_or(0, |run| run.id);
            return Ok(Some(Resume {
                run,
                step,
                state: body[0].to_vec(),
                finished: progress.is_last,
            }));
        }
        for shard in 0..self.peers.len() {
            let pull =
                wire::Pull { version: step, parts: Vec::new(), wants_state: shard == keeper };
            self.ask(shard, Ask::Pull(pull).with_body(Vec::new()), Expects::State);
        }
        Ok(None)
    }

    pub fn pull(&mut self, wants: &[Want<'_>]) -> Result<(), Error> {
        let job = self.job()?;
        if wants.len() > Job::MAX_TABLES {
            return Err(Error::Invalid(format!(
                "a pull has at most {} parts, not {}",
                Job::MAX_TABLES,
                wants.len()
            )));
        }
        let selections = wants
            .iter()
            .map(|&want| Selection::new(want, job, self.layout))
            .collect::<Result<Vec<_>, _>>()?;
        let requests = tensors::pull_messages(self.step(), &selections, self.layout, &self.pool)?;
        for (shard, (message, pieces)) in requests.into_iter().enumerate() {
            self.ask(shard, message, Expects::Weights { count: pieces.len(), pieces });
        }
        Ok(())
    }

    pub fn poll_pulled(&mut self) -> Result<Option<Pulled>, Error> {
        self.job()?;
        if !self.is_answered() {
            return Ok(None);
        }
        self.has_pulled = true;
        let progress = match self.peers[0].reply {
            Some((Answer::Pulled(progress), _)) => progress,
            _ => Progress::default(),
        };
        Ok(Some(Pulled::assemble(progress, self.take_replies().map(|(_, pieces)| pieces))))
    }

    pub fn scan(&mut self, table: usize, after: Option<u64>, limit: usize) -> Result<(), Error> {
        let (width, limit) = self.page_shape(table, limit)?;
        let scan =
            wire::Scan { version: self.step(), table: table as u32, after, limit: limit as u64 };
        for shard in 0..self.peers.len() {
            self.ask(
                shard,
                Ask::Scan(scan).with_body(Vec::new()),
                Expects::Rows { limit: scan.limit, width: width as u64 },
            );
        }
        Ok(())
    }

    /// Takes the same table and limit as `scan`.
    pub fn poll_scanned(&mut self, table: usize, limit: usize) -> Result<Option<Rows>, Error> {
        let (width, asked) = self.page_shape(table, limit)?;
        if !self.is_answered() {
            return Ok(None);
        }
        let page =
            |(answer, body): (Answer, Vec<BufMut>)| match (answer, <[BufMut; 2]>::try_from(body)) {
                (Answer::Scanned(scanned), Ok([keys, values])) => Some(Page {
                    keys: keys.freeze(),
                    values: values.freeze(),
                    rows_in_shard: scanned.rows_in_shard,
                }),
                _ => None,
            };
        let pages: Vec<_> = self.take_replies().filter_map(page).collect();
        Ok(Some(Rows::merge(&pages, asked, limit, width)))
    }

    /// A table's width, and how many rows to ask of each shard.
    fn page_shape(&self, table: usize, limit: usize) -> Result<(usize, usize), Error> {
        let holders = if self.layout.sparse > 0 { self.layout.sparse } else { self.layout.dense };
        match self.job()?.tables.get(table).map(|table| table.shape) {
            Some(Shape::Sparse { width, .. }) if limit > 0 => {
                let width = width as usize;
                Ok((width, limit.div_ceil(holders as usize).min(page_rows(width))))
            }
            _ => Err(Error::Invalid(format!(
                "a scan needs a sparse table and a limit above 0, not table {table} and {limit}"
            ))),
        }
    }

    /// Whether closing the present step this way makes a checkpoint.
    pub fn makes_checkpoint(&self, kind: StepKind) -> bool {
        kind == StepKind::Last || (self.step() + 1).is_multiple_of(self.period())
    }

    /// Waits for what must come before a push, or before the part that closes it as `kind`.
    pub fn poll_may_push(
        &mut self,
        kind: Option<StepKind>,
        now: Instant,
    ) -> Result<Option<()>, Error> {
        // The pull keeps this trainer within one step of every shard.
        if !self.has_pulled {
            if !self.peers.iter().any(Peer::is_pulling) {
                self.pull(&[])?;
            }
            if self.poll_pulled()?.is_none() {
                return Ok(None);
            }
        }
        match kind {
            Some(kind) if self.makes_checkpoint(kind) => {
                self.poll_base(self.step() - self.step() % self.period(), now)
            }
            _ => self.job().map(|_| Some(())),
        }
    }

    /// Waits until the last step, which has been pushed, is on every shard's disk.
    pub fn poll_finished(&mut self, now: Instant) -> Result<Option<()>, Error> {
        let last = self.step();
        if self.poll_base(last, now)?.is_none() {
            return Ok(None);
        }
        // Other ranks may exit now, so a replay might never complete. With no pushes on offer, a
        // shard that was taken back must load the last checkpoint instead.
        self.log = PushLog::new(last, 0, 0);
        for shard in 0..self.peers.len() {
            if self.peers[shard].replays_towards == Some(last) {
                self.reconnect(shard, "it went back after the job had finished");
            }
        }
        self.redial_shards_left_behind();
        Ok(Some(()))
    }

    /// Repeats List until the base has reached `version`.
    fn poll_base(&mut self, version: u64, now: Instant) -> Result<Option<()>, Error> {
        self.job()?;
        // Even with a List open: it may wait behind a replay, while a hello has brought the answer.
        if self.base()? >= version {
            self.pacing = Pacing::default();
            return Ok(Some(()));
        }
        if self.is_answered()
            && now >= *self.pacing.next_list.get_or_insert(now + self.pacing.delay)
        {
            let delay = (self.pacing.delay * 2).clamp(FIRST_LIST_DELAY, LONGEST_LIST_DELAY);
            self.pacing = Pacing { delay, next_list: None };
            for shard in 0..self.peers.len() {
                if !self.peers[shard].checkpoints.contains(&version) {
                    self.ask(
                        shard,
                        Ask::List(Default::default()).with_body(Vec::new()),
                        Expects::Listed,
                    );
                }
            }
        }
        Ok(None)
    }

    /// The name of the first table whose gradient is not finite. Checks their shapes too.
    pub fn find_non_finite(&self, parcels: &[Parcel]) -> Result<Option<String>, Error> {
        let job = self.job()?;
        for parcel in parcels {
            let selection = Selection::of_parcel(parcel, job, self.layout)?;
            // What a warm start carries is not all numbers.
            if parcel.updates.is_none() && !parcel.gradient.is_finite() {
                return Ok(Some(job.tables[selection.table].name.clone()));
            }
        }
        Ok(None)
    }

    /// Adds a part to the present step's push and, given a kind, a weight and a state, closes it.
    /// Call it once `poll_may_push` allows.
    pub fn push(
        &mut self,
        parcels: &[Parcel],
        close: Option<(StepKind, u64, &[u8])>,
    ) -> Result<(), Error> {
        let job = self.job()?;
        if self.is_finished {
            return Err(Error::Invalid("the job has finished, and takes no more pushes".into()));
        }
        let (mut parts, mut tables) =
            (Vec::with_capacity(parcels.len()), self.pushed_tables.clone());
        for parcel in parcels {
            let selection = Selection::of_parcel(parcel, job, self.layout)?;
            if tables.contains(&selection.table) {
                let name = &job.tables[selection.table].name;
                return Err(Error::Invalid(format!(
                    "table {name:?} is pushed twice in one step; add its gradients first"
                )));
            }
            tables.push(selection.table);
            parts.push((selection, parcel.gradient.values()));
        }
        let state = self.pool.copy(close.map_or(&[][..], |(.., state)| state))?;
        if state.len() as u64 > MAX_BLOB {
            return Err(Error::Invalid(format!(
                "a trainer's state takes at most 64 MiB, not {} bytes",
                state.len()
            )));
        }
        let message = |shard| {
            let state = if shard == self.layout.shard_of_rank(self.rank) {
                state.clone()
            } else {
                Buf::default()
            };
            let close = close.map(|(kind, weight, _)| Close {
                kind: kind.into(),
                weight,
                state_len: state.len() as u64,
            });
            tensors::push_message(shard, self.step(), &parts, close, state)
        };
        let messages = (0..self.peers.len()).map(message).collect();
        match close {
            None => {
                self.pushed_tables = tables;
                self.log.add_part(messages);
            }
            Some((kind, ..)) => {
                self.pushed_tables.clear();
                (self.has_pulled, self.is_finished) = (false, kind == StepKind::Last);
                self.log.close(messages);
                self.redial_shards_left_behind();
            }
        }
        Ok(())
    }

    fn redial_shards_left_behind(&mut self) {
        for shard in 0..self.peers.len() {
            if matches!(self.peers[shard].stage, Stage::Ready(cursor) if cursor.step < self.log.first())
            {
                self.reconnect(shard, "a push that it needs has left memory");
            }
        }
    }

    /// Starts to ask whether the job is over, unless this trainer has been part of it and knows.
    pub fn ask_to_leave(&mut self) {
        if self.phase == Phase::Outside {
            self.phase = Phase::Leaving { greets: false };
            for shard in 0..self.peers.len() {
                self.ask(
                    shard,
                    Ask::MayLeave(Default::default()).with_body(Vec::new()),
                    Expects::Parting,
                );
            }
        }
    }

    /// Starts to tell every shard to end the job, or, with no failure, that this rank is done.
    pub fn leave(&mut self, failure: Option<Failure>) {
        let (greets, has_asked) = (failure.is_some(), self.is_leaving());
        // Only the holder of a rank may end a job.
        let is_heard = !greets || self.phase == Phase::Member;
        self.phase = Phase::Leaving { greets };
        let message =
            failure.map_or(Ask::GoodbyeFromRank(self.rank), Ask::Abort).with_body(Vec::new());
        for shard in 0..self.peers.len() {
            let is_absent = has_asked && self.peers[shard].question.is_some();
            if is_heard && !is_absent {
                self.ask(shard, message.clone(), Expects::Parting);
            } else {
                self.peers[shard].question = None;
            }
        }
    }

    /// Whether a shard has answered that its job is not over.
    pub fn is_still_needed(&self) -> bool {
        let is_needed = |peer: &Peer| matches!(&peer.reply, Some((Answer::Farewell(farewell), _)) if farewell.is_still_needed);
        self.peers.iter().any(is_needed)
    }

    pub fn has_left(&self) -> bool {
        self.is_answered()
    }
}
