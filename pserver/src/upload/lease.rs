//! The lease on one shard's objects, which tells a live job from a dead one.
//!
//! The run's id keeps other jobs out of a prefix, but a copy of a job has the same id. So the shard
//! that uploads also rewrites its lease every few seconds. Another process may take the lease only
//! if it has been released, or has stayed unchanged while that process watched it.

use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use outrigger_disk::{ContentTag, ObjectFolder, RetryPolicy};

use super::record::{self, Record};
use crate::random::random_u64;
use crate::settings::CHECKPOINT_URL;
use crate::wire::{StoreLease, one_line};

pub const LEASE_NAME: &str = "lease";
const RENEWAL_PERIOD: Duration = Duration::from_secs(3);
/// How long a lease must stay unchanged until its holder counts as dead.
const WATCH_TIME: Duration = Duration::from_secs(10);
const WATCH_POLL_PERIOD: Duration = Duration::from_millis(500);

/// A lease that this process holds, and renews in the background until it is dropped.
pub struct Lease {
    writer: Arc<Mutex<LeaseWriter>>,
    /// Dropping this ends the thread that renews the lease.
    _alive: Sender<()>,
}

/// What the holder of a lease last wrote.
struct LeaseWriter {
    folder: Arc<dyn ObjectFolder>,
    content: StoreLease,
    tag: Option<ContentTag>,
}

/// The state of a lease that no live process holds: its tag, or `None` if there is no lease.
#[derive(Clone)]
pub struct FreeLease(Option<ContentTag>);

/// Fails if a live process holds the lease in `folder`. Changes nothing.
///
/// The watch is skipped for a lease that was `free_before`, and for one whose holder is
/// `own_location`, since this process has locked that holder's folder.
pub fn check_free(
    folder: &dyn ObjectFolder,
    own_location: Option<&str>,
    free_before: Option<&FreeLease>,
    policy: &RetryPolicy,
) -> io::Result<FreeLease> {
    let Some(first) = record::read::<StoreLease>(folder, LEASE_NAME)? else {
        return Ok(FreeLease(None));
    };
    let is_given_up =
        |lease: &StoreLease| lease.is_released || own_location == Some(&lease.location);
    if first.message.as_ref().is_some_and(is_given_up)
        || free_before.is_some_and(|free| free.0.as_ref() == Some(&first.tag))
    {
        return Ok(FreeLease(Some(first.tag)));
    }
    let url = folder.path();
    tracing::info!("watching {url:?} for {WATCH_TIME:?}, to see whether a live job is using it");
    let start = Instant::now();
    while start.elapsed() < WATCH_TIME {
        policy.check_stop()?;
        thread::sleep(WATCH_POLL_PERIOD);
        match record::read::<StoreLease>(folder, LEASE_NAME)? {
            Some(Record { tag, .. }) if tag == first.tag => {}
            Some(Record { message: Some(lease), .. }) if !lease.is_released => {
                return Err(held_by(&lease));
            }
            changed => return Ok(FreeLease(changed.map(|record| record.tag))),
        }
    }
    Ok(FreeLease(Some(first.tag)))
}

impl Lease {
    /// Takes a lease that has been found `free`. `location` names this host and the shard's folder.
    pub fn take(
        folder: Arc<dyn ObjectFolder>,
        location: &str,
        FreeLease(tag): FreeLease,
    ) -> io::Result<Self> {
        let content =
            StoreLease { location: location.into(), holder_id: random_u64(), ..Default::default() };
        let mut writer = LeaseWriter { folder, content, tag };
        writer.write()?;
        let writer = Arc::new(Mutex::new(writer));
        let (alive, dropped) = mpsc::channel();
        let shared = writer.clone();
        thread::Builder::new().name("lease".into()).spawn(move || {
            while dropped.recv_timeout(RENEWAL_PERIOD) == Err(RecvTimeoutError::Timeout) {
                let mut writer = lock(&shared);
                if !writer.content.is_released {
                    // The next upload meets the same failure, and reports it.
                    let _ = writer.write();
                }
            }
        })?;
        Ok(Self { writer, _alive: alive })
    }

    /// Renews the lease now. Fails if another process has taken it.
    pub fn confirm(&self) -> io::Result<()> {
        lock(&self.writer).write()
    }

    /// Lets the next process take the lease without watching it.
    pub fn release(self) -> io::Result<()> {
        let mut writer = lock(&self.writer);
        writer.content.is_released = true;
        writer.write()
    }
}

impl LeaseWriter {
    /// Writes the lease with a new content, unless another process has written it.
    fn write(&mut self) -> io::Result<()> {
        self.content.renewals += 1;
        let bytes = record::encode(&self.content);
        let mut written = self.folder.write_if(LEASE_NAME, &bytes, self.tag.as_ref())?;
        if written.is_none() {
            // An earlier write may have succeeded unanswered, or the object is damaged or gone.
            let found = record::read::<StoreLease>(&*self.folder, LEASE_NAME)?;
            if let Some(Record { message: Some(lease), .. }) = &found
                && lease.holder_id != self.content.holder_id
            {
                return Err(held_by(lease));
            }
            let tag = found.map(|record| record.tag);
            written = self.folder.write_if(LEASE_NAME, &bytes, tag.as_ref())?;
        }
        self.tag = Some(written.ok_or_else(|| io::Error::other("its lease keeps changing"))?);
        Ok(())
    }
}

fn lock(writer: &Mutex<LeaseWriter>) -> MutexGuard<'_, LeaseWriter> {
    writer.lock().unwrap_or_else(PoisonError::into_inner)
}

fn held_by(lease: &StoreLease) -> io::Error {
    let message = format!(
        "another job is using it, from {:?}; stop that job, or give this one another {CHECKPOINT_URL}",
        one_line(&lease.location)
    );
    io::Error::new(ErrorKind::InvalidInput, message)
}
