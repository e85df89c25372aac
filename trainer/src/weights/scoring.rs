//! What scoring needs of a model, which comes from a file or from a running job.

use std::path::Path;

use super::followed::JobModel;
use super::tables::FoundRows;
use super::{SavedModel, holds_checkpoints, model_in, remote};
use crate::error::Result;
use crate::model::{Description, Graph};

/// A model whose weights do not change.
pub(crate) enum ScoringModel {
    Saved(Box<SavedModel>),
    Job(JobModel),
}

/// Finds rows by key. A table is named by its index among the parameters.
pub(crate) trait RowLookup {
    /// Whether the table is sparse, and has no declared number of rows.
    fn is_hashed(&self, table: usize) -> bool;

    /// The number of rows that a hashed table stores.
    fn row_count(&self, table: usize) -> u64;

    /// Looks the same keys up in some sparse tables. `found` has an entry for each parameter.
    fn look_up(
        &self,
        tables: &mut dyn Iterator<Item = usize>,
        keys: &[u64],
        found: &mut [FoundRows],
    ) -> Result<()>;
}

/// What a path or URL offers for scoring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelLocation {
    /// A file, or a folder with a model file and no checkpoints. It may also be a mistake.
    File,
    /// A folder with both a model file and a job's checkpoints.
    FileAndJob,
    /// A folder without a model file. A job may have checkpoints there, now or later.
    Job,
}

impl ModelLocation {
    /// Looks at what `path` holds now.
    pub fn of(path: &Path) -> Result<Self> {
        if model_in(path)?.is_some() {
            return Ok(if holds_checkpoints(path)? { Self::FileAndJob } else { Self::File });
        }
        // In an object store, every name that is not an object's is a folder.
        let is_folder = match outrigger_disk::is_url(path) {
            true => {
                path.extension().is_none_or(|extension| extension != "safetensors")
                    && remote::open(path).is_err()
            }
            false => path.is_dir(),
        };
        Ok(if is_folder { Self::Job } else { Self::File })
    }
}

impl ScoringModel {
    pub fn description(&self) -> &Description {
        match self {
            Self::Saved(model) => model.description(),
            Self::Job(model) => &model.description,
        }
    }

    pub fn graph(&self) -> &Graph {
        match self {
            Self::Saved(model) => model.graph(),
            Self::Job(model) => &model.graph,
        }
    }

    pub fn tables(&self) -> &dyn RowLookup {
        match self {
            Self::Saved(model) => model.tables(),
            Self::Job(model) => model,
        }
    }

    /// Whether rows are read from the model's own file as they are needed.
    pub fn has_table_on_disk(&self) -> bool {
        matches!(self, Self::Saved(model) if model.has_table_on_disk())
    }
}
