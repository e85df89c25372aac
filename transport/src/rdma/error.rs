//! The RDMA back end's error, and its conversions to the crate's public errors.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::Ipv6Addr;

use crate::{Damage, Disconnect, Error};

/// Why an RDMA call or connection failed. Unlike a [`Disconnect`] it can be cloned, so a channel
/// can keep it and report it from both `flush` and `receive`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RdmaError {
    #[error("closed by the peer")]
    Closed,
    /// The device or the network failed. Trying again may help.
    #[error("{1}")]
    Io(ErrorKind, String),
    /// This host lacks something. The text says how to get it.
    #[error("{0}")]
    Unavailable(String),
    /// The peer lacks something, so dialling it again would not help.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Damaged(#[from] Damage),
    #[error("{0}")]
    Protocol(&'static str),
}

impl RdmaError {
    /// The error of a system or library call. A call that set no `errno` gets the kind `Other`.
    pub fn call(name: &str, cause: &io::Error) -> Self {
        match cause.raw_os_error() {
            Some(0) => Self::Io(ErrorKind::Other, format!("{name} failed, and gave no reason")),
            _ => Self::Io(cause.kind(), format!("{name} failed: {cause}")),
        }
    }

    /// Adds the device or port on which an I/O error happened.
    pub fn on(self, place: impl Display) -> Self {
        match self {
            Self::Io(kind, text) => Self::Io(kind, format!("on {place}, {text}")),
            other => other,
        }
    }

    /// Adds that the call failed for want of a way to the peer's `gid`, if that is likely.
    pub fn unreachable(self, gid: Ipv6Addr) -> Self {
        use ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        match self {
            Self::Io(TimedOut | HostUnreachable | NetworkUnreachable, text) => Self::Io(
                HostUnreachable,
                format!("{text} (that port has no way to the peer's, {})", gid.to_canonical()),
            ),
            other => other,
        }
    }

    pub fn kind(&self) -> ErrorKind {
        if let Self::Io(kind, _) = self { *kind } else { ErrorKind::Other }
    }
}

impl From<RdmaError> for Disconnect {
    fn from(failure: RdmaError) -> Self {
        match failure {
            RdmaError::Closed => Self::Closed,
            RdmaError::Io(..) => Self::Io(failure.into()),
            RdmaError::Unavailable(text) => Self::Unavailable(text),
            RdmaError::Refused(text) => Self::Refused(text),
            RdmaError::Damaged(damage) => Self::Damaged(damage),
            RdmaError::Protocol(text) => Self::Protocol(text.into()),
        }
    }
}

/// For the TCP connection over which a queue pair is set up.
impl From<Disconnect> for RdmaError {
    fn from(cause: Disconnect) -> Self {
        match cause {
            Disconnect::Closed => Self::Closed,
            Disconnect::Damaged(damage) => Self::Damaged(damage),
            Disconnect::Io(error) => Self::Io(error.kind(), error.to_string()),
            other => Self::Io(ErrorKind::Other, other.to_string()),
        }
    }
}

impl From<RdmaError> for io::Error {
    fn from(failure: RdmaError) -> Self {
        Self::new(failure.kind(), failure.to_string())
    }
}

impl From<RdmaError> for Error {
    fn from(failure: RdmaError) -> Self {
        Self::Unavailable(failure.to_string())
    }
}

impl From<Error> for RdmaError {
    fn from(error: Error) -> Self {
        Self::Io(ErrorKind::Other, error.to_string())
    }
}
