//! Writes a model file from a job's checkpoints or from a saved model, with no running job.
//! A Python job stores no model, so only its tables are written.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use outrigger_pserver::Checkpoint;
use serde::Serialize;

use super::native::{Contents, TablesDescription};
use super::output::OutputFile;
use super::sources::{CheckpointSource, WeightSource};
use super::{SavedModel, best_model, native, onnx, paddle};
use crate::best_pass::BestPass;
use crate::error::{Location, Result};
use crate::folder;
use crate::model::{Description, Graph, Parameter};
use crate::option_names::{PASS, SCALING};

/// The kinds of file that an [`Export`] writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ExportFormat {
    /// The file that training saves, byte for byte.
    Safetensors,
    /// The tar of PaddlePaddle's `to_tar`. It holds no hashed tables.
    Paddle,
    /// A graph for ONNX Runtime, which scales numbers and looks keys up itself.
    Onnx,
}

/// Which weights an [`Export`] takes from a job's checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportPass {
    /// Those of the pass that `keep_best` has chosen so far.
    Best,
    /// Those of the newest step, which may be in the middle of a pass.
    Last,
}

/// The weights that the checkpoints also hold, and that an [`Export`] did not take.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(tag = "pass", rename_all = "lowercase")]
pub enum OtherPass {
    /// The best pass, which is before the newest step.
    Best {
        /// The pass's number, from 1.
        best_pass: u64,
        /// The pass's last step.
        steps: u64,
    },
    /// The newest step, which is after the best pass.
    Last {
        /// The step's number.
        steps: u64,
    },
}

/// A model that was opened from checkpoints or from a saved file, and can be written in any
/// [`ExportFormat`].
pub struct Export(ExportSource);

/// Where an [`Export`] takes its weights from.
enum ExportSource {
    Job {
        checkpoint: Checkpoint,
        description: Box<Description>,
        graph: Graph,
        /// The job's best pass, whose weights may be those of the checkpoint.
        best: Option<BestPass>,
    },
    /// The stored model of a `best` pass that lies before the checkpoint's step.
    EarlierPass {
        checkpoint: Checkpoint,
        graph: Graph,
        best: BestPass,
    },
    File(SavedModel),
    /// The checkpoints of a job that describes no model.
    Tables(Checkpoint),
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
    /// The number of the job's best pass, if the file has that pass's weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_pass: Option<u64>,
    /// What the other [`ExportPass`] gives, if that differs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub other: Option<OtherPass>,
}

impl Export {
    /// Takes the newest step that all shards hold intact in these directories. The job may be running.
    /// Without a `pass`, this takes the best pass if that checkpoint has one, and otherwise the last.
    pub fn from_checkpoints(directories: &[PathBuf], pass: Option<ExportPass>) -> Result<Self> {
        let checkpoint = Checkpoint::newest_in(directories)?;
        let (job, location) = (checkpoint.job(), &directories[0]);
        if checkpoint.updates() == 0 && !checkpoint.is_finished() {
            return Err(Location::file(location).refuse(
                "its newest checkpoint has no training yet, and may hold only part of a starting model; \
                 wait for a later one, or use what the job started from",
            ));
        }
        let best = best_model::best_pass(job, checkpoint.state(0))?;
        if best.is_none() {
            let reason = match best_model::is_in(job) {
                true => "its newest checkpoint is from before any pass was chosen as the best",
                false => "the job has no `keep_best`, and so no best pass",
            };
            if pass == Some(ExportPass::Best) {
                return Err(Location::file(location)
                    .refuse(format!("{reason}; leave out {PASS} to export its newest step")));
            } else if pass.is_none() && best_model::is_in(job) {
                tracing::warn!("{}: {reason}; exporting its newest step", Location::file(location));
            }
        }
        if !Description::is_in(job) {
            return Ok(Self(ExportSource::Tables(checkpoint)));
        }
        let (description, graph) = super::followed::model_of(job, location)?;
        if pass != Some(ExportPass::Last)
            && let Some(best) = best.clone().filter(|best| best.is_before(checkpoint.updates()))
        {
            return Ok(Self(ExportSource::EarlierPass { checkpoint, graph, best }));
        }
        Ok(Self(ExportSource::Job { checkpoint, description: description.into(), graph, best }))
    }

    /// Takes a model that training saved, or its folder.
    pub fn from_model(path: &Path) -> Result<Self> {
        SavedModel::open(path).map(|model| Self(ExportSource::File(model)))
    }

