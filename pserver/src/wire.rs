//! The generated messages, and their encoding as the heads of the transport's messages.

use std::fmt;

use outrigger_transport::{Buf, Message};
use prost::Message as _;

// `Reply` and `Request` hide the generated messages of the same names, which only wrap them.
pub use generated::reply::Kind as Reply;
pub use generated::request::Kind as Request;
pub use generated::*;

mod generated {
    include!("../proto/generated.rs");
}

/// The most bytes in an encoded job, and in an echo.
pub const MAX_BLOB: u64 = 64 << 20;
/// The most bytes in a trainer's state.
pub const MAX_STATE_BYTES: u64 = 16 << 30;
/// The most second copies that one shard holds. Their shards' indices must fit a head.
pub const MAX_HELD_COPIES: usize = 4096;
/// The most rows of one table in one message.
pub const MAX_ROWS: u64 = u32::MAX as u64;
/// The most writes in one rank's push.
pub const MAX_WRITES: usize = 1 << 16;
/// The number of values in a chunk of a dense table or of its streamed gradient, which takes 1 MiB.
pub const DENSE_CHUNK_LEN: usize = 1 << 18;
/// The most bytes of a file in one message between a shard and the holder of its second copy.
pub const MAX_FILE_CHUNK: usize = 2 << 20;
/// The most pulls that one connection may have in flight.
pub const MAX_PULLS: usize = 32;
/// Every version is below this, so that adding to a version cannot overflow.
pub const VERSION_LIMIT: u64 = u64::MAX / 2;
/// Text is cut to this many characters, so that it fits a head.
const MAX_TEXT: usize = 2000;

/// The most rows in one reply to a scan: as many as fit 8 MiB, and at least one.
pub fn page_rows(width: usize) -> usize {
    ((8 << 20) / (8 + 4 * width)).max(1)
}

impl Request {
    pub fn with_body(self, body: Vec<Buf>) -> Message {
        Message::new(generated::Request { kind: Some(self) }.encode_to_vec(), body)
    }

    pub fn from_head(head: &[u8]) -> Option<Self> {
        generated::Request::decode(head).ok()?.kind
    }
}

impl Reply {
    pub fn with_body(self, body: Vec<Buf>) -> Message {
        Message::new(generated::Reply { kind: Some(self) }.encode_to_vec(), body)
    }

    pub fn from_head(head: &[u8]) -> Option<Self> {
        generated::Reply::decode(head).ok()?.kind
    }
}

impl CopyRequest {
    /// The request, if it reads from a folder of an inventory and not from the sender's own copy.
    pub fn read_of_folder(&self) -> Option<&copy_request::Read> {
        match &self.kind {
            Some(copy_request::Kind::Read(read)) if !read.folder.is_empty() => Some(read),
            _ => None,
        }
    }
}

impl Failure {
    pub fn new(severity: crate::Severity, cause: impl AsRef<str>) -> Self {
        let severity = match severity {
            crate::Severity::Transient => Severity::Transient,
            crate::Severity::Usage => Severity::Usage,
            crate::Severity::Fatal => Severity::Fatal,
        };
        Self { severity: severity.into(), cause: one_line(cause.as_ref()), ..Self::default() }
    }

    /// The failure that tells a peer of `error`.
    pub fn of(error: &crate::Error) -> Self {
        Self::new(error.severity(), error.to_string()).with_kind(error.kind())
    }

    pub fn with_kind(mut self, kind: crate::FailureKind) -> Self {
        self.set_kind(match kind {
            crate::FailureKind::Timeout => FailureKind::Timeout,
            crate::FailureKind::NonFinite => FailureKind::NonFinite,
            crate::FailureKind::Memory => FailureKind::Memory,
            crate::FailureKind::Disk => FailureKind::Disk,
            crate::FailureKind::Other => FailureKind::Other,
        });
        self
    }

    /// Names `sender` as the origin, unless the failure already has one.
    pub fn heard_from(mut self, sender: crate::Origin) -> Self {
        self.origin.get_or_insert(match sender {
            crate::Origin::Rank(rank) => failure::Origin::Rank(rank),
            crate::Origin::Shard(shard) => failure::Origin::Shard(shard),
        });
        self
    }

    /// The error of a process whose job this failure has ended.
    pub fn into_error(self) -> crate::Error {
        let origin = self.origin.map(|origin| match origin {
            failure::Origin::Rank(rank) => crate::Origin::Rank(rank),
            failure::Origin::Shard(shard) => crate::Origin::Shard(shard),
        });
        let (severity, kind) = (self.public_severity(), self.public_kind());
        crate::Error::Aborted { cause: one_line(&self.cause), severity, kind, origin }
    }

    /// The error of a trainer that `shard` has refused with this failure.
    pub fn into_refusal(self, shard: String) -> crate::Error {
        let (severity, kind) = (self.public_severity(), self.public_kind());
        crate::Error::Refused { shard, reason: one_line(&self.cause), kind, severity }
    }

    fn public_severity(&self) -> crate::Severity {
        match self.severity() {
            Severity::Transient => crate::Severity::Transient,
            Severity::Usage => crate::Severity::Usage,
            Severity::Fatal => crate::Severity::Fatal,
        }
    }

    fn public_kind(&self) -> crate::FailureKind {
        match self.kind() {
            FailureKind::Timeout => crate::FailureKind::Timeout,
            FailureKind::NonFinite => crate::FailureKind::NonFinite,
            FailureKind::Memory => crate::FailureKind::Memory,
            FailureKind::Disk => crate::FailureKind::Disk,
            FailureKind::Other => crate::FailureKind::Other,
        }
    }
}

impl From<outrigger_transport::Error> for Failure {
    fn from(error: outrigger_transport::Error) -> Self {
        Self::of(&error.into())
    }
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, seconds, for_whom } = self;
        write!(f, "step {step} has waited {seconds}s for {}", one_line(for_whom))
    }
}

/// Makes text safe to send and to log: cuts it short, and turns control characters into spaces.
pub fn one_line(text: &str) -> String {
    text.chars()
        .take(MAX_TEXT)
        .map(|letter| if letter.is_control() { ' ' } else { letter })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_of_an_unknown_kind_and_origin_reads_as_other_and_none() {
        // Kind 99, and a field 6 that a later release might add to the origin.
        let error = Failure::decode(&[0x18, 99, 0x30, 1][..]).unwrap().into_error();
        assert_eq!((error.kind(), error.origin()), (crate::FailureKind::Other, None));
    }
}
