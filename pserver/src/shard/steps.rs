//! Collects the ranks' pushes, and applies them to reach the next version.

use outrigger_transport::{Buf, ConnectionId};

use super::state::Activity;
use super::{Dispatch, DispatchResult, Shard, protocol_violation};
use crate::store::{PendingStep, PushedTable, Store};
use crate::wire::{Content, Failure, Push, StepKind};
use crate::{Error, Severity};

impl Shard {
    /// Adds one message to its rank's push. The last message of the last rank begins the step.
    pub(super) fn push(&mut self, id: ConnectionId, push: &Push, body: &[Buf]) -> DispatchResult {
        let rank = self.rank_of(id)?;
        let (store, slot) = (&self.state.expect_loaded().store, &mut self.ranks[rank]);
        if push.step < store.version() || slot.closed_as.is_some() {
            // This is a replay of a push that has already counted.
            return Ok(Dispatch::Done);
        }
        if store.progress.is_last {
            return Err(protocol_violation("a push after the last step"));
        }
        let (pairs, state) = body.as_chunks::<2>();
        for (part, [keys, values]) in push.parts.iter().zip(pairs) {
            let table = PushedTable {
                keys: keys.clone(),
                values: values.clone(),
                content: part.content(),
                updates: part.updates,
            };
            if slot.push.parts.insert(part.table as usize, table).is_some() {
                return Err(protocol_violation("a table twice in one push"));
            }
        }
        if let Some(close) = push.close {
            let kind = StepKind::try_from(close.kind)
                .map_err(|_| protocol_violation("an unknown kind of step"))?;
            let is_gradient =
                |table: &PushedTable| table.content == Content::Weights && table.updates.is_none();
            if kind != StepKind::Load && !slot.push.parts.values().all(is_gradient) {
                return Err(protocol_violation("optimizer state outside a load"));
            }
            slot.closed_as = Some(kind);
            slot.push.samples = close.samples;
            slot.push.state = state.first().cloned().unwrap_or_default();
            self.metrics.note_push(rank, self.now);
            self.begin_step_if_ready();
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
                name_of(kind),
                name_of(kinds[rank])
            );
            return self.abort(Failure::new(Severity::Fatal, cause));
        }
        // A shard writes one checkpoint at a time. Only a replay can reach the next one this early.
        if let Some(write) = &self.write
            && (is_checkpoint(store, step + 1, kind == StepKind::Last)
                || write.is_far_behind(store))
        {
            return;
        }
        self.metrics.begin_step(self.now);
        let tables = self.state.expect_loaded();
        let step = PendingStep::begin(&mut tables.store, kind, self.ranks.take_pushes());
        tables.activity = Activity::Applying(step);
    }

    /// Applies a slice of the step. After the last slice, begins a checkpoint if one is due.
    pub(super) fn apply_slice(&mut self) -> Result<(), Error> {
        let tables = self.state.expect_loaded();
        let Activity::Applying(step) = &mut tables.activity else {
            panic!("no step is being applied");
        };
        if !step.work(&mut tables.store, &mut self.row_sums)? {
            return Ok(());
        }
        tables.activity = Activity::Serving;
        self.deadlines.note_progress(self.now);
        let (version, is_last) = (tables.store.version(), tables.store.progress.is_last);
        if is_last {
            self.last_version.get_or_insert(version);
        }
        if is_checkpoint(&tables.store, version, is_last) && !self.checkpoints.contains(&version) {
            self.begin_checkpoint()?;
        }
        Ok(())
    }
}

/// Whether `version` gets a checkpoint.
fn is_checkpoint(store: &Store, version: u64, is_last: bool) -> bool {
    is_last || version.is_multiple_of(store.identity.job.checkpoint_period.steps())
}

fn name_of(kind: StepKind) -> &'static str {
    match kind {
        StepKind::Update => "an update",
        StepKind::Load => "a load",
        StepKind::Last => "the last",
    }
}
