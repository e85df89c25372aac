//! One allocation: zeroed when made, aligned for any tensor, and never moved.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::any::Any;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{io, mem};

/// Blocks of at least this size are mapped, so that the kernel zeroes only the pages that are
/// touched. Smaller blocks come from the heap.
const MIN_MAPPED_LEN: usize = 32 << 10;
/// Blocks of at least this size may be registered for RDMA, so they share no page with other memory.
/// With an older libibverbs, a forked child lacks every page of a registered block.
const MIN_PAGED_LEN: usize = 16 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// A multiple of every host's page size.
const PAGE: usize = if cfg!(target_arch = "x86_64") { 4 << 10 } else { 64 << 10 };
const CACHE_LINE: usize = 64;
const ARENA_LEN: usize = 16 * HUGE_PAGE;

/// The unused addresses of one large mapping. Mapped blocks that are smaller than a huge page are
/// cut from it, so that they share huge pages: the first touch of memory costs several times as
/// much in small pages.
static ARENA: Mutex<Range<usize>> = Mutex::new(0..0);

/// One allocation of a pool. Buffers are views of a block.
pub(super) struct Block {
    start: NonNull<u8>,
    capacity: usize,
    /// What devices keep about this memory, such as an RDMA registration.
    pub attachments: Mutex<Vec<Box<dyn Any + Send>>>,
    pub leak_flag: LeakFlag,
}

/// Lets an attachment keep its block's memory from being freed, when a device may still reach it.
#[derive(Clone, Default)]
pub(crate) struct LeakFlag(Arc<AtomicBool>);

impl LeakFlag {
    /// Makes the block leak its memory when it is dropped.
    #[cfg(any(test, feature = "rdma"))]
    pub fn set(&self) {
        self.0.store(true, Ordering::Release);
    }

    fn is_set(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

// SAFETY: a block owns its memory, and gives out only a raw pointer to it.
unsafe impl Send for Block {}
// SAFETY: as above; `Buf` and `BufMut` decide who may touch which bytes.
unsafe impl Sync for Block {}

impl Block {
    pub fn new(capacity: usize) -> io::Result<Self> {
        assert!(capacity > 0);
        let start = if capacity >= HUGE_PAGE {
            map(capacity)?
        } else if capacity >= MIN_MAPPED_LEN {
            cut_from_arena(capacity.next_multiple_of(PAGE))?
        } else {
            // SAFETY: the layout's size is not zero.
            unsafe { alloc::alloc_zeroed(small_layout(capacity)) }
        };
        let start = NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, capacity, attachments: Mutex::default(), leak_flag: LeakFlag::default() })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }
}

fn small_layout(capacity: usize) -> Layout {
    let alignment = if capacity >= MIN_PAGED_LEN { PAGE } else { CACHE_LINE };
    let layout = Layout::from_size_align(capacity, alignment);
    layout.expect("a small size and a power of two").pad_to_align()
}

/// Takes `len` bytes from the arena, and maps a new arena if too few are left.
fn cut_from_arena(len: usize) -> io::Result<*mut u8> {
    // Never wait for the lock: in a forked child, the thread that holds it does not exist.
    let Ok(mut unused_range) = ARENA.try_lock() else { return map(len) };
    if unused_range.len() < len {
        let start = map(ARENA_LEN)?.expose_provenance();
        let leftover = mem::replace(&mut *unused_range, start..start + ARENA_LEN);
        // SAFETY: no block was cut from this range. If the range is empty, the call just fails.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(leftover.start), leftover.len()) };
    }
    unused_range.start += len;
    Ok(ptr::with_exposed_provenance_mut(unused_range.start - len))
}

/// Maps zeroed memory, and asks the kernel to back it with huge pages.
fn map(capacity: usize) -> io::Result<*mut u8> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: an anonymous mapping at an address of the kernel's choice disturbs no other memory.
    let start = unsafe { libc::mmap(ptr::null_mut(), capacity, access, flags, -1, 0) };
    if start == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the range was just mapped. This is advice, so a refusal does no harm.
    unsafe { libc::madvise(start, capacity, libc::MADV_HUGEPAGE) };
    Ok(start.cast())
}

impl Drop for Block {
    fn drop(&mut self) {
        // Devices must let go of the memory before it is freed.
        self.attachments = Mutex::default();
        if self.leak_flag.is_set() {
            return;
        }
        if self.capacity >= MIN_MAPPED_LEN {
            let is_from_arena = self.capacity < HUGE_PAGE;
            let len =
                if is_from_arena { self.capacity.next_multiple_of(PAGE) } else { self.capacity };
            if is_from_arena {
                // Unmapping a part of a huge page frees nothing, so make the kernel split the page.
                // SAFETY: this advice changes no byte.
                unsafe { libc::madvise(self.start.as_ptr().cast(), len, libc::MADV_COLD) };
            }
            // SAFETY: `new` took exactly these pages, and no buffer outlives its block.
            unsafe { libc::munmap(self.start.as_ptr().cast(), len) };
        } else {
            // SAFETY: `new` allocated it with this layout, and no buffer outlives its block.
            unsafe { alloc::dealloc(self.start.as_ptr(), small_layout(self.capacity)) };
        }
    }
}
