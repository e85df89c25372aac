//! What a back end implements: [`Transport`], [`Listener`] and [`Channel`].

use std::fmt::Debug;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use mio::event::Source;

use crate::{Address, BufMut, Disconnect, Error, Lookup, Message};

/// The limit of a channel's send queue. A channel refuses messages while the
/// [`Message::footprint`]s in its queue add up to this many bytes or more.
pub const QUEUE_BYTES: u64 = 4 << 20;

/// One connection. It moves whole messages, in order and checked, and never blocks.
///
/// 1. Register it with a [`mio::Poll`], for reading and writing, and pass each event to
///    [`notify`](Self::notify). Messages may be queued while it is still connecting.
/// 2. After an event, a `send` or a `land`, call [`receive`](Self::receive) until it gives `None`,
///    and then [`flush`](Self::flush). No further event is promised before both were called.
/// 3. Answer every [`Received::Head`] with [`land`](Self::land), when ready for its body. Until
///    then nothing more is received, and the sender's queue fills up.
///
/// After `receive` fails the channel is dead. After `flush` fails it can send no more, but
/// `receive` may still give what the peer sent before it disconnected.
///
/// Over a stream of bytes, [`StreamChannel`](crate::StreamChannel) does all of this. The crate's
/// `examples/back_end.rs` does it by hand.
pub trait Channel: Source + Send {
    /// Passes on a poll event. A spurious one is harmless.
    fn notify(&mut self, readiness: Readiness);

    /// Whether `send` would take a message. A message of any size is taken while the queue holds
    /// less than [`QUEUE_BYTES`].
    fn has_room(&self) -> bool;

    /// Queues a message, or hands it back. The channel may hold the message's buffers until they
    /// are sent.
    fn send(&mut self, message: Message) -> Result<(), Full>;

    /// Queues a heartbeat, unless other data that shows this side to be alive is already on its
    /// way.
    fn heartbeat(&mut self);

    /// Sends what it can, and says whether the queue is now empty. That does not prove delivery.
    fn flush(&mut self) -> Result<bool, Disconnect>;

    /// The next thing that arrived, after a bounded amount of work.
    fn receive(&mut self) -> Result<Option<Received>, Disconnect>;

    /// Like `receive`, but also looks for input that no event has announced yet. A thread that
    /// spins calls this in a loop.
    fn probe(&mut self) -> Result<Option<Received>, Disconnect> {
        self.notify(Readiness { readable: true, ..Readiness::default() });
        self.receive()
    }

    /// Whether an event is due, if the back end can tell by looking at memory. On `true` it has
    /// taken the event as `notify` would. A thread that spins calls this in a loop.
    ///
    /// After a `Some`, the only event that is promised is that of a hang-up, which spares the peer a
    /// system call for each message. Call [`resume_events`](Self::resume_events) before sleeping.
    fn peek(&mut self) -> Option<bool> {
        None
    }

    /// Makes the channel raise poll events again after a `peek`. Returns whether an event is due
    /// already, as `peek` does.
    fn resume_events(&mut self) -> bool {
        false
    }

    /// Supplies the buffers that receive the announced body. An empty body takes an empty list.
    ///
    /// # Panics
    /// If no head is waiting, or the buffers' lengths do not add up to its `body_len`.
    fn land(&mut self, buffers: Vec<BufMut>);

    /// Called once the peer has passed the token's check, and all that it sent before its own call has been
    /// received. Until then a back end must not let the peer reach this process's memory, and need
    /// carry no bodies.
    fn trust_peer(&mut self) -> Result<(), Disconnect> {
        Ok(())
    }

    /// If the channel is encrypted, a value that only the two ends of its session share. The token
    /// is proved over this value, so a relay that decrypts the traffic cannot pass the proof on. It
    /// is known once anything has been sent or received.
    fn channel_binding(&self) -> Option<[u8; 32]> {
        None
    }

    /// What this end has sent so far, if the back end can tell.
    fn segments(&self) -> Option<Segments> {
        None
    }

    /// Ends the connection at once, and hands back the buffers of a body that never finished.
    fn close(self: Box<Self>) -> Vec<BufMut>;
}

/// Counts the data packets (TCP segments) that one end of a connection has sent. Each count wraps.
/// A back end starts from the default, and sets the counts that it knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segments {
    /// All packets, retransmissions included.
    pub sent: u32,
    /// The retransmissions.
    pub resent: u32,
    /// The retransmissions for which the peer reported that it also had the original. Those
    /// originals were late, not lost.
    pub spurious: u32,
}

/// What [`Channel::receive`] found. Every variant shows that the peer is alive. Treat a variant
/// that you do not know as `Activity`.
#[derive(Debug)]
#[non_exhaustive]
pub enum Received {
    /// A message begins.
    Head {
        /// The checked head, of at most [`Message::MAX_HEAD`] bytes.
        head: Vec<u8>,
        /// The body's length in bytes, as the sender claims it. Check it before allocating.
        body_len: u64,
    },
    /// The message is complete: the buffers given to [`Channel::land`], filled and checked.
    Body(Vec<BufMut>),
    /// A heartbeat, or part of a message. Call again.
    Activity,
}

/// A message that did not fit in the queue. Send it again when there is room.
#[derive(Debug, thiserror::Error)]
#[error("the send queue is full")]
pub struct Full(pub Message);

/// What a poll event said about a connection. It is only a hint: the channel finds out for itself
/// by reading or writing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Readiness {
    /// There may be something to read.
    pub readable: bool,
    /// There may be room to write.
    pub writable: bool,
    /// The peer hung up, or the connection failed.
    pub closed: bool,
}

impl From<&mio::event::Event> for Readiness {
    fn from(event: &mio::event::Event) -> Self {
        Self {
            readable: event.is_readable(),
            writable: event.is_writable(),
            closed: event.is_read_closed() || event.is_write_closed() || event.is_error(),
        }
    }
}

/// A listening port. Register it for reading, and after an event accept until `None`.
pub trait Listener: Source + Send {
    /// The next connection and its peer's address. An error leaves the listener usable.
    fn accept(&mut self) -> io::Result<Option<(Box<dyn Channel>, SocketAddr)>>;

    /// The address on which this listens, with the real port if 0 was asked for.
    fn address(&self) -> SocketAddr;
}

/// A back end: a way to connect and to listen, such as TCP. [`TransportKind`](crate::TransportKind)
/// opens the built-in back ends.
pub trait Transport: Debug + Send + Sync {
    /// The name for logs and reports, such as `tcp`.
    fn name(&self) -> &'static str;

    /// Starts to connect. The channel reports any later failure. The caller enforces the timeout.
    fn connect(&self, peer: SocketAddr) -> Result<Box<dyn Channel>, Disconnect>;

    /// Starts to listen.
    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>>;

    /// Whether a connection from `peer` must be encrypted, or must not be. The handshake refuses
    /// any other. `None`, the default, accepts both.
    fn requires_encryption(&self, _peer: IpAddr) -> Option<bool> {
        None
    }

    /// An address at which processes on this host can reach each other: loopback by default.
    fn local_host(&self) -> Result<IpAddr, Error> {
        Ok(Ipv4Addr::LOCALHOST.into())
    }

    /// Starts to look a peer up, without blocking. By default it asks the system's resolver.
    fn resolve(&self, address: &Address) -> Lookup {
        Lookup::system(address)
    }
}
