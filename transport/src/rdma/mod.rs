//! The RDMA back end: reliable connections over InfiniBand, RoCE or iWARP, set up over TCP.
//!
//! [`verbs`] owns the libraries' objects, [`protocol`] decides what to post without doing I/O, and
//! [`channel`] joins the two. `docs/rdma.md` has the protocol and the limits.

mod channel;
mod endpoint;
mod error;
mod host;
mod iwarp;
mod ports;
mod protocol;
mod retry_timer;
#[cfg(test)]
mod tests;
mod verbs;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::{fmt, io};

use channel::RdmaChannel;
use error::RdmaError;
use host::Host;
use verbs::Device;

use crate::setting::{RDMA_ACK_TIMEOUT, RDMA_SERVICE_LEVEL};
use crate::source::forward_source;
use crate::tcp::{self, ListeningSocket};
use crate::{Channel, Disconnect, Error, Listener, RdmaSettings, Transport, TransportSettings};

/// The RDMA back end. Only `open` makes one, so having one proves that the libraries are loaded.
pub(crate) struct Rdma(Arc<Host>);

/// A TCP port whose connections move to RDMA.
struct RdmaListener {
    socket: ListeningSocket,
    host: Arc<Host>,
}

impl Rdma {
    pub fn open(settings: &TransportSettings) -> Result<Self, Error> {
        let RdmaSettings { service_level, ack_timeout, .. } = settings.rdma;
        if service_level > RdmaSettings::MAX_SERVICE_LEVEL
            || !RdmaSettings::ACK_TIMEOUTS.contains(&ack_timeout)
        {
            return Err(Error::Unavailable(format!(
                "{RDMA_SERVICE_LEVEL} goes from 0 to 15, and {RDMA_ACK_TIMEOUT} from 1 to 31"
            )));
        }
        verbs::load()?;
        verbs::memlock::raise_limit();
        Device::check(&settings.rdma.devices)?;
        ports::check_parts(&settings.rdma.devices)?;
        Ok(Self(Arc::new(Host::new(settings.rdma.clone(), settings.bit_flipper.clone()))))
    }

    fn dial(&self, peer: SocketAddr) -> io::Result<RdmaChannel> {
        RdmaChannel::new(tcp::dial(peer)?, true, self.0.clone())
    }

    fn bind(&self, address: SocketAddr) -> io::Result<RdmaListener> {
        Ok(RdmaListener { socket: ListeningSocket::bind(address)?, host: self.0.clone() })
    }
}

impl Transport for Rdma {
    fn name(&self) -> &'static str {
        "rdma"
    }

    fn connect(&self, peer: SocketAddr) -> Result<Box<dyn Channel>, Disconnect> {
        Ok(Box::new(self.dial(peer)?))
    }

    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        Ok(Box::new(self.bind(address)?))
    }

    /// The setup is always encrypted, so that a relay cannot put its own queue pair in the peer's
    /// place.
    fn requires_encryption(&self, _: IpAddr) -> Option<bool> {
        Some(true)
    }

    fn local_host(&self) -> Result<IpAddr, Error> {
        Ok(self
            .0
            .ports()?
            .default_ip(&self.0.settings.devices)
            .unwrap_or(Ipv4Addr::LOCALHOST.into()))
    }
}

impl fmt::Debug for Rdma {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rdma").field(&self.0.settings).finish()
    }
}

impl RdmaListener {
    /// The next connection and its peer's address.
    fn next(&mut self) -> io::Result<Option<(RdmaChannel, SocketAddr)>> {
        let Some((socket, peer)) = self.socket.accept_socket()? else { return Ok(None) };
        Ok(Some((RdmaChannel::new(socket, false, self.host.clone())?, peer)))
    }
}

impl Listener for RdmaListener {
    fn accept(&mut self) -> io::Result<Option<(Box<dyn Channel>, SocketAddr)>> {
        Ok(self.next()?.map(|(channel, peer)| (Box::new(channel) as _, peer)))
    }

    fn address(&self) -> SocketAddr {
        self.socket.address()
    }
}

forward_source!(RdmaListener, |listener, interest| (listener.socket, interest));
