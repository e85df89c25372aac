//! Everything besides the weights that is needed to score a record. Checkpoints and saved models
//! store this description.

use std::path::Path;

use outrigger_pserver::Job;
use serde::{Deserialize, Serialize};

use super::{Graph, ModelFile};
use crate::data::{DataSpec, Encoding};
use crate::error::{Error, Location, Result};

/// The current format. Format 1 lacks the columns' types, and the fields' statistics from training.
const FORMAT: u32 = 2;

/// A model's architecture, seed and data encoding, as checkpoints and saved models store them.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Description {
    pub format: u32,
    pub seed: u64,
    /// The model file's keys.
    pub model: serde_json::Value,
    pub encoding: Encoding,
}

impl Description {
    pub fn new(seed: u64, model: &ModelFile, encoding: Encoding) -> Self {
        Self { format: FORMAT, seed, model: model.keys.clone(), encoding }
    }

    /// Whether the job stores a description. A Python job does not, and another program that uses the
    /// client directly may store anything in its place.
    pub fn is_in(job: &Job) -> bool {
        job.description.starts_with(b"{")
    }

    /// Parses and checks a stored description. `file` is where the JSON was found, for errors.
    pub fn parse(json: &[u8], file: &Path) -> Result<Self> {
        /// The one key that the descriptions of all formats have.
        #[derive(Deserialize)]
        struct Versioned {
            format: u64,
        }

        if let Ok(Versioned { format }) = serde_json::from_slice(json)
            && format > FORMAT.into()
        {
            return Err(Location::file(file).refuse(format!(
                "the model is in format {format}, and this outrigger reads up to {FORMAT}; use a newer one"
            )));
        }
        let description: Self =
            serde_json::from_slice(json).map_err(|cause| unusable(file, cause))?;
        description.encoding.check().map_err(|cause| unusable(file, cause))?;
        Ok(description)
    }

    /// Returns the model file's `[data]` table, or the default if the table cannot be read.
    /// [`graph`](Self::graph) refuses such a table.
    pub fn data_spec(&self) -> DataSpec {
        DataSpec::deserialize(&self.model["data"]).unwrap_or_default()
    }

    /// Builds the graph that this describes. `file` is where the description was found, for errors.
    pub fn graph(&self, file: &Path) -> Result<Graph> {
        let text = toml::to_string(&self.model).map_err(|cause| unusable(file, cause))?;
        let graph = ModelFile::parse(file, text)
            .and_then(|model| Graph::new(&model, &self.encoding.layout()));
        // Drop the line number: the user has never seen the text that was generated above.
        graph.map_err(|error| match error {
            Error::Input { problem, .. } => unusable(file, problem),
            other => other,
        })
    }
}

fn unusable(file: &Path, cause: impl std::fmt::Display) -> Error {
    Location::file(file).refuse(format!(
        "the model's description cannot be used ({cause}); check that outrigger's trainer wrote it"
    ))
}
