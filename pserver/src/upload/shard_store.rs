//! One shard's view of its job's object store, which its disk thread and its uploader share.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use outrigger_disk::{Files, ObjectFolder, ReadAheadFolder, RetryPolicy};

use super::lease::{self, FreeLease};
use super::prefix::{JobPrefix, belongs_to_another_job};
use crate::Error;
use crate::checkpoint::names::{self, FileName};
use crate::checkpoint::redundant::RedundantFolder;
use crate::checkpoint::search;
use crate::generation::Generation;
use crate::storage::Findings;
use crate::store::ShardIdentity;
use crate::wire::stored_shard::Place;

/// Finds a shard's checkpoints in the store. Its methods block, and change nothing in the store.
pub struct ShardStore {
    /// The job's prefix.
    pub(super) root: Arc<dyn ObjectFolder>,
    pub(super) policy: RetryPolicy,
    notes: Mutex<Notes>,
}

/// What restores and uploads have learnt, and must tell each other.
#[derive(Default)]
pub(super) struct Notes {
    /// The shard's lease, as it was when no live process held it.
    pub free_lease: Option<FreeLease>,
    /// The generation in which this process has taken a lease.
    pub leased_generation: Option<Generation>,
    /// The shard's objects that are damaged or missing.
    pub damaged: BTreeSet<FileName>,
}

impl ShardStore {
    pub fn new(root: Arc<dyn ObjectFolder>, policy: RetryPolicy) -> Self {
        Self { root, policy, notes: Mutex::default() }
    }

    pub fn url(&self) -> &Path {
        self.root.path()
    }

    pub(super) fn prefix(&self, generation: Generation) -> JobPrefix {
        JobPrefix::new(self.root.clone(), generation)
    }

    /// The checkpoints of every shard and generation. This fails if a live job is using the newest
    /// generation, unless the asking job has `loaded` that one, and so may hold the leases itself.
    pub fn survey(&self, loaded: Option<Generation>) -> Result<Findings, Error> {
        let root = Arc::new(ReadAheadFolder::new(self.root.clone(), self.policy.clone()));
        let mut findings = Findings::default();
        for found in search::in_store(root).map_err(Error::disk("use", self.url()))? {
            findings.add(found, Place::ObjectStore)?;
        }
        let newest = findings.checkpoints.iter().map(|found| found.identity.generation).max();
        if let Some(generation) = newest.filter(|_| newest > loaded) {
            self.check_lease(generation, 0)?;
        }
        Ok(findings)
    }

    fn check_lease(&self, generation: Generation, shard: u32) -> Result<(), Error> {
        // A shard may find its folder ruined while it runs, and then the live job is its own.
        if self.notes().leased_generation != Some(generation) {
            let folder = self.prefix(generation).shard_folder(shard);
            let free_before = self.notes().free_lease.clone();
            let check = || lease::check_free(&*folder, None, free_before.as_ref(), &self.policy);
            self.notes().free_lease = Some(self.retry(check)?);
        }
        Ok(())
    }

    /// The shard's objects, for reading.
    pub fn files(&self, generation: Generation, shard: u32) -> Arc<dyn Files> {
        let folder = self.prefix(generation).shard_folder(shard);
        Arc::new(ReadAheadFolder::new(folder, self.policy.clone()))
    }

    /// The identity and the version of the shard's newest checkpoint, or `None` if the shard may
    /// start a new job. Fails if a live job is using the shard's objects.
    pub fn locate(
        &self,
        generation: Generation,
        shard: u32,
    ) -> Result<Option<(ShardIdentity, u64)>, Error> {
        self.check_lease(generation, shard)?;
        let (prefix, files) =
            (self.prefix(generation), RedundantFolder::new(self.files(generation, shard)));
        let mut damages = Vec::new();
        if let Some(header) = files.newest_header(&mut damages)? {
            return Ok(Some((header.identity, header.progress.version)));
        }
        // A new job's shard 0 claims the prefix, and its other shards may find that claim.
        let is_first = (generation, shard) == (Generation::FIRST, 0);
        if damages.is_empty() && is_first && self.retry(|| prefix.is_claimed())? {
            if self.retry(|| prefix.uploaded_versions())?.is_empty() {
                return Err(Error::disk("use", self.url())(belongs_to_another_job()));
            }
            damages.push("it is empty".into());
        }
        if damages.is_empty() {
            Ok(None)
        } else {
            Err(Error::no_intact_checkpoint(files.path(), &damages))
        }
    }

    /// The shard's versions in the order in which to try them: the complete ones, newest first, and
    /// then the others, whose markers may only have been lost.
    pub fn versions(&self, identity: &ShardIdentity) -> Result<Vec<u64>, Error> {
        let (prefix, position) = (self.prefix(identity.generation), identity.position);
        let mut versions = self.retry(|| prefix.uploaded_versions())?.complete(position);
        let listing = self.retry(|| prefix.shard_folder(position.index).list())?;
        let listed = listing.files.keys().rev().filter_map(|name| names::version_of(name));
        versions.extend(Vec::from_iter(listed.filter(|version| !versions.contains(version))));
        Ok(versions)
    }

    /// Has the next upload replace an object, or give up the versions that need it.
    pub fn note_damage(&self, name: FileName) {
        self.notes().damaged.insert(name);
    }

    pub(super) fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn retry<T>(&self, call: impl FnMut() -> io::Result<T>) -> Result<T, Error> {
        self.policy.run(self.url(), call).map_err(Error::disk("use", self.url()))
    }
}
