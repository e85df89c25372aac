//! Tells a dialler when to repeat its greeting.
//!
//! siw leaves a packet that arrives during `rdma_accept` unread until another follows it. A channel
//! has no clock, so it uses a timerfd, which wakes the poller like any other event.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::RdmaError;

const FIRST_DELAY: Duration = Duration::from_millis(10);
const BACKOFF_FACTOR: u32 = 3;
const MAX_DELAY: Duration = Duration::from_secs(10);

/// A one-shot timer with exponential backoff, which a poller can wait on.
pub struct RetryTimer {
    timer: OwnedFd,
    /// The delay that the next `set` uses.
    delay: Duration,
}

impl RetryTimer {
    /// A timer that is not set.
    pub fn new() -> Result<Self, RdmaError> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)
            .map_err(|cause| RdmaError::call("timerfd_create", &cause.into()))?;
        Ok(Self { timer, delay: FIRST_DELAY })
    }

    /// Sets the timer to expire once. Each call sets a longer delay than the last.
    pub fn set(&mut self) -> Result<(), RdmaError> {
        let it_value = self.delay.try_into().expect("a few seconds");
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        self.delay = MAX_DELAY.min(self.delay * BACKOFF_FACTOR);
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)
            .map(drop)
            .map_err(|cause| RdmaError::call("timerfd_settime", &cause.into()))
    }

    /// Whether the timer has expired since this was last asked.
    pub fn has_expired(&mut self) -> bool {
        rustix::io::read(&self.timer, &mut [0; 8]).is_ok()
    }
}

impl AsRawFd for RetryTimer {
    fn as_raw_fd(&self) -> RawFd {
        self.timer.as_raw_fd()
    }
}
