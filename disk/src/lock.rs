//! Locks on files, and the lock that keeps a second process out of a folder.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{process, thread};

use rustix::io::Errno;

/// How often the lock of another host is tried again.
const RETRY_PERIOD: Duration = Duration::from_millis(200);
/// How often, and for how long, a lock is tried again while others only test it.
const TEST_RETRY_PERIOD: Duration = Duration::from_millis(2);
const LONGEST_TEST: Duration = Duration::from_secs(5);
/// The most bytes of a lock file that are read.
const MAX_HOLDER_LEN: usize = 128;

/// The result of an attempt to lock a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockOutcome {
    /// The file is locked until it is closed.
    Taken,
    /// Another process holds the lock.
    Busy,
    /// The file system has no locks, as Lustre without its `flock` option, or NFS without its lock
    /// daemon.
    Unsupported,
}

/// Tries to lock a file exclusively. NFS allows that only if the file is open for writing.
pub fn try_lock(file: &File) -> io::Result<LockOutcome> {
    match file.try_lock() {
        Ok(()) => Ok(LockOutcome::Taken),
        Err(TryLockError::WouldBlock) => Ok(LockOutcome::Busy),
        Err(TryLockError::Error(error)) => match Errno::from_io_error(&error) {
            Some(Errno::NOSYS | Errno::OPNOTSUPP | Errno::NOLCK) => Ok(LockOutcome::Unsupported),
            _ => Err(error),
        },
    }
}

/// Keeps other processes out of a folder until it is dropped, or until this process ends.
#[derive(Debug)]
pub struct FolderLock {
    _file: File,
}

/// Why a [`FolderLock`] was not taken.
#[derive(Debug)]
pub enum LockError {
    /// Another process holds the lock.
    Busy {
        /// The host of that process, unless it is this host.
        other_host: Option<String>,
    },
    /// The lock file cannot be opened, locked or written.
    Io(io::Error),
}

impl FolderLock {
    /// Locks the file at `path`, and writes this host's name and this process's id into it.
    ///
    /// A process on this host that holds the lock is alive, so that fails at once. A network file
    /// system keeps the locks of a dead host for minutes, so another host's lock is waited for, up to
    /// `timeout`. On a file system without locks, this warns and succeeds.
    pub fn take(path: &Path, timeout: Duration) -> Result<Self, LockError> {
        let own_host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let (start, mut has_warned) = (Instant::now(), false);
        loop {
            // NFS shows another host's writes only to a file that is opened anew.
            let file = OpenOptions::new()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(path)?;
            match try_lock(&file)? {
                LockOutcome::Taken => {
                    file.set_len(0)?;
                    // A full disk only leaves the holder unnamed, and is reported by the next write.
                    let holder = format!("{own_host} {}\n", process::id());
                    let _ = file.write_all_at(holder.as_bytes(), 0).and_then(|()| file.sync_data());
                    return Ok(Self { _file: file });
                }
                LockOutcome::Unsupported => {
                    tracing::warn!(
                        "the file system of {path:?} has no locks, so nothing keeps a second job out of that folder"
                    );
                    return Ok(Self { _file: file });
                }
                // Only a test by `is_held` has the file, and that takes a moment.
                LockOutcome::Busy
                    if start.elapsed() < LONGEST_TEST && file.try_lock_shared().is_ok() =>
                {
                    drop(file);
                    thread::sleep(TEST_RETRY_PERIOD);
                    continue;
                }
                LockOutcome::Busy => {}
            }
            let other_host = holding_host(&file).filter(|host| *host != own_host);
            let Some(host) = other_host.as_ref().filter(|_| start.elapsed() < timeout) else {
                return Err(LockError::Busy { other_host });
            };
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    "{path:?} is locked by the host {host:?}; waiting up to {timeout:?}, since a dead host's lock lasts for a while"
                );
            }
            thread::sleep(RETRY_PERIOD);
        }
    }

    /// Whether some process holds the lock at `path`. The test makes no `take` fail.
    pub fn is_held(path: &Path) -> bool {
        File::open(path)
            .is_ok_and(|it| matches!(it.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}

/// The host that a lock file names, if it names one.
fn holding_host(file: &File) -> Option<String> {
    let mut bytes = [0; MAX_HOLDER_LEN];
    let len = file.read_at(&mut bytes, 0).ok()?;
    let (host, _process) = str::from_utf8(&bytes[..len]).ok()?.rsplit_once(' ')?;
    Some(host.to_owned())
}

impl From<io::Error> for LockError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const LONG: Duration = Duration::from_secs(600);

    #[test]
    fn a_lock_of_this_host_or_of_an_unnamed_one_is_refused_at_once() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lock");
        let _held = FolderLock::take(&path, LONG).unwrap();
        assert!(fs::read_to_string(&path).unwrap().ends_with(&format!(" {}\n", process::id())));
        for _ in 0..2 {
            let refused = FolderLock::take(&path, LONG);
            assert!(matches!(refused, Err(LockError::Busy { other_host: None })), "{refused:?}");
            fs::write(&path, "").unwrap();
        }
    }

    #[test]
    fn a_test_of_the_lock_keeps_nobody_from_taking_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lock");
        assert!(!FolderLock::is_held(&path));
        thread::scope(|scope| {
            let taking = scope.spawn(|| {
                for _ in 0..200 {
                    let _held = FolderLock::take(&path, Duration::ZERO).unwrap();
                    assert!(FolderLock::is_held(&path));
                }
            });
            while !taking.is_finished() {
                FolderLock::is_held(&path);
            }
        });
        assert!(!FolderLock::is_held(&path));
    }

    #[test]
    fn a_lock_of_another_host_is_waited_for_and_named() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lock");
        let held = FolderLock::take(&path, LONG).unwrap();
        fs::write(&path, "dead-node 7\n").unwrap();
        thread::scope(|scope| {
            let patient = scope.spawn(|| FolderLock::take(&path, LONG));
            match FolderLock::take(&path, 2 * RETRY_PERIOD) {
                Err(LockError::Busy { other_host }) => assert_eq!(other_host.unwrap(), "dead-node"),
                other => panic!("{other:?}"),
            }
            assert!(!patient.is_finished());
            drop(held);
            patient.join().unwrap().unwrap();
        });
        assert!(!fs::read_to_string(&path).unwrap().contains("dead-node"));
    }
}