    /// Writes the model to `path`. The file appears whole or not at all, and replaces any that is
    /// there. Setting `stop` makes the call fail soon.
    pub fn write(&self, path: &Path, format: ExportFormat, stop: &AtomicBool) -> Result<Exported> {
        let bytes = folder::replace(path, |file| {
            let output = OutputFile { file, path, stop };
            match &self.0 {
                ExportSource::Job { checkpoint, description, graph, .. } => {
                    let order = Contents::Model.key_order();
                    let mut source = CheckpointSource { checkpoint, order, output };
                    write_model(&mut source, description, graph, format, &output)
                }
                ExportSource::EarlierPass { checkpoint, graph, best } => {
                    let model = best_model::open(checkpoint, graph, best.file_bytes, output)?;
                    convert(&model, format, &output)
                }
                ExportSource::File(model) => convert(model, format, &output),
                ExportSource::Tables(checkpoint) => write_tables(checkpoint, format, output),
            }
        })?;
        Ok(self.describe(format, bytes))
    }

    /// Says which weights a file of this export has.
    fn describe(&self, format: ExportFormat, bytes: u64) -> Exported {
        let file =
            Exported { format, bytes, steps: None, finished: None, best_pass: None, other: None };
        let (checkpoint, best) = match &self.0 {
            ExportSource::File(_) => return file,
            ExportSource::Tables(checkpoint) => (checkpoint, None),
            ExportSource::Job { checkpoint, best, .. } => (checkpoint, best.as_ref()),
            ExportSource::EarlierPass { checkpoint, best, .. } => (checkpoint, Some(best)),
        };
        let newest = checkpoint.updates();
        let (steps, best_pass, other) = match best {
            None => (newest, None, None),
            Some(best) if !best.is_before(newest) => (newest, Some(best.pass), None),
            Some(best) if matches!(self.0, ExportSource::EarlierPass { .. }) => {
                (best.step, Some(best.pass), Some(OtherPass::Last { steps: newest }))
            }
            Some(best) => {
                (newest, None, Some(OtherPass::Best { best_pass: best.pass, steps: best.step }))
            }
        };
        Exported {
            steps: Some(steps),
            finished: Some(checkpoint.is_finished()),
            best_pass,
            other,
            ..file
        }
    }
}

fn convert(model: &SavedModel, format: ExportFormat, output: &OutputFile<'_>) -> Result<u64> {
    write_model(&mut model.tables(), model.description(), model.graph(), format, output)
}

fn write_model(
    source: &mut dyn WeightSource,
    description: &Description,
    graph: &Graph,
    format: ExportFormat,
    output: &OutputFile<'_>,
) -> Result<u64> {
    let (parameters, seed) = (&graph.parameters, description.seed);
    match format {
        ExportFormat::Safetensors => {
            native::write(source, parameters, seed, Contents::Model, description, output)
        }
        ExportFormat::Paddle => {
            paddle::check_writable(parameters, output.path)?;
            graph.warn_of_paddle_differences();
            if description.encoding.scales_numbers() {
                tracing::warn!(
                    "the tar cannot hold how the numeric columns are scaled; feed Paddle numbers \
                     scaled by the `moments` in model.safetensors, or train with {SCALING} none"
                );
            }
            paddle::write(source, parameters, seed, output)
        }
        ExportFormat::Onnx => onnx::write(source, description, graph, output),
    }
}

fn write_tables(
    checkpoint: &Checkpoint,
    format: ExportFormat,
    output: OutputFile<'_>,
) -> Result<u64> {
    let need = match format {
        ExportFormat::Safetensors => None,
        ExportFormat::Paddle => Some("Paddle's tar needs the layers' shapes"),
        ExportFormat::Onnx => Some("ONNX needs the layers"),
    };
    if let Some(need) = need {
        return Err(Location::file(output.path).refuse(format!(
            "{need}, which a Python job does not store; export its tables as safetensors"
        )));
    }
    let (job, contents) = (checkpoint.job(), Contents::Tables);
    let parameters: Vec<_> = job.tables.iter().cloned().map(Parameter::from_table).collect();
    let mut source = CheckpointSource { checkpoint, order: contents.key_order(), output };
    let description = TablesDescription { contents, seed: job.seed };
    native::write(&mut source, &parameters, job.seed, contents, &description, &output)
}
