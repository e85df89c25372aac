//! Records which run of its job a rank has joined, so that pservers which have lost their checkpoints
//! never pass for the start of a new job.

use outrigger_pserver::{Client, Error, Resume};

use crate::error::{Location, Result};
use crate::folder::Folder;
use crate::option_names::SAVE_DIR;
use crate::{pinned_inputs, settings};

const FILE_NAME: &str = "run.json";

/// What a rank's folder says about the run that the rank was part of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RunRecord {
    /// The folder is new, or has been lost as a whole.
    Absent,
    /// The rank has joined a run, but the file with the run's id is missing or damaged.
    Lost,
    Intact(u64),
}

impl RunRecord {
    /// Whether the folder has any of the files that a rank writes once it has joined.
    pub fn has_joined(folder: &Folder) -> bool {
        [FILE_NAME, settings::FILE_NAME, pinned_inputs::FILE_NAME].iter().any(|it| folder.has(it))
    }

    pub fn read(folder: &Folder) -> Result<Self> {
        Ok(match folder.read_json(FILE_NAME)? {
            Some(run) => Self::Intact(run),
            None if Self::has_joined(folder) => Self::Lost,
            None => Self::Absent,
        })
    }

    /// Keeps `client` from joining pservers that do not hold the recorded run.
    pub fn restrict(self, client: &mut Client, folder: &Folder) -> Result<()> {
        match self {
            Self::Intact(run) => client.expect_run(run),
            Self::Lost if client.stored_job()?.is_none() => {
                return Err(Error::Inconsistent(format!(
                    "{} was part of a job, but the pservers hold none; give the pservers their \
                     earlier {SAVE_DIR}, or this trainer a new one to start afresh",
                    Location::file(folder.path())
                ))
                .into());
            }
            Self::Lost | Self::Absent => {}
        }
        Ok(())
    }

    /// Replaces this record by that of the run which the rank has now joined.
    pub fn replace(self, resume: &Resume, folder: &Folder) -> Result<()> {
        if self == Self::Lost || (self == Self::Absent && resume.step > 0) {
            tracing::warn!(
                "{} has no intact {FILE_NAME}; continuing the pservers' job from step {}",
                Location::file(folder.path()),
                resume.step
            );
        }
        folder.write_json(FILE_NAME, &resume.run)
    }
}
