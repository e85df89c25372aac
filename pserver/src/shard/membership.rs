//! Joining and leaving: which job this is, who has which rank, and where a returning trainer resumes.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;

use outrigger_transport::{Buf, ConnectionId};

use super::ranks::{Presence, RankTable};
use super::{Activity, Rollback, Served, Shard, ShardAction, Turn, violation};
use crate::checkpoint::DiskTask;
use crate::store::{ShardIdentity, Store};
use crate::wire::{
    self, Checked, Claim, Describe, Described, Failure, Farewell, Greeted, Hello, Listed, Reply,
    Request, RunInfo, ShardPosition,
};
use crate::{Job, Severity};

/// The most checkpoints in a list. A shard has a handful, unless someone copied more in.
const MAX_LISTED: usize = 1024;

impl Shard {
    /// This request is not served during a load, so a shard with no identity has an empty folder.
    pub(super) fn describe(&mut self, id: ConnectionId, describe: &Describe) -> Served {
        let body = match &self.identity {
            Some(identity) => vec![self.allocator.pool.copy(&identity.job.encode())?],
            None if describe.allow_vacant => Vec::new(),
            None => return Ok(Turn::Wait),
        };
        self.answer(id, Reply::Described(Described { is_vacant: body.is_empty() }), body)
    }

    /// Refuses what a claim would refuse, and changes nothing.
    pub(super) fn check(&mut self, id: ConnectionId, claim: &Claim, body: &[Buf]) -> Served {
        self.examine(claim, body)?;
        let checked = Checked {
            run: self.identity.as_deref().map(run_of),
            folder: wire::one_line(&self.folder),
            version: self.store.as_ref().map_or(0, Store::version),
        };
        self.answer(id, Reply::Checked(checked), Vec::new())
    }

    pub(super) fn claim(&mut self, id: ConnectionId, claim: &Claim, body: &[Buf]) -> Served {
        let (job, position) = self.examine(claim, body)?;
        if self.identity.is_none() {
            let storage_id = wire::random_id();
            let identity = Arc::new(ShardIdentity {
                job,
                position,
                storage_id,
                run: claim.run.unwrap_or(storage_id),
            });
            self.actions.push_back(ShardAction::Disk(DiskTask::Create(identity)));
            self.deadlines.note_progress(self.now);
            self.activity = Activity::Loading { rollback: None };
            return Ok(Turn::Wait);
        }
        self.seat(id, claim.rank, claim.id)?;
        Ok(Turn::Done)
    }

    fn examine(&self, claim: &Claim, body: &[Buf]) -> Result<(Job, ShardPosition), Failure> {
        let usage = |cause: String| Failure::new(Severity::Usage, cause);
        let job = Job::decode(body.first().map_or(&[], |job| job)).map_err(usage)?;
        let position = claim
            .position
            .filter(ShardPosition::is_valid)
            .ok_or_else(|| violation("an impossible place"))?;
        if claim.rank >= job.trainers {
            return Err(violation("a rank outside the job"));
        }
        let Some(identity) = &self.identity else {
            let needed = Store::dense_bytes(&job, position);
            if needed > self.limits.memory {
                return Err(usage(format!(
                    "its share of the dense tables takes {needed} bytes, and --memory_limit or its host allows {}; use a smaller model, or more memory or pservers",
                    self.limits.memory
                )));
            }
            return Ok((job, position));
        };
        if let Some(difference) = identity.job.difference(&job) {
            return Err(usage(format!(
                "{difference}; use the same settings to continue, or a new --save_dir in place of {:?} to start afresh",
                self.folder
            )));
        }
        if identity.position != (ShardPosition { index: identity.position.index, ..position }) {
            return Err(usage(format!(
                "it is {}, but this trainer takes it for {position}; keep the job's pservers and ports, \
                 or continue it in a new --save_dir with --init_model_path",
                identity.position
            )));
        }
        if identity.position != position {
            return Err(usage(format!(
                "it is {}, but this trainer takes it for {position}; give every trainer the same --pservers in the same order",
                identity.position
            )));
        }
        if claim.run.is_some_and(|run| run != identity.run) {
            return Err(self.foreign_folder("holds another run than shard 0"));
        }
        Ok((job, position))
    }

