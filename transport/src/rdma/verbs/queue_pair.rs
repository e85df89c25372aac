//! A reliable connection's queue pair. It owns every buffer that the device may be using.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::mem;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use bytemuck::Zeroable;
use rdma_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::*;

use super::completion_queue::{WorkCompletion, WorkKind, work_id};
use super::library::{ReturnValue, call, release};
use super::shared_queue::{PollerQueues, QueueMember, Waker};
use super::transitions::{self, Route, Transition};
use super::{CmId, Device, ReadDepth, memlock};
use crate::rdma::RdmaError;
use crate::rdma::endpoint::Endpoint;
use crate::rdma::ports::{Fabric, PortAddress};
use crate::rdma::protocol::{
    Completion, MAX_READS, MAX_RECEIVES, MAX_SENDS, PacketMemory, RING_LEN, RemoteAddress, Wire,
};
use crate::secret::random_bytes;
use crate::{Buf, BufMut, RdmaSettings};

/// The limits on inline data to try, in order. An inline SEND travels in its work request, which
/// saves the card a fetch. Devices differ in their limit, and reveal it only by refusing. Broadcom's
/// and Intel's cards take 96 bytes.
const INLINE_LENS: [u32; 4] = [256, 96, 64, 0];
/// One SEND or WRITE in this many asks for a completion, which then stands for the earlier ones.
const SIGNAL_EVERY: u8 = 32;
/// A packet's sequence number has 24 bits.
const PSN_MASK: u32 = (1 << 24) - 1;
/// `IBV_ACCESS_RELAXED_ORDERING`, which headers before rdma-core 28 lack.
const RELAXED_ORDERING: ibv_access_flags = ibv_access_flags(1 << 20);

/// The `ibv_qp` of one reliable connection, with its packet memory and the buffers of its posted
/// requests.
pub struct QueuePair {
    /// `None` only while the queue pair is being dropped.
    qp: Option<NonNull<ibv_qp>>,
    pub queue: QueueMember,
    pub port: PortAddress,
    device: &'static Device,
    route: Route,
    staging: BufMut,
    /// The local key of the block that holds `staging` and the receive slots.
    staging_key: u32,
    ring: BufMut,
    own_ring: RemoteAddress,
    peer_ring: RemoteAddress,
    /// The buffers of posted receives, oldest first. A request that failed keeps its buffer here.
    receives: VecDeque<BufMut>,
    /// The same for READs.
    reads: VecDeque<BufMut>,
    /// How many SENDs and WRITEs take room in the send queue, since no completion has covered them.
    sends: usize,
    /// How many of those were posted after the last that asked for a completion.
    unsignalled: u8,
    /// The length of the longest SEND that goes inline.
    inline_len: usize,
    /// The access flags for the blocks of large buffers.
    block_access: ibv_access_flags,
    /// Scratch space for `poll`.
    polled: Vec<WorkCompletion>,
    /// The first failure. From then on nothing is posted.
    failure: Option<RdmaError>,
}

