//! Takes a rank on every shard, and finds the checkpoint from which the trainer takes up the job.

use std::mem;
use std::sync::Arc;

use super::Session;
use super::log::PushLog;
use super::peer::{ExpectedReply, ShardPeer};
use super::phase::{JoinStage, Joining, Membership, Phase, StepState};
use crate::settings::{NUM_GRADIENT_SERVERS, PSERVERS, SAVE_DIR, TRAINER_ID};
use crate::wire::{Claim, CopyPlace, MAX_BLOB, Pull, Reply, Request, RunInfo, Scope, Worker};
use crate::{Error, Job, Period};

/// Where a trainer takes up the job.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resume {
    /// Names this run of the job. Store it, for [`expect_run`](crate::Client::expect_run) after a restart.
    pub run: u64,
    /// The step to pull and push next.
    pub step: u64,
    /// The state that this rank saved for that step. It is empty at step 0.
    pub state: Vec<u8>,
    /// The states of the client's further [ranks](crate::Client::ranks), in order.
    pub further_states: Vec<Vec<u8>>,
    /// The last step is done. Pulls and scans still work, and [`finish`](crate::Client::finish) returns at once.
    pub finished: bool,
}

impl Session {
    pub(super) fn check_not_joined(&self) -> Result<(), Error> {
        if !matches!(self.phase, Phase::Outside) {
            return Err(Error::Invalid("this client has already joined a job".into()));
        }
        Ok(())
    }

    /// Starts to join. Every shard is surveyed and checks the job before any is claimed, so a trainer with wrong
    /// settings or a wrong list of shards disturbs no one.
    pub fn join(&mut self, job: &Job) -> Result<(), Error> {
        self.check_not_joined()?;
        job.validate().map_err(Error::Invalid)?;
        let Worker { index, count } = self.config.worker;
        if self.config.worker.ranks(job.trainers).is_empty() {
            let workers = if count == 0 { String::new() } else { format!(" and {count} workers") };
            return Err(Error::Invalid(format!(
                "there is no rank {index} among {} trainers{workers}; check {TRAINER_ID} and {NUM_GRADIENT_SERVERS}",
                job.trainers
            )));
        }
        if job.encode().len() as u64 > MAX_BLOB {
            return Err(Error::Invalid(
                "the job's settings and description take more than 64 MiB".into(),
            ));
        }
        let job = Arc::new(job.clone());
        self.begin_survey(Joining {
            job,
            run: None,
            stage: JoinStage::Checking,
            is_starting_over: false,
        })
    }

    /// Follows `join`, or an `Error::StartOver`: waits for the ranks, and fetches their saved states.
    pub fn poll_resumed(&mut self) -> Result<Option<Resume>, Error> {
        if !self.phase.must_resume() {
            self.job()?;
            return Err(Error::Invalid("there is nothing to resume".into()));
        }
        if !self.phase.is_member() || !self.is_answered() {
            return Ok(None);
        }
        let (step, ranks, layout) = (self.step(), self.ranks(), self.config.layout);
        let member = self.phase.expect_member();
        let StepState::MustResume { states } = &mut member.step_state else { unreachable!() };
        let state_shard = layout.shard_of_rank(ranks.start + states.len() as u32);
        let mut finished = false;
        if let Some((Reply::Pulled(pulled), body)) = self.peers[state_shard].reply.take() {
            states.push(body[0].to_vec());
            finished = pulled.progress.unwrap_or_default().is_last;
        }
        if states.len() < ranks.len() {
            let rank = ranks.start + states.len() as u32;
            for shard in 0..self.peers.len() {
                let state_of = (shard == layout.shard_of_rank(rank)).then_some(rank);
                let pull = Request::Pull(Pull { version: step, state_of, ..Pull::default() });
                self.request(shard, pull.with_body(Vec::new()), ExpectedReply::State);
            }
            return Ok(None);
        }
        for peer in &mut self.peers {
            peer.reply = None;
        }
        let (state, further_states) = (states.remove(0), mem::take(states));
        member.step_state = if finished {
            StepState::Finished
        } else {
            StepState::Pulled { pushed_tables: Vec::new() }
        };
        Ok(Some(Resume { run: member.run.id, step, state, further_states, finished }))
    }

