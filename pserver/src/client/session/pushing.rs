//! Pushes, and the waits for the shards' disks that come before a checkpoint and after the last step.

use std::time::{Duration, Instant};

use outrigger_transport::{Buf, Message};

use super::Session;
use super::log::PushLog;
use super::peer::{ConnectionState, ExpectedReply, ShardPeer};
use super::phase::StepState;
use crate::Error;
use crate::client::tensors::{self, PushPart, Selection};
use crate::wire::{Close, MAX_BLOB, Request, StepKind};

const FIRST_LIST_DELAY: Duration = Duration::from_millis(1);
const MAX_LIST_DELAY: Duration = Duration::from_millis(100);

/// What the last message of a push says about the whole step.
#[derive(Clone, Copy)]
pub struct StepClosing<'a> {
    pub kind: StepKind,
    /// The number of samples in this rank's batch.
    pub samples: u64,
    /// The trainer's state for the next step. It is empty unless the step makes a checkpoint.
    pub state: &'a [u8],
}

/// Spaces out the List requests while a trainer waits for a checkpoint to be on every shard.
#[derive(Default)]
pub struct ListBackoff {
    delay: Duration,
    next_list: Option<Instant>,
}

impl Session {
    /// When a poll should next be called, even with no event.
    pub fn wake_at(&self) -> Option<Instant> {
        self.list_backoff.next_list
    }

    /// Whether closing the present step as `kind` makes a checkpoint.
    pub fn makes_checkpoint(&self, kind: StepKind) -> bool {
        kind == StepKind::Last || (self.step() + 1).is_multiple_of(self.period())
    }

    /// Waits for what must come before a push. `kind` is `None` for parts that are sent ahead.
    pub fn poll_may_push(
        &mut self,
        kind: Option<StepKind>,
        now: Instant,
    ) -> Result<Option<()>, Error> {
        self.job()?;
        if matches!(self.phase.step_state(), Some(StepState::MustPull)) {
            if !self.peers.iter().any(ShardPeer::is_pulling) {
                self.pull(&[])?;
            }
            if self.poll_pulled()?.is_none() {
                return Ok(None);
            }
        }
        if kind.is_some_and(|kind| self.makes_checkpoint(kind)) {
            let previous_checkpoint = self.step() - self.step() % self.period();
            return self.poll_common_checkpoint(previous_checkpoint, now);
        }
        Ok(Some(()))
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
    pub fn find_non_finite(&self, parts: &[PushPart]) -> Result<Option<String>, Error> {
        let job = self.job()?;
        for part in parts {
            let selection = Selection::of_push_part(part, job, self.config.layout)?;
            // A warm start's values include update stamps, which are not floats.
            let is_warm_start = part.updates.is_some();
            if !is_warm_start && !part.gradient.is_finite() {
                return Ok(Some(job.tables[selection.table].name.clone()));
            }
        }
        Ok(None)
    }

    /// Adds parts to the present step's push, and with `closing` ends the step.
    /// Call it once `poll_may_push` allows.
    pub fn push(
        &mut self,
        parts: &[PushPart],
        closing: Option<StepClosing<'_>>,
    ) -> Result<(), Error> {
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
        // A shard would also load the gradients that were sent ahead, as if they were weights.
        if closing.is_some_and(|closing| closing.kind == StepKind::Load)
            && !pushed_tables.is_empty()
        {
            return Err(Error::Invalid(
                "this step has gradients already, and cannot be a load; end it with a push".into(),
            ));
        }
        let mut selections = Vec::with_capacity(parts.len());
        for part in parts {
            let selection = Selection::of_push_part(part, job, self.config.layout)?;
            if pushed_tables.contains(&selection.table) {
                let name = &job.tables[selection.table].name;
                return Err(Error::Invalid(format!(
                    "table {name:?} is pushed twice in one step; add its gradients first"
                )));
            }
            pushed_tables.push(selection.table);
            selections.push((selection, part.gradient.values()));
        }
        let messages = self.push_messages(&selections, closing)?;
        self.phase.expect_member().step_state = match closing {
            None => StepState::Pulled { pushed_tables },
            Some(StepClosing { kind: StepKind::Last, .. }) => StepState::Finished,
            Some(_) => StepState::MustPull,
        };
        if closing.is_some() {
            self.log.close_step(messages);
            self.redial_shards_left_behind();
        } else {
            self.log.add_part(messages);
        }
        Ok(())
    }

    /// One message for each shard. Only the shard that keeps this rank's state gets the state.
    fn push_messages(
        &self,
        selections: &[(Selection<'_>, &Buf)],
        closing: Option<StepClosing<'_>>,
    ) -> Result<Vec<Message>, Error> {
        let state = closing.map_or(&[][..], |closing| closing.state);
        if state.len() as u64 > MAX_BLOB {
            return Err(Error::Invalid(format!(
                "a trainer's state takes at most 64 MiB, not {} bytes",
                state.len()
            )));
        }
        let state = self.pool.copy(state)?;
        let state_shard = self.config.layout.shard_of_rank(self.config.rank);
        let message = |shard| {
            let state = if shard == state_shard { state.clone() } else { Buf::default() };
            let close = closing.map(|StepClosing { kind, samples, .. }| Close {
                kind: kind.into(),
                samples,
                state_len: state.len() as u64,
            });
            tensors::push_message(shard, self.step(), selections, close, state)
        };
        Ok((0..self.peers.len()).map(message).collect())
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
