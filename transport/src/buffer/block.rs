//! One allocation: zeroed when made, aligned for any tensor, and never moved.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::any::Any;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::Mutex;

/// From here up, memory is mapped: the kernel zeroes it, and only the pages that are touched.
const MAPPED_FROM: usize = 128 << 10;
const HUGE_PAGE: usize = 2 << 20;
const CACHE_LINE: usize = 64;

pub(super) struct Block {
    start: NonNull<u8>,
    capacity: usize,
    /// What devices keep about this memory, such as an RDMA registration.
    pub attachments: Mutex<Vec<Box<dyn Any + Send>>>,
}

// SAFETY: a block owns its memory, and gives out only a raw pointer to it.
unsafe impl Send for Block {}
// SAFETY: as above; `Buf` and `BufMut` decide who may touch which bytes.
unsafe impl Sync for Block {}

impl Block {
    pub fn new(capacity: usize) -> io::Result<Self> {
        assert!(capacity > 0);
        let start = if capacity >= MAPPED_FROM {
            map(capacity)?
        } else {
            // SAFETY: the layout's size is not zero.
            unsafe { alloc::alloc_zeroed(small_layout(capacity)) }
        };
        let start = NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, capacity, attachments: Mutex::default() })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }
}

fn small_layout(capacity: usize) -> Layout {
    Layout::from_size_align(capacity, CACHE_LINE).expect("a small size and a power of two")
}

fn map(capacity: usize) -> io::Result<*mut u8> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: an anonymous mapping at an address of the kernel's choice disturbs no other memory.
    let start = unsafe { libc::mmap(ptr::null_mut(), capacity, access, flags, -1, 0) };
    if start == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    if capacity >= HUGE_PAGE {
        // SAFETY: the range was just mapped. This is advice, so a refusal does no harm.
        unsafe { libc::madvise(start, capacity, libc::MADV_HUGEPAGE) };
    }
    Ok(start.cast())
}

impl Drop for Block {
    fn drop(&mut self) {
        // Devices must let go of the memory before it is freed.
        self.attachments = Mutex::default();
        if self.capacity >= MAPPED_FROM {
            // SAFETY: `new` mapped exactly this range, and no buffer outlives its block.
            unsafe { libc::munmap(self.start.as_ptr().cast(), self.capacity) };
        } else {
            // SAFETY: `new` allocated it with this layout, and no buffer outlives its block.
            unsafe { alloc::dealloc(self.start.as_ptr(), small_layout(self.capacity)) };
        }
    }
}
