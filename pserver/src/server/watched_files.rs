//! Times each call to a folder, so that a hung disk is noticed, and fails long transfers once the
//! pserver is stopping.

use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use outrigger_disk::{Files, Listing, NewFile, StoredFile};

/// Tells other threads since when a shard has been in a call to its file system.
#[derive(Clone, Default)]
pub struct CallClock {
    /// When each of the calls that are under way began.
    starts: Arc<Mutex<Vec<Instant>>>,
    /// Once this is set, reads and writes fail, so that a long one does not delay stopping.
    stop: Arc<AtomicBool>,
}

/// A folder or an open file whose every call is timed by a [`CallClock`].
struct Watched<T> {
    inner: T,
    clock: CallClock,
}

impl CallClock {
    pub fn new(stop: Arc<AtomicBool>) -> Self {
        Self { starts: Arc::default(), stop }
    }

    pub fn watch(&self, files: Arc<dyn Files>) -> Arc<dyn Files> {
        Arc::new(self.wrap(files))
    }

    /// When the oldest call that is under way began.
    pub fn call_start(&self) -> Option<Instant> {
        self.starts().first().copied()
    }

    fn starts(&self) -> MutexGuard<'_, Vec<Instant>> {
        self.starts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wrap<T>(&self, inner: T) -> Watched<T> {
        Watched { inner, clock: self.clone() }
    }

    fn time<T>(&self, call: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        self.starts().push(start);
        let result = call();
        let mut starts = self.starts();
        let position = starts.iter().position(|&other| other == start);
        starts.remove(position.expect("only this call removes its start"));
        result
    }

    fn time_unless_stopping<T>(&self, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        if self.stop.load(Ordering::Relaxed) {
            return Err(io::Error::other("the pserver is stopping"));
        }
        self.time(call)
    }
}

impl Files for Watched<Arc<dyn Files>> {
    fn path(&self) -> &Path {
        self.inner.path()
    }

    fn list(&self) -> io::Result<Listing> {
        self.clock.time(|| self.inner.list())
    }

    fn subfolder(&self, name: &str) -> Arc<dyn Files> {
        self.clock.watch(self.inner.subfolder(name))
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn StoredFile>> {
        let file = self.clock.time(|| self.inner.open(name))?;
        Ok(Arc::new(self.clock.wrap(file)))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn NewFile>> {
        let file = self.clock.time(|| self.inner.create(name))?;
        Ok(Box::new(self.clock.wrap(file)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.clock.time(|| self.inner.rename(from, to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.clock.time(|| self.inner.remove(name))
    }

    fn sync(&self) -> io::Result<()> {
        self.clock.time(|| self.inner.sync())
    }
}

impl StoredFile for Watched<Arc<dyn StoredFile>> {
    fn size(&self) -> u64 {
        self.inner.size()
    }

    fn read_at(&self, target: &mut [u8], offset: u64) -> io::Result<usize> {
        self.clock.time_unless_stopping(|| self.inner.read_at(target, offset))
    }

    fn request_bytes(&self) -> usize {
        self.inner.request_bytes()
    }
}

impl Write for Watched<Box<dyn NewFile>> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.clock.time_unless_stopping(|| self.inner.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.clock.time(|| self.inner.flush())
    }
}

impl NewFile for Watched<Box<dyn NewFile>> {
    fn sync(&mut self) -> io::Result<()> {
        self.clock.time_unless_stopping(|| self.inner.sync())
    }
}
