//! A [`Channel`] that begins as an encrypted TCP connection, and moves to a queue pair once the peer
//! has passed the check of its token.
//!
//! Until then the peer has nothing on the card, so it can reach no memory whatever the card does.
//! Afterwards the TCP connection stays open and carries nothing. Its end shows that the peer has
//! gone, and its keepalive finds a host that has vanished.

use std::io;
use std::mem;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::event::Source;
use mio::net::TcpStream;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::RdmaError;
use super::endpoint::{self, Endpoint};
use super::host::Host;
use super::iwarp::IwarpConnection;
use super::ports::{Fabric, PortAddress};
use super::protocol::{Completion, RdmaSession};
use super::verbs::{PollerQueues, QueuePair, Waker};
use crate::tcp::TcpConnection;
use crate::{BufMut, Channel, Disconnect, Full, Message, Readiness, Received, StreamChannel};

/// How long closing waits for the peer's device to acknowledge the last packets. On a sound path
/// that takes one round trip.
const LINGER: Duration = Duration::from_millis(100);

/// An endpoint arrives in a few pieces at most. This many in a row are a flood of heartbeats.
const MAX_SETUP_READS: usize = 64;

/// One RDMA connection. It joins the protocol's state, an [`RdmaSession`], to a queue pair.
pub struct RdmaChannel {
    /// This field comes first, so that the queue pair is dropped before the buffers that the peer
    /// may read, and before the socket that it wakes the poller with.
    pub(super) queue_pair: Option<QueuePair>,
    iwarp: Option<IwarpConnection>,
    session: RdmaSession,
    tcp: StreamChannel<TcpConnection>,
    socket: RawFd,
    /// This end's address on the TCP connection.
    own_ip: IpAddr,
    host: Arc<Host>,
    is_dialler: bool,
    phase: Phase,
    /// The poller that the channel was last registered with, and its token there.
    poller: Option<(Arc<PollerQueues>, Token)>,
    /// What the poll events have said that has not been acted on yet.
    readiness: Readiness,
    /// Scratch space for `take_completions`.
    completions: Vec<Completion>,
    /// The first failure. It is reported after the messages that arrived before it.
    failure: Option<RdmaError>,
    /// Whether the peer broke the protocol, so that nothing more of what it sent is used.
    has_protocol_error: bool,
}

/// How far an [`RdmaChannel`] is in moving from TCP to RDMA.
enum Phase {
    /// Messages go over TCP.
    Untrusted,
    /// Messages wait. The dialler sends its endpoint over TCP, and the listener answers with its own.
    Exchanging,
    /// The queue pairs know each other.
    Joined,
}

impl RdmaChannel {
    pub fn new(socket: TcpStream, is_dialler: bool, host: Arc<Host>) -> io::Result<Self> {
        let (own_ip, fd) = (socket.local_addr()?.ip(), socket.as_raw_fd());
        let connection = if is_dialler {
            TcpConnection::dialled(socket, true)?
        } else {
            TcpConnection::accepted(socket)
        };
        Ok(Self {
            queue_pair: None,
            iwarp: None,
            session: RdmaSession::new(host.bit_flipper.clone()),
            tcp: StreamChannel::new(connection),
            socket: fd,
            own_ip,
            host,
            is_dialler,
            phase: Phase::Untrusted,
            poller: None,
            readiness: Readiness::default(),
            completions: Vec::new(),
            failure: None,
            has_protocol_error: false,
        })
    }

    /// Takes the exchange of endpoints as far as it can go.
    fn exchange(&mut self) -> Result<(), RdmaError> {
        if self.is_dialler && self.queue_pair.is_none() {
            let (port, rail) = self.host.port_for_dialler(self.own_ip)?;
            let own = Endpoint { rail, ..self.open_queue_pair(port)? };
            self.send_over_tcp(own.encode());
        }
        let mut reads = 0;
        while let Some(received) = self.tcp.receive()? {
            match received {
                Received::Head { head, body_len: 0 } => {
                    let peer = Endpoint::decode(&head)?;
                    if self.is_dialler {
                        self.join_listener(&peer)?
                    } else {
                        self.answer(&peer)?
                    }
                    self.phase = Phase::Joined;
                    break;
                }
                Received::Activity if reads < MAX_SETUP_READS => reads += 1,
                _ => return Err(RdmaError::Protocol("an unexpected frame in the RDMA setup")),
            }
        }
        self.tcp.flush()?;
        Ok(())
    }

