//! Taking a rank, finding the base, picking up after a reconnection, and starting over.

use std::collections::BTreeSet;

use super::log::{PushLog, ReplayCursor};
use super::peer::{ConnectionState, ExpectedReply, ShardPeer};
use super::{Phase, Session};
use crate::wire::{self, Claim, Describe, Greeted, MAX_BLOB, Reply, Request, VERSION_LIMIT};
use crate::{Error, Job, Period};

/// Where a trainer takes up the job.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resume {
    /// Names this run of the job. Store it, for [`expect_run`](crate::Client::expect_run) after a restart.
    pub run: u64,
    /// The step to pull and push next.
    pub step: u64,
    /// What this rank gave for that step. Empty at step 0.
    pub state: Vec<u8>,
    /// The last step is done. Pulls and scans still work, and [`finish`](crate::Client::finish) returns at once.
    pub finished: bool,
}

impl Session {
    fn check_outside(&self) -> Result<(), Error> {
        if self.phase != Phase::Outside {
            return Err(Error::Invalid("this client has already joined a job".into()));
        }
        Ok(())
    }

    /// Asks shard 0 for its job.
    pub fn is_connected(&self, shard: usize) -> bool {
        !matches!(self.peers[shard].stage, ConnectionState::Down)
    }

    pub fn describe(&mut self, describe: Describe) -> Result<(), Error> {
        self.check_outside()?;
        let expects = ExpectedReply::Job { allow_vacant: describe.allow_vacant };
        self.ask(0, Request::Describe(describe).with_body(Vec::new()), expects);
        Ok(())
    }

    /// Gives `None` until the shard has answered, and `Some(None)` if the shard has no job.
    pub fn poll_described(&mut self) -> Result<Option<Option<Job>>, Error> {
        let Some((_, body)) = self.peers[0].reply.take() else { return Ok(None) };
        let job = body.first().map(|job| Job::decode(job)).transpose();
        job.map(Some).map_err(|problem| super::failure(&self.peers[0], &problem))
    }

    /// Starts to join. Every shard checks the job before any is claimed, so a trainer with wrong
    /// settings or a wrong list of shards disturbs no one.
    pub fn join(&mut self, job: &Job) -> Result<(), Error> {
        self.check_outside()?;
        job.validate().map_err(Error::Invalid)?;
        if self.rank >= job.trainers {
            return Err(Error::Invalid(format!(
                "there is no rank {} among {} trainers; check --trainer_id and --num_gradient_servers",
                self.rank, job.trainers
            )));
        }
        if job.encode().len() as u64 > MAX_BLOB {
            return Err(Error::Invalid(
                "the job's settings and description take more than 64 MiB".into(),
            ));
        }
        self.job = Some(job.clone());
        self.id = wire::random_id();
        self.must_resume = true;
        self.enter(Phase::Checking)
    }

    /// Follows `join`, or an `Error::StartOver`: waits for the rank, and fetches its state.
    pub fn poll_resumed(&mut self) -> Result<Option<Resume>, Error> {
        match self.job() {
            Err(Error::StartOver) => {}
            other => return other.and(Err(Error::Invalid("there is nothing to resume".into()))),
        }
        if self.phase != Phase::Member || !self.is_answered() {
            return Ok(None);
        }
        let (step, keeper) = (self.step(), self.layout.shard_of_rank(self.rank));
        if let Some((Reply::Pulled(progress), body)) = self.peers[keeper].reply.take() {
            (self.must_resume, self.has_pulled, self.is_finished) = (false, true, progress.is_last);
            self.take_replies().for_each(drop);
            let run = self.run.map_or(0, |run| run.id);
            return Ok(Some(Resume {
                run,
                step,
                state: body[0].to_vec(),
                finished: progress.is_last,
            }));
        }
        for shard in 0..self.peers.len() {
            let pull =
                wire::Pull { version: step, parts: Vec::new(), wants_state: shard == keeper };
            self.ask(shard, Request::Pull(pull).with_body(Vec::new()), ExpectedReply::State);
        }
        Ok(None)
    }

