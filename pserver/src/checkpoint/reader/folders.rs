//! Opens the checkpoints in the shards' folders, and finds the versions that all shards have.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use outrigger_disk::Files;

use super::file::{OpenFile, ShardCheckpoint};
use super::rows::RowFiles;
use super::runs::{self, FoundShard};
use crate::checkpoint::format::FileError;
use crate::checkpoint::names;
use crate::checkpoint::redundant::RedundantFolder;
use crate::store::ShardIdentity;
use crate::{Error, Job};

/// How many times to open all folders in search of a common version. A running job may move on to
/// new checkpoints while its folders are opened one by one.
const OPEN_ATTEMPTS: usize = 5;

/// One shard's folder, opened for reading, with all of its checkpoints' own files held open.
pub struct ShardFolder {
    folder: Arc<RedundantFolder>,
    identity: ShardIdentity,
    /// The checkpoints that have not been taken, each with its own file if that could be opened.
    files: BTreeMap<u64, Option<OpenFile>>,
    /// A sentence for each damaged file that was met and could not be replaced.
    pub damages: Vec<String>,
}

/// A shard's checkpoint with all its files open, before they have been checked.
pub type OpenCheckpoint = (ShardCheckpoint, RowFiles);

/// Gives the job, and one folder for each of its shards, in order.
pub fn open(directories: &[impl AsRef<Path>]) -> Result<(Job, Vec<ShardFolder>), Error> {
    reopen(directories, &mut Vec::new())
}

/// As [`open`], for a caller that comes back. `copies_in_use` remembers the second copies that stand
/// in for a shard's folder, so that each is logged once.
pub fn reopen(
    directories: &[impl AsRef<Path>],
    copies_in_use: &mut Vec<PathBuf>,
) -> Result<(Job, Vec<ShardFolder>), Error> {
    let found = runs::find_shards(directories, copies_in_use)?;
    let mut shards = Vec::from_iter(found.into_iter().map(ShardFolder::new));
    for _ in 0..OPEN_ATTEMPTS {
        shards.iter_mut().try_for_each(ShardFolder::open_files)?;
        if newest_common(&shards).is_some() {
            break;
        }
    }
    Ok((shards[0].identity.job.clone(), shards))
}

/// The newest version of which every shard has a checkpoint.
pub fn newest_common(shards: &[ShardFolder]) -> Option<u64> {
    let versions = shards.first()?.files.keys().rev();
    versions.copied().find(|version| shards.iter().all(|shard| shard.files.contains_key(version)))
}

/// Opens all files of every shard's checkpoint of `version`. That comes before any is read, since a
/// live job will delete them. `None` if a file is damaged beyond repair.
pub fn take_all(
    shards: &mut [ShardFolder],
    version: u64,
) -> Result<Option<Vec<OpenCheckpoint>>, Error> {
    shards.iter_mut().map(|shard| shard.take(version)).collect()
}

/// The error for shards that have no version in common. It names a shard with damaged files, or
/// else the shard that is furthest behind.
pub fn nothing_in_common(shards: &[ShardFolder]) -> Error {
    let furthest_behind = shards
        .iter()
        .min_by_key(|shard| (shard.damages.is_empty(), shard.files.keys().next_back()));
    Error::Inconsistent(format!(
        "the shards have no intact checkpoint of one step, and {:?} lacks some; \
         restore its files, or copy all folders at one time",
        furthest_behind.map_or(Path::new(""), ShardFolder::path)
    ))
}

impl ShardFolder {
    fn new(FoundShard { identity, folder, .. }: FoundShard) -> Self {
        Self { folder: Arc::new(folder), identity, files: BTreeMap::new(), damages: Vec::new() }
    }

    /// Opens the own file of every checkpoint.
    fn open_files(&mut self) -> Result<(), Error> {
        // Close the old files first, to stay within the limit on open files.
        self.files.clear();
        for version in self.folder.versions()? {
            // A failure is met again, and dealt with, if the checkpoint is needed.
            let file = OpenFile::open(&*self.folder, &names::checkpoint(version));
            self.files.insert(version, file.ok());
        }
        Ok(())
    }

    pub fn identity(&self) -> &ShardIdentity {
        &self.identity
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Takes the checkpoint of `version` out of the folder, and opens its files. `None` if one of
    /// them is damaged beyond repair.
    pub fn take(&mut self, version: u64) -> Result<Option<OpenCheckpoint>, Error> {
        let mut file = self.files.remove(&version).flatten();
        self.record_damage(self.folder.repairing(|| self.open_checkpoint(version, file.take())))
    }

    /// Runs `check` on a checkpoint, and again after each damaged file has been replaced. `None` if
    /// a file is damaged beyond repair.
    pub fn check<T>(
        &mut self,
        checkpoint: OpenCheckpoint,
        check: impl Fn(OpenCheckpoint) -> Result<T, FileError>,
    ) -> Result<Option<T>, Error> {
        let (version, mut first) = (checkpoint.0.header.progress.version, Some(checkpoint));
        self.record_damage(self.folder.repairing(|| {
            check(first.take().map_or_else(|| self.open_checkpoint(version, None), Ok)?)
        }))
    }

    fn open_checkpoint(
        &self,
        version: u64,
        file: Option<OpenFile>,
    ) -> Result<OpenCheckpoint, FileError> {
        let name = &names::checkpoint(version);
        let file = file.map_or_else(|| OpenFile::open(&*self.folder, name), Ok);
        let file = file.map_err(FileError::of(name))?;
        let checkpoint = ShardCheckpoint::open(self.folder.clone(), file, &self.identity, version)?;
        let row_files = RowFiles::open(&checkpoint)?;
        Ok((checkpoint, row_files))
    }

    /// If `outcome` is a damaged file, adds that to `damages` and returns `None`. Other errors are
    /// passed on.
    fn record_damage<T>(&mut self, outcome: Result<T, FileError>) -> Result<Option<T>, Error> {
        match outcome {
            Ok(intact) => Ok(Some(intact)),
            Err(file_error) => {
                self.damages.push(file_error.into_damage(self.path())?);
                Ok(None)
            }
        }
    }
}
