//! Keeps a connection to one peer alive: decides when to dial, and when to give up.
//!
//! A link has no clock and never blocks. It never resends either: it reports each new connection,
//! and its user replays.

use std::net::SocketAddr;
use std::ops::BitOr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io, mem, vec};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use mio::{Registry, Token};

use crate::connection::{Connection, POLL_BUDGET, PollOutcome};
use crate::{
    Address, BufMut, Disconnect, Error, Event, Full, Lookup, Message, Options, Outage, Poller,
    Readiness, Segments, Watched,
};

const MIN_BACKOFF: Duration = Duration::from_millis(5);
/// The longest delay between two dials early in an outage. Jitter can double it, so a peer that is
/// back is found within half a second.
const MAX_BACKOFF: Duration = Duration::from_millis(250);
/// After an outage has lasted this long, the delays are `LONG_OUTAGE_FACTOR` times as long. The links
/// of a large job whose pservers are late would otherwise flood the network and the name service.
const LONG_OUTAGE: Duration = Duration::from_secs(10);
const LONG_OUTAGE_FACTOR: u32 = 4;
/// Only a connection that lasted this long resets the backoff. Otherwise a connection that keeps
/// breaking would be dialled in a tight loop.
const STABLE_AFTER: Duration = Duration::from_secs(1);
/// How often a running name lookup is checked, since it raises no event.
const LOOKUP_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The dialling side of a connection, which dials again whenever it breaks.
///
/// Pass it the events of its token, call [`poll`](Self::poll) until `None`, and sleep no later
/// than [`wake_at`](Self::wake_at). Poll after `send` and `land` too: that is what moves the bytes.
///
/// ```
/// use outrigger_transport::{Disconnect, Event, Link, Message, Poller, Pool, mio::Token};
///
/// # use outrigger_transport::{Options, TransportKind, blocking};
/// # let options = Options::new(TransportKind::Tcp.open()?, "echo");
/// # let mut echo = blocking::Server::bind(&"127.0.0.1:0".parse()?, &options)?;
/// # let address = echo.address().into();
/// # std::thread::spawn(move || while let Ok((id, it)) = echo.receive() { echo.send(id, it).unwrap() });
/// let (mut poller, pool) = (Poller::new()?, Pool::new());
/// let now = std::time::Instant::now;
/// let mut link = Link::new("the echo".into(), address, &options, &poller, Token(0), now());
/// let request = Message::new(Vec::new(), vec![pool.copy(&[7u32])?]);
/// let answer = loop {
///     match link.poll(now())? {
///         // Each new connection gets the request, since the last may have lost it.
///         Some(Event::Connected { .. }) => link.send(request.clone())?,
///         Some(Event::Head { body_len: 4, .. }) => link.land(vec![pool.take(4)?]),
///         Some(Event::Head { .. }) => link.reconnect(Disconnect::Dropped("a wrong size"), now()),
///         Some(Event::Body(buffers)) => break buffers,
///         Some(_) => {}
///         None => poller.wait(link.wake_at(), &mut link)?,
///     }
/// };
/// assert_eq!(answer[0].as_slice::<u32>(), [7]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Link {
    peer: String,
    address: Address,
    options: Options,
    registry: Arc<Registry>,
    token: Token,
    state: LinkState,
    /// The addresses of the last lookup that have not been dialled yet. They are tried before
    /// backing off.
    untried_addresses: vec::IntoIter<SocketAddr>,
    backoff: ExponentialBackoff,
    /// `None` exactly while a connection is open.
    outage: Option<Outage>,
    /// An [`Event::Lost`] that `poll` has yet to report.
    unreported_loss: Option<Event>,
    /// What this host lacks, if that ended the connection. `poll` reports it as an error after
    /// `unreported_loss`, since a new connection would only fail again.
    unavailable: Option<String>,
    /// Whether the peer proved the token on the last connection. `None` before the first one.
    was_authenticated: Option<bool>,
    /// Whether the send queue was empty at the last flush, and nothing has been queued since.
    is_flushed: bool,
    /// How many more times the connection may be polled before `poll` returns `None`.
    poll_budget: u32,
    wake_at: Option<Instant>,
}

/// Where a [`Link`] is in its cycle of backing off, looking up the peer's name and dialling.
enum LinkState {
    /// The link backs off, and dials at `until`.
    Waiting {
        until: Instant,
    },
    Resolving(Lookup),
    /// The link dialled at `since`. The connection may still be connecting or in its handshake.
    Dialled {
        connection: Connection,
        since: Instant,
    },
}

