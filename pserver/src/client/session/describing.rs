//! Asks the shards for a job that has already begun, before the trainer joins.

use super::Session;
use super::peer::ExpectedReply;
use crate::wire::{Describe, Reply, Request, Scope};
use crate::{Error, FailureKind, Job};

/// How far a search for the job has come. Shard 0 has the job, unless it has lost its folder or the
/// job has yet to move to it.
#[derive(Clone, Copy)]
pub struct JobSearch {
    stage: SearchStage,
    /// Whether the search ends without a job, and does not wait for a trainer to bring one.
    allow_vacant: bool,
}

#[derive(Clone, Copy)]
enum SearchStage {
    FirstShard,
    OtherShards,
    /// Shard 0 looks in the object store, if there is one.
    Store,
}

impl Session {
    /// Asks the shards for their job. With `allow_vacant`, shards that have none say so at once.
    pub fn describe(&mut self, allow_vacant: bool) -> Result<(), Error> {
        self.check_not_joined()?;
        self.search_for_job(JobSearch { stage: SearchStage::FirstShard, allow_vacant });
        Ok(())
    }

    fn search_for_job(&mut self, search: JobSearch) {
        self.job_search = Some(search);
        let (scope, allow_vacant) = match search.stage {
            SearchStage::FirstShard | SearchStage::OtherShards => (Scope::Folders, true),
            SearchStage::Store => (Scope::Store, search.allow_vacant),
        };
        let describe = Request::Describe(Describe { allow_vacant, scope: scope.into() });
        for shard in self.shards_asked_in(search.stage) {
            let expects = ExpectedReply::Job { allow_vacant };
            self.request(shard, describe.clone().with_body(Vec::new()), expects);
        }
    }

    fn shards_asked_in(&self, stage: SearchStage) -> std::ops::Range<usize> {
        match stage {
            SearchStage::FirstShard | SearchStage::Store => 0..1,
            SearchStage::OtherShards => 1..self.peers.len(),
        }
    }

    /// Gives `None` until the shards have answered, and `Some(None)` if they have no job.
    pub fn poll_described(&mut self) -> Result<Option<Option<Job>>, Error> {
        while let Some(search) = self.job_search {
            let asked = self.shards_asked_in(search.stage);
            let peers = &mut self.peers[asked];
            if peers.iter().any(|peer| peer.pending.is_some()) {
                break;
            }
            let mut found = None;
            for peer in peers {
                if let Some((Reply::Described(_), body)) = peer.reply.take()
                    && let Some(job) = body.first().filter(|_| found.is_none())
                {
                    let job = Job::decode(job);
                    found =
                        Some(job.map_err(|problem| peer.give_up(FailureKind::Other, &problem))?);
                }
            }
            let stage = match search.stage {
                SearchStage::FirstShard if found.is_none() => SearchStage::OtherShards,
                SearchStage::OtherShards if found.is_none() => SearchStage::Store,
                _ => {
                    self.job_search = None;
                    return Ok(Some(found));
                }
            };
            self.search_for_job(JobSearch { stage, ..search });
        }
        Ok(None)
    }
}
