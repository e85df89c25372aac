//! Why a client or a pserver cannot go on.

use std::io;
use std::path::{Path, PathBuf};

use outrigger_transport::Severity;

use crate::settings::SAVE_DIR;

/// What sort of failure ended a process, for a program that decides whether to restart it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureKind {
    /// A process waited its whole `reconnect_timeout` for a peer or a disk, and then gave up.
    Timeout,
    /// A gradient or a loaded value is infinite or not a number.
    NonFinite,
    /// A process would need more memory than it can have.
    Memory,
    /// A file cannot be read or written, or every checkpoint is damaged.
    Disk,
    /// Any other failure.
    Other,
}

/// The member of a job that ended it for all the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The trainer with this rank.
    Rank(u32),
    /// The shard with this index: dense shards first, then sparse ones, in the trainers' order.
    Shard(u32),
}

/// A failure of a client or a pserver. Apart from `StartOver` and `Interrupted`, each variant
/// displays as one line that gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Not a failure: call [`Client::resume`](crate::Client::resume), and go on from there.
    #[error("the job went back to a checkpoint, and this trainer must resume from it")]
    StartOver,
    /// Not a failure: see [`Client::interrupt_when`](crate::Client::interrupt_when).
    #[error("the wait was interrupted")]
    Interrupted,
    /// A peer cannot be reached or has refused the handshake, or the system has refused a resource.
    #[error(transparent)]
    Transport(#[from] outrigger_transport::Error),
    /// The caller's job, options or arguments are wrong.
    #[error("{0}")]
    Invalid(String),
    /// A shard has turned this trainer away. The job goes on without this trainer.
    #[error("{shard} refused this trainer: {reason}")]
    #[non_exhaustive]
    Refused {
        /// The shard's index and address.
        shard: String,
        /// The reason that the shard gave.
        reason: String,
        /// What sort of failure the reason is.
        kind: FailureKind,
        /// Whether trying again can help.
        severity: Severity,
    },
    /// The whole job has ended, here or in another process.
    #[error("{cause}")]
    Aborted {
        /// The first cause, and the remedy.
        cause: String,
        /// Whether trying again can help.
        severity: Severity,
        /// What sort of failure the first cause was.
        kind: FailureKind,
        /// Who ended the job, or `None` if this client or pserver did.
        origin: Option<Origin>,
    },
    /// The shards' folders do not hold one run of one job.
    #[error("{0}")]
    Inconsistent(String),
    /// A file or a folder cannot be read or written.
    #[error("cannot {action} {path:?}: {cause}; {}", disk_remedy(cause))]
    #[non_exhaustive]
    Disk {
        /// A verb, such as `write`.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// A temporary file cannot be made, written or read.
    #[error(
        "cannot {action} a temporary file in {folder:?}: {cause}; set TMPDIR to a writable folder with room"
    )]
    #[non_exhaustive]
    TemporaryFile {
        /// A verb, such as `write`.
        action: &'static str,
        /// The system's folder for temporary files.
        folder: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// A request to an object store has failed.
    #[error("cannot {action} {url:?}: {cause}{}", store_remedy(cause))]
    ObjectStore {
        /// A verb, such as `write`.
        action: &'static str,
        /// The object or the prefix.
        url: PathBuf,
        /// What the store answered, or why it did not.
        cause: io::Error,
    },
    /// Another pserver holds a shard's folder.
    #[error("{folder:?} is in use by another pserver{}", lock_remedy(other_host.as_deref()))]
    #[non_exhaustive]
    Locked {
        /// The shard's folder.
        folder: PathBuf,
        /// The host of the other pserver, unless that is this host.
        other_host: Option<String>,
    },
    /// Every checkpoint of a shard is damaged.
    #[error(
        "{folder:?} has no intact checkpoint left: {cause}; restore it, or start afresh in a new {SAVE_DIR}"
    )]
    #[non_exhaustive]
    NoIntactCheckpoint {
        /// The shard's folder.
        folder: PathBuf,
        /// Each damaged file, and what is wrong with it.
        cause: String,
    },
    /// A pserver would outgrow its limit, its cgroup or its host.
    #[error(
        "table {table:?} has outgrown its pserver, which uses {usage}. The checkpoints are intact: \
         {remedy} and start the job again, or start it on more pservers"
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The name of the largest table.
        table: String,
        /// The memory in use, and what bounds it.
        usage: String,
        /// How to raise that bound.
        remedy: String,
    },
    /// A later release wrote a checkpoint, which is left as it is.
    #[error(
        "{path:?} has checkpoint format {found}, which a later release wrote; run that release"
    )]
    #[non_exhaustive]
    NewerFormat {
        /// The checkpoint's file.
        path: PathBuf,
        /// The number of the file's format.
        found: u64,
    },
}

