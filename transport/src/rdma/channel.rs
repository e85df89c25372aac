//! A [`Channel`] over one queue pair: sets it up, and passes its completions to the session.
//!
//! The channel reads its descriptors, and arms the completion queue again, only after `notify`. So
//! if `flush` takes in a completion at any other time, a descriptor stays readable, and the caller
//! still gets an event for that completion.

use std::io;
use std::mem;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};

use mio::event::Source;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::RdmaError;
use super::protocol::{Completion, RdmaSession, Ring};
use super::retry_timer::RetryTimer;
use super::verbs::{CmEvent, CmId, QueuePair, ReadDepth};
use crate::{BufMut, Channel, Disconnect, Full, Message, Readiness, Received};

/// One RDMA connection. It joins the protocol's state, an [`RdmaSession`], to a queue pair.
pub struct RdmaChannel {
    /// A dialler has no queue pair until it knows its device. This field comes before `session`, so
    /// that the queue pair is dropped before the buffers that the peer may read.
    pub(super) queue_pair: Option<QueuePair>,
    id: CmId,
    session: RdmaSession,
    /// Scratch space for `process_events`.
    completions: Vec<Completion>,
    /// Says when an iWARP dialler repeats its greeting. `None` once the listener has answered.
    greeting_timer: Option<RetryTimer>,
    /// Where to register the descriptors that come with the queue pair.
    poller: Option<(Registry, Token)>,
    /// Whether a poll event has come since the descriptors were last read.
    notified: bool,
    connected: bool,
    /// Whether the peer has passed the handshake, and so may read this process's buffers.
    trusted: bool,
    /// The first failure. It is reported after the messages that arrived before it.
    failure: Option<RdmaError>,
    /// Whether the peer broke the protocol, so that nothing more of what it sent is used.
    has_protocol_error: bool,
}

impl RdmaChannel {
    /// A channel that neither dials nor accepts yet.
    pub fn new(id: CmId) -> Self {
        Self {
            queue_pair: None,
            id,
            session: RdmaSession::default(),
            completions: Vec::new(),
            greeting_timer: None,
            poller: None,
            notified: true,
            connected: false,
            trusted: false,
            failure: None,
            has_protocol_error: false,
        }
    }

    pub fn dial(&mut self, peer: SocketAddr) -> Result<(), RdmaError> {
        self.id.resolve_address(peer)
    }

    /// Accepts the connection request that the identifier came with. Returns whether the dialler
    /// was still there.
    pub fn accept(&mut self, peer_depth: ReadDepth) -> Result<bool, RdmaError> {
        self.id.detach()?;
        let depth = self.id.device()?.read_depth.min(peer_depth);
        let accepted = self.open_queue_pair().and_then(|mut queue_pair| {
            queue_pair.join(&self.id, depth)?;
            self.id.accept(queue_pair.number(), depth)?;
            Ok(queue_pair)
        });
        match accepted {
            Ok(queue_pair) => {
                self.queue_pair = Some(queue_pair);
                self.connected = true;
            }
            // In these two cases the dialler has gone, which is no failure of the listener.
            Err(failure) if failure.kind() == io::ErrorKind::ConnectionReset => {}
            Err(_) if matches!(self.id.next_event(), Ok(Some(CmEvent::Ended(_)))) => {}
            Err(failure) => return Err(failure),
        }
        Ok(self.connected)
    }

    /// Creates a queue pair with its ring, and posts the receives.
    fn open_queue_pair(&mut self) -> Result<QueuePair, RdmaError> {
        let ring = Ring::new()?;
        let mut queue_pair = QueuePair::new(&self.id, &ring)?;
        self.session.start(ring, &mut queue_pair);
        match queue_pair.failure() {
            Some(failure) => Err(failure.clone()),
            None => Ok(queue_pair),
        }
    }

    /// Creates the dialler's queue pair once the route is known, and sends the connection request.
    fn connect(&mut self) -> Result<(), RdmaError> {
        let device = self.id.device()?;
        let queue_pair = self.open_queue_pair()?;
        let number = self.queue_pair.insert(queue_pair).number();
        if device.is_iwarp {
            self.greeting_timer = Some(RetryTimer::new()?);
        }
        if let Some((registry, token)) = self.poller.take() {
            for fd in self.queue_pair_descriptors() {
                let registered = registry.register(&mut SourceFd(&fd), token, Interest::READABLE);
                registered.map_err(|cause| RdmaError::call("epoll_ctl", &cause))?;
            }
        }
        self.id.connect(number, device.read_depth)
    }

    fn handle(&mut self, event: CmEvent) -> Result<(), RdmaError> {
        match (event, &mut self.queue_pair) {
            (CmEvent::AddressResolved, None) => self.id.resolve_route(),
            (CmEvent::RouteResolved, None) => self.connect(),
            (CmEvent::Response, Some(queue_pair)) => {
                queue_pair.join(&self.id, self.id.device()?.read_depth)?;
                self.id.establish()?;
                self.finish_dialling()
            }
            (CmEvent::Established, Some(_)) if !self.connected => self.finish_dialling(),
            (CmEvent::Ended(failure), _) => Err(failure),
            _ => Ok(()),
        }
    }

    fn finish_dialling(&mut self) -> Result<(), RdmaError> {
        self.connected = true;
        self.allow_remote_reads()?;
        self.greet()
    }

    /// Lets the peer READ, once the connection is both established and trusted.
    fn allow_remote_reads(&mut self) -> Result<(), RdmaError> {
        match &mut self.queue_pair {
            Some(queue_pair) if self.connected && self.trusted => queue_pair.allow_remote_reads(),
            _ => Ok(()),
        }
    }

