//! The shared-memory back end, for processes of one user on one host.
//!
//! It carries the same frames as TCP, through two [rings](ring) in a memory file that the dialler
//! makes. `docs/shared-memory.md` has the design and the limits.

#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod mapping;
mod ring;
mod socket;
mod stream;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::ops::Range;

use mio::net::{UnixListener, UnixStream};

use crate::secret::random_bytes;
use crate::source::forward_source;
use crate::{BitFlipper, StreamChannel, Transport};
use crate::{BufMut, Channel, Disconnect, Full, Listener, Message, Readiness, Received};
use mapping::Mapping;
use ring::{MEMORY_LEN, Side};
use stream::ShmStream;

/// A listener that asks for port 0 gets one of these.
const FREE_PORTS: Range<u16> = 32_768..61_000;

/// The shared-memory back end.
#[derive(Debug, Default)]
pub(crate) struct Shm {
    pub bit_flipper: Option<BitFlipper>,
}

/// The frames of a [`StreamChannel`], with events that may come from the rings as well as from the
/// socket.
struct ShmChannel(StreamChannel<ShmStream>);

struct ShmListener {
    socket: UnixListener,
    address: SocketAddr,
    bit_flipper: Option<BitFlipper>,
}

impl Transport for Shm {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn connect(&self, peer: SocketAddr) -> Result<Box<dyn Channel>, Disconnect> {
        // A link does not dial again after an address beyond loopback, or a listener of another user.
        let unavailable = |error: io::Error| Disconnect::Unavailable(error.to_string());
        let socket = UnixStream::connect_addr(&socket::name_of(peer).map_err(unavailable)?);
        let socket = socket.map_err(|error| match error.kind() {
            kind @ ErrorKind::ConnectionRefused => {
                io::Error::new(kind, "Connection refused (nothing listens there in shared memory)")
            }
            _ => error,
        })?;
        socket::check_same_user(&socket).map_err(unavailable)?;
        let file = mapping::create_file(MEMORY_LEN)?;
        let memory = Mapping::new(&file, MEMORY_LEN)?;
        socket::send_memory(&socket, file)?;
        Ok(Box::new(ShmChannel::new(socket, Some(memory), Side::Dialler, self.bit_flipper.clone())))
    }

    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        let bind = |port| {
            let address = SocketAddr::new(address.ip(), port);
            let socket = UnixListener::bind_addr(&socket::name_of(address)?)?;
            Ok(Box::new(ShmListener { socket, address, bit_flipper: self.bit_flipper.clone() })
                as _)
        };
        if address.port() != 0 {
            return bind(address.port());
        }
        let skipped = usize::from(u16::from_le_bytes(random_bytes())) % FREE_PORTS.len();
        let mut attempts = FREE_PORTS.cycle().skip(skipped).take(FREE_PORTS.len()).map(bind);
        let is_taken = |error: &io::Error| error.kind() == ErrorKind::AddrInUse;
        let found = attempts.find(|attempt| !attempt.as_ref().is_err_and(is_taken));
        found.unwrap_or_else(|| Err(ErrorKind::AddrInUse.into()))
    }
}

impl Listener for ShmListener {
    /// A dialler has no address of its own, so it is given the listener's host and port 0.
    fn accept(&mut self) -> io::Result<Option<(Box<dyn Channel>, SocketAddr)>> {
        match self.socket.accept() {
            Ok((socket, _)) => {
                let channel =
                    ShmChannel::new(socket, None, Side::Listener, self.bit_flipper.clone());
                Ok(Some((Box::new(channel), SocketAddr::new(self.address.ip(), 0))))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn address(&self) -> SocketAddr {
        self.address
    }
}

impl ShmChannel {
    fn new(
        socket: UnixStream,
        memory: Option<Mapping>,
        side: Side,
        bit_flipper: Option<BitFlipper>,
    ) -> Self {
        Self(StreamChannel::new(ShmStream::new(socket, memory, side, bit_flipper)))
    }

    /// Passes on an event from the rings, and returns whether a direction is ready.
    #[inline(always)]
    fn take_event(&mut self, readiness: Readiness) -> bool {
        self.0.notify(readiness);
        readiness.readable || readiness.writable
    }
}

impl Channel for ShmChannel {
    fn notify(&mut self, readiness: Readiness) {
        let readiness = self.0.stream_mut().notify(readiness);
        self.0.notify(readiness);
    }

    fn peek(&mut self) -> Option<bool> {
        self.0.stream_mut().peek().map(|readiness| self.take_event(readiness))
    }

    fn resume_events(&mut self) -> bool {
        let readiness = self.0.stream_mut().resume_events();
        self.take_event(readiness)
    }

    fn has_room(&self) -> bool {
        self.0.has_room()
    }

    fn send(&mut self, message: Message) -> Result<(), Full> {
        self.0.send(message)
    }

    fn heartbeat(&mut self) {
        self.0.heartbeat();
    }

    fn flush(&mut self) -> Result<bool, Disconnect> {
        self.0.flush()
    }

    fn receive(&mut self) -> Result<Option<Received>, Disconnect> {
        self.0.receive()
    }

    fn land(&mut self, buffers: Vec<BufMut>) {
        self.0.land(buffers);
    }

    fn close(self: Box<Self>) -> Vec<BufMut> {
        Box::new(self.0).close()
    }
}

forward_source!(ShmChannel, |channel, interest| (channel.0, interest));
forward_source!(ShmListener, |listener, interest| (listener.socket, interest));
