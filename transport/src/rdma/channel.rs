//! A [`Channel`] over one queue pair: sets it up, and passes its completions to the session.
//!
//! Descriptors are read, and the completion queue armed again, only after `notify`. Whatever
//! `flush` finds at another time has therefore left a descriptor readable, and an event follows.

use std::io;
use std::mem;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};

use mio::event::Source;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::Failure;
use super::protocol::{Completion, Ring, Session};
use super::reminder::Reminder;
use super::verbs::{Event, Id, QueuePair, ReadDepth};
use crate::{BufMut, Channel, Disconnect, Full, Message, Readiness, Received};

pub struct RdmaChannel {
    /// A dialler has none until it knows its device. It is dropped before the offered buffers.
    pub(super) queue_pair: Option<QueuePair>,
    id: Id,
    session: Session,
    completions: Vec<Completion>,
    reminder: Option<Reminder>,
    /// Where to register the descriptors that come with the queue pair.
    poller: Option<(Registry, Token)>,
    notified: bool,
    connected: bool,
    trusted: bool,
    /// The first one. It is reported after what had arrived before it.
    failure: Option<Failure>,
    /// The peer broke the protocol, so nothing more of what it sent is used.
    poisoned: bool,
}

impl RdmaChannel {
    /// A channel that neither dials nor accepts yet.
    pub fn new(id: Id) -> Self {
        Self {
            queue_pair: None,
            id,
            session: Session::default(),
            completions: Vec::new(),
            reminder: None,
            poller: None,
            notified: true,
            connected: false,
            trusted: false,
            failure: None,
            poisoned: false,
        }
    }

    pub fn dial(&mut self, peer: SocketAddr) -> Result<(), Failure> {
        self.id.resolve_address(peer)
    }

    /// Answers the request that the identifier came with. Says whether the dialler was still there.
    pub fn accept(&mut self, asked: ReadDepth) -> Result<bool, Failure> {
        self.id.detach()?;
        let depth = self.id.device()?.read_depth.min(asked);
        let accepted = self.open_queue_pair().and_then(|mut queue_pair| {
            queue_pair.join(&self.id, depth)?;
            self.id.accept(queue_pair.number(), depth)?;
            Ok(queue_pair)
        });
        match accepted {
            Ok(queue_pair) => (self.queue_pair, self.connected) = (Some(queue_pair), true),
            Err(failure) if failure.kind() == io::ErrorKind::ConnectionReset => {}
            Err(_) if matches!(self.id.next_event(), Ok(Some(Event::Ended(_)))) => {}
            Err(failure) => return Err(failure),
        }
        Ok(self.connected)
    }

    fn open_queue_pair(&mut self) -> Result<QueuePair, Failure> {
        let ring = Ring::new()?;
        let mut queue_pair = QueuePair::new(&self.id, &ring)?;
        self.session.start(ring, &mut queue_pair);
        queue_pair.failure().cloned().map_or(Ok(queue_pair), Err)
    }

    fn connect(&mut self) -> Result<(), Failure> {
        let device = self.id.device()?;
        let queue_pair = self.open_queue_pair()?;
        let number = self.queue_pair.insert(queue_pair).number();
        self.reminder = device.is_iwarp.then(Reminder::new).transpose()?;
        if let Some((registry, token)) = self.poller.take() {
            for fd in self.late_descriptors() {
                let registered = registry.register(&mut SourceFd(&fd), token, Interest::READABLE);
                registered.map_err(|cause| Failure::call("epoll_ctl", &cause))?;
            }
        }
        self.id.connect(number, device.read_depth)
    }

    fn handle(&mut self, event: Event) -> Result<(), Failure> {
        match (event, &mut self.queue_pair) {
            (Event::AddressResolved, None) => self.id.resolve_route(),
            (Event::RouteResolved, None) => self.connect(),
            (Event::Response, Some(queue_pair)) => {
                queue_pair.join(&self.id, self.id.device()?.read_depth)?;
                self.id.establish()?;
                self.finish_dialling()
            }
            (Event::Established, Some(_)) if !self.connected => self.finish_dialling(),
            (Event::Ended(failure), _) => Err(failure),
            _ => Ok(()),
        }
    }

