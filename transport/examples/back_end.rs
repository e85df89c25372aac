//! A back end of one's own, over Unix sockets, and an echo through it.
//!
//! This back end copies what it sends, and has no checksums. `StreamChannel` would do better, but
//! the example shows all that a `Channel` has to do.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::mem;
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr as Name;
use std::sync::Arc;

use outrigger_transport::mio::event::Source;
use outrigger_transport::mio::net::{UnixListener, UnixStream};
use outrigger_transport::mio::{Interest, Registry, Token};
use outrigger_transport::{
    Address, BufMut, Channel, Disconnect, Full, Listener, Message, Options, QUEUE_BYTES, Readiness,
    Received, Secret, Transport, blocking,
};

/// On the wire, a message is the lengths of its head and body, and then both. This first length
/// stands for a heartbeat.
const HEARTBEAT: u64 = u64::MAX;

/// The back end. It turns each address into the name of an abstract Unix socket.
#[derive(Debug)]
struct Unix;

impl Transport for Unix {
    fn name(&self) -> &'static str {
        "unix"
    }

    fn connect(&self, peer: SocketAddr) -> Result<Box<dyn Channel>, Disconnect> {
        Ok(channel(UnixStream::connect_addr(&name_of(peer)?)?))
    }

    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        Ok(Box::new(Polled {
            socket: UnixListener::bind_addr(&name_of(address)?)?,
            state: address,
        }))
    }
}

fn name_of(address: SocketAddr) -> io::Result<Name> {
    Name::from_abstract_name(format!("example {} {address}", std::process::id()))
}

fn channel(socket: UnixStream) -> Box<dyn Channel> {
    Box::new(Polled { socket, state: ChannelState::default() })
}

/// A socket that mio can poll, with the state of its listener or channel.
struct Polled<S, T> {
    socket: S,
    state: T,
}

impl<S: Source, T> Source for Polled<S, T> {
    fn register(&mut self, to: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        self.socket.register(to, token, interest)
    }

    fn reregister(&mut self, to: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        self.socket.reregister(to, token, interest)
    }

    fn deregister(&mut self, from: &Registry) -> io::Result<()> {
        self.socket.deregister(from)
    }
}

impl Listener for Polled<UnixListener, SocketAddr> {
    fn accept(&mut self) -> io::Result<Option<(Box<dyn Channel>, SocketAddr)>> {
        Ok(unless_blocked(self.socket.accept())?.map(|(socket, _)| (channel(socket), self.state)))
    }

    fn address(&self) -> SocketAddr {
        self.state
    }
}

/// The bytes that a channel has yet to send, and the message that it is receiving.
#[derive(Default)]
struct ChannelState {
    outgoing: VecDeque<u8>,
    incoming: Incoming,
    /// How much of the buffer that is being read has arrived.
    bytes_read: usize,
}

/// The part of a message that a channel is reading.
enum Incoming {
    Lengths([[u8; 8]; 2]),
    Head { head: Vec<u8>, body_len: u64 },
    AwaitingBuffers { body_len: u64 },
    Body { buffers: Vec<BufMut>, next: usize },
}

impl Default for Incoming {
    fn default() -> Self {
        Self::Lengths(Default::default())
    }
}

impl ChannelState {
    fn queue_lengths(&mut self, lengths: [u64; 2]) {
        self.outgoing.extend(lengths.map(u64::to_le_bytes).as_flattened());
    }

    /// Moves on from a buffer that is full.
    fn advance(&mut self) -> Result<Received, Disconnect> {
        self.bytes_read = 0;
        match mem::take(&mut self.incoming) {
            Incoming::Lengths(lengths) => match lengths.map(u64::from_le_bytes) {
                [HEARTBEAT, _] => {}
                [len, body_len] if len <= Message::MAX_HEAD as u64 => {
                    self.incoming = Incoming::Head { head: vec![0; len as usize], body_len };
                }
                _ => return Err(Disconnect::Protocol("a head is too long".into())),
            },
            Incoming::Head { head, body_len } => {
                self.incoming = Incoming::AwaitingBuffers { body_len };
                return Ok(Received::Head { head, body_len });
            }
            Incoming::Body { buffers, next } if next + 1 < buffers.len() => {
                self.incoming = Incoming::Body { buffers, next: next + 1 };
            }
            Incoming::Body { buffers, .. } => return Ok(Received::Body(buffers)),
            waiting @ Incoming::AwaitingBuffers { .. } => self.incoming = waiting,
        }
        Ok(Received::Activity)
    }
}

