//! Tells a dialler when to repeat its greeting.
//!
//! siw leaves a packet that arrives during `rdma_accept` unread until another follows it. A channel
//! has no clock, so the reminder is a timer that wakes the poller like any other event.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::ptr;
use std::time::Duration;

use super::Failure;

const FIRST_DELAY: Duration = Duration::from_millis(10);
const GROWTH: u32 = 3;
const LONGEST_DELAY: Duration = Duration::from_secs(10);

pub struct Reminder {
    timer: File,
    delay: Duration,
}

impl Reminder {
    /// One that is not set.
    pub fn new() -> Result<Self, Failure> {
        let flags = libc::TFD_NONBLOCK | libc::TFD_CLOEXEC;
        // SAFETY: it takes no pointers.
        let fd = unsafe { libc::timerfd_create(libc::CLOCK_MONOTONIC, flags) };
        if fd < 0 {
            return Err(Failure::call("timerfd_create", &io::Error::last_os_error()));
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self { timer: unsafe { File::from_raw_fd(fd) }, delay: FIRST_DELAY })
    }

    /// Sets it to ring once, later each time.
    pub fn set(&mut self) -> Result<(), Failure> {
        let timespec = |time: Duration| libc::timespec {
            tv_sec: time.as_secs() as _,
            tv_nsec: time.subsec_nanos().into(),
        };
        let once = libc::itimerspec {
            it_interval: timespec(Duration::ZERO),
            it_value: timespec(self.delay),
        };
        self.delay = LONGEST_DELAY.min(self.delay * GROWTH);
        // SAFETY: the setting is only read, and the old one is optional.
        match unsafe { libc::timerfd_settime(self.as_raw_fd(), 0, &once, ptr::null_mut()) } {
            0 => Ok(()),
            _ => Err(Failure::call("timerfd_settime", &io::Error::last_os_error())),
        }
    }

    pub fn has_rung(&mut self) -> bool {
        self.timer.read(&mut [0; 8]).is_ok()
    }
}

impl AsRawFd for Reminder {
    fn as_raw_fd(&self) -> RawFd {
        self.timer.as_raw_fd()
    }
}
