//! A shard's part in moving its job to other shards: it drops its tables, has its disk build those of
//! the new generation, and later deletes the earlier generations.

use outrigger_transport::{Buf, ConnectionId};
use prost::Message as _;

use super::copies::FetchState;
use super::{Dispatch, DispatchResult, Shard, ShardAction, protocol_violation};
use crate::generation::Generation;
use crate::storage::{DiskTask, HeldTask, RemoteFolder, ReshardFailure, ReshardTask};
use crate::wire::{Failure, Reply, Reshard, ReshardPlan, Resharded, ShardPosition, one_line};
use crate::{Job, Severity};

/// The most shards that a job can be moved from or to.
const MAX_SHARDS: usize = 1 << 24;

/// What a shard knows of the generations in its folder.
#[derive(Default)]
pub struct GenerationState {
    /// The generation in whose folder the disk works. `None` if the disk must first read a folder.
    pub open: Option<Generation>,
    /// The connection that has asked for the build that is under way.
    pub requester: Option<ConnectionId>,
    /// The generation whose tables the shard has last dropped for a move.
    pub dropped: Option<Generation>,
    /// The generations before this one have been deleted. `None` until that has been done once.
    oldest_kept: Option<Generation>,
}

impl Shard {
    /// Becomes the shard that the trainer names, unless it is that shard already.
    pub(super) fn reshard(
        &mut self,
        id: ConnectionId,
        request: &Reshard,
        body: &[Buf],
    ) -> DispatchResult {
        let inbox = self.inboxes.get_mut(&id).expect("the connection is open");
        match inbox.reshard_failure.take() {
            Some(ReshardFailure::Damaged(damage)) => {
                let resharded = Resharded { damage: one_line(&damage) };
                return self.reply(id, Reply::Resharded(resharded), Vec::new());
            }
            Some(ReshardFailure::OtherJob(difference)) => {
                return Err(self.other_job_failure(&difference));
            }
            None => {}
        }
        let task = self.decode_reshard(id, request, body)?;
        if let Some(identity) = self.state.identity() {
            if Some(identity.name()) == request.target {
                return self.reply(id, Reply::Resharded(Resharded::default()), Vec::new());
            }
            if identity.generation >= task.generation
                || identity.run != task.run
                || self.has_connected_ranks()
            {
                return self.outdated(id);
            }
            if let Some(difference) = identity.job.difference(&task.job) {
                return Err(self.other_job_failure(&difference));
            }
        }
        self.check_job_fits(&task.job, task.position)?;
        if self.write.is_some() {
            // The checkpoint may be waiting for a holder that has left the job.
            self.forget_holder();
            return Ok(Dispatch::Deferred);
        }
        if self.copies.fetch == FetchState::Running {
            return Ok(Dispatch::Deferred);
        }
        if self.copies.stall.is_none() {
            let ReshardTask { position, earlier_layout, version, .. } = &task;
            tracing::info!(
                "building {position} from the checkpoints of {earlier_layout} at step {version}"
            );
        }
        let loaded = self.state.identity().map(|identity| identity.generation);
        self.generations.dropped = loaded.or(self.generations.dropped);
        self.leave_generation();
        self.generations.requester = Some(id);
        self.begin_opening(DiskTask::Reshard(Box::new(task)));
        Ok(Dispatch::Deferred)
    }

    fn decode_reshard(
        &self,
        id: ConnectionId,
        request: &Reshard,
        body: &[Buf],
    ) -> Result<ReshardTask, Failure> {
        let impossible = || protocol_violation("an impossible move");
        let plan = ReshardPlan::decode(body.first().map_or(&[][..], |plan| plan));
        let ReshardPlan { job, earlier, version, sources, shards_in_store } =
            plan.map_err(|_| impossible())?;
        let job = Job::from_wire(job.ok_or_else(impossible)?);
        let job = job.map_err(|problem| Failure::new(Severity::Usage, problem))?;
        let (target, earlier) = request.target.zip(earlier).ok_or_else(impossible)?;
        let is_possible = |it: &ShardPosition| it.is_valid() && it.layout().shards() <= MAX_SHARDS;
        let [position, earlier_position] =
            [target, earlier].map(|it| it.position.filter(is_possible));
        let (position, earlier_position) = position.zip(earlier_position).ok_or_else(impossible)?;
        if earlier.generation >= target.generation {
            return Err(impossible());
        }
        let mut remote_folders = Vec::new();
        for source in sources {
            let address = self.address_from(id, &source.address)?;
            let (earlier_shard, name) = (source.earlier_shard, one_line(&source.folder));
            remote_folders.push(RemoteFolder { earlier_shard, address, name });
        }
        let holder = request.copy.as_ref().map(|it| self.holder_at(id, &it.holder, position.index));
        Ok(ReshardTask {
            job,
            run: target.run,
            generation: Generation(target.generation),
            position,
            holder: holder.transpose()?.flatten(),
            earlier_generation: Generation(earlier.generation),
            earlier_layout: earlier_position.layout(),
            version,
            remote_folders,
            shards_in_store,
        })
    }

    pub(super) fn handle_not_resharded(&mut self, failure: ReshardFailure) {
        let requester = self.generations.requester.and_then(|id| self.inboxes.get_mut(&id));
        if let Some(inbox) = requester {
            inbox.reshard_failure = Some(failure);
        }
        self.become_vacant();
    }

    /// Has a vacant shard read the folder of `generation`, unless it has. Says whether a read has begun.
    pub(super) fn begin_opening_generation(&mut self, generation: Generation) -> bool {
        let must_open = self.generations.open != Some(generation);
        if must_open {
            self.leave_generation();
            self.generations.open = Some(generation);
            self.begin_opening(DiskTask::OpenGeneration(generation));
        }
        must_open
    }

    /// Forgets all that belongs to the generation whose folder the disk is about to leave.
    fn leave_generation(&mut self) {
        self.copies.leave_generation();
        self.forget_uploads();
        self.checkpoints.clear();
        (self.generations.open, self.last_version, self.checkpoint_request) = (None, None, None);
    }

    /// Deletes the earlier generations. Call this only once some trainer has found a checkpoint of the
    /// present one on every shard.
    pub(super) fn delete_earlier_generations(&mut self) {
        let identity = &self.state.expect_loaded().store.identity;
        let (run, generation) = (identity.run, identity.generation);
        if self.generations.oldest_kept.replace(generation) < Some(generation) {
            self.actions.push_back(ShardAction::Hold(HeldTask::DeleteBefore { run, generation }));
        }
    }

    /// Tells a trainer that the shard is no longer as its survey found it.
    pub(super) fn outdated(&mut self, id: ConnectionId) -> DispatchResult {
        self.reply(id, Reply::Outdated(Default::default()), Vec::new())
    }
}
