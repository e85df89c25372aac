//! A reliable connection's queue pair. It owns every buffer that the device may be using.
//!
//! This module takes the queue pair through its states itself, because librdmacm would allow remote
//! access from the start.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::*;

use super::cm::RETRIES;
use super::completion_queue::CompletionQueue;
use super::domain::ProtectionDomain;
use super::library::{ReturnValue, call, functions, injected_vendor, release};
use super::{CmId, Device, ReadDepth, memlock, owned_text};
use crate::rdma::RdmaError;
use crate::rdma::protocol::{
    Completion, MAX_READS, MAX_RECEIVES, MAX_SENDS, RemoteAddress, Ring, Wire,
};
use crate::{Buf, BufMut};

/// The device waits 4.096 µs times two to this power for an acknowledgement: half a second. With
/// the retries, a dead path is given up after about four seconds, and a congested one is not.
const ACK_TIMEOUT: u8 = 17;

/// The limits on inline data to try, in order. An inline SEND travels in its work request, which
/// saves the card a fetch. Devices differ in their limit, and reveal it only by refusing. Broadcom's
/// and Intel's cards take 96 bytes.
const INLINE_LENS: [u32; 4] = [256, 96, 64, 0];

/// The kind of a work request, which is also its `wr_id`. siw can complete a SEND ahead of an
/// earlier READ, so posted buffers are queued by kind.
#[derive(Clone, Copy)]
enum WorkKind {
    Send,
    Receive,
    Read,
}

/// The `ibv_qp` of one reliable connection, with its completion queue and the buffers of its posted
/// requests.
pub struct QueuePair {
    /// `None` only while the queue pair is being dropped.
    qp: Option<NonNull<ibv_qp>>,
    /// The buffers of posted requests, indexed by [`WorkKind`], oldest first. A request that failed
    /// keeps its buffer here.
    posted: [VecDeque<BufMut>; 3],
    completions: CompletionQueue,
    /// Scratch space for `poll`.
    polled: Vec<ibv_wc>,
    domain: Arc<ProtectionDomain>,
    device: &'static Device,
    /// The device, port and GID, for errors.
    path: String,
    /// The local key of the ring's block.
    ring_key: u32,
    /// The length of the longest SEND that goes inline.
    inline_len: usize,
    /// The first failure. From then on nothing is posted.
    failure: Option<RdmaError>,
}

