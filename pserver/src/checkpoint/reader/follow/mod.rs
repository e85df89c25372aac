//! Follows a running job: loads the weights of each checkpoint that all its shards have.
//!
//! What has been loaded never changes, and needs none of the job's files. The next checkpoint
//! shares its unchanged rows with it, so only the new row files are read.

mod index;
mod segment;
mod shard;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::shard::LoadedShard;
use super::folders::{self, OpenCheckpoint, ShardFolder};
use crate::checkpoint::{names, search};
use crate::placement::Layout;
use crate::store::UpdateNumber;
use crate::wire::{Progress, manifest};
use crate::{Error, Job, Shape};

/// Loads one checkpoint after another of one run. It takes no lock, and changes no folder.
pub struct CheckpointFollower {
    location: PathBuf,
    /// The bytes of sparse weights that may be in memory. The rest go into temporary files.
    memory: usize,
    /// The names of the sparse tables whose rows are not loaded.
    left_out: BTreeSet<String>,
    /// The second copies that stood in for a shard's folder at the last attempt.
    copies_in_use: Vec<PathBuf>,
    newest: Option<Arc<LoadedCheckpoint>>,
}

/// The names of the checkpoints in all of a job's folders at some moment.
#[derive(PartialEq, Eq)]
pub struct CheckpointListing(Vec<PathBuf>);

/// A job's weights at one version. A table is named by its index in [`Job::tables`].
pub struct LoadedCheckpoint {
    job: Job,
    run: u64,
    layout: Layout,
    progress: Progress,
    states: Vec<manifest::RankState>,
    /// The weights of each dense table. The entry of a sparse table is empty.
    dense: Vec<Vec<f32>>,
    shards: Vec<LoadedShard>,
}

impl CheckpointFollower {
    /// `location` is a directory as for [`Checkpoint::newest_in`](crate::Checkpoint::newest_in),
    /// which need not exist yet. Sparse weights beyond `memory` bytes go into temporary files.
    pub fn new(location: &Path, memory: usize) -> Self {
        Self {
            location: location.to_owned(),
            memory,
            left_out: BTreeSet::new(),
            copies_in_use: Vec::new(),
            newest: None,
        }
    }

    /// Loads no rows of the sparse table of this name, so that it takes neither memory nor disk
    /// space. Call this before the first load. Reading a row of that table is then an error.
    pub fn leave_out(&mut self, table: &str) {
        self.left_out.insert(table.to_owned());
    }

    /// Lists the checkpoints, and opens no file. There is nothing new to load for as long as the
    /// listing stays the same.
    pub fn list(&self) -> Result<CheckpointListing, Error> {
        let mut paths = Vec::new();
        for folder in search::shard_folders(&self.location)? {
            let path = folder.files.path();
            let names = folder.files.list().map_err(Error::disk("list", path))?.files.into_keys();
            let checkpoints = names.filter(|name| names::version_of(name).is_some());
            paths.extend(checkpoints.map(|name| path.join(name)));
        }
        Ok(CheckpointListing(paths))
    }

    /// Loads the newest version that every shard holds intact, if that is later than the last one
    /// loaded. It passes over a version without training, which may hold only part of a starting
    /// model. Another run's checkpoints are an error. After any error, the call may be repeated.
    pub fn load_newer(&mut self) -> Result<Option<Arc<LoadedCheckpoint>>, Error> {
        let (job, mut folders) = folders::reopen(&[&self.location], &mut self.copies_in_use)?;
        let run = folders[0].identity().run;
        if self.newest.as_ref().is_some_and(|newest| newest.run != run) {
            return Err(Error::Inconsistent(format!(
                "{:?} now holds another run; start anew to follow that one",
                self.location
            )));
        }
        let loaded_version = self.newest.as_ref().map(|newest| newest.progress.version);
        while let Some(version) = folders::newest_common(&folders)
            && loaded_version.is_none_or(|loaded| version > loaded)
        {
            let Some(opened) = folders::take_all(&mut folders, version)? else { continue };
            let progress = opened[0].0.header.progress;
            if progress.updates == 0 && !progress.is_last {
                break;
            }
            if let Some(loaded) = self.load(&job, &mut folders, opened)? {
                self.newest = Some(Arc::new(loaded));
                return Ok(self.newest.clone());
            }
        }
        match folders.iter().flat_map(|folder| &folder.damages).next() {
            Some(damage) => Err(Error::Inconsistent(damage.clone())),
            None => Ok(None),
        }
    }

