//! Cuts messages into checksummed frames, and puts them together again. No I/O.
//!
//! A message is one head frame and as many body frames as it takes. `docs/protocol.md` has the layout.

mod decoder;
mod encoder;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod header;
mod scatter;
#[cfg(test)]
mod tests;

pub(crate) use decoder::Decoder;
pub(crate) use encoder::Encoder;
#[cfg(feature = "rdma")]
pub(crate) use header::{HEADER_LEN, Header, Kind};
pub(crate) use scatter::Scatter;

/// Linux takes no more slices than this in one call.
const MAX_SLICES: usize = 1024;

/// The check that a frame failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Damage {
    /// The magic number is wrong.
    #[error("not an Outrigger frame")]
    Magic,
    /// The header's checksum is wrong.
    #[error("a frame's header failed its CRC")]
    HeaderCrc,
    /// The payload's checksum is wrong.
    #[error("a frame's payload failed its CRC")]
    PayloadCrc,
    /// The header is intact, but of a version that this build does not know.
    #[error("the peer uses frame version {0}, and this build version {v}", v = header::VERSION)]
    Version(u8),
    /// A whole frame went missing or came twice.
    #[error("a frame is out of sequence")]
    Sequence,
    /// The header is intact, but its kind or length is impossible here.
    #[error("a frame does not fit its message")]
    Misfit,
}
