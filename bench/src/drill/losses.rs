//! Damages a job's files, and tells when the job has healed from a damaged file or a lost disk.
//!
//! A job promises to survive one loss at a time, so the next loss must wait for that.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use outrigger_cluster::Process;

use super::job_files::{self, JobFile};
use super::schedule::Damage;

/// A loss from which the job may not have healed yet.
pub enum Loss {
    /// A pserver's whole folder was deleted.
    Disk,
    /// The job was resized, and may not have moved its checkpoints yet.
    Resize,
    /// A file was damaged or deleted. The open handle follows the file through any rename, and keeps
    /// its inode number from being used again.
    File { file: JobFile, handle: File },
}

impl Loss {
    /// Returns those of `files` that the drill may damage.
    ///
    /// The model is the result that the drill audits, and any of a trainer's drafts may become the
    /// model. A trainer that has its result lets the pservers exit, and could not ask them again.
    pub fn targets(files: &[JobFile]) -> Vec<&JobFile> {
        let has_result =
            |process| files.iter().any(|file| file.identity() == (process, "result.json"));
        let is_model = |file: &JobFile| {
            file.name() == "model.safetensors" || file.name().starts_with("draft-")
        };
        files.iter().filter(|file| !is_model(file) && !has_result(file.process)).collect()
    }

    /// Damages `file`. `place` decides which byte is hit. Fails if the file is gone or empty.
    pub fn damage(file: &JobFile, damage: Damage, place: u64) -> io::Result<Self> {
        let handle = File::options().read(true).write(true).open(&file.path)?;
        let offset =
            place.checked_rem(handle.metadata()?.len()).ok_or(io::ErrorKind::UnexpectedEof)?;
        match damage {
            Damage::Invert => {
                let mut byte = [0];
                handle.read_exact_at(&mut byte, offset)?;
                handle.write_all_at(&[!byte[0]], offset)?;
            }
            Damage::Truncate => handle.set_len(offset)?,
            Damage::Delete => fs::remove_file(&file.path)?,
        }
        Ok(Self::File { file: file.clone(), handle })
    }

    /// Whether a job of `pservers` that has these `files` would survive another loss.
    pub fn has_healed(&self, files: &[JobFile], pservers: usize) -> bool {
        let has_copies =
            pservers == 1 || (0..pservers).all(|index| job_files::has_second_copy(files, index));
        match self {
            // A trainer can do without all of its files at once.
            Self::File { file, .. } if matches!(file.process, Process::Trainer(_)) => true,
            Self::File { file, handle } => {
                has_copies && is_out_of_use(handle, files) && !is_only_in_copy(file, files)
            }
            Self::Disk => has_copies,
            Self::Resize => {
                let weights = files.iter().filter(|file| file.holds_weights());
                has_copies && BTreeSet::from_iter(weights.map(JobFile::generation)).len() == 1
            }
        }
    }
}

/// Whether the damaged bytes have been deleted, or lie in a file that no pserver loads.
fn is_out_of_use(handle: &File, files: &[JobFile]) -> bool {
    let Ok(damaged) = handle.metadata() else { return false };
    let is_damaged =
        |file: &JobFile| file.path.metadata().is_ok_and(|found| found.ino() == damaged.ino());
    damaged.nlink() == 0 || files.iter().any(|file| !file.holds_weights() && is_damaged(file))
}

/// Whether a shard's own file has yet to come back from its second copy.
fn is_only_in_copy(lost: &JobFile, files: &[JobFile]) -> bool {
    let twins = Vec::from_iter(files.iter().filter(|file| file.identity() == lost.identity()));
    !twins.is_empty() && twins.iter().all(|file| file.copy_of.is_some())
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    const ROWS: &str = "0/shard/000000000025-7.rows";
    const COPIED_ROWS: &str = "1/shard/copy-of-shard-0/000000000025-7.rows";

    /// The folders of two pservers that hold each other's copies.
    struct Disks(TempDir);

    impl Disks {
        fn new() -> Self {
            let disks = Self(TempDir::new().unwrap());
            for folder in
                ["0/shard", "1/shard", "0/shard/copy-of-shard-1", "1/shard/copy-of-shard-0"]
            {
                disks.write(&format!("{folder}/000000000025.checkpoint"));
            }
            for name in [ROWS, COPIED_ROWS, "0/shard/000000000050-8.rows", "0/shard/lock"] {
                disks.write(name);
            }
            disks
        }

        /// Puts a new file in the place of any earlier one.
        fn write(&self, name: &str) {
            let (draft, path) = (self.0.path().join("draft"), self.0.path().join(name));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&draft, [1, 2, 3]).and_then(|()| fs::rename(draft, path)).unwrap();
        }

        fn files(&self) -> Vec<JobFile> {
            let folder = |index: usize| self.0.path().join(index.to_string());
            job_files::list(&[0, 1].map(|index| (Process::Pserver(index), folder(index))))
        }

        fn damage(&self, name: &str, damage: Damage) -> Loss {
            let file = self.files().into_iter().find(|file| file.path.ends_with(name));
            Loss::damage(&file.unwrap(), damage, 7).unwrap()
        }
    }

    #[test]
    fn a_damaged_file_has_healed_once_it_is_replaced() {
        for name in [ROWS, COPIED_ROWS] {
            for (damage, left) in [
                (Damage::Invert, Some(vec![1, 253, 3])),
                (Damage::Truncate, Some(vec![1])),
                (Damage::Delete, None),
            ] {
                let disks = Disks::new();
                let loss = disks.damage(name, damage);
                assert_eq!(fs::read(disks.0.path().join(name)).ok(), left);
                assert!(!loss.has_healed(&disks.files(), 2));
                disks.write(name);
                assert!(loss.has_healed(&disks.files(), 2));
            }
        }
    }

    #[test]
    fn damage_follows_a_renamed_file_and_does_not_matter_in_a_lock() {
        let disks = Disks::new();
        assert!(disks.damage("0/shard/lock", Damage::Invert).has_healed(&disks.files(), 2));
        disks.write("0/shard/checkpoint.part");
        let loss = disks.damage("checkpoint.part", Damage::Invert);
        let path = |name| disks.0.path().join("0/shard").join(name);
        fs::rename(path("checkpoint.part"), path("000000000025.checkpoint")).unwrap();
        assert!(!loss.has_healed(&disks.files(), 2));
    }

    #[test]
    fn a_lost_disk_has_healed_once_it_has_its_own_files_and_the_copy_that_it_held() {
        let disks = Disks::new();
        fs::remove_dir_all(disks.0.path().join("1")).unwrap();
        for name in [
            "1/shard/000000000025.checkpoint",
            "1/shard/copy-of-shard-0/000000000025.checkpoint",
            COPIED_ROWS,
        ] {
            assert!(!Loss::Disk.has_healed(&disks.files(), 2));
            disks.write(name);
        }
        assert!(Loss::Disk.has_healed(&disks.files(), 2));
    }
}