// SAFETY: libibverbs ties no object to a thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// A queue pair that has its receives posted, and is not connected yet.
    pub fn new(
        port: PortAddress,
        settings: &RdmaSettings,
        traffic_class: u8,
        poller: &Arc<PollerQueues>,
        waker: Waker,
    ) -> Result<Self, RdmaError> {
        let device = Device::open(&port.device)?;
        let route = Route {
            port_state: device.port_state(port.port)?,
            first_psn: u32::from_le_bytes(random_bytes()) & PSN_MASK,
            traffic_class,
            service_level: settings.service_level,
            ack_timeout: settings.ack_timeout,
        };
        let PacketMemory { slots, staging, ring } = PacketMemory::new()?;
        let local = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        let staging_key = device.domain.register(&staging, local)?.local;
        let ring_key = device
            .domain
            .register(&ring, local | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE)?
            .remote;
        let explain = |failure| memlock::explain(failure, &port.to_string(), 0);
        let queue = poller.join(device, waker).map_err(explain)?;
        let (qp, inline_len) = create(device, &queue).map_err(explain)?;
        let ordering =
            if settings.relaxed_ordering { RELAXED_ORDERING } else { ibv_access_flags(0) };
        let mut queue_pair = Self {
            qp: Some(qp),
            queue,
            port,
            device,
            route,
            staging,
            staging_key,
            own_ring: RemoteAddress { address: address_of(&ring), key: ring_key },
            ring,
            peer_ring: RemoteAddress::default(),
            receives: VecDeque::new(),
            reads: VecDeque::new(),
            sends: 0,
            unsignalled: 0,
            inline_len,
            block_access: device.block_access | ordering,
            polled: Vec::new(),
            failure: None,
        };
        queue_pair.modify(transitions::to_init(&queue_pair.port))?;
        slots.into_iter().for_each(|slot| queue_pair.receive(slot));
        queue_pair.failure.take().map_or(Ok(queue_pair), Err)
    }

    fn as_ptr(&self) -> *mut ibv_qp {
        self.qp.expect("not used after `destroy`").as_ptr()
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.as_ptr()).qp_num }
    }

    pub fn read_depth(&self) -> ReadDepth {
        self.device.read_depth
    }

    /// What the peer must know, to connect its own queue pair to this one.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint {
            fabric: self.port.fabric as u8,
            mtu: self.route.port_state.mtu,
            max_reads: self.read_depth().incoming,
            needs_global_route: self.route.port_state.needs_global_route.into(),
            gid: self.port.gid.octets(),
            lid: self.route.port_state.lid,
            queue_pair: self.number(),
            first_psn: self.route.first_psn,
            ring: self.own_ring,
            ..Endpoint::zeroed()
        }
    }

    /// Connects this queue pair to the peer's. On iWARP, the connection manager still has to.
    pub fn join(&mut self, peer: &Endpoint) -> Result<(), RdmaError> {
        self.peer_ring = peer.ring;
        if self.port.fabric == Fabric::Iwarp {
            return Ok(());
        }
        let depth = self.read_depth();
        // On RoCE the kernel looks the peer's MAC address up in this step.
        self.modify(transitions::to_ready_to_receive(&self.port, &self.route, depth, peer))
            .map_err(|failure| failure.unreachable(peer.gid.into()))?;
        self.modify(transitions::to_ready_to_send(&self.route, depth, peer))
    }

    /// Readies an iWARP listener's queue pair for the connection request that `id` came with.
    pub fn join_through(&mut self, id: &CmId) -> Result<(), RdmaError> {
        let mut states = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS].into_iter();
        states.try_for_each(|state| self.modify(id.transition(state)?))
    }

    /// Makes the device drop all that arrives for it, as a wrong GID or a dead path does.
    #[cfg(test)]
    pub fn drop_all_packets(&mut self) {
        self.modify(transitions::to_reset()).unwrap();
    }

    fn modify(&mut self, (mut attributes, mask): Transition) -> Result<(), RdmaError> {
        // SAFETY: the queue pair is alive, and the attributes point to nothing.
        unsafe { call!(ibv_modify_qp(self.as_ptr(), &mut attributes, mask)) }
            .map_err(|failure| failure.on(&self.port))
    }

    pub fn failure(&self) -> Option<&RdmaError> {
        self.failure.as_ref()
    }

    /// Stops all posting. What has completed can still be polled.
    pub fn fail(&mut self, failure: RdmaError) {
        self.failure.get_or_insert(failure);
    }

    /// Adds the finished receives and READs to `done`, and returns whether any request has ended.
    /// Unless it `asks_device`, it takes only what the poller's connections have fetched already.
    pub fn poll(&mut self, asks_device: bool, done: &mut Vec<Completion>) -> bool {
        let mut polled = mem::take(&mut self.polled);
        if let Err(failure) = self.queue.take(asks_device, &mut polled) {
            self.fail(failure.on(&self.port));
        }
        let has_news = !polled.is_empty();
        for completion in polled.drain(..) {
            match completion.outcome() {
                Ok(WorkKind::Sends(count)) => self.sends -= usize::from(count),
                Ok(WorkKind::Receive) => {
                    let slot = self.receives.pop_front().expect("it was posted");
                    done.push(Completion::Received { slot, len: completion.len() });
                }
                Ok(WorkKind::Read) => {
                    done.push(Completion::Read(self.reads.pop_front().expect("it was posted")));
                }
                Err(failure) => self.fail(failure.on(&self.port)),
            }
        }
        self.polled = polled;
        has_news
    }

    /// Returns whether every SEND and WRITE has completed. If not, makes sure that a completion will
    /// say so, by writing the spare byte of the peer's ring.
    pub fn confirm_sends(&mut self) -> bool {
        if self.unsignalled > 0 {
            self.post_staged([(RING_LEN..RING_LEN + 1, ibv_wr_opcode::IBV_WR_RDMA_WRITE)], true);
        }
        self.sends == 0
    }

    /// Destroys the queue pair, and returns the targets of unfinished READs. If the device refuses,
    /// every buffer that it knows is leaked instead.
    pub fn close(mut self) -> Option<VecDeque<BufMut>> {
        self.destroy()
    }

    fn destroy(&mut self) -> Option<VecDeque<BufMut>> {
        let (qp, reads) = (self.qp.take()?, mem::take(&mut self.reads));
        // SAFETY: the queue pair is released only here, and only once.
        if unsafe { release!(ibv_destroy_qp(qp.as_ptr())) } {
            return Some(reads);
        }
        mem::forget((reads, mem::take(&mut self.staging), mem::take(&mut self.ring)));
        None
    }

    /// Posts SENDs and WRITEs of bytes of the staging area, with one doorbell for all. A WRITE goes
    /// to the same place in the peer's ring.
    fn post_staged<const N: usize>(
        &mut self,
        requests: [(Range<usize>, ibv_wr_opcode::Type); N],
        must_signal: bool,
    ) {
        let mut entries = requests
            .each_ref()
            .map(|(bytes, _)| entry(&self.staging[bytes.clone()], self.staging_key));
        let (entries, member) = (entries.as_mut_ptr(), self.queue.id());
        let mut chain: [ibv_send_wr; N] = std::array::from_fn(|index| {
            let (bytes, opcode) = &requests[index];
            let address = self.peer_ring.address.wrapping_add(bytes.start as u64);
            let remote = RemoteAddress { address, ..self.peer_ring };
            let id = work_id(member, WorkKind::Sends(0));
            let mut request = send_request(id, *opcode, entries.wrapping_add(index), remote);
            if bytes.len() <= self.inline_len && *opcode == ibv_wr_opcode::IBV_WR_SEND {
                request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
            }
            request
        });
        self.sends += N;
        self.unsignalled += N as u8;
        if must_signal || self.unsignalled >= SIGNAL_EVERY {
            chain[N - 1].wr_id = work_id(member, WorkKind::Sends(mem::take(&mut self.unsignalled)));
            chain[N - 1].send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        let first = chain.as_mut_ptr();
        // SAFETY: the requests lie in `chain`, and their entries in `staging`, which stays until the
        // queue pair is gone. The requests are copied during the call.
        self.post("ibv_post_send", |qp| unsafe {
            (1..N).for_each(|next| (*first.add(next - 1)).next = first.add(next));
            ibv_post_send(qp, first, &mut ptr::null_mut())
        });
    }

    /// Calls `post` unless the queue pair has failed, and keeps its failure.
    fn post(&mut self, name: &str, post: impl FnOnce(*mut ibv_qp) -> i32) {
        if self.failure.is_some() {
            return;
        }
        match post(self.as_ptr()).check() {
            Ok(()) => {}
            Err(cause) if cause.kind() == ErrorKind::NotConnected => self.fail(RdmaError::Closed),
            Err(cause) => self.fail(RdmaError::call(name, &cause).on(&self.port)),
        }
    }
}

