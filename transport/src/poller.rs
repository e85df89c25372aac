//! The one place where a thread sleeps.

use std::io::ErrorKind;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Registry, Token, Waker};

use crate::spin::Spin;
use crate::{Error, Readiness};

const WAKER: Token = Token(usize::MAX);
/// While it probes, a poller asks for events once in this many rounds, counted across waits.
const ROUNDS_PER_POLL: u32 = 32;
/// From here on, each round of a spin offers the core to other threads.
const POLITE_AFTER: Duration = Duration::from_micros(15);
/// A round that took this long has let another thread run.
const CROWDED: Duration = Duration::from_micros(30);

/// What a [`Poller`] passes its events to: a link, a slice of links, or a server.
pub trait Watched {
    /// Takes one event.
    fn notify(&mut self, token: Token, readiness: Readiness);

    /// Looks where input is likeliest, which is quicker than its event, and says whether there was
    /// any. `None` if there is no such place.
    fn probe(&mut self) -> Option<bool> {
        None
    }
}

impl<F: FnMut(Token, Readiness)> Watched for F {
    fn notify(&mut self, token: Token, readiness: Readiness) {
        self(token, readiness);
    }
}

/// A [`mio::Poll`] for some [`Link`](crate::Link)s or one [`Server`](crate::Server).
pub struct Poller {
    poll: Poll,
    events: Events,
    pub(crate) registry: Arc<Registry>,
    waker: Arc<Waker>,
    spin: Spin,
    round: u32,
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
                round: 0,
            })
        };
        open().map_err(Error::system("create a poller"))
    }

    /// Lets another thread end a [`wait`](Self::wait).
    pub fn waker(&self) -> Arc<Waker> {
        self.waker.clone()
    }

    /// Waits for input, a wake-up, a signal or `until`, and tells `watched` of events.
    pub fn wait(
        &mut self,
        until: Option<Instant>,
        watched: &mut (impl Watched + ?Sized),
    ) -> Result<(), Error> {
        let left = |now| until.map(|until| until.saturating_duration_since(now));
        let mut now = Instant::now();
        if let Some(limit) = self.spin.allowance(left(now)) {
            let was_hit = self.spin(now, limit, watched)?;
            self.spin.record(was_hit);
            if was_hit {
                return Ok(());
            }
            now = Instant::now();
        }
        self.poll(left(now), watched).map(drop)
    }

    /// Says whether something came. It gives up at once if another thread wants the core.
    fn spin(
        &mut self,
        start: Instant,
        limit: Duration,
        watched: &mut (impl Watched + ?Sized),
    ) -> Result<bool, Error> {
        loop {
            self.round = (self.round + 1) % ROUNDS_PER_POLL;
            let probed = if self.round == 0 { None } else { watched.probe() };
            if probed.map_or_else(|| self.poll(Some(Duration::ZERO), watched), Ok)? {
                return Ok(true);
            }
            let spun = start.elapsed();
            if spun >= POLITE_AFTER {
                thread::yield_now();
                if start.elapsed() >= limit.min(spun + CROWDED) {
                    return Ok(false);
                }
            } else if spun >= limit {
                return Ok(false);
            }
        }
    }

    /// Says whether there are events.
    fn poll(
        &mut self,
        timeout: Option<Duration>,
        watched: &mut (impl Watched + ?Sized),
    ) -> Result<bool, Error> {
        match self.poll.poll(&mut self.events, timeout) {
            Ok(()) => {
                for event in self.events.iter().filter(|event| event.token() != WAKER) {
                    watched.notify(event.token(), event.into());
                }
                Ok(!self.events.is_empty())
            }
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
