//! The one place where a thread sleeps.

use std::io::ErrorKind;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use mio::{Events, Poll, Registry, Token, Waker};

use crate::{Error, Readiness};

const WAKER: Token = Token(usize::MAX);

/// A [`mio::Poll`] for some [`Link`](crate::Link)s or one [`Server`](crate::Server).
pub struct Poller {
    poll: Poll,
    events: Events,
    pub(crate) registry: Arc<Registry>,
    waker: Arc<Waker>,
}

impl Poller {
    /// A poller that watches nothing yet.
    pub fn new() -> Result<Self, Error> {
        let open = || {
            let poll = Poll::new()?;
            let registry = Arc::new(poll.registry().try_clone()?);
            let waker = Arc::new(Waker::new(&registry, WAKER)?);
            Ok(Self { poll, events: Events::with_capacity(256), registry, waker })
        };
        open().map_err(Error::system("create a poller"))
    }

    /// Lets another thread end a [`wait`](Self::wait).
    pub fn waker(&self) -> Arc<Waker> {
        self.waker.clone()
    }

    /// Sleeps until an event, a wake-up, a signal or `until`, and passes events to `notify`.
    pub fn wait(
        &mut self,
        until: Option<Instant>,
        mut notify: impl FnMut(Token, Readiness),
    ) -> Result<(), Error> {
        let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
        match self.poll.poll(&mut self.events, timeout) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            result => result.map_err(Error::system("poll"))?,
        }
        for event in self.events.iter().filter(|event| event.token() != WAKER) {
            notify(event.token(), event.into());
        }
        Ok(())
    }
}

/// The descriptor is readable while events are waiting.
impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.poll.as_raw_fd()
    }
}
