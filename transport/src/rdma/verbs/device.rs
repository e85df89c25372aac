//! An RDMA device, as librdmacm has opened it.

use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use rdma_sys::{ibv_access_flags, ibv_context, ibv_device_attr, ibv_port_attr};
use rdma_sys::{ibv_port_state, ibv_transport_type};

use super::completion_queue::CompletionQueue;
use super::context::Context;
use super::domain::ProtectionDomain;
use super::library::{call, functions, injected_vendor};
use super::owned_text;
use crate::Pool;
use crate::rdma::RdmaError;
use crate::rdma::protocol::{MAX_READS, Ring};
use crate::sync::lock;

const SIW_VENDOR: u32 = 0x62_6d74;
/// The vendors whose devices are known to refuse a READ that a queue pair's access flags forbid:
/// Mellanox under both its ids, and rxe. Intel's driver, and Broadcom's before Linux 6.13, allow READs
/// whatever the flags say.
const VENDORS_THAT_OBEY_ACCESS_FLAGS: [u32; 3] = [0x02c9, 0x15b3, 0xff_ffff];
/// The size of a completion queue that works around a bug of siw's library. The library takes a
/// queue that is mapped at offset 0x90000 for an invalid one, which fails about the thirtieth
/// connection. An unused queue with this many entries occupies that offset.
const SIW_SPACER_ENTRIES: usize = 1 << 15;

/// Devices stay open for the life of the process, and so do the registrations made on them.
static DEVICES: Mutex<Vec<&Device>> = Mutex::new(Vec::new());

/// An open RDMA device: its limits, and the resources that its connections share.
pub struct Device {
    pub(super) context: Context,
    name: String,
    vendor: u32,
    pub is_iwarp: bool,
    /// The access flags that a block needs, to be the source of the peer's READs and the target of
    /// this side's.
    pub(super) block_access: ibv_access_flags,
    pub read_depth: ReadDepth,
    /// The buffers that READs go through when their destinations are too small to register.
    pub(super) bounce_buffers: Pool,
    /// The protection domain of all connections, if they may share one; see [`Self::domain`].
    shared_domain: Arc<ProtectionDomain>,
}

/// How many READs may be under way in each direction.
#[derive(Clone, Copy)]
pub struct ReadDepth {
    pub outgoing: u8,
    pub incoming: u8,
}

impl ReadDepth {
    pub fn min(self, other: Self) -> Self {
        Self {
            outgoing: self.outgoing.min(other.outgoing),
            incoming: self.incoming.min(other.incoming),
        }
    }
}

impl Device {
    /// Checks that there is a device, and that it will register what one connection needs.
    pub fn check_any() -> Result<(), RdmaError> {
        // SAFETY: the count is optional.
        let list = unsafe { call!(rdma_get_devices(ptr::null_mut())) }.map_err(|_| no_device())?;
        // SAFETY: the list ends in a null pointer, and keeps its contexts open until it is freed.
        let device = unsafe {
            let first = NonNull::new(list.read()).map(|context| Self::from_context(context));
            (functions().rdma_free_devices)(list.as_ptr());
            first.ok_or_else(no_device)??
        };
        let (ring, domain) = (Ring::new()?, device.domain()?);
        domain.register(ring.any_slot(), ibv_access_flags::IBV_ACCESS_LOCAL_WRITE).map(drop)
    }

    /// The device with this context. It is queried on first use.
    ///
    /// # Safety
    /// librdmacm has `context` open.
    pub(super) unsafe fn from_context(
        context: NonNull<ibv_context>,
    ) -> Result<&'static Self, RdmaError> {
        let mut devices = lock(&DEVICES);
        if let Some(device) = devices.iter().find(|device| device.context.0 == context) {
            return Ok(device);
        }
        // SAFETY: the count is optional. The list is never freed, so librdmacm keeps the context
        // even if the device is removed.
        unsafe { call!(rdma_get_devices(ptr::null_mut())) }?;
        let device = Box::leak(Box::new(Self::query(Context(context))?));
        devices.push(device);
        Ok(device)
    }

    fn query(context: Context) -> Result<Self, RdmaError> {
        // SAFETY: an open context has a device with a name, and zeros are valid attributes.
        let (name, transport, mut limits) = unsafe {
            let device = (*context.as_ptr()).device;
            let name = owned_text((functions().ibv_get_device_name)(device));
            (name, (*device).transport_type, mem::zeroed::<ibv_device_attr>())
        };
        // SAFETY: the context is open, and the attributes are ours to write.
        unsafe { call!(ibv_query_device(context.as_ptr(), &mut limits)) }
            .map_err(|failure| failure.on(&name))?;

        let is_siw = limits.vendor_id == SIW_VENDOR;
        if is_siw {
            mem::forget(
                CompletionQueue::new(context, SIW_SPACER_ENTRIES).map_err(|f| f.on(&name))?,
            );
        }
        let is_iwarp = transport == ibv_transport_type::IBV_TRANSPORT_IWARP;
        let mut block_access =
            ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        if is_iwarp && !is_siw {
            // An iWARP card treats the answer to a READ as a remote write.
            block_access |= ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        }
        let depth = |limit: i32| limit.clamp(0, MAX_READS as i32) as u8;
        let read_depth = ReadDepth {
            outgoing: depth(limits.max_qp_init_rd_atom),
            incoming: depth(limits.max_qp_rd_atom),
        };
        let shared_domain = ProtectionDomain::new(context, &name)?;
        let bounce_buffers = Pool::new();
        Ok(Self {
            context,
            name,
            vendor: limits.vendor_id,
            is_iwarp,
            block_access,
            read_depth,
            bounce_buffers,
            shared_domain,
        })
    }

    /// The protection domain for a new connection, whose peer may be anyone.
    ///
    /// Some devices can bar a queue pair from remote access until its peer is trusted, so all
    /// connections share one domain and its registrations. On any other device, each connection gets
    /// an empty domain of its own.
    pub(super) fn domain(&self) -> Result<Arc<ProtectionDomain>, RdmaError> {
        let vendor = injected_vendor().unwrap_or(self.vendor);
        if !self.is_iwarp && VENDORS_THAT_OBEY_ACCESS_FLAGS.contains(&vendor) {
            Ok(self.shared_domain.clone())
        } else {
            ProtectionDomain::new(self.context, &self.name)
        }
    }

    pub fn is_active(&self, port: u8) -> bool {
        // SAFETY: the context is open, zeros are valid attributes, and the exported function
        // writes a prefix of them.
        unsafe {
            let mut attributes: ibv_port_attr = mem::zeroed();
            call!(ibv_query_port(self.context.as_ptr(), port, (&raw mut attributes).cast())).is_ok()
                && attributes.state == ibv_port_state::IBV_PORT_ACTIVE
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

fn no_device() -> RdmaError {
    let known_to_kernel = Path::new("/sys/class/infiniband")
        .read_dir()
        .ok()
        .and_then(|mut all| Some(all.next()?.ok()?.file_name().to_string_lossy().into_owned()));
    RdmaError::Unavailable(match known_to_kernel {
        Some(name) => format!(
            "cannot open the RDMA device {name}; install ibverbs-providers, run `modprobe \
             rdma_ucm`, and check that this user or container may use /dev/infiniband"
        ),
        None => "this host has no RDMA device; add a software one with `rdma link add rxe0 type \
                 rxe netdev INTERFACE`, or run the command under `ci/rdma-vm --`"
            .into(),
    })
}
