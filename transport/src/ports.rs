//! Listens on one port at several of a host's addresses, as if they were one.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use mio::{Interest, Registry, Token};

use crate::{Channel, Error, Listener, Options};

/// How often port 0 is drawn: one that is free at the first address may be taken at another.
const DRAWS: u32 = 16;

pub(crate) struct Ports {
    /// Never empty.
    listeners: Vec<Box<dyn Listener>>,
    /// The one that is asked first, so that a busy address does not starve the others.
    turn: usize,
}

impl Ports {
    /// At `first` and at [`Options::more_hosts`].
    pub fn bind(first: SocketAddr, options: &Options) -> Result<Self, Error> {
        let mut addresses = vec![first];
        for &host in &options.more_hosts {
            if addresses.iter().all(|known| known.ip() != host) {
                addresses.push(SocketAddr::new(host, first.port()));
            }
        }
        addresses.iter().try_for_each(|&address| options.permit(address))?;
        for _ in 1..if first.port() == 0 { DRAWS } else { 0 } {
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
            address.set_port(listeners.first().map_or(address.port(), |it| it.address().port()));
            let failed = |cause| Error::Listen { address: address.to_string(), cause };
            listeners.push(options.transport.listen(address).map_err(failed)?);
        }
        Ok(Self { listeners, turn: 0 })
    }

    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        let mut listeners = self.listeners.iter_mut();
        listeners.try_for_each(|it| registry.register(&mut **it, token, Interest::READABLE))
    }

    /// The first one.
    pub fn address(&self) -> SocketAddr {
        self.listeners[0].address()
    }

    /// As [`Listener::accept`]. An address that fails is reported once the others have nobody.
    pub fn accept(&mut self) -> io::Result<Option<(Box<dyn Channel>, SocketAddr)>> {
        let mut outcome = Ok(None);
        for _ in 0..self.listeners.len() {
            self.turn = (self.turn + 1) % self.listeners.len();
            match self.listeners[self.turn].accept() {
                Ok(None) => {}
                Ok(accepted) => return Ok(accepted),
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }
}
