//! Everything that decides the model's bits, as named values that can be compared and shown.
//!
//! They are compared with the other ranks' through the shards, and with an earlier run's through
//! the rank's folder.

use std::collections::HashMap;
use std::path::Path;

use crate::data::Files;
use crate::error::{Error, Result};
use crate::folder::Folder;
use crate::inputs::PinnedStart;
use crate::json::to_json;
use crate::model::ModelFile;
use crate::options::{Gpus, Options};

const FILE_NAME: &str = "settings.json";

pub(crate) type Pairs = Vec<(String, String)>;

pub(crate) struct Settings {
    pub passes: u64,
    pub batch_size: usize,
    /// The same on every rank, and of a size that does not grow with the files.
    pub shared: Pairs,
    /// What the folder remembers. The files are in [`Inputs`](crate::inputs::Inputs).
    stored: Pairs,
    /// The path of each setting that stands for a file. Files are free to move.
    paths: Pairs,
}

impl Settings {
    pub fn new(options: &Options, model: &ModelFile, start: Option<&PinnedStart>) -> Self {
        let passes = options.passes.unwrap_or(model.spec.training.num_passes);
        let batch_size =
            options.batch_size.unwrap_or(model.spec.training.batch_size).get() as usize;
        let flags = [
            // First, since it brings the defaults of others.
            ("--config", digest(&model.keys)),
            ("--num_gradient_servers", options.trainers.to_string()),
            ("--own_data", options.has_own_data.to_string()),
            ("--seed", options.seed.to_string()),
            ("--num_passes", passes.to_string()),
            ("--batch_size", batch_size.to_string()),
            ("--init_model_path", start.map_or("unset", |start| &start.identity).to_owned()),
            ("--load_missing_parameter_strategy", to_json(&options.missing_parameter)),
        ];
        let mut flags = Vec::from(flags.map(|(flag, value)| (flag.to_owned(), value)));
        flags.extend(options.data.settings());

        let mut settings =
            Self { passes, batch_size, shared: flags.clone(), stored: flags, paths: Vec::new() };
        // A rank's own affair, since hosts may differ in their GPUs.
        settings.stored.push(("--use_gpu".to_owned(), processor(options.gpus.as_ref())));
        settings.note_path("--config".to_owned(), &options.model);
        if let Some(path) = &options.init_model {
            settings.note_path("--init_model_path".to_owned(), path);
        }
        settings
    }

    /// For a job whose ranks all read the same files.
    pub fn share_train_files(&mut self, files: &Files) {
        self.shared.push(("--train_data".to_owned(), digest(&files.digests().collect::<Vec<_>>())));
    }

    pub fn stored_in(folder: &Folder) -> Result<Option<Pairs>> {
        folder.read_json(FILE_NAME)
    }

    fn note_path(&mut self, name: String, path: &Path) {
        self.paths.push((name, path.display().to_string()));
    }

    /// Refuses a folder that belongs to another job.
    pub fn check_folder(&self, folder: &Folder) -> Result<()> {
        let Some(theirs) = Self::stored_in(folder)? else { return Ok(()) };
        self.compare(&self.stored, &theirs, format!("the job in {}", folder.path().display()))
    }

    /// Refuses the settings that rank 0 published, unless they are ours.
    pub fn check_published(&self, theirs: &[(String, String)]) -> Result<()> {
        self.compare(&self.shared, theirs, "trainer 0's job".to_owned())
    }

    /// Binds the folder to this job.
    pub fn store(&self, folder: &Folder) -> Result<()> {
        folder.write_json(FILE_NAME, &self.stored)
    }

    /// A setting that they lack counts as unset, so that a later release can add one.
    fn compare(&self, ours: &Pairs, theirs: &[(String, String)], job: String) -> Result<()> {
        let theirs: HashMap<_, _> = theirs.iter().map(|(name, value)| (name, &**value)).collect();
        // A job of format 1 read Windows-1252 unasked, and can go on only with this flag.
        let is_compared = |name: &String| name != "--encoding" || theirs.contains_key(name);
        let theirs = |name| theirs.get(name).copied().unwrap_or("unset");
        let Some((name, value)) =
            ours.iter().find(|(name, value)| is_compared(name) && theirs(name) != value)
        else {
            return Ok(());
        };
        Err(Error::OtherJob {
            job,
            setting: name.clone(),
            theirs: theirs(name).to_owned(),
            ours: match self.paths.iter().find(|(setting, _)| setting == name) {
                Some((_, path)) => format!("{path}, {value}"),
                None => value.clone(),
            },
        })
    }
}

fn processor(gpus: Option<&Gpus>) -> String {
    gpus.map_or("0".to_owned(), |Gpus { ids, uses_tf32 }| {
        format!("1 with {} GPU(s) and --tf32={}", ids.len(), u8::from(*uses_tf32))
    })
}

fn digest(content: &impl serde::Serialize) -> String {
    format!("with digest {:.32}", blake3::hash(to_json(content).as_bytes()).to_hex())
}