    /// Begins a phase of joining, by asking its question.
    fn enter(&mut self, phase: Phase) -> Result<(), Error> {
        self.phase = phase;
        let mut job = self.job.clone().expect("set by join");
        if let Some(run) = self.run {
            job.checkpoint_period = match job.checkpoint_period {
                Period::Suggested(_) => Period::Suggested(run.period),
                exact => exact,
            };
        }
        let job = self.pool.copy(&job.encode())?;
        for shard in 0..if phase == Phase::Founding { 1 } else { self.peers.len() } {
            let position = Some(self.layout.position(shard));
            let claim =
                Claim { rank: self.rank, id: self.id, position, run: self.run.map(|run| run.id) };
            let (ask, expects) = match phase {
                Phase::Checking | Phase::Rechecking => {
                    (Request::Check(claim), ExpectedReply::Checked)
                }
                _ => (Request::Claim(claim), ExpectedReply::Listed),
            };
            self.ask(shard, ask.with_body(vec![job.clone()]), expects);
        }
        Ok(())
    }

    /// Learns what a shard's reply tells, and moves on once all have replied.
    pub(super) fn handle_reply(&mut self, shard: usize) -> Result<(), Error> {
        let peer = &mut self.peers[shard];
        match &peer.reply {
            Some((Reply::Checked(checked), _)) => peer.folder.clone_from(&checked.folder),
            Some((Reply::Listed(listed), _)) => {
                peer.checkpoints.clone_from(&listed.checkpoints);
                if self.phase == Phase::Member {
                    return self.judge_base(false);
                }
                peer.storage_id = listed.storage_id;
                self.run = self.run.or(listed.run);
            }
            _ => return Ok(()),
        }
        match self.phase {
            _ if !self.is_answered() => Ok(()),
            Phase::Checking | Phase::Rechecking => self.compare_runs(),
            Phase::Founding => self.enter(Phase::Claiming),
            Phase::Claiming => self.become_member(),
            _ => Ok(()),
        }
    }

    fn compare_runs(&mut self) -> Result<(), Error> {
        let checked = |peer: &ShardPeer| match &peer.reply {
            Some((Reply::Checked(checked), _)) => (checked.run, checked.version),
            _ => (None, 0),
        };
        let run_of = |peer: &ShardPeer| checked(peer).0;
        if let Some(blank) = self.peers.iter().find(|peer| run_of(peer).is_none())
            && let Some(ahead) = self.peers.iter().find(|peer| checked(peer).1 > 0)
        {
            if self.phase == Phase::Checking {
                return self.enter(Phase::Rechecking);
            }
            return Err(Error::Inconsistent(format!(
                "{} has nothing in {:?}, but {} is at step {}; check --pservers, restore that folder, or start all afresh in a new --save_dir",
                blank.name,
                blank.folder,
                ahead.name,
                checked(ahead).1
            )));
        }
        let mut begun = self.peers.iter().filter_map(|peer| Some((peer, run_of(peer)?)));
        if let Some((first, run)) = begun.next()
            && let Some((other, _)) = begun.find(|(_, other)| *other != run)
        {
            return Err(Error::Inconsistent(format!(
                "{} in {:?} and {} in {:?} hold different runs; check --pservers and each pserver's --save_dir",
                first.name, first.folder, other.name, other.folder
            )));
        }
        self.run = run_of(&self.peers[0]);
        if self.expected_run.is_some_and(|expected| self.run.map(|run| run.id) != Some(expected)) {
            let ShardPeer { name, folder, .. } = &self.peers[0];
            return Err(Error::Inconsistent(format!(
                "{name} in {folder:?} does not hold the run that this trainer was part of; give the pservers their earlier --save_dir, or this trainer a new one to start afresh"
            )));
        }
        self.enter(if self.run.is_some() { Phase::Claiming } else { Phase::Founding })
    }

