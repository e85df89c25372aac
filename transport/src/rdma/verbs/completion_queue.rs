//! A completion queue, and the descriptor on which a thread sleeps for it.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering};

use rdma_sys::{ibv_comp_channel, ibv_cq, ibv_poll_cq, ibv_req_notify_cq, ibv_wc, ibv_wc_status};

use super::context::Context;
use super::library::{ReturnValue, call, functions, release};
use super::{owned_text, set_nonblocking};
use crate::rdma::RdmaError;

/// How many completions one call fetches.
const POLL_BATCH: usize = 32;

/// Counts the queues, so that their interrupts are spread over a device's vectors, and so over the
/// cores. It is added to the process id, since each process counts for itself.
static QUEUES: AtomicU32 = AtomicU32::new(0);

/// The kind of a work request. siw can complete a SEND ahead of an earlier READ, so only requests of
/// one kind complete in order.
#[derive(Clone, Copy)]
pub enum WorkKind {
    /// A SEND or a WRITE whose completion stands for this many of them.
    Sends(u8),
    Receive,
    Read,
}

/// The `wr_id` of a request, from which its [`WorkCompletion`] knows whose it is, and of what kind.
pub fn work_id(member: u32, kind: WorkKind) -> u64 {
    let (kind, count) = match kind {
        WorkKind::Sends(count) => (0, count),
        WorkKind::Receive => (1, 0),
        WorkKind::Read => (2, 0),
    };
    u64::from(member) << 32 | kind << 8 | u64::from(count)
}

/// The parts of an `ibv_wc` that matter here.
#[derive(Clone, Copy)]
pub struct WorkCompletion {
    id: u64,
    status: ibv_wc_status::Type,
    vendor_error: u32,
    len: u32,
}

impl WorkCompletion {
    /// The queue's member that posted the request.
    pub fn member(&self) -> u32 {
        (self.id >> 32) as u32
    }

    /// How many bytes a receive has brought.
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// The kind of the request, or why it failed.
    pub fn outcome(&self) -> Result<WorkKind, RdmaError> {
        let (kind, name) = match (self.id >> 8) as u8 {
            0 => (WorkKind::Sends(self.id as u8), "SEND"),
            1 => (WorkKind::Receive, "receive"),
            _ => (WorkKind::Read, "READ"),
        };
        let (error, remedy) = match self.status {
            ibv_wc_status::IBV_WC_SUCCESS => return Ok(kind),
            // The connection ended while the request was posted.
            ibv_wc_status::IBV_WC_WR_FLUSH_ERR => return Err(RdmaError::Closed),
            ibv_wc_status::IBV_WC_RETRY_EXC_ERR => (
                ErrorKind::HostUnreachable,
                " (the peer is gone, or no data passes; check the link, the MTU and the GID)",
            ),
            _ => (ErrorKind::ConnectionAborted, ""),
        };
        // SAFETY: the function returns a static string for any number.
        let description = unsafe { owned_text((functions().ibv_wc_status_str)(self.status)) };
        let code = match self.vendor_error {
            0 => String::new(),
            code => format!(", vendor error {code:#x}"),
        };
        Err(RdmaError::Io(error, format!("a {name} ended with \"{description}\"{code}{remedy}")))
    }
}

/// An `ibv_cq`, in which the device reports finished work requests.
pub struct CompletionQueue {
    cq: NonNull<ibv_cq>,
    channel: CompletionChannel,
}

// SAFETY: libibverbs ties no object to a thread.
unsafe impl Send for CompletionQueue {}

/// An `ibv_comp_channel`: the descriptor that becomes readable when an armed queue gets a
/// completion.
struct CompletionChannel(NonNull<ibv_comp_channel>);

impl CompletionQueue {
    /// A queue that is not armed. An overrun would ruin it, so `capacity` must cover every posted request.
    pub fn new(context: Context, capacity: usize) -> Result<Self, RdmaError> {
        let context = context.as_ptr();
        // SAFETY: the context is open.
        let channel = CompletionChannel(unsafe { call!(ibv_create_comp_channel(context)) }?);
        // SAFETY: the context is open.
        let vectors = unsafe { (*context).num_comp_vectors }.max(1) as u32;
        let vector = (std::process::id() + QUEUES.fetch_add(1, Ordering::Relaxed)) % vectors;
        // SAFETY: the channel belongs to the context, and is dropped after the queue.
        let cq = unsafe {
            call!(ibv_create_cq(
                context,
                capacity as i32,
                ptr::null_mut(),
                channel.0.as_ptr(),
                vector as i32
            ))
        }?;
        let queue = Self { cq, channel };
        set_nonblocking(queue.as_raw_fd())?;
        Ok(queue)
    }

    pub fn as_ptr(&self) -> *mut ibv_cq {
        self.cq.as_ptr()
    }

    /// Takes the event that made the descriptor readable, and returns whether there was one.
    pub fn take_event(&mut self) -> Result<bool, RdmaError> {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and the two pointers are ours to write.
        match unsafe { call!(ibv_get_cq_event(self.channel.0.as_ptr(), &mut cq, &mut context)) } {
            Err(failure) if failure.kind() == ErrorKind::WouldBlock => return Ok(false),
            result => result?,
        }
        // SAFETY: the event is this queue's, since the channel serves no other.
        unsafe { (functions().ibv_ack_cq_events)(self.as_ptr(), 1) };
        Ok(true)
    }

    /// Asks for an event at the next completion. Earlier completions may get none.
    pub fn arm(&self) -> Result<(), RdmaError> {
        // SAFETY: the queue is alive.
        let status = unsafe { ibv_req_notify_cq(self.as_ptr(), 0) };
        status.check().map_err(|cause| RdmaError::call("ibv_req_notify_cq", &cause))
    }

    /// Passes all waiting completions to `take`.
    #[inline]
    pub fn poll(&mut self, mut take: impl FnMut(WorkCompletion)) -> Result<(), RdmaError> {
        let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; POLL_BATCH];
        loop {
            // SAFETY: the queue is alive, and there is room for as many as are asked for.
            let count =
                unsafe { ibv_poll_cq(self.as_ptr(), POLL_BATCH as i32, batch.as_mut_ptr().cast()) };
            let count = usize::try_from(count).map_err(|_| {
                RdmaError::call("ibv_poll_cq", &io::Error::other("the queue is broken"))
            })?;
            for polled in batch[..count].iter().map(MaybeUninit::as_ptr) {
                // SAFETY: the provider wrote the id and the status, a receive's length on success, and
                // the vendor's code on failure.
                take(unsafe {
                    let (id, status) = ((*polled).wr_id, (*polled).status);
                    let is_sound = status == ibv_wc_status::IBV_WC_SUCCESS;
                    let is_receive = id == work_id((id >> 32) as u32, WorkKind::Receive);
                    let len = if is_sound && is_receive { (*polled).byte_len } else { 0 };
                    let vendor_error = if is_sound { 0 } else { (*polled).vendor_err };
                    WorkCompletion { id, status, vendor_error, len }
                });
            }
            if count < POLL_BATCH {
                return Ok(());
            }
        }
    }
}

impl AsRawFd for CompletionQueue {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the channel is alive.
        unsafe { self.channel.0.as_ref().fd }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: the queue is released only here, after its queue pairs, with every event
        // acknowledged.
        unsafe { release!(ibv_destroy_cq(self.as_ptr())) };
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: the channel is released only here, after its queue.
        unsafe { release!(ibv_destroy_comp_channel(self.0.as_ptr())) };
    }
}
