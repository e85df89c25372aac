//! Lists a folder's files in an order that is the same on every host, and tells when they changed.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::error::{Error, Result};

/// When a file was last written, renamed or linked, by its file system's clock. The fields are the
/// seconds and the nanoseconds of the ctime, and jobs store them as a pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ChangeTime(i64, i64);

impl ChangeTime {
    pub(super) fn of(metadata: &Metadata) -> Self {
        Self(metadata.ctime(), metadata.ctime_nsec())
    }
}

/// The files under `root`, each folder's entries in the order of their bytes.
pub(super) fn walk<F: Fn(&Path) -> bool>(
    root: &Path,
    is_skipped: F,
) -> impl Iterator<Item = Result<PathBuf>> + use<F> {
    let entries = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
    let root = root.to_owned();
    entries.filter_entry(move |entry| entry.depth() == 0 || !is_skipped(entry.path())).filter_map(
        move |entry| match entry {
            Ok(entry) => entry.file_type().is_file().then(|| Ok(entry.into_path())),
            Err(error) => {
                let path = error.path().unwrap_or(&root).to_owned();
                let loop_error = || io::Error::other("links form a loop");
                Some(Err(Error::unreadable(&path)(
                    error.into_io_error().unwrap_or_else(loop_error),
                )))
            }
        },
    )
}

pub(super) fn is_hidden(path: &Path) -> bool {
    name(path).starts_with(b".") || name(path) == b"__MACOSX"
}

pub(super) fn name(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_encoded_bytes()
}
