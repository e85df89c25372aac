//! A rank's own folder under the save directory. Files appear in it whole or not at all.
//!
//! A job can do without any of these files, so a damaged one counts as missing.
//!
//! The folder is not locked: a frozen trainer must not keep its replacement out.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use outrigger_disk::LockOutcome;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use crate::error::{Error, Location, Result};
use crate::json::{seal, unseal};

/// The prefix of a draft, which is a temporary file that is renamed once it is complete.
const DRAFT_PREFIX: &str = "draft-";
/// The prefix of a draft that lies in one of the user's folders.
const OUTPUT_DRAFT_PREFIX: &str = ".outrigger-draft-";
/// How often a file is written at most, if its draft is lost or damaged each time.
const MAX_WRITE_ATTEMPTS: u32 = 3;

/// The folder `trainer-N`, which has the settings and the result of worker N, and the data cache of
/// rank N.
#[derive(Clone)]
pub(crate) struct Folder {
    path: PathBuf,
}

impl Folder {
    /// Makes the folder if need be, and clears out the drafts that a killed trainer left.
    pub fn open(save_dir: &Path, rank: u32) -> Result<Self> {
        let path = save_dir.join(format!("trainer-{rank}"));
        outrigger_disk::create_folder(&path).map_err(Error::storage(&path))?;
        clear_drafts(&path, DRAFT_PREFIX)?;
        Ok(Self { path })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Creates a draft: a temporary file that disappears unless it is given to [`publish`].
    pub fn draft(&self) -> Result<NamedTempFile> {
        if !self.path.exists() {
            tracing::warn!("{} has vanished; making it again", Location::file(&self.path));
            outrigger_disk::create_folder(&self.path).map_err(Error::storage(&self.path))?;
        }
        draft_in(&self.path, DRAFT_PREFIX)
    }

    /// Stores `content` atomically in the file `name`, with a checksum.
    pub fn write_json(&self, name: &str, content: &impl Serialize) -> Result<()> {
        let path = self.path.join(name);
        write_until_intact(|| {
            let mut draft = self.draft()?;
            draft
                .write_all(&seal(content))
                .and_then(|()| publish(draft, &path))
                .map_err(Error::storage(&path))
        })
    }

    /// Whether the file `name` is there, intact or not.
    pub fn has(&self, name: &str) -> bool {
        self.path.join(name).exists()
    }

    /// Returns what [`Self::write_json`] stored under `name`, or `None` if the file is missing or
    /// damaged.
    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.path.join(name);
        match fs::read(&path) {
            Ok(bytes) => {
                let content = unseal(&bytes);
                if content.is_none() {
                    tracing::warn!("{} is damaged; going on without it", Location::file(&path));
                }
                Ok(content)
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::Storage { path, cause }),
        }
    }
}

/// Calls `write`, and calls it again if its draft vanished or was damaged before it got its name.
pub(crate) fn write_until_intact<T>(mut write: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..MAX_WRITE_ATTEMPTS {
        match write() {
            Err(Error::Storage { path, cause })
                if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) =>
            {
                let path = Location::file(&path);
                tracing::warn!("{path} was lost while it was written: {cause}; writing it again");
            }
            outcome => return outcome,
        }
    }
    write()
}

/// Replaces the user's output file atomically: `write_content` writes a draft beside `path`, and
/// the draft is then renamed to `path`.
pub(crate) fn replace<T>(path: &Path, write_content: impl FnOnce(&File) -> Result<T>) -> Result<T> {
    // Follow links first: a rename would replace the link itself, or a device.
    let target = &path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let write = || {
        if target.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
            let cause = io::Error::new(io::ErrorKind::AlreadyExists, "it is not a plain file");
            return Err(Error::storage(target)(cause));
        }
        let directory = parent_of(target);
        clear_drafts(directory, OUTPUT_DRAFT_PREFIX)?;
        let draft = draft_in(directory, OUTPUT_DRAFT_PREFIX)?;
        let result = write_content(draft.as_file())?;
        publish(draft, target).map_err(Error::storage(target))?;
        Ok(result)
    };
    write().map_err(|error| match error {
        Error::Storage { cause, .. } => Error::Unwritable { path: path.to_owned(), cause },
        other => other,
    })
}

/// Creates a draft in the folder of the user's output file `path`.
pub(crate) fn draft_beside(path: &Path) -> Result<NamedTempFile> {
    draft_in(parent_of(path), OUTPUT_DRAFT_PREFIX)
}

/// Creates a draft, and locks it so that [`clear_drafts`] in another process leaves it alone.
fn draft_in(directory: &Path, prefix: &str) -> Result<NamedTempFile> {
    let draft = tempfile::Builder::new()
        .prefix(prefix)
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(directory)
        .map_err(Error::storage(directory))?;
    outrigger_disk::try_lock(draft.as_file()).map_err(Error::storage(directory))?;
    Ok(draft)
}

/// Removes the drafts of processes that were killed. A live process holds a lock on each of its
/// drafts. On a file system without locks, all drafts stay.
fn clear_drafts(directory: &Path, prefix: &str) -> Result<()> {
    let lock = |path| outrigger_disk::try_lock(&File::options().write(true).open(path)?);
    for entry in fs::read_dir(directory).map_err(Error::storage(directory))?.flatten() {
        let is_draft = entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes());
        if is_draft && matches!(lock(entry.path()), Ok(LockOutcome::Taken)) {
            remove(&entry.path());
        }
    }
    Ok(())
}

/// Returns the folder that `path` lies in, which is `.` for a bare file name.
pub(crate) fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Gives a draft its final name, durably: fsync, rename, fsync of the directory.
pub(crate) fn publish(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    outrigger_disk::sync_folder(parent_of(path))
}

/// Removes a file that is no longer needed. A failure is only a warning, so that training goes on.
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

    #[test]
    fn a_file_whose_folder_vanishes_during_the_write_is_written_again_but_not_for_ever() {
        let save_dir = tempfile::tempdir().unwrap();
        let folder = Folder::open(save_dir.path(), 0).unwrap();
        let path = folder.path().join("file");
        for (losses, is_written) in [(3, false), (2, true)] {
            let mut attempts = 0;
            let outcome = write_until_intact(|| {
                let draft = folder.draft()?;
                attempts += 1;
                if attempts <= losses {
                    fs::remove_dir_all(folder.path()).unwrap();
                }
                publish(draft, &path).map_err(Error::storage(&path))
            });
            assert_eq!((attempts, outcome.is_ok(), path.exists()), (3, is_written, is_written));
        }
    }
}
