//! Keeps a second `launch` out of a job's folder.

use std::fs::{File, TryLockError};
use std::path::Path;

use super::settings::SAVE_DIR;
use crate::failure::Failure;
use crate::files;

const LOCK_NAME: &str = "launch.lock";

/// Keeps other launches out of a pserver's folder, for as long as the file is open.
pub fn lock(folder: &Path) -> Result<Option<File>, Failure> {
    // Checkpoints will lie below the folder, and a pserver syncs only the folders that it makes itself.
    let created = files::create_folder(folder).and_then(|()| File::create(folder.join(LOCK_NAME)));
    // The pserver will say what is wrong with a folder that cannot be written or locked.
    let Ok(file) = created else { return Ok(None) };
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Failure::usage(format_args!(
            "{folder:?} is in use by another launch; stop that one, or choose another {SAVE_DIR}"
        ))),
        _ => Ok(Some(file)),
    }
}