// SAFETY: libibverbs ties no object to a thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// A queue pair on the identifier's device that takes receives, and is not connected yet.
    pub fn new(id: &CmId, ring: &Ring) -> Result<Self, RdmaError> {
        let device = id.device()?;
        let path = id.path(device);
        let domain = device.domain()?;
        let ring_keys =
            domain.register(ring.any_slot(), ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)?;
        let completions =
            CompletionQueue::new(device.context, MAX_SENDS + MAX_READS + MAX_RECEIVES)
                .map_err(|failure| memlock::explain(failure, &path, 0))?;
        let mut init_attributes = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: completions.as_ptr(),
            recv_cq: completions.as_ptr(),
            srq: ptr::null_mut(),
            cap: ibv_qp_cap {
                max_send_wr: (MAX_SENDS + MAX_READS) as u32,
                max_recv_wr: MAX_RECEIVES as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        let mut create = |inline_len| {
            init_attributes.cap.max_inline_data = inline_len;
            // SAFETY: the domain and the completion queue are dropped after the queue pair.
            let qp = unsafe { call!(ibv_create_qp(domain.as_ptr(), &mut init_attributes)) }?;
            // The device writes back the length that it has granted, which may be greater.
            Ok::<_, RdmaError>((qp, init_attributes.cap.max_inline_data as usize))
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
        let (qp, inline_len) = created.map_err(|failure| memlock::explain(failure, &path, 0))?;
        let mut queue_pair = Self {
            qp: Some(qp),
            inline_len,
            posted: Default::default(),
            completions,
            polled: Vec::new(),
            domain,
            device,
            path,
            ring_key: ring_keys.local,
            failure: None,
        };
        queue_pair.move_to_state(IBV_QPS_INIT, id, device.read_depth)?;
        Ok(queue_pair)
    }

    fn as_ptr(&self) -> *mut ibv_qp {
        self.qp.expect("not used after `destroy`").as_ptr()
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.as_ptr()).qp_num }
    }

    /// Connects this queue pair to the peer's, once the identifier has had the request or the
    /// response.
    pub fn join(&mut self, id: &CmId, depth: ReadDepth) -> Result<(), RdmaError> {
        // INIT is entered again, since only now are all of its attributes known.
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            self.move_to_state(state, id, depth)?;
        }
        Ok(())
    }

    fn move_to_state(&mut self, state: u32, id: &CmId, depth: ReadDepth) -> Result<(), RdmaError> {
        let (mut attributes, mask) =
            id.attributes(state).map_err(|failure| failure.on(&self.path))?;
        if !self.device.is_iwarp {
            let forced = injected_vendor().map(|_| ibv_access_flags::IBV_ACCESS_REMOTE_READ.0);
            attributes.qp_access_flags = forced.unwrap_or(0);
        }
        // The mask selects which of these attributes apply to this state.
        attributes.max_rd_atomic = attributes.max_rd_atomic.min(depth.outgoing);
        attributes.max_dest_rd_atomic = attributes.max_dest_rd_atomic.min(depth.incoming);
        attributes.timeout = ACK_TIMEOUT;
        attributes.retry_cnt = RETRIES;
        self.modify(attributes, mask)
    }

    /// Lets the peer of a joined queue pair read the domain's blocks. The peer may never write
    /// them.
    pub fn allow_remote_reads(&mut self) -> Result<(), RdmaError> {
        if self.device.is_iwarp {
            // On iWARP, the connection's own domain has kept the peer out by being empty.
            return Ok(());
        }
        // SAFETY: zeros are valid attributes.
        let mut attributes: ibv_qp_attr = unsafe { mem::zeroed() };
        attributes.qp_state = IBV_QPS_RTS;
        attributes.qp_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
        let mask = ibv_qp_attr_mask::IBV_QP_STATE | ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS;
        self.modify(attributes, mask.0 as i32)
    }

    /// Makes the device drop all that arrives for it, as a wrong GID or a dead path does.
    #[cfg(test)]
    pub fn drop_all_packets(&mut self) {
        // SAFETY: zeros are valid attributes, and name the state RESET.
        let attributes = unsafe { mem::zeroed() };
        self.modify(attributes, ibv_qp_attr_mask::IBV_QP_STATE.0 as i32).unwrap();
    }

    fn modify(&mut self, mut attributes: ibv_qp_attr, mask: i32) -> Result<(), RdmaError> {
        // SAFETY: the queue pair is alive, and the attributes point to nothing.
        unsafe { call!(ibv_modify_qp(self.as_ptr(), &mut attributes, mask)) }
            .map_err(|failure| failure.on(&self.path))
    }

    pub fn failure(&self) -> Option<&RdmaError> {
        self.failure.as_ref()
    }

    /// Stops all posting. What has completed can still be polled.
    pub fn fail(&mut self, failure: RdmaError) {
        self.failure.get_or_insert(failure);
    }

    /// See [`CompletionQueue::rearm`].
    pub fn rearm(&mut self) {
        if let Err(failure) = self.completions.rearm() {
            self.fail(failure.on(&self.path));
        }
    }

    /// Adds all that has completed to `done`.
    pub fn poll(&mut self, done: &mut Vec<Completion>) {
        let mut polled = mem::take(&mut self.polled);
        if let Err(failure) = self.completions.poll(&mut polled) {
            self.fail(failure.on(&self.path));
        }
        for completion in &polled {
            let work =
                [WorkKind::Send, WorkKind::Receive, WorkKind::Read][completion.wr_id as usize];
            if completion.status != ibv_wc_status::IBV_WC_SUCCESS {
                self.fail(explain(work, completion).on(&self.path));
                continue;
            }
            let buffer = self.posted[work as usize].pop_front().expect("it was posted");
            done.push(match work {
                WorkKind::Send => Completion::Sent(buffer),
                WorkKind::Receive => {
                    Completion::Received { slot: buffer, len: completion.byte_len as usize }
                }
                WorkKind::Read => Completion::Read(buffer),
            });
        }
        self.polled = polled;
    }

    /// Destroys the queue pair, and returns the targets of unfinished READs. If the device refuses,
    /// every posted buffer is leaked instead.
    pub fn close(mut self) -> Option<VecDeque<BufMut>> {
        self.destroy()
    }

    fn destroy(&mut self) -> Option<VecDeque<BufMut>> {
        let posted = mem::take(&mut self.posted);
        if let Some(qp) = self.qp.take() {
            // SAFETY: the queue pair is released only here, and only once.
            let is_released = unsafe { release!(ibv_destroy_qp(qp.as_ptr())) };
            if !is_released {
                mem::forget(posted);
                return None;
            }
        }
        posted.into_iter().nth(WorkKind::Read as usize)
    }

    /// Posts a request for the first `len` bytes of `buffer`. `from` is the source of a READ.
    fn post(
        &mut self,
        work: WorkKind,
        mut buffer: BufMut,
        len: usize,
        lkey: u32,
        from: Option<RemoteAddress>,
    ) {
        let addr = buffer[..len].as_mut_ptr().expose_provenance() as u64;
        self.posted[work as usize].push_back(buffer);
        if self.failure.is_some() {
            return;
        }
        let mut entry = ibv_sge { addr, length: len as u32, lkey };
        let (qp, wr_id, sg_list) = (self.as_ptr(), work as u64, &raw mut entry);
        // SAFETY: the entry lies in a buffer that stays in `posted`, untouched, until its request
        // has succeeded or the queue pair is gone. The requests are copied during the call, and
        // zeros are valid in their other fields.
        let (call, status) = unsafe {
            if let WorkKind::Receive = work {
                let mut request = ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list, num_sge: 1 };
                ("ibv_post_recv", ibv_post_recv(qp, &mut request, &mut ptr::null_mut()))
            } else {
                let mut request = ibv_send_wr { wr_id, sg_list, num_sge: 1, ..mem::zeroed() };
                request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
                request.opcode = ibv_wr_opcode::IBV_WR_SEND;
                if let Some(RemoteAddress { address, key }) = from {
                    request.opcode = ibv_wr_opcode::IBV_WR_RDMA_READ;
                    request.wr.rdma = rdma_t { remote_addr: address, rkey: key };
                } else if len <= self.inline_len {
                    request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
                }
                ("ibv_post_send", ibv_post_send(qp, &mut request, &mut ptr::null_mut()))
            }
        };
        match status.check() {
            Ok(()) => {}
            Err(cause) if cause.kind() == ErrorKind::NotConnected => self.fail(RdmaError::Closed),
            Err(cause) => self.fail(RdmaError::call(call, &cause).on(&self.path)),
        }
    }
}

