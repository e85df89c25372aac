//! Opens the files in the shards' folders, and checks that together they are one run.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use outrigger_disk::Files;

use super::file::{OpenFile, ShardCheckpoint};
use super::search;
use crate::checkpoint::format::FileError;
use crate::checkpoint::names::{self, version_of};
use crate::settings::SAVE_DIR;
use crate::store::ShardIdentity;
use crate::wire::ShardPosition;
use crate::{Error, Job};

/// How many times to open all folders in search of a common version. A running job may move on to
/// new checkpoints while its folders are opened one by one.
const OPEN_ATTEMPTS: usize = 5;

type CheckpointsByVersion = BTreeMap<u64, OpenFile>;

/// One shard's folder, opened for reading, with all of its checkpoints' own files held open.
pub struct ShardFolder {
    folder: Arc<dyn Files>,
    identity: ShardIdentity,
    /// The checkpoints that have not been taken, or found to be damaged.
    files: CheckpointsByVersion,
    /// A sentence for each damaged file that was met.
    pub damages: Vec<String>,
}

/// Gives the job, and one folder for each of its shards, in order.
pub fn open(directories: &[impl AsRef<Path>]) -> Result<(Job, Vec<ShardFolder>), Error> {
    let mut folders = Vec::new();
    for directory in directories.iter().map(AsRef::as_ref) {
        let found = search::shard_folders(directory)?;
        if found.is_empty() {
            return Err(Error::Invalid(format!(
                "{directory:?} holds no checkpoints; name each pserver's {SAVE_DIR}"
            )));
        }
        folders.extend(found);
    }
    let open_all =
        || folders.iter().map(|folder| open_files(&**folder)).collect::<Result<Vec<_>, _>>();
    let mut files = open_all()?;
    for _ in 1..OPEN_ATTEMPTS {
        if newest_in_all(files.iter()).is_some() {
            break;
        }
        // Close the old files first, to stay within the limit on open files.
        files.clear();
        files = open_all()?;
    }
    let shards =
        folders.into_iter().zip(files).map(|(folder, files)| ShardFolder::new(folder, files));
    let mut shards = shards.collect::<Result<Vec<_>, _>>()?;
    shards.sort_by_key(|shard| shard.identity.position.index);
    Ok((check_one_complete_run(&shards)?.clone(), shards))
}

/// The newest version of which every shard has a checkpoint.
pub fn newest_common(shards: &[ShardFolder]) -> Option<u64> {
    newest_in_all(shards.iter().map(|shard| &shard.files))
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
    /// Learns the shard's identity from its newest checkpoint that has an intact header.
    fn new(folder: Arc<dyn Files>, mut files: CheckpointsByVersion) -> Result<Self, Error> {
        let mut damages = Vec::new();
        while let Some(newest) = files.last_entry() {
            match newest.get().header().map_err(FileError::of(&names::checkpoint(*newest.key()))) {
                Ok(header) => {
                    return Ok(Self { folder, identity: header.identity, files, damages });
                }
                Err(file_error) => damages.push(file_error.into_damage(folder.path())?),
            }
            newest.remove();
        }
        Err(Error::no_intact_checkpoint(folder.path(), &damages))
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Takes the checkpoint of `version` out of the folder, and reads its header. `None` if the
    /// checkpoint is damaged or missing.
    pub fn take(&mut self, version: u64) -> Result<Option<ShardCheckpoint>, Error> {
        let Some(file) = self.files.remove(&version) else { return Ok(None) };
        self.record_damage(ShardCheckpoint::open(
            self.folder.clone(),
            file,
            &self.identity,
            version,
        ))
    }

    /// If `outcome` is a damaged file, adds that to `damages` and returns `None`. Other errors are
    /// passed on.
    pub fn record_damage<T>(&mut self, outcome: Result<T, FileError>) -> Result<Option<T>, Error> {
        match outcome {
            Ok(intact) => Ok(Some(intact)),
            Err(file_error) => {
                self.damages.push(file_error.into_damage(self.path())?);
                Ok(None)
            }
        }
    }
}

/// Opens the own file of every checkpoint in a shard's folder.
fn open_files(folder: &dyn Files) -> Result<CheckpointsByVersion, Error> {
    let mut files = CheckpointsByVersion::new();
    for name in folder.list().map_err(Error::disk("list", folder.path()))?.files.keys() {
        let Some(version) = version_of(name) else { continue };
        match OpenFile::open(folder, name) {
            Ok(file) => {
                files.insert(version, file);
            }
            // A running job has just deleted the checkpoint.
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) => return Err(Error::disk("open", &folder.path().join(name))(cause)),
        }
    }
    Ok(files)
}

/// The newest version that is in every one of the maps.
fn newest_in_all<'a>(
    mut shards: impl Iterator<Item = &'a CheckpointsByVersion> + Clone,
) -> Option<u64> {
    let versions = shards.next()?.keys().rev();
    versions.copied().find(|version| shards.clone().all(|files| files.contains_key(version)))
}

/// Checks that the folders, which are sorted by shard index, hold each shard of one run exactly
/// once. Returns the run's job.
fn check_one_complete_run(shards: &[ShardFolder]) -> Result<&Job, Error> {
    let refuse = |problem| Err(Error::Invalid(problem));
    let Some(first) = shards.first() else { return refuse("name a directory to read".into()) };
    let ShardIdentity { job, position, run, .. } = &first.identity;
    for (earlier, shard) in shards.iter().zip(&shards[1..]) {
        let identity = &shard.identity;
        let paths = format!("{:?} and {:?}", earlier.path(), shard.path());
        if identity.run != *run
            || identity.position != (ShardPosition { index: identity.position.index, ..*position })
            || identity.job.tables != job.tables
        {
            return refuse(format!("{paths} are of different runs; name the folders of one"));
        }
        if identity.position == earlier.identity.position {
            return refuse(format!("{paths} are both {}; name it once", identity.position));
        }
    }
    let shards_before_gap =
        (0..).zip(shards).take_while(|(index, shard)| shard.identity.position.index == *index);
    let first_missing = ShardPosition { index: shards_before_gap.count() as u32, ..*position };
    if first_missing.is_valid() {
        return refuse(format!(
            "{first_missing} is missing from the run in {:?}; name every pserver's {SAVE_DIR}",
            first.path()
        ));
    }
    Ok(job)
}