    fn send_over_tcp(&mut self, head: Vec<u8>) {
        self.tcp.send(Message::new(head, Vec::new())).expect("the setup cannot fill the queue");
    }

    /// Creates the queue pair on `port`, and returns what the peer must know of it.
    fn open_queue_pair(&mut self, port: PortAddress) -> Result<Endpoint, RdmaError> {
        let (poller, token) =
            self.poller.as_ref().expect("a channel is registered before it is used");
        let waker = Waker { socket: self.socket, token: *token };
        let class = self.host.traffic_class(&port);
        let queue_pair = QueuePair::new(port, &self.host.settings, class, poller, waker)?;
        Ok(self.queue_pair.insert(queue_pair).endpoint())
    }

    /// The listener's step: answers the dialler's endpoint with its own, or with why it has none.
    fn answer(&mut self, peer: &Endpoint) -> Result<(), RdmaError> {
        let joined = self.join_dialler(peer);
        self.send_over_tcp(joined.as_ref().map_or_else(endpoint::encode_failure, Endpoint::encode));
        if let Err(failure) = &joined {
            tracing::warn!("cannot set up an RDMA connection: {failure}");
            self.tcp.flush()?;
        }
        joined.map(drop)
    }

    fn join_dialler(&mut self, peer: &Endpoint) -> Result<Endpoint, RdmaError> {
        let port = self.host.port_for_listener(self.own_ip, peer.port()?)?;
        let (class, is_iwarp) = (self.host.traffic_class(&port), port.fabric == Fabric::Iwarp);
        let mut own = self.open_queue_pair(port)?;
        self.queue_pair.as_mut().expect("it was just opened").join(peer)?;
        if is_iwarp {
            self.watch(IwarpConnection::listen(&mut own, class)?)?;
        }
        Ok(own)
    }

    /// The dialler's step, once the listener has answered.
    fn join_listener(&mut self, peer: &Endpoint) -> Result<(), RdmaError> {
        let queue_pair = self.queue_pair.as_mut().expect("the dialler opens its own first");
        queue_pair.join(peer)?;
        if queue_pair.port.fabric == Fabric::Iwarp {
            let class = self.host.traffic_class(&queue_pair.port);
            let iwarp = IwarpConnection::dial(&queue_pair.endpoint(), peer, class)?;
            return self.watch(iwarp);
        }
        self.session.greet(queue_pair);
        Ok(())
    }

    fn watch(&mut self, iwarp: IwarpConnection) -> Result<(), RdmaError> {
        let (poller, token) = self.poller.as_ref().expect("the queue pair has been opened");
        for fd in self.iwarp.insert(iwarp).descriptors() {
            let registered =
                poller.registry.register(&mut SourceFd(&fd), *token, Interest::READABLE);
            registered.map_err(|cause| RdmaError::call("epoll_ctl", &cause))?;
        }
        Ok(())
    }

    /// Acts on the events of the TCP connection and of iWARP's connection manager.
    fn handle_events(&mut self) -> Result<(), RdmaError> {
        if let Phase::Exchanging = self.phase {
            self.exchange()?;
        }
        let (Phase::Joined, Some(queue_pair)) = (&self.phase, &mut self.queue_pair) else {
            return Ok(());
        };
        let Readiness { readable, closed, .. } = mem::take(&mut self.readiness);
        if readable
            && let Some(iwarp) = &mut self.iwarp
            && iwarp.handle_events(queue_pair).map_err(|failure| failure.on(&queue_pair.port))?
        {
            self.session.greet(queue_pair);
        }
        if !closed {
            return Ok(());
        }
        match self.tcp.stream_mut().take_error() {
            Some(error) => Err(RdmaError::Io(error.kind(), error.to_string())),
            // iWARP's last packets may still be on their way. Its own disconnection follows them.
            None if self.iwarp.as_ref().is_some_and(|iwarp| iwarp.is_connected) => Ok(()),
            None => Err(RdmaError::Closed),
        }
    }