    /// Sends the dialler's first packet, and sets the timer for repeating it.
    fn greet(&mut self) -> Result<(), RdmaError> {
        if let Some(queue_pair) = &mut self.queue_pair {
            self.session.greet(queue_pair);
        }
        if let Some(timer) = &mut self.greeting_timer {
            timer.set()?;
        }
        Ok(())
    }

    fn handle_cm_events(&mut self) -> Result<(), RdmaError> {
        while let Some(event) = self.id.next_event()? {
            self.handle(event)?;
        }
        if self.greeting_timer.as_mut().is_some_and(RetryTimer::has_expired) {
            self.greet()?;
        }
        Ok(())
    }

    /// Handles the connection manager's events, and then the completions. In that order, no
    /// completion that came before a disconnection is missed.
    fn process_events(&mut self) {
        let notified = mem::take(&mut self.notified);
        if notified && self.failure.is_none() {
            self.failure = self.handle_cm_events().err();
        }
        let Some(queue_pair) = &mut self.queue_pair else { return };
        if let Some(failure) = &self.failure {
            queue_pair.fail(failure.clone());
        }
        if notified {
            queue_pair.rearm();
        }
        queue_pair.poll(&mut self.completions);
        for completion in self.completions.drain(..) {
            // A READ's target must find its way back to the caller, whatever the peer has done.
            if (!self.has_protocol_error || matches!(completion, Completion::Read(_)))
                && let Err(failure) = self.session.complete(completion, queue_pair)
            {
                self.failure = Some(failure);
                self.has_protocol_error = true;
            }
        }
        if self.session.is_open() {
            self.greeting_timer = None;
        }
    }

    /// The first failure of the channel, or else that of its queue pair.
    fn failure(&self) -> Option<Disconnect> {
        let device_failure = self.queue_pair.as_ref().and_then(QueuePair::failure);
        self.failure.as_ref().or(device_failure).cloned().map(Disconnect::from)
    }

    /// The descriptors that exist only once there is a queue pair.
    fn queue_pair_descriptors(&self) -> impl Iterator<Item = RawFd> + use<> {
        let completions = self.queue_pair.as_ref().map(AsRawFd::as_raw_fd);
        let timer = self.greeting_timer.as_ref().map(AsRawFd::as_raw_fd);
        [completions, timer].into_iter().flatten()
    }

    fn for_each_descriptor(
        &self,
        mut apply: impl FnMut(&mut SourceFd<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut all = self.queue_pair_descriptors().chain([self.id.as_raw_fd()]);
        all.try_for_each(|fd| apply(&mut SourceFd(&fd)))
    }

    /// Keeps the registry, if descriptors will have to be registered with it later.
    fn remember_poller(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        if self.queue_pair.is_none() {
            self.poller = Some((registry.try_clone()?, token));
        }
        Ok(())
    }
}

impl Channel for RdmaChannel {
    fn notify(&mut self, _: Readiness) {
        self.notified = true;
    }

    fn has_room(&self) -> bool {
        self.session.has_room()
    }

    fn send(&mut self, message: Message) -> Result<(), Full> {
        self.session.send(message)
    }

    fn heartbeat(&mut self) {
        self.session.heartbeat();
    }

    fn flush(&mut self) -> Result<bool, Disconnect> {
        self.process_events();
        if self.failure().is_none()
            && let Some(queue_pair) = &mut self.queue_pair
        {
            self.failure = self.session.flush(queue_pair).err();
        }
        // Like a socket, the channel fails a flush only if there is something to send. The caller
        // may still have messages to receive.
        if self.session.is_flushed() {
            return Ok(true);
        }
        match self.failure() {
            Some(cause) => Err(cause),
            None => Ok(false),
        }
    }

    fn receive(&mut self) -> Result<Option<Received>, Disconnect> {
        self.process_events();
        if !self.has_protocol_error
            && let Some(queue_pair) = &mut self.queue_pair
        {
            match self.session.receive(queue_pair) {
                Ok(None) if !self.session.is_awaiting_buffers() => {}
                Ok(received) => return Ok(received),
                Err(failure) => {
                    self.failure = Some(failure);
                    self.has_protocol_error = true;
                }
            }
        }
        match self.failure() {
            Some(cause) => Err(cause),
            None => Ok(None),
        }
    }

    /// The completion queue is in our memory, so this makes no system call.
    fn probe(&mut self) -> Result<Option<Received>, Disconnect> {
        self.receive()
    }

    fn land(&mut self, buffers: Vec<BufMut>) {
        self.session.land(buffers);
    }

    fn trust_peer(&mut self) -> Result<(), Disconnect> {
        self.trusted = true;
        self.session.trust_peer();
        // An ended connection's queue pair cannot be modified. That is no error here, because the
        // channel may still have messages to deliver.
        if self.failure().is_none() {
            self.allow_remote_reads()?;
        }
        Ok(())
    }

    fn close(mut self: Box<Self>) -> Vec<BufMut> {
        self.id.disconnect();
        match self.queue_pair.take().and_then(QueuePair::close) {
            Some(read_targets) => self.session.into_unfilled(read_targets),
            None => Vec::new(),
        }
    }
}

/// Every event is a descriptor that became readable, whatever the caller's interest.
impl Source for RdmaChannel {
    fn register(&mut self, registry: &Registry, token: Token, _: Interest) -> io::Result<()> {
        self.remember_poller(registry, token)?;
        self.for_each_descriptor(|fd| registry.register(fd, token, Interest::READABLE))
    }

    fn reregister(&mut self, registry: &Registry, token: Token, _: Interest) -> io::Result<()> {
        self.remember_poller(registry, token)?;
        self.for_each_descriptor(|fd| registry.reregister(fd, token, Interest::READABLE))
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        self.poller = None;
        self.for_each_descriptor(|fd| registry.deregister(fd))
    }
}
