//! The RDMA connection manager (CM): its identifiers, which play the part of sockets, and their
//! events.

use std::io::{self, ErrorKind};
use std::mem;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::{ibv_qp_attr, ibv_qp_state, rdma_port_space};
use rdma_sys::{rdma_cm_event, rdma_cm_id, rdma_conn_param, rdma_event_channel};
use socket2::SockAddr;

use super::library::{call, functions, release};
use super::{Device, ReadDepth, owned_text, set_nonblocking};
use crate::rdma::RdmaError;

/// The listen backlog is long, because every trainer of a large job dials at once. The kernel
/// lowers it to `max_backlog`.
const BACKLOG: i32 = 1024;
const RESOLVE_TIMEOUT_MS: i32 = 2000;
/// How often the device resends a packet. The maximum is 7, but rxe takes that to mean for ever.
pub(super) const RETRIES: u8 = 6;

/// An event of the connection manager: a step in setting up a connection, or the connection's end.
pub enum CmEvent {
    AddressResolved,
    RouteResolved,
    /// A peer is dialling, and supports this read depth. Dropping the identifier rejects the peer.
    Request(CmId, ReadDepth),
    /// The listener has accepted, and waits for `establish`. iWARP skips this step.
    Response,
    Established,
    Ended(RdmaError),
    /// An event that needs no action.
    Irrelevant,
}

/// An `rdma_event_channel`: the descriptor that is readable while the connection manager has events
/// waiting.
pub struct EventChannel(NonNull<rdma_event_channel>);

// SAFETY: an event channel is only a descriptor, and librdmacm is thread-safe.
unsafe impl Send for EventChannel {}
// SAFETY: as above.
unsafe impl Sync for EventChannel {}

impl EventChannel {
    pub fn new() -> Result<Arc<Self>, RdmaError> {
        // SAFETY: the function takes no arguments.
        let channel = Self(unsafe { call!(rdma_create_event_channel()) }?);
        set_nonblocking(channel.as_raw_fd())?;
        Ok(Arc::new(channel))
    }
}

impl AsRawFd for EventChannel {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the channel is alive.
        unsafe { self.0.as_ref().fd }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: the channel is released only here, and each of its identifiers kept it alive.
        unsafe { (functions().rdma_destroy_event_channel)(self.0.as_ptr()) };
    }
}

/// An `rdma_cm_id`: the connection manager's equivalent of a socket, which either listens or stands
/// for one connection.
pub struct CmId {
    id: NonNull<rdma_cm_id>,
    channel: Arc<EventChannel>,
}

// SAFETY: librdmacm ties an identifier to no thread.
unsafe impl Send for CmId {}

impl CmId {
    pub fn new(channel: Arc<EventChannel>) -> Result<Self, RdmaError> {
        let (mut id, space) = (ptr::null_mut(), rdma_port_space::RDMA_PS_TCP);
        // SAFETY: the channel outlives the identifier, and the pointer is ours to write.
        unsafe { call!(rdma_create_id(channel.0.as_ptr(), &mut id, ptr::null_mut(), space)) }?;
        Ok(Self { id: NonNull::new(id).expect("set on success"), channel })
    }

    /// Moves a connection request from its listener's event channel to a new channel of its own.
    pub fn detach(&mut self) -> Result<(), RdmaError> {
        let channel = EventChannel::new()?;
        // SAFETY: both are alive, and every event was acknowledged.
        unsafe { call!(rdma_migrate_id(self.id.as_ptr(), channel.0.as_ptr())) }?;
        self.channel = channel;
        Ok(())
    }

    pub fn bind(&mut self, address: SocketAddr) -> Result<(), RdmaError> {
        let address = SockAddr::from(address);
        // SAFETY: the identifier is alive, and the address is only read.
        unsafe { call!(rdma_bind_addr(self.id.as_ptr(), address.as_ptr().cast_mut().cast())) }
    }

    pub fn listen(&mut self) -> Result<(), RdmaError> {
        // SAFETY: the identifier is alive.
        unsafe { call!(rdma_listen(self.id.as_ptr(), BACKLOG)) }
    }

    pub fn resolve_address(&mut self, peer: SocketAddr) -> Result<(), RdmaError> {
        let peer = SockAddr::from(peer);
        let (from, to) = (ptr::null_mut(), peer.as_ptr().cast_mut().cast());
        // SAFETY: the identifier is alive, the source is optional, and the address is only read.
        unsafe { call!(rdma_resolve_addr(self.id.as_ptr(), from, to, RESOLVE_TIMEOUT_MS)) }
    }

