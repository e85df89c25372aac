//! Joining and leaving: which job this is, who has which rank, and where a returning trainer resumes.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use outrigger_transport::{Buf, ConnectionId};

use super::copies::KnownJob;
use super::deadlines::name_ranks;
use super::inbox::joining_worker;
use super::ranks::RankConnection;
use super::state::Rollback;
use super::{Dispatch, DispatchResult, Shard, protocol_violation};
use crate::generation::Generation;
use crate::settings::{CHECKPOINT_URL, MEMORY_LIMIT, NUM_WORKERS, PSERVERS, SAVE_DIR, TRAINER_ID};
use crate::storage::DiskTask;
use crate::store::{ShardIdentity, Store};
use crate::wire::{
    self, Checked, Claim, Failure, Farewell, Greeted, Hello, Listed, Reply, Request, RunInfo,
    ShardPosition, Worker,
};
use crate::{FailureKind, Job, Severity};

/// The most checkpoints in a list. A shard has a handful, unless someone copied more in.
const MAX_LISTED_CHECKPOINTS: usize = 1024;

impl Shard {
    /// Refuses what a Claim would refuse, and changes nothing.
    pub(super) fn check(
        &mut self,
        id: ConnectionId,
        claim: &Claim,
        body: &[Buf],
    ) -> DispatchResult {
        let (job, position) = decode_claim(claim, body)?;
        let generation = Generation(claim.generation);
        let (run, version) =
            match self.known_job(id, generation, position.index, claim.copy.as_ref())? {
                KnownJob::NotYet => return Ok(Dispatch::Deferred),
                KnownJob::None => self.check_job_fits(&job, position).map(|()| (None, 0))?,
                KnownJob::Some { identity, version, .. } => {
                    if !self.check_same_shard(&identity, &job, position, claim)? {
                        return self.outdated(id);
                    }
                    (Some(run_of(&identity)), version)
                }
            };
        let held = self.copies.held_shards.range((generation, 0)..=(generation, u32::MAX));
        let held_shards = held.take(wire::MAX_HELD_COPIES).map(|&(_, shard)| shard).collect();
        let folder = wire::one_line(&self.config.folder);
        self.reply(id, Reply::Checked(Checked { run, folder, version, held_shards }), Vec::new())
    }

    /// Gives the trainer its ranks. A vacant shard first fetches its second copy or, if there is none,
    /// writes version 0 of the trainer's job. Returns `None` once the trainer has its ranks.
    pub(super) fn claim(
        &mut self,
        id: ConnectionId,
        claim: &mut Claim,
        body: &[Buf],
    ) -> Result<Option<Dispatch>, Failure> {
        let (job, position) = decode_claim(claim, body)?;
        let worker = claim.worker.unwrap_or_default();
        let generation = Generation(claim.generation);
        match self.known_job(id, generation, position.index, claim.copy.as_ref())? {
            KnownJob::NotYet => return Ok(Some(Dispatch::Deferred)),
            // Only a Reshard makes a shard of a later generation.
            KnownJob::None if generation != Generation::FIRST => {
                return self.outdated(id).map(Some);
            }
            KnownJob::None => {
                self.check_job_fits(&job, position)?;
                self.choose_holder(id, worker.index, claim.copy.as_ref(), position.index)?;
                let storage_id = self.config.new_storage_id;
                let run = claim.run.unwrap_or(storage_id);
                let identity =
                    Arc::new(ShardIdentity { job, position, storage_id, run, generation });
                self.begin_opening(DiskTask::Create(identity));
                return Ok(Some(Dispatch::Deferred));
            }
            KnownJob::Some { identity, source, .. } => {
                if !self.check_same_shard(&identity, &job, position, claim)? {
                    return self.outdated(id).map(Some);
                }
                if let Some(source) = source {
                    return self.restore(source, identity).map(Some);
                }
            }
        }
        self.choose_holder(id, worker.index, claim.copy.as_ref(), position.index)?;
        if !self.has_fetched() || (claim.fetch_elsewhere && self.fetch_elsewhere(id, claim)?) {
            return Ok(Some(Dispatch::Deferred));
        }
        let ranks = self.ranks.of_worker(worker);
        self.check_same_workers(id, &ranks)?;
        self.assign_ranks(id, ranks, claim.session_id)?;
        Ok(None)
    }