impl Link {
    /// A link that dials at its first `poll`. Errors call the other side `peer`.
    ///
    /// `token` tells its events from those of the poller's other links. The poller keeps
    /// `Token(usize::MAX)` for itself.
    pub fn new(
        peer: String,
        address: Address,
        options: &Options,
        poller: &Poller,
        token: Token,
        now: Instant,
    ) -> Self {
        Self {
            peer,
            address,
            options: options.clone(),
            registry: poller.registry.clone(),
            token,
            state: LinkState::Waiting { until: now },
            untried_addresses: Vec::new().into_iter(),
            backoff: backoff(options, token),
            outage: Some(Outage::starting(now)),
            unreported_loss: None,
            unavailable: None,
            was_authenticated: None,
            is_flushed: true,
            poll_budget: POLL_BUDGET,
            wake_at: Some(now),
        }
    }

    /// What errors call the other side.
    pub fn peer(&self) -> &str {
        &self.peer
    }

    /// Since when and why the link has no connection. `None` while it is connected.
    pub fn outage(&self) -> Option<&Outage> {
        self.outage.as_ref()
    }

    /// Passes on a poll event for this link's token.
    pub fn notify(&mut self, readiness: Readiness) {
        if let LinkState::Dialled { connection, since } = &mut self.state {
            connection.notify(readiness);
            self.wake_at = Some(*since);
        }
    }

    /// When `poll` next has work, even with no event. A time in the past means at once.
    pub fn wake_at(&self) -> Option<Instant> {
        self.wake_at
    }

    /// Whether `send` would take a message: the link is connected, and its queue not full.
    pub fn has_room(&self) -> bool {
        let LinkState::Dialled { connection, .. } = &self.state else { return false };
        connection.is_open() && connection.has_room()
    }

    /// Whether nothing is left in the queue.
    pub fn is_flushed(&self) -> bool {
        self.is_flushed
    }

    /// What this end has sent on the present connection, if the back end can tell.
    pub fn segments(&self) -> Option<Segments> {
        let LinkState::Dialled { connection, .. } = &self.state else { return None };
        connection.segments()
    }

    /// Queues a message on the present connection, or hands it back if there is none or no room.
    pub fn send(&mut self, message: Message) -> Result<(), Full> {
        let Some(connection) = self.schedule_open_connection() else { return Err(Full(message)) };
        connection.send(message)?;
        self.is_flushed = false;
        Ok(())
    }

    /// Answers an [`Event::Head`] with the buffers that will receive its body. Panics where
    /// [`Channel::land`](crate::Channel::land) does.
    pub fn land(&mut self, buffers: Vec<BufMut>) {
        self.schedule_open_connection().expect("no head is waiting for buffers").land(buffers);
    }

    /// About how many bytes of large bodies are being sent or received. It tells whether
    /// [`move_bytes`](Self::move_bytes) is worth another thread.
    pub fn bulk_bytes(&self) -> u64 {
        let LinkState::Dialled { connection, .. } = &self.state else { return 0 };
        connection.bulk_bytes()
    }

    /// Does the costly part of [`poll`](Self::poll) ahead of it: the checksums, the encryption and the
    /// system calls. It reports nothing, so several links can do this on as many threads, and then be
    /// polled on one.
    pub fn move_bytes(&mut self, now: Instant) {
        if self.schedule_open_connection().is_some_and(|connection| connection.move_bytes(now)) {
            // The next poll leaves the rest to another call of this.
            self.poll_budget = 0;
        }
    }

    /// Drops the present connection, if any. `poll` reports the loss, and dials again.
    pub fn reconnect(&mut self, cause: Disconnect, now: Instant) {
        if self.outage.is_none() {
            self.handle_loss(cause, now);
        }
    }

    /// Returns the connection if it is open, and makes the next `poll` due at once by setting
    /// `wake_at` to a time in the past.
    fn schedule_open_connection(&mut self) -> Option<&mut Connection> {
        match &mut self.state {
            LinkState::Dialled { connection, since } if connection.is_open() => {
                self.wake_at = Some(*since);
                Some(connection)
            }
            _ => None,
        }
    }

    /// Does what is due, and gives the next event. An error means that the peer refused this side,
    /// or was unreachable for the whole `reconnect_timeout`. Polling after an error starts a new
    /// wait.
    pub fn poll(&mut self, now: Instant) -> Result<Option<Event>, Error> {
        loop {
            if let Some(unreported_loss) = self.unreported_loss.take() {
                return Ok(Some(unreported_loss));
            }
            if let Some(reason) = self.unavailable.take() {
                return Err(Error::Unavailable(reason));
            }
            let step = match &mut self.state {
                LinkState::Waiting { until } if now < *until => {
                    self.wake_at = Some(*until);
                    Ok(PollOutcome::Idle)
                }
                LinkState::Waiting { .. } => self.dial(now),
                LinkState::Resolving(lookup) => {
                    let answer = lookup.poll();
                    self.handle_lookup(answer, now)
                }
                LinkState::Dialled { .. } => self.poll_connection(now),
            };
            match step {
                Ok(PollOutcome::Event(event)) => return Ok(Some(event)),
                Ok(PollOutcome::Idle) => return Ok(None),
                Ok(PollOutcome::Busy) => {}
                Err(cause) if self.outage.is_none() => self.handle_loss(cause, now),
                Err(cause) => self.handle_failed_attempt(cause, now)?,
            }
        }
    }

