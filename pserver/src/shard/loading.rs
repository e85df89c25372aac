//! Loads a checkpoint: when the shard starts, and when a trainer needs it to roll back.

use std::collections::BTreeSet;
use std::mem;

use outrigger_transport::ConnectionId;

use super::copies::FetchState;
use super::ranks::RankTable;
use super::state::{Rollback, ShardState};
use super::{Shard, ShardAction};
use crate::Error;
use crate::generation::Generation;
use crate::storage::DiskTask;
use crate::store::Store;

impl Shard {
    /// Disconnects the other ranks, and starts to return to an earlier checkpoint.
    pub(super) fn roll_back(&mut self, rollback: Rollback) {
        assert!(self.write.is_none(), "a rollback waits for the checkpoint that is being written");
        self.disconnect_ranks(Some(rollback.requester));
        let identity = self.state.expect_loaded().store.identity.clone();
        let version = rollback.version;
        let task =
            match mem::replace(&mut self.state, ShardState::RollingBack { identity, rollback }) {
                ShardState::Loaded(tables) if tables.store.can_undo_to(version) => {
                    DiskTask::Revert { version, store: tables.store }
                }
                // This drops the tables before the load begins, so that memory never holds two copies.
                _ => DiskTask::Load(version),
            };
        self.deadlines.note_progress(self.now);
        self.metrics.rollbacks += 1;
        self.actions.push_back(ShardAction::Disk(task));
    }

    /// Drops the tables, if there are any, and waits for a task that gives a store.
    pub(super) fn begin_opening(&mut self, task: DiskTask) {
        self.state = ShardState::Opening;
        self.deadlines.note_progress(self.now);
        self.actions.push_back(ShardAction::Disk(task));
    }

    /// Waits for a trainer to bring a job, or to say where the second copy is.
    pub(super) fn become_vacant(&mut self) {
        self.disconnect_ranks(None);
        self.state = ShardState::Vacant;
        self.checkpoints.clear();
        self.generations.requester = None;
        self.forget_store_search();
        // A version 0 that was not finished may have reached the holder since the last search.
        self.inboxes.values_mut().for_each(|inbox| inbox.search = None);
    }

    pub(super) fn handle_unloadable(&mut self, generation: Generation, damage: Error) {
        self.generations.open = Some(generation);
        if !self.config.keeps_second_copy && !self.has_object_store() {
            return self.fail(&damage);
        }
        if let Error::NoIntactCheckpoint { folder, cause } = &damage {
            tracing::warn!(
                "{folder:?} has no intact checkpoint: {cause}; a trainer will say whether there is a second copy"
            );
        }
        self.become_vacant();
        self.copies.damage = Some(damage);
    }

    /// Goes back to the newest intact checkpoint, as after a crash, since a new one cannot be finished.
    pub(super) fn handle_abandoned(&mut self) {
        if self.write.take().is_none() {
            return self.become_vacant();
        }
        self.disconnect_ranks(None);
        self.metrics.rollbacks += 1;
        self.begin_opening(DiskTask::Load(u64::MAX));
    }

    /// Takes a store from the disk, and answers the trainer that asked for a rollback, if any.
    pub(super) fn handle_loaded(&mut self, store: Store, checkpoints: BTreeSet<u64>) {
        assert!(self.write.is_none(), "the disk finishes a write before a later load");
        let rollback = match &self.state {
            ShardState::Opening => {
                self.adopt_job(&store);
                None
            }
            ShardState::RollingBack { identity, rollback } => {
                if *identity != store.identity {
                    let problem = "holds a checkpoint of another shard or run";
                    return self.abort(self.wrong_folder_failure(problem));
                }
                Some(*rollback)
            }
            _ => panic!("the shard did not ask for a load"),
        };
        let version = store.version();
        if store.progress.is_last {
            self.last_version.get_or_insert(version);
        }
        (self.generations.open, self.generations.requester) =
            (Some(store.identity.generation), None);
        self.state = ShardState::loaded(store);
        self.checkpoints = checkpoints;
        self.deadlines.note_progress(self.now);
        (self.copies.damage, self.copies.stall) = (None, None);
        self.plan_upload_after_load(version, rollback.is_some());
        if rollback.is_none_or(|rollback| rollback.version != version) {
            self.copies.fetch = FetchState::Due;
        }
        let Some(rollback) = rollback else { return };
        if rollback.version != version || self.unstored_last_version().is_some() {
            // The checkpoint was damaged, or a greeting could not name it before its upload. As after
            // a restart, every trainer must say Hello again.
            self.disconnect_ranks(None);
        } else if let Ok(ranks) = self.ranks_of(rollback.requester) {
            self.greet(rollback.requester, ranks.start, true);
        }
    }

    /// Sets the shard up for the job in a store that it has loaded or created while it had none.
    fn adopt_job(&mut self, store: &Store) {
        let (identity, version) = (&store.identity, store.version());
        let (folder, timeout) = (&self.config.folder, self.config.timeout);
        tracing::info!("this is {}, at step {version} in {folder:?}", identity.position);
        if store.progress.is_last {
            tracing::info!(
                "its job has finished; exiting once every trainer has said goodbye, or after {timeout:?} with none"
            );
        }
        self.ranks = RankTable::new(identity.job.trainers, self.now);
        for worker in mem::take(&mut self.early_goodbyes) {
            self.ranks
                .of_worker(worker)
                .for_each(|rank| self.ranks[rank].said_goodbye = store.progress.is_last);
        }
        self.metrics.ranks = vec![Default::default(); identity.job.trainers as usize];
    }

    /// Closes every connection that holds a rank, except `kept_connection`, and drops all unapplied
    /// pushes. A connection with no rank has learnt nothing that a load makes untrue, so it stays
    /// open.
    pub(super) fn disconnect_ranks(&mut self, kept_connection: Option<ConnectionId>) {
        for id in self.connections_where(|inbox| inbox.ranks.is_some()) {
            if Some(id) != kept_connection {
                self.close(id);
            }
        }
        self.ranks.take_pushes();
    }
}
