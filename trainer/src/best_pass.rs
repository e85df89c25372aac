//! Chooses the pass with the best test metric, and keeps that pass's model until the job ends.
//!
//! The choice is part of rank 0's state, which the shards store in every checkpoint. A restarted job
//! repeats the passes since then with the same weights, and so makes the same choice.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Location, Result};
use crate::folder::{self, Folder};
use crate::metrics::Metrics;
use crate::model::Loss;
use crate::options::Options;
use crate::weights;

/// The best model so far, in rank 0's folder and under the job's prefix in an object store.
const FILE_NAME: &str = "best.safetensors";
const COPY_BUFFER_BYTES: usize = 8 << 20;

/// The test metric by which passes are compared.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Criterion {
    Auc,
    LogLoss,
    Accuracy,
    MeanSquaredError,
}

/// The best pass so far.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BestPass {
    pub pass: u64,
    pub metrics: Metrics,
    /// The BLAKE3 hash of that pass's model file.
    digest: String,
}

impl Criterion {
    /// Whether a model with this loss and this many classes has the metric.
    pub fn applies_to(self, loss: Loss, classes: usize) -> bool {
        match self {
            Self::MeanSquaredError => loss == Loss::SquaredError,
            Self::Auc => loss == Loss::Logistic || (loss == Loss::Softmax && classes == 2),
            Self::LogLoss | Self::Accuracy => loss != Loss::SquaredError,
        }
    }

    /// The metric, negated if lower is better. `None` if it is undefined.
    pub fn merit(self, metrics: &Metrics) -> Option<f64> {
        let merit = match self {
            Self::Auc => metrics.auc?,
            Self::LogLoss => -metrics.log_loss?,
            Self::Accuracy => metrics.accuracy?,
            Self::MeanSquaredError => -metrics.mean_squared_error?,
        };
        merit.is_finite().then_some(merit)
    }

    /// Whether `metrics` beat those of the `best` pass. Of two equal passes, the earlier one wins.
    pub fn improves(self, metrics: &Metrics, best: Option<&BestPass>) -> bool {
        self.merit(metrics) > best.and_then(|best| self.merit(&best.metrics))
    }
}

impl BestPass {
    /// Where rank 0 saves the best model so far.
    pub fn path(folder: &Folder) -> PathBuf {
        folder.path().join(FILE_NAME)
    }

    /// Records the model that has just been saved at [`Self::path`], and uploads it if the job has a store.
    pub fn record(pass: u64, metrics: Metrics, folder: &Folder, options: &Options) -> Result<Self> {
        let path = &Self::path(folder);
        let digest = File::open(path).and_then(|file| digest_of(&file));
        let digest = digest.map_err(Error::storage(path))?;
        if let Some(store) = &options.object_store {
            weights::upload_model(path, store)?;
        }
        Ok(Self { pass, metrics, digest })
    }

    /// Makes this pass's model the job's model. It comes from the folder, or else from the store.
    pub fn publish(&self, folder: &Folder, options: &Options) -> Result<()> {
        let (kept, target) = (&Self::path(folder), &options.model_path());
        let lost = || Error::LostBestModel { path: kept.clone(), pass: self.pass };
        let copy_with = |fill: &dyn Fn(&File) -> Result<()>| {
            folder::replace(target, |draft| {
                fill(draft)?;
                let digest = digest_of(draft).map_err(Error::storage(target))?;
                if digest == self.digest { Ok(()) } else { Err(lost()) }
            })
        };
        let copied = copy_with(&|mut draft| {
            let mut file = File::open(kept).map_err(|_| lost())?;
            io::copy(&mut file, &mut draft).map(drop).map_err(Error::storage(target))
        });
        match (copied, &options.object_store) {
            (Err(Error::LostBestModel { .. }), Some(store)) => {
                let url = &Path::new(&store.url).join(FILE_NAME);
                tracing::warn!(
                    "{} is gone or damaged; using the stored copy",
                    Location::file(kept)
                );
                copy_with(&|draft| download(url, draft, target))
            }
            (copied, _) => copied,
        }
    }
}

fn digest_of(mut file: &File) -> io::Result<String> {
    file.rewind()?;
    Ok(blake3::Hasher::new().update_reader(file)?.finalize().to_string())
}

/// Writes the object at `url` into `draft`, which is to become `target`.
fn download(url: &Path, mut draft: &File, target: &Path) -> Result<()> {
    let (object, mut buffer) = (weights::open_object(url)?, vec![0; COPY_BUFFER_BYTES]);
    let mut offset = 0;
    while let len @ 1.. =
        object.read_at(&mut buffer, offset).map_err(weights::store_error("read", url))?
    {
        draft.write_all(&buffer[..len]).map_err(Error::storage(target))?;
        offset += len as u64;
    }
    Ok(())
}