    /// Handles the events, and then the completions, and returns whether there was any news. In that
    /// order, no completion that came before a disconnection is missed.
    fn take_news(&mut self, mut asks_device: bool) -> bool {
        let mut has_failed = false;
        if self.failure.is_none()
            && let Err(failure) = self.handle_events()
        {
            if let Some(queue_pair) = &mut self.queue_pair {
                queue_pair.fail(failure.clone());
            }
            (self.failure, has_failed, asks_device) = (Some(failure), true, true);
        }
        self.take_completions(asks_device) || has_failed
    }

    /// Passes completions to the session, and returns whether there were any. Unless it
    /// `asks_device`, it takes only those that the poller's connections have fetched already.
    fn take_completions(&mut self, asks_device: bool) -> bool {
        let Some(queue_pair) = &mut self.queue_pair else { return false };
        let has_news = queue_pair.poll(asks_device, &mut self.completions);
        for completion in self.completions.drain(..) {
            // A READ's target must find its way back to the caller, whatever the peer has done.
            if (!self.has_protocol_error || matches!(completion, Completion::Read(_)))
                && let Err(failure) = self.session.complete(completion, queue_pair)
            {
                self.failure = Some(failure);
                self.has_protocol_error = true;
            }
        }
        if let Some(iwarp) = self.iwarp.as_mut().filter(|_| self.session.is_open()) {
            iwarp.stop_greeting();
        }
        has_news
    }

    /// What the session has for the caller. After an error it has nothing more.
    #[inline]
    fn poll_session(&mut self) -> Option<Received> {
        let queue_pair = self.queue_pair.as_mut().filter(|_| !self.has_protocol_error)?;
        self.session.receive(queue_pair).unwrap_or_else(|failure| {
            (self.failure, self.has_protocol_error) = (Some(failure), true);
            None
        })
    }

    fn flush_session(&mut self) {
        if let (None, Some(queue_pair)) = (&self.failure, &mut self.queue_pair)
            && queue_pair.failure().is_none()
        {
            self.failure = self.session.flush(queue_pair).err();
        }
    }

    /// The first failure of the channel, or else that of its queue pair.
    fn failure(&self) -> Option<&RdmaError> {
        self.failure.as_ref().or(self.queue_pair.as_ref().and_then(QueuePair::failure))
    }

    /// Waits until the peer's device has all that was posted, since destroying the queue pair would
    /// drop a packet that has to be sent again.
    fn linger(&mut self) {
        let deadline = Instant::now() + LINGER;
        while self.failure().is_none()
            && self.queue_pair.as_mut().is_some_and(|queue_pair| !queue_pair.confirm_sends())
            && !self.tcp.stream_mut().has_ended()
            && Instant::now() < deadline
        {
            std::thread::yield_now();
            self.take_completions(true);
        }
        if let Some(mut iwarp) = self.iwarp.take() {
            iwarp.disconnect();
        }
    }
}

impl Channel for RdmaChannel {
    fn notify(&mut self, readiness: Readiness) {
        self.tcp.notify(readiness);
        self.readiness.readable |= readiness.readable;
        self.readiness.closed |= readiness.closed;
        if let Some(queue_pair) = &mut self.queue_pair {
            queue_pair.queue.notify(readiness);
        }
    }

    fn has_room(&self) -> bool {
        match self.phase {
            Phase::Untrusted => self.tcp.has_room(),
            _ => self.session.has_room(),
        }
    }

    fn send(&mut self, message: Message) -> Result<(), Full> {
        match self.phase {
            Phase::Untrusted => self.tcp.send(message),
            _ => self.session.send(message),
        }
    }

    fn heartbeat(&mut self) {
        match self.phase {
            Phase::Untrusted => self.tcp.heartbeat(),
            _ => self.session.heartbeat(),
        }
    }

