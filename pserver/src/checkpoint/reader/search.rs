//! Finds the shards' folders and their second copies, under a directory on a disk or under a prefix
//! in an object store.

use std::io;
use std::path::Path;
use std::sync::Arc;

use outrigger_disk::{Files, is_url};

use crate::Error;
use crate::checkpoint::Directory;
use crate::checkpoint::names::{copied_shard, is_checkpoint_name};

/// How many levels below a directory to look for shards' folders. A trainer's own pserver has its
/// shards in `SAVE_DIR/local-pserver/shard-*`.
const DEPTH_ON_DISK: usize = 2;
/// A job's prefix has its shards in `PREFIX/shard-*`. Deeper ones are those of other jobs.
const DEPTH_IN_STORE: usize = 1;

/// A folder that holds checkpoints of one shard.
pub struct FoundFolder {
    pub files: Arc<dyn Files>,
    /// Whether this is a second copy inside another shard's folder.
    pub is_copy: bool,
}

/// The folders at `location` or below it, in the order of their names.
pub fn shard_folders(location: &Path) -> Result<Vec<FoundFolder>, Error> {
    if is_url(location) {
        // This error leaves out the URL, which may hold a key by mistake.
        let prefix = outrigger_disk::open_url_for_reading(location)
            .map_err(|cause| Error::Invalid(format!("cannot use the object store: {cause}")))?;
        return search(prefix, DEPTH_IN_STORE, false).map_err(Error::disk("list", location));
    }
    search(Arc::new(Directory::unlocked(location)), DEPTH_ON_DISK, false).map_err(|cause| {
        Error::Invalid(format!("cannot list {location:?}: {cause}; check the path"))
    })
}

fn search(files: Arc<dyn Files>, depth: usize, is_copy: bool) -> io::Result<Vec<FoundFolder>> {
    let listing = files.list()?;
    let has_checkpoints = listing.files.keys().any(|name| is_checkpoint_name(name));
    let mut found =
        Vec::from_iter(has_checkpoints.then(|| FoundFolder { files: files.clone(), is_copy }));
    for name in listing.folders.iter().filter(|_| !is_copy) {
        let below = match copied_shard(name) {
            Some(_) => search(files.subfolder(name), 0, true),
            None if depth > 0 && !has_checkpoints => {
                search(files.subfolder(name), depth - 1, false)
            }
            None => continue,
        };
        match below {
            Ok(below) => found.extend(below),
            Err(cause) if is_url(files.path()) => return Err(cause),
            // A folder on a disk that cannot be listed is either no shard, or will be reported as
            // a missing shard.
            Err(_) => {}
        }
    }
    Ok(found)
}
