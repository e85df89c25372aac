//! Keeps a second `launch` out of a job's folder.

use std::path::Path;
use std::time::Duration;

use outrigger_disk::{FolderLock, LockError};

use super::settings::SAVE_DIR;
use crate::failure::Failure;

const LOCK_NAME: &str = "launch.lock";

/// Keeps other launches out of a pserver's folder. Waits up to `timeout` for the lock of another
/// host, which may have died.
pub fn lock(folder: &Path, timeout: Duration) -> Result<Option<FolderLock>, Failure> {
    // Checkpoints will lie below the folder, and a pserver syncs only the folders that it makes itself.
    let created = outrigger_disk::create_folder(folder).map_err(LockError::Io);
    match created.and_then(|()| FolderLock::take(&folder.join(LOCK_NAME), timeout)) {
        Ok(lock) => Ok(Some(lock)),
        // The pserver will say what is wrong with a folder that cannot be written or locked.
        Err(LockError::Io(_)) => Ok(None),
        Err(LockError::Busy { other_host: None }) => Err(Failure::usage(format_args!(
            "{folder:?} is in use by another launch; stop that one, or choose another {SAVE_DIR}"
        ))),
        Err(LockError::Busy { other_host: Some(host) }) => Err(Failure::usage(format_args!(
            "{folder:?} is in use by another launch on {host:?}; stop that one or, if its host has \
             died, have the file server release its locks"
        ))),
    }
}