    fn flush(&mut self) -> Result<bool, Disconnect> {
        if let Phase::Untrusted = self.phase {
            return self.tcp.flush();
        }
        // What can be sent goes first. The device is asked only if something has to wait for it.
        self.flush_session();
        if (!self.session.is_flushed() || !self.session.is_open()) && self.take_news(true) {
            self.flush_session();
            // The caller may sleep next, and `receive` has not seen the news yet.
            match (&self.queue_pair, &self.poller) {
                (Some(queue_pair), _) => queue_pair.queue.raise_event(),
                (_, Some((poller, token))) => {
                    poller.wake(Waker { socket: self.socket, token: *token })
                }
                _ => {}
            }
        }
        // Like a socket, the channel fails a flush only if there is something to send. The caller
        // may still have messages to receive.
        match self.failure() {
            _ if self.session.is_flushed() => Ok(true),
            Some(failure) => Err(failure.clone().into()),
            None => Ok(false),
        }
    }

    fn receive(&mut self) -> Result<Option<Received>, Disconnect> {
        if let Phase::Untrusted = self.phase {
            return self.tcp.receive();
        }
        let mut received = self.poll_session();
        if received.is_none() && self.take_news(false) {
            received = self.poll_session();
        }
        let is_waiting = self.session.is_awaiting_buffers() && !self.has_protocol_error;
        match self.failure() {
            Some(failure) if received.is_none() && !is_waiting => Err(failure.clone().into()),
            _ => Ok(received),
        }
    }

    /// The completion queue is in our memory, so this makes no system call.
    fn peek(&mut self) -> Option<bool> {
        Some(self.queue_pair.as_mut().filter(|_| self.session.is_open())?.queue.peek())
    }

    fn resume_events(&mut self) -> bool {
        self.queue_pair.as_mut().is_some_and(|queue_pair| queue_pair.queue.resume_events())
    }

    fn land(&mut self, buffers: Vec<BufMut>) {
        match self.phase {
            Phase::Untrusted => self.tcp.land(buffers),
            _ => self.session.land(buffers),
        }
    }

    fn trust_peer(&mut self) -> Result<(), Disconnect> {
        if let Phase::Untrusted = self.phase {
            self.phase = Phase::Exchanging;
        }
        Ok(())
    }

    fn channel_binding(&self) -> Option<[u8; 32]> {
        self.tcp.channel_binding()
    }

    fn close(mut self: Box<Self>) -> Vec<BufMut> {
        if let Phase::Untrusted = self.phase {
            return self.tcp.take_unfilled();
        }
        self.linger();
        match self.queue_pair.take().and_then(QueuePair::close) {
            Some(read_targets) => mem::take(&mut self.session).into_unfilled(read_targets),
            None => Vec::new(),
        }
    }
}

impl Drop for RdmaChannel {
    fn drop(&mut self) {
        self.linger();
    }
}

/// A channel's queue pair shares a completion queue with the others of its poller, so the channel
/// cannot move to another poller once it has one.
impl Source for RdmaChannel {
    fn register(&mut self, registry: &Registry, token: Token, _: Interest) -> io::Result<()> {
        registry.register(&mut self.tcp, token, Interest::READABLE | Interest::WRITABLE)?;
        let waker = Waker { socket: self.socket, token };
        let poller = PollerQueues::of(registry, waker)?;
        if let Some(queue_pair) = &mut self.queue_pair {
            queue_pair.queue.register(&poller, waker)?;
        }
        self.poller = Some((poller, token));
        let mut descriptors = self.iwarp.iter().flat_map(IwarpConnection::descriptors);
        descriptors
            .try_for_each(|fd| registry.register(&mut SourceFd(&fd), token, Interest::READABLE))
    }

    fn reregister(
        &mut self,
        registry: &Registry,
        token: Token,
        interest: Interest,
    ) -> io::Result<()> {
        self.deregister(registry)?;
        self.register(registry, token, interest)
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        if let Some(queue_pair) = &mut self.queue_pair {
            queue_pair.queue.deregister();
        }
        registry.deregister(&mut self.tcp)?;
        let mut descriptors = self.iwarp.iter().flat_map(IwarpConnection::descriptors);
        descriptors.try_for_each(|fd| registry.deregister(&mut SourceFd(&fd)))
    }
}
