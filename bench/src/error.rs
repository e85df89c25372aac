//! Why a measurement has no result.

use outrigger_transport::{Disconnect, Severity};

/// Each names the peer, the cause and a remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    #[error(transparent)]
    Transport(#[from] outrigger_transport::Error),
    #[error("lost {peer} in mid-run: {cause}; check its log and the network, then measure again")]
    Lost { peer: String, cause: Disconnect },
    #[error(
        "{peer} takes messages of at most {max_size} bytes, not {size}; \
         lower --size, or raise --max_size of `bench serve`"
    )]
    TooLarge { peer: String, size: u64, max_size: u64 },
    #[error("{peer} {problem}; run one release on both ends")]
    Protocol { peer: String, problem: String },
    /// A [`Stopper`](crate::Stopper) ended it.
    #[error("stopped before the measurement was done")]
    Stopped,
}

impl Error {
    /// Whether trying again can help.
    pub fn severity(&self) -> Severity {
        match self {
            Self::Transport(error) => error.severity(),
            Self::Lost { .. } | Self::Stopped => Severity::Transient,
            Self::TooLarge { .. } => Severity::Usage,
            Self::Protocol { .. } => Severity::Fatal,
        }
    }
}
