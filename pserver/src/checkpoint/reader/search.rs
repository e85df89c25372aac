//! Finds the shards' folders under a directory on a disk, or under a prefix in an object store.

use std::io;
use std::path::Path;
use std::sync::Arc;

use outrigger_disk::{Files, is_url};

use crate::Error;
use crate::checkpoint::{Directory, is_checkpoint_name};

/// How many levels below a directory to look for shards' folders. A trainer's own pserver has its
/// shards in `SAVE_DIR/local-pserver/shard-*`.
const DEPTH_ON_DISK: usize = 2;
/// A job's prefix has its shards in `PREFIX/shard-*`. Deeper ones are those of other jobs.
const DEPTH_IN_STORE: usize = 1;

/// The shards' folders at `location` or below it, in the order of their names.
pub fn shard_folders(location: &Path) -> Result<Vec<Arc<dyn Files>>, Error> {
    if is_url(location) {
        let prefix = outrigger_disk::open_url_for_reading(location);
        let found = prefix.and_then(|prefix| search(prefix, DEPTH_IN_STORE));
        return found.map_err(Error::disk("list", location));
    }
    search(Arc::new(Directory::unlocked(location)), DEPTH_ON_DISK).map_err(|cause| {
        Error::Invalid(format!("cannot list {location:?}: {cause}; check the path"))
    })
}

fn search(folder: Arc<dyn Files>, depth: usize) -> io::Result<Vec<Arc<dyn Files>>> {
    let listing = folder.list()?;
    if listing.files.keys().any(|name| is_checkpoint_name(name)) {
        return Ok(vec![folder]);
    }
    let mut found = Vec::new();
    for name in listing.folders.iter().filter(|_| depth > 0) {
        match search(folder.subfolder(name), depth - 1) {
            Ok(below) => found.extend(below),
            Err(cause) if is_url(folder.path()) => return Err(cause),
            // A folder on a disk that cannot be listed is either no shard, or will be reported as
            // a missing shard.
            Err(_) => {}
        }
    }
    Ok(found)
}
