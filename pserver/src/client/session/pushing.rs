//! Pushes, and the waits for the shards' disks that come before a checkpoint and after the last step.

use std::time::{Duration, Instant};

use outrigger_transport::Buf;

use super::Session;
use super::log::PushLog;
use super::peer::{ConnectionState, ExpectedReply, ShardPeer};
use crate::Error;
use crate::client::tensors::{self, PushPart, Selection};
use crate::wire::{Close, MAX_BLOB, Request, StepKind};

const FIRST_LIST_DELAY: Duration = Duration::from_millis(1);
const LONGEST_LIST_DELAY: Duration = Duration::from_millis(100);

/// What the last part of a push says of the whole.
#[derive(Clone, Copy)]
pub struct StepClosing<'a> {
    pub kind: StepKind,
    pub samples: u64,
    /// Empty unless the step makes a checkpoint.
    pub state: &'a [u8],
}

/// Spaces out the lists of one wait for the base.
#[derive(Default)]
pub struct ListBackoff {
    delay: Duration,
    next_list: Option<Instant>,
}

impl Session {
    /// When a poll should next be called, even with no event.
    pub fn wake_at(&self) -> Option<Instant> {
        self.pacing.next_list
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
            if !self.peers.iter().any(ShardPeer::is_pulling) {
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
            self.pacing = ListBackoff::default();
            return Ok(Some(()));
        }
        if self.is_answered()
            && now >= *self.pacing.next_list.get_or_insert(now + self.pacing.delay)
        {
            let delay = (self.pacing.delay * 2).clamp(FIRST_LIST_DELAY, LONGEST_LIST_DELAY);
            self.pacing = ListBackoff { delay, next_list: None };
            for shard in 0..self.peers.len() {
                if !self.peers[shard].checkpoints.contains(&version) {
                    self.ask(
                        shard,
                        Request::List(Default::default()).with_body(Vec::new()),
                        ExpectedReply::Listed,
                    );
                }
            }
        }
        Ok(None)
    }

    /// The name of the first table whose gradient is not finite. Checks their shapes too.
    pub fn find_non_finite(&self, push_parts: &[PushPart]) -> Result<Option<String>, Error> {
        let job = self.job()?;
        for push_part in push_parts {
            let selection = Selection::of_push_part(push_part, job, self.layout)?;
            // What a warm start carries is not all numbers.
            if push_part.updates.is_none() && !push_part.gradient.is_finite() {
                return Ok(Some(job.tables[selection.table].name.clone()));
            }
        }
        Ok(None)
    }

    /// Adds a part to the present step's push, and with `closing` ends the step.
    /// Call it once `poll_may_push` allows.
    pub fn push(
        &mut self,
        push_parts: &[PushPart],
        closing: Option<StepClosing<'_>>,
    ) -> Result<(), Error> {
        let job = self.job()?;
        if self.is_finished {
            return Err(Error::Invalid("the job has finished, and takes no more pushes".into()));
        }
        // A shard would take those gradients for weights too.
        if closing.is_some_and(|it| it.kind == StepKind::Load) && !self.pushed_tables.is_empty() {
            return Err(Error::Invalid(
                "this step has gradients already, and cannot be a load; end it with a push".into(),
            ));
        }
        let (mut parts, mut tables) =
            (Vec::with_capacity(push_parts.len()), self.pushed_tables.clone());
        for push_part in push_parts {
            let selection = Selection::of_push_part(push_part, job, self.layout)?;
            if tables.contains(&selection.table) {
                let name = &job.tables[selection.table].name;
                return Err(Error::Invalid(format!(
                    "table {name:?} is pushed twice in one step; add its gradients first"
                )));
            }
            tables.push(selection.table);
            parts.push((selection, push_part.gradient.values()));
        }
        let state = self.pool.copy(closing.map_or(&[][..], |closing| closing.state))?;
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
            let close = closing.map(|StepClosing { kind, samples, .. }| Close {
                kind: kind.into(),
                samples,
                state_len: state.len() as u64,
            });
            tensors::push_message(shard, self.step(), &parts, close, state)
        };
        let messages = (0..self.peers.len()).map(message).collect();
        match closing {
            None => {
                self.pushed_tables = tables;
                self.log.add_part(messages);
            }
            Some(StepClosing { kind, .. }) => {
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
            if matches!(self.peers[shard].stage, ConnectionState::Ready(cursor) if cursor.step < self.log.first())
            {
                self.reconnect(shard, "a push that it needs has left memory");
            }
        }
    }
}
