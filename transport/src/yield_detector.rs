//! Lets a spinning thread find out whether another thread wants its core.

use std::time::{Duration, Instant};
use std::{mem, thread};

/// A yield that takes this long may have let another thread run.
const SLOW_YIELD: Duration = Duration::from_micros(10);

/// Detects that another thread took this thread's core during one spin.
///
/// Make a new detector for each spin. Waking a peer can itself cost the core, as with soft-RoCE. If
/// that loss counted against the spin that follows, two sleeping peers would keep each other
/// asleep.
pub(crate) struct YieldDetector {
    /// How often the thread had lost its core when the detector was made.
    preemptions: libc::c_long,
}

impl YieldDetector {
    pub fn new() -> Self {
        Self { preemptions: preemptions() }
    }

    /// Offers the core to other threads, and returns whether one took it. A slow yield alone does
    /// not prove that, since the whole virtual machine may have paused, so the kernel's count of
    /// preemptions decides.
    pub fn yield_core(&self) -> bool {
        let start = Instant::now();
        thread::yield_now();
        start.elapsed() >= SLOW_YIELD && preemptions() != self.preemptions
    }
}

/// How often this thread has lost its core.
#[allow(unsafe_code)]
fn preemptions() -> libc::c_long {
    // SAFETY: `rusage` holds only integers, and `usage` is valid for writing throughout the call.
    unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw
    }
}
