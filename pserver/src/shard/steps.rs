//! Collects the ranks' pushes, and applies them to reach the next version.

use outrigger_transport::{Buf, ConnectionId};

use super::pulls::HasRoom;
use super::state::Activity;
use super::{Dispatch, DispatchResult, Shard, protocol_violation, pushes};
use crate::store::{PendingStep, RankPush, StepStage, Store};
use crate::wire::{Failure, Push};
use crate::{Error, Severity, StepKind};

impl Shard {
    /// Adds one message to the push of the connection's first rank that has not closed its own. The
    /// last message of the last rank begins the step.
    pub(super) fn push(&mut self, id: ConnectionId, push: &Push, body: &[Buf]) -> DispatchResult {
        let (ranks, store) = (self.ranks_of(id)?, &self.state.expect_loaded().store);
        let rank = ranks.clone().find(|&rank| self.ranks[rank].closed_as.is_none());
        let Some(rank) = rank.filter(|_| push.step >= store.version()) else {
            // This is a replay of a push that has already counted.
            return Ok(Dispatch::Done);
        };
        let slot = &mut self.ranks[rank];
        if store.progress.is_last {
            return Err(protocol_violation("a push after the last step"));
        }
        pushes::collect(&mut slot.push, push, body, store)?;
        if let Some(table) = push.chunk_of {
            let staged = self.stage_next_chunk(table as usize);
            return Ok(staged.map_or_else(Dispatch::Failed, |()| Dispatch::Done));
        }
        if let Some(close) = push.close {
            slot.closed_as = Some(pushes::kind_of(close, &slot.push, store)?);
            slot.push.has_more = close.has_more;
            slot.push.may_skip_checkpoint = close.may_skip_checkpoint;
            slot.close = close;
            slot.push.samples = close.samples;
            slot.push.state = body.last().cloned().unwrap_or_default();
            for (table, hints) in std::mem::take(&mut slot.hints) {
                if let Some(part) = slot.push.parts.get_mut(&table) {
                    part.rows = (*part.keys == *hints.keys).then_some(hints.rows);
                }
            }
            // A worker's ranks are all as late as its last one.
            if rank + 1 == ranks.end {
                ranks.for_each(|rank| self.metrics.note_push(rank, self.now));
                self.begin_step_if_ready();
            }
        }
        Ok(Dispatch::Done)
    }

    /// Begins to apply the next step, if the shard is free, every rank has pushed, and the disk is
    /// not too far behind.
    pub(super) fn begin_step_if_ready(&mut self) {
        let Some(store) = self.state.serving_store() else { return };
        let kinds: Option<Vec<_>> = self.ranks.iter().map(|(_, slot)| slot.closed_as).collect();
        let Some(kinds) = kinds else { return };
        let (kind, step) = (kinds[0], store.version());
        if let Some(rank) = kinds.iter().position(|other| *other != kind) {
            let cause = format!(
                "step {step} is {} for rank 0 but {} for rank {rank}; all ranks must take the same steps",
                kind.name(),
                kinds[rank].name()
            );
            return self.abort(Failure::new(Severity::Fatal, cause));
        }
        if let Some(cause) = self.hyperparameter_conflict(store) {
            return self.abort(Failure::new(Severity::Usage, cause));
        }
        let makes_checkpoint = self.makes_checkpoint(store, kind);
        // A shard writes one checkpoint at a time. Only a replay can reach the next one this early.
        if let Some(write) = &self.write
            && (makes_checkpoint || write.is_far_behind(store))
        {
            return;
        }
        if makes_checkpoint && self.ranks.iter().all(|(_, slot)| !slot.close.skip_upload) {
            self.plan_upload(step + 1);
        }
        let is_requested = self.ranks.iter().any(|(_, slot)| slot.close.requests_checkpoint);
        self.checkpoint_request = is_requested.then_some(step + 1);
        self.metrics.begin_step(self.now);
        let pushes = self.ranks.take_pushes();
        let urgent = self.note_changes(&pushes);
        let tables = self.state.expect_loaded();
        let staged = std::mem::take(&mut tables.staged);
        let step = PendingStep::begin(&mut tables.store, kind, pushes, staged, urgent.as_ref());
        tables.activity = Activity::Applying { step, makes_checkpoint };
    }

    /// Whether the step that all ranks have pushed makes a checkpoint. The pushes alone decide that,
    /// so all shards agree.
    fn makes_checkpoint(&self, store: &Store, kind: StepKind) -> bool {
        let period = store.identity.job.checkpoint_period.steps();
        let is_skipped = !kind.always_makes_checkpoint()
            && self.ranks.iter().all(|(_, slot)| slot.push.may_skip_checkpoint);
        let is_extra = self.ranks.iter().all(|(_, slot)| slot.close.agrees_to_checkpoint);
        is_extra || (kind.may_make_checkpoint(store.version(), period) && !is_skipped)
    }

    /// Describes the first difference between the hyperparameters of the ranks that have samples.
    pub(super) fn hyperparameter_conflict(&self, store: &Store) -> Option<String> {
        let pushes = self.ranks.iter().map(|(rank, slot)| (rank, &slot.push));
        let mut with_samples = pushes.filter(|(_, push)| push.samples > 0);
        let (first_rank, first) = with_samples.next()?;
        with_samples.filter(|(_, push)| push.hyperparameters != first.hyperparameters).find_map(|(rank, push)| {
            store.identity.job.tables.iter().enumerate().find_map(|(index, table)| {
                let effective = |push: &RankPush| {
                    push.hyperparameters.get(&index).copied().unwrap_or(table.hyperparameters())
                };
                let (field, [first_value, value]) = effective(first).difference(&effective(push))?;
                let (step, name) = (store.version(), &table.name);
                Some(format!(
                    "in step {step}, the {field} of table {name:?} is {first_value} for rank {first_rank} but {value} for rank {rank}; give all ranks the same values in each step"
                ))
            })
        })
    }

    /// Applies a slice of the step. After the last slice, begins a checkpoint if one is due.
    pub(super) fn apply_slice(&mut self, has_room: HasRoom) -> Result<(), Error> {
        let tables = self.state.expect_loaded();
        let Activity::Applying { ref mut step, makes_checkpoint } = tables.activity else {
            panic!("no step is being applied");
        };
        let progress = step.progress;
        match step.work(&mut tables.store, &mut self.row_sums, &self.workers)? {
            StepStage::Working => return Ok(()),
            StepStage::UrgentKeysDone => return self.finish_pulls_early(progress, has_room),
            StepStage::Done => {}
        }
        tables.activity = Activity::Serving;
        self.deadlines.note_progress(self.now);
        let (version, is_last) = (tables.store.version(), tables.store.progress.is_last);
        if is_last {
            self.last_version.get_or_insert(version);
        }
        if makes_checkpoint && !self.checkpoints.contains(&version) {
            self.begin_checkpoint()?;
        } else if makes_checkpoint {
            self.begin_due_uploads();
        }
        Ok(())
    }
}