    /// Refuses a trainer that would push out a connected one without having the same ranks. The
    /// refusal is transient, since the other may have died without closing its connection.
    fn check_same_workers(&self, id: ConnectionId, ranks: &Range<u32>) -> Result<(), Failure> {
        for rank in ranks.clone() {
            if let RankConnection::Connected(other) = self.ranks[rank].connection
                && other != id
                && let Ok(others) = self.ranks_of(other)
                && others != *ranks
            {
                let [own, others] =
                    [ranks.clone(), others].map(|it| name_ranks(&Vec::from_iter(it)));
                let cause = format!(
                    "this trainer would have {own}, but a running one has {others}; give all trainers the same {NUM_WORKERS}, and stop them all before you change it"
                );
                return Err(Failure::new(Severity::Transient, cause));
            }
        }
        Ok(())
    }

    /// Refuses a job whose dense tables would not fit in this shard's memory.
    pub(super) fn check_job_fits(&self, job: &Job, position: ShardPosition) -> Result<(), Failure> {
        let (needed, limit) = (Store::dense_bytes(job, position), self.config.memory_limit);
        if needed > limit {
            let cause = format!(
                "its share of the dense tables takes {needed} bytes, and {MEMORY_LIMIT} or its host allows {limit}; use a smaller model, or more memory or pservers"
            );
            return Err(usage_failure(cause).with_kind(FailureKind::Memory));
        }
        Ok(())
    }

    /// Refuses a trainer whose job or run differs from the stored one, or that would disturb a running
    /// job. Otherwise says whether this is the shard that the trainer takes it for.
    fn check_same_shard(
        &self,
        identity: &ShardIdentity,
        job: &Job,
        position: ShardPosition,
        claim: &Claim,
    ) -> Result<bool, Failure> {
        if let Some(difference) = identity.job.difference(job) {
            return Err(self.other_job_failure(&difference));
        }
        let own = identity.position;
        if own != position && self.has_connected_ranks() {
            return Err(usage_failure(format!(
                "it is {own}, but this trainer takes it for {position}; give every trainer the same {PSERVERS} \
                 in the same order, and stop them all before you change the pservers"
            )));
        }
        if claim.run.is_some_and(|run| run != identity.run) {
            return Err(self.wrong_folder_failure("holds another run than shard 0"));
        }
        Ok(own == position && identity.generation.0 == claim.generation)
    }

    /// The refusal of a trainer whose job has this `difference` from the stored one.
    pub(super) fn other_job_failure(&self, difference: &str) -> Failure {
        let new_url = self.uploads.url.as_ref().map_or(String::new(), |url| {
            format!(", with a new {CHECKPOINT_URL} in place of {url:?}")
        });
        usage_failure(format!(
            "{difference}; use the same settings to continue, or a new {SAVE_DIR} in place of {:?} to start afresh{new_url}",
            self.config.folder
        ))
    }