    fn become_member(&mut self) -> Result<(), Error> {
        let base = self.base()?;
        self.log = PushLog::new(base, self.period().saturating_mul(2), self.replay_memory);
        self.peers.iter_mut().for_each(|peer| peer.unsent = base);
        self.phase = Phase::Member;
        self.has_pulled = false;
        self.pushed_tables.clear();
        Ok(())
    }

    pub(super) fn period(&self) -> u64 {
        self.run.map_or(1, |run| run.period.max(1))
    }

    /// The newest checkpoint in every shard's latest list.
    pub(super) fn base(&self) -> Result<u64, Error> {
        let is_everywhere =
            |version: &u64| self.peers.iter().all(|peer| peer.checkpoints.contains(version));
        let common = self.peers[0].checkpoints.iter().copied().filter(is_everywhere);
        common.filter(|&version| version < VERSION_LIMIT).max().ok_or_else(|| {
            let newest = |peer: &&ShardPeer| peer.checkpoints.iter().max().copied();
            let describe = |peer: Option<&ShardPeer>| {
                let peer = peer.expect("a job has a shard");
                format!("{} has steps {:?} in {:?}", peer.name, BTreeSet::from_iter(&peer.checkpoints), peer.folder)
            };
            Error::Inconsistent(format!(
                "no checkpoint is on every shard: {}, but {}; restore the first one's folder, or start afresh in a new --save_dir",
                describe(self.peers.iter().min_by_key(newest)),
                describe(self.peers.iter().max_by_key(newest)),
            ))
        })
    }

    pub(super) fn handle_greeting(&mut self, shard: usize, greeted: Greeted) -> Result<(), Error> {
        let Greeted { version, checkpoints, has_replay_gap, damaged_frames } = greeted;
        self.stats.damaged_frames += u64::from(damaged_frames);
        self.peers[shard].replays_towards =
            checkpoints.iter().copied().max().filter(|&newest| newest > version);
        self.peers[shard].checkpoints = checkpoints;
        if version > std::mem::replace(&mut self.peers[shard].greeted_at, version) {
            self.peers[shard].flaps = None;
        }
        if self.phase == Phase::Member {
            self.judge_base(has_replay_gap)?;
        }
        let peer = &mut self.peers[shard];
        if !matches!(peer.stage, ConnectionState::Greeting) {
            return Ok(());
        }
        if !(self.log.first()..=self.log.step()).contains(&version) {
            self.reconnect(shard, "a push that it needs has left memory");
            return Ok(());
        }
        peer.stage = ConnectionState::Ready(ReplayCursor::at(version));
        let replayed = peer.unsent.saturating_sub(version);
        self.stats.replayed_steps += replayed;
        if replayed > 0 || !self.must_resume {
            tracing::info!("{} is back at step {version}; replaying {replayed} steps", peer.name);
        }
        Ok(())
    }

    /// Starts over if the job's base is out of this trainer's reach.
    fn judge_base(&mut self, has_replay_gap: bool) -> Result<(), Error> {
        let (base, step) = (self.base()?, self.log.step());
        if base > step {
            tracing::warn!(
                "the job has reached step {base}, past this trainer's {step}; starting over from there"
            );
        } else if has_replay_gap && base < self.log.first() {
            let cure = if step - base <= self.period().saturating_mul(2) {
                " (a larger --replay_memory avoids this)"
            } else {
                ""
            };
            tracing::warn!(
                "a shard needs pushes that this trainer no longer holds; going back from step {step} to {base}{cure}"
            );
        } else {
            return Ok(());
        }
        self.stats.restarts += 1;
        self.pacing = Default::default();
        self.must_resume = true;
        self.id = wire::random_id();
        for shard in 0..self.peers.len() {
            self.reconnect(shard, "starting over");
        }
        self.enter(Phase::Claiming)
    }
}
