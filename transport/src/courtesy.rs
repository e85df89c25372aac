//! Lets a spinning thread find out whether another wants its core.

use std::time::{Duration, Instant};
use std::{mem, thread};

/// A yield that takes this long may have let another thread run.
const SLOW_YIELD: Duration = Duration::from_micros(10);

/// It lasts for one spin. Waking a peer can itself cost the core, as with soft-RoCE; if that counted
/// against the spin that follows, two sleeping peers would keep each other asleep.
pub(crate) struct Courtesy {
    preemptions: libc::c_long,
}

impl Courtesy {
    pub fn begin() -> Self {
        Self { preemptions: preemptions() }
    }

    /// Offers the core to other threads, and says whether one took it. A pause of the whole virtual
    /// machine takes time too, so the kernel's count decides.
    pub fn gives_way(&self) -> bool {
        let start = Instant::now();
        thread::yield_now();
        start.elapsed() >= SLOW_YIELD && preemptions() != self.preemptions
    }
}

/// How often this thread has lost its core.
#[allow(unsafe_code)]
fn preemptions() -> libc::c_long {
    // SAFETY: it holds only integers, and is valid for writing throughout the call.
    unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw
    }
}