impl Wire for QueuePair {
    fn staging(&mut self) -> &mut [u8] {
        &mut self.staging
    }

    fn ring(&mut self) -> &mut [u8] {
        &mut self.ring
    }

    /// A packet takes up to two requests, and `confirm_sends` one more.
    fn can_send(&self) -> bool {
        self.sends + 3 <= MAX_SENDS
    }

    fn send(&mut self, written: Option<Range<usize>>, packet: Range<usize>) {
        let send = (packet, ibv_wr_opcode::IBV_WR_SEND);
        match written {
            Some(bytes) => {
                self.post_staged([(bytes, ibv_wr_opcode::IBV_WR_RDMA_WRITE), send], false)
            }
            None => self.post_staged([send], false),
        }
    }

    fn receive(&mut self, slot: BufMut) {
        let (mut entry, wr_id) =
            (entry(&slot, self.staging_key), work_id(self.queue.id(), WorkKind::Receive));
        self.receives.push_back(slot);
        let mut request =
            ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list: &mut entry, num_sge: 1 };
        // SAFETY: the slot stays in `receives`, untouched, until its request has succeeded or the
        // queue pair is gone. The request is copied during the call.
        self.post("ibv_post_recv", |qp| unsafe {
            ibv_post_recv(qp, &mut request, &mut ptr::null_mut())
        });
    }

    fn read(&mut self, target: BufMut, from: RemoteAddress) {
        let keys = self.device.domain.keys_for_transfer(&target, self.block_access);
        // After a failure nothing is posted. The buffer is only kept, for `close` to return.
        let key = keys.map_err(|failure| self.fail(failure)).map_or(0, |keys| keys.local);
        let (mut entry, id) = (entry(&target, key), work_id(self.queue.id(), WorkKind::Read));
        self.reads.push_back(target);
        let mut request = send_request(id, ibv_wr_opcode::IBV_WR_RDMA_READ, &mut entry, from);
        request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
        // SAFETY: as in `receive`, with the target in `reads`.
        self.post("ibv_post_send", |qp| unsafe {
            ibv_post_send(qp, &mut request, &mut ptr::null_mut())
        });
    }

    fn expose(&mut self, buffer: &Buf) -> Result<RemoteAddress, RdmaError> {
        let keys = self.device.domain.keys_for_transfer(buffer, self.block_access)?;
        Ok(RemoteAddress { address: address_of(buffer), key: keys.remote })
    }

    fn bounce_buffer(&mut self, len: usize) -> Result<BufMut, RdmaError> {
        Ok(self.device.bounce_buffers.take(len)?)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.destroy();
    }
}

