//! A back end between the threads of one process.
//!
//! A message waits in a shared queue, and its receiver copies the body from the sender's buffers
//! straight into its own. No byte leaves memory, so there are no frames.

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
const MAX_COPY_BYTES: usize = 1 << 20;

/// A back end that connects the threads which hold the same instance. It opens no socket: an
/// address only names a listener of this instance, by its port.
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
    /// Each listener's queue of connections that it has yet to accept, by port.
    ports: Mutex<BTreeMap<u16, Weak<Mailbox<Vec<InProcessChannel>>>>>,
}

impl Transport for InProcess {
    fn name(&self) -> &'static str {
        "in-process"
    }

    fn connect(&self, peer: SocketAddr) -> Result<Box<dyn Channel>, Disconnect> {
        let port = lock(&self.ports).get(&peer.port()).and_then(Weak::upgrade);
        let port = port.ok_or(io::Error::from(ErrorKind::ConnectionRefused))?;
        let (dialler_inbox, listener_inbox) = (Mailbox::new()?, Mailbox::new()?);
        lock(&port.content)
            .push(InProcessChannel::new(listener_inbox.clone(), dialler_inbox.clone()));
        port.wake();
        Ok(Box::new(InProcessChannel::new(dialler_inbox, listener_inbox)))
    }

    fn listen(&self, mut address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        let mut ports = lock(&self.ports);
        ports.retain(|_, port| port.strong_count() > 0);
        let mut candidates = match address.port() {
            0 => 1..=u16::MAX,
            port => port..=port,
        };
        let free_port = candidates.find(|port| !ports.contains_key(port));
        address.set_port(free_port.ok_or(ErrorKind::AddrInUse)?);
        let inbox = Mailbox::new()?;
        ports.insert(address.port(), Arc::downgrade(&inbox));
        Ok(Box::new(InProcessListener { inbox, address }))
    }
}

/// Data that one thread leaves for another, and the means to wake the other thread's poller.
struct Mailbox<T> {
    content: Mutex<T>,
    /// This is never read: under mio's edge-triggered polling, each write raises an event.
    eventfd: OwnedFd,
}

impl<T: Default> Mailbox<T> {
    /// A new mailbox raises one event, as a socket does when it has connected.
    fn new() -> io::Result<Arc<Self>> {
        let eventfd = eventfd(1, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC)?;
        Ok(Arc::new(Self { content: Mutex::default(), eventfd }))
    }

    fn wake(&self) {
        // The write fails only when the counter overflows, after 2^64 wake-ups.
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }
}

/// The in-process back end's [`Listener`].
struct InProcessListener {
    inbox: Arc<Mailbox<Vec<InProcessChannel>>>,
    address: SocketAddr,
}

impl Listener for InProcessListener {
    fn accept(&mut self) -> io::Result<Option<(Box<dyn Channel>, SocketAddr)>> {
        let channel = lock(&self.inbox.content).pop();
        Ok(channel.map(|channel| (Box::new(channel) as _, SocketAddr::new(self.address.ip(), 0))))
    }

    fn address(&self) -> SocketAddr {
        self.address
    }
}

/// The messages that are on their way in one direction of a connection.
#[derive(Default)]
struct MessageQueue {
    messages: VecDeque<Message>,
    /// The sum of the messages' [`Message::footprint`]s.
    footprint: u64,
    has_heartbeat: bool,
    /// Whether the sending end has been dropped.
    is_closed: bool,
}

/// One end of an in-process connection. It receives from `inbox`, and sends to `peer_inbox`.
struct InProcessChannel {
    inbox: Arc<Mailbox<MessageQueue>>,
    peer_inbox: Arc<Mailbox<MessageQueue>>,
    /// Whether something was queued since the last `flush`.
    must_wake_peer: bool,
    incoming: Option<IncomingBody>,
}

/// The body of the head that was last received.
struct IncomingBody {
    /// The sender's buffers that are still to be copied, in reverse order.
    pieces: Vec<Buf>,
    /// The receiver's buffers. `None` until `land` has been called.
    destination: Option<Scatter>,
}

