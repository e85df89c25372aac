//! The one place where a thread sleeps.

use std::io::ErrorKind;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, mem};

use mio::{Events, Poll, Registry, Token, Waker};

use crate::spin::SpinPolicy;
use crate::yield_detector::YieldDetector;
use crate::{Error, Readiness};

const WAKER: Token = Token(usize::MAX);
/// How many probes a spin makes between two readings of the clock.
const PROBES_PER_BURST: u32 = 16;
/// The same for peeks, which make no system call, and take less time than reading the clock.
const PEEKS_PER_BURST: u32 = 64;
/// A spin does nothing but probe until it has lasted this long and made `YIELD_AFTER_BURSTS`
/// bursts. From then on, each round also asks for events and offers the core to other threads.
const YIELD_AFTER: Duration = Duration::from_micros(15);
const YIELD_AFTER_BURSTS: u32 = 6;
/// One spin in this many begins by asking for events, so that successful probes cannot starve other
/// event sources.
const SPINS_PER_POLL: u32 = 64;

/// What a [`Poller`] passes its events to: a link, a slice of links, a server, or a closure.
pub trait Watched {
    /// Takes one event.
    fn notify(&mut self, token: Token, readiness: Readiness);

    /// Checks the one connection on which a reply is expected, which is quicker than waiting for
    /// its event, and returns whether it has input. Returns `None` if there is no such connection,
    /// or if there are other connections too.
    fn probe(&mut self) -> Option<bool> {
        None
    }

    /// Calls [`Channel::peek`](crate::Channel::peek) on every connection, and returns whether any had
    /// an event. Returns `None` if the first connection cannot be peeked at, or if there is none.
    /// A type that implements this must implement `resume_events` too.
    fn peek(&mut self) -> Option<bool> {
        None
    }

    /// Calls [`Channel::resume_events`](crate::Channel::resume_events) on every connection, and
    /// returns whether any had an event.
    fn resume_events(&mut self) -> bool {
        false
    }
}

impl<F: FnMut(Token, Readiness)> Watched for F {
    fn notify(&mut self, token: Token, readiness: Readiness) {
        self(token, readiness);
    }
}

/// Waits for the I/O events of some [`Link`](crate::Link)s or of one [`Server`](crate::Server). It
/// wraps a [`mio::Poll`].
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
    spin_policy: SpinPolicy,
    /// Counts spins, modulo `SPINS_PER_POLL`.
    spins: u32,
    /// Whether some connections may be holding back their events, because they were peeked at.
    has_peeked: bool,
}

impl Poller {
    /// A poller that watches nothing yet, and never spins.
    pub fn new() -> Result<Self, Error> {
        Self::with_spin(Duration::ZERO)
    }

    /// A poller that looks for events for up to `spin` before it sleeps, while such spins succeed.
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
                spin_policy: SpinPolicy::new(spin),
                spins: 0,
                has_peeked: false,
            })
        };
        open().map_err(Error::system("create a poller"))
    }

    /// Lets another thread end a [`wait`](Self::wait).
    pub fn waker(&self) -> Arc<Waker> {
        self.waker.clone()
    }

    /// Waits for input, a wake-up, a signal or `until`, and tells `watched` of events.
    /// The call may also return early for no reason.
    ///
    /// Pass the same connections in each call. Those in shared memory or on RDMA hold their events back after a
    /// spin, until a later call resumes them.
    pub fn wait(
        &mut self,
        until: Option<Instant>,
        watched: &mut (impl Watched + ?Sized),
    ) -> Result<(), Error> {
        let time_left = |now| until.map(|until| until.saturating_duration_since(now));
        let mut now = Instant::now();
        if let Some(limit) = self.spin_policy.begin_wait(time_left(now)) {
            if self.spin(now, limit, watched)? {
                return Ok(());
            }
            now = Instant::now();
        }
        let has_event = mem::take(&mut self.has_peeked) && watched.resume_events();
        self.poll(if has_event { Some(Duration::ZERO) } else { time_left(now) }, watched)?;
        Ok(())
    }

    /// Busy-polls for up to `limit`, and returns whether input arrived. Gives up at once if another
    /// thread wants the core.
    fn spin(
        &mut self,
        start: Instant,
        limit: Duration,
        watched: &mut (impl Watched + ?Sized),
    ) -> Result<bool, Error> {
        self.spins = (self.spins + 1) % SPINS_PER_POLL;
        let mut must_poll = self.spins == 0;
        let mut bursts = 0;
        let mut detector = None;
        loop {
            if must_poll && self.poll(Some(Duration::ZERO), watched)? {
                // An event that was waiting before the spin does not show that spinning pays.
                if bursts > 1 {
                    self.spin_policy.record(true);
                }
                return Ok(true);
            }
            let peeked = burst(PEEKS_PER_BURST, || watched.peek());
            // If nothing can be peeked at any more, the peers must send events again.
            if mem::replace(&mut self.has_peeked, peeked.is_some())
                && peeked.is_none()
                && watched.resume_events()
            {
                return Ok(true);
            }
            let has_input = peeked.or_else(|| burst(PROBES_PER_BURST, || watched.probe()));
            if has_input == Some(true) {
                self.spin_policy.record(true);
                return Ok(true);
            }
            bursts += 1;
            let spun = start.elapsed();
            let should_yield = spun >= YIELD_AFTER && bursts >= YIELD_AFTER_BURSTS;
            if spun >= limit
                || (should_yield && detector.get_or_insert_with(YieldDetector::new).yield_core())
            {
                self.spin_policy.record(false);
                return Ok(false);
            }
            must_poll = should_yield || has_input.is_none();
        }
    }

    /// Waits for events, passes them to `watched`, and returns whether there were any.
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

/// Calls `check` up to `times` times, until it finds input or cannot check.
fn burst(times: u32, mut check: impl FnMut() -> Option<bool>) -> Option<bool> {
    for _ in 0..times {
        if check()? {
            return Some(true);
        }
    }
    Some(false)
}

impl fmt::Debug for Poller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poller").field("poll", &self.poll).finish_non_exhaustive()
    }
}

/// The descriptor is readable while events are waiting. After a spin, a connection in shared memory or on RDMA
/// holds its events back until a `wait` that does not spin, such as one that ends at once.
impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.poll.as_raw_fd()
    }
}