    /// Dials the next untried address, or starts a lookup if there is none.
    fn dial(&mut self, now: Instant) -> Result<PollOutcome, Disconnect> {
        let Some(address) = self.untried_addresses.next() else {
            self.state = LinkState::Resolving(self.options.transport.resolve(&self.address));
            return Ok(PollOutcome::Busy);
        };
        let channel = self.options.transport.connect(address)?;
        let was_authenticated = self.was_authenticated == Some(true);
        let mut connection = Connection::dialled(channel, &self.options, was_authenticated, now);
        connection.register(&self.registry, self.token)?;
        self.state = LinkState::Dialled { connection, since: now };
        Ok(PollOutcome::Busy)
    }

    /// Dials once the lookup has its `answer`, and fails if the lookup takes too long.
    fn handle_lookup(
        &mut self,
        answer: Option<io::Result<Vec<SocketAddr>>>,
        now: Instant,
    ) -> Result<PollOutcome, Disconnect> {
        let timeout = self.options.reconnect_timeout.max(self.options.silence_timeout);
        match answer.transpose()? {
            Some(addresses) if addresses.is_empty() => {
                Err(Disconnect::Dropped("the name has no address"))
            }
            Some(addresses) => {
                self.untried_addresses = addresses.into_iter();
                self.dial(now)
            }
            None if self.waited(now) > timeout => Err(Disconnect::Dropped("the name lookup hangs")),
            None => {
                self.wake_at = Some(now + LOOKUP_POLL_INTERVAL);
                Ok(PollOutcome::Idle)
            }
        }
    }

    /// Polls the connection once, and enforces the timeouts on silence and on the handshake.
    fn poll_connection(&mut self, now: Instant) -> Result<PollOutcome, Disconnect> {
        let LinkState::Dialled { connection, since } = &mut self.state else {
            return Ok(PollOutcome::Busy);
        };
        self.wake_at = Some(*since);
        if self.poll_budget == 0 {
            self.poll_budget = POLL_BUDGET;
            self.is_flushed = connection.flush();
            return Ok(PollOutcome::Idle);
        }
        self.poll_budget -= 1;

        let (start, limit) = if connection.is_open() {
            (connection.last_heard, self.options.silence_timeout)
        } else {
            (*since, handshake_timeout(&self.options))
        };
        // Nothing is read while a head waits for its buffers, so silence then proves nothing.
        let deadline = if connection.awaiting_buffers { None } else { start.checked_add(limit) };
        let is_overdue = deadline.is_some_and(|deadline| now >= deadline);
        if is_overdue {
            // This process may have been paused. Read once more before blaming the peer.
            connection.notify(Readiness { readable: true, ..Readiness::default() });
        }
        match connection.poll(now, &self.options)? {
            PollOutcome::Event(event) => {
                if let Event::Connected { .. } = event {
                    let is_authenticated = connection.is_authenticated;
                    self.note_authentication(is_authenticated);
                    self.outage = None;
                    self.untried_addresses = Vec::new().into_iter();
                }
                Ok(PollOutcome::Event(event))
            }
            _ if is_overdue && !connection.is_open() => Err(Disconnect::NoHandshake(limit)),
            PollOutcome::Busy => Ok(PollOutcome::Busy),
            PollOutcome::Idle if is_overdue => Err(Disconnect::Silent(limit)),
            PollOutcome::Idle => {
                self.is_flushed = connection.flush();
                if connection.send_failed() {
                    return Ok(PollOutcome::Busy);
                }
                self.poll_budget = POLL_BUDGET;
                self.wake_at = deadline;
                Ok(PollOutcome::Idle)
            }
        }
    }

    /// A link with a default token accepts a server that proves none, and warns the first time.
    fn note_authentication(&mut self, is_authenticated: bool) {
        let expects_proof = self.options.secret.is_some() && !self.options.insecure;
        if !is_authenticated && expects_proof && self.was_authenticated.is_none() {
            tracing::warn!(
                "{} is open to all, and may be another user's; to be sure, give both sides a token",
                self.peer
            );
        }
        self.was_authenticated = Some(is_authenticated);
    }

