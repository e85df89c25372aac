//! Accepts connections, checks who they are, and serves them in turn. No clock, and no blocking.
//!
//! A server sends heartbeats, but judges its peers by their connections alone: a busy one may be
//! silent. It stops reading from a peer that has stopped reading from it.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use mio::{Registry, Token};

use crate::connection::{Connection, Progress, TURN_BUDGET};
use crate::door::Door;
use crate::ports::Ports;
use crate::{
    Address, BufMut, ConnectionId, Error, Event, Full, Message, Options, Poller, Readiness,
    Segments, Watched,
};

const LISTENER: Token = Token(0);
/// A handshake takes a few turns, or a few hundred if it comes byte by byte. A stranger that sends
/// heartbeats without end gets no more than these.
const MAX_HANDSHAKE_TURNS: u32 = 1024;
/// How long a closing connection has to take its last messages.
const LINGER: Duration = Duration::from_secs(2);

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
    ports: Ports,
    options: Options,
    registry: Arc<Registry>,
    peers: BTreeMap<ConnectionId, Peer>,
    door: Door,
    /// Peers that may have something to read or write. Events are edges, so we must remember.
    ready: VecDeque<ConnectionId>,
    may_accept: bool,
    last_id: usize,
    next_tick: Instant,
    last_warning: Option<Instant>,
    /// The warnings left out since.
    unsaid: u64,
    budget: u32,
}

struct Peer {
    connection: Connection,
    address: SocketAddr,
    is_ready: bool,
    /// When a stranger is dropped.
    deadline: Option<Instant>,
    /// Its turns so far, until it has passed the handshake.
    unproved_turns: Option<u32>,
}

impl Peer {
    fn line_up(&mut self, id: ConnectionId, ready: &mut VecDeque<ConnectionId>) {
        if !std::mem::replace(&mut self.is_ready, true) {
            ready.push_back(id);
        }
    }
}

impl Server {
    /// Listens on `address`, and on its port at [`Options::more_hosts`]. Beyond loopback that takes
    /// a token, or [`Options::insecure`].
    pub fn bind(
        address: &Address,
        options: &Options,
        poller: &Poller,
        now: Instant,
    ) -> Result<Self, Error> {
        let failed = |cause| Error::Listen { address: address.to_string(), cause };
        let first = address.resolve().map_err(failed)?.first().copied();
        let local = first.ok_or_else(|| failed(io::Error::other("the name has no address")))?;
        let mut ports = Ports::bind(local, options)?;
        ports.register(&poller.registry, LISTENER).map_err(failed)?;
        Ok(Self {
            ports,
            options: options.clone(),
            registry: poller.registry.clone(),
            peers: BTreeMap::new(),
            door: Door::new(options.crowd.clone(), now),
            ready: VecDeque::new(),
            may_accept: true,
            last_id: LISTENER.0,
            next_tick: now,
            last_warning: None,
            unsaid: 0,
            budget: TURN_BUDGET,
        })
    }

