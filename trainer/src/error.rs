//! What can go wrong in a trainer. Each message is one line: the location, the cause and the
//! remedy.

use std::fmt::{self, Write};
use std::io;
use std::path::{Path, PathBuf};

use outrigger_pserver::Severity;

use crate::option_names::{
    ALLOW_OTHER_GPUS, BATCH_SIZE, CHECKPOINT_URL, NUM_WORKERS, OUTPUT, SAVE_DIR, TRAINER_COUNT,
    USE_GPU,
};

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why training could not start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A data file or the model file holds something that cannot be used.
    #[error("{location}: {}", OneLine(problem))]
    Input {
        /// The file and line.
        location: Location,
        /// What is wrong there, and what to do about it.
        problem: String,
    },
    /// This host's processor rounds in another way than the job's.
    #[error(
        "{job} computes with {theirs}, and this host's processor with {ours}, which would change the model; \
         run the trainers on processors of one kind, such as any x86-64 with AVX2"
    )]
    OtherArithmetic {
        /// Where the job's settings were found.
        job: String,
        /// How the job rounds.
        theirs: String,
        /// How this host rounds.
        ours: String,
    },
    /// The job's ranks cannot be shared among this many workers.
    #[error("the job has {trainers} trainer(s), {}; set {NUM_WORKERS} to {trainers}{}",
        if *has_own_data { "each with its own data" } else { "and no more workers can take part" },
        if *has_own_data { "" } else { " or less" })]
    WrongWorkers {
        /// The job's ranks.
        trainers: u32,
        /// Whether each rank reads other files.
        has_own_data: bool,
    },
    /// The caller asked the trainer to [stop](crate::Trainer::stop_when), and it has.
    #[error("stopped at a checkpoint")]
    Stopped,
    /// A file that the user named cannot be read.
    #[error("cannot read {}: {cause}; check the path and the file", OneLine(path.display()))]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system or the decompressor said.
        cause: io::Error,
    },
    /// The save directory cannot be written or read back.
    #[error("cannot use {}: {cause}; check that {SAVE_DIR} is writable and has room", OneLine(path.display()))]
    Storage {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// An export, or a file of scores, cannot be written.
    #[error("cannot write {}: {cause}; check {OUTPUT}, and that its folder is writable and has room", OneLine(path.display()))]
    Unwritable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The cache of parsed records failed a checksum, and has been removed.
    #[error("{} was damaged and has been removed; run the same command again to rebuild it", OneLine(path.display()))]
    DamagedCache {
        /// The cache file.
        path: PathBuf,
    },
    /// This run's settings or data are not those of the job that it would continue or join.
    #[error(
        "{} has {setting} {}, but this run has {}; use the same to continue that job, \
         or give every process a new {SAVE_DIR} to start afresh",
        OneLine(job),
        OneLine(theirs),
        OneLine(ours)
    )]
    OtherJob {
        /// Where the other job was found.
        job: String,
        /// The first setting that differs, by the key under which jobs store it.
        setting: String,
        /// The setting's value in the other job.
        theirs: String,
        /// The setting's value in this run.
        ours: String,
    },
    /// As [`OtherJob`](Self::OtherJob), for a run whose object store may hold that other job.
    #[error("{cause}, with a new {CHECKPOINT_URL} in place of {url:?}")]
    OtherStoredJob {
        /// How the two jobs differ.
        cause: Box<Error>,
        /// This run's prefix in the store.
        url: String,
    },
    /// The pservers hold something that this version of the trainer did not write.
    #[error(
        "cannot understand the {what} that the pservers hold; run one version of outrigger on every host"
    )]
    /// The pservers hold data that this version of the trainer cannot interpret.
    Foreign {
        /// What was being read.
        what: &'static str,
    },
    /// A layer's values for one batch do not fit in memory.
    #[error(
        "no memory for the {values} values that one layer gives for a batch; \
         lower {BATCH_SIZE}, with a new {SAVE_DIR}"
    )]
    BatchTooLarge {
        /// The number of values.
        values: u64,
    },
    /// A convolution's workspace does not fit in memory.
    #[error(
        "no memory for the {values} values in which a convolution works; give it fewer channels or \
         a smaller size, or lower {BATCH_SIZE}, with a new {SAVE_DIR}"
    )]
    ConvolutionTooLarge {
        /// The number of values.
        values: u64,
    },
    /// The threads that compute the layers could not be started.
    #[error("cannot start a thread: {cause}; lower {TRAINER_COUNT}")]
    Threads {
        /// What the system said.
        cause: String,
    },
    /// GPUs were asked for, and the driver, a library or a device is missing.
    #[error("{USE_GPU}=1 needs CUDA, but {}", OneLine(problem))]
    NoCuda {
        /// What is missing, and what to do about it.
        problem: String,
    },
    /// The GPUs, their libraries or those libraries' variables are not the ones that this rank has used.
    #[error(
        "{}; restore that to get the same model, or give {ALLOW_OTHER_GPUS} to continue with other bits",
        OneLine(change)
    )]
    OtherGpus {
        /// What was used, and what this run has.
        change: String,
    },
    /// The model and a batch do not fit on a GPU.
    #[error(
        "CUDA has no memory on GPU {gpu} for {need}; see in nvidia-smi what else uses it, \
         or use more GPUs or a lower {BATCH_SIZE}, with a new {SAVE_DIR}"
    )]
    GpuMemory {
        /// The GPU's CUDA device number.
        gpu: u32,
        /// What was asked for.
        need: String,
    },
    /// A GPU refused its work, or never finished it.
    #[error(
        "CUDA failed on GPU {gpu}: {}; check it with nvidia-smi, and run the same command again",
        OneLine(cause)
    )]
    Gpu {
        /// The GPU's CUDA device number.
        gpu: u32,
        /// The CUDA function that failed, and its error.
        cause: String,
    },
    /// The model's output for a record is infinite or not a number.
    #[error(
        "the model's score for record {record} is not finite; \
         look for an extreme value in it, or lower the learning rate"
    )]
    NonFiniteScore {
        /// The record's number among all that were to be scored, from 1.
        record: u64,
    },
    /// The pservers refused, or could not be reached.
    #[error(transparent)]
    Pserver(#[from] outrigger_pserver::Error),
}