    pub fn resolve_route(&mut self) -> Result<(), RdmaError> {
        // SAFETY: the identifier is alive.
        unsafe { call!(rdma_resolve_route(self.id.as_ptr(), RESOLVE_TIMEOUT_MS)) }
    }

    pub fn connect(&mut self, queue_pair: u32, depth: ReadDepth) -> Result<(), RdmaError> {
        // SAFETY: the identifier is alive, and the parameters point to nothing.
        unsafe { call!(rdma_connect(self.id.as_ptr(), &mut parameters(queue_pair, depth))) }
    }

    pub fn accept(&mut self, queue_pair: u32, depth: ReadDepth) -> Result<(), RdmaError> {
        // SAFETY: the identifier is alive, and the parameters point to nothing.
        unsafe { call!(rdma_accept(self.id.as_ptr(), &mut parameters(queue_pair, depth))) }
    }

    pub fn establish(&mut self) -> Result<(), RdmaError> {
        // SAFETY: the identifier is alive.
        unsafe { call!(rdma_establish(self.id.as_ptr())) }
    }

    /// Tells the peer that the connection ends. The call fails, harmlessly, if the connection has
    /// ended already.
    pub fn disconnect(&mut self) {
        // SAFETY: the identifier is alive.
        unsafe { (functions().rdma_disconnect)(self.id.as_ptr()) };
    }

    /// The attributes, with their mask, that take a queue pair to `state` on this connection's
    /// path.
    pub(super) fn attributes(
        &self,
        state: ibv_qp_state::Type,
    ) -> Result<(ibv_qp_attr, i32), RdmaError> {
        // SAFETY: zeros are valid attributes.
        let mut attributes = ibv_qp_attr { qp_state: state, ..unsafe { mem::zeroed() } };
        let mut mask = 0;
        // SAFETY: the identifier is alive, and the rest is ours to write.
        unsafe { call!(rdma_init_qp_attr(self.id.as_ptr(), &mut attributes, &mut mask)) }?;
        Ok((attributes, mask))
    }

    /// The device that the identifier's address belongs to, once it is bound or resolved.
    pub fn device(&self) -> Result<&'static Device, RdmaError> {
        let unbound = || RdmaError::Io(ErrorKind::AddrNotAvailable, "no RDMA device".into());
        let context = NonNull::new(self.fields().verbs).ok_or_else(unbound)?;
        // SAFETY: the identifier keeps its context open.
        unsafe { Device::from_context(context) }
    }

    pub fn port(&self) -> u8 {
        self.fields().port_num
    }

    pub fn local_address(&self) -> io::Result<SocketAddr> {
        // SAFETY: the storage spans the union, which librdmacm zeroed.
        socket_address(unsafe { self.fields().route.addr.src_addr_union.src_storage })
    }

    pub fn peer_address(&self) -> io::Result<SocketAddr> {
        // SAFETY: as in `local_address`.
        socket_address(unsafe { self.fields().route.addr.dst_addr_union.dst_storage })
    }

    /// Names the device, port and GID, which are what to check when no data passes.
    pub fn path(&self, device: &Device) -> String {
        // SAFETY: both unions hold plain bytes, which librdmacm zeroed.
        let gid = Ipv6Addr::from(unsafe { self.fields().route.addr.addr.ibaddr.sgid.raw });
        let port = format!("{device} port {}", self.port());
        if device.is_iwarp { port } else { format!("{port} (GID {gid})") }
    }

    pub fn next_event(&mut self) -> Result<Option<CmEvent>, RdmaError> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive, and the pointer is ours to write. The call updates the
        // event's identifier: this one, or a new one, since requests are detached or dropped.
        match unsafe { call!(rdma_get_cm_event(self.channel.0.as_ptr(), &mut raw)) } {
            Err(failure) if failure.kind() == ErrorKind::WouldBlock => return Ok(None),
            result => result?,
        }
        let errno = io::Error::last_os_error().raw_os_error().unwrap_or(0);
        // SAFETY: the event is valid until it is acknowledged, and nothing keeps a pointer into it.
        unsafe {
            let event = self.translate(&*raw, cause_of((*raw).status, errno));
            (functions().rdma_ack_cm_event)(raw);
            Ok(Some(event))
        }
    }

    /// Converts a library event. `cause` is used only if the event is a failure.
    fn translate(&self, event: &rdma_cm_event, cause: io::Error) -> CmEvent {
        let failed = |kind, text: &str| CmEvent::Ended(RdmaError::Io(kind, text.into()));
        match event.event {
            RDMA_CM_EVENT_ADDR_RESOLVED => CmEvent::AddressResolved,
            RDMA_CM_EVENT_ROUTE_RESOLVED => CmEvent::RouteResolved,
            RDMA_CM_EVENT_CONNECT_REQUEST => {
                let id = NonNull::new(event.id).expect("a request has an identifier");
                // SAFETY: this port space has connections, so the union holds their parameters.
                let requested = unsafe { event.param.conn };
                let (outgoing, incoming) =
                    (requested.initiator_depth, requested.responder_resources);
                let channel = self.channel.clone();
                CmEvent::Request(Self { id, channel }, ReadDepth { outgoing, incoming })
            }
            RDMA_CM_EVENT_CONNECT_RESPONSE => CmEvent::Response,
            RDMA_CM_EVENT_ESTABLISHED => CmEvent::Established,
            RDMA_CM_EVENT_DISCONNECTED => CmEvent::Ended(RdmaError::Closed),
            RDMA_CM_EVENT_REJECTED => failed(
                ErrorKind::ConnectionRefused,
                &format!(
                    "RDMA connection refused (nothing listens there over RDMA, or it cannot accept; reason {})",
                    event.status
                ),
            ),
            // After a bond has failed over to another device, a listener on the old one hears nothing.
            RDMA_CM_EVENT_ADDR_CHANGE => {
                failed(ErrorKind::NetworkDown, "the address has moved to another RDMA device")
            }
            RDMA_CM_EVENT_DEVICE_REMOVAL => {
                failed(ErrorKind::NetworkDown, "the RDMA device was removed")
            }
            RDMA_CM_EVENT_ADDR_ERROR if cause.raw_os_error() == Some(libc::ENODEV) => failed(
                ErrorKind::NetworkUnreachable,
                "no RDMA device of this host leads to that address (`rdma link` lists them)",
            ),
            RDMA_CM_EVENT_ADDR_ERROR
            | RDMA_CM_EVENT_ROUTE_ERROR
            | RDMA_CM_EVENT_CONNECT_ERROR
            | RDMA_CM_EVENT_UNREACHABLE => {
                // SAFETY: the function returns a static string for any number.
                let name = unsafe { owned_text((functions().rdma_event_str)(event.event)) };
                failed(cause.kind(), &format!("{name}: {cause}"))
            }
            _ => CmEvent::Irrelevant,
        }
    }

    fn fields(&self) -> &rdma_cm_id {
        // SAFETY: the identifier is alive, and changes only in calls that take `&mut self`.
        unsafe { self.id.as_ref() }
    }
}