impl Channel for Polled<UnixStream, ChannelState> {
    /// This channel always tries the socket, so it needs no hint.
    fn notify(&mut self, _: Readiness) {}

    fn has_room(&self) -> bool {
        (self.state.outgoing.len() as u64) < QUEUE_BYTES
    }

    fn send(&mut self, message: Message) -> Result<(), Full> {
        if !self.has_room() {
            return Err(Full(message));
        }
        self.state.queue_lengths([message.head().len() as u64, message.body_len()]);
        self.state.outgoing.extend(message.head());
        for buffer in message.body() {
            self.state.outgoing.extend(&buffer[..]);
        }
        Ok(())
    }

    fn heartbeat(&mut self) {
        if self.state.outgoing.is_empty() {
            self.state.queue_lengths([HEARTBEAT, 0]);
        }
    }

    fn flush(&mut self) -> Result<bool, Disconnect> {
        let outgoing = &mut self.state.outgoing;
        while !outgoing.is_empty()
            && let Some(written) = unless_blocked(self.socket.write(outgoing.as_slices().0))?
        {
            outgoing.drain(..written);
        }
        Ok(outgoing.is_empty())
    }

    fn receive(&mut self) -> Result<Option<Received>, Disconnect> {
        let target = match &mut self.state.incoming {
            Incoming::Lengths(lengths) => lengths.as_flattened_mut(),
            Incoming::Head { head, .. } => head,
            Incoming::AwaitingBuffers { .. } => return Ok(None),
            Incoming::Body { buffers, next } => {
                buffers.get_mut(*next).map_or(&mut [][..], |buffer| buffer)
            }
        };
        if self.state.bytes_read == target.len() {
            return self.state.advance().map(Some);
        }
        match unless_blocked(self.socket.read(&mut target[self.state.bytes_read..]))? {
            None => Ok(None),
            Some(0) => Err(Disconnect::Closed),
            Some(len) => {
                self.state.bytes_read += len;
                Ok(Some(Received::Activity))
            }
        }
    }

    fn land(&mut self, buffers: Vec<BufMut>) {
        let buffers_len = buffers.iter().map(|buffer| buffer.len() as u64).sum();
        assert!(
            matches!(self.state.incoming, Incoming::AwaitingBuffers { body_len } if body_len == buffers_len)
        );
        self.state.incoming = Incoming::Body { buffers, next: 0 };
    }

    fn close(self: Box<Self>) -> Vec<BufMut> {
        if let Incoming::Body { buffers, .. } = self.state.incoming { buffers } else { Vec::new() }
    }
}

fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut options = Options::new(Arc::new(Unix), "echo");
    options.secret = Some(Secret::random());

    let address = Address::new("127.0.0.1", 7);
    let mut server = blocking::Server::bind(&address, &options)?;
    std::thread::spawn(move || {
        while let Ok((client, message)) = server.receive() {
            server.send(client, message).expect("one answer always fits");
        }
    });

    // More than a socket holds, so that both sides wait for events on the way.
    let numbers: Vec<u32> = (0..1_000_000).collect();
    let mut client = blocking::Client::connect(&address, &options)?;
    client.send(Message::new(b"numbers".to_vec(), vec![client.pool().copy(&numbers)?]))?;
    let reply = client.receive()?;
    assert!(reply.head() == b"numbers" && reply.body()[0].as_slice::<u32>() == numbers);
    println!("{address} echoed {} bytes over {}", reply.body_len(), options.transport.name());
    Ok(())
}
