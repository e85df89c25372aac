//! Injects a fixed list of faults into a proxy, one after the other.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::fault::{Direction, NetworkFault};
use super::server::{Injection, Proxy};
use crate::Error;

/// How often the script checks for the first connection, and for a fault to have fired.
const POLL_PERIOD: Duration = Duration::from_millis(2);

/// The faults that `bench proxy` injects: a stall, then bit flips, then cuts.
#[derive(Clone, Copy, Debug)]
pub struct FaultScript {
    /// The length of the one stall, if there is to be one.
    pub stall: Option<Duration>,
    /// The number of bits to flip, in alternating directions.
    pub flips: u32,
    /// The number of connections to cut.
    pub cuts: u32,
    /// The time from the first connection to the first fault, and between two faults.
    pub pause: Duration,
}

/// How many faults of each kind a [`FaultScript`] has fired.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct FaultCounts {
    pub stalls: u32,
    pub flips: u32,
    pub cuts: u32,
}

impl FaultScript {
    /// Injects the faults into `proxy`, and then waits. Returns as soon as `stop` has a message.
    pub fn run(&self, proxy: &Proxy, stop: &Receiver<()>) -> FaultCounts {
        let mut fired = FaultCounts::default();
        if self.inject_all(proxy, stop, &mut fired).is_ok() {
            let _ = stop.recv();
        }
        fired
    }

    /// Fails only with [`Error::Stopped`].
    fn inject_all(
        &self,
        proxy: &Proxy,
        stop: &Receiver<()>,
        fired: &mut FaultCounts,
    ) -> Result<(), Error> {
        while proxy.connections() == 0 {
            sleep(POLL_PERIOD, stop)?;
        }
        if let Some(stall) = self.stall {
            let (_injection, fired_at) = self.fire(NetworkFault::Stall, proxy, stop)?;
            fired.stalls += 1;
            tracing::info!("dealt stall {}", fired.stalls);
            sleep(stall.saturating_sub(fired_at.elapsed()), stop)?;
        }
        for number in 0..self.flips {
            let (direction, after) = fault_position(number);
            let _fired =
                self.fire(NetworkFault::Flip { direction, after, bit: number as u8 }, proxy, stop)?;
            fired.flips += 1;
            tracing::info!("dealt flip {}", fired.flips);
        }
        for number in 0..self.cuts {
            let (direction, after) = fault_position(number);
            let _fired = self.fire(NetworkFault::Cut { direction, after }, proxy, stop)?;
            fired.cuts += 1;
            tracing::info!("dealt cut {}", fired.cuts);
        }
        Ok(())
    }

    /// Pauses, injects `fault`, and waits until it has fired. Returns its handle and that time.
    fn fire(
        &self,
        fault: NetworkFault,
        proxy: &Proxy,
        stop: &Receiver<()>,
    ) -> Result<(Injection, Instant), Error> {
        sleep(self.pause, stop)?;
        let injection = proxy.inject(fault);
        loop {
            if let Some(time) = injection.fired_at() {
                return Ok((injection, time));
            }
            sleep(POLL_PERIOD, stop)?;
        }
    }
}

/// The direction of flip or cut `number`, and the bytes to let pass before it.
fn fault_position(number: u32) -> (Direction, u64) {
    let direction =
        if number.is_multiple_of(2) { Direction::ToServer } else { Direction::ToClient };
    // The factor is a prime, so that faults land at ever different offsets in the frames.
    (direction, u64::from(number + 1) * 7919 % 65_536)
}

/// Sleeps for `duration`. Fails with [`Error::Stopped`] as soon as `stop` has a message.
fn sleep(duration: Duration, stop: &Receiver<()>) -> Result<(), Error> {
    match stop.recv_timeout(duration) {
        Err(RecvTimeoutError::Timeout) => Ok(()),
        Ok(()) | Err(RecvTimeoutError::Disconnected) => Err(Error::Stopped),
    }
}
