//! Puts one checkpoint into the store, and deletes the shard's objects that are no longer needed.
//!
//! Each method makes one attempt, and may be repeated after any failure.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::sync::Arc;

use outrigger_disk::{Files, StoredFile};

use super::lease::{self, Lease};
use super::shard_store::ShardStore;
use crate::Error;
use crate::checkpoint::FileReader;
use crate::checkpoint::checker::BlockChecker;
use crate::checkpoint::names::FileName;
use crate::checkpoint::redundant::RedundantFolder;
use crate::generation::Generation;
use crate::store::ShardIdentity;
use crate::wire::StoreMarker;

/// The store keeps this many complete versions, so that one damaged object leaves another.
const KEPT_VERSIONS: usize = 2;
const COPY_BUFFER_BYTES: usize = 1 << 20;

/// One checkpoint of a shard, on its way to the store.
pub struct Upload {
    pub identity: Arc<ShardIdentity>,
    pub version: u64,
    /// Whether this is the job's last version, for which the trainers wait.
    pub is_last: bool,
    /// The checkpoint's own file, its row files, and the parity files that cover any of those, with
    /// their members. They are open, so the shard may delete them meanwhile.
    pub files: BTreeMap<FileName, Arc<dyn StoredFile>>,
}

/// Why an attempt to upload failed.
#[derive(Debug)]
pub enum UploadError {
    Store(io::Error),
    /// This file on the shard's disk cannot be read, or fails its checksums.
    Damaged(FileName),
}

/// Writes one shard's objects, under that shard's lease.
pub struct ShardWriter {
    store: Arc<ShardStore>,
    /// Names this host and the shard's folder, for the lease.
    location: String,
    /// The lease, from the first upload on, with the identity of its shard.
    lease: Option<(Lease, Arc<ShardIdentity>)>,
    /// The job's last version, once this writer has been given it.
    last_version: Option<u64>,
    has_deleted_earlier_generations: bool,
    /// How many row files and parity files this writer has stored. A checkpoint's own file is stored
    /// again in each attempt, so it shows no progress.
    pub stored_files: u64,
}

impl From<io::Error> for UploadError {
    fn from(error: io::Error) -> Self {
        Self::Store(error)
    }
}

impl ShardWriter {
    pub fn new(store: Arc<ShardStore>, location: String) -> Self {
        Self {
            store,
            location,
            lease: None,
            last_version: None,
            has_deleted_earlier_generations: false,
            stored_files: 0,
        }
    }

    /// Stores the files that the store lacks, and then the marker that says that all are there.
    pub fn upload(&mut self, upload: &Upload) -> Result<(), UploadError> {
        self.hold_lease(&upload.identity)?;
        let (store, shard) = (self.store.clone(), upload.identity.position.index);
        let prefix = store.prefix(upload.identity.generation);
        let folder = prefix.shard_folder(shard);
        self.last_version = upload.is_last.then_some(upload.version);
        let mut stored = folder.list()?.files;
        for name in &store.notes().damaged {
            stored.remove(&name.to_string());
        }
        // A version has only one value, so one that an earlier process stored is as good.
        let marker = prefix.read_marker(upload.version, shard)?;
        if marker.is_some_and(|marker| marker.files.iter().all(|name| stored.contains_key(name))) {
            return Ok(());
        }
        prefix.remove_marker(upload.version, shard)?;
        // The order of the names puts the checkpoint's own file last, so it never appears without
        // its rows. It is the only file whose name may have stood for other bytes.
        for (&name, file) in &upload.files {
            let is_own_file = name == FileName::Checkpoint(upload.version);
            if is_own_file {
                self.hold_lease(&upload.identity)?;
            }
            if is_own_file || stored.get(&name.to_string()) != Some(&file.size()) {
                self.copy(name, file, &*folder)?;
                store.notes().damaged.remove(&name);
                self.stored_files += u64::from(!is_own_file);
            }
        }
        let files = upload.files.keys().map(FileName::to_string).collect();
        Ok(prefix.write_marker(upload.version, shard, &StoreMarker { files })?)
    }

    /// Claims the prefix and takes the lease, or renews a lease that has been taken before.
    fn hold_lease(&mut self, identity: &Arc<ShardIdentity>) -> io::Result<()> {
        if let Some((lease, _)) = self.lease.take_if(|(_, leased)| leased != identity) {
            self.has_deleted_earlier_generations = false;
            // The shard has moved to another generation, in which this lease has no meaning.
            let _ = lease.release();
        }
        if let Some((lease, _)) = &self.lease {
            return lease.confirm();
        }
        let (prefix, policy) = (self.store.prefix(identity.generation), &self.store.policy);
        prefix.claim(identity.run, || {
            match RedundantFolder::new(prefix.shard_folder(0)).newest_header(&mut Vec::new()) {
                Ok(found) => Ok(found.map(|header| header.identity.run)),
                Err(Error::ObjectStore { cause, .. }) => Err(cause),
                Err(other) => Err(io::Error::new(io::ErrorKind::InvalidInput, other)),
            }
        })?;
        if identity.position.index == 0
            && Generation::all_in(&self.store.root.list()?).last() > Some(&identity.generation)
        {
            tracing::warn!(
                "{:?} has checkpoints from after this job's move to other pservers, so these pservers' folders may be \
                 outdated; to resume from the store, stop the job and delete them",
                self.store.root.path()
            );
        }
        let folder = prefix.shard_folder(identity.position.index);
        let free_before = self.store.notes().free_lease.clone();
        let free = lease::check_free(&*folder, Some(&self.location), free_before.as_ref(), policy)?;
        self.lease = Some((Lease::take(folder, &self.location, free)?, identity.clone()));
        self.store.notes().leased_generation = Some(identity.generation);
        Ok(())
    }

