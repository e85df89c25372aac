//! A completion queue, and the descriptor on which a thread sleeps for it.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};

use rdma_sys::{ibv_comp_channel, ibv_cq, ibv_poll_cq, ibv_req_notify_cq, ibv_wc};

use super::context::Context;
use super::library::{ReturnValue, call, functions, release};
use super::set_nonblocking;
use crate::rdma::RdmaError;

/// An `ibv_cq`, in which the device reports finished work requests.
pub struct CompletionQueue {
    cq: NonNull<ibv_cq>,
    channel: CompletionChannel,
    capacity: usize,
}

/// An `ibv_comp_channel`: the descriptor that becomes readable when an armed queue gets a
/// completion.
struct CompletionChannel(NonNull<ibv_comp_channel>);

impl CompletionQueue {
    /// An armed queue. An overrun would ruin it, so `capacity` must cover every posted request.
    pub fn new(context: Context, capacity: usize) -> Result<Self, RdmaError> {
        let context = context.as_ptr();
        // SAFETY: the context is open.
        let channel = CompletionChannel(unsafe { call!(ibv_create_comp_channel(context)) }?);
        // SAFETY: the channel belongs to the context, and is dropped after the queue.
        let cq = unsafe {
            call!(ibv_create_cq(context, capacity as i32, ptr::null_mut(), channel.0.as_ptr(), 0))
        }?;
        let queue = Self { cq, channel, capacity };
        set_nonblocking(queue.as_raw_fd())?;
        queue.arm()?;
        Ok(queue)
    }

    pub fn as_ptr(&self) -> *mut ibv_cq {
        self.cq.as_ptr()
    }

    /// Takes the event that made the descriptor readable, if any, and asks for the next event.
    /// Requests that completed before this call get no event of their own, so poll afterwards.
    pub fn rearm(&mut self) -> Result<(), RdmaError> {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and the two pointers are ours to write.
        match unsafe { call!(ibv_get_cq_event(self.channel.0.as_ptr(), &mut cq, &mut context)) } {
            Err(failure) if failure.kind() == ErrorKind::WouldBlock => return Ok(()),
            result => result?,
        }
        // SAFETY: the event is this queue's, since the channel serves no other.
        unsafe { (functions().ibv_ack_cq_events)(self.as_ptr(), 1) };
        self.arm()
    }

    fn arm(&self) -> Result<(), RdmaError> {
        // SAFETY: the queue is alive.
        let status = unsafe { ibv_req_notify_cq(self.as_ptr(), 0) };
        status.check().map_err(|cause| RdmaError::call("ibv_req_notify_cq", &cause))
    }

    /// Replaces the contents of `completions` with all that are waiting.
    pub fn poll(&mut self, completions: &mut Vec<ibv_wc>) -> Result<(), RdmaError> {
        completions.clear();
        completions.reserve(self.capacity);
        let spare_entries = &mut completions.spare_capacity_mut()[..self.capacity];
        // SAFETY: the queue is alive, and there is room for as many as are asked for.
        let count = unsafe {
            ibv_poll_cq(
                self.as_ptr(),
                spare_entries.len() as i32,
                spare_entries.as_mut_ptr().cast(),
            )
        };
        let count = usize::try_from(count).map_err(|_| {
            RdmaError::call("ibv_poll_cq", &io::Error::other("the queue is broken"))
        })?;
        // SAFETY: the provider wrote that many.
        unsafe { completions.set_len(count) };
        Ok(())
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
        // SAFETY: the queue is released only here, after its queue pair, with every event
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
