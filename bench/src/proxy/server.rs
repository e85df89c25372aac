//! The running proxy, and the handles to its faults.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use super::fault::{Direction, NetworkFault};
use super::relay;
use super::table::FaultTable;

/// A fault-injecting TCP proxy. It relays each connection to one server, until it is dropped.
pub struct Proxy {
    address: SocketAddr,
    table: Arc<FaultTable>,
    acceptor: Option<JoinHandle<()>>,
}

/// A handle to a fault that is active in a [`Proxy`]. Dropping the handle withdraws the fault.
#[must_use]
pub struct Injection {
    table: Arc<FaultTable>,
    id: u64,
    fired: Arc<OnceLock<Instant>>,
}

impl Proxy {
    /// Listens on `listen`. While `server` is down, each connection is closed at once.
    pub fn start(listen: SocketAddr, server: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind(listen)?;
        let (address, table) = (listener.local_addr()?, Arc::<FaultTable>::default());
        let shared = table.clone();
        let accept = move || relay::accept(&listener, server, &shared);
        let acceptor = thread::Builder::new().name("proxy".into()).spawn(accept)?;
        Ok(Self { address, table, acceptor: Some(acceptor) })
    }

    /// The address on which the proxy listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Activates `fault`, for as long as the returned handle lives.
    pub fn inject(&self, fault: NetworkFault) -> Injection {
        let fired = Arc::<OnceLock<Instant>>::default();
        let id = self.table.insert(fault, fired.clone());
        Injection { table: self.table.clone(), id, fired }
    }

    /// The bytes that the proxy has forwarded so far, including those that it is still writing.
    pub fn forwarded(&self, direction: Direction) -> u64 {
        self.table.forwarded(direction)
    }

    /// The number of connections that the proxy has made to the server so far.
    pub fn connections(&self) -> u64 {
        self.table.connections()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.table.close();
        // The acceptor blocks in `accept`, and only a connection wakes it.
        if TcpStream::connect_timeout(&self.address, relay::DIAL_TIMEOUT).is_ok()
            && let Some(acceptor) = self.acceptor.take()
        {
            let _ = acceptor.join();
        }
    }
}

impl Injection {
    /// When the fault first affected a byte. A flip or a cut counts only once its bytes were written.
    pub fn fired_at(&self) -> Option<Instant> {
        self.fired.get().copied()
    }
}

impl Drop for Injection {
    fn drop(&mut self) {
        self.table.withdraw(self.id);
    }
}