/// The descriptor of the identifier's event channel.
impl AsRawFd for CmId {
    fn as_raw_fd(&self) -> RawFd {
        self.channel.as_raw_fd()
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: the identifier is released only here, with every event acknowledged.
        unsafe { release!(rdma_destroy_id(self.id.as_ptr())) };
    }
}

/// Turns an event's status into an error. `errno` is the value that fetching the event left.
fn cause_of(status: i32, errno: i32) -> io::Error {
    match status {
        // A step inside librdmacm failed.
        -1 if errno != 0 => io::Error::from_raw_os_error(errno),
        ..0 => io::Error::from_raw_os_error(status.saturating_neg()),
        _ => io::Error::other(format!("the fabric's status {status}")),
    }
}

fn parameters(qp_num: u32, depth: ReadDepth) -> rdma_conn_param {
    rdma_conn_param {
        private_data: ptr::null(),
        private_data_len: 0,
        responder_resources: depth.incoming,
        initiator_depth: depth.outgoing,
        flow_control: 0,
        retry_count: RETRIES,
        // Credits guarantee that a receive is always posted. A retry would only hide a bug.
        rnr_retry_count: 0,
        srq: 0,
        qp_num,
    }
}

fn socket_address(storage: libc::sockaddr_storage) -> io::Result<SocketAddr> {
    // SAFETY: the destination is a `sockaddr_storage` too, and its length is already set to that.
    let ((), address) = unsafe {
        SockAddr::try_init(|destination, _| {
            destination.cast::<libc::sockaddr_storage>().write(storage);
            Ok(())
        })
    }?;
    address.as_socket().ok_or_else(|| io::Error::other("the RDMA address is not an IP address"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_the_kernels_errno_the_librarys_or_the_fabrics_own() {
        assert_eq!(cause_of(-libc::ETIMEDOUT, libc::ENOENT).kind(), ErrorKind::TimedOut);
        assert_eq!(cause_of(-1, libc::ENODEV).raw_os_error(), Some(libc::ENODEV));
        assert_eq!(cause_of(-1, 0).kind(), ErrorKind::PermissionDenied);
        assert_eq!(cause_of(8, 0).to_string(), "the fabric's status 8");
    }
}