impl Wire for QueuePair {
    fn send(&mut self, slot: BufMut, len: usize) {
        self.post(WorkKind::Send, slot, len, self.ring_key, None);
    }

    fn receive(&mut self, slot: BufMut) {
        let len = slot.len();
        self.post(WorkKind::Receive, slot, len, self.ring_key, None);
    }

    fn read(&mut self, target: BufMut, from: RemoteAddress) {
        let key = match self.domain.register(&target, self.device.block_access) {
            Ok(keys) => keys.local,
            Err(failure) => {
                // From now on `post` only keeps the buffer, for `close` to return, and uses no key.
                self.fail(failure);
                0
            }
        };
        let len = target.len();
        self.post(WorkKind::Read, target, len, key, Some(from));
    }

    fn expose(&mut self, buffer: &Buf) -> Result<RemoteAddress, RdmaError> {
        let keys = self.domain.register(buffer, self.device.block_access)?;
        Ok(RemoteAddress { address: buffer.as_ptr().expose_provenance() as u64, key: keys.remote })
    }

    fn bounce_buffer(&mut self, len: usize) -> Result<BufMut, RdmaError> {
        Ok(self.device.bounce_buffers.take(len)?)
    }
}

/// The descriptor of the queue pair's completion events.
impl AsRawFd for QueuePair {
    fn as_raw_fd(&self) -> RawFd {
        self.completions.as_raw_fd()
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.destroy();
    }
}

/// Turns the status of a failed work request into an error.
fn explain(work: WorkKind, completion: &ibv_wc) -> RdmaError {
    let ibv_wc { status, vendor_err, .. } = *completion;
    let remedy = match status {
        // The connection ended while the request was posted.
        ibv_wc_status::IBV_WC_WR_FLUSH_ERR => return RdmaError::Closed,
        ibv_wc_status::IBV_WC_RETRY_EXC_ERR => {
            " (the peer is gone, or no data passes; check the link, the MTU and the GID)"
        }
        _ => "",
    };
    let work = ["SEND", "receive", "READ"][work as usize];
    // SAFETY: the function returns a static string for any number.
    let description = unsafe { owned_text((functions().ibv_wc_status_str)(status)) };
    let code =
        if vendor_err == 0 { String::new() } else { format!(", vendor error {vendor_err:#x}") };
    RdmaError::Io(
        ErrorKind::ConnectionAborted,
        format!("a {work} ended with \"{description}\"{code}{remedy}"),
    )
}
