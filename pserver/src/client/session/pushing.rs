//! Pushes, and the waits for the shards' disks that come before a checkpoint and after the last step.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use outrigger_transport::{Buf, Message};

use super::Session;
use super::log::PushLog;
use super::peer::{ConnectionState, ExpectedReply};
use super::phase::StepState;
use crate::client::step::{CheckedPush, Step};
use crate::client::tensors::{self, Gradient, Selection};
use crate::wire::{Close, MAX_BLOB, Push, Request};
use crate::{Content, Error, StepKind};

const FIRST_LIST_DELAY: Duration = Duration::from_millis(1);
const MAX_LIST_DELAY: Duration = Duration::from_millis(100);

/// Spaces out the List requests while a trainer waits for a checkpoint to be on every shard.
#[derive(Default)]
pub struct ListBackoff {
    delay: Duration,
    next_list: Option<Instant>,
}

/// How far a push has come.
#[must_use]
pub enum PushProgress {
    Done,
    /// Large dense gradients are left to send. Pass this to [`Session::push_chunk`].
    Streaming(GradientStream),
    /// The gradient of the table with this name is not finite, so the step must never be closed.
    NotFinite(String),
}

/// The rest of a push whose large dense gradients are checked and sent a chunk at a time.
pub struct GradientStream {
    /// Each entry has a table, and the next chunk of its gradient for each shard.
    chunks: VecDeque<(usize, Vec<Buf>)>,
    /// Each shard's message that ends the step.
    closing: Vec<Message>,
}

impl Session {
    /// When a poll should next be called, even with no event.
    pub fn wake_at(&self) -> Option<Instant> {
        self.list_backoff.next_list
    }

    /// Whether closing the present step as `kind` makes a checkpoint.
    pub fn makes_checkpoint(&self, kind: StepKind) -> bool {
        kind.makes_checkpoint(self.step(), self.period())
    }

    /// Waits for what must come before a push. `kind` is `None` for parts that are sent ahead.
    pub fn poll_may_push(
        &mut self,
        kind: Option<StepKind>,
        now: Instant,
    ) -> Result<Option<()>, Error> {
        self.job()?;
        if let StepState::MustPull { barrier } = &mut self.phase.expect_member().step_state {
            let pull = match barrier.take() {
                Some(pull) => pull,
                None => self.start_pull(&[], false)?,
            };
            if self.poll_pulled(&pull)?.is_none() {
                self.phase.expect_member().step_state = StepState::MustPull { barrier: Some(pull) };
                return Ok(None);
            }
        }
        // A shard could not answer a pull of this step once the step has been applied.
        if kind.is_some() && self.peers.iter().any(|peer| peer.pulls.is_in_flight(self.step())) {
            return Ok(None);
        }
        if kind.is_some_and(|kind| self.makes_checkpoint(kind)) {
            return self.poll_saved(now);
        }
        Ok(Some(()))
    }

    /// Waits until the latest checkpoint that the steps so far have made is on every shard's disk.
    pub fn poll_saved(&mut self, now: Instant) -> Result<Option<()>, Error> {
        self.job()?;
        let version = self.phase.expect_member().latest_checkpoint;
        self.poll_common_checkpoint(version, now)
    }

    /// Waits until the last step, which has been pushed, is on every shard's disk.
    pub fn poll_finished(&mut self, now: Instant) -> Result<Option<()>, Error> {
        let last = self.step();
        if self.poll_common_checkpoint(last, now)?.is_none() {
            return Ok(None);
        }
        // Other ranks may exit now, so a replay might never complete. Empty the log, so that a
        // shard that has rolled back loads the last checkpoint instead.
        self.log = PushLog::new(last, 0, 0);
        for shard in 0..self.peers.len() {
            if self.peers[shard].replay_target == Some(last) {
                self.reconnect(shard, "it went back after the job had finished");
            }
        }
        self.redial_shards_left_behind();
        Ok(Some(()))
    }

    /// Repeats List until the last common checkpoint has reached `version`.
    fn poll_common_checkpoint(&mut self, version: u64, now: Instant) -> Result<Option<()>, Error> {
        self.job()?;
        // Checked even while a List is pending: it may wait behind a replay, after a shard's
        // greeting has already brought the list.
        if self.last_common_checkpoint()? >= version {
            self.list_backoff = ListBackoff::default();
            return Ok(Some(()));
        }
        if !self.is_answered() {
            return Ok(None);
        }
        let backoff = &mut self.list_backoff;
        let next_list = *backoff.next_list.get_or_insert(now + backoff.delay);
        if now < next_list {
            return Ok(None);
        }
        backoff.delay = (backoff.delay * 2).clamp(FIRST_LIST_DELAY, MAX_LIST_DELAY);
        backoff.next_list = None;
        for shard in 0..self.peers.len() {
            if !self.peers[shard].checkpoints.contains(&version) {
                let message = Request::List(Default::default()).with_body(Vec::new());
                self.request(shard, message, ExpectedReply::Listed);
            }
        }
        Ok(None)
    }

    /// The name of the first table whose gradient is not finite. Checks the gradients' shapes too.
    pub fn find_non_finite(&self, gradients: &[Gradient]) -> Result<Option<String>, Error> {
        let job = self.job()?;
        for gradient in gradients {
            let selection =
                Selection::of_values(gradient, Content::Weights, job, self.config.layout)?;
            if !tensors::is_finite(gradient.values()) {
                return Ok(Some(job.tables[selection.table].name.clone()));
            }
        }
        Ok(None)
    }

