//! How a process fails: one line for people, and a status, a kind and an origin for programs.

use std::ffi::c_int;
use std::fmt::Display;
use std::io;

use outrigger_pserver as pserver;
use outrigger_transport::Severity;
use serde::{Deserialize, Serialize};

/// Why a process stopped. The line names the place, the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{line}")]
pub struct Failure {
    line: String,
    status: u8,
    kind: FailureKind,
    origin: Origin,
}

/// What sort of failure ended a process. The supervisor decides on a restart by this and the status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// The process waited its whole `reconnect_timeout` for a peer or a disk.
    Timeout,
    /// A gradient or a loaded value is infinite or not a number.
    NonFinite,
    /// The process would need more memory than it may have.
    Memory,
    /// A file cannot be read or written.
    Disk,
    /// The signal with this number asked the process to stop.
    Signal(c_int),
    Other,
}

/// Where a failure began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    /// In the process that reports the failure.
    ThisProcess,
    /// In the trainer with this rank, which then ended the whole job.
    Rank(u32),
    /// In the shard with this number, which then ended the whole job.
    Shard(u32),
}

impl Failure {
    pub fn new(severity: Severity, line: impl Display) -> Self {
        let status = match severity {
            Severity::Transient => 1,
            Severity::Usage => 2,
            Severity::Fatal => 3,
        };
        let line = line.to_string();
        Self { line, status, kind: FailureKind::Other, origin: Origin::ThisProcess }
    }

    /// The options or the input are wrong.
    pub fn usage(line: impl Display) -> Self {
        Self::new(Severity::Usage, line)
    }

    /// This process has waited its whole `reconnect_timeout`.
    pub fn timeout(line: impl Display) -> Self {
        Self { kind: FailureKind::Timeout, ..Self::new(Severity::Transient, line) }
    }

    /// For `map_err`: the operating system would not let us do `action`.
    pub fn cannot(action: impl Display) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::new(Severity::Transient, format_args!("cannot {action}: {cause}"))
    }

    /// A signal has asked this process to stop.
    pub fn signal(signal: c_int) -> Self {
        let name = signal_hook::low_level::signal_name(signal).unwrap_or("a signal");
        Self {
            line: format!("stopped by {name}"),
            status: 128 + signal as u8,
            kind: FailureKind::Signal(signal),
            origin: Origin::ThisProcess,
        }
    }

    /// The same failure in other words.
    pub fn with_line(self, line: impl Display) -> Self {
        Self { line: line.to_string(), ..self }
    }

    pub fn with_remedy(self, remedy: &str) -> Self {
        Self { line: format!("{}; {remedy}", self.line), ..self }
    }

    /// The exit status: 1, 2 or 3 by the [`Severity`], or 128 plus the number of a signal.
    pub fn status(&self) -> u8 {
        self.status
    }

    /// Whether a restart can help.
    pub fn severity(&self) -> Severity {
        match self.status {
            2 => Severity::Usage,
            3 => Severity::Fatal,
            _ => Severity::Transient,
        }
    }

    pub fn kind(&self) -> FailureKind {
        self.kind
    }

    pub fn origin(&self) -> Origin {
        self.origin
    }
}

impl From<outrigger_transport::Error> for Failure {
    fn from(error: outrigger_transport::Error) -> Self {
        pserver::Error::from(error).into()
    }
}

impl From<pserver::Error> for Failure {
    fn from(error: pserver::Error) -> Self {
        let kind = match error.kind() {
            pserver::FailureKind::Timeout => FailureKind::Timeout,
            pserver::FailureKind::NonFinite => FailureKind::NonFinite,
            pserver::FailureKind::Memory => FailureKind::Memory,
            pserver::FailureKind::Disk => FailureKind::Disk,
            _ => FailureKind::Other,
        };
        let origin = match error.origin() {
            None => Origin::ThisProcess,
            Some(pserver::Origin::Rank(rank)) => Origin::Rank(rank),
            Some(pserver::Origin::Shard(shard)) => Origin::Shard(shard),
        };
        Self { kind, origin, ..Self::new(error.severity(), error) }
    }
}
