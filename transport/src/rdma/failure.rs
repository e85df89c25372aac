//! The back end's error. Unlike a [`Disconnect`] it can be kept, and told to sender and receiver.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use crate::{Damage, Disconnect, Error};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("closed by the peer")]
    Closed,
    /// The device or the network failed. Trying again may help.
    #[error("{1}")]
    Io(ErrorKind, String),
    /// This host lacks something. The text says how to get it.
    #[error("{0}")]
    Unavailable(String),
    #[error(transparent)]
    Damaged(#[from] Damage),
    #[error("{0}")]
    Protocol(&'static str),
}

impl Failure {
    /// A system or library call that failed. One that set no `errno` is of the kind `Other`.
    pub fn call(name: &str, cause: &io::Error) -> Self {
        match cause.raw_os_error() {
            Some(0) => Self::Io(ErrorKind::Other, format!("{name} failed, and gave no reason")),
            _ => Self::Io(cause.kind(), format!("{name} failed: {cause}")),
        }
    }

    /// Adds where it happened.
    pub fn on(self, place: impl Display) -> Self {
        match self {
            Self::Io(kind, text) => Self::Io(kind, format!("on {place}, {text}")),
            other => other,
        }
    }

    pub fn kind(&self) -> ErrorKind {
        if let Self::Io(kind, _) = self { *kind } else { ErrorKind::Other }
    }
}

impl From<Failure> for Disconnect {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Closed => Self::Closed,
            Failure::Io(..) => Self::Io(failure.into()),
            Failure::Unavailable(text) => Self::Unavailable(text),
            Failure::Damaged(damage) => Self::Damaged(damage),
            Failure::Protocol(text) => Self::Protocol(text.into()),
        }
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        Self::new(failure.kind(), failure.to_string())
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Unavailable(failure.to_string())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Io(ErrorKind::Other, error.to_string())
    }
}
