//! An open RDMA device, and what its connections share.

use std::io::ErrorKind;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use rdma_sys::{ibv_access_flags, ibv_device_attr, ibv_port_attr, ibv_transport_type};

use super::completion_queue::CompletionQueue;
use super::context::Context;
use super::domain::ProtectionDomain;
use super::library::{call, functions};
use super::{async_events, owned_text};
use crate::rdma::protocol::{MAX_READS, PacketMemory};
use crate::rdma::{RdmaError, ports};
use crate::setting::RDMA_DEVICES;
use crate::sync::lock;
use crate::{Pool, RdmaDevice};

const SIW_VENDOR: u32 = 0x62_6d74;
const AMAZON_VENDOR: u32 = 0x1d0f;
/// The size of a completion queue that works around a bug of siw's library. The library takes a
/// queue that is mapped at offset 0x90000 for an invalid one, which fails about the thirtieth
/// connection. An unused queue with this many entries occupies that offset.
const SIW_SPACER_ENTRIES: usize = 1 << 15;
/// The bit of a port's flags that says that every packet needs a global route header.
const GRH_REQUIRED: u8 = 1;

/// Devices stay open for the life of the process, and so do the registrations made on them.
static DEVICES: Mutex<Vec<&Device>> = Mutex::new(Vec::new());

/// An open RDMA device: its limits, and the resources that its connections share.
pub struct Device {
    pub(super) context: Context,
    name: String,
    vendor: u32,
    /// The access flags that a block needs, to be the source of the peer's READs and the target of
    /// this side's.
    pub(super) block_access: ibv_access_flags,
    pub(super) read_depth: ReadDepth,
    /// The buffers that READs go through when their destinations are too small to register.
    pub(super) bounce_buffers: Pool,
    /// All connections can share a domain, since only a trusted peer gets a queue pair.
    pub(super) domain: Arc<ProtectionDomain>,
    /// Whether the device has been removed. One that comes back is opened anew.
    is_gone: AtomicBool,
}

/// How many READs may be under way in each direction.
#[derive(Clone, Copy)]
pub struct ReadDepth {
    pub outgoing: u8,
    pub incoming: u8,
}

/// What a port says about itself at present.
#[derive(Clone, Copy)]
pub struct PortState {
    pub(super) lid: u16,
    /// The MTU, as verbs number it.
    pub(super) mtu: u8,
    pub(super) needs_global_route: bool,
}

impl ReadDepth {
    pub fn min(self, other: Self) -> Self {
        Self {
            outgoing: self.outgoing.min(other.outgoing),
            incoming: self.incoming.min(other.incoming),
        }
    }
}

impl PortState {
    pub fn mtu_bytes(self) -> u32 {
        128 << self.mtu
    }
}

impl Device {
    /// Checks that each of the `named` devices, or else any device, opens and will register what
    /// one connection needs.
    pub fn check(named: &[RdmaDevice]) -> Result<(), RdmaError> {
        let known = ports::device_names();
        let check_one = |name: &String| {
            let device = Self::open(name)?;
            if device.vendor == AMAZON_VENDOR {
                let problem = "is an EFA device, which has no reliable connections; use tcp";
                return Err(RdmaError::Unavailable(format!("{name} {problem}")));
            }
            let memory = PacketMemory::new()?;
            let mut blocks = [&memory.staging, &memory.ring].into_iter();
            blocks.try_for_each(|block| {
                device.domain.register(block, ibv_access_flags::IBV_ACCESS_LOCAL_WRITE).map(drop)
            })
        };
        let Some(first) = known.first() else {
            return Err(RdmaError::Unavailable(
                "this host has no RDMA device; add a software one with `rdma link add rxe0 type \
                 rxe netdev INTERFACE`, or run the command under `ci/rdma-vm --`"
                    .into(),
            ));
        };
        if let Some(unknown) = named.iter().find(|device| !known.contains(&device.name)) {
            return Err(RdmaError::Unavailable(format!(
                "{RDMA_DEVICES} names {:?}, but this host has only {}",
                unknown.name,
                known.join(", ")
            )));
        }
        if !named.is_empty() {
            return named.iter().try_for_each(|device| check_one(&device.name));
        }
        check_one(first).or_else(|failure| {
            if known[1..].iter().any(|name| check_one(name).is_ok()) {
                Ok(())
            } else {
                Err(failure)
            }
        })
    }

