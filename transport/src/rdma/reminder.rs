//! Tells a dialler when to repeat its greeting.
//!
//! siw leaves a packet that arrives during `rdma_accept` unread until another follows it. A channel
//! has no clock, so the reminder is a timer that wakes the poller like any other event.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::Failure;

const FIRST_DELAY: Duration = Duration::from_millis(10);
const GROWTH: u32 = 3;
const LONGEST_DELAY: Duration = Duration::from_secs(10);

pub struct Reminder {
    timer: OwnedFd,
    delay: Duration,
}

impl Reminder {
    /// One that is not set.
    pub fn new() -> Result<Self, Failure> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)
            .map_err(|cause| Failure::call("timerfd_create", &cause.into()))?;
        Ok(Self { timer, delay: FIRST_DELAY })
    }

    /// Sets it to ring once, later each time.
    pub fn set(&mut self) -> Result<(), Failure> {
        let it_value = self.delay.try_into().expect("a few seconds");
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        self.delay = LONGEST_DELAY.min(self.delay * GROWTH);
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)
            .map(drop)
            .map_err(|cause| Failure::call("timerfd_settime", &cause.into()))
    }

    pub fn has_rung(&mut self) -> bool {
        rustix::io::read(&self.timer, &mut [0; 8]).is_ok()
    }
}

impl AsRawFd for Reminder {
    fn as_raw_fd(&self) -> RawFd {
        self.timer.as_raw_fd()
    }
}
