//! A job's prefix in an object store: whose it is, and which versions it holds of every shard.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, Write};
use std::sync::Arc;

use outrigger_disk::ObjectFolder;

use super::lease::LEASE_NAME;
use super::record::{self, Record};
use crate::checkpoint::names::FileName;
use crate::generation::Generation;
use crate::settings::CHECKPOINT_URL;
use crate::wire::{ShardPosition, StoreMarker, StoreOwner};

const OWNER_NAME: &str = "run";
const SHARD_PREFIX: &str = "shard-";
const MARKER_FOLDER: &str = "uploaded";

/// The objects of one generation of a job.
#[derive(Clone)]
pub struct JobPrefix {
    root: Arc<dyn ObjectFolder>,
    /// The generation's folder.
    folder: Arc<dyn ObjectFolder>,
    markers: Arc<dyn ObjectFolder>,
}

/// For each version, the shards that have uploaded it.
pub struct UploadedVersions(BTreeMap<u64, BTreeSet<u32>>);

impl JobPrefix {
    pub fn new(root: Arc<dyn ObjectFolder>, generation: Generation) -> Self {
        let folder =
            generation.folder_name().map_or(root.clone(), |name| root.object_folder(&name));
        Self { markers: folder.object_folder(MARKER_FOLDER), folder, root }
    }

    pub fn shard_folder(&self, shard: u32) -> Arc<dyn ObjectFolder> {
        self.folder.object_folder(&format!("{SHARD_PREFIX}{shard}"))
    }

    /// Deletes the generation's markers, checkpoints and leases.
    pub fn delete(&self) -> io::Result<()> {
        for (version, shards) in self.uploaded_versions()?.0 {
            shards.into_iter().try_for_each(|shard| self.remove_marker(version, shard))?;
        }
        let folders = self.folder.list()?.folders;
        for shard in folders.iter().filter_map(|it| it.strip_prefix(SHARD_PREFIX)?.parse().ok()) {
            let folder = self.shard_folder(shard);
            let stored = folder.list()?.files;
            let names = BTreeSet::from_iter(stored.keys().filter_map(|it| FileName::parse(it)));
            // Checkpoints' own files go first, so that none is ever there without its rows.
            names.iter().rev().try_for_each(|name| folder.remove(&name.to_string()))?;
            folder.remove(LEASE_NAME)?;
        }
        Ok(())
    }

    /// Whether some job has claimed the prefix.
    pub fn is_claimed(&self) -> io::Result<bool> {
        Ok(self.root.read_tagged(OWNER_NAME)?.is_some())
    }

    /// Makes the prefix that of `run`, and fails if it is another run's.
    ///
    /// If the object that names the owner is missing or damaged, `stored_run` tells whose
    /// checkpoints the prefix holds.
    pub fn claim(
        &self,
        run: u64,
        stored_run: impl Fn() -> io::Result<Option<u64>>,
    ) -> io::Result<()> {
        let read = || record::read::<StoreOwner>(&*self.root, OWNER_NAME);
        let mut found = read()?;
        if found.as_ref().is_none_or(|record| record.message.is_none()) {
            if stored_run()?.is_some_and(|stored| stored != run) {
                return Err(belongs_to_another_job());
            }
            let tag = found.map(|record| record.tag);
            self.root.write_if(OWNER_NAME, &record::encode(&StoreOwner { run }), tag.as_ref())?;
            // Every shard of the job tries this write, and one of them wins.
            found = read()?;
        }
        match found {
            Some(Record { message: Some(owner), .. }) if owner.run == run => Ok(()),
            Some(Record { message: Some(_), .. }) => Err(belongs_to_another_job()),
            _ => Err(io::Error::other("the store did not keep the name of the prefix's owner")),
        }
    }

    pub fn uploaded_versions(&self) -> io::Result<UploadedVersions> {
        let mut versions = BTreeMap::<_, BTreeSet<_>>::new();
        for name in self.markers.list()?.files.keys() {
            if let Some((version, shard)) = parse_marker_name(name) {
                versions.entry(version).or_default().insert(shard);
            }
        }
        Ok(UploadedVersions(versions))
    }

    /// `None` if the marker is damaged or gone.
    pub fn read_marker(&self, version: u64, shard: u32) -> io::Result<Option<StoreMarker>> {
        let record = record::read(&*self.markers, &marker_name(version, shard))?;
        Ok(record.and_then(|record| record.message))
    }

    pub fn write_marker(&self, version: u64, shard: u32, marker: &StoreMarker) -> io::Result<()> {
        let mut object = self.markers.create(&marker_name(version, shard))?;
        object.write_all(&record::encode(marker))?;
        object.sync()
    }

    pub fn remove_marker(&self, version: u64, shard: u32) -> io::Result<()> {
        self.markers.remove(&marker_name(version, shard))
    }
}

impl UploadedVersions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn forget(&mut self, version: u64) {
        self.0.remove(&version);
    }

    /// The versions that every shard has uploaded, newest first. `position` gives their number.
    pub fn complete(&self, position: ShardPosition) -> Vec<u64> {
        let shards = u64::from(position.dense_shards) + u64::from(position.sparse_shards);
        let is_complete = |uploaders: &BTreeSet<u32>| {
            uploaders.iter().filter(|&&shard| u64::from(shard) < shards).count() as u64 == shards
        };
        let complete = self.0.iter().rev().filter(|(_, uploaders)| is_complete(uploaders));
        complete.map(|(&version, _)| version).collect()
    }

    pub fn of_shard(&self, shard: u32) -> impl Iterator<Item = u64> {
        let own = self.0.iter().filter(move |(_, uploaders)| uploaders.contains(&shard));
        own.map(|(&version, _)| version)
    }
}

pub fn belongs_to_another_job() -> io::Error {
    let message = format!(
        "it belongs to another job; give this one another {CHECKPOINT_URL}, or delete that prefix"
    );
    io::Error::new(ErrorKind::InvalidInput, message)
}

fn marker_name(version: u64, shard: u32) -> String {
    format!("{version:012}-{shard}")
}

fn parse_marker_name(name: &str) -> Option<(u64, u32)> {
    let (version, shard) = name.split_once('-')?;
    let (version, shard) = (version.parse().ok()?, shard.parse().ok()?);
    (name == marker_name(version, shard)).then_some((version, shard))
}