    /// Adds to the present step's push. Call it once `poll_may_push` allows.
    ///
    /// With a `state` this ends the step. The state is the trainer's for the next step, and is empty
    /// unless this step makes a checkpoint. With none, the step's gradients are sent ahead.
    pub fn push(&mut self, step: &Step, state: Option<&[u8]>) -> Result<PushProgress, Error> {
        let job = self.job()?;
        let mut pushed_tables = match self.phase.step_state() {
            Some(StepState::Pulled { pushed_tables }) => pushed_tables.clone(),
            Some(StepState::Finished) => {
                return Err(Error::Invalid(
                    "the job has finished, and takes no more pushes".into(),
                ));
            }
            _ => panic!("`poll_may_push` has not allowed this push"),
        };
        if matches!(step.kind, StepKind::Load | StepKind::Save) && !pushed_tables.is_empty() {
            return Err(Error::Invalid(format!(
                "this step has gradients already, and cannot be {}; end it with a push",
                step.kind.name()
            )));
        }
        let mut push = CheckedPush::new(step, job, self.config.layout)?;
        for table in push.tables() {
            if pushed_tables.contains(&table) {
                let name = &job.tables[table].name;
                return Err(Error::Invalid(format!(
                    "table {name:?} is pushed twice in one step; add its gradients first"
                )));
            }
            pushed_tables.push(table);
        }
        let is_streamed = state.is_some() && push.stream_large_gradients(self.dense_chunk_len);
        if let Some(table) = push.find_non_finite() {
            return Ok(PushProgress::NotFinite(job.tables[table].name.clone()));
        }
        let state = state.map(|state| self.copy_state(state)).transpose()?;
        let (shards, number) = (0..self.peers.len(), self.step());
        let is_closed_at_once = state.is_some() && !is_streamed;
        let mut closing = state.map(|state| self.closing(step, state));
        let mut messages = Vec::new();
        for index in 0..push.message_count() {
            let closes = index + 1 == push.message_count() && is_closed_at_once;
            let mut closing = closing.take_if(|_| closes).into_iter().flatten();
            let message =
                |shard| push.message(index, shard, (number, step.samples), closing.next());
            messages.push(shards.clone().map(message).collect());
        }
        let last = messages.pop_if(|_| is_closed_at_once);
        messages.into_iter().for_each(|messages| self.log.add_part(messages));
        if let Some(last) = last {
            self.close_step(step.kind, last);
            return Ok(PushProgress::Done);
        }
        self.phase.expect_member().step_state = StepState::Pulled { pushed_tables };
        let Some(closing) = closing else { return Ok(PushProgress::Done) };
        let close = |(close, state)| {
            let push = Push { step: number, close: Some(close), ..Push::default() };
            Request::Push(push).with_body(vec![state])
        };
        Ok(PushProgress::Streaming(GradientStream {
            chunks: push.chunks(shards.len(), self.dense_chunk_len),
            closing: closing.into_iter().map(close).collect(),
        }))
    }

    /// Checks and sends a stream's next chunks. After the last chunks, ends the step.
    pub fn push_chunk(&mut self, mut stream: GradientStream) -> Result<PushProgress, Error> {
        let (job, step) = (self.job()?, self.step());
        let Some((table, chunks)) = stream.chunks.pop_front() else {
            self.close_step(StepKind::Update, stream.closing);
            return Ok(PushProgress::Done);
        };
        if !chunks.iter().all(tensors::is_finite) {
            return Ok(PushProgress::NotFinite(job.tables[table].name.clone()));
        }
        let message = |chunk: Buf| {
            let chunk_of = (!chunk.is_empty()).then_some(table as u32);
            Request::Push(Push { step, chunk_of, ..Push::default() }).with_body(vec![chunk])
        };
        self.log.add_part(chunks.into_iter().map(message).collect());
        Ok(PushProgress::Streaming(stream))
    }

    /// Ends the present step with a last message to each shard.
    fn close_step(&mut self, kind: StepKind, messages: Vec<Message>) {
        let makes_checkpoint = self.makes_checkpoint(kind);
        self.log.close_step(messages);
        self.give_up_pulls_before(self.step());
        let member = self.phase.expect_member();
        member.step_state = if kind == StepKind::Last {
            StepState::Finished
        } else {
            StepState::MustPull { barrier: None }
        };
        if makes_checkpoint {
            member.latest_checkpoint = self.log.step();
        }
        self.redial_shards_left_behind();
    }

    fn copy_state(&self, state: &[u8]) -> Result<Buf, Error> {
        if state.len() as u64 > MAX_BLOB {
            return Err(Error::Invalid(format!(
                "a trainer's state takes at most 64 MiB, not {} bytes",
                state.len()
            )));
        }
        Ok(self.pool.copy(state)?)
    }

    /// What ends the step on each shard. Only the shard that keeps this rank's state gets the state.
    fn closing(&self, step: &Step, state: Buf) -> Vec<(Close, Buf)> {
        let Step { kind, samples, has_more, .. } = *step;
        let state_shard = self.config.layout.shard_of_rank(self.config.rank);
        let closing = |shard| {
            let state = if shard == state_shard { state.clone() } else { Buf::default() };
            let state_len = state.len() as u64;
            (Close { kind: kind.to_wire(), samples, state_len, has_more }, state)
        };
        (0..self.peers.len()).map(closing).collect()
    }

    /// Reconnects to each shard whose next push is no longer in the log. A new Hello then decides
    /// where that shard goes on.
    fn redial_shards_left_behind(&mut self) {
        for shard in 0..self.peers.len() {
            if let ConnectionState::Ready(cursor) = self.peers[shard].connection
                && cursor.step < self.log.first()
            {
                self.reconnect(shard, "a push that it needs has left memory");
            }
        }
    }
}
