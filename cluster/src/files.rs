//! File operations that must survive a crash, or a race between processes.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{self, Path};

use outrigger_transport::Secret;
use tempfile::NamedTempFile;

/// Creates a folder and its missing parents, and syncs every folder that gains an entry.
pub fn create_folder(folder: &Path) -> io::Result<()> {
    let folder = path::absolute(folder)?;
    let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
    fs::create_dir_all(&folder)?;
    let mut parents = missing.into_iter().filter_map(Path::parent);
    parents.try_for_each(|parent| File::open(parent)?.sync_all())
}

/// Writes a new token into `draft`, and links the draft at `path` unless a file is there. The first
/// process to link its complete file wins, which is atomic on NFS too.
pub fn publish_new_token(mut draft: NamedTempFile, path: &Path) -> io::Result<()> {
    writeln!(draft, "{}", Secret::random_token())?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}