    /// The device of this name. It is opened on first use.
    pub fn open(name: &str) -> Result<&'static Self, RdmaError> {
        let mut devices = lock(&DEVICES);
        devices.retain(|device| !device.is_gone.load(Ordering::Relaxed));
        if let Some(device) = devices.iter().find(|device| device.name == name) {
            return Ok(device);
        }
        let context = open_context(name).ok_or_else(|| {
            RdmaError::Io(ErrorKind::NotFound, format!(
                "cannot open the RDMA device {name}; install ibverbs-providers, and check that this \
                 user or container may use /dev/infiniband"
            ))
        })?;
        let device = Box::leak(Box::new(Self::query(context, name)?));
        async_events::log_in_background(device);
        devices.push(device);
        Ok(device)
    }

    fn query(context: Context, name: &str) -> Result<Self, RdmaError> {
        // SAFETY: an open context has a device, and zeros are valid attributes.
        let (transport, mut limits) = unsafe {
            ((*(*context.as_ptr()).device).transport_type, mem::zeroed::<ibv_device_attr>())
        };
        // SAFETY: the context is open, and the attributes are ours to write.
        unsafe { call!(ibv_query_device(context.as_ptr(), &mut limits)) }
            .map_err(|failure| failure.on(name))?;

        let is_siw = limits.vendor_id == SIW_VENDOR;
        if is_siw {
            mem::forget(CompletionQueue::new(context, SIW_SPACER_ENTRIES).map_err(|f| f.on(name))?);
        }
        let mut block_access =
            ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        if transport == ibv_transport_type::IBV_TRANSPORT_IWARP && !is_siw {
            // An iWARP card treats the answer to a READ as a remote write.
            block_access |= ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        }
        let depth = |limit: i32| limit.clamp(0, MAX_READS as i32) as u8;
        Ok(Self {
            context,
            name: name.into(),
            vendor: limits.vendor_id,
            block_access,
            read_depth: ReadDepth {
                outgoing: depth(limits.max_qp_init_rd_atom),
                incoming: depth(limits.max_qp_rd_atom),
            },
            bounce_buffers: Pool::new(),
            domain: ProtectionDomain::new(context, name)?,
            is_gone: AtomicBool::new(false),
        })
    }

    pub fn port_state(&self, port: u8) -> Result<PortState, RdmaError> {
        // SAFETY: zeros are valid attributes.
        let mut attributes: ibv_port_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and the exported function writes a prefix of the attributes.
        unsafe { call!(ibv_query_port(self.context.as_ptr(), port, (&raw mut attributes).cast())) }
            .map_err(|failure| failure.on(self))?;
        Ok(PortState {
            lid: attributes.lid,
            mtu: attributes.active_mtu as u8,
            needs_global_route: attributes.flags & GRH_REQUIRED != 0,
        })
    }

    pub(super) fn mark_gone(&self) {
        self.is_gone.store(true, Ordering::Relaxed);
    }
}

fn open_context(name: &str) -> Option<Context> {
    // SAFETY: the count is optional. The list ends in a null pointer, and is freed only after its
    // last use. A context stays valid without it.
    unsafe {
        let list = call!(ibv_get_device_list(ptr::null_mut())).ok()?;
        let mut devices =
            (0..).map(|index| list.add(index).read()).take_while(|device| !device.is_null());
        let found =
            devices.find(|&device| owned_text((functions().ibv_get_device_name)(device)) == name);
        let context = found.and_then(|device| call!(ibv_open_device(device)).ok());
        (functions().ibv_free_device_list)(list.as_ptr());
        context.map(Context)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