    /// The first address where it listens, with the real port if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.ports.address()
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
        self.door.refusals()
    }

    /// Passes on a poll event.
    pub fn notify(&mut self, token: Token, readiness: Readiness) {
        if token == LISTENER {
            self.may_accept = true;
        } else if let Some(peer) = self.touch(ConnectionId(token.0)) {
            peer.connection.notify(readiness);
        }
    }

    /// When `poll` next has work, even with no event.
    pub fn wake_at(&self, now: Instant) -> Instant {
        match (self.ready.is_empty(), self.may_accept) {
            (false, _) => now,
            (true, true) => self.door.opens_at(now).min(self.next_tick),
            (true, false) => self.next_tick,
        }
    }

    /// Whether `send` would take a message for this connection.
    pub fn has_room(&self, id: ConnectionId) -> bool {
        self.peers.get(&id).is_none_or(|peer| peer.connection.has_room())
    }

    /// Queues a message. One for a connection that has ended is dropped, as if in flight.
    pub fn send(&mut self, id: ConnectionId, message: Message) -> Result<(), Full> {
        self.touch_open(id).map_or(Ok(()), |connection| connection.send(message))
    }

    /// Answers an [`Event::Head`]. Panics where [`Channel::land`](crate::Channel::land) does.
    pub fn land(&mut self, id: ConnectionId, buffers: Vec<BufMut>) {
        if let Some(connection) = self.touch_open(id) {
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
        if let Some(peer) = self.touch(id) {
            peer.connection.start_closing();
            peer.deadline = Some(now + LINGER);
            self.door.enter(id, now);
        }
    }

    /// Does what is due, and gives the next event.
    #[inline]
    pub fn poll(&mut self, now: Instant) -> Option<(ConnectionId, Event)> {
        if now >= self.next_tick {
            self.tick(now);
        }
        while self.budget > 0 {
            self.budget -= 1;
            let is_open = self.may_accept && self.door.opens_at(now) <= now;
            if is_open {
                self.accept(now);
            }
            match self.ready.pop_front() {
                Some(id) => {
                    if let Some(event) = self.serve(id, now) {
                        return Some((id, event));
                    }
                }
                None if is_open && self.may_accept => {}
                None => break,
            }
        }
        // A peer that never pauses must get its answers too.
        for id in &self.ready {
            self.peers.get_mut(id).map(|peer| peer.connection.flush());
        }
        self.budget = TURN_BUDGET;
        None
    }

    #[inline(always)]
    fn serve(&mut self, id: ConnectionId, now: Instant) -> Option<Event> {
        let peer = self.peers.get_mut(&id)?;
        peer.is_ready = false;
        if let Some(turns) = &mut peer.unproved_turns {
            *turns += 1;
            if *turns > MAX_HANDSHAKE_TURNS {
                self.turn_out(id, now);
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
            Ok(Progress::Idle) => {
                connection.flush();
                if !connection.send_failed() {
                    return None;
                }
                None
            }
            Ok(Progress::Busy) => None,
            Ok(Progress::Event(Event::Lost { cause, .. })) => {
                self.warn(now, format_args!("refused {address}: {cause}"));
                self.close_gently(id, now);
                None
            }
            Ok(Progress::Event(Event::Head { head, body_len })) => {
                peer.line_up(id, &mut self.ready);
                return Some(Event::Head { head, body_len });
            }
            Ok(Progress::Event(Event::Body(buffers))) => {
                peer.line_up(id, &mut self.ready);
                return Some(Event::Body(buffers));
            }
            Ok(Progress::Event(connected)) => {
                (peer.deadline, peer.unproved_turns) = (None, None);
                self.door.leave(id);
                Some(connected)
            }
            Err(cause) => {
                tracing::debug!("connection from {address} ended: {cause}");
                let unfilled = self.turn_out(id, now);
                return was_open.then_some(Event::Lost { cause, unfilled });
            }
        };
        self.touch(id);
        event
    }

    fn accept(&mut self, now: Instant) {
        let id = ConnectionId(self.last_id + 1);
        let accepted = self.ports.accept().and_then(|accepted| {
            let Some((channel, address)) = accepted else { return Ok(None) };
            let mut connection = Connection::accepted(channel, now);
            connection.register(&self.registry, Token(id.0))?;
            let deadline = now.checked_add(self.options.silence_timeout);
            Ok(Some(Peer {
                connection,
                address,
                is_ready: false,
                deadline,
                unproved_turns: Some(0),
            }))
        });
        match accepted {
            Ok(None) => self.may_accept = false,
            Ok(Some(peer)) => {
                if self.door.is_full() {
                    self.drop_oldest_stranger(now);
                }
                self.last_id = id.0;
                self.peers.insert(id, peer);
                self.door.enter(id, now);
                self.touch(id);
            }
            Err(error) => {
                let address = self.address();
                self.warn(now, format_args!("cannot accept on {address}: {error}"));
                // Likely out of descriptors. With none to free, the next tick tries again.
                self.may_accept = self.drop_oldest_stranger(now);
            }
        }
    }

    fn drop_oldest_stranger(&mut self, now: Instant) -> bool {
        self.door.oldest().map(|id| self.turn_out(id, now)).is_some()
    }

    fn tick(&mut self, now: Instant) {
        self.next_tick = now + self.options.heartbeat.clamp(Duration::from_millis(1), LINGER);
        self.may_accept = true;
        for id in self.peers.keys().copied().collect::<Vec<_>>() {
            if self.peers[&id].deadline.is_some_and(|deadline| now >= deadline) {
                self.turn_out(id, now);
            } else if let Some(connection) = self.touch_open(id) {
                connection.heartbeat();
            }
        }
    }

    /// At most one line a second, since anyone who can connect can cause them.
    fn warn(&mut self, now: Instant, line: std::fmt::Arguments<'_>) {
        if self.last_warning.is_some_and(|last| now - last < Duration::from_secs(1)) {
            return self.unsaid += 1;
        }
        self.last_warning = Some(now);
        match std::mem::take(&mut self.unsaid) {
            0 => tracing::warn!("{line}"),
            unsaid => tracing::warn!("{line} ({unsaid} such lines were left out)"),
        }
    }

    /// Puts a peer in line for a turn.
    fn touch(&mut self, id: ConnectionId) -> Option<&mut Peer> {
        let peer = self.peers.get_mut(&id)?;
        peer.line_up(id, &mut self.ready);
        Some(peer)
    }

    fn touch_open(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.touch(id).map(|peer| &mut peer.connection).filter(|connection| connection.is_open())
    }

    /// Removes a peer, and counts it if it never passed the handshake.
    fn turn_out(&mut self, id: ConnectionId, now: Instant) -> Vec<BufMut> {
        if self.peers.get(&id).is_some_and(|peer| peer.unproved_turns.is_some()) {
            self.door.count_refusal(now);
        }
        self.remove(id)
    }

    fn remove(&mut self, id: ConnectionId) -> Vec<BufMut> {
        self.door.leave(id);
        self.peers.remove(&id).map_or_else(Vec::new, |peer| peer.connection.close(&self.registry))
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
        let found = peer.connection.probe()?;
        Some(found && self.touch(id).is_some())
    }
}
