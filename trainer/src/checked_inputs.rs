//! Checks a rank's options and files against what its job has pinned, before any data is parsed.

use std::path::PathBuf;

use outrigger_pserver::{Job, Setting};

use crate::data::{Files, PinnedFile};
use crate::error::Result;
use crate::folder::Folder;
use crate::model::ModelFile;
use crate::option_names::{TEST_DATA, TRAIN_DATA};
use crate::options::Options;
use crate::pinned_inputs::{PinnedInputs, PinnedModel};
use crate::settings::Settings;
use crate::weights::StartingModel;

/// A rank's settings and files, found to agree with what its job has pinned.
pub(crate) struct CheckedInputs {
    pub settings: Settings,
    pub train_files: Files,
    /// Empty on every rank but 0, which alone tests the model.
    pub test_files: Files,
    /// The starting model, if the check had to open it.
    pub start: Option<StartingModel>,
    /// The path and identity of the starting model, if the job has one.
    pub pinned_start: Option<PinnedModel>,
    /// Whether the rank's folder had settings, which then proved equal to these.
    pub is_folder_checked: bool,
}

impl CheckedInputs {
    /// Checks against the inputs that the rank's folder has pinned, or else against those of
    /// `stored_job`. With neither, the files are pinned as they are now.
    pub fn new(
        options: &Options,
        model: &ModelFile,
        folder: &Folder,
        pinned_in_folder: Option<PinnedInputs>,
        stored_job: Option<&Job>,
    ) -> Result<Self> {
        // `job_name` says in messages where the inputs were pinned.
        let (pinned, job_name) = match (pinned_in_folder, stored_job) {
            (Some(inputs), _) => (Some(inputs), format!("the job in {}", folder.path().display())),
            (None, Some(job)) => {
                let mut inputs = PinnedInputs::in_job(&job.settings)?;
                if options.has_own_data && options.worker > 0 {
                    // The job lists rank 0's files, which are not this rank's.
                    inputs.train = None;
                }
                (Some(inputs), "trainer 0's job".to_owned())
            }
            (None, None) => (None, String::new()),
        };
        let (pinned_train, pinned_test, pinned_start) = match pinned {
            Some(inputs) => (inputs.train, inputs.test, inputs.start),
            None => (None, None, None),
        };
        let (start, pinned_start) = match (&options.init_model, pinned_start) {
            (None, _) => (None, None),
            (Some(path), Some(pinned)) if pinned.is_at(path) => (None, Some(pinned)),
            (Some(path), _) => {
                let start = StartingModel::open(path)?;
                let pinned = PinnedModel::of(&start, path);
                (Some(start), Some(pinned))
            }
        };
        let start_identity = pinned_start.as_ref().map(|pinned| pinned.identity.as_str());
        let mut settings = Settings::new(options, model, start_identity);
        let is_folder_checked = settings.check_folder(folder, options.allows_other_gpus)?;
        if let Some(job) = stored_job {
            settings.check_published(&job.settings)?;
        }

        let save_dir = Some(options.save_dir.as_path());
        let find_files =
            |name: Setting, paths: &[PathBuf], pinned: Option<Vec<PinnedFile>>| match pinned {
                Some(pinned) => Files::find_pinned(paths, save_dir, &pinned, name, &job_name),
                None => Files::pin(paths, save_dir),
            };
        let train_files = find_files(TRAIN_DATA, &options.train_data, pinned_train)?;
        let test_files = match options.worker {
            0 => find_files(TEST_DATA, &options.test_data, pinned_test)?,
            _ => Files::pin(&[], None)?,
        };
        if !options.has_own_data {
            settings.share_train_files(&train_files);
        }
        Ok(Self { settings, train_files, test_files, start, pinned_start, is_folder_checked })
    }
}
