//! The faults that the proxy can inject.

use std::time::Duration;

/// The direction in which bytes travel through the proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the side that dialled.
    ToServer,
    /// To the side that dialled.
    ToClient,
}

/// A network fault that the proxy injects. `Flip` and `Cut` fire once, on whichever connection
/// carries their byte. The others act on all connections, both ways, until they are withdrawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's description names its fields")]
pub enum NetworkFault {
    /// Lets `after` bytes pass in `direction`, and inverts `bit` (modulo 8) of the next byte.
    Flip { direction: Direction, after: u64, bit: u8 },
    /// Lets `after` bytes pass in `direction`, and closes both ends.
    Cut { direction: Direction, after: u64 },
    /// Holds each read, of up to 64 KiB, for this long.
    Delay(Duration),
    /// Stops reading, so that writers block. No byte is lost.
    Stall,
    /// Drops all bytes and keeps the sockets open. Withdrawing this fault closes the connections that
    /// lost any bytes, since TCP never goes on past a gap.
    Swallow,
}
