//! Accepts connections, checks who they are, and serves them in turn. No clock, and no blocking.
//!
//! A server sends heartbeats but expects none, since a busy peer may be silent: a peer is lost only
//! when its connection ends. The server stops reading from a peer that does not read its replies.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use mio::{Registry, Token};

use crate::accept_limiter::AcceptLimiter;
use crate::connection::{Connection, POLL_BUDGET, PollOutcome};
use crate::listener_set::ListenerSet;
use crate::{
    Address, BufMut, ConnectionId, Error, Event, Full, Message, Options, Poller, Readiness,
    Segments, Watched,
};

const LISTENER: Token = Token(0);
/// How many turns a connection gets before it must have passed the handshake. A handshake takes a
/// few turns, or a few hundred if it arrives byte by byte. The limit ends an unauthenticated peer
/// that sends heartbeats for ever.
const MAX_HANDSHAKE_TURNS: u32 = 1024;
/// How long the peer of a closing connection has to read the last messages.
const LINGER: Duration = Duration::from_secs(2);
/// The shortest time between two warnings, since anyone who can connect can cause them.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

/// The listening side of any number of connections. It needs a [`Poller`] of its own.
///
/// Pass it every event, call [`poll`](Self::poll) until `None`, and sleep no later than
/// [`wake_at`](Self::wake_at). Poll after `send` and `land` too: that is what moves the bytes.
/// Only peers that have passed the handshake are ever reported.
///
/// ```
/// use outrigger_transport::{Event, Poller, Pool, Server};
///
/// # use outrigger_transport::{Message, Options, TransportKind, blocking};
/// # let options = Options::new(TransportKind::Tcp.open()?, "sums");
/// let (mut poller, pool) = (Poller::new()?, Pool::new());
/// let now = std::time::Instant::now;
/// let mut server = Server::bind(&"127.0.0.1:0".parse()?, &options, &poller, now())?;
/// # let address = server.address().into();
/// # std::thread::spawn(move || {
/// #     let mut client = blocking::Client::connect(&address, &options)?;
/// #     client.send(Message::new(Vec::new(), vec![client.pool().copy(&[1u8, 2, 3])?]))?;
/// #     client.receive()
/// # });
/// let first_body = loop {
///     match server.poll(now()) {
///         Some((id, Event::Head { body_len: len @ ..=1024, .. })) => {
///             server.land(id, vec![pool.take(len as usize)?]);
///         }
///         Some((id, Event::Head { .. })) => server.close(id),
///         Some((_, Event::Body(buffers))) => break buffers,
///         Some(_) => {}
///         None => poller.wait(Some(server.wake_at(now())), &mut server)?,
///     }
/// };
/// assert_eq!(*first_body[0], [1, 2, 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Server {
    listeners: ListenerSet,
    options: Options,
    registry: Arc<Registry>,
    peers: BTreeMap<ConnectionId, AcceptedPeer>,
    limiter: AcceptLimiter,
    /// The connections that may have something to read or write, in the order of their turns.
    /// Events are edge-triggered, so a connection stays here until it has nothing more to do.
    ready: VecDeque<ConnectionId>,
    /// Whether a connection may be waiting at a listener.
    may_accept: bool,
    /// The id of the last connection that was accepted.
    last_id: usize,
    /// When to send heartbeats and check deadlines next.
    next_tick: Instant,
    warnings: WarningLimiter,
    /// How many more turns `poll` may serve before it returns `None`.
    poll_budget: u32,
}

/// What a server keeps about one accepted connection.
struct AcceptedPeer {
    connection: Connection,
    address: SocketAddr,
    /// Whether the connection is in the server's `ready` queue.
    is_ready: bool,
    /// When the connection is dropped, if it is in its handshake or closing.
    deadline: Option<Instant>,
    /// How many turns the connection has had. `None` once it has passed the handshake.
    handshake_turns: Option<u32>,
}

impl AcceptedPeer {
    /// Adds the connection to the `ready` queue, unless it is there already.
    fn mark_ready(&mut self, id: ConnectionId, ready: &mut VecDeque<ConnectionId>) {
        if !self.is_ready {
            self.is_ready = true;
            ready.push_back(id);
        }
    }
}

