//! The one place where a thread sleeps.

use std::io::ErrorKind;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Registry, Token, Waker};

use crate::spin::Spin;
use crate::{Error, Readiness};

const WAKER: Token = Token(usize::MAX);

/// A [`mio::Poll`] for some [`Link`](crate::Link)s or one [`Server`](crate::Server).
pub struct Poller {
    poll: Poll,
    events: Events,
    pub(crate) registry: Arc<Registry>,
    waker: Arc<Waker>,
    spin: Spin,
}

impl Poller {
    /// A poller that watches nothing yet, and never spins.
    pub fn new() -> Result<Self, Error> {
        Self::with_spin(Duration::ZERO)
    }

    /// A poller that looks for events for up to `spin` before it sleeps, as long as that pays.
    /// Pass it [`Options::spin`](crate::Options::spin).
    pub fn with_spin(spin: Duration) -> Result<Self, Error> {
        let open = || {
            let poll = Poll::new()?;
            let registry = Arc::new(poll.registry().try_clone()?);
            let waker = Arc::new(Waker::new(&registry, WAKER)?);
            Ok(Self {
                poll,
                events: Events::with_capacity(256),
                registry,
                waker,
                spin: Spin::new(spin),
            })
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
        let now = Instant::now();
        let timeout = until.map(|until| until.saturating_duration_since(now));
        let spin = self.spin.allowance(timeout);
        let mut has_events = false;
        if let Some(spin) = spin {
            while !has_events && now.elapsed() < spin {
                has_events = self.poll(Some(Duration::ZERO))?;
            }
            self.spin.record(has_events);
        }
        if !has_events && !self.poll(timeout.map(|timeout| timeout - spin.unwrap_or_default()))? {
            return Ok(());
        }
        for event in self.events.iter().filter(|event| event.token() != WAKER) {
            notify(event.token(), event.into());
        }
        Ok(())
    }

    /// Says whether there are events.
    fn poll(&mut self, timeout: Option<Duration>) -> Result<bool, Error> {
        match self.poll.poll(&mut self.events, timeout) {
            Ok(()) => Ok(!self.events.is_empty()),
            Err(error) if error.kind() == ErrorKind::Interrupted => Ok(false),
            Err(error) => Err(Error::system("poll")(error)),
        }
    }
}

/// The descriptor is readable while events are waiting.
impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.poll.as_raw_fd()
    }
}
