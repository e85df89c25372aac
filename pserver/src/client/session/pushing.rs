//! Checks a step's push, and puts its messages into the log from which they are sent.

use std::collections::VecDeque;

use outrigger_transport::{Buf, Message};

use super::Session;
use super::peer::ConnectionState;
use super::phase::StepState;
use crate::client::step::{CheckedPush, Step};
use crate::client::tensors::{self, Gradient, Selection};
use crate::wire::{Close, MAX_STATE_BYTES, Push, Request};
use crate::{Content, Error, StepKind};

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
    /// Waits for what must come before a push. `closing` is the step that the push will end, or
    /// `None` for parts that are sent ahead.
    pub fn poll_may_push(&mut self, closing: Option<&Step>) -> Result<Option<()>, Error> {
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
        let Some(step) = closing else { return Ok(Some(())) };
        // A shard could not answer a pull of this step once the step has been applied.
        if self.peers.iter().any(|peer| peer.pulls.is_in_flight(self.step())) {
            return Ok(None);
        }
        if self.must_wait_for_disk(step) { self.poll_saved() } else { Ok(Some(())) }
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
    /// With a `state` this ends the push of the present rank. The state is that rank's for the next step, and is empty
    /// unless this step may make a checkpoint. With none, the step's gradients are sent ahead.
    pub fn push(&mut self, step: &Step, state: Option<&[u8]>) -> Result<PushProgress, Error> {
        let job = self.job()?;
        let mut push = CheckedPush::new(step, job, self.config.layout)?;
        let pushed_tables = self.tables_pushed_with(&push, step.kind)?;
        let is_streamed = state.is_some() && push.stream_large_gradients(self.dense_chunk_len);
        if let Some(table) = push.find_non_finite() {
            return Ok(PushProgress::NotFinite(job.tables[table].name.clone()));
        }
        let closing = state.map(|state| self.closing(step, state)).transpose()?;
        let (shards, number) = (self.peers.len(), self.step());
        let messages = |index, closing: Option<Vec<(Close, Buf)>>| {
            let mut closing = closing.into_iter().flatten();
            let message =
                |shard| push.message(index, shard, (number, step.samples), closing.next());
            (0..shards).map(message).collect()
        };
        let last = push.message_count() - 1;
        (0..last).for_each(|index| self.log.add_part(messages(index, None)));
        if closing.is_some() && !is_streamed {
            self.close_step(step.kind, messages(last, closing));
            return Ok(PushProgress::Done);
        }
        self.log.add_part(messages(last, None));
        self.phase.expect_member().step_state = StepState::Pulled { pushed_tables };
        let Some(closing) = closing else { return Ok(PushProgress::Done) };
        let close = |(close, state)| {
            let push = Push { step: number, close: Some(close), ..Push::default() };
            Request::Push(push).with_body(vec![state])
        };
        Ok(PushProgress::Streaming(GradientStream {
            chunks: push.chunks(shards, self.dense_chunk_len),
            closing: closing.into_iter().map(close).collect(),
        }))
    }

    /// The tables that have gradients in the present step, once `push` is added to it. Fails if the
    /// push does not fit the parts that were sent ahead.
    fn tables_pushed_with(&self, push: &CheckedPush, kind: StepKind) -> Result<Vec<usize>, Error> {
        let mut tables = match self.phase.step_state() {
            Some(StepState::Pulled { pushed_tables }) => pushed_tables.clone(),
            Some(StepState::Finished) => {
                return Err(Error::Invalid(
                    "the job has finished, and takes no more pushes".into(),
                ));
            }
            _ => panic!("`poll_may_push` has not allowed this push"),
        };
        if matches!(kind, StepKind::Load | StepKind::Save) && !tables.is_empty() {
            return Err(Error::Invalid(format!(
                "this step has gradients already, and cannot be {}; end it with a push",
                kind.name()
            )));
        }
        for table in push.tables() {
            if tables.contains(&table) {
                let name = &self.job()?.tables[table].name;
                return Err(Error::Invalid(format!(
                    "table {name:?} is pushed twice in one step; add its gradients first"
                )));
            }
            tables.push(table);
        }
        Ok(tables)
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

    /// Ends a rank's push with a last message to each shard. The push of the trainer's last rank ends
    /// the step.
    fn close_step(&mut self, kind: StepKind, messages: Vec<Message>) {
        if self.rank() + 1 < self.ranks().end {
            self.log.add_part(messages);
            let member = self.phase.expect_member();
            member.closed_ranks += 1;
            member.step_state = StepState::Pulled { pushed_tables: Vec::new() };
            return;
        }
        let may_make_checkpoint = self.may_make_checkpoint(kind);
        self.log.close_step(messages);
        self.give_up_pulls_before(self.step());
        let member = self.phase.expect_member();
        member.closed_ranks = 0;
        member.step_state = if kind == StepKind::Last {
            StepState::Finished
        } else {
            StepState::MustPull { barrier: None }
        };
        if may_make_checkpoint {
            member.latest_possible_checkpoint = self.log.step();
        }
        self.redial_shards_left_behind();
    }

    /// What ends the step on each shard. Only the shard that keeps this rank's state gets the state.
    fn closing(&self, step: &Step, state: &[u8]) -> Result<Vec<(Close, Buf)>, Error> {
        if state.len() as u64 > MAX_STATE_BYTES {
            return Err(Error::Invalid(format!(
                "a trainer's state takes at most 16 GiB, not {} bytes",
                state.len()
            )));
        }
        let state = self.pool.copy(state)?;
        let close = Close {
            kind: step.kind.to_wire(),
            samples: step.samples,
            state_len: 0,
            has_more: step.has_more,
            may_skip_checkpoint: self.may_skip_checkpoint(step),
            skip_upload: self.peers.iter().any(|peer| peer.is_uploading),
            requests_checkpoint: step.requests_checkpoint,
            // The request may have come only after the caller had decided to give no state.
            agrees_to_checkpoint: self.is_extra_checkpoint_due() && !state.is_empty(),
        };
        let state_shard = self.config.layout.shard_of_rank(self.rank());
        let closing = |shard| {
            let state = if shard == state_shard { state.clone() } else { Buf::default() };
            (Close { state_len: state.len() as u64, ..close }, state)
        };
        Ok((0..self.peers.len()).map(closing).collect())
    }

    /// Reconnects to each shard whose next push is no longer in the log. A new Hello then decides
    /// where that shard goes on.
    pub(super) fn redial_shards_left_behind(&mut self) {
        for shard in 0..self.peers.len() {
            if let ConnectionState::Ready(cursor) = self.peers[shard].connection
                && cursor.step < self.log.first()
            {
                self.reconnect(shard, "a push that it needs has left memory");
            }
        }
    }
}
