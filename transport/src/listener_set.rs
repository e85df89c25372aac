//! Listens on one port at several of a host's addresses, as if they were one address.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use mio::{Interest, Registry, Token};

use crate::{Channel, Error, Listener, Options};

/// How many times to ask for any free port (port 0). A port that is free at the first address may
/// be taken at another.
const FREE_PORT_ATTEMPTS: u32 = 16;

/// A server's listeners: one for each of its addresses, all on the same port.
pub(crate) struct ListenerSet {
    /// The list is never empty.
    listeners: Vec<Box<dyn Listener>>,
    /// The index of the listener that `accept` asked last. The next call starts after it, so that a
    /// busy address does not starve the others.
    last_asked: usize,
}

impl ListenerSet {
    /// Listens at `first`, and on the same port at [`Options::more_hosts`].
    pub fn bind(first: SocketAddr, options: &Options) -> Result<Self, Error> {
        let mut addresses = vec![first];
        for &host in &options.more_hosts {
            if addresses.iter().all(|known| known.ip() != host) {
                addresses.push(SocketAddr::new(host, first.port()));
            }
        }
        for &address in &addresses {
            options.permit(address)?;
        }
        let retries = if first.port() == 0 { FREE_PORT_ATTEMPTS - 1 } else { 0 };
        for _ in 0..retries {
            match Self::listen(&addresses, options) {
                Err(Error::Listen { cause, .. }) if cause.kind() == ErrorKind::AddrInUse => {}
                other => return other,
            }
        }
        Self::listen(&addresses, options)
    }

    fn listen(addresses: &[SocketAddr], options: &Options) -> Result<Self, Error> {
        let mut listeners: Vec<Box<dyn Listener>> = Vec::new();
        for mut address in addresses.iter().copied() {
            if let Some(first) = listeners.first() {
                address.set_port(first.address().port());
            }
            let failed = |cause| Error::Listen { address: address.to_string(), cause };
            listeners.push(options.transport.listen(address).map_err(failed)?);
        }
        Ok(Self { listeners, last_asked: 0 })
    }

    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        for listener in &mut self.listeners {
            registry.register(&mut **listener, token, Interest::READABLE)?;
        }
        Ok(())
    }

    /// The address of the first listener.
    pub fn address(&self) -> SocketAddr {
        self.listeners[0].address()
    }

    /// Like [`Listener::accept`]. One listener's error is reported only if no other listener has a
    /// connection waiting.
    pub fn accept(&mut self) -> io::Result<Option<(Box<dyn Channel>, SocketAddr)>> {
        let mut outcome = Ok(None);
        for _ in 0..self.listeners.len() {
            self.last_asked = (self.last_asked + 1) % self.listeners.len();
            match self.listeners[self.last_asked].accept() {
                Ok(None) => {}
                Ok(accepted) => return Ok(accepted),
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }
}
