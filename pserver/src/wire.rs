//! The generated messages, and their way into and out of a transport's heads.

use std::fmt;

use outrigger_transport::{Buf, Message};
use prost::Message as _;

pub use generated::reply::Kind as Reply;
pub use generated::request::Kind as Request;
pub use generated::*;

mod generated {
    include!(concat!(env!("OUT_DIR"), "/pserver.rs"));
}

/// The most bytes in an encoded job, and in a trainer's state.
pub const MAX_BLOB: u64 = 64 << 20;
/// The most rows of one table in one message.
pub const MAX_ROWS: u64 = u32::MAX as u64;
/// Every version is below this, so that counting on from one cannot overflow.
pub const VERSION_LIMIT: u64 = u64::MAX / 2;
/// Text is cut to this many characters, so that it fits a head.
const MAX_TEXT: usize = 2000;

/// The most rows in one answer to a scan: 8 MiB of them, or one.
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

impl Content {
    pub const PLANES: [Self; 3] = [Self::Weights, Self::FirstState, Self::SecondState];

    pub fn plane(self) -> Option<usize> {
        Self::PLANES.iter().position(|&plane| plane == self)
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

    pub fn into_parts(self) -> (crate::Severity, String) {
        let severity = match self.severity() {
            Severity::Transient => crate::Severity::Transient,
            Severity::Usage => crate::Severity::Usage,
            Severity::Fatal => crate::Severity::Fatal,
        };
        (severity, one_line(&self.cause))
    }

    pub fn into_error(self) -> crate::Error {
        let kind = match self.kind() {
            FailureKind::Timeout => crate::FailureKind::Timeout,
            FailureKind::NonFinite => crate::FailureKind::NonFinite,
            FailureKind::Memory => crate::FailureKind::Memory,
            FailureKind::Disk => crate::FailureKind::Disk,
            FailureKind::Other => crate::FailureKind::Other,
        };
        let origin = self.origin.map(|origin| match origin {
            failure::Origin::Rank(rank) => crate::Origin::Rank(rank),
            failure::Origin::Shard(shard) => crate::Origin::Shard(shard),
        });
        let (severity, cause) = self.into_parts();
        crate::Error::Aborted { cause, severity, kind, origin }
    }
}

impl From<outrigger_transport::Error> for Failure {
    fn from(error: outrigger_transport::Error) -> Self {
        let error = crate::Error::from(error);
        Self::new(error.severity(), error.to_string()).with_kind(error.kind())
    }
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, seconds, for_whom } = self;
        write!(f, "step {step} has waited {seconds}s for {}", one_line(for_whom))
    }
}

/// Text that is safe to send and to log.
pub fn one_line(text: &str) -> String {
    text.chars()
        .take(MAX_TEXT)
        .map(|letter| if letter.is_control() { ' ' } else { letter })
        .collect()
}

/// An id that nothing else has.
pub fn random_id() -> u64 {
    getrandom::u64().expect("the kernel supplies random bytes")
}