    /// Enters a stage of joining, and sends that stage's request.
    pub(super) fn begin_join_stage(&mut self, joining: Joining) -> Result<(), Error> {
        self.phase = Phase::Joining(joining.clone());
        match joining.stage {
            JoinStage::Surveying(scope) => self.send_surveys(scope, false),
            JoinStage::AwaitingMove => self.send_surveys(Scope::Memory, true),
            JoinStage::Moving => self.send_reshards(&joining)?,
            _ => self.send_claims(&joining)?,
        }
        Ok(())
    }

    /// Sends the Checks or the Claims of a stage.
    fn send_claims(&mut self, joining: &Joining) -> Result<(), Error> {
        let (mut job, run, stage) = (Job::clone(&joining.job), joining.run, joining.stage);
        if let Some(run) = run
            && let Period::Suggested(steps) | Period::AtLeast(steps) = &mut job.checkpoint_period
        {
            *steps = run.period;
        }
        let job = self.pool.copy(&job.encode())?;
        let shards = if stage == JoinStage::CreatingRun { 1 } else { self.peers.len() };
        for shard in 0..shards {
            let claim = Claim {
                worker: Some(self.config.worker),
                session_id: self.config.session_id,
                position: Some(self.config.layout.position(shard)),
                run: run.map(|run| run.id),
                copy: self.peers[shard].copy.clone(),
                fetch_elsewhere: stage == JoinStage::Fetching,
                generation: self.generation.0,
            };
            let (request, expects) = match stage {
                JoinStage::Checking | JoinStage::Rechecking => {
                    (Request::Check(claim), ExpectedReply::Checked)
                }
                _ => (Request::Claim(claim), ExpectedReply::Claimed),
            };
            self.request(shard, request.with_body(vec![job.clone()]), expects);
        }
        Ok(())
    }

    /// Records what a reply to a request of a join, or to List, says about a shard. A join moves on to its next stage
    /// once every shard has replied.
    pub(super) fn learn_from_reply(&mut self, shard: usize) -> Result<(), Error> {
        let peer = &mut self.peers[shard];
        match (&peer.reply, &mut self.phase) {
            (Some((Reply::Checked(checked), _)), _) => {
                peer.folder.clone_from(&checked.folder);
                peer.held_shards.clone_from(&checked.held_shards);
            }
            (Some((Reply::Listed(listed), _)), Phase::Member(_)) => {
                peer.checkpoints.clone_from(&listed.checkpoints);
                return self.handle_new_list();
            }
            (Some((Reply::Listed(listed), _)), Phase::Joining(joining)) => {
                peer.checkpoints.clone_from(&listed.checkpoints);
                peer.storage_id = listed.storage_id;
                joining.run = joining.run.or(listed.run);
            }
            (Some((Reply::Outdated(_), _)), Phase::Joining(joining))
                if joining.stage != JoinStage::Moving =>
            {
                let joining = joining.clone();
                return self.handle_outdated(shard, joining);
            }
            (Some((Reply::Surveyed(_) | Reply::Resharded(_) | Reply::Outdated(_), _)), _) => {}
            _ => return Ok(()),
        }
        match &self.phase {
            Phase::Joining(joining) if self.is_answered() => {
                self.finish_join_stage(joining.clone())
            }
            _ => Ok(()),
        }
    }

    /// Chooses and begins the next stage of a join, once every shard has answered in this one.
    fn finish_join_stage(&mut self, mut joining: Joining) -> Result<(), Error> {
        joining.stage = match joining.stage {
            JoinStage::Surveying(scope) => return self.finish_survey(joining, scope),
            JoinStage::AwaitingMove => return self.begin_survey(joining),
            JoinStage::Moving => return self.finish_move(joining),
            JoinStage::Checking if self.check_no_folder_is_lost().is_err() => {
                self.find_former_holders(|peer| peer.checked_run().is_none());
                JoinStage::Rechecking
            }
            JoinStage::Checking | JoinStage::Rechecking => {
                self.check_no_folder_is_lost()?;
                joining.run = self.common_run()?;
                if joining.run.is_some() { JoinStage::Claiming } else { JoinStage::CreatingRun }
            }
            JoinStage::CreatingRun => JoinStage::Claiming,
            JoinStage::Claiming if self.last_common_checkpoint().is_none() => {
                self.find_former_holders(|_| true);
                JoinStage::Fetching
            }
            JoinStage::Claiming | JoinStage::Fetching => return self.become_member(joining),
        };
        self.begin_join_stage(joining)
    }

