//! The RDMA back end: reliable connections over InfiniBand, RoCE or iWARP.
//!
//! [`verbs`] owns the libraries' objects, [`protocol`] decides what to post without doing I/O, and
//! [`channel`] joins the two. `docs/rdma.md` has the protocol and the limits.

mod channel;
mod error;
mod listener;
mod protocol;
mod retry_timer;
#[cfg(test)]
mod tests;
mod verbs;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use channel::RdmaChannel;
use error::RdmaError;
use listener::RdmaListener;
use verbs::{CmId, Device, EventChannel};

use crate::{Channel, Disconnect, Error, Listener, Transport};

/// The RDMA back end. Only `open` makes one, so having one proves that the libraries are loaded.
#[derive(Debug)]
pub(crate) struct Rdma(());

impl Rdma {
    pub fn open() -> Result<Self, Error> {
        verbs::load()?;
        verbs::memlock::raise_limit();
        Device::check_any()?;
        Ok(Self(()))
    }

    fn dial(&self, peer: SocketAddr) -> Result<RdmaChannel, RdmaError> {
        // The connection manager takes these addresses to mean any device, and then fails
        // obscurely.
        if is_loopback(peer.ip()) || peer.ip().is_unspecified() {
            let problem = no_device_has(peer.ip());
            return Err(RdmaError::Unavailable(format!("{problem}; dial the address of one")));
        }
        let mut channel = RdmaChannel::new(CmId::new(EventChannel::new()?)?);
        channel.dial(peer)?;
        Ok(channel)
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
        if !address.ip().is_unspecified() && bind(address.ip())?.is_none() {
            return Err(io::Error::new(ErrorKind::AddrNotAvailable, no_device_has(address.ip())));
        }
        Ok(Box::new(RdmaListener::bind(address)?))
    }

    fn local_host(&self) -> Result<IpAddr, Error> {
        let (_, address) = first_active_device()?.ok_or_else(|| {
            Error::Unavailable(
                "no active RDMA device has an IP address; see `rdma link`, bring the device's \
                 interface up, and give it one"
                    .into(),
            )
        })?;
        Ok(address)
    }
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

/// A connection identifier on the device that has this address, or `None` if no device has it.
fn bind(address: IpAddr) -> Result<Option<CmId>, RdmaError> {
    let mut id = CmId::new(EventChannel::new()?)?;
    let is_bound = !is_loopback(address) && id.bind(SocketAddr::new(address, 0)).is_ok();
    Ok(is_bound.then_some(id))
}

/// The first active device and its address. IPv4 addresses come first. Link-local IPv6 addresses
/// are never chosen, since they need a scope.
fn first_active_device() -> Result<Option<(&'static Device, IpAddr)>, RdmaError> {
    let mut interfaces =
        if_addrs::get_if_addrs().map_err(|cause| RdmaError::call("getifaddrs", &cause))?;
    interfaces.retain(|interface| interface.ip().is_ipv4() || !interface.is_link_local());
    interfaces.sort_by_key(|interface| interface.ip().is_ipv6());
    for address in interfaces.iter().map(if_addrs::Interface::ip) {
        if let Some(id) = bind(address)?
            && let device = id.device()?
            && device.is_active(id.port())
        {
            return Ok(Some((device, address)));
        }
    }
    Ok(None)
}

fn no_device_has(address: IpAddr) -> String {
    match first_active_device() {
        Ok(Some((device, own))) => format!("no RDMA device has {address} ({device} has {own})"),
        _ => format!("no RDMA device has {address}"),
    }
}
