//! Everything that decides the model's bits, as named values that can be compared and shown.
//!
//! The settings are compared with the other ranks' through the shards, and with an earlier run's
//! through the rank's folder.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::path::Path;

use crate::cpu::arithmetic;
use crate::data::Files;
use crate::error::{Error, Result};
use crate::folder::Folder;
use crate::json::to_json;
use crate::model::ModelFile;
use crate::options::{Gpus, Options};

pub(crate) const FILE_NAME: &str = "settings.json";

/// The keys under which settings are stored, in folders and in checkpoints. They look like the
/// command's flags, but are part of the stored format and must never change.
pub(crate) mod keys {
    pub const ARITHMETIC: &str = "arithmetic";
    pub const BATCH_SIZE: &str = "--batch_size";
    pub const CONFIG: &str = "--config";
    pub const ENCODING: &str = "--encoding";
    pub const INIT_MODEL_PATH: &str = "--init_model_path";
    pub const KEEP_BEST: &str = "training.keep_best";
    pub const MISSING_PARAMETER: &str = "--load_missing_parameter_strategy";
    pub const OWN_DATA: &str = "--own_data";
    pub const PASSES: &str = "--num_passes";
    pub const PATIENCE: &str = "training.patience";
    pub const SEED: &str = "--seed";
    pub const TEST_DATA: &str = "--test_data";
    /// Stored inside the value of [`USE_GPU`].
    pub const TF32: &str = "--tf32";
    pub const TRAINERS: &str = "--num_gradient_servers";
    pub const TRAIN_DATA: &str = "--train_data";
    pub const USE_GPU: &str = "--use_gpu";
}

/// Settings as keys and values, in the order in which they are compared.
pub(crate) type Pairs = Vec<(String, String)>;

/// The settings that must stay the same across a job's ranks and restarts.
pub(crate) struct Settings {
    pub passes: u64,
    pub batch_size: usize,
    /// The settings that every rank must agree on. Their size does not grow with the number of
    /// files.
    pub shared: Pairs,
    /// The settings that the rank's folder stores. The data files are stored apart, as pinned
    /// inputs.
    stored: Pairs,
    /// For messages, the path of each setting that stands for a file. Paths are not compared, so
    /// files are free to move.
    paths: Pairs,
}

impl Settings {
    /// Collects the settings. `start_identity` identifies the starting model, if the job has one.
    pub fn new(options: &Options, model: &ModelFile, start_identity: Option<&str>) -> Self {
        let passes = options.passes.unwrap_or(model.spec.training.num_passes);
        let batch_size = match options.batch_size {
            Some(size) => size.get() as usize,
            None => model.spec.training.batch_size.get() as usize,
        };
        let keep_best = model.spec.training.keep_best.as_ref().map(|it| *it.get_ref());
        let patience = model.spec.training.patience.as_ref().map(|it| it.get_ref().get());
        let pairs = [
            // The model file is compared first, since it supplies the defaults of other settings.
            (keys::CONFIG, digest(&model.keys)),
            (keys::TRAINERS, options.trainers.to_string()),
            (keys::OWN_DATA, options.has_own_data.to_string()),
            (keys::SEED, options.seed.to_string()),
            (keys::PASSES, passes.to_string()),
            (keys::BATCH_SIZE, batch_size.to_string()),
            (keys::INIT_MODEL_PATH, start_identity.unwrap_or("unset").to_owned()),
            (keys::MISSING_PARAMETER, to_json(&options.missing_parameter)),
            (keys::KEEP_BEST, keep_best.map_or("unset".into(), |it| to_json(&it))),
            (keys::PATIENCE, patience.map_or("unset".into(), |it| it.to_string())),
        ];
        let mut shared = Vec::from(pairs.map(|(key, value)| (key.to_owned(), value)));
        shared.extend(options.data.settings());
        if options.gpus.is_none() {
            shared.push((keys::ARITHMETIC.to_owned(), arithmetic::name()));
        }

        // The ranks need not agree on GPUs, since hosts may have different ones.
        let mut stored = shared.clone();
        stored.push((keys::USE_GPU.to_owned(), describe_gpus(options.gpus.as_ref())));

        let mut settings = Self { passes, batch_size, shared, stored, paths: Vec::new() };
        settings.record_path(keys::CONFIG, &options.model);
        if let Some(path) = &options.init_model {
            settings.record_path(keys::INIT_MODEL_PATH, path);
        }
        settings
    }

