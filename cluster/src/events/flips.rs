//! Flips a bit of what this process receives, when the drill that started the process asks for it.
//!
//! A request can come only through the event pipe, and the pipe is read only if the supervisor has
//! set [`FLIPS_VARIABLE`]. Any other process has no [`BitFlipper`] at all.

use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use outrigger_transport::BitFlipper;
use serde::{Deserialize, Serialize};

use super::Reporter;
use crate::failure::Failure;
use crate::threads;

/// Set in the environment of a child that is to obey [`FlipRequest`]s.
pub(crate) const FLIPS_VARIABLE: &str = "OUTRIGGER_DRILL_FLIPS";
/// How often a pending flip is checked. The time in its report is late by about this much.
const CHECK_PERIOD: Duration = Duration::from_millis(1);

static BIT_FLIPPER: OnceLock<BitFlipper> = OnceLock::new();

/// Asks a child to damage one bit that it receives over shared memory or RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlipRequest {
    /// How many bytes arrive unchanged first, on any connections.
    pub after: u64,
    /// The bit of the next byte that is inverted, modulo 8.
    pub bit: u8,
}

/// The flipper for this process's transport, or `None` unless a drill has started the process.
pub fn bit_flipper() -> Option<BitFlipper> {
    BIT_FLIPPER.get().cloned()
}

/// Starts a thread that carries out the requests on `pipe`, and reports each flip once it is applied.
pub(super) fn obey_requests(pipe: UnixStream, reporter: &'static Reporter) -> Result<(), Failure> {
    let flipper = BIT_FLIPPER.get_or_init(BitFlipper::default);
    threads::spawn("bit flips", move || {
        for line in BufReader::new(pipe).lines().map_while(Result::ok) {
            let Ok(FlipRequest { after, bit }) = serde_json::from_str(&line) else { return };
            flipper.flip(after, bit);
            while flipper.is_pending() {
                thread::sleep(CHECK_PERIOD);
            }
            reporter.flipped();
        }
    })?;
    Ok(())
}
