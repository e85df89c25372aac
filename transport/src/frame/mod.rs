//! Cuts messages into checksummed frames, and puts them together again. No I/O.
//!
//! A message is one head frame and as many body frames as it takes, or one frame if it is small.
//! `docs/protocol.md` has the layout.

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
pub(crate) use header::{FrameKind, HEADER_LEN, Header};
pub(crate) use scatter::Scatter;

/// Linux takes no more slices than this in one call.
const MAX_SLICES: usize = 1024;