    pub(super) fn hello(&mut self, id: ConnectionId, hello: &Hello) -> Served {
        let Some(store) =
            self.store.as_ref().filter(|store| store.identity.storage_id == hello.storage_id)
        else {
            return Err(self.foreign_folder("no longer holds this job's checkpoints"));
        };
        let (version, held) = (store.version(), hello.first..=hello.step);
        if held.is_empty() {
            return Err(violation("a range that ends before it starts"));
        }
        if self
            .ranks
            .get_mut(hello.rank)
            .and_then(|seat| seat.session_id)
            .is_some_and(|session_id| session_id != hello.id)
        {
            return Err(Failure::new(
                Severity::Fatal,
                format!(
                    "another process has taken rank {}; give each trainer its own --trainer_id",
                    hello.rank
                ),
            ));
        }
        let has_replay_gap = !held.contains(&version);
        // A load would drop the rows that the checkpoint still needs.
        if has_replay_gap && self.is_copying() {
            return Ok(Turn::Wait);
        }
        self.seat(id, hello.rank, hello.id)?;
        match self.checkpoints.range(held).next_back() {
            Some(&checkpoint) if has_replay_gap => {
                tracing::info!(
                    "rank {} cannot go on from step {version}; loading step {checkpoint}",
                    hello.rank
                );
                self.roll_back(Rollback { asker: id, version: checkpoint });
                Ok(Turn::Done)
            }
            _ => self.greet(id, version, has_replay_gap),
        }
    }

    /// Whether `ask` would take a rank that a later connection has had. Its sender may have died
    /// while it was on its way; one that lives dials again.
    pub(super) fn is_overtaken(&mut self, id: ConnectionId, ask: &Request) -> bool {
        let seat = match ask {
            Request::Claim(claim) => self.ranks.get_mut(claim.rank),
            Request::Hello(hello) => self.ranks.get_mut(hello.rank),
            _ => None,
        };
        seat.is_some_and(|seat| seat.newest_connection > Some(id))
    }

    fn foreign_folder(&self, problem: &str) -> Failure {
        let remedy = "check --pservers and each pserver's --save_dir, or restore the folder";
        Failure::new(Severity::Fatal, format!("its folder {:?} {problem}; {remedy}", self.folder))
    }

    /// Gives a rank to a trainer on this connection. What the rank sent before no longer counts.
    fn seat(&mut self, id: ConnectionId, rank: u32, session_id: u64) -> Result<(), Failure> {
        if self.rank_of(id).is_ok_and(|earlier| earlier != rank) {
            return Err(violation("two ranks on one connection"));
        }
        let outside = || violation("a rank outside the job");
        if let Presence::Connected(old) = self.ranks.get_mut(rank).ok_or_else(outside)?.presence
            && old != id
        {
            self.close(old);
        }
        let seat = self.ranks.get_mut(rank).ok_or_else(outside)?;
        seat.session_id = Some(session_id);
        // A Claim and a Hello on one connection are one coming.
        let was_here_before = seat.newest_connection.replace(id).is_some_and(|old| old != id);
        seat.presence = Presence::Connected(id);
        seat.said_goodbye = false;
        seat.drop_push();
        let inbox = self.inboxes.entry(id).or_default();
        inbox.rank = Some(rank);
        self.metrics.rank_came(rank, inbox.host, was_here_before);
        Ok(())
    }

    fn roll_back(&mut self, rollback: Rollback) {
        self.close_ranks(Some(rollback.asker));
        // Dropped first, so that memory never holds two copies.
        self.store = None;
        self.deadlines.note_progress(self.now);
        self.metrics.rollbacks += 1;
        self.key_orders.clear();
        self.actions.push_back(ShardAction::Disk(DiskTask::Load(rollback.version)));
        self.activity = Activity::Loading { rollback: Some(rollback) };
    }

