//! One owner for each object of libibverbs and librdmacm, with a safe surface.

#![allow(unsafe_code)]

mod async_events;
mod cm;
mod completion_queue;
mod context;
mod device;
mod domain;
#[cfg(test)]
pub mod fault_injection;
mod library;
pub mod memlock;
mod queue_pair;
mod shared_queue;
mod spare_blocks;
mod transitions;

pub use cm::{CmEvent, CmId, EventChannel};
pub use device::{Device, ReadDepth};
pub use library::load;
pub use queue_pair::QueuePair;
pub use shared_queue::{PollerQueues, Waker};

use std::ffi::{CStr, c_char};
use std::io;
use std::os::fd::RawFd;

use super::RdmaError;

fn set_nonblocking(fd: RawFd) -> Result<(), RdmaError> {
    // SAFETY: the request takes a pointer to an integer, and changes only the descriptor's mode.
    match unsafe { libc::ioctl(fd, libc::FIONBIO, &1) } {
        0 => Ok(()),
        _ => Err(RdmaError::call("ioctl", &io::Error::last_os_error())),
    }
}

/// # Safety
/// `text` points to a C string.
unsafe fn owned_text(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