impl Error {
    /// Says whose fault the error is, and whether a restart may help.
    pub fn severity(&self) -> Severity {
        match self {
            Self::Input { .. }
            | Self::Unreadable { .. }
            | Self::OtherArithmetic { .. }
            | Self::OtherGpus { .. }
            | Self::WrongWorkers { .. }
            | Self::OtherJob { .. }
            | Self::OtherStoredJob { .. } => Severity::Usage,
            Self::Unwritable { cause, .. } if cause.kind() == io::ErrorKind::NotFound => {
                Severity::Usage
            }
            Self::Storage { cause, .. } | Self::Unwritable { cause, .. } => match cause.kind() {
                io::ErrorKind::PermissionDenied
                | io::ErrorKind::NotADirectory
                | io::ErrorKind::AlreadyExists
                | io::ErrorKind::ReadOnlyFilesystem => Severity::Usage,
                _ => Severity::Transient,
            },
            Self::BatchTooLarge { .. }
            | Self::ConvolutionTooLarge { .. }
            | Self::NoCuda { .. }
            | Self::GpuMemory { .. } => Severity::Usage,
            Self::Stopped | Self::DamagedCache { .. } | Self::Threads { .. } | Self::Gpu { .. } => {
                Severity::Transient
            }
            Self::Foreign { .. } | Self::NonFiniteScore { .. } => Severity::Fatal,
            Self::Pserver(error) => error.severity(),
        }
    }

    /// For `map_err`: the user's file at `path` cannot be read.
    pub(crate) fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Unreadable { path: path.to_owned(), cause }
    }

    /// For `map_err`: `path`, under the save directory, cannot be used.
    pub(crate) fn storage(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Storage { path: path.to_owned(), cause }
    }
}

/// A file, or one line of it.
#[derive(Clone, Debug)]
pub struct Location {
    /// The file, as the user named it.
    pub path: PathBuf,
    /// The line, from 1.
    pub line: Option<u64>,
}

impl Location {
    pub(crate) fn file(path: &Path) -> Self {
        Self { path: path.to_owned(), line: None }
    }

    pub(crate) fn line(path: &Path, line: u64) -> Self {
        Self { path: path.to_owned(), line: Some(line) }
    }

    /// Makes the error that rejects the input at this location because of `problem`.
    pub(crate) fn refuse(self, problem: impl Into<String>) -> Error {
        Error::Input { location: self, problem: problem.into() }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", OneLine(self.path.display()))?;
        match self.line {
            Some(line) => write!(f, ":{line}"),
            None => Ok(()),
        }
    }
}

/// Shows text with its control characters escaped, so that it cannot forge a line of the log.
pub(crate) struct OneLine<T>(pub T);

impl<T: fmt::Display> fmt::Display for OneLine<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for character in self.0.to_string().chars() {
            if character.is_control() {
                write!(f, "{}", character.escape_default())?;
            } else {
                f.write_char(character)?;
            }
        }
        Ok(())
    }
}

/// Formats a value from a user's file for a message: in quotes, escaped, and cut if it is long.
pub(crate) fn quoted(text: impl AsRef<[u8]>) -> String {
    const MAX_SHOWN: usize = 40;
    let text = String::from_utf8_lossy(text.as_ref());
    match text.char_indices().nth(MAX_SHOWN) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}

/// Joins the first few of `items` with commas, and counts the rest.
pub(crate) fn listed(items: impl IntoIterator<Item = String>) -> String {
    const MAX_SHOWN: usize = 30;
    let mut items = items.into_iter();
    let shown = items.by_ref().take(MAX_SHOWN).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}

impl From<Error> for outrigger_cluster::Failure {
    fn from(error: Error) -> Self {
        match error {
            // Keep the error's kind and origin, from which a supervisor decides what to do.
            Error::Pserver(error) => Self::from(error),
            error => Self::new(error.severity(), error),
        }
    }
}

#[cfg(test)]
mod tests {
    use outrigger_cluster::{Failure, FailureKind, Origin};

    use super::*;

    #[test]
    fn a_pservers_error_keeps_its_kind_and_origin() {
        let failure = Failure::from(Error::Pserver(outrigger_pserver::Error::Aborted {
            cause: "rank 1 is missing".to_owned(),
            severity: Severity::Transient,
            kind: outrigger_pserver::FailureKind::Timeout,
            origin: Some(outrigger_pserver::Origin::Shard(2)),
        }));
        assert_eq!((failure.kind(), failure.origin()), (FailureKind::Timeout, Origin::Shard(2)));
        assert_eq!(failure.status(), 1);
    }

    #[test]
    fn control_characters_in_paths_and_values_are_escaped() {
        let error = Location::line(Path::new("a\nb.csv"), 7).refuse(quoted("\x1b[2J"));
        assert_eq!(error.to_string(), r#"a\nb.csv:7: "\u{1b}[2J""#);
    }
}