impl InProcessChannel {
    fn new(inbox: Arc<Mailbox<MessageQueue>>, peer_inbox: Arc<Mailbox<MessageQueue>>) -> Self {
        Self { inbox, peer_inbox, must_wake_peer: false, incoming: None }
    }

    /// Takes the next message off the queue, and keeps its body for `receive` to copy.
    fn take_head(&mut self) -> Result<Option<Received>, Disconnect> {
        let mut queue = lock(&self.inbox.content);
        let has_heartbeat = mem::take(&mut queue.has_heartbeat);
        let Some(message) = queue.messages.pop_front() else {
            if queue.is_closed {
                return Err(Disconnect::Closed);
            }
            return Ok(has_heartbeat.then_some(Received::Activity));
        };
        let was_full = queue.footprint >= QUEUE_BYTES;
        queue.footprint -= message.footprint();
        drop(queue);
        if was_full {
            self.peer_inbox.wake();
        }
        let body_len = message.body_len();
        let (head, mut pieces) = message.into_parts();
        pieces.reverse();
        self.incoming = Some(IncomingBody { pieces, destination: None });
        Ok(Some(Received::Head { head, body_len }))
    }
}

impl Channel for InProcessChannel {
    fn notify(&mut self, _: Readiness) {}

    fn has_room(&self) -> bool {
        lock(&self.peer_inbox.content).footprint < QUEUE_BYTES
    }

    fn send(&mut self, message: Message) -> Result<(), Full> {
        let mut queue = lock(&self.peer_inbox.content);
        if queue.footprint >= QUEUE_BYTES {
            return Err(Full(message));
        }
        queue.footprint += message.footprint();
        queue.messages.push_back(message);
        self.must_wake_peer = true;
        Ok(())
    }

    fn heartbeat(&mut self) {
        lock(&self.peer_inbox.content).has_heartbeat = true;
        self.must_wake_peer = true;
    }

    fn flush(&mut self) -> Result<bool, Disconnect> {
        if mem::take(&mut self.must_wake_peer) {
            self.peer_inbox.wake();
        }
        let is_stuck = !self.has_room() && lock(&self.inbox.content).is_closed;
        if is_stuck { Err(Disconnect::Closed) } else { Ok(true) }
    }

    fn receive(&mut self) -> Result<Option<Received>, Disconnect> {
        let Some(IncomingBody { pieces, destination }) = &mut self.incoming else {
            return self.take_head();
        };
        let Some(destination) = destination else { return Ok(None) };
        let mut bytes_left_to_copy = MAX_COPY_BYTES;
        while let Some(piece) = pieces.pop() {
            let len = piece.len().min(bytes_left_to_copy);
            destination.copy_in(&piece[..len]);
            if len < piece.len() {
                pieces.push(piece.slice(len..piece.len()));
                return Ok(Some(Received::Activity));
            }
            bytes_left_to_copy -= len;
        }
        let body = mem::take(destination).into_buffers();
        self.incoming = None;
        Ok(Some(Received::Body(body)))
    }

    fn land(&mut self, buffers: Vec<BufMut>) {
        let incoming = self.incoming.as_mut().filter(|incoming| incoming.destination.is_none());
        let IncomingBody { pieces, destination } = incoming.expect("no head is waiting");
        let buffers_len: usize = buffers.iter().map(|buffer| buffer.len()).sum();
        assert_eq!(
            buffers_len,
            pieces.iter().map(|piece| piece.len()).sum::<usize>(),
            "the body's length"
        );
        *destination = Some(Scatter::new(buffers));
    }

    fn close(mut self: Box<Self>) -> Vec<BufMut> {
        self.incoming
            .take()
            .and_then(|incoming| incoming.destination)
            .unwrap_or_default()
            .into_buffers()
    }
}

impl Drop for InProcessChannel {
    fn drop(&mut self) {
        lock(&self.peer_inbox.content).is_closed = true;
        self.peer_inbox.wake();
    }
}

// An eventfd is always writable, so only reading is of interest.
forward_source!(InProcessListener, |port, _| (
    SourceFd(&port.inbox.eventfd.as_raw_fd()),
    Interest::READABLE
));
forward_source!(InProcessChannel, |channel, _| (
    SourceFd(&channel.inbox.eventfd.as_raw_fd()),
    Interest::READABLE
));
