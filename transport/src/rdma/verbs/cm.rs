//! The RDMA connection manager (CM), which iWARP needs: its identifiers, which play the part of
//! sockets, and their events.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{mem, slice};

use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::{ibv_qp_attr, ibv_qp_state, rdma_port_space};
use rdma_sys::{rdma_cm_event, rdma_cm_id, rdma_conn_param, rdma_event_channel};
use socket2::SockAddr;

use super::library::{call, functions, release};
use super::transitions::Transition;
use super::{ReadDepth, owned_text, set_nonblocking};
use crate::rdma::RdmaError;

/// A listener waits for one dialler. The rest of its backlog keeps others from crowding that one out.
const BACKLOG: i32 = 8;
const RESOLVE_TIMEOUT_MS: i32 = 2000;
/// The level and the name of the option `RDMA_OPTION_ID_TOS`.
const TRAFFIC_CLASS_OPTION: (i32, i32) = (0, 0);

/// An event of the connection manager: a step in setting up a connection, or the connection's end.
pub enum CmEvent {
    AddressResolved,
    RouteResolved,
    /// A peer is dialling, and supports this read depth. Dropping the identifier rejects the peer.
    Request {
        id: CmId,
        depth: ReadDepth,
        private_data: Vec<u8>,
    },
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

    pub fn set_traffic_class(&mut self, mut class: u8) -> Result<(), RdmaError> {
        let ((level, name), value) = (TRAFFIC_CLASS_OPTION, (&raw mut class).cast());
        // SAFETY: the identifier is alive, and the value is one byte long.
        unsafe { call!(rdma_set_option(self.id.as_ptr(), level, name, value, 1)) }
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

    pub fn connect(
        &mut self,
        queue_pair: u32,
        depth: ReadDepth,
        private_data: &[u8; 16],
    ) -> Result<(), RdmaError> {
        let mut parameters = rdma_conn_param {
            private_data: private_data.as_ptr().cast(),
            private_data_len: 16,
            ..parameters(queue_pair, depth)
        };
        // SAFETY: the identifier is alive, and the private data is copied during the call.
        unsafe { call!(rdma_connect(self.id.as_ptr(), &mut parameters)) }
    }

    pub fn accept(&mut self, queue_pair: u32, depth: ReadDepth) -> Result<(), RdmaError> {
        // SAFETY: the identifier is alive, and the parameters point to nothing.
        unsafe { call!(rdma_accept(self.id.as_ptr(), &mut parameters(queue_pair, depth))) }
    }

    /// Tells the peer that the connection ends. The call fails, harmlessly, if the connection has
    /// ended already.
    pub fn disconnect(&mut self) {
        // SAFETY: the identifier is alive.
        unsafe { (functions().rdma_disconnect)(self.id.as_ptr()) };
    }

    /// What takes this connection's queue pair to `state`.
    pub(super) fn transition(&self, state: ibv_qp_state::Type) -> Result<Transition, RdmaError> {
        // SAFETY: zeros are valid attributes.
        let mut attributes = ibv_qp_attr { qp_state: state, ..unsafe { mem::zeroed() } };
        let mut mask = 0;
        // SAFETY: the identifier is alive, and the rest is ours to write.
        unsafe { call!(rdma_init_qp_attr(self.id.as_ptr(), &mut attributes, &mut mask)) }?;
        Ok((attributes, mask))
    }

    pub fn next_event(&mut self) -> Result<Option<CmEvent>, RdmaError> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive, and the pointer is ours to write. The call updates the
        // event's identifier: this one, or a new one, since only one identifier is kept.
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
                let private_data = match requested.private_data_len.into() {
                    0 => Vec::new(),
                    // SAFETY: the event has that many bytes, until it is acknowledged.
                    len => unsafe { slice::from_raw_parts(requested.private_data.cast(), len) }
                        .to_vec(),
                };
                let id = Self { id, channel: self.channel.clone() };
                CmEvent::Request { id, depth: ReadDepth { outgoing, incoming }, private_data }
            }
            RDMA_CM_EVENT_ESTABLISHED => CmEvent::Established,
            RDMA_CM_EVENT_DISCONNECTED => CmEvent::Ended(RdmaError::Closed),
            RDMA_CM_EVENT_REJECTED => failed(
                ErrorKind::ConnectionRefused,
                &format!(
                    "the iWARP connection was refused with reason {} (a firewall must let it reach any port)",
                    event.status
                ),
            ),
            // A bond has failed over.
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
        retry_count: 0,
        rnr_retry_count: 0,
        srq: 0,
        qp_num,
    }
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
