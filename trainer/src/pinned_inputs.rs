//! What a job has pinned of its input: its data files, and the model that it started from.
//!
//! Rank 0 stores the pinned inputs with the job, and so in every checkpoint. Each rank also keeps
//! its own in its folder.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::data::PinnedFile;
use crate::error::{Error, Result};
use crate::folder::Folder;
use crate::json::to_json;
use crate::option_names::INIT_MODEL_PATH;
use crate::settings::{Pairs, Settings, keys};
use crate::weights::StartingModel;

pub(crate) const FILE_NAME: &str = "inputs.json";
/// The key under which the job's settings hold the pinned inputs.
const SETTINGS_KEY: &str = "inputs";

/// The digests of a job's data files and starting model, which a restart must find unchanged.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PinnedInputs {
    /// The training files, or `None` if the job has not recorded them.
    pub train: Option<Vec<PinnedFile>>,
    /// The test files, or `None` if the job has not recorded them.
    pub test: Option<Vec<PinnedFile>>,
    /// The starting model, if the job has one.
    pub start: Option<PinnedModel>,
    /// The mean sample weight of rank 0's training data. Every rank divides its sample weights by
    /// this mean.
    pub mean_weight: f64,
}

/// Identifies the model that a job started from.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PinnedModel {
    /// The path that the user gave.
    pub path: String,
    /// The result of [`StartingModel::identity`].
    pub identity: String,
}

impl PinnedInputs {
    /// Reads the inputs that the rank's folder has pinned. Returns `None` for a folder of no job
    /// yet, and for one that has lost them.
    pub fn in_folder(folder: &Folder) -> Result<Option<Self>> {
        match folder.read_json(FILE_NAME)? {
            Some(inputs) => Ok(Some(inputs)),
            None => {
                let inputs = Settings::stored_in(folder)?.map(|it| Self::from_format_1(&it));
                // The settings of later formats list no files.
                Ok(inputs.filter(|inputs| inputs.train.is_some()))
            }
        }
    }

    /// Reads the inputs that rank 0 stored in the job's settings.
    pub fn in_job(settings: &Pairs) -> Result<Self> {
        match value_of(settings, SETTINGS_KEY) {
            Some(json) => serde_json::from_str(json)
                .map_err(|_| Error::Foreign { what: "list of input files" }),
            None => Ok(Self { train: None, test: None, ..Self::from_format_1(settings) }),
        }
    }

    /// Reads the inputs of a job of format 1, which kept a setting for each file, and only in the
    /// trainer's folder.
    fn from_format_1(settings: &Pairs) -> Self {
        let files = |key: &str| {
            let prefix = format!("{key} file ");
            let digests = settings.iter().filter(|(name, _)| name.starts_with(&prefix));
            let pin = |(_, digest): &(String, String)| PinnedFile {
                name: String::new(),
                digest: digest.trim_start_matches("of ").to_owned(),
                cutoff: None,
            };
            value_of(settings, key).map(|_| digests.map(pin).collect())
        };
        let identity =
            value_of(settings, keys::INIT_MODEL_PATH).filter(|identity| *identity != "unset");
        Self {
            train: files(keys::TRAIN_DATA),
            test: files(keys::TEST_DATA),
            start: identity
                .map(|identity| PinnedModel { path: String::new(), identity: identity.to_owned() }),
            mean_weight: 1.0,
        }
    }

    /// Returns the key and the value that [`Self::in_job`] reads.
    pub fn as_setting(&self) -> (String, String) {
        (SETTINGS_KEY.to_owned(), to_json(self))
    }

    pub fn store(&self, folder: &Folder) -> Result<()> {
        folder.write_json(FILE_NAME, self)
    }
}

impl PinnedModel {
    pub fn of(start: &StartingModel, path: &Path) -> Self {
        Self { path: path.display().to_string(), identity: start.identity().to_owned() }
    }

    /// Whether `path` can be taken for this model without being opened. Once the job has loaded the
    /// model, the user may remove or replace the file. Only a different path that exists needs to
    /// be checked.
    pub fn is_at(&self, path: &Path) -> bool {
        path.display().to_string() == self.path || !(path.exists() || outrigger_disk::is_url(path))
    }

    /// Opens the model for a job that still has to load it, and checks that the model has not
    /// changed.
    pub fn open(&self, path: &Path) -> Result<StartingModel> {
        let start = StartingModel::open(path)?;
        if start.identity() == self.identity {
            return Ok(start);
        }
        Err(Error::OtherJob {
            job: "the job".to_owned(),
            setting: INIT_MODEL_PATH.to_string(),
            theirs: self.identity.clone(),
            ours: format!("{}, {}", path.display(), start.identity()),
        })
    }
}

fn value_of<'a>(settings: &'a Pairs, name: &str) -> Option<&'a str> {
    settings.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
}
