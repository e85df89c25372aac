//! File operations that must survive a crash, or a race between processes.

use std::io::{self, ErrorKind, Write};
use std::path::Path;

use outrigger_transport::Secret;
use tempfile::NamedTempFile;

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
