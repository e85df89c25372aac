//! Writes a model file from a job's checkpoints or from a saved model, with no running job.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use outrigger_pserver::Checkpoint;
use serde::Serialize;

use super::output::Output;
use super::sources::{Checkpoints, Source};
use super::{SavedModel, native, paddle};
use crate::error::{Location, Result};
use crate::folder;
use crate::model::{Description, Graph};

/// The kinds of file that an [`Export`] writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// As training saves it, byte for byte.
    Safetensors,
    /// The tar of PaddlePaddle's `to_tar`. It holds no hashed tables.
    Paddle,
}

/// Weights that have been found intact, ready to be written.
pub struct Export(Origin);

enum Origin {
    Job { checkpoint: Checkpoint, description: Description, graph: Graph },
    File(SavedModel),
}

/// What an [`Export`] wrote.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Exported {
    /// The file's format.
    pub format: Format,
    /// Its size.
    pub bytes: u64,
    /// The steps that had changed the weights. Only checkpoints know.
    pub steps: Option<u64>,
    /// Whether those were all of the job's.
    pub finished: Option<bool>,
}

impl Export {
    /// Takes the newest step that all shards hold intact in these directories. The job may be running.
    pub fn from_checkpoints(directories: &[PathBuf]) -> Result<Self> {
        let checkpoint = Checkpoint::newest_in(directories)?;
        let (job, place) = (checkpoint.job(), &directories[0]);
        let foreign = || {
            Location::file(place).refuse(
                "its job does not describe its tables; only those of outrigger train can be exported",
            )
        };
        if job.description.is_empty() {
            return Err(foreign());
        }
        if checkpoint.updates() == 0 && !checkpoint.is_finished() {
            return Err(Location::file(place).refuse(
                "its newest checkpoint has no training yet, and may hold only part of a starting model; \
                 wait for a later one, or use what the job started from",
            ));
        }
        let description = Description::parse(&job.description, place)?;
        let graph = description.graph(place)?;
        let described = graph.parameters.iter().map(|parameter| &parameter.table);
        let essence =
            |table: &outrigger_pserver::Table| (table.name.clone(), table.shape, table.init);
        if job.seed != description.seed
            || !described.map(essence).eq(job.tables.iter().map(essence))
        {
            return Err(foreign());
        }
        Ok(Self(Origin::Job { checkpoint, description, graph }))
    }

    /// Takes a model that training saved, or its folder.
    pub fn from_model(path: &Path) -> Result<Self> {
        SavedModel::open(path).map(|model| Self(Origin::File(model)))
    }

    /// The file appears whole or not at all, and replaces any that is there. Setting `stop` makes
    /// the call fail soon.
    pub fn write(&self, path: &Path, format: Format, stop: &AtomicBool) -> Result<Exported> {
        let (description, graph, checkpoint) = match &self.0 {
            Origin::Job { checkpoint, description, graph } => {
                (description, graph, Some(checkpoint))
            }
            Origin::File(model) => (model.description(), model.graph(), None),
        };
        if format == Format::Paddle {
            paddle::check_writable(&graph.parameters, path)?;
            graph.warn_of_paddle_differences();
            if description.encoding.scales_numbers() {
                tracing::warn!(
                    "the tar cannot hold how the numeric columns are scaled; feed Paddle numbers \
                     scaled by the `moments` in model.safetensors, or train with --scaling none"
                );
            }
        }
        let bytes = folder::replace(path, |file| {
            let output = Output { file, path, stop };
            let source: &mut dyn Source = match &self.0 {
                Origin::Job { checkpoint, .. } => &mut Checkpoints { checkpoint, output },
                Origin::File(model) => &mut model.tables(),
            };
            let (parameters, seed) = (&graph.parameters, description.seed);
            match format {
                Format::Safetensors => {
                    native::write(source, parameters, seed, description, &output)
                }
                Format::Paddle => paddle::write(source, parameters, seed, &output),
            }
        })?;
        let steps = checkpoint.map(Checkpoint::updates);
        Ok(Exported { format, bytes, steps, finished: checkpoint.map(Checkpoint::is_finished) })
    }
}
