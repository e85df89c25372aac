//! A rank's own files under the save directory. Each file appears whole or not at all.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use outrigger_transport::Severity;

use crate::Failure;

/// Holds the id of the run and then its complement, each as 16 hexadecimal digits and a newline.
/// Earlier releases wrote only the first line.
const RUN_FILE: &str = "run";
/// A state is in the file `state-STEP-CHECKSUM`.
const STATE_PREFIX: &str = "state-";
/// A second file with the same state has this after its name.
const COPY_SUFFIX: &str = ".copy";
const DRAFT_FILE: &str = "draft";

/// The folder `trainer-RANK`, which records the run that a rank belongs to, and holds those of its
/// states that are too large for a checkpoint. The first write makes the folder.
pub struct RankFolder {
    path: PathBuf,
}

impl RankFolder {
    /// How many states are kept: a shard keeps three checkpoints, and may be writing a fourth.
    pub const KEPT_STATES: usize = 4;

    pub fn new(save_dir: &Path, rank: u32) -> Self {
        Self { path: save_dir.join(format!("trainer-{rank}")) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The run that this rank was part of, so that a job that has lost its checkpoints is never
    /// taken for a new one. `None` if the file is missing or damaged.
    pub fn read_run(&self) -> Result<Option<u64>, Failure> {
        let Some(content) = self.read(RUN_FILE)? else { return Ok(None) };
        let text = String::from_utf8_lossy(&content);
        let run = text.lines().next().and_then(|line| u64::from_str_radix(line, 16).ok());
        let run =
            run.filter(|&run| text == run_line(run) + &run_line(!run) || text == run_line(run));
        if run.is_none() {
            tracing::warn!("{:?} is damaged; going on without it", self.path.join(RUN_FILE));
        }
        Ok(run)
    }

    /// Whether this rank was part of some run, even if the id of that run cannot be read.
    pub fn has_joined(&self) -> bool {
        self.path.join(RUN_FILE).exists()
    }

    pub fn write_run(&self, run: u64) -> Result<(), Failure> {
        self.write(RUN_FILE, (run_line(run) + &run_line(!run)).as_bytes())
    }

    /// Stores the state of `step` twice, removes states that no checkpoint can refer to any more, and
    /// returns the first file's name. `checksum` is 32 hexadecimal digits.
    pub fn write_state(&self, step: u64, checksum: &str, state: &[u8]) -> Result<String, Failure> {
        let name = format!("{STATE_PREFIX}{step}-{checksum}");
        Self::state_files(&name).iter().try_for_each(|file| self.write(file, state))?;
        self.remove_old_states(step).map_err(disk_failure("clear", &self.path))?;
        Ok(name)
    }

    /// The names of the two files that hold the state which `write_state` has called `name`.
    pub fn state_files(name: &str) -> [String; 2] {
        [name.to_owned(), format!("{name}{COPY_SUFFIX}")]
    }

    /// Reads a stored state. Returns `None` if the file is missing, or if `name` is not that of a
    /// state.
    pub fn read_state(&self, name: &str) -> Result<Option<Vec<u8>>, Failure> {
        if step_of_state(name).is_some() { self.read(name) } else { Ok(None) }
    }

    fn remove_old_states(&self, newest: u64) -> io::Result<()> {
        let mut states = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if let Some(step) = entry.file_name().to_str().and_then(step_of_state) {
                states.push((step, entry.path()));
            }
        }
        // States of later steps are from before a rollback, and do not count.
        let steps: BTreeSet<u64> = states.iter().map(|(step, _)| *step).collect();
        let Some(&oldest_kept) = steps.range(..=newest).nth_back(Self::KEPT_STATES - 1) else {
            return Ok(());
        };
        for (_, path) in states.iter().filter(|(step, _)| *step < oldest_kept) {
            match fs::remove_file(path) {
                Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(cause),
                _ => {}
            }
        }
        Ok(())
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>, Failure> {
        let path = self.path.join(name);
        match fs::read(&path) {
            Ok(content) => Ok(Some(content)),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(disk_failure("read", &path)(cause)),
        }
    }

    fn write(&self, name: &str, content: &[u8]) -> Result<(), Failure> {
        let path = self.path.join(name);
        let written = self.write_durably(&path, content).or_else(|cause| {
            if cause.kind() != ErrorKind::NotFound {
                return Err(cause);
            }
            tracing::warn!("{path:?} was lost while it was written; writing it again");
            self.write_durably(&path, content)
        });
        written.map_err(disk_failure("write", &path))
    }

    /// Writes and syncs a draft, renames it, and syncs every folder that has gained an entry.
    fn write_durably(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        outrigger_disk::create_folder(&self.path)?;
        let draft_path = self.path.join(DRAFT_FILE);
        let mut draft = File::create(&draft_path)?;
        draft.write_all(content)?;
        draft.sync_all()?;
        fs::rename(draft_path, path)?;
        outrigger_disk::sync_folder(&self.path)
    }
}

fn run_line(run: u64) -> String {
    format!("{run:016x}\n")
}

/// The step in a state file's name, or `None` if `name` is not such a name.
fn step_of_state(name: &str) -> Option<u64> {
    let name = name.strip_suffix(COPY_SUFFIX).unwrap_or(name);
    let (step, checksum) = name.strip_prefix(STATE_PREFIX)?.split_once('-')?;
    let is_checksum = checksum.len() == 32 && checksum.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_checksum { step.parse().ok() } else { None }
}

fn disk_failure(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Failure {
    move |cause| {
        let line = format_args!(
            "cannot {action} {path:?}: {cause}; check the disk's space and permissions"
        );
        Failure::new(Severity::Transient, line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_run_keeps_its_stored_form_and_a_damaged_one_is_not_believed() {
        let save_dir = tempfile::tempdir().unwrap();
        let folder = RankFolder::new(&save_dir.path().join("new"), 3);
        assert_eq!(folder.read_run().unwrap(), None);
        folder.write_run(0xab).unwrap();
        let path = save_dir.path().join("new/trainer-3/run");
        assert_eq!(fs::read_to_string(&path).unwrap(), "00000000000000ab\nffffffffffffff54\n");
        assert_eq!(folder.read_run().unwrap(), Some(0xab));
        for (content, run) in [
            ("00000000000000ab\n", Some(0xab)),
            ("00000000000000ac\nffffffffffffff54\n", None),
            ("ab\n", None),
        ] {
            fs::write(&path, content).unwrap();
            assert_eq!((folder.read_run().unwrap(), folder.has_joined()), (run, true));
        }
    }

    #[test]
    fn four_states_up_to_the_newest_are_kept() {
        let save_dir = tempfile::tempdir().unwrap();
        let folder = RankFolder::new(save_dir.path(), 0);
        let store = |step| folder.write_state(step, &"0".repeat(32), b"state").unwrap();
        let names = [9, 1, 2, 3, 4, 5].map(store);
        let kept = names.map(|name| folder.read_state(&name).unwrap().is_some());
        assert_eq!(kept, [true, false, true, true, true, true]);
        assert_eq!(folder.path().read_dir().unwrap().count(), 10);
        assert_eq!(folder.read_state("../trainer-0").unwrap(), None);
    }
}