    /// A connection with no rank has learnt nothing that a load outdates, so it may stay.
    fn close_ranks(&mut self, spared: Option<ConnectionId>) {
        let ranked =
            self.inboxes.iter().filter(|(id, inbox)| inbox.rank.is_some() && Some(**id) != spared);
        for id in ranked.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.close(id);
        }
        self.ranks.take_pushes();
    }

    pub(super) fn take_up(&mut self, store: Store, checkpoints: BTreeSet<u64>) {
        let (version, identity) = (store.version(), store.identity.clone());
        if self.identity.as_ref().is_some_and(|known| *known != identity) {
            return self.abort(self.foreign_folder("holds a checkpoint of another shard or run"));
        }
        if self.identity.is_none() {
            tracing::info!("this is {}, at step {version} in {:?}", identity.position, self.folder);
            if store.progress.is_last {
                let timeout = self.limits.timeout;
                tracing::info!(
                    "its job has finished; exiting once every trainer has said goodbye, or after {timeout:?} with none"
                );
            }
            self.ranks = RankTable::new(identity.job.trainers, self.now);
            self.metrics.ranks = vec![Default::default(); identity.job.trainers as usize];
        }
        self.last_version = self.last_version.or(store.progress.is_last.then_some(version));
        self.identity = Some(identity);
        self.store = Some(store);
        self.checkpoints = checkpoints;
        self.deadlines.note_progress(self.now);
        match mem::replace(&mut self.activity, Activity::Serving) {
            Activity::Loading { rollback: Some(rollback) } if rollback.version == version => {
                let _ = self.greet(rollback.asker, version, true);
            }
            // The checkpoint was damaged. As after a restart, every trainer says hello again.
            _ => self.close_ranks(None),
        }
    }

    fn greet(&mut self, id: ConnectionId, version: u64, has_replay_gap: bool) -> Served {
        let seat = self.ranks.get_mut(self.rank_of(id)?);
        let damaged_frames = seat.map_or(0, |seat| mem::take(&mut seat.damaged_frames));
        let greeted = Greeted {
            version,
            checkpoints: self.listed_versions(),
            has_replay_gap,
            damaged_frames,
        };
        self.answer(id, Reply::Greeted(greeted), Vec::new())
    }

    pub(super) fn list(&mut self, id: ConnectionId) -> Served {
        self.rank_of(id)?;
        let Some(identity) = self.identity.as_deref().filter(|_| self.writing.is_none()) else {
            return Ok(Turn::Wait);
        };
        let listed = Listed {
            checkpoints: self.listed_versions(),
            storage_id: identity.storage_id,
            run: Some(run_of(identity)),
        };
        self.answer(id, Reply::Listed(listed), Vec::new())
    }

    fn listed_versions(&self) -> Vec<u64> {
        self.checkpoints.iter().rev().take(MAX_LISTED).copied().collect()
    }

    pub(super) fn goodbye(&mut self, id: ConnectionId, rank: u32) -> Served {
        self.dismiss(id, Some(self.farewell()));
        if self.is_finished() {
            if let Some(seat) = self.ranks.get_mut(rank) {
                seat.said_goodbye = true;
            }
            if self.ranks.iter().all(|(_, seat)| seat.said_goodbye) {
                self.end(None);
            }
        }
        Ok(Turn::Done)
    }

    pub(super) fn farewell(&self) -> Reply {
        Reply::Farewell(Farewell {
            is_still_needed: self.identity.is_some() && self.last_version.is_none(),
        })
    }

    /// Whether the job's last version is on disk.
    pub(super) fn is_finished(&self) -> bool {
        self.last_version.is_some_and(|last| self.checkpoints.contains(&last))
    }
}