    /// Copies one file. The object appears only if the whole file has passed its checksums.
    fn copy(
        &self,
        name: FileName,
        file: &Arc<dyn StoredFile>,
        folder: &dyn Files,
    ) -> Result<(), UploadError> {
        let damaged = |_| UploadError::Damaged(name);
        let (mut reader, mut checker) = (FileReader::new(file.clone()), BlockChecker::default());
        let (mut object, mut buffer) =
            (folder.create(&name.to_string())?, vec![0; COPY_BUFFER_BYTES]);
        loop {
            let read = reader.read(&mut buffer);
            // Stopping also makes reads fail, and that is no damage.
            self.store.policy.check_stop()?;
            let bytes = &buffer[..read.map_err(damaged)?];
            if bytes.is_empty() {
                checker.finish(None).map_err(damaged)?;
                return Ok(object.sync()?);
            }
            checker.update(bytes).map_err(damaged)?;
            object.write_all(bytes)?;
        }
    }

    /// Deletes the shard's versions other than the newest complete ones and those that may yet
    /// become complete, and then every object that no remaining version needs.
    ///
    /// Shard 0 also deletes the earlier generations, once its own has enough complete versions.
    pub fn prune(&mut self) -> io::Result<()> {
        let Some((lease, identity)) = &self.lease else { return Ok(()) };
        lease.confirm()?;
        let ShardIdentity { generation, position, .. } = **identity;
        let (prefix, shard) = (self.store.prefix(generation), position.index);
        let damaged = self.store.notes().damaged.clone();
        let mut uploaded = prefix.uploaded_versions()?;
        // The files of each version, or `None` if its marker is damaged.
        let mut versions = BTreeMap::new();
        for version in Vec::from_iter(uploaded.of_shard(shard)) {
            let files = prefix.read_marker(version, shard)?.map(|marker| {
                BTreeSet::from_iter(marker.files.iter().filter_map(|name| FileName::parse(name)))
            });
            // A version that cannot be restored must not take the place of one that can.
            if files.as_ref().is_some_and(|files| !files.is_disjoint(&damaged)) {
                prefix.remove_marker(version, shard)?;
                uploaded.forget(version);
            } else {
                versions.insert(version, files);
            }
        }
        let mut kept = uploaded.complete(position);
        kept.truncate(KEPT_VERSIONS);
        let is_finished = self.last_version.is_some_and(|last| kept.contains(&last));
        if shard == 0 && (kept.len() == KEPT_VERSIONS || is_finished) {
            self.delete_generations_before(generation)?;
        }
        let is_obsolete = |version: &u64, _: &mut _| {
            !kept.contains(version) && kept.first().is_some_and(|newest| version < newest)
        };
        for (version, _) in versions.extract_if(.., is_obsolete) {
            prefix.remove_marker(version, shard)?;
        }
        // A version with a damaged marker may need any object, so all stay until it is obsolete.
        let Some(needed) = versions.into_values().collect::<Option<Vec<_>>>() else {
            return Ok(());
        };
        let folder = prefix.shard_folder(shard);
        let stored = folder.list()?.files;
        let stored = BTreeSet::from_iter(stored.keys().filter_map(|name| FileName::parse(name)));
        // Checkpoints' own files go first, so that none is ever there without its rows.
        for name in stored.iter().rev() {
            if !needed.iter().any(|files| files.contains(name)) {
                folder.remove(&name.to_string())?;
            }
        }
        self.store.notes().damaged.retain(|name| !damaged.contains(name));
        Ok(())
    }

    fn delete_generations_before(&mut self, present: Generation) -> io::Result<()> {
        if present != Generation::FIRST && !self.has_deleted_earlier_generations {
            let mut earlier = Generation::all_in(&self.store.root.list()?);
            earlier.retain(|&generation| generation < present);
            earlier
                .into_iter()
                .try_for_each(|generation| self.store.prefix(generation).delete())?;
            self.has_deleted_earlier_generations = true;
        }
        Ok(())
    }

    pub fn release_lease(self) -> io::Result<()> {
        self.lease.map_or(Ok(()), |(lease, _)| lease.release())
    }
}