/// Logs at most one warning in each `WARNING_INTERVAL`, and counts the others.
#[derive(Default)]
struct WarningLimiter {
    last_logged: Option<Instant>,
    /// How many warnings were left out since the last one that was logged.
    suppressed: u64,
}

impl WarningLimiter {
    fn warn(&mut self, now: Instant, line: fmt::Arguments<'_>) {
        if self.last_logged.is_some_and(|last| now - last < WARNING_INTERVAL) {
            self.suppressed += 1;
            return;
        }
        match self.suppressed {
            0 => tracing::warn!("{line}"),
            suppressed => tracing::warn!("{line} ({suppressed} such lines were left out)"),
        }
        self.last_logged = Some(now);
        self.suppressed = 0;
    }
}

impl Server {
    /// Listens on `address`, and on the same port at [`Options::more_hosts`]. An address beyond
    /// loopback needs a token, or [`Options::insecure`].
    pub fn bind(
        address: &Address,
        options: &Options,
        poller: &Poller,
        now: Instant,
    ) -> Result<Self, Error> {
        let failed = |cause| Error::Listen { address: address.to_string(), cause };
        let first = address.resolve().map_err(failed)?.first().copied();
        let local = first.ok_or_else(|| failed(io::Error::other("the name has no address")))?;
        let mut listeners = ListenerSet::bind(local, options)?;
        listeners.register(&poller.registry, LISTENER).map_err(failed)?;
        Ok(Self {
            listeners,
            options: options.clone(),
            registry: poller.registry.clone(),
            peers: BTreeMap::new(),
            limiter: AcceptLimiter::new(options.pending_count.clone(), now),
            ready: VecDeque::new(),
            may_accept: true,
            last_id: LISTENER.0,
            next_tick: now,
            warnings: WarningLimiter::default(),
            poll_budget: POLL_BUDGET,
        })
    }

