//! A TCP relay that harms the bytes passing through it, on request.
//!
//! It knows nothing of frames, so it can stand before any server. It is a tool for tests, with two
//! threads for each connection.

mod pair;
mod pump;
mod traps;

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use traps::Traps;

/// Which way bytes travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the side that dialled.
    ToServer,
    /// To the side that dialled.
    ToClient,
}

/// What a proxy can do. `Flip` and `Cut` strike once, on whichever connection carries their byte.
/// The others act on all connections, both ways, until they are withdrawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's description names its fields")]
pub enum Harm {
    /// Lets `after` bytes pass in `direction`, and inverts `bit` (modulo 8) of the next.
    Flip { direction: Direction, after: u64, bit: u8 },
    /// Lets `after` bytes pass in `direction`, and closes both ends.
    Cut { direction: Direction, after: u64 },
    /// Holds each read, of up to 64 KiB, for this long.
    Delay(Duration),
    /// Stops reading, so that writers block. No byte is lost.
    Stall,
    /// Drops all bytes and keeps the sockets open. Withdrawing it closes the connections that lost
    /// any, since TCP never goes on past a gap.
    Swallow,
}

/// Relays each connection to one server, until it is dropped.
pub struct Proxy {
    address: SocketAddr,
    traps: Arc<Traps>,
    acceptor: Option<JoinHandle<()>>,
}

/// A harm that is in force. Dropping this withdraws it.
#[must_use]
pub struct Injection {
    traps: Arc<Traps>,
    id: u64,
    fired: Arc<OnceLock<Instant>>,
}

impl Proxy {
    /// Listens on `listen`. While `server` is down, each connection is closed at once.
    pub fn start(listen: SocketAddr, server: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind(listen)?;
        let (address, traps) = (listener.local_addr()?, Arc::<Traps>::default());
        let shared = traps.clone();
        let accept = move || pump::accept(&listener, server, &shared);
        let acceptor = thread::Builder::new().name("proxy".into()).spawn(accept)?;
        Ok(Self { address, traps, acceptor: Some(acceptor) })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Puts `harm` in force.
    pub fn inject(&self, harm: Harm) -> Injection {
        let fired = Arc::<OnceLock<Instant>>::default();
        Injection { traps: self.traps.clone(), id: self.traps.set(harm, fired.clone()), fired }
    }

    /// The bytes that it has passed on so far, or begun to.
    pub fn forwarded(&self, direction: Direction) -> u64 {
        self.traps.forwarded(direction)
    }

    /// The connections that it has made to the server so far.
    pub fn connections(&self) -> u64 {
        self.traps.connections()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.traps.close();
        // Only a connection wakes the acceptor.
        if TcpStream::connect_timeout(&self.address, pump::DIAL_TIMEOUT).is_ok() {
            let _ = self.acceptor.take().map(JoinHandle::join);
        }
    }
}

impl Injection {
    /// When it first harmed a byte. A flip or a cut counts only once its bytes were written.
    pub fn fired_at(&self) -> Option<Instant> {
        self.fired.get().copied()
    }
}

impl Drop for Injection {
    fn drop(&mut self) {
        self.traps.withdraw(self.id);
    }
}
