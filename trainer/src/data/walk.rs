//! Lists a folder's files in an order that is the same on every host.

use std::io;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::error::{Error, Result};

/// The files under `root`, each folder's entries in the order of their bytes.
pub(super) fn walk<F: Fn(&Path) -> bool>(
    root: &Path,
    is_passed_over: F,
) -> impl Iterator<Item = Result<PathBuf>> + use<F> {
    let entries = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
    let root = root.to_owned();
    entries
        .filter_entry(move |entry| entry.depth() == 0 || !is_passed_over(entry.path()))
        .filter_map(move |entry| match entry {
            Ok(entry) => entry.file_type().is_file().then(|| Ok(entry.into_path())),
            Err(error) => {
                let path = error.path().unwrap_or(&root).to_owned();
                let is_loop = || io::Error::other("links form a loop");
                Some(Err(Error::unreadable(&path)(error.into_io_error().unwrap_or_else(is_loop))))
            }
        })
}

pub(super) fn is_hidden(path: &Path) -> bool {
    name(path).starts_with(b".") || name(path) == b"__MACOSX"
}

pub(super) fn name(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_encoded_bytes()
}
