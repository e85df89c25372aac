//! From pushes to the next version.

use outrigger_transport::{Buf, ConnectionId};

use super::{Activity, Served, Shard, Turn, violation};
use crate::Severity;
use crate::store::{PendingStep, PushedTable, Store};
use crate::wire::{Content, Failure, Push, StepKind};

impl Shard {
    pub(super) fn push(&mut self, id: ConnectionId, push: &Push, body: &[Buf]) -> Served {
        let rank = self.rank_of(id)?;
        let (Some(store), Some(seat)) = (&self.store, self.ranks.get_mut(rank)) else {
            return Ok(Turn::Wait);
        };
        if push.step < store.version() || seat.closed_as.is_some() {
            // It has counted already.
            return Ok(Turn::Done);
        }
        if store.progress.is_last {
            return Err(violation("a push after the last step"));
        }
        let (pairs, state) = body.as_chunks::<2>();
        for (part, [keys, values]) in push.parts.iter().zip(pairs) {
            let values = PushedTable {
                keys: keys.clone(),
                values: values.clone(),
                content: part.content(),
                updates: part.updates,
            };
            if seat.push.parts.insert(part.table as usize, values).is_some() {
                return Err(violation("a table twice in one push"));
            }
        }
        if let Some(close) = push.close {
            let kind =
                StepKind::try_from(close.kind).map_err(|_| violation("an unknown kind of step"))?;
            let is_gradient =
                |part: &PushedTable| (part.content, part.updates) == (Content::Weights, None);
            if kind != StepKind::Load && !seat.push.parts.values().all(is_gradient) {
                return Err(violation("optimizer state outside a load"));
            }
            seat.closed_as = Some(kind);
            seat.push.samples = close.samples;
            seat.push.state = state.first().cloned().unwrap_or_default();
            self.metrics.pushed(rank, self.now);
            self.begin_step_if_ready();
        }
        Ok(Turn::Done)
    }

    pub(super) fn begin_step_if_ready(&mut self) {
        let (Activity::Serving, Some(store)) = (&self.activity, &mut self.store) else { return };
        let Some(kinds) =
            self.ranks.iter().map(|(_, seat)| seat.closed_as).collect::<Option<Vec<_>>>()
        else {
            return;
        };
        let (kind, step) = (kinds[0], store.version());
        if let Some(rank) = kinds.iter().position(|other| *other != kind) {
            let cause = format!(
                "step {step} is {} for rank 0 but {} for rank {rank}; all ranks must take the same steps",
                name_of(kind),
                name_of(kinds[rank])
            );
            return self.abort(Failure::new(Severity::Fatal, cause));
        }
        // One write at a time. Only a replay can get this far ahead of the disk.
        if let Some(writing) = &self.writing
            && (is_checkpoint(store, step + 1, kind == StepKind::Last)
                || writing.is_far_behind(store))
        {
            return;
        }
        self.metrics.begin_step(self.now);
        self.activity =
            Activity::Applying(PendingStep::begin(store, kind, self.ranks.take_pushes()));
    }

    pub(super) fn apply_slice(&mut self) {
        let (Activity::Applying(step), Some(store)) = (&mut self.activity, &mut self.store) else {
            return;
        };
        match step.work(store, &mut self.row_sums) {
            Ok(true) => {}
            Ok(false) => return,
            Err(error) => return self.fail(&error),
        }
        self.activity = Activity::Serving;
        self.deadlines.note_progress(self.now);
        let (version, is_last) = (store.version(), store.progress.is_last);
        self.last_version = self.last_version.or(is_last.then_some(version));
        if is_checkpoint(store, version, is_last) && !self.checkpoints.contains(&version) {
            self.begin_checkpoint();
        }
    }
}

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
