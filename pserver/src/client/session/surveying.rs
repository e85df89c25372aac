//! The first stages of a join: the trainer surveys the shards, and worker 0 moves the job to them if
//! they are not the shards of its checkpoints.

use std::mem;

use prost::Message as _;

use super::Session;
use super::peer::ExpectedReply;
use super::phase::{JoinStage, Joining};
use super::planning::{Decision, FailedMove, Move, ShardSurvey, Situation};
use crate::settings::PSERVERS;
use crate::wire::{
    Inventory, Reply, Request, Reshard, ReshardPlan, Scope, ShardName, Survey, one_line,
};
use crate::{Error, FailureKind};

/// The most times that one join begins its survey. A move takes two, and a damaged version two more.
const MAX_SURVEYS: u32 = 20;

/// What a trainer has learnt in the surveys of one join.
#[derive(Default)]
pub struct Surveys {
    /// The shards' answers since the survey last began.
    shards: Vec<ShardSurvey>,
    count: u32,
    /// The move that has been asked for.
    running_move: Option<Move>,
    failed_moves: Vec<FailedMove>,
    /// Whether this survey repeats one by which the job could not stay where it is.
    is_confirming: bool,
}

impl Session {
    /// Surveys the shards anew.
    pub(super) fn begin_survey(&mut self, joining: Joining) -> Result<(), Error> {
        self.surveys.count += 1;
        if self.surveys.count > MAX_SURVEYS {
            let cause = format!(
                "the shards keep changing while this trainer joins; give every trainer the same {PSERVERS}"
            );
            return Err(Error::gave_up(FailureKind::Other, cause));
        }
        self.surveys.is_confirming = false;
        self.survey_again(joining)
    }

    pub(super) fn survey_again(&mut self, joining: Joining) -> Result<(), Error> {
        self.begin_join_stage(Joining { stage: JoinStage::Surveying(Scope::Memory), ..joining })
    }

    /// Sends a Survey to every shard, or only to shard 0 if all would answer alike.
    pub(super) fn send_surveys(&mut self, scope: Scope, awaits_rank: bool) {
        let loaded = self.surveys.shards.iter().filter_map(|ShardSurvey { surveyed, .. }| {
            surveyed.loaded.map(|name| name.generation).or(surveyed.dropped_generation)
        });
        let loaded_generation = loaded.max();
        let survey =
            Request::Survey(Survey { scope: scope.into(), awaits_rank, loaded_generation });
        let shards = if scope == Scope::Store || awaits_rank { 1 } else { self.peers.len() };
        for shard in 0..shards {
            self.request(shard, survey.clone().with_body(Vec::new()), ExpectedReply::Surveyed);
        }
    }

    /// Chooses and begins the next stage, once the shards have answered a Survey of `scope`.
    pub(super) fn finish_survey(&mut self, joining: Joining, scope: Scope) -> Result<(), Error> {
        self.collect_surveys(scope)?;
        let situation = Situation {
            shards: &self.surveys.shards,
            layout: self.config.layout,
            scope,
            expected_run: self.expected_run,
            failed_moves: &self.surveys.failed_moves,
        };
        let decision = situation.decide();
        let stage = match decision {
            Ok(Decision::Widen(scope)) => JoinStage::Surveying(scope),
            // The shards answer at different times, so a restart or another trainer's move may have
            // misled this survey.
            Ok(Decision::Move(_)) | Err(_)
                if !mem::replace(&mut self.surveys.is_confirming, true) =>
            {
                return self.survey_again(joining);
            }
            Err(error) => return Err(error),
            Ok(Decision::Stay(generation)) => {
                self.generation = generation;
                JoinStage::Checking
            }
            Ok(Decision::Move(_))
                if self.config.worker.index > 0
                    && !self.surveys.shards[0].surveyed.has_first_worker_left =>
            {
                tracing::info!("waiting for trainer 0 to move the job to {}", self.config.layout);
                JoinStage::AwaitingMove
            }
            Ok(Decision::Move(plan)) => {
                let (Move { source_layout, version, .. }, layout) = (&plan, self.config.layout);
                tracing::info!("moving the job at step {version} from {source_layout} to {layout}");
                self.surveys.running_move = Some(plan);
                JoinStage::Moving
            }
        };
        self.begin_join_stage(Joining { stage, ..joining })
    }

    fn collect_surveys(&mut self, scope: Scope) -> Result<(), Error> {
        let mut answers = Vec::new();
        for peer in &mut self.peers {
            let Some((Reply::Surveyed(surveyed), body)) = peer.reply.take() else { continue };
            let inventory = Inventory::decode(&body[0][..]);
            let inventory = inventory
                .map_err(|_| peer.give_up(FailureKind::Other, "an impossible inventory"))?;
            let (name, address) = (peer.name.clone(), peer.address.clone());
            answers.push(ShardSurvey { name, address, surveyed, inventory });
        }
        if scope == Scope::Store {
            let (first, answer) = (&mut self.surveys.shards[0], answers.swap_remove(0));
            first.surveyed = answer.surveyed;
            first.inventory.shards.extend(answer.inventory.shards);
            first.inventory.unreadable_folders.extend(answer.inventory.unreadable_folders);
        } else {
            self.surveys.shards = answers;
        }
        Ok(())
    }

    /// Sends every shard its part in the move.
    pub(super) fn send_reshards(&mut self, joining: &Joining) -> Result<(), Error> {
        let Move { run, target, source, source_layout, version, sources, shards_in_store } =
            self.surveys.running_move.clone().expect("a move is planned before it begins");
        let earlier =
            ShardName { run, generation: source.0, position: Some(source_layout.position(0)) };
        let (job, earlier) = (Some(joining.job.to_wire()), Some(earlier));
        let plan = ReshardPlan { job, earlier, version, sources, shards_in_store };
        let plan = self.pool.copy(&plan.encode_to_vec())?;
        for shard in 0..self.peers.len() {
            let position = Some(self.config.layout.position(shard));
            let target = Some(ShardName { run, generation: target.0, position });
            let request =
                Request::Reshard(Reshard { target, copy: self.peers[shard].copy.clone() });
            self.request(shard, request.with_body(vec![plan.clone()]), ExpectedReply::Resharded);
        }
        Ok(())
    }

    /// Notes any damage that the move has met. The next survey shows how far it has come.
    pub(super) fn finish_move(&mut self, joining: Joining) -> Result<(), Error> {
        let Move { source, version, .. } =
            self.surveys.running_move.take().expect("a move has begun");
        let damage = self.peers.iter().find_map(|peer| match &peer.reply {
            Some((Reply::Resharded(resharded), _)) if !resharded.damage.is_empty() => {
                Some(format!("{}: {}", peer.name, one_line(&resharded.damage)))
            }
            _ => None,
        });
        if let Some(damage) = damage {
            tracing::warn!("cannot move step {version}: {damage}");
            self.surveys.failed_moves.push(FailedMove { source, version, damage });
        }
        self.begin_survey(joining)
    }

    /// Gives up any ranks that this join has got, and surveys the shards anew.
    pub(super) fn handle_outdated(&mut self, shard: usize, joining: Joining) -> Result<(), Error> {
        if joining.is_starting_over {
            return Err(Error::Inconsistent(format!(
                "{} no longer holds its part of this job; give every trainer the same {PSERVERS}, and start them all again",
                self.peers[shard].name
            )));
        }
        for shard in 0..self.peers.len() {
            self.reconnect(shard, "the shards have changed");
            self.cancel_request(shard);
        }
        self.begin_survey(Joining { run: None, ..joining })
    }
}
