//! What a job has pinned of its input: its data files, and the model that it started from.
//!
//! Rank 0 stores this with the job, and so in every checkpoint. Each rank keeps its own in its folder.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::data::PinnedFile;
use crate::error::{Error, Result};
use crate::folder::Folder;
use crate::json::to_json;
use crate::settings::{Pairs, Settings};
use crate::weights::Start;

const FILE_NAME: &str = "inputs.json";
/// Its name among the job's settings.
const SETTING: &str = "inputs";
const START_FLAG: &str = "--init_model_path";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Inputs {
    /// `None` where the files are not known.
    pub train: Option<Vec<PinnedFile>>,
    pub test: Option<Vec<PinnedFile>>,
    pub start: Option<PinnedStart>,
    /// That of rank 0's training data. Every rank divides its sample weights by it.
    pub mean_weight: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PinnedStart {
    pub path: String,
    pub identity: String,
}

impl Inputs {
    pub fn in_folder(folder: &Folder) -> Result<Option<Self>> {
        match folder.read_json(FILE_NAME)? {
            Some(inputs) => Ok(Some(inputs)),
            None => Ok(Settings::stored_in(folder)?.map(|settings| Self::of_format_1(&settings))),
        }
    }

    pub fn in_job(settings: &Pairs) -> Result<Self> {
        match value_of(settings, SETTING) {
            Some(json) => serde_json::from_str(json)
                .map_err(|_| Error::Foreign { what: "list of input files" }),
            None => Ok(Self { train: None, test: None, ..Self::of_format_1(settings) }),
        }
    }

    /// Format 1 kept a setting for each file, in the trainer's folder alone.
    fn of_format_1(settings: &Pairs) -> Self {
        let files = |flag: &str| {
            let prefix = format!("{flag} file ");
            let digests = settings.iter().filter(|(name, _)| name.starts_with(&prefix));
            let pin = |(_, digest): &(String, String)| PinnedFile {
                name: String::new(),
                digest: digest.trim_start_matches("of ").to_owned(),
                cutoff: None,
            };
            value_of(settings, flag).map(|_| digests.map(pin).collect())
        };
        let identity = value_of(settings, START_FLAG).filter(|identity| *identity != "unset");
        Self {
            train: files("--train_data"),
            test: files("--test_data"),
            start: identity
                .map(|identity| PinnedStart { path: String::new(), identity: identity.to_owned() }),
            mean_weight: 1.0,
        }
    }

    pub fn as_setting(&self) -> (String, String) {
        (SETTING.to_owned(), to_json(self))
    }

    pub fn store(&self, folder: &Folder) -> Result<()> {
        folder.write_json(FILE_NAME, self)
    }
}

impl PinnedStart {
    pub fn of(start: &Start, path: &Path) -> Self {
        Self { path: path.display().to_string(), identity: start.identity().to_owned() }
    }

    /// Whether `path` can be taken for this model without being opened. Once the job has loaded
    /// the model, that may be removed or replaced. Only another path that leads somewhere is checked.
    pub fn is_at(&self, path: &Path) -> bool {
        path.display().to_string() == self.path || !path.exists()
    }

    /// For a job that must load its starting model after all.
    pub fn open(&self, path: &Path) -> Result<Start> {
        let start = Start::open(path)?;
        if start.identity() == self.identity {
            return Ok(start);
        }
        Err(Error::OtherJob {
            job: "the job".to_owned(),
            setting: START_FLAG.to_owned(),
            theirs: self.identity.clone(),
            ours: format!("{}, {}", path.display(), start.identity()),
        })
    }
}

fn value_of<'a>(settings: &'a Pairs, name: &str) -> Option<&'a str> {
    settings.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
}
