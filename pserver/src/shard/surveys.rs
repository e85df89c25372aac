//! Tells trainers which checkpoints a shard can read, so that they find their job on any shards.

use std::sync::Arc;

use outrigger_transport::ConnectionId;
use prost::Message as _;

use super::inbox::Inbox;
use super::{Dispatch, DispatchResult, Shard, ShardAction};
use crate::generation::Generation;
use crate::storage::{DiskTask, Findings, HeldTask};
use crate::wire::{Describe, Described, Reply, Scope, Survey, Surveyed};

/// A search of the object store that is given this as the loaded generation checks no lease.
const ANY_GENERATION: Option<Generation> = Some(Generation(u64::MAX));

/// How far the search for one connection's request has come. One search serves all the requests
/// that were queued when it began.
pub enum SurveyWait {
    Queued(Scope),
    Running(Scope),
    Done(Arc<Findings>),
}

/// Which searches are under way.
#[derive(Default)]
pub struct RunningSurveys {
    pub folders: bool,
    pub store: bool,
}

impl RunningSurveys {
    fn of(&mut self, scope: Scope) -> &mut bool {
        if scope == Scope::Store { &mut self.store } else { &mut self.folders }
    }
}

impl Shard {
    /// Replies with the shard's job, or with one that it finds. Describe is not served during a load.
    pub(super) fn describe(&mut self, id: ConnectionId, describe: &mut Describe) -> DispatchResult {
        let job = match self.state.identity() {
            Some(identity) => Some(identity.job.encode()),
            None => {
                let Some(findings) = self.findings(id, describe.scope(), ANY_GENERATION) else {
                    return Ok(Dispatch::Deferred);
                };
                // A request that goes on waiting must not search again and again.
                describe.set_scope(Scope::Memory);
                findings.checkpoints.first().map(|found| found.identity.job.encode())
            }
        };
        if job.is_none() && !describe.allow_vacant {
            return Ok(Dispatch::Deferred);
        }
        let body = Vec::from_iter(job.map(|job| self.allocator.pool.copy(&job)).transpose()?);
        self.reply(id, Reply::Described(Described { is_vacant: body.is_empty() }), body)
    }

    pub(super) fn survey(&mut self, id: ConnectionId, survey: &Survey) -> DispatchResult {
        let has_ranks = self.has_connected_ranks();
        if survey.awaits_rank && !has_ranks && !self.has_first_worker_left {
            return Ok(Dispatch::Deferred);
        }
        // A running job stays where it is, so its checkpoints are of no interest.
        let scope = if has_ranks { Scope::Memory } else { survey.scope() };
        let loaded = survey.loaded_generation.map(Generation);
        let Some(findings) = self.findings(id, scope, loaded) else {
            return Ok(Dispatch::Deferred);
        };
        let surveyed = Surveyed {
            responder: self.config.new_storage_id,
            loaded: self.state.identity().map(|identity| identity.name()),
            has_ranks,
            has_store: self.has_object_store(),
            has_first_worker_left: self.has_first_worker_left,
            dropped_generation: self.generations.dropped.map(|generation| generation.0),
        };
        let inventory = self.allocator.pool.copy(&findings.to_wire().encode_to_vec())?;
        self.reply(id, Reply::Surveyed(surveyed), vec![inventory])
    }

    /// Answers the trainers that wait for worker 0.
    pub(super) fn wake_awaiting_surveys(&mut self) {
        for id in self.connections_where(Inbox::awaits_rank) {
            self.serve(id);
        }
    }

    pub(super) fn has_connected_ranks(&self) -> bool {
        self.inboxes.values().any(|inbox| inbox.ranks.is_some())
    }

    /// What a search in `scope` has found for this connection, or `None` until that is known.
    fn findings(
        &mut self,
        id: ConnectionId,
        scope: Scope,
        loaded: Option<Generation>,
    ) -> Option<Arc<Findings>> {
        if scope == Scope::Memory || (scope == Scope::Store && !self.has_object_store()) {
            return Some(Arc::default());
        }
        let inbox = self.inboxes.get_mut(&id).expect("the connection is open");
        if let SurveyWait::Done(findings) = inbox.survey.get_or_insert(SurveyWait::Queued(scope)) {
            return Some(findings.clone());
        }
        if !std::mem::replace(self.surveys.of(scope), true) {
            for Inbox { survey, .. } in self.inboxes.values_mut() {
                if matches!(survey, Some(SurveyWait::Queued(queued)) if *queued == scope) {
                    *survey = Some(SurveyWait::Running(scope));
                }
            }
            self.actions.push_back(match scope {
                Scope::Store => ShardAction::Disk(DiskTask::SurveyStore { loaded }),
                _ => ShardAction::Hold(HeldTask::Survey),
            });
        }
        None
    }

    pub(super) fn handle_surveyed(&mut self, scope: Scope, findings: Findings) {
        *self.surveys.of(scope) = false;
        let findings = Arc::new(findings);
        for Inbox { survey, .. } in self.inboxes.values_mut() {
            if matches!(survey, Some(SurveyWait::Running(running)) if *running == scope) {
                *survey = Some(SurveyWait::Done(findings.clone()));
            }
        }
    }
}
