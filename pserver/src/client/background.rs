//! A thread that drives the links while the caller is away, computing or in a barrier.
//!
//! A caller that comes back often drives them itself, and this thread stays out of its way.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::driver::ClientDriver;
use crate::Error;

/// How long the caller is away before this thread takes over.
const ABSENCE: Duration = Duration::from_millis(5);
/// The caller may set an earlier timer while this thread sleeps.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

pub struct SharedDriver {
    driver: Arc<Mutex<ClientDriver>>,
    /// Closing it ends the thread.
    lifeline: Option<UnixStream>,
    thread: Option<JoinHandle<()>>,
}

impl SharedDriver {
    pub fn start(driver: ClientDriver) -> Result<Self, Error> {
        let driver = Arc::new(Mutex::new(driver));
        let (lifeline, far_end) =
            UnixStream::pair().map_err(Error::system("create a socket pair"))?;
        let (shared, span) = (driver.clone(), tracing::Span::current());
        let stand_in = move || span.in_scope(|| stand_in(&shared, &far_end));
        let thread = thread::Builder::new()
            .name("client".into())
            .spawn(stand_in)
            .map_err(Error::system("start a thread"))?;
        Ok(Self { driver, lifeline: Some(lifeline), thread: Some(thread) })
    }

    /// Takes the driver only to look, which does not count as driving it.
    pub fn peek(&self) -> MutexGuard<'_, ClientDriver> {
        lock(&self.driver)
    }

    /// Takes the driver for one call.
    pub fn enter(&self) -> MutexGuard<'_, ClientDriver> {
        let mut driver = lock(&self.driver);
        driver.calls += 1;
        driver
    }
}

impl Drop for SharedDriver {
    fn drop(&mut self) {
        // Unlike closing, this works while a forked child still has the descriptor.
        let _ = self.lifeline.take().map(|lifeline| lifeline.shutdown(std::net::Shutdown::Both));
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn lock(driver: &Mutex<ClientDriver>) -> MutexGuard<'_, ClientDriver> {
    driver.lock().unwrap_or_else(PoisonError::into_inner)
}

fn stand_in(shared: &Mutex<ClientDriver>, lifeline: &UnixStream) {
    let mut calls = 0;
    loop {
        let mut driver = lock(shared);
        let (events, timeout) = if std::mem::replace(&mut calls, driver.calls) == driver.calls {
            driver.catch_up();
            let due = driver.wake_at().map(|due| due.saturating_duration_since(Instant::now()));
            (Some(driver.as_raw_fd()), due.map_or(LONGEST_SLEEP, |due| due.min(LONGEST_SLEEP)))
        } else {
            (None, ABSENCE)
        };
        drop(driver);
        if sleep(lifeline, events, timeout) {
            return;
        }
    }
}

/// Sleeps without the lock and without taking events. Says whether the lifeline has closed.
fn sleep(lifeline: &UnixStream, events: Option<RawFd>, timeout: Duration) -> bool {
    let mut watched = [lifeline.as_raw_fd(), events.unwrap_or(-1)].map(|fd| libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    });
    let millis = timeout.as_micros().div_ceil(1000) as libc::c_int;
    // SAFETY: the array is valid for its length. A failure leaves `revents` zero, like a timeout.
    unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as libc::nfds_t, millis) };
    watched[0].revents != 0
}
