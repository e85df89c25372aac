//! Finds the shards' folders, opens their files, and checks that together they are one run.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::file::{OpenFile, ShardCheckpoint};
use crate::checkpoint::format::FileError;
use crate::checkpoint::names::{self, is_checkpoint_name, version_of};
use crate::settings::SAVE_DIR;
use crate::store::ShardIdentity;
use crate::wire::ShardPosition;
use crate::{Error, Job};

/// How many levels below a directory to look for shards' folders. A trainer's own pserver has its
/// shards in `SAVE_DIR/local-pserver/shard-*`.
const SEARCH_DEPTH: usize = 2;
/// How many times to open all folders in search of a common version. A running job may move on to
/// new checkpoints while its folders are opened one by one.
const OPEN_ATTEMPTS: usize = 5;

type CheckpointsByVersion = BTreeMap<u64, OpenFile>;

/// One shard's folder, opened for reading, with all of its checkpoints' own files held open.
pub struct ShardFolder {
    path: PathBuf,
    identity: ShardIdentity,
    /// The checkpoints that have not been taken, or found to be damaged.
    files: CheckpointsByVersion,
    /// A sentence for each damaged file that was met.
    pub damages: Vec<String>,
}

/// Gives the job, and one folder for each of its shards, in order.
pub fn open(directories: &[impl AsRef<Path>]) -> Result<(Job, Vec<ShardFolder>), Error> {
    let mut paths = Vec::new();
    for directory in directories.iter().map(AsRef::as_ref) {
        let found = find(directory, SEARCH_DEPTH).map_err(|cause| {
            Error::Invalid(format!("cannot list {directory:?}: {cause}; check the path"))
        })?;
        if found.is_empty() {
            return Err(Error::Invalid(format!(
                "{directory:?} holds no checkpoints; name each pserver's {SAVE_DIR}"
            )));
        }
        paths.extend(found);
    }
    let open_all = || paths.iter().map(|path| open_files(path)).collect::<Result<Vec<_>, _>>();
    let mut files = open_all()?;
    for _ in 1..OPEN_ATTEMPTS {
        if newest_in_all(files.iter()).is_some() {
            break;
        }
        // Close the old files first, to stay within the limit on open files.
        files.clear();
        files = open_all()?;
    }
    let shards = paths.into_iter().zip(files).map(|(path, files)| ShardFolder::new(path, files));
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
        furthest_behind.map_or(Path::new(""), |shard| &shard.path)
    ))
}

impl ShardFolder {
    /// Learns the shard's identity from its newest checkpoint that has an intact header.
    fn new(path: PathBuf, mut files: CheckpointsByVersion) -> Result<Self, Error> {
        let mut damages = Vec::new();
        while let Some(newest) = files.last_entry() {
            match newest.get().header().map_err(FileError::of(&names::checkpoint(*newest.key()))) {
                Ok(header) => return Ok(Self { path, identity: header.identity, files, damages }),
                Err(file_error) => damages.push(file_error.into_damage(&path)?),
            }
            newest.remove();
        }
        Err(Error::no_intact_checkpoint(&path, &damages))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Takes the checkpoint of `version` out of the folder, and reads its header. `None` if the
    /// checkpoint is damaged or missing.
    pub fn take(&mut self, version: u64) -> Result<Option<ShardCheckpoint>, Error> {
        let Some(file) = self.files.remove(&version) else { return Ok(None) };
        self.record_damage(ShardCheckpoint::open(&self.path, file, &self.identity, version))
    }

    /// If `outcome` is a damaged file, adds that to `damages` and returns `None`. Other errors are
    /// passed on.
    pub fn record_damage<T>(&mut self, outcome: Result<T, FileError>) -> Result<Option<T>, Error> {
        match outcome {
            Ok(intact) => Ok(Some(intact)),
            Err(file_error) => {
                self.damages.push(file_error.into_damage(&self.path)?);
                Ok(None)
            }
        }
    }
}

/// Whether a directory is a shard's folder, or holds one.
pub fn has_checkpoints(directory: &Path) -> bool {
    find(directory, SEARCH_DEPTH).is_ok_and(|folders| !folders.is_empty())
}

/// The shards' folders at `directory`, or up to `depth` levels below it.
fn find(directory: &Path, depth: usize) -> std::io::Result<Vec<PathBuf>> {
    let mut entries: Vec<_> = fs::read_dir(directory)?.flatten().collect();
    if entries.iter().any(|entry| is_checkpoint_name(&entry.file_name().to_string_lossy())) {
        return Ok(vec![directory.to_owned()]);
    }
    if depth == 0 {
        return Ok(Vec::new());
    }
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut folders = Vec::new();
    for entry in entries {
        // An entry that cannot be listed is either no shard, or will be reported as a missing
        // shard.
        if let Ok(below) = find(&entry.path(), depth - 1) {
            folders.extend(below);
        }
    }
    Ok(folders)
}

/// Opens the own file of every checkpoint in a shard's folder.
fn open_files(folder: &Path) -> Result<CheckpointsByVersion, Error> {
    let mut files = CheckpointsByVersion::new();
    for entry in fs::read_dir(folder).map_err(Error::disk("list", folder))?.flatten() {
        let Some(version) = version_of(&entry.file_name().to_string_lossy()) else { continue };
        let path = entry.path();
        match OpenFile::open(&path) {
            Ok(file) => {
                files.insert(version, file);
            }
            // A running job has just deleted the checkpoint.
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) => return Err(Error::disk("open", &path)(cause)),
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
        let paths = format!("{:?} and {:?}", earlier.path, shard.path);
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
            first.path
        ));
    }
    Ok(job)
}
