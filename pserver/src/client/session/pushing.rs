//! Pushes, and the waits for the shards' disks that come before a checkpoint and after the last step.

use std::time::{Duration, Instant};

use outrigger_transport::{Buf, Message};

use super::Session;
use super::log::PushLog;
use super::peer::{ConnectionState, ExpectedReply};
use super::phase::StepState;
use crate::client::step::{CheckedPush, Step};
use crate::client::tensors::{Gradient, Selection};
use crate::wire::{Close, MAX_BLOB, Request};
use crate::{Content, Error, StepKind};

const FIRST_LIST_DELAY: Duration = Duration::from_millis(1);
const MAX_LIST_DELAY: Duration = Duration::from_millis(100);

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
            if !gradient.is_finite() {
                return Ok(Some(job.tables[selection.table].name.clone()));
            }
        }
        Ok(None)
    }

    /// Adds to the present step's push. Call it once `poll_may_push` allows.
    ///
    /// With a `state` this ends the step. The state is the trainer's for the next step, and is empty
    /// unless this step makes a checkpoint. With none, the step's gradients are sent ahead.
    pub fn push(&mut self, step: &Step, state: Option<&[u8]>) -> Result<(), Error> {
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
        let push = CheckedPush::new(step, job, self.config.layout)?;
        for table in push.tables() {
            if pushed_tables.contains(&table) {
                let name = &job.tables[table].name;
                return Err(Error::Invalid(format!(
                    "table {name:?} is pushed twice in one step; add its gradients first"
                )));
            }
            pushed_tables.push(table);
        }
        let state = state.map(|state| self.copy_state(state)).transpose()?;
        let last_index = push.message_count() - 1;
        for index in 0..last_index {
            self.log.add_part(self.push_messages(&push, index, None));
        }
        let messages =
            self.push_messages(&push, last_index, state.as_ref().map(|state| (step, state)));
        if state.is_none() {
            self.phase.expect_member().step_state = StepState::Pulled { pushed_tables };
            self.log.add_part(messages);
            return Ok(());
        }
        let makes_checkpoint = self.makes_checkpoint(step.kind);
        self.log.close_step(messages);
        self.give_up_pulls_before(self.step());
        let member = self.phase.expect_member();
        member.step_state = if step.kind == StepKind::Last {
            StepState::Finished
        } else {
            StepState::MustPull { barrier: None }
        };
        if makes_checkpoint {
            member.latest_checkpoint = self.log.step();
        }
        self.redial_shards_left_behind();
        Ok(())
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

    /// Each shard's message with this index in `push`. With `closing`, the messages end that step.
    /// Only the shard that keeps this rank's state gets the state.
    fn push_messages(
        &self,
        push: &CheckedPush<'_>,
        index: usize,
        closing: Option<(&Step, &Buf)>,
    ) -> Vec<Message> {
        let state_shard = self.config.layout.shard_of_rank(self.config.rank);
        let message = |shard| {
            let closing = closing.map(|(&Step { kind, samples, has_more, .. }, state)| {
                let state = if shard == state_shard { state.clone() } else { Buf::default() };
                let state_len = state.len() as u64;
                (Close { kind: kind.to_wire(), samples, state_len, has_more }, state)
            });
            push.message(index, shard, self.step(), closing)
        };
        (0..self.peers.len()).map(message).collect()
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