    fn finish_dialling(&mut self) -> Result<(), Failure> {
        self.connected = true;
        self.admit_reads()?;
        self.greet()
    }

    fn admit_reads(&mut self) -> Result<(), Failure> {
        match &mut self.queue_pair {
            Some(queue_pair) if self.connected && self.trusted => queue_pair.admit_reads(),
            _ => Ok(()),
        }
    }

    fn greet(&mut self) -> Result<(), Failure> {
        if let Some(queue_pair) = &mut self.queue_pair {
            self.session.greet(queue_pair);
        }
        self.reminder.as_mut().map_or(Ok(()), Reminder::set)
    }

    fn take_events(&mut self) -> Result<(), Failure> {
        while let Some(event) = self.id.next_event()? {
            self.handle(event)?;
        }
        if self.reminder.as_mut().is_some_and(Reminder::has_rung) {
            self.greet()?;
        }
        Ok(())
    }

    /// Takes in all that has happened. Completions come last, so that none is missed that came
    /// before a disconnection.
    fn reap(&mut self) {
        let notified = mem::take(&mut self.notified);
        if notified && self.failure.is_none() {
            self.failure = self.take_events().err();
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
            if (!self.poisoned || matches!(completion, Completion::Read(_)))
                && let Err(failure) = self.session.complete(completion, queue_pair)
            {
                (self.failure, self.poisoned) = (Some(failure), true);
            }
        }
        if self.session.is_open() {
            self.reminder = None;
        }
    }

    fn failure(&self) -> Option<Disconnect> {
        let of_device = self.queue_pair.as_ref().and_then(QueuePair::failure);
        self.failure.as_ref().or(of_device).cloned().map(Disconnect::from)
    }

    fn late_descriptors(&self) -> impl Iterator<Item = RawFd> + use<> {
        let completions = self.queue_pair.as_ref().map(AsRawFd::as_raw_fd);
        completions.into_iter().chain(self.reminder.as_ref().map(AsRawFd::as_raw_fd))
    }

    fn for_each_descriptor(
        &self,
        mut apply: impl FnMut(&mut SourceFd<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut all = self.late_descriptors().chain([self.id.as_raw_fd()]);
        all.try_for_each(|fd| apply(&mut SourceFd(&fd)))
    }

    fn remember(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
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
        self.reap();
        if self.failure().is_none()
            && let Some(queue_pair) = &mut self.queue_pair
        {
            self.failure = self.session.flush(queue_pair).err();
        }
        // Like a socket, it fails only with something to send. The caller may have more to receive.
        let flushed = self.session.is_flushed();
        self.failure().filter(|_| !flushed).map_or(Ok(flushed), Err)
    }

    fn receive(&mut self) -> Result<Option<Received>, Disconnect> {
        self.reap();
        if !self.poisoned
            && let Some(queue_pair) = &mut self.queue_pair
        {
            match self.session.receive(queue_pair) {
                Ok(None) if !self.session.is_awaiting_buffers() => {}
                Ok(received) => return Ok(received),
                Err(failure) => (self.failure, self.poisoned) = (Some(failure), true),
            }
        }
        self.failure().map_or(Ok(None), Err)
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
        // A connection that has ended can admit nobody, and may still have messages to give.
        if self.failure().is_none() {
            self.admit_reads()?;
        }
        Ok(())
    }

    fn close(mut self: Box<Self>) -> Vec<BufMut> {
        self.id.disconnect();
        let unfinished = self.queue_pair.take().and_then(QueuePair::close);
        unfinished.map_or_else(Vec::new, |targets| self.session.into_unfilled(targets))
    }
}

/// Every event is a descriptor that became readable, whatever the caller's interest.
impl Source for RdmaChannel {
    fn register(&mut self, registry: &Registry, token: Token, _: Interest) -> io::Result<()> {
        self.remember(registry, token)?;
        self.for_each_descriptor(|fd| registry.register(fd, token, Interest::READABLE))
    }

    fn reregister(&mut self, registry: &Registry, token: Token, _: Interest) -> io::Result<()> {
        self.remember(registry, token)?;
        self.for_each_descriptor(|fd| registry.reregister(fd, token, Interest::READABLE))
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        self.poller = None;
        self.for_each_descriptor(|fd| registry.deregister(fd))
    }
}