    /// Loads every shard's checkpoint of one version. `None` if a file is damaged.
    fn load(
        &self,
        job: &Job,
        folders: &mut [ShardFolder],
        opened: Vec<OpenCheckpoint>,
    ) -> Result<Option<LoadedCheckpoint>, Error> {
        let header = &opened[0].0.header;
        let mut loaded = LoadedCheckpoint {
            job: job.clone(),
            run: header.identity.run,
            layout: header.identity.position.layout(),
            progress: header.progress,
            states: Vec::new(),
            dense: vec![Vec::new(); job.tables.len()],
            shards: Vec::new(),
        };
        let memory = self.memory / folders.len();
        for (index, (folder, shard)) in folders.iter_mut().zip(opened).enumerate() {
            let earlier = self.newest.as_ref().and_then(|newest| newest.shards.get(index));
            let read = folder.check(shard, |(checkpoint, row_files)| {
                let dense = checkpoint.check()?;
                let rows = LoadedShard::load(
                    &checkpoint,
                    &dense,
                    &row_files,
                    earlier,
                    &self.left_out,
                    memory,
                )?;
                Ok((checkpoint, dense, rows))
            })?;
            let Some((checkpoint, dense, rows)) = read else { return Ok(None) };
            for (table, weights) in loaded.dense.iter_mut().enumerate() {
                if let Shape::Dense { .. } = job.tables[table].shape {
                    dense.read(&checkpoint, table, 0, &mut |piece| {
                        weights.extend_from_slice(piece);
                        Ok::<_, Error>(())
                    })?;
                }
            }
            loaded.states.extend(checkpoint.header.states);
            loaded.shards.push(rows);
        }
        Ok(Some(loaded))
    }
}

impl CheckpointListing {
    /// Whether no shard has a checkpoint.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl LoadedCheckpoint {
    /// The job's tables and settings.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// How many of the job's steps ran an optimizer.
    pub fn updates(&self) -> u64 {
        self.progress.updates
    }

    /// Whether this is the job's last version.
    pub fn is_finished(&self) -> bool {
        self.progress.is_last
    }

    /// The state that `rank` pushed for this version, as in [`Resume::state`](crate::Resume::state).
    pub fn state(&self, rank: u32) -> &[u8] {
        self.states.iter().find(|state| state.rank == rank).map_or(&[], |state| &state.bytes[..])
    }

    /// The bytes of row files and of checkpoints' own files that were read to load this version.
    pub fn bytes_read(&self) -> u64 {
        self.shards.iter().map(|shard| shard.bytes_read).sum()
    }

    /// The weights of a dense table. It is empty for any other index.
    pub fn dense(&self, table: usize) -> &[f32] {
        self.dense.get(table).map_or(&[], Vec::as_slice)
    }

    /// The number of rows of a sparse table, with those that have expired and are still stored.
    pub fn stored_rows(&self, table: usize) -> u64 {
        self.shards.iter().filter_map(|shard| shard.index(table)).map(|it| it.len() as u64).sum()
    }

    /// Copies the weights of a key's row into `weights`, which must be as wide as the table.
    /// Returns `false`, and leaves `weights` as it is, if the key has no row or its row has expired.
    pub fn read_row(&self, table: usize, key: u64, weights: &mut [f32]) -> Result<bool, Error> {
        let shard = &self.shards[self.layout.shard_of_key(key)];
        let (index, evict_after) = match (shard.index(table), self.job.tables.get(table)) {
            (Some(index), Some(found)) if found.shape.is_sparse_of_width(weights.len()) => {
                (index, found.evict_after)
            }
            _ => {
                return Err(Error::Invalid(format!(
                    "table {table} has no loaded rows of that width"
                )));
            }
        };
        let now = UpdateNumber::after(self.progress.updates);
        match index.find(key, |prefix| !now.has_expired(prefix, evict_after)) {
            Some(address) => shard.read(address, weights).map(|()| true),
            None => Ok(false),
        }
    }
}

impl Shape {
    fn is_sparse_of_width(self, len: usize) -> bool {
        matches!(self, Self::Sparse { width, .. } if width as usize == len)
    }
}
