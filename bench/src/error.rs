//! Why a measurement has no result.

use std::io;
use std::path::PathBuf;

use outrigger_cluster::Failure;
use outrigger_transport::{Disconnect, Severity};

use crate::settings::{MAX_SIZE, SIZE};

/// Why a benchmark, a soak or a report failed. Each message names the peer or the file, the cause
/// and a remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error(transparent)]
    Transport(#[from] outrigger_transport::Error),
    #[error(transparent)]
    Pserver(#[from] outrigger_pserver::Error),
    #[error("lost {peer} in mid-run: {cause}; check its log and the network, then measure again")]
    Lost { peer: String, cause: Disconnect },
    #[error(
        "{peer} takes messages of at most {max_size} bytes, not {size}; \
         lower {SIZE}, or raise {MAX_SIZE} of `bench serve`"
    )]
    TooLarge { peer: String, size: u64, max_size: u64 },
    #[error("{peer} {problem}; run one release on both ends")]
    Protocol { peer: String, problem: String },
    /// A bench server could not carry out a request.
    #[error("{peer} reports: {problem}")]
    Remote { peer: String, problem: String },
    #[error("after {steps} steps a weight is {found}, not {expected}; please report this")]
    WrongWeight { steps: u64, found: f32, expected: f32 },
    /// The caller's plan or file is wrong.
    #[error("{0}")]
    Invalid(String),
    #[error("cannot {action} {path:?}: {cause}")]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    /// A [`Stopper`](crate::Stopper) ended the measurement.
    #[error("stopped before the measurement was done")]
    Stopped,
}

impl Error {
    /// Whether trying again can help.
    pub fn severity(&self) -> Severity {
        match self {
            Self::Transport(error) => error.severity(),
            Self::Pserver(error) => error.severity(),
            Self::Lost { .. } | Self::Remote { .. } | Self::Stopped => Severity::Transient,
            Self::TooLarge { .. } | Self::Invalid(_) | Self::File { .. } => Severity::Usage,
            Self::Protocol { .. } | Self::WrongWeight { .. } => Severity::Fatal,
        }
    }

    /// Refuses a message that is larger than `peer` takes.
    pub(crate) fn check_size(peer: &str, size: u64, max_size: u64) -> Result<(), Self> {
        if size > max_size {
            return Err(Self::TooLarge { peer: peer.to_owned(), size, max_size });
        }
        Ok(())
    }

    pub(crate) fn no_thread(cause: io::Error) -> Self {
        outrigger_transport::Error::System { action: "start a thread", cause }.into()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            // The lower crates' own conversions keep the failure's kind and origin.
            Error::Transport(error) => Self::from(error),
            Error::Pserver(error) => Self::from(error),
            error => Self::new(error.severity(), error),
        }
    }
}