fn run_of(identity: &ShardIdentity) -> RunInfo {
    RunInfo { id: identity.run, period: identity.job.checkpoint_period.steps() }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use outrigger_transport::{Event, Pool};

    use super::*;
    use crate::checkpoint::DiskDone;
    use crate::fixtures::{LAYOUT, initial_store, job};
    use crate::shard::Limits;

    /// A shard that has yet to read its folder, with one connection that sends `request`, if any.
    fn loading_shard(request: Option<Request>, now: Instant) -> Shard {
        let limits = Limits { timeout: Duration::from_secs(60), memory: u64::MAX };
        let mut shard = Shard::new(String::new(), limits, Default::default(), now);
        shard.handle_event(ConnectionId(1), Event::Connected { incarnation: 0 }, now);
        if let Some(request) = request {
            let head = request.with_body(Vec::new()).into_parts().0;
            shard.handle_event(ConnectionId(1), Event::Head { head, body_len: 0 }, now);
            shard.handle_event(ConnectionId(1), Event::Body(Vec::new()), now);
        }
        shard
    }

    fn take_answers(shard: &mut Shard) -> Vec<Reply> {
        let answer = |action| match action {
            ShardAction::Send(_, message) => Reply::from_head(message.head()),
            _ => None,
        };
        shard.actions.drain(..).filter_map(answer).collect()
    }

    const ASK_FOR_STORED_JOB: Request = Request::Describe(Describe { allow_vacant: true });

    fn folder_contents(has_job: bool) -> DiskDone {
        if has_job {
            DiskDone::Loaded { store: initial_store(), checkpoints: [0].into() }
        } else {
            DiskDone::Blank
        }
    }

    #[test]
    fn a_shard_says_whether_it_has_a_job_only_after_reading_its_folder() {
        for has_job in [false, true] {
            let now = Instant::now();
            let mut shard = loading_shard(Some(ASK_FOR_STORED_JOB), now);
            assert_eq!(take_answers(&mut shard), []);
            shard.handle_disk(folder_contents(has_job), now);
            let described = Reply::Described(Described { is_vacant: !has_job });
            assert_eq!(take_answers(&mut shard), [described]);
        }
    }

    #[test]
    fn asking_for_the_stored_job_does_not_change_how_long_a_shard_waits_for_an_idle_trainer() {
        // A shard with no job stays while a trainer is connected. One with a job needs its ranks.
        for (has_job, expected) in [(false, None), (true, Some(60))] {
            for request in [None, Some(ASK_FOR_STORED_JOB)] {
                let start = Instant::now();
                let mut shard = loading_shard(request, start);
                shard.handle_disk(folder_contents(has_job), start);
                shard.actions.clear();
                let first_action = (1..=600).find(|&second| {
                    shard.handle_timeout(start + Duration::from_secs(second));
                    !shard.actions.is_empty()
                });
                assert_eq!(first_action, expected);
            }
        }
    }

    #[test]
    fn a_late_claim_on_an_older_connection_leaves_the_rank_to_the_newer() {
        let (pool, now) = (Pool::new(), Instant::now());
        let limits = Limits { timeout: Duration::MAX, memory: u64::MAX };
        let mut shard = Shard::new(String::new(), limits, Default::default(), now);
        shard
            .handle_disk(DiskDone::Loaded { store: initial_store(), checkpoints: [0].into() }, now);
        let [killed, replacement] = [1, 2].map(ConnectionId);
        for id in [killed, replacement] {
            shard.handle_event(id, Event::Connected { incarnation: 0 }, now);
        }
        for (id, session_id) in [(replacement, 20), (killed, 10)] {
            let claim =
                Claim { rank: 0, id: session_id, position: Some(LAYOUT.position(0)), run: None };
            shard.actions.clear();
            let body = [pool.copy(&job().encode()).unwrap()];
            assert!(shard.dispatch(id, &mut Request::Claim(claim), &body).is_ok());
        }
        assert!(
            matches!(shard.actions.make_contiguous(), [ShardAction::Close(id)] if *id == killed)
        );
        assert_eq!(shard.ranks.get_mut(0).unwrap().session_id, Some(20));
    }
}
