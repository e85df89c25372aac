//! A reliable connection's queue pair. It owns every buffer that the device may be using.
//!
//! We take it through its states ourselves. librdmacm would allow remote access from the start.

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
use super::domain::Domain;
use super::library::{Status, call, functions, release};
use super::{Device, Id, ReadDepth, owned_text};
use crate::rdma::Failure;
use crate::rdma::protocol::{Completion, READS, RECEIVES, Remote, Ring, SENDS, Wire};
use crate::{Buf, BufMut};

/// 4.096 µs times two to this power: half a second. With the retries, a dead path is given up
/// after about four seconds, and a congested one is not.
const ACK_TIMEOUT: u8 = 17;

/// A SEND up to this long travels in its request, which saves the card a fetch. Devices differ, and
/// only say no.
const INLINE_LENS: [u32; 3] = [256, 64, 0];

/// A request's `wr_id`. siw completes a SEND ahead of an earlier READ, so each has its own queue.
#[derive(Clone, Copy)]
enum Work {
    Send,
    Receive,
    Read,
}

pub struct QueuePair {
    /// `None` only while it is being dropped.
    qp: Option<NonNull<ibv_qp>>,
    /// By [`Work`], oldest first. A request that failed keeps its buffer here.
    posted: [VecDeque<BufMut>; 3],
    completions: CompletionQueue,
    polled: Vec<ibv_wc>,
    domain: Arc<Domain>,
    device: &'static Device,
    path: String,
    ring_key: u32,
    inline_len: usize,
    /// The first one. From then on nothing is posted.
    failure: Option<Failure>,
}

