//! A rank's own files under the save directory. Each file appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use outrigger_transport::Severity;

use crate::Failure;

/// Holds the id of the run and then its complement, each as 16 hexadecimal digits and a newline.
/// Earlier releases wrote only the first line.
const RUN_FILE: &str = "run";
/// Format 1 kept a state of over 64 MiB in the file `state-STEP-CHECKSUM`.
const STATE_PREFIX: &str = "state-";
const DRAFT_FILE: &str = "draft";

/// The folder `trainer-RANK`, which records the run that a rank belongs to. The first write makes the folder.
pub struct RankFolder {
    path: PathBuf,
}

impl RankFolder {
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

    /// Reads a state file of format 1. Returns `None` if the file is missing, or if `name` is not that of a
    /// state.
    pub fn read_state(&self, name: &str) -> Result<Option<Vec<u8>>, Failure> {
        if is_state_name(name) { self.read(name) } else { Ok(None) }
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

fn is_state_name(name: &str) -> bool {
    name.strip_prefix(STATE_PREFIX)
        .is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-'))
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
    fn only_state_files_are_read_as_states() {
        let save_dir = tempfile::tempdir().unwrap();
        let folder = RankFolder::new(save_dir.path(), 0);
        folder.write_run(1).unwrap();
        fs::write(folder.path().join("state-5-ab"), "state").unwrap();
        assert_eq!(folder.read_state("state-5-ab").unwrap().unwrap(), b"state");
        for name in ["run", "state-6-ab", "state-/../run"] {
            assert_eq!(folder.read_state(name).unwrap(), None);
        }
    }
}