    /// Requires every rank to have these training files. This is for a job whose ranks all read the
    /// same files.
    pub fn share_train_files(&mut self, files: &Files) {
        self.shared
            .push((keys::TRAIN_DATA.to_owned(), digest(&files.digests().collect::<Vec<_>>())));
    }

    /// Reads the settings that an earlier run stored in the rank's folder, if any.
    pub fn stored_in(folder: &Folder) -> Result<Option<Pairs>> {
        folder.read_json(FILE_NAME)
    }

    /// The number of ranks of the job that an earlier run stored in the folder, if any.
    pub fn trainers_in(folder: &Folder) -> Result<Option<NonZeroU32>> {
        let stored = Self::stored_in(folder)?.unwrap_or_default();
        Ok(stored
            .iter()
            .find(|(key, _)| key == keys::TRAINERS)
            .and_then(|(_, value)| value.parse().ok()))
    }

    fn record_path(&mut self, key: &str, path: &Path) {
        self.paths.push((key.to_owned(), path.display().to_string()));
    }

    /// Refuses a folder that belongs to another job. Returns `false` if the folder has no settings.
    pub fn check_folder(&self, folder: &Folder, allows_other_gpus: bool) -> Result<bool> {
        let Some(theirs) = Self::stored_in(folder)? else { return Ok(false) };
        let mut ours = self.stored.clone();
        ours.retain(|(key, _)| !(allows_other_gpus && key == keys::USE_GPU));
        self.compare(&ours, &theirs, format!("the job in {}", folder.path().display()))?;
        Ok(true)
    }

    /// Checks that the settings that rank 0 published equal this rank's.
    pub fn check_published(&self, theirs: &[(String, String)]) -> Result<()> {
        self.compare(&self.shared, theirs, "trainer 0's job".to_owned())
    }

    /// Binds the folder to this job.
    pub fn store(&self, folder: &Folder) -> Result<()> {
        folder.write_json(FILE_NAME, &self.stored)
    }

    /// Fails at the first setting that differs. A setting that `theirs` lacks counts as unset, so
    /// that a later release can add settings.
    fn compare(&self, ours: &Pairs, theirs: &[(String, String)], job: String) -> Result<()> {
        let theirs: HashMap<_, _> = theirs.iter().map(|(name, value)| (name, &**value)).collect();
        // A job of format 1 read Windows-1252 unasked, and can go on only if the user now names
        // that encoding. Neither such a job nor one on GPUs names its arithmetic.
        let is_compared = |name: &String| {
            ![keys::ENCODING, keys::ARITHMETIC].contains(&name.as_str())
                || theirs.contains_key(name)
        };
        let theirs = |name| theirs.get(name).copied().unwrap_or("unset");
        let Some((name, value)) =
            ours.iter().find(|(name, value)| is_compared(name) && theirs(name) != value)
        else {
            return Ok(());
        };
        if name == keys::ARITHMETIC {
            return Err(Error::OtherArithmetic {
                job,
                theirs: theirs(name).to_owned(),
                ours: value.clone(),
            });
        }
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

fn describe_gpus(gpus: Option<&Gpus>) -> String {
    match gpus {
        Some(Gpus { ids, uses_tf32 }) => {
            format!("1 with {} GPU(s) and {}={}", ids.len(), keys::TF32, u8::from(*uses_tf32))
        }
        None => "0".to_owned(),
    }
}

fn digest(content: &impl serde::Serialize) -> String {
    format!("with digest {:.32}", blake3::hash(to_json(content).as_bytes()).to_hex())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_rounds_otherwise_is_refused_unless_the_job_names_no_arithmetic() {
        let arithmetic = |name: &str| vec![(keys::ARITHMETIC.to_owned(), name.to_owned())];
        let shared = arithmetic("no fused multiply-add");
        let ours =
            Settings { passes: 1, batch_size: 1, shared, stored: Vec::new(), paths: Vec::new() };
        let refusal = ours.check_published(&arithmetic("fused multiply-add")).unwrap_err();
        assert!(matches!(refusal, Error::OtherArithmetic { .. }), "{refusal}");
        ours.check_published(&[]).unwrap();
    }
}
