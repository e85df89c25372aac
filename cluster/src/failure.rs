//! How a command fails: one line on stderr, and an exit status that says whether to restart it.

use std::ffi::c_int;
use std::fmt::Display;
use std::io;

use outrigger_transport::Severity;

/// Why a command stopped. Its line names the place, the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{line}")]
pub struct Failure {
    line: String,
    status: u8,
}

impl Failure {
    pub fn new(severity: Severity, line: impl Display) -> Self {
        let status = match severity {
            Severity::Transient => 1,
            Severity::Usage => 2,
            Severity::Fatal => 3,
        };
        Self { line: line.to_string(), status }
    }

    /// The flags or the input are wrong.
    pub fn usage(line: impl Display) -> Self {
        Self::new(Severity::Usage, line)
    }

    /// For `map_err`: the system would not let us do `action`.
    pub fn cannot(action: impl Display) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::new(Severity::Transient, format_args!("cannot {action}: {cause}"))
    }

    pub fn signal(signal: c_int) -> Self {
        let name = signal_hook::low_level::signal_name(signal).unwrap_or("a signal");
        Self { line: format!("stopped by {name}"), status: 128 + signal as u8 }
    }

    /// For a failure that another process has judged.
    pub fn with_status(status: u8, line: impl Display) -> Self {
        Self { line: line.to_string(), status }
    }

    pub fn with_remedy(self, remedy: &str) -> Self {
        Self { line: format!("{}; {remedy}", self.line), ..self }
    }

    pub fn status(&self) -> u8 {
        self.status
    }
}

impl From<outrigger_transport::Error> for Failure {
    fn from(error: outrigger_transport::Error) -> Self {
        Self::new(error.severity(), error)
    }
}

impl From<outrigger_pserver::Error> for Failure {
    fn from(error: outrigger_pserver::Error) -> Self {
        Self::new(error.severity(), error)
    }
}
