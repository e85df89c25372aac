//! Lists the files of a running job, and says which of them are copies of one another.
//!
//! The drill looks at the disks itself, so that it need not believe what the pservers report.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use outrigger_cluster::Process;

/// The subfolder that holds a shard's second copy has this name, followed by the shard's index.
const COPY_PREFIX: &str = "copy-of-shard-";

/// A file in the folder of one of the job's processes.
#[derive(Clone)]
pub struct JobFile {
    /// The process in whose folder the file lies.
    pub process: Process,
    pub path: PathBuf,
    /// The shard whose second copy the file is part of. `None` for a process's own file.
    pub copy_of: Option<usize>,
}

impl JobFile {
    pub fn name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// Whether a pserver may load this file or repair another from it, now or after a rename.
    pub fn holds_weights(&self) -> bool {
        [".checkpoint", ".rows", ".parity", ".part"].iter().any(|end| self.name().ends_with(end))
    }

    /// The shard that the file belongs to, and its name. Both copies of a file have the same.
    pub fn identity(&self) -> (Process, &str) {
        (self.copy_of.map_or(self.process, Process::Pserver), self.name())
    }

    /// The name of the folder that a resize has made for this file, if any.
    pub fn generation(&self) -> Option<&str> {
        let folders = self.path.iter().rev().take(3).filter_map(|name| name.to_str());
        folders.into_iter().find(|name| name.starts_with("generation-"))
    }

    /// The step with which the name of a checkpoint or a row file begins.
    fn step(&self) -> Option<u64> {
        self.name().split(['-', '.']).next()?.parse().ok()
    }
}

/// The files below each process's folder, in the order of their paths.
pub fn list(folders: &[(Process, PathBuf)]) -> Vec<JobFile> {
    let mut files = Vec::new();
    for (process, folder) in folders {
        // The job adds and removes files meanwhile, so an entry that cannot be read is passed over.
        for entry in walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().flatten() {
            if entry.file_type().is_file() {
                let copy_of = entry.path().parent().and_then(copied_shard);
                files.push(JobFile { process: *process, path: entry.into_path(), copy_of });
            }
        }
    }
    files
}

fn copied_shard(folder: &Path) -> Option<usize> {
    folder.file_name()?.to_str()?.strip_prefix(COPY_PREFIX)?.parse().ok()
}

/// Whether this pserver has a checkpoint, and every checkpoint and row file of it has a second copy.
/// The row file of a checkpoint that is still being written needs none.
pub fn has_second_copy(files: &[JobFile], pserver: usize) -> bool {
    let (copies, own): (Vec<_>, Vec<_>) = files
        .iter()
        .filter(|file| file.identity().0 == Process::Pserver(pserver))
        .partition(|file| file.copy_of.is_some());
    let copied: BTreeSet<_> = copies.into_iter().map(JobFile::name).collect();
    let checkpoints = own.iter().filter(|file| file.name().ends_with(".checkpoint"));
    let Some(newest) = checkpoints.filter_map(|file| file.step()).max() else { return false };
    own.iter()
        .filter(|file| file.name().ends_with(".checkpoint") || file.name().ends_with(".rows"))
        .all(|file| file.step().is_some_and(|step| step > newest) || copied.contains(file.name()))
}
