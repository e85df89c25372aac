//! A thread that drives the links while the caller is away, computing or in a barrier.
//!
//! A caller that comes back often drives the links itself, and this thread stays out of its way.

use std::net::Shutdown;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::driver::ClientDriver;
use crate::Error;

/// How long the caller is away before the background thread takes over.
const TAKEOVER_DELAY: Duration = Duration::from_millis(5);
/// The longest sleep of the background thread. The caller may set an earlier timer meanwhile.
const MAX_SLEEP: Duration = Duration::from_millis(250);

/// A client's driver behind a lock, with the background thread that shares it with the caller.
pub struct SharedDriver {
    driver: Arc<Mutex<ClientDriver>>,
    /// Shutting this socket down ends the thread.
    stop_socket: UnixStream,
    /// `None` only during the drop.
    thread: Option<JoinHandle<()>>,
}

impl SharedDriver {
    pub fn start(driver: ClientDriver) -> Result<Self, Error> {
        let driver = Arc::new(Mutex::new(driver));
        let (stop_socket, thread_socket) =
            UnixStream::pair().map_err(Error::system("create a socket pair"))?;
        let (shared, span) = (driver.clone(), tracing::Span::current());
        let work = move || span.in_scope(|| drive_in_background(&shared, &thread_socket));
        let thread = thread::Builder::new()
            .name("client".into())
            .spawn(work)
            .map_err(Error::system("start a thread"))?;
        Ok(Self { driver, stop_socket, thread: Some(thread) })
    }

    /// Locks the driver without counting as a call, so the background thread keeps driving it.
    pub fn inspect(&self) -> MutexGuard<'_, ClientDriver> {
        lock(&self.driver)
    }

    /// Locks the driver for one call.
    pub fn enter(&self) -> MutexGuard<'_, ClientDriver> {
        let mut driver = lock(&self.driver);
        driver.calls += 1;
        driver
    }
}

impl Drop for SharedDriver {
    fn drop(&mut self) {
        // Unlike closing, a shutdown works while a forked child still has the descriptor.
        let _ = self.stop_socket.shutdown(Shutdown::Both);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn lock(driver: &Mutex<ClientDriver>) -> MutexGuard<'_, ClientDriver> {
    driver.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The body of the background thread. It drives the links only if the caller has made no call since
/// the thread last woke.
fn drive_in_background(shared: &Mutex<ClientDriver>, stop_socket: &UnixStream) {
    // SAFETY: the driver keeps its poller open for its whole life, and `shared` outlives this call.
    #[allow(unsafe_code)]
    let poller = unsafe { BorrowedFd::borrow_raw(lock(shared).as_raw_fd()) };
    let mut calls_seen = 0;
    loop {
        let mut driver = lock(shared);
        let is_caller_away = driver.calls == calls_seen;
        calls_seen = driver.calls;
        driver.is_background_parked = false;
        let mut timeout = TAKEOVER_DELAY;
        if is_caller_away {
            driver.catch_up();
            let due = driver.wake_at().map(|due| due.saturating_duration_since(Instant::now()));
            timeout = due.map_or(MAX_SLEEP, |due| due.min(MAX_SLEEP));
        }
        driver.is_background_parked = is_caller_away;
        drop(driver);
        if sleep(stop_socket, is_caller_away.then_some(poller), timeout) {
            return;
        }
    }
}

/// Sleeps until the timeout, or until `poller` has events, without taking them. Says whether the
/// thread must stop.
fn sleep(stop_socket: &UnixStream, poller: Option<BorrowedFd<'_>>, timeout: Duration) -> bool {
    let mut watched = vec![PollFd::new(stop_socket, PollFlags::IN)];
    watched.extend(poller.map(|poller| PollFd::from_borrowed_fd(poller, PollFlags::IN)));
    let timeout = Timespec::try_from(timeout).expect("the sleep is short");
    // A failure, such as a signal, counts as a timeout.
    poll(&mut watched, Some(&timeout)).is_ok() && !watched[0].revents().is_empty()
}
