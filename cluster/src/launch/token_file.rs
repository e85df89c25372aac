//! Keeps the file with the token that `launch` has made for a job.
//!
//! A node that is started again needs the token of the nodes that still run, so those write the file
//! again if it is lost or damaged. If no node runs, any new token will do.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use outrigger_disk::LockOutcome;
use outrigger_transport::Secret;
use tempfile::NamedTempFile;

use crate::failure::Failure;
use crate::{files, threads};

/// How often a running node compares the file with its token.
const CHECK_PERIOD: Duration = Duration::from_millis(500);
/// How long a node waits for another node that is replacing a damaged file.
const REPLACE_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_PERIOD: Duration = Duration::from_millis(10);

/// A job's token, and the private file that holds it.
#[derive(Clone)]
pub struct TokenFile {
    path: PathBuf,
    token: String,
}

/// Restores a [`TokenFile`] from a thread, until it is dropped.
pub struct TokenKeeper {
    _stop: Sender<()>,
}

impl TokenFile {
    /// Reads the token at `path`, after creating it if it is missing or damaged. All nodes get the
    /// same token.
    pub fn find_or_create(path: &Path) -> io::Result<Self> {
        let start = Instant::now();
        while start.elapsed() < REPLACE_TIMEOUT {
            let draft = draft_beside(path)?;
            // A file server may record another owner than this process's user id.
            let owner = draft.as_file().metadata()?.uid();
            files::publish_new_token(draft, path)?;
            let found = fs::symlink_metadata(path)?;
            if !found.is_file() || found.uid() != owner || found.mode() & 0o077 != 0 {
                return Err(io::Error::other("it is not a file that only this user can read"));
            }
            if let Some(token) = read_token(path)? {
                return Ok(Self { path: path.to_owned(), token });
            }
            if !replace_damaged(path)? {
                thread::sleep(RETRY_PERIOD);
            }
        }
        Err(io::Error::other("it is damaged, and another process keeps it locked"))
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    /// Starts to watch the file. That takes a thread, since the disk may hang.
    pub fn keep(&self) -> Result<TokenKeeper, Failure> {
        let (file, (stop, stopped)) = (self.clone(), mpsc::channel());
        threads::spawn("token", move || {
            let mut has_warned = false;
            while stopped.recv_timeout(CHECK_PERIOD) == Err(RecvTimeoutError::Timeout) {
                if let Err(cause) = file.restore()
                    && !std::mem::replace(&mut has_warned, true)
                {
                    tracing::warn!("cannot keep the job's token in {:?}: {cause}", file.path);
                }
            }
        })?;
        Ok(TokenKeeper { _stop: stop })
    }

    /// Writes the file again, unless it holds the token.
    fn restore(&self) -> io::Result<()> {
        match read_token(&self.path) {
            Ok(Some(found)) if found == self.token => return Ok(()),
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(cause),
            _ => {}
        }
        write_token(&self.path, &self.token)?;
        tracing::warn!("{:?} was gone or damaged; wrote the job's token there again", self.path);
        Ok(())
    }

    /// Removes the file, so that it is not copied along with the finished model.
    pub fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Returns `None` if the file holds something else than a token.
fn read_token(path: &Path) -> io::Result<Option<String>> {
    let mut content = Vec::new();
    File::open(path)?.take(100).read_to_end(&mut content)?;
    let text = str::from_utf8(content.trim_ascii()).ok();
    Ok(text.filter(|token| blake3::Hash::from_hex(token).is_ok()).map(str::to_owned))
}

/// Puts a new token in the place of a damaged one. Returns `false` if another node is doing that.
fn replace_damaged(path: &Path) -> io::Result<bool> {
    let damaged = File::options().write(true).open(path)?;
    if outrigger_disk::try_lock(&damaged)? == LockOutcome::Busy {
        return Ok(false);
    }
    // Another node may have finished before this one got the lock.
    if read_token(path)?.is_none() {
        write_token(path, &Secret::random_token())?;
        tracing::warn!("{path:?} was damaged; made a new token for the job");
    }
    Ok(true)
}

fn write_token(path: &Path, token: &str) -> io::Result<()> {
    let mut draft = draft_beside(path)?;
    writeln!(draft, "{token}")?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(())
}

/// Creates a temporary file that only this user can read, in the folder of `path`.
fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    let parent = path.parent().unwrap_or(Path::new("."));
    outrigger_disk::create_folder(parent)?;
    tempfile::Builder::new().prefix(".token-").tempfile_in(parent)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn nodes_that_find_a_damaged_token_together_agree_on_a_new_one() {
        let folder = tempfile::tempdir().unwrap();
        let (path, barrier) = (folder.path().join("token"), Barrier::new(8));
        let first = TokenFile::find_or_create(&path).unwrap().token;
        fs::write(&path, b"12\xff").unwrap();
        let race = || {
            barrier.wait();
            TokenFile::find_or_create(&path).unwrap().token
        };
        let found = thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(race)).map(|thread| thread.join().unwrap())
        });
        assert!(found.iter().all(|token| *token == found[0] && *token != first));
    }

    #[test]
    fn a_running_node_restores_a_token_that_is_deleted_or_changed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("token");
        let file = TokenFile::find_or_create(&path).unwrap();
        let _keeper = file.keep().unwrap();
        for content in [None, Some("0".repeat(64))] {
            content.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
            let start = Instant::now();
            while read_token(&path).ok().flatten().as_ref() != Some(&file.token) {
                assert!(start.elapsed() < Duration::from_secs(60), "the token was not restored");
                thread::sleep(RETRY_PERIOD);
            }
            assert_eq!(TokenFile::find_or_create(&path).unwrap().token, file.token);
        }
    }
}