    /// Points each shard that `lacks_checkpoints` to another shard that holds a copy of it. That was
    /// its holder under an earlier list of pservers.
    fn find_former_holders(&mut self, lacks_checkpoints: impl Fn(&ShardPeer) -> bool) {
        for shard in 0..self.peers.len() {
            let ShardPeer { copy: Some(copy), .. } = &self.peers[shard] else { continue };
            let is_former = |peer: &&ShardPeer| {
                peer.address != copy.holder && peer.held_shards.contains(&(shard as u32))
            };
            if lacks_checkpoints(&self.peers[shard])
                && let Some(former) = self.peers.iter().find(is_former)
            {
                let former_holder = former.address.clone();
                self.peers[shard].copy = Some(CopyPlace { former_holder, ..copy.clone() });
            }
        }
    }

    /// Fails if the replies to Check show that one shard has no job while another has taken steps.
    fn check_no_folder_is_lost(&self) -> Result<(), Error> {
        if let Some(blank) = self.peers.iter().find(|peer| peer.checked_run().is_none())
            && let Some(ahead) = self.peers.iter().find(|peer| peer.checked_version() > 0)
        {
            return Err(Error::Inconsistent(format!(
                "{} has nothing in {:?} and no second copy, but {} is at step {}; check {PSERVERS}, restore that folder, or start all afresh in a new {SAVE_DIR}",
                blank.name,
                blank.folder,
                ahead.name,
                ahead.checked_version()
            )));
        }
        Ok(())
    }

    /// The run that shard 0 named in its reply to Check. Fails if another shard holds a different
    /// run, or if this trainer expects a different one.
    fn common_run(&self) -> Result<Option<RunInfo>, Error> {
        let mut peers_with_run = self.peers.iter().filter(|peer| peer.checked_run().is_some());
        if let Some(first) = peers_with_run.next()
            && let Some(other) =
                peers_with_run.find(|other| other.checked_run() != first.checked_run())
        {
            return Err(Error::Inconsistent(format!(
                "{} in {:?} and {} in {:?} hold different runs; check {PSERVERS} and each pserver's {SAVE_DIR}",
                first.name, first.folder, other.name, other.folder
            )));
        }
        let run = self.peers[0].checked_run();
        if self.expected_run.is_some() && self.expected_run != run.map(|run| run.id) {
            let ShardPeer { name, folder, .. } = &self.peers[0];
            return Err(Error::Inconsistent(format!(
                "{name} in {folder:?} does not hold the run that this trainer was part of; give the pservers their earlier {SAVE_DIR}, or this trainer a new one to start afresh"
            )));
        }
        Ok(run)
    }

    /// Completes a join: the trainer continues from the last common checkpoint.
    fn become_member(&mut self, joining: Joining) -> Result<(), Error> {
        let step = self.last_common_checkpoint().ok_or_else(|| self.no_common_checkpoint())?;
        self.surveys = Default::default();
        self.log = PushLog::new(step, self.period(), self.config.replay_memory);
        for peer in &mut self.peers {
            peer.first_unsent_step = step;
            // The shard has its checkpoints back, and from now on its present holder gets them.
            peer.copy.iter_mut().for_each(|copy| copy.former_holder.clear());
        }
        self.phase = Phase::Member(Membership {
            job: joining.job,
            // Every Listed names the run, unless its shard breaks the protocol.
            run: joining.run.unwrap_or_default(),
            step_state: StepState::MustResume { states: Vec::new() },
            closed_ranks: 0,
            checkpoint_request: None,
            latest_possible_checkpoint: step,
        });
        Ok(())
    }
}
