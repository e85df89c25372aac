//! The folders that `launch` needs before its children have made them.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{self, Path};

use super::settings::SAVE_DIR;
use crate::failure::Failure;

const LOCK_NAME: &str = "launch.lock";

/// Creates a folder durably. Checkpoints will lie below it, and a pserver syncs only the folders
/// that it makes itself.
pub fn create(folder: &Path) -> io::Result<()> {
    let folder = path::absolute(folder)?;
    let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
    fs::create_dir_all(&folder)?;
    let mut parents = missing.into_iter().filter_map(Path::parent);
    parents.try_for_each(|parent| File::open(parent)?.sync_all())
}

/// Keeps other launches out of a pserver's folder, for as long as the file is open.
pub fn lock(folder: &Path) -> Result<Option<File>, Failure> {
    let created = create(folder).and_then(|()| File::create(folder.join(LOCK_NAME)));
    // The pserver will say what is wrong with a folder that cannot be written or locked.
    let Ok(file) = created else { return Ok(None) };
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Failure::usage(format_args!(
            "{folder:?} is in use by another launch; stop that one, or choose another {SAVE_DIR}"
        ))),
        _ => Ok(Some(file)),
    }
}
