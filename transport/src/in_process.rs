//! A back end between the threads of one process.
//!
//! A message waits in a shared queue, and its receiver copies the body from the sender's buffers
//! straight to where it lands. No byte leaves memory, so there are no frames.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::mem;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use mio::Interest;
use mio::unix::SourceFd;
use rustix::event::{EventfdFlags, eventfd};

use crate::frame::Scatter;
use crate::source::forward_source;
use crate::sync::lock;
use crate::{
    Buf, BufMut, Channel, Disconnect, Full, Listener, Message, QUEUE_BYTES, Readiness, Received,
    Transport,
};

/// One call of `receive` copies no more than this.
const PIECE_BYTES: usize = 1 << 20;

/// Connects threads that hold the same instance, and nothing else. An address is only a name here.
///
/// ```
/// use outrigger_transport::{InProcess, Message, Options, blocking};
///
/// let options = Options::new(std::sync::Arc::new(InProcess::default()), "notes");
/// let mut server = blocking::Server::bind(&"127.0.0.1:80".parse()?, &options)?;
/// let reader = std::thread::spawn(move || server.receive());
///
/// let mut client = blocking::Client::connect(&"127.0.0.1:80".parse()?, &options)?;
/// client.send(Message::new(b"hello".to_vec(), Vec::new()))?;
/// let (_, message) = reader.join().unwrap()?;
/// assert_eq!(message.head(), b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Default)]
pub struct InProcess {
    ports: Mutex<BTreeMap<u16, Weak<Mailbox<Vec<End>>>>>,
}

impl Transport for InProcess {
    fn name(&self) -> &'static str {
        "in-process"
    }

    fn connect(&self, peer: SocketAddr) -> Result<Box<dyn Channel>, Disconnect> {
        let port = lock(&self.ports).get(&peer.port()).and_then(Weak::upgrade);
        let port = port.ok_or(io::Error::from(ErrorKind::ConnectionRefused))?;
        let (near, far) = (Mailbox::new()?, Mailbox::new()?);
        lock(&port.content).push(End::new(far.clone(), near.clone()));
        port.ring();
        Ok(Box::new(End::new(near, far)))
    }

    fn listen(&self, mut address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        let mut ports = lock(&self.ports);
        ports.retain(|_, port| port.strong_count() > 0);
        let mut wanted =
            if address.port() == 0 { 1..=u16::MAX } else { address.port()..=address.port() };
        address
            .set_port(wanted.find(|port| !ports.contains_key(port)).ok_or(ErrorKind::AddrInUse)?);
        let own = Mailbox::new()?;
        ports.insert(address.port(), Arc::downgrade(&own));
        Ok(Box::new(Port { own, address }))
    }
}

/// What one thread leaves for another, and the means to wake that one's poller.
struct Mailbox<T> {
    content: Mutex<T>,
    /// Never read: under mio's edge-triggered polling, each write raises an event.
    bell: OwnedFd,
}

impl<T: Default> Mailbox<T> {
    /// It has rung once, as a socket does when it has connected.
    fn new() -> io::Result<Arc<Self>> {
        let bell = eventfd(1, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC)?;
        Ok(Arc::new(Self { content: Mutex::default(), bell }))
    }