    /// Gives a returning trainer its ranks, and rolls back if its replay cannot start at this version.
    pub(super) fn hello(&mut self, id: ConnectionId, hello: &Hello) -> DispatchResult {
        let generation = Generation(hello.generation);
        let (own_index, version) = match self.known_job(
            id,
            generation,
            hello.shard,
            hello.copy.as_ref(),
        )? {
            KnownJob::NotYet => return Ok(Dispatch::Deferred),
            KnownJob::Some { identity, version, source }
                if identity.storage_id == hello.storage_id =>
            {
                match source {
                    Some(source) => return self.restore(source, identity),
                    None => (identity.position.index, version),
                }
            }
            KnownJob::Some { identity, .. } if identity.generation > generation => {
                let cause = format!(
                    "it is {} now, since another trainer has moved the job; give every trainer the same {PSERVERS}",
                    identity.position
                );
                return Err(usage_failure(cause));
            }
            KnownJob::None if hello.copy.is_some() && self.config.keeps_second_copy => {
                let problem =
                    "no longer holds this job's checkpoints, and nor does its second copy";
                return Err(self.wrong_folder_failure(problem));
            }
            _ => return Err(self.wrong_folder_failure("no longer holds this job's checkpoints")),
        };
        let worker = hello.worker.unwrap_or_default();
        let (ranks, replayable) = (self.ranks.of_worker(worker), hello.first..=hello.step);
        if replayable.is_empty() {
            return Err(protocol_violation("a range that ends before it starts"));
        }
        let is_taken =
            |&rank: &u32| self.ranks[rank].session_id.is_some_and(|id| id != hello.session_id);
        if let Some(rank) = ranks.clone().find(is_taken) {
            return Err(Failure::new(
                Severity::Fatal,
                format!(
                    "another process has taken rank {rank}; give each trainer its own {TRAINER_ID}"
                ),
            ));
        }
        let has_replay_gap = !replayable.contains(&version);
        self.choose_holder(id, worker.index, hello.copy.as_ref(), own_index)?;
        // A rollback would drop the rows that a checkpoint may still need.
        if !self.has_fetched() || (has_replay_gap && self.write.is_some()) {
            return Ok(Dispatch::Deferred);
        }
        // A greeting without the last version would send a trainer that has finished back.
        if self.unstored_last_version().is_some() {
            return Ok(Dispatch::Deferred);
        }
        self.assign_ranks(id, ranks.clone(), hello.session_id)?;
        self.delete_earlier_generations();
        if has_replay_gap && let Some(&checkpoint) = self.checkpoints.range(replayable).next_back()
        {
            let ranks = name_ranks(&Vec::from_iter(ranks));
            tracing::info!("{ranks} cannot go on from step {version}; loading step {checkpoint}");
            self.roll_back(Rollback { requester: id, version: checkpoint });
        } else {
            self.greet(id, ranks.start, has_replay_gap);
        }
        Ok(Dispatch::Done)
    }

    /// Whether `request` would take a rank that a later connection has had. The sender may have
    /// died while the request was on its way. If the sender is still alive, it dials again.
    pub(super) fn is_superseded(&self, id: ConnectionId, request: &Request) -> bool {
        let Some(worker) = joining_worker(request) else { return false };
        self.ranks.of_worker(worker).any(|rank| self.ranks[rank].newest_connection > Some(id))
    }

    /// The failure for a folder that holds the wrong checkpoints. `problem` is a clause about the
    /// folder.
    pub(super) fn wrong_folder_failure(&self, problem: &str) -> Failure {
        let cause = format!(
            "its folder {:?} {problem}; check {PSERVERS} and each pserver's {SAVE_DIR}, or restore the folder",
            self.config.folder
        );
        Failure::new(Severity::Fatal, cause)
    }

    /// Gives ranks to the trainer on this connection. What those ranks sent before no longer counts.
    fn assign_ranks(
        &mut self,
        id: ConnectionId,
        ranks: Range<u32>,
        session_id: u64,
    ) -> Result<(), Failure> {
        if self.ranks_of(id).is_ok_and(|earlier| earlier != ranks) {
            return Err(protocol_violation("two workers on one connection"));
        }
        if ranks.is_empty() {
            return Err(protocol_violation("a worker outside the job"));
        }
        // A Hello that follows a Claim on the same connection is not a reconnection.
        let is_reconnection =
            self.ranks[ranks.start].newest_connection.is_some_and(|old| old != id);
        for rank in ranks.clone() {
            if let RankConnection::Connected(old) = self.ranks[rank].connection
                && old != id
            {
                self.close(old);
            }
        }
        self.drop_staged_chunks(id);
        let inbox = self.inboxes.get_mut(&id).expect("the request came on an open connection");
        for rank in ranks.clone() {
            let slot = &mut self.ranks[rank];
            slot.session_id = Some(session_id);
            slot.newest_connection = Some(id);
            slot.connection = RankConnection::Connected(id);
            slot.said_goodbye = false;
            slot.take_push();
            self.metrics.note_join(rank, inbox.host, is_reconnection && rank == ranks.start);
        }
        inbox.ranks = Some(ranks);
        inbox.pulls.clear();
        inbox.reported_checkpoints.clear();
        self.wake_awaiting_surveys();
        Ok(())
    }