/// The causes that only the user can remove bring their own remedy.
fn store_remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidInput => "",
        _ => "; check the store and its address, and run the same command again",
    }
}

fn lock_remedy(other_host: Option<&str>) -> String {
    match other_host {
        Some(host) => format!(
            " on {host:?}; stop that one or, if its host has died, have the file server release its locks"
        ),
        None => format!("; stop that one, or choose another {SAVE_DIR}"),
    }
}

impl Error {
    /// Whether trying again can help.
    pub fn severity(&self) -> Severity {
        match self {
            Self::Transport(error) => error.severity(),
            Self::Refused { severity, .. } | Self::Aborted { severity, .. } => *severity,
            Self::Disk { cause, .. } | Self::TemporaryFile { cause, .. } => match cause.kind() {
                io::ErrorKind::PermissionDenied
                | io::ErrorKind::NotADirectory
                | io::ErrorKind::AlreadyExists
                | io::ErrorKind::ReadOnlyFilesystem => Severity::Usage,
                _ => Severity::Transient,
            },
            Self::ObjectStore { cause, .. } => match cause.kind() {
                io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidInput => Severity::Usage,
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

    /// What sort of failure this is. A failure keeps its kind when other processes hear of it.
    pub fn kind(&self) -> FailureKind {
        use outrigger_transport::Error as Transport;
        match self {
            Self::Aborted { kind, .. } | Self::Refused { kind, .. } => *kind,
            Self::Transport(Transport::Unreachable { .. } | Transport::TimedOut { .. }) => {
                FailureKind::Timeout
            }
            Self::Transport(Transport::Memory { .. }) | Self::OutOfMemory { .. } => {
                FailureKind::Memory
            }
            Self::ObjectStore { cause, .. } if cause.kind() == io::ErrorKind::TimedOut => {
                FailureKind::Timeout
            }
            Self::Disk { .. }
            | Self::TemporaryFile { .. }
            | Self::ObjectStore { .. }
            | Self::NoIntactCheckpoint { .. } => FailureKind::Disk,
            _ => FailureKind::Other,
        }
    }

    /// The other process that ended the job, if this one only heard of it. `None` means that the
    /// failure began in this client, or in a shard of this pserver.
    pub fn origin(&self) -> Option<Origin> {
        match self {
            Self::Aborted { origin, .. } => *origin,
            _ => None,
        }
    }

    /// A failure that began in this process, and that a restart may get past.
    pub(crate) fn gave_up(kind: FailureKind, cause: String) -> Self {
        Self::Aborted { cause, severity: Severity::Transient, kind, origin: None }
    }

    /// For `map_err`: the system would not `action` the file or folder at `path`, which may be a URL.
    pub(crate) fn disk(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| {
            if outrigger_disk::is_url(path) {
                Self::ObjectStore { action, url: path.to_owned(), cause }
            } else {
                Self::Disk { action, path: path.to_owned(), cause }
            }
        }
    }

    /// For `map_err`: the system would not `action` a temporary file.
    pub(crate) fn temporary_file(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::TemporaryFile { action, folder: std::env::temp_dir(), cause }
    }

    pub(crate) fn no_intact_checkpoint(folder: &Path, damages: &[String]) -> Self {
        let cause =
            if damages.is_empty() { "all were set aside".into() } else { damages.join(", ") };
        Self::NoIntactCheckpoint { folder: folder.to_owned(), cause }
    }

    /// For `map_err`: the system would not do `action`.
    pub(crate) fn system(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| outrigger_transport::Error::System { action, cause }.into()
    }
}

fn disk_remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::NotFound => {
            "check the path, and start the pserver again if its folder was lost"
        }
        _ => "check the disk's space and permissions",
    }
}