    /// Handles the end of a connection that was open.
    fn handle_loss(&mut self, cause: Disconnect, now: Instant) {
        if matches!(self.state, LinkState::Dialled { since, .. } if now - since >= STABLE_AFTER) {
            self.backoff = backoff(&self.options, self.token);
        }
        let mut outage = Outage::starting(now);
        outage.record(&cause);
        self.outage = Some(outage);
        if let Disconnect::Unavailable(reason) = &cause {
            self.unavailable = Some(reason.clone());
        }
        let unfilled = self.back_off(now);
        self.unreported_loss = Some(Event::Lost { cause, unfilled });
    }

    /// Handles a lookup, dial or handshake that failed. Returns an error if the link gives up.
    fn handle_failed_attempt(&mut self, cause: Disconnect, now: Instant) -> Result<(), Error> {
        self.back_off(now);
        let waited = self.waited(now);
        let outage = self.outage.as_mut().expect("a link without a connection is in an outage");
        outage.record(&cause);
        let peer = || self.peer.clone();
        match cause {
            Disconnect::Refused(reason) => Err(Error::Refused { peer: peer(), reason }),
            Disconnect::Unavailable(reason) => Err(Error::Unavailable(reason)),
            _ if waited >= self.options.reconnect_timeout && self.untried_addresses.len() == 0 => {
                let cause = mem::replace(outage, Outage::starting(now)).to_string();
                Err(Error::Unreachable { peer: peer(), waited, cause })
            }
            _ => Ok(()),
        }
    }

    /// Closes the connection, if any, and sets the time of the next attempt. Returns the buffers of
    /// a body that never finished.
    fn back_off(&mut self, now: Instant) -> Vec<BufMut> {
        let delay = if self.untried_addresses.len() > 0 { None } else { self.backoff.next() };
        let (mut delay, waited) = (delay.unwrap_or_default(), self.waited(now));
        if waited >= LONG_OUTAGE {
            // The longer delay must not put off giving up.
            let time_left = self.options.reconnect_timeout.saturating_sub(waited);
            delay = (delay * LONG_OUTAGE_FACTOR).min(time_left).max(delay);
        }
        self.wake_at = Some(now);
        self.is_flushed = true;
        let waiting = LinkState::Waiting { until: now + delay };
        match mem::replace(&mut self.state, waiting) {
            LinkState::Dialled { connection, .. } => connection.close(&self.registry),
            _ => Vec::new(),
        }
    }

    /// How long the link has been without a connection.
    fn waited(&self, now: Instant) -> Duration {
        self.outage.as_ref().map_or(Duration::ZERO, |outage| now - outage.since())
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link")
            .field("peer", &self.peer)
            .field("outage", &self.outage)
            .finish_non_exhaustive()
    }
}

impl Watched for Link {
    fn notify(&mut self, _: Token, readiness: Readiness) {
        Link::notify(self, readiness);
    }

    fn probe(&mut self) -> Option<bool> {
        self.ask_connection(Connection::probe)
    }

    fn peek(&mut self) -> Option<bool> {
        self.ask_connection(Connection::peek)
    }

    fn resume_events(&mut self) -> bool {
        self.ask_connection(|connection| Some(connection.resume_events())) == Some(true)
    }
}

impl Link {
    /// Asks the connection, if there is one, whether it has work. If so, a poll is due.
    fn ask_connection(
        &mut self,
        has_work: impl FnOnce(&mut Connection) -> Option<bool>,
    ) -> Option<bool> {
        let LinkState::Dialled { connection, since } = &mut self.state else { return None };
        let has_work = has_work(connection)?;
        if has_work {
            self.wake_at = Some(*since);
        }
        Some(has_work)
    }
}

/// Each link's token is its index.
impl Watched for [Link] {
    fn notify(&mut self, token: Token, readiness: Readiness) {
        if let Some(link) = self.get_mut(token.0) {
            link.notify(readiness);
        }
    }

    fn probe(&mut self) -> Option<bool> {
        let [only] = self else { return None };
        only.probe()
    }

    fn peek(&mut self) -> Option<bool> {
        let (first, others) = self.split_first_mut()?;
        let has_event = first.peek()?;
        Some(others.iter_mut().filter_map(Link::peek).fold(has_event, BitOr::bitor))
    }

    fn resume_events(&mut self) -> bool {
        self.iter_mut().map(Link::resume_events).fold(false, BitOr::bitor)
    }
}

/// How long connecting and the handshake may take. A short `reconnect_timeout` shortens it, but not
/// below `STABLE_AFTER`.
fn handshake_timeout(options: &Options) -> Duration {
    options.silence_timeout.min(options.reconnect_timeout.max(STABLE_AFTER))
}

fn backoff(options: &Options, token: Token) -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(MIN_BACKOFF)
        .with_max_delay(MAX_BACKOFF)
        .without_max_times()
        .with_jitter()
        .with_jitter_seed(options.incarnation ^ token.0 as u64)
        .build()
}
