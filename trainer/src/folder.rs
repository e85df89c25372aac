//! A rank's own folder under the save directory. Files appear in it whole or not at all.
//!
//! The folder is not locked: a frozen trainer must not keep its replacement out.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use crate::error::{Error, Location, Result};
use crate::json::{seal, unseal};

const DRAFT_PREFIX: &str = "draft-";
/// For a draft in a folder of the user's.
const OUTPUT_DRAFT_PREFIX: &str = ".outrigger-draft-";

pub(crate) struct Folder {
    path: PathBuf,
}

impl Folder {
    /// Makes the folder if need be, and clears out the drafts that a killed trainer left.
    pub fn open(save_dir: &Path, rank: u32) -> Result<Self> {
        let path = save_dir.join(format!("trainer-{rank}"));
        fs::create_dir_all(&path).map_err(Error::storage(&path))?;
        clear_drafts(&path, DRAFT_PREFIX)?;
        Ok(Self { path })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A new file that disappears unless it is given to [`publish`].
    pub fn draft(&self) -> Result<NamedTempFile> {
        draft_in(&self.path, DRAFT_PREFIX)
    }

    pub fn write_json(&self, name: &str, content: &impl Serialize) -> Result<()> {
        let path = self.path.join(name);
        let mut draft = self.draft()?;
        draft
            .write_all(&seal(content))
            .and_then(|()| publish(draft, &path))
            .map_err(Error::storage(&path))
    }

    /// What [`Self::write_json`] stored under `name`, or `None` if there is no such file.
    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.path.join(name);
        match fs::read(&path) {
            Ok(bytes) => unseal(&bytes).map(Some).ok_or_else(|| {
                Location::file(&path)
                    .refuse("the file is damaged; remove it and run the same command again")
            }),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::Storage { path, cause }),
        }
    }
}

/// Fills a draft beside the user's output file, and puts it in that file's place.
pub(crate) fn replace<T>(path: &Path, fill: impl FnOnce(&File) -> Result<T>) -> Result<T> {
    // A rename would put the draft in the place of a link or a device.
    let target = &path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let write = || {
        if target.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            let cause = io::Error::new(io::ErrorKind::AlreadyExists, "it is not a plain file");
            return Err(Error::storage(target)(cause));
        }
        let directory = parent_of(target);
        clear_drafts(directory, OUTPUT_DRAFT_PREFIX)?;
        let draft = draft_in(directory, OUTPUT_DRAFT_PREFIX)?;
        let filled = fill(draft.as_file())?;
        publish(draft, target).map(|()| filled).map_err(Error::storage(target))
    };
    write().map_err(|error| match error {
        Error::Storage { cause, .. } => Error::Unwritable { path: path.to_owned(), cause },
        other => other,
    })
}

fn draft_in(directory: &Path, prefix: &str) -> Result<NamedTempFile> {
    tempfile::Builder::new()
        .prefix(prefix)
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(directory)
        .and_then(|draft| draft.as_file().lock().map(|()| draft))
        .map_err(Error::storage(directory))
}

/// Removes the drafts of processes that were killed. A live one holds the lock of each of its own.
fn clear_drafts(directory: &Path, prefix: &str) -> Result<()> {
    for entry in fs::read_dir(directory).map_err(Error::storage(directory))?.flatten() {
        let is_draft = entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes());
        if is_draft && File::open(entry.path()).is_ok_and(|draft| draft.try_lock().is_ok()) {
            remove(&entry.path());
        }
    }
    Ok(())
}

pub(crate) fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Gives a draft its final name, durably: fsync, rename, fsync of the directory.
pub(crate) fn publish(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    File::open(parent_of(path))?.sync_all()
}

/// Removes a file that is of no more use. Failing to is no reason to stop training.
pub(crate) fn remove(path: &Path) {
    if let Err(cause) = fs::remove_file(path)
        && cause.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!("cannot remove {}: {cause}", Location::file(path));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opening_clears_the_drafts_of_a_killed_trainer_and_not_of_a_live_one() {
        let save_dir = tempfile::tempdir().unwrap();
        let folder = Folder::open(save_dir.path(), 3).unwrap();
        let (_, draft) = folder.draft().unwrap().keep().unwrap();
        folder.write_json("kept.json", &7).unwrap();
        let live = folder.draft().unwrap();

        let folder = Folder::open(save_dir.path(), 3).unwrap();
        assert!(!draft.exists() && live.path().exists());
        assert_eq!(folder.read_json("kept.json").unwrap(), Some(7));
    }
}