// SAFETY: libibverbs ties no object to a thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// A queue pair on the identifier's device that takes receives, and is not connected yet.
    pub fn new(id: &Id, ring: &Ring) -> Result<Self, Failure> {
        let device = id.device()?;
        let path = id.path(device);
        let domain = device.domain()?;
        let ring_keys =
            domain.register(ring.any_slot(), ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)?;
        let completions = CompletionQueue::new(device.context, SENDS + READS + RECEIVES)
            .map_err(|failure| failure.on(&path))?;
        let mut wanted = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: completions.as_ptr(),
            recv_cq: completions.as_ptr(),
            srq: ptr::null_mut(),
            cap: ibv_qp_cap {
                max_send_wr: (SENDS + READS) as u32,
                max_recv_wr: RECEIVES as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        let mut create = |inline_len| {
            wanted.cap.max_inline_data = inline_len;
            // SAFETY: the domain and the completion queue are dropped after the queue pair.
            let qp = unsafe { call!(ibv_create_qp(domain.as_ptr(), &mut wanted)) }?;
            Ok::<_, Failure>((qp, inline_len as usize))
        };
        // Broadcom's library, which takes 96 bytes, refuses more without setting `errno`.
        let may_be_too_long =
            |it: &Failure| matches!(it.kind(), ErrorKind::InvalidInput | ErrorKind::Other);
        let mut created = create(INLINE_LENS[0]);
        for &inline_len in &INLINE_LENS[1..] {
            if created.as_ref().is_err_and(may_be_too_long) {
                created = create(inline_len);
            }
        }
        let (qp, inline_len) = created.map_err(|failure| failure.on(&path))?;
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
        queue_pair.enter(IBV_QPS_INIT, id, device.read_depth)?;
        Ok(queue_pair)
    }

    fn as_ptr(&self) -> *mut ibv_qp {
        self.qp.expect("not used after `destroy`").as_ptr()
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.as_ptr()).qp_num }
    }

    /// Joins it to the peer's, once the identifier has had the request or the response.
    pub fn join(&mut self, id: &Id, depth: ReadDepth) -> Result<(), Failure> {
        // The first state comes again, since only now are all of its attributes known.
        let states = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS];
        states.into_iter().try_for_each(|state| self.enter(state, id, depth))
    }

    fn enter(&mut self, state: u32, id: &Id, depth: ReadDepth) -> Result<(), Failure> {
        let (mut attributes, mask) =
            id.attributes(state).map_err(|failure| failure.on(&self.path))?;
        if !self.device.is_iwarp {
            attributes.qp_access_flags = 0;
        }
        // The mask picks those that belong to this state.
        attributes.max_rd_atomic = attributes.max_rd_atomic.min(depth.outgoing);
        attributes.max_dest_rd_atomic = attributes.max_dest_rd_atomic.min(depth.incoming);
        (attributes.timeout, attributes.retry_cnt) = (ACK_TIMEOUT, RETRIES);
        self.modify(attributes, mask)
    }

    /// Lets the peer of a joined queue pair read the domain's blocks. It never may write them.
    pub fn admit_reads(&mut self) -> Result<(), Failure> {
        if self.device.is_iwarp {
            return Ok(()); // Its own domain has kept the peer out, by being empty.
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
    pub fn go_deaf(&mut self) {
        // SAFETY: zeros are valid attributes, and name the state RESET.
        let attributes = unsafe { mem::zeroed() };
        self.modify(attributes, ibv_qp_attr_mask::IBV_QP_STATE.0 as i32).unwrap();
    }

    fn modify(&mut self, mut attributes: ibv_qp_attr, mask: i32) -> Result<(), Failure> {
        // SAFETY: the queue pair is alive, and the attributes point to nothing.
        unsafe { call!(ibv_modify_qp(self.as_ptr(), &mut attributes, mask)) }
            .map_err(|failure| failure.on(&self.path))
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// Stops all posting. What has completed can still be polled.
    pub fn fail(&mut self, failure: Failure) {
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
            let work = [Work::Send, Work::Receive, Work::Read][completion.wr_id as usize];
            if completion.status != ibv_wc_status::IBV_WC_SUCCESS {
                self.fail(explain(work, completion.status).on(&self.path));
                continue;
            }
            let buffer = self.posted[work as usize].pop_front().expect("it was posted");
            done.push(match work {
                Work::Send => Completion::Sent(buffer),
                Work::Receive => {
                    Completion::Received { slot: buffer, len: completion.byte_len as usize }
                }
                Work::Read => Completion::Read(buffer),
            });
        }
        self.polled = polled;
    }

    /// Stops the device, and gives the targets of unfinished READs. If the device will not stop,
    /// every posted buffer is leaked instead.
    pub fn close(mut self) -> Option<VecDeque<BufMut>> {
        self.destroy()
    }

    fn destroy(&mut self) -> Option<VecDeque<BufMut>> {
        let posted = mem::take(&mut self.posted);
        // SAFETY: it is released only here, and once.
        if self.qp.take().is_some_and(|qp| !unsafe { release!(ibv_destroy_qp(qp.as_ptr())) }) {
            mem::forget(posted);
            return None;
        }
        posted.into_iter().nth(Work::Read as usize)
    }

    fn post(
        &mut self,
        work: Work,
        mut buffer: BufMut,
        len: usize,
        lkey: u32,
        from: Option<Remote>,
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
            if let Work::Receive = work {
                let mut request = ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list, num_sge: 1 };
                ("ibv_post_recv", ibv_post_recv(qp, &mut request, &mut ptr::null_mut()))
            } else {
                let mut request = ibv_send_wr { wr_id, sg_list, num_sge: 1, ..mem::zeroed() };
                request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
                request.opcode = ibv_wr_opcode::IBV_WR_SEND;
                if let Some(Remote { address, key }) = from {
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
            Err(cause) if cause.kind() == ErrorKind::NotConnected => self.fail(Failure::Closed),
            Err(cause) => self.fail(Failure::call(call, &cause).on(&self.path)),
        }
    }
}

impl Wire for QueuePair {
    fn send(&mut self, slot: BufMut, len: usize) {
        self.post(Work::Send, slot, len, self.ring_key, None);
    }

    fn receive(&mut self, slot: BufMut) {
        let len = slot.len();
        self.post(Work::Receive, slot, len, self.ring_key, None);
    }

    fn read(&mut self, target: BufMut, from: Remote) {
        let keys = self.domain.register(&target, self.device.block_access);
        let key = keys.map_err(|failure| self.fail(failure)).map_or(0, |keys| keys.local);
        let len = target.len();
        self.post(Work::Read, target, len, key, Some(from));
    }

    fn expose(&mut self, buffer: &Buf) -> Result<Remote, Failure> {
        let keys = self.domain.register(buffer, self.device.block_access)?;
        Ok(Remote { address: buffer.as_ptr().expose_provenance() as u64, key: keys.remote })
    }

    fn bounce_buffer(&mut self, len: usize) -> Result<BufMut, Failure> {
        Ok(self.device.bounce_buffers.take(len)?)
    }
}

/// The descriptor of its completion events.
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

fn explain(work: Work, status: ibv_wc_status::Type) -> Failure {
    let remedy = match status {
        // The connection ended under the request.
        ibv_wc_status::IBV_WC_WR_FLUSH_ERR => return Failure::Closed,
        ibv_wc_status::IBV_WC_RETRY_EXC_ERR => {
            " (the peer is gone, or no data passes; check the link, the MTU and the GID)"
        }
        _ => "",
    };
    let work = ["SEND", "receive", "READ"][work as usize];
    // SAFETY: it gives a static string for any number.
    let words = unsafe { owned_text((functions().ibv_wc_status_str)(status)) };
    Failure::Io(ErrorKind::ConnectionAborted, format!("a {work} ended with \"{words}\"{remedy}"))
}
