//! Builds a shard of a new generation from the checkpoints of an earlier one.
//!
//! Keys and dense values are placed by ranges, so a new shard overlaps only a few earlier ones. It
//! reads those from end to end, a group of rows at a time, and keeps what is its own. The rows go into
//! memory and into a row file together. Beyond the new tables, that takes one bit for each row of one
//! earlier shard.

mod assembly;
mod sources;

use std::sync::Arc;

use outrigger_transport::Address;

use super::holder_link::TaskError;
use super::{CheckpointFolder, DiskDone, Holder, Protection};
use crate::Job;
use crate::checkpoint::format::CheckpointHeader;
use crate::generation::Generation;
use crate::placement::Layout;
use crate::store::{Allocator, SavedRows, ShardIdentity, Store};
use crate::wire::ShardPosition;
use assembly::{Assembly, Overlap};
use sources::{SourceError, Sources};

/// What a shard is to become, and where the checkpoints for that are.
pub struct ReshardTask {
    /// The trainer's job.
    pub job: Job,
    pub run: u64,
    pub generation: Generation,
    pub position: ShardPosition,
    pub holder: Option<Holder>,
    pub earlier_generation: Generation,
    pub earlier_layout: Layout,
    pub version: u64,
    pub remote_folders: Vec<RemoteFolder>,
    /// The earlier shards of which the object store has the version.
    pub shards_in_store: Vec<u32>,
}

/// A folder with a checkpoint of an earlier shard, and the address of a shard that can read it.
#[derive(Clone)]
pub struct RemoteFolder {
    pub earlier_shard: u32,
    pub address: Address,
    pub name: String,
}

/// Why a shard was not built. The earlier generation is as it was.
pub enum ReshardFailure {
    /// No source has some file intact, which this sentence names.
    Damaged(String),
    /// The checkpoints are those of another job, which differs as this sentence says.
    OtherJob(String),
}

impl CheckpointFolder {
    /// Builds the shard, and writes its first checkpoint. If that does not succeed, the shard begins anew.
    pub(super) async fn reshard(
        &mut self,
        task: &ReshardTask,
        allocator: &Allocator,
    ) -> Result<DiskDone, TaskError> {
        self.enter(task.generation);
        self.protection = task.holder.clone().map_or(Protection::Parity, Protection::SecondCopy);
        let built = self.build_and_commit(task, allocator).await;
        if !matches!(built, Ok(DiskDone::Loaded { .. })) {
            // The upkeep must not take what is left for a checkpoint.
            self.enter(task.generation);
        }
        built
    }

    async fn build_and_commit(
        &mut self,
        task: &ReshardTask,
        allocator: &Allocator,
    ) -> Result<DiskDone, TaskError> {
        // Waiting for the holder now is cheaper than building the shard twice.
        if let Some(holder) = &task.holder {
            self.holder_client.connect(&holder.address).await?;
        }
        let mut sources = Sources::new(task, self);
        let built = loop {
            match self.build(task, &mut sources, allocator).await {
                Ok(built) => break built,
                Err(SourceError::TryAnother) => {}
                Err(SourceError::Exhausted(damage)) => break Err(ReshardFailure::Damaged(damage)),
                Err(SourceError::Task(error)) => return Err(error),
            }
        };
        sources.finish().await?;
        match built {
            Ok(store) => self.commit_first(store).await,
            Err(failure) => Ok(DiskDone::NotResharded(failure)),
        }
    }

    /// Makes one attempt to build the shard and to stage its checkpoint.
    async fn build(
        &mut self,
        task: &ReshardTask,
        sources: &mut Sources<'_>,
        allocator: &Allocator,
    ) -> Result<Result<Store, ReshardFailure>, SourceError> {
        // This deletes what an earlier attempt has written.
        self.reread()?;
        self.catalog.retire(&[task.version], &[])?;
        let first = sources.read_header(task.first_source()).await?;
        if let Some(difference) = first.identity.job.difference(&task.job) {
            return Ok(Err(ReshardFailure::OtherJob(difference)));
        }
        let identity = Arc::new(task.identity(&first));
        if task.version == 0 {
            // Some earlier shards may never have been created, and version 0 needs none of them.
            let mut store = Store::new(identity, allocator)?;
            self.stage(store.snapshot()?)?;
            return Ok(Ok(store));
        }
        let overlaps = Overlap::all(&identity, task.earlier_layout);
        let mut assembly = Assembly::new(identity, &first, &overlaps, sources, allocator).await?;
        drop(first);
        let mut writer = self.append(task.version, Vec::new())?;
        for overlap in &overlaps {
            assembly.add(overlap, sources, &mut writer, &self.catalog).await?;
        }
        let store = assembly.finish(&mut writer, &self.catalog)?;
        self.row_writer = Some(writer);
        self.stage(store.snapshot_with(SavedRows::InFiles(1)))?;
        Ok(Ok(store))
    }
}

impl ReshardTask {
    /// An earlier shard whose header gives the job and its progress. It is one near the new shard, so
    /// that the new shards do not all ask the same one.
    fn first_source(&self) -> u32 {
        let mut listed = Vec::from_iter(self.remote_folders.iter().map(|it| it.earlier_shard));
        listed.extend(&self.shards_in_store);
        listed.sort_unstable();
        let near = self.position.index as usize * listed.len() / self.position.layout().shards();
        listed.get(near).copied().unwrap_or(0)
    }

    fn identity(&self, earlier: &CheckpointHeader) -> ShardIdentity {
        let Self { run, generation, position, .. } = *self;
        let storage_id = generation.storage_id(run, position.index);
        ShardIdentity { job: earlier.identity.job.clone(), position, storage_id, run, generation }
    }
}