/// Creates a queue pair, and returns it with the length of its longest inline SEND.
fn create(device: &Device, queue: &QueueMember) -> Result<(NonNull<ibv_qp>, usize), RdmaError> {
    let create = |max_inline_data| {
        let mut attributes = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: queue.as_ptr(),
            recv_cq: queue.as_ptr(),
            srq: ptr::null_mut(),
            cap: ibv_qp_cap {
                max_send_wr: (MAX_SENDS + MAX_READS) as u32,
                max_recv_wr: MAX_RECEIVES as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        // SAFETY: the domain is never dropped, and the completion queue only after the queue pair.
        let qp = unsafe { call!(ibv_create_qp(device.domain.as_ptr(), &mut attributes)) }?;
        // The device writes back the length that it has granted, which may be greater.
        Ok((qp, attributes.cap.max_inline_data as usize))
    };
    // Broadcom's library, which takes 96 bytes, refuses more without setting `errno`.
    let may_be_too_long =
        |error: &RdmaError| matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Other);
    let mut created = create(INLINE_LENS[0]);
    for &inline_len in &INLINE_LENS[1..] {
        if created.as_ref().is_err_and(may_be_too_long) {
            created = create(inline_len);
        }
    }
    created
}

fn address_of(bytes: &[u8]) -> u64 {
    bytes.as_ptr().expose_provenance() as u64
}

fn entry(bytes: &[u8], lkey: u32) -> ibv_sge {
    ibv_sge { addr: address_of(bytes), length: bytes.len() as u32, lkey }
}

/// A request for the send queue, with no flags. A SEND ignores `remote`.
fn send_request(
    wr_id: u64,
    opcode: ibv_wr_opcode::Type,
    sg_list: *mut ibv_sge,
    remote: RemoteAddress,
) -> ibv_send_wr {
    // SAFETY: zeros are valid in the other fields.
    let mut request =
        ibv_send_wr { wr_id, opcode, sg_list, num_sge: 1, ..unsafe { mem::zeroed() } };
    request.wr.rdma = rdma_t { remote_addr: remote.address, rkey: remote.key };
    request
}
