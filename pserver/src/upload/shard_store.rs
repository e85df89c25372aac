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
use crate::store::ShardIdentity;
use crate::wire::ShardPosition;

/// Finds a shard's checkpoints in the store. Its methods block, and change nothing in the store.
pub struct ShardStore {
    pub(super) prefix: JobPrefix,
    pub(super) policy: RetryPolicy,
    findings: Mutex<Findings>,
}

/// What restores and uploads have learnt, and must tell each other.
#[derive(Default)]
pub(super) struct Findings {
    /// The shard's lease, as it was when no live process held it.
    pub free_lease: Option<FreeLease>,
    /// Whether this process has taken the lease.
    pub holds_lease: bool,
    /// The shard's objects that are damaged or missing.
    pub damaged: BTreeSet<FileName>,
}

impl ShardStore {
    pub fn new(prefix: Arc<dyn ObjectFolder>, policy: RetryPolicy) -> Self {
        Self { prefix: JobPrefix::new(prefix), policy, findings: Mutex::default() }
    }

    pub fn url(&self) -> &Path {
        self.prefix.url()
    }

    /// The shard's objects, for reading.
    pub fn files(&self, shard: u32) -> Arc<dyn Files> {
        Arc::new(ReadAheadFolder::new(self.prefix.shard_folder(shard), self.policy.clone()))
    }

    /// The identity and the version of the shard's newest checkpoint, or `None` if the shard may
    /// start a new job. Fails if a live job is using the shard's objects.
    pub fn locate(&self, shard: u32) -> Result<Option<(ShardIdentity, u64)>, Error> {
        // A shard may find its folder ruined while it runs, and then the live job is its own.
        if !self.findings().holds_lease {
            let folder = self.prefix.shard_folder(shard);
            let free = self.retry(|| lease::check_free(&*folder, None, None, &self.policy))?;
            self.findings().free_lease = Some(free);
        }
        let files = RedundantFolder::new(self.files(shard));
        let mut damages = Vec::new();
        if let Some(header) = files.newest_header(&mut damages)? {
            return Ok(Some((header.identity, header.progress.version)));
        }
        // A new job's shard 0 claims the prefix, and its other shards may find that claim.
        if damages.is_empty() && shard == 0 && self.retry(|| self.prefix.is_claimed())? {
            if self.retry(|| self.prefix.uploaded_versions())?.is_empty() {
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
    pub fn versions(&self, position: ShardPosition) -> Result<Vec<u64>, Error> {
        let mut versions = self.retry(|| self.prefix.uploaded_versions())?.complete(position);
        let listing = self.retry(|| self.prefix.shard_folder(position.index).list())?;
        let listed = listing.files.keys().rev().filter_map(|name| names::version_of(name));
        versions.extend(Vec::from_iter(listed.filter(|version| !versions.contains(version))));
        Ok(versions)
    }

    /// Has the next upload replace an object, or give up the versions that need it.
    pub fn note_damage(&self, name: FileName) {
        self.findings().damaged.insert(name);
    }

    pub(super) fn findings(&self) -> MutexGuard<'_, Findings> {
        self.findings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn retry<T>(&self, call: impl FnMut() -> io::Result<T>) -> Result<T, Error> {
        self.policy.run(self.url(), call).map_err(Error::disk("use", self.url()))
    }
}
