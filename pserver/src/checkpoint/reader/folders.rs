//! Finds the shards' folders, opens their files, and sees that together they are one run.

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

/// A trainer's own pserver has its shards in `SAVE_DIR/local-pserver/shard-*`.
const DEPTH: usize = 2;
/// A live job may move on while its folders are opened one by one.
const ATTEMPTS: usize = 5;

type CheckpointsByVersion = BTreeMap<u64, OpenFile>;

pub struct ShardFolder {
    path: PathBuf,
    identity: ShardIdentity,
    /// By version: those not yet found damaged.
    files: CheckpointsByVersion,
    /// A sentence for each damaged file that was met.
    pub damages: Vec<String>,
}

/// Gives the job, and one folder for each of its shards, in order.
pub fn open(directories: &[impl AsRef<Path>]) -> Result<(Job, Vec<ShardFolder>), Error> {
    let mut paths = Vec::new();
    for directory in directories.iter().map(AsRef::as_ref) {
        let found = find(directory, DEPTH).map_err(|cause| {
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
    for _ in 1..ATTEMPTS {
        if newest_in_all(files.iter()).is_none() {
            files.clear();
            files = open_all()?;
        }
    }
    let shards = paths.into_iter().zip(files).map(|(path, files)| ShardFolder::new(path, files));
    let mut shards = shards.collect::<Result<Vec<_>, _>>()?;
    shards.sort_by_key(|shard| shard.identity.position.index);
    Ok((check_whole(&shards)?.clone(), shards))
}

pub fn newest_common(shards: &[ShardFolder]) -> Option<u64> {
    newest_in_all(shards.iter().map(|shard| &shard.files))
}

pub fn nothing_in_common(shards: &[ShardFolder]) -> Error {
    let behind = shards
        .iter()
        .min_by_key(|shard| (shard.damages.is_empty(), shard.files.keys().next_back()));
    Error::Inconsistent(format!(
        "the shards have no intact checkpoint of one step, and {:?} lacks some; \
         restore its files, or copy all folders at one time",
        behind.map_or(Path::new(""), |shard| &shard.path)
    ))
}

impl ShardFolder {
    fn new(path: PathBuf, mut files: CheckpointsByVersion) -> Result<Self, Error> {
        let mut damages = Vec::new();
        while let Some(newest) = files.last_entry() {
            match newest.get().head().map_err(FileError::of(&names::checkpoint(*newest.key()))) {
                Ok(head) => return Ok(Self { path, identity: head.identity, files, damages }),
                Err(file_error) => damages.push(file_error.into_damage(&path)?),
            }
            newest.remove();
        }
        Err(Error::no_intact_checkpoint(&path, &damages))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Reads the head of a version that it has. `None` if that is damaged.
    pub fn take(&mut self, version: u64) -> Result<Option<ShardCheckpoint>, Error> {
        let Some(file) = self.files.remove(&version) else { return Ok(None) };
        self.unless_damaged(ShardCheckpoint::open(&self.path, file, &self.identity, version))
    }

    pub fn unless_damaged<T>(&mut self, outcome: Result<T, FileError>) -> Result<Option<T>, Error> {
        match outcome {
            Ok(intact) => return Ok(Some(intact)),
            Err(file_error) => self.damages.push(file_error.into_damage(&self.path)?),
        }
        Ok(None)
    }
}

/// Whether a directory is a shard's folder, or holds one.
pub fn has_checkpoints(directory: &Path) -> bool {
    find(directory, DEPTH).is_ok_and(|folders| !folders.is_empty())
}

fn find(directory: &Path, depth: usize) -> std::io::Result<Vec<PathBuf>> {
    let mut entries: Vec<_> = fs::read_dir(directory)?.flatten().collect();
    if entries.iter().any(|entry| is_checkpoint_name(&entry.file_name().to_string_lossy())) {
        return Ok(vec![directory.to_owned()]);
    }
    entries.sort_by_key(fs::DirEntry::file_name);
    // What cannot be listed is no shard, or will be named as a missing one.
    let below =
        entries.iter().filter(|_| depth > 0).flat_map(|entry| find(&entry.path(), depth - 1));
    Ok(below.flatten().collect())
}

fn open_files(folder: &Path) -> Result<CheckpointsByVersion, Error> {
    let mut files = CheckpointsByVersion::new();
    for entry in fs::read_dir(folder).map_err(Error::disk("list", folder))?.flatten() {
        let Some(version) = version_of(&entry.file_name().to_string_lossy()) else { continue };
        let path = entry.path();
        match OpenFile::open(&path) {
            Ok(file) => drop(files.insert(version, file)),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) => return Err(Error::disk("open", &path)(cause)),
        }
    }
    Ok(files)
}

fn newest_in_all<'a>(
    mut shards: impl Iterator<Item = &'a CheckpointsByVersion> + Clone,
) -> Option<u64> {
    let versions = shards.next()?.keys().rev();
    versions.copied().find(|version| shards.clone().all(|files| files.contains_key(version)))
}

/// Takes the folders in the order of their places.
fn check_whole(shards: &[ShardFolder]) -> Result<&Job, Error> {
    let refuse = |problem| Err(Error::Invalid(problem));
    let Some(first) = shards.first() else { return refuse("name a directory to read".into()) };
    let ShardIdentity { job, position, run, .. } = &first.identity;
    for (earlier, shard) in shards.iter().zip(&shards[1..]) {
        let (theirs, paths) = (&shard.identity, format!("{:?} and {:?}", earlier.path, shard.path));
        if theirs.run != *run
            || theirs.position != (ShardPosition { index: theirs.position.index, ..*position })
            || theirs.job.tables != job.tables
        {
            return refuse(format!("{paths} are of different runs; name the folders of one"));
        }
        if theirs.position == earlier.identity.position {
            return refuse(format!("{paths} are both {}; name it once", theirs.position));
        }
    }
    let leading = (0..).zip(shards).take_while(|(index, at)| at.identity.position.index == *index);
    let next = ShardPosition { index: leading.count() as u32, ..*position };
    if next.is_valid() {
        return refuse(format!(
            "{next} is missing from the run in {:?}; name every pserver's {SAVE_DIR}",
            first.path
        ));
    }
    Ok(job)
}