    fn ring(&self) {
        // It fails only after 2^64 rings.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

struct Port {
    own: Arc<Mailbox<Vec<End>>>,
    address: SocketAddr,
}

impl Listener for Port {
    fn accept(&mut self) -> io::Result<Option<(Box<dyn Channel>, SocketAddr)>> {
        let end = lock(&self.own.content).pop();
        Ok(end.map(|end| (Box::new(end) as _, SocketAddr::new(self.address.ip(), 0))))
    }

    fn address(&self) -> SocketAddr {
        self.address
    }
}

#[derive(Default)]
struct Queue {
    messages: VecDeque<Message>,
    footprint: u64,
    has_heartbeat: bool,
    is_closed: bool,
}

struct End {
    own: Arc<Mailbox<Queue>>,
    peer: Arc<Mailbox<Queue>>,
    must_ring: bool,
    arrival: Option<Arrival>,
}

/// The body of the head that was last received.
struct Arrival {
    /// What is still to be copied, last first.
    pieces: Vec<Buf>,
    landing: Option<Scatter>,
}

impl End {
    fn new(own: Arc<Mailbox<Queue>>, peer: Arc<Mailbox<Queue>>) -> Self {
        Self { own, peer, must_ring: false, arrival: None }
    }

    fn take_head(&mut self) -> Result<Option<Received>, Disconnect> {
        let mut queue = lock(&self.own.content);
        let has_heartbeat = mem::take(&mut queue.has_heartbeat);
        let Some(message) = queue.messages.pop_front() else {
            return match queue.is_closed {
                true => Err(Disconnect::Closed),
                false => Ok(has_heartbeat.then_some(Received::Activity)),
            };
        };
        let was_full = queue.footprint >= QUEUE_BYTES;
        queue.footprint -= message.footprint();
        drop(queue);
        if was_full {
            self.peer.ring();
        }
        let (body_len, (head, mut pieces)) = (message.body_len(), message.into_parts());
        pieces.reverse();
        self.arrival = Some(Arrival { pieces, landing: None });
        Ok(Some(Received::Head { head, body_len }))
    }
}

impl Channel for End {
    fn notify(&mut self, _: Readiness) {}

    fn has_room(&self) -> bool {
        lock(&self.peer.content).footprint < QUEUE_BYTES
    }

    fn send(&mut self, message: Message) -> Result<(), Full> {
        let mut queue = lock(&self.peer.content);
        if queue.footprint >= QUEUE_BYTES {
            return Err(Full(message));
        }
        queue.footprint += message.footprint();
        queue.messages.push_back(message);
        self.must_ring = true;
        Ok(())
    }

    fn heartbeat(&mut self) {
        lock(&self.peer.content).has_heartbeat = true;
        self.must_ring = true;
    }

    fn flush(&mut self) -> Result<bool, Disconnect> {
        if mem::take(&mut self.must_ring) {
            self.peer.ring();
        }
        let is_stuck = !self.has_room() && lock(&self.own.content).is_closed;
        if is_stuck { Err(Disconnect::Closed) } else { Ok(true) }
    }

    fn receive(&mut self) -> Result<Option<Received>, Disconnect> {
        let Some(Arrival { pieces, landing }) = &mut self.arrival else { return self.take_head() };
        let Some(landing) = landing else { return Ok(None) };
        let mut room = PIECE_BYTES;
        while let Some(piece) = pieces.pop() {
            let len = piece.len().min(room);
            landing.copy_in(&piece[..len]);
            if len < piece.len() {
                pieces.push(piece.slice(len..piece.len()));
                return Ok(Some(Received::Activity));
            }
            room -= len;
        }
        let body = mem::take(landing).into_buffers();
        self.arrival = None;
        Ok(Some(Received::Body(body)))
    }

    fn land(&mut self, buffers: Vec<BufMut>) {
        let arrival = self.arrival.as_mut().filter(|arrival| arrival.landing.is_none());
        let Arrival { pieces, landing } = arrival.expect("no head is waiting");
        let room: usize = buffers.iter().map(|buffer| buffer.len()).sum();
        assert_eq!(
            room,
            pieces.iter().map(|piece| piece.len()).sum::<usize>(),
            "the body's length"
        );
        *landing = Some(Scatter::new(buffers));
    }

    fn close(mut self: Box<Self>) -> Vec<BufMut> {
        self.arrival.take().and_then(|arrival| arrival.landing).unwrap_or_default().into_buffers()
    }
}

impl Drop for End {
    fn drop(&mut self) {
        lock(&self.peer.content).is_closed = true;
        self.peer.ring();
    }
}

// The bell is always writable, so only reading is of interest.
forward_source!(Port, |port, _| (SourceFd(&port.own.bell.as_raw_fd()), Interest::READABLE));
forward_source!(End, |end, _| (SourceFd(&end.own.bell.as_raw_fd()), Interest::READABLE));