    /// The first address on which the server listens, with the real port if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.listeners.address()
    }

    /// Where a connection comes from, while it lasts.
    pub fn peer_address(&self, id: ConnectionId) -> Option<SocketAddr> {
        self.peers.get(&id).map(|peer| peer.address)
    }

    /// What this end has sent on a connection, if the back end can tell.
    pub fn segments(&self, id: ConnectionId) -> Option<Segments> {
        self.peers.get(&id)?.connection.segments()
    }

    /// Whether no connection is left, not even a closing one.
    pub fn is_empty(&self) -> bool {
        self.peers.is_empty()
    }

    /// How many connections have ended without passing the handshake.
    pub fn refusals(&self) -> u64 {
        self.limiter.refusals()
    }

    /// Passes on a poll event.
    pub fn notify(&mut self, token: Token, readiness: Readiness) {
        if token == LISTENER {
            self.may_accept = true;
        } else if let Some(peer) = self.schedule(ConnectionId(token.0)) {
            peer.connection.notify(readiness);
        }
    }

    /// When `poll` next has work, even with no event.
    pub fn wake_at(&self, now: Instant) -> Instant {
        if !self.ready.is_empty() {
            now
        } else if self.may_accept {
            self.limiter.next_accept_at(now).min(self.next_tick)
        } else {
            self.next_tick
        }
    }

    /// Whether `send` would take a message for this connection.
    pub fn has_room(&self, id: ConnectionId) -> bool {
        self.peers.get(&id).is_none_or(|peer| peer.connection.has_room())
    }

    /// Queues a message. A message for a connection that has ended is dropped, as if it had been
    /// lost in flight.
    pub fn send(&mut self, id: ConnectionId, message: Message) -> Result<(), Full> {
        match self.schedule_open(id) {
            Some(connection) => connection.send(message),
            None => Ok(()),
        }
    }

    /// Answers an [`Event::Head`] with the buffers that will receive its body. Panics where
    /// [`Channel::land`](crate::Channel::land) does.
    pub fn land(&mut self, id: ConnectionId, buffers: Vec<BufMut>) {
        if let Some(connection) = self.schedule_open(id) {
            connection.land(buffers);
        }
    }

    /// Ends a connection at once. No more events come for it.
    pub fn close(&mut self, id: ConnectionId) {
        self.remove(id);
    }

    /// Ends a connection once its peer has read what is queued and hung up, or after two seconds.
    /// No more events come for it.
    pub fn close_gently(&mut self, id: ConnectionId, now: Instant) {
        if let Some(peer) = self.schedule(id) {
            peer.connection.start_closing();
            peer.deadline = Some(now + LINGER);
            self.limiter.add_pending(id, now);
        }
    }

    /// Does what is due, and gives the next event.
    #[inline]
    pub fn poll(&mut self, now: Instant) -> Option<(ConnectionId, Event)> {
        if now >= self.next_tick {
            self.tick(now);
        }
        while self.poll_budget > 0 {
            self.poll_budget -= 1;
            let is_accepting = self.may_accept && self.limiter.next_accept_at(now) <= now;
            if is_accepting {
                self.accept(now);
            }
            match self.ready.pop_front() {
                Some(id) => {
                    if let Some(event) = self.serve(id, now) {
                        return Some((id, event));
                    }
                }
                None if is_accepting && self.may_accept => {}
                None => break,
            }
        }
        // `serve` flushes a connection when its input runs out. A peer that never stops sending
        // must get its replies too.
        for id in &self.ready {
            if let Some(peer) = self.peers.get_mut(id) {
                peer.connection.flush();
            }
        }
        self.poll_budget = POLL_BUDGET;
        None
    }

    /// Gives one connection a turn, and queues it again if it may have more to do.
    #[inline(always)]
    fn serve(&mut self, id: ConnectionId, now: Instant) -> Option<Event> {
        let peer = self.peers.get_mut(&id)?;
        peer.is_ready = false;
        if let Some(turns) = &mut peer.handshake_turns {
            *turns += 1;
            if *turns > MAX_HANDSHAKE_TURNS {
                self.drop_peer(id, now);
                return None;
            }
        }
        let connection = &mut peer.connection;
        if !connection.has_room() {
            connection.flush();
            if !connection.has_room() && !connection.send_failed() {
                return None;
            }
        }
        let (address, was_open) = (peer.address, connection.is_open());
        let event = match connection.poll(now, &self.options) {
            Ok(PollOutcome::Idle) => {
                connection.flush();
                if !connection.send_failed() {
                    return None;
                }
                None
            }
            Ok(PollOutcome::Busy) => {
                // RDMA's setup comes next, and is slow. A burst of real peers must not evict each other.
                if connection.awaits_introduction() {
                    self.limiter.remove_pending(id);
                }
                None
            }
            // The handshake refused the peer. Stay until the peer has read the reason.
            Ok(PollOutcome::Event(Event::Lost { cause, .. })) => {
                self.warnings.warn(now, format_args!("refused {address}: {cause}"));
                self.close_gently(id, now);
                None
            }
            Ok(PollOutcome::Event(Event::Head { head, body_len })) => {
                peer.mark_ready(id, &mut self.ready);
                return Some(Event::Head { head, body_len });
            }
            Ok(PollOutcome::Event(Event::Body(buffers))) => {
                peer.mark_ready(id, &mut self.ready);
                return Some(Event::Body(buffers));
            }
            Ok(PollOutcome::Event(connected)) => {
                peer.deadline = None;
                peer.handshake_turns = None;
                self.limiter.remove_pending(id);
                Some(connected)
            }
            Err(cause) => {
                tracing::debug!("connection from {address} ended: {cause}");
                let unfilled = self.drop_peer(id, now);
                return was_open.then_some(Event::Lost { cause, unfilled });
            }
        };
        self.schedule(id);
        event
    }

    /// Accepts one waiting connection, and evicts the oldest pending one if there are too many.
    fn accept(&mut self, now: Instant) {
        let id = ConnectionId(self.last_id + 1);
        match self.accept_peer(id, now) {
            Ok(None) => self.may_accept = false,
            Ok(Some(peer)) => {
                if self.limiter.is_full() {
                    self.evict_oldest_pending(now);
                }
                self.last_id = id.0;
                self.peers.insert(id, peer);
                self.limiter.add_pending(id, now);
                self.schedule(id);
            }
            Err(error) => {
                let address = self.address();
                self.warnings.warn(now, format_args!("cannot accept on {address}: {error}"));
                // The process is probably out of descriptors. If there is no pending connection to
                // evict, the next tick tries again.
                self.may_accept = self.evict_oldest_pending(now);
            }
        }
    }

    /// Takes the next waiting connection, if any, and registers it with the poller as `id`.
    fn accept_peer(&mut self, id: ConnectionId, now: Instant) -> io::Result<Option<AcceptedPeer>> {
        let Some((channel, address)) = self.listeners.accept()? else { return Ok(None) };
        let requires_encryption = self.options.transport.requires_encryption(address.ip());
        let mut connection = Connection::accepted(channel, requires_encryption, now);
        connection.register(&self.registry, Token(id.0))?;
        let deadline = now.checked_add(self.options.silence_timeout);
        Ok(Some(AcceptedPeer {
            connection,
            address,
            is_ready: false,
            deadline,
            handshake_turns: Some(0),
        }))
    }

    /// Drops the oldest pending connection, and returns whether there was one.
    fn evict_oldest_pending(&mut self, now: Instant) -> bool {
        let Some(id) = self.limiter.oldest() else { return false };
        self.drop_peer(id, now);
        true
    }

    /// Drops the connections that are past their deadlines, and sends heartbeats on the open ones.
    fn tick(&mut self, now: Instant) {
        self.next_tick = now + self.options.heartbeat.clamp(Duration::from_millis(1), LINGER);
        self.may_accept = true;
        for id in self.peers.keys().copied().collect::<Vec<_>>() {
            if self.peers[&id].deadline.is_some_and(|deadline| now >= deadline) {
                self.drop_peer(id, now);
            } else if let Some(connection) = self.schedule_open(id) {
                connection.heartbeat();
            }
        }
    }

    /// Queues a connection for a turn, and returns it.
    fn schedule(&mut self, id: ConnectionId) -> Option<&mut AcceptedPeer> {
        let peer = self.peers.get_mut(&id)?;
        peer.mark_ready(id, &mut self.ready);
        Some(peer)
    }

    /// Queues a connection for a turn, and returns it if it is open for messages.
    fn schedule_open(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.schedule(id).map(|peer| &mut peer.connection).filter(|connection| connection.is_open())
    }

    /// Removes a connection, and counts a refusal if it never passed the handshake.
    fn drop_peer(&mut self, id: ConnectionId, now: Instant) -> Vec<BufMut> {
        if self.peers.get(&id).is_some_and(|peer| peer.handshake_turns.is_some()) {
            self.limiter.count_refusal(now);
        }
        self.remove(id)
    }

    /// Closes a connection, and returns the buffers of a body that it never finished.
    fn remove(&mut self, id: ConnectionId) -> Vec<BufMut> {
        self.limiter.remove_pending(id);
        match self.peers.remove(&id) {
            Some(peer) => peer.connection.close(&self.registry),
            None => Vec::new(),
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("address", &self.address())
            .field("connections", &self.peers.len())
            .finish_non_exhaustive()
    }
}

impl Watched for Server {
    fn notify(&mut self, token: Token, readiness: Readiness) {
        Server::notify(self, token, readiness);
    }

    fn probe(&mut self) -> Option<bool> {
        if self.peers.len() > 1 {
            return None;
        }
        let (&id, peer) = self.peers.iter_mut().next()?;
        let has_input = peer.connection.probe()?;
        if has_input {
            peer.mark_ready(id, &mut self.ready);
        }
        Some(has_input)
    }

    fn peek(&mut self) -> Option<bool> {
        let mut has_event = None;
        for (&id, peer) in &mut self.peers {
            match peer.connection.peek() {
                Some(true) => {
                    peer.mark_ready(id, &mut self.ready);
                    has_event = Some(true);
                }
                Some(false) => has_event = has_event.or(Some(false)),
                // This connection is new, and still gets events.
                None if has_event.is_some() => {}
                None => return None,
            }
        }
        has_event
    }

    fn resume_events(&mut self) -> bool {
        for (&id, peer) in &mut self.peers {
            if peer.connection.resume_events() {
                peer.mark_ready(id, &mut self.ready);
            }
        }
        !self.ready.is_empty()
    }
}
