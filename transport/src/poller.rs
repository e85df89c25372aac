//! The one place where a thread sleeps.

use std::fmt;
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Registry, Token, Waker};

use crate::courtesy::Courtesy;
use crate::spin::Spin;
use crate::{Error, Readiness};

const WAKER: Token = Token(usize::MAX);
/// The probes between two looks at the clock.
const BURST: u32 = 16;
/// A spin only probes for this long, and for this many bursts. From then on each round also asks for
/// events, and offers the core to other threads.
const POLITE_AFTER: Duration = Duration::from_micros(15);
const POLITE_BURSTS: u32 = 6;
/// However well probes do, one spin in this many begins by asking for events.
const SPINS_PER_POLL: u32 = 64;

/// What a [`Poller`] passes its events to: a link, a slice of links, a server, or a closure.
pub trait Watched {
    /// Takes one event.
    fn notify(&mut self, token: Token, readiness: Readiness);

    /// Looks at the one connection on which an answer is due, which is quicker than its event, and
    /// says whether it has input. `None` if there is no such connection, or there are others.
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
///
/// ```
/// use outrigger_transport::Poller;
///
/// let mut poller = Poller::new()?;
/// let waker = poller.waker();
/// std::thread::spawn(move || waker.wake());
/// poller.wait(None, &mut |token, _| panic!("{token:?} is not watched"))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Poller {
    poll: Poll,
    events: Events,
    pub(crate) registry: Arc<Registry>,
    waker: Arc<Waker>,
    spin: Spin,
    spins: u32,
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
                spins: 0,
            })
        };
        open().map_err(Error::system("create a poller"))
    }

    /// Lets another thread end a [`wait`](Self::wait).
    pub fn waker(&self) -> Arc<Waker> {
        self.waker.clone()
    }

    /// Waits for input, a wake-up, a signal or `until`, and tells `watched` of events.
    /// It may also return early for no reason.
    pub fn wait(
        &mut self,
        until: Option<Instant>,
        watched: &mut (impl Watched + ?Sized),
    ) -> Result<(), Error> {
        let left = |now| until.map(|until| until.saturating_duration_since(now));
        let mut now = Instant::now();
        if let Some(limit) = self.spin.allowance(left(now)) {
            if self.spin(now, limit, watched)? {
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
        self.spins = (self.spins + 1) % SPINS_PER_POLL;
        let (mut must_poll, mut bursts, mut courtesy) = (self.spins == 0, 0, None);
        loop {
            if must_poll && self.poll(Some(Duration::ZERO), watched)? {
                // What was there before the spin says nothing of whether spinning pays.
                if bursts > 1 {
                    self.spin.record(true);
                }
                return Ok(true);
            }
            let probed = (0..BURST).map(|_| watched.probe()).find(|found| *found != Some(false));
            if probed == Some(Some(true)) {
                self.spin.record(true);
                return Ok(true);
            }
            bursts += 1;
            let spun = start.elapsed();
            let is_polite = spun >= POLITE_AFTER && bursts >= POLITE_BURSTS;
            if spun >= limit
                || (is_polite && courtesy.get_or_insert_with(Courtesy::begin).gives_way())
            {
                self.spin.record(false);
                return Ok(false);
            }
            must_poll = is_polite || probed.is_some();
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

impl fmt::Debug for Poller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poller").field("poll", &self.poll).finish_non_exhaustive()
    }
}

/// The descriptor is readable while events are waiting.
impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.poll.as_raw_fd()
    }
}