    /// Answers the Hello of the worker whose first rank is `rank`.
    pub(super) fn greet(&mut self, id: ConnectionId, rank: u32, has_replay_gap: bool) {
        let greeted = Greeted {
            version: self.state.expect_loaded().store.version(),
            checkpoints: self.listed_versions(),
            has_replay_gap,
            damaged_frames: mem::take(&mut self.ranks[rank].unreported_damaged_frames),
        };
        self.send(id, Reply::Greeted(greeted), Vec::new());
    }

    /// Names the shard's checkpoints, once the shard has reached `version` and is writing none.
    pub(super) fn list(&mut self, id: ConnectionId, version: u64) -> DispatchResult {
        self.ranks_of(id)?;
        if self.write.is_some()
            || self.unstored_last_version().is_some()
            || self.state.expect_loaded().store.version() < version
        {
            return Ok(Dispatch::Deferred);
        }
        let checkpoints = self.listed_versions();
        let identity = &self.state.expect_loaded().store.identity;
        let listed =
            Listed { checkpoints, storage_id: identity.storage_id, run: Some(run_of(identity)) };
        self.reply(id, Reply::Listed(listed), Vec::new())
    }

    pub(super) fn listed_versions(&self) -> Vec<u64> {
        let unstored = self.unstored_last_version();
        self.checkpoints
            .iter()
            .rev()
            .filter(|&&version| Some(version) != unstored)
            .take(MAX_LISTED_CHECKPOINTS)
            .copied()
            .collect()
    }

    /// Records a worker's goodbye. A finished shard ends once every rank has said goodbye.
    pub(super) fn goodbye(&mut self, id: ConnectionId, worker: Worker) -> DispatchResult {
        self.close_gently(id, Some(self.may_leave_reply()));
        self.has_first_worker_left |= worker.index == 0;
        self.wake_awaiting_surveys();
        if self.is_finished() {
            self.ranks.of_worker(worker).for_each(|rank| self.ranks[rank].said_goodbye = true);
            self.end_if_all_have_left();
        } else if self.state.identity().is_none()
            && self.early_goodbyes.len() < Job::MAX_TRAINERS as usize
        {
            self.early_goodbyes.push(worker);
        }
        Ok(Dispatch::Done)
    }

    pub(super) fn end_if_all_have_left(&mut self) {
        if self.may_exit() && self.ranks.iter().all(|(_, slot)| slot.said_goodbye) {
            self.end(None);
        }
    }

    /// Whether the job's last version is on disk, and in the object store if there is one.
    pub(super) fn may_exit(&self) -> bool {
        self.is_finished() && self.unstored_last_version().is_none()
    }

    /// The reply that tells a leaving trainer whether this shard's job still needs it.
    pub(super) fn may_leave_reply(&self) -> Reply {
        let is_still_needed = self.state.identity().is_some() && self.last_version.is_none();
        Reply::Farewell(Farewell { is_still_needed })
    }

    /// Whether the job's last version is on disk.
    pub(super) fn is_finished(&self) -> bool {
        self.last_version.is_some_and(|last| self.checkpoints.contains(&last))
    }
}

/// The job and the position in a Claim.
fn decode_claim(claim: &Claim, body: &[Buf]) -> Result<(Job, ShardPosition), Failure> {
    let job = Job::decode(body.first().map_or(&[], |job| job)).map_err(usage_failure)?;
    let position = claim.position.filter(ShardPosition::is_valid);
    let position = position.ok_or_else(|| protocol_violation("an impossible place"))?;
    if claim.worker.unwrap_or_default().ranks(job.trainers).is_empty() {
        return Err(protocol_violation("a worker outside the job"));
    }
    Ok((job, position))
}

fn usage_failure(cause: String) -> Failure {
    Failure::new(Severity::Usage, cause)
}

fn run_of(identity: &ShardIdentity) -> RunInfo {
    RunInfo { id: identity.run, period: identity.job.checkpoint_period.steps() }
}
