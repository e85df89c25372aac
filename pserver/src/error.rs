//! Why a client or a pserver cannot go on.

use std::io;
use std::path::{Path, PathBuf};

use outrigger_transport::Severity;

/// A failure of a client or a pserver. Each but the first two is one line with cause and remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message is its description")]
pub enum Error {
    /// Not a failure: call [`Client::resume`](crate::Client::resume), and go on from there.
    #[error("the job went back to a checkpoint, and this trainer must resume from it")]
    StartOver,
    /// Not a failure: see [`Client::interrupt_when`](crate::Client::interrupt_when).
    #[error("the wait was interrupted")]
    Interrupted,
    #[error(transparent)]
    Transport(#[from] outrigger_transport::Error),
    /// The caller's job, options or arguments are wrong.
    #[error("{0}")]
    Invalid(String),
    #[error("{shard} refused this trainer: {reason}")]
    Refused { shard: String, reason: String, severity: Severity },
    /// The whole job has ended, here or in another process.
    #[error("{cause}")]
    Aborted { cause: String, severity: Severity },
    /// The shards' folders do not hold one run of one job.
    #[error("{0}")]
    Inconsistent(String),
    #[error("cannot {action} {path:?}: {cause}; check the disk's space and permissions")]
    Disk { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{folder:?} is in use by another pserver; stop that one, or choose another --save_dir")]
    Locked { folder: PathBuf },
    #[error(
        "{folder:?} has no intact checkpoint left: {cause}; restore it, or start afresh in a new --save_dir"
    )]
    NoIntactCheckpoint { folder: PathBuf, cause: String },
    #[error(
        "table {table:?} has outgrown its pserver, which uses {usage}. The checkpoints are intact: \
         {remedy} and start the job again, or continue on more pservers with --init_model_path"
    )]
    OutOfMemory { table: String, usage: String, remedy: &'static str },
    #[error(
        "{path:?} has checkpoint format {found}, which a later release wrote; run that release"
    )]
    NewerFormat { path: PathBuf, found: u64 },
}

impl Error {
    /// Whether trying again can help.
    pub fn severity(&self) -> Severity {
        match self {
            Self::Transport(error) => error.severity(),
            Self::Refused { severity, .. } | Self::Aborted { severity, .. } => *severity,
            Self::Disk { cause, .. } => match cause.kind() {
                io::ErrorKind::PermissionDenied
                | io::ErrorKind::NotADirectory
                | io::ErrorKind::AlreadyExists
                | io::ErrorKind::ReadOnlyFilesystem => Severity::Usage,
                _ => Severity::Transient,
            },
            Self::StartOver | Self::Interrupted => Severity::Transient,
            Self::Invalid(_) | Self::Locked { .. } => Severity::Usage,
            Self::Inconsistent(_)
            | Self::OutOfMemory { .. }
            | Self::NoIntactCheckpoint { .. }
            | Self::NewerFormat { .. } => Severity::Fatal,
        }
    }

    pub(crate) fn disk(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Disk { action, path: path.to_owned(), cause }
    }

    pub(crate) fn no_intact_checkpoint(folder: &Path, damages: &[String]) -> Self {
        let cause =
            if damages.is_empty() { "all were set aside".into() } else { damages.join(", ") };
        Self::NoIntactCheckpoint { folder: folder.to_owned(), cause }
    }

    pub(crate) fn system(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| outrigger_transport::Error::System { action, cause }.into()
    }
}
