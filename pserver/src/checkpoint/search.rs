//! Finds the shards' folders and their second copies, under a directory on a disk or under a prefix
//! in an object store.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use outrigger_disk::{Files, is_url};

use crate::Error;
use crate::checkpoint::Directory;
use crate::checkpoint::names::{FileName, copied_shard, is_checkpoint_name};
use crate::generation::Generation;

/// How many levels below a directory to look for shards' folders. A trainer's own pserver has its
/// shards in `SAVE_DIR/local-pserver/shard-*`.
const DEPTH_ON_DISK: usize = 2;
/// A job's prefix has its shards in `PREFIX/shard-*`. Deeper ones are those of other jobs.
const DEPTH_IN_STORE: usize = 1;

/// A folder that holds checkpoints of one shard.
#[derive(Clone)]
pub struct FoundFolder {
    pub files: Arc<dyn Files>,
    /// Whether this is a second copy inside another shard's folder.
    pub is_copy: bool,
    /// The generation that the folder's path names.
    pub generation: Generation,
}

/// The folders at `location` or below it, in the order of their names.
pub fn shard_folders(location: &Path) -> Result<Vec<FoundFolder>, Error> {
    if is_url(location) {
        // This error leaves out the URL, which may hold a key by mistake.
        let prefix = outrigger_disk::open_url_for_reading(location)
            .map_err(|cause| Error::Invalid(format!("cannot use the object store: {cause}")))?;
        return in_store(prefix).map_err(Error::disk("list", location));
    }
    search(FoundFolder::first(Arc::new(Directory::unlocked(location))), DEPTH_ON_DISK).map_err(
        |cause| Error::Invalid(format!("cannot list {location:?}: {cause}; check the path")),
    )
}

/// The save directories that `launch` and an embedded pserver have made in a job's directory.
pub fn pserver_dirs(job_dir: &Path) -> Vec<PathBuf> {
    let is_pserver_dir = |name: &str| {
        let number = name.strip_prefix("pserver-");
        name == "local-pserver" || number.is_some_and(|number| number.parse::<u32>().is_ok())
    };
    let entries = fs::read_dir(job_dir).into_iter().flatten().flatten();
    let found = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_pserver_dir));
    found.map(|entry| entry.path()).collect()
}

/// The folders of checkpoints in one shard's folder: of each generation its own, and its copies.
pub fn in_shard_folder(files: Arc<dyn Files>) -> io::Result<Vec<FoundFolder>> {
    search(FoundFolder::first(files), 0)
}

/// The folders of checkpoints under a job's prefix in an object store.
pub fn in_store(prefix: Arc<dyn Files>) -> io::Result<Vec<FoundFolder>> {
    search(FoundFolder::first(prefix), DEPTH_IN_STORE)
}

impl FoundFolder {
    fn first(files: Arc<dyn Files>) -> Self {
        Self { files, is_copy: false, generation: Generation::FIRST }
    }
}

/// Gives `folder` itself if it has checkpoints, and then the folders below it.
fn search(folder: FoundFolder, depth: usize) -> io::Result<Vec<FoundFolder>> {
    let listing = folder.files.list()?;
    // Parity may be all that is left of a folder's only checkpoint.
    let is_parity = |name| matches!(FileName::parse(name), Some(FileName::Parity { .. }));
    let has_checkpoints = listing.files.keys().any(|it| is_checkpoint_name(it) || is_parity(it));
    let mut found = Vec::from_iter(has_checkpoints.then(|| folder.clone()));
    for name in listing.folders.iter().filter(|_| !folder.is_copy) {
        let subfolder = FoundFolder { files: folder.files.subfolder(name), ..folder };
        let generation = Generation::of_folder(name);
        let below = match generation.filter(|_| folder.generation == Generation::FIRST) {
            Some(generation) => search(FoundFolder { generation, ..subfolder }, depth),
            None if copied_shard(name).is_some() => {
                search(FoundFolder { is_copy: true, ..subfolder }, 0)
            }
            None if depth > 0 && !has_checkpoints => search(subfolder, depth - 1),
            None => continue,
        };
        match below {
            Ok(below) => found.extend(below),
            Err(cause) if is_url(folder.files.path()) => return Err(cause),
            // A folder on a disk that cannot be listed is either no shard, or will be reported as
            // a missing shard.
            Err(_) => {}
        }
    }
    Ok(found)
}
