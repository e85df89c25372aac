//! Writes a model file from a job's checkpoints or from a saved model, with no running job.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use outrigger_pserver::Checkpoint;
use serde::Serialize;

use super::output::OutputFile;
use super::sources::{CheckpointSource, WeightSource};
use super::{SavedModel, native, paddle};
use crate::error::{Location, Result};
use crate::folder;
use crate::model::{Description, Graph};
use crate::option_names::SCALING;

/// The kinds of file that an [`Export`] writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ExportFormat {
    /// The file that training saves, byte for byte.
    Safetensors,
    /// The tar of PaddlePaddle's `to_tar`. It holds no hashed tables.
    Paddle,
}

/// A model that was opened from checkpoints or from a saved file, and can be written in any
/// [`ExportFormat`].
pub struct Export(ExportSource);

/// Where an [`Export`] takes its weights from.
enum ExportSource {
    Job { checkpoint: Checkpoint, description: Description, graph: Graph },
    File(SavedModel),
}

/// What an [`Export`] wrote.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Exported {
    /// The file's format.
    pub format: ExportFormat,
    /// The file's size in bytes.
    pub bytes: u64,
    /// The number of steps that had changed the weights. Only an export from checkpoints has it.
    pub steps: Option<u64>,
    /// Whether the job had finished. Only an export from checkpoints has it.
    pub finished: Option<bool>,
}

impl Export {
    /// Takes the newest step that all shards hold intact in these directories. The job may be running.
    pub fn from_checkpoints(directories: &[PathBuf]) -> Result<Self> {
        let checkpoint = Checkpoint::newest_in(directories)?;
        let (job, location) = (checkpoint.job(), &directories[0]);
        let not_our_job = || {
            Location::file(location).refuse(
                "its job does not describe its tables; only those of outrigger train can be exported",
            )
        };
        if job.description.is_empty() {
            return Err(not_our_job());
        }
        if checkpoint.updates() == 0 && !checkpoint.is_finished() {
            return Err(Location::file(location).refuse(
                "its newest checkpoint has no training yet, and may hold only part of a starting model; \
                 wait for a later one, or use what the job started from",
            ));
        }
        let description = Description::parse(&job.description, location)?;
        let graph = description.graph(location)?;
        let described = graph.parameters.iter().map(|parameter| &parameter.table);
        let identity =
            |table: &outrigger_pserver::Table| (table.name.clone(), table.shape, table.init);
        if job.seed != description.seed
            || !described.map(identity).eq(job.tables.iter().map(identity))
        {
            return Err(not_our_job());
        }
        Ok(Self(ExportSource::Job { checkpoint, description, graph }))
    }

    /// Takes a model that training saved, or its folder.
    pub fn from_model(path: &Path) -> Result<Self> {
        SavedModel::open(path).map(|model| Self(ExportSource::File(model)))
    }

    /// Writes the model to `path`. The file appears whole or not at all, and replaces any that is
    /// there. Setting `stop` makes the call fail soon.
    pub fn write(&self, path: &Path, format: ExportFormat, stop: &AtomicBool) -> Result<Exported> {
        let (description, graph, checkpoint) = match &self.0 {
            ExportSource::Job { checkpoint, description, graph } => {
                (description, graph, Some(checkpoint))
            }
            ExportSource::File(model) => (model.description(), model.graph(), None),
        };
        if format == ExportFormat::Paddle {
            paddle::check_writable(&graph.parameters, path)?;
            graph.warn_of_paddle_differences();
            if description.encoding.scales_numbers() {
                tracing::warn!(
                    "the tar cannot hold how the numeric columns are scaled; feed Paddle numbers \
                     scaled by the `moments` in model.safetensors, or train with {SCALING} none"
                );
            }
        }
        let bytes = folder::replace(path, |file| {
            let output = OutputFile { file, path, stop };
            let source: &mut dyn WeightSource = match &self.0 {
                ExportSource::Job { checkpoint, .. } => {
                    &mut CheckpointSource { checkpoint, output }
                }
                ExportSource::File(model) => &mut model.tables(),
            };
            let (parameters, seed) = (&graph.parameters, description.seed);
            match format {
                ExportFormat::Safetensors => {
                    native::write(source, parameters, seed, description, &output)
                }
                ExportFormat::Paddle => paddle::write(source, parameters, seed, &output),
            }
        })?;
        let steps = checkpoint.map(Checkpoint::updates);
        Ok(Exported { format, bytes, steps, finished: checkpoint.map(Checkpoint::is_finished) })
    }
}
