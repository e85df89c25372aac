//! Connects two queue pairs on iWARP, where only the connection manager can do that.
//!
//! The listener opens a port for each dialler that has proved the token, and accepts only the
//! request that brings its cookie.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};

use socket2::{Domain, Socket, Type};

use super::RdmaError;
use super::endpoint::Endpoint;
use super::retry_timer::RetryTimer;
use super::verbs::{CmEvent, CmId, EventChannel, QueuePair};
use crate::secret::random_bytes;

/// The connection manager's side of one iWARP connection.
pub struct IwarpConnection {
    /// A listener's identifier is replaced by that of the request that it accepts.
    id: CmId,
    cookie: [u8; 16],
    /// Says when a dialler repeats its greeting. `None` at a listener, and once it has answered.
    greeting_timer: Option<RetryTimer>,
    /// Whether the queue pairs are connected.
    pub is_connected: bool,
}

impl IwarpConnection {
    /// Waits for a dialler at the address of `own`, and notes there how to find this side.
    pub fn listen(own: &mut Endpoint, traffic_class: u8) -> Result<Self, RdmaError> {
        let (mut id, port) = bind(own, traffic_class)?;
        id.listen()?;
        (own.iwarp_port, own.iwarp_cookie) = (port, random_bytes());
        Ok(Self { id, cookie: own.iwarp_cookie, greeting_timer: None, is_connected: false })
    }

    pub fn dial(own: &Endpoint, peer: &Endpoint, traffic_class: u8) -> Result<Self, RdmaError> {
        let (mut id, _) = bind(own, traffic_class)?;
        id.resolve_address(SocketAddr::new(ip_of(peer), peer.iwarp_port))?;
        let greeting_timer = Some(RetryTimer::new()?);
        Ok(Self { id, cookie: peer.iwarp_cookie, greeting_timer, is_connected: false })
    }

    /// The descriptors to watch for reading.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> + use<> {
        let timer = self.greeting_timer.as_ref().map(AsRawFd::as_raw_fd);
        [self.id.as_raw_fd()].into_iter().chain(timer)
    }

    /// Handles what has made a descriptor readable. Returns whether the dialler must greet now.
    pub fn handle_events(&mut self, queue_pair: &mut QueuePair) -> Result<bool, RdmaError> {
        let mut must_greet = self.greeting_timer.as_mut().is_some_and(RetryTimer::has_expired);
        while let Some(event) = self.id.next_event()? {
            match event {
                CmEvent::AddressResolved => self.id.resolve_route()?,
                CmEvent::RouteResolved => {
                    self.id.connect(queue_pair.number(), queue_pair.read_depth(), &self.cookie)?;
                }
                CmEvent::Request { mut id, depth, private_data } => {
                    if private_data.starts_with(&self.cookie) && !self.is_connected {
                        queue_pair.join_through(&id)?;
                        id.accept(queue_pair.number(), depth.min(queue_pair.read_depth()))?;
                        (self.id, self.is_connected) = (id, true);
                    }
                }
                CmEvent::Established if !self.is_connected => {
                    (self.is_connected, must_greet) = (true, true)
                }
                CmEvent::Ended(failure) => return Err(failure),
                CmEvent::Established | CmEvent::Irrelevant => {}
            }
        }
        if must_greet && let Some(timer) = &mut self.greeting_timer {
            timer.set()?;
        }
        Ok(must_greet)
    }

    /// Notes that the listener has answered the greeting.
    pub fn stop_greeting(&mut self) {
        self.greeting_timer = None;
    }

    pub fn disconnect(&mut self) {
        if self.is_connected {
            self.id.disconnect();
        }
    }
}

fn ip_of(endpoint: &Endpoint) -> IpAddr {
    Ipv6Addr::from(endpoint.gid).to_canonical()
}

/// An identifier at the address of `own`, and its port.
///
/// iWARP runs over TCP, but the connection manager would choose a port without regard to the host's
/// sockets. So a socket chooses the port.
fn bind(own: &Endpoint, traffic_class: u8) -> Result<(CmId, u16), RdmaError> {
    let any_port = SocketAddr::new(ip_of(own), 0);
    let free_address = || {
        let socket = Socket::new(Domain::for_address(any_port), Type::STREAM, None)?;
        socket.bind(&any_port.into())?;
        socket.local_addr()?.as_socket().ok_or(ErrorKind::AddrNotAvailable.into())
    };
    let address = free_address().map_err(|cause| RdmaError::call("bind", &cause))?;
    let mut id = CmId::new(EventChannel::new()?)?;
    if traffic_class != 0 {
        id.set_traffic_class(traffic_class)?;
    }
    id.bind(address)?;
    Ok((id, address.port()))
}
