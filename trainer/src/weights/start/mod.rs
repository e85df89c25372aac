//! Opens the model that a new job starts from. The format is recognized by content, not by name.

mod earlier;
mod load_plan;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use outrigger_pserver::{Init, Initializer};

use self::earlier::EarlierJob;
pub use self::load_plan::LoadPlan;
use self::load_plan::PlannedLoad;
use super::input::InputFile;
use super::native::Safetensors;
use super::paddle::PaddleFiles;
use super::tensor::{StoredParameter, fixed_shape};
use super::{holds_checkpoints, model_in};
use crate::error::{Location, OneLine, Result, listed, quoted};
use crate::model::{Description, Graph, InputGrowth, Parameter};
use crate::option_names::{LOAD_MISSING_PARAMETER_STRATEGY, SCALING};

/// What becomes of a parameter that the starting model lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MissingParameter {
    /// The job is refused.
    #[default]
    Fail,
    /// The parameter gets the initial values that the model file specifies.
    Rand,
    /// The parameter starts at zero.
    Zero,
}

/// A model that a new job takes its initial weights from: a safetensors file, Paddle's files or an
/// earlier job's checkpoints.
pub struct StartingModel {
    path: PathBuf,
    content: StartingFiles,
    identity: String,
    description: Option<Description>,
}

/// The graph of a starting model that this trainer saved, and how the new model has grown from it.
pub(super) struct EarlierModel {
    graph: Graph,
    growth: InputGrowth,
    /// The new job's seed, which initializes the new columns.
    seed: u64,
}

/// The opened files of a starting model, by format.
enum StartingFiles {
    Safetensors(Safetensors),
    Paddle(PaddleFiles),
    Job(Box<EarlierJob>),
}

impl StartingModel {
    /// Opens the model, and verifies its checksum if it has one. An earlier job's rows are verified
    /// later, by the rank that sends them.
    pub fn open(path: &Path) -> Result<Self> {
        if holds_checkpoints(path)? {
            let mut job = Box::new(EarlierJob::open(path)?);
            let (identity, description) =
                (format!("at {}", job.checkpoints.id()), job.description.take());
            return Ok(Self {
                path: path.to_owned(),
                content: StartingFiles::Job(job),
                identity,
                description,
            });
        }
        let (model_in_folder, mut digest) = (model_in(path)?, blake3::Hasher::new());
        let path = if let Some(model) = &model_in_folder {
            let location = Location::file(path);
            tracing::info!(
                "{location} holds no checkpoints, so only its model's weights carry over"
            );
            model
        } else {
            path
        };
        let content = if path.is_dir() {
            StartingFiles::Paddle(PaddleFiles::open_folder(path, &mut digest)?)
        } else {
            match InputFile::open(path)? {
                input if Safetensors::recognizes(&input) => {
                    let observe = |bytes: &[u8]| {
                        digest.update(bytes);
                    };
                    StartingFiles::Safetensors(Safetensors::open(input, observe)?)
                }
                input => StartingFiles::Paddle(PaddleFiles::open_tar(input, &mut digest)?),
            }
        };
        let json = match &content {
            StartingFiles::Safetensors(file) => file.description(),
            _ => None,
        };
        let description = json.map(|json| Description::parse(json.as_bytes(), path)).transpose()?;
        let identity = format!("with digest {:.16}", digest.finalize().to_hex());
        Ok(Self { path: path.to_owned(), content, identity, description })
    }

    /// Returns text that tells this model from any other: a file's digest after decompression, or a
    /// job's run and step.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// Returns the model's description. Only a model that this trainer saved has one.
    pub fn description(&self) -> Option<&Description> {
        self.description.as_ref()
    }

    /// Plans how to load the model into `graph`. Checks every name and shape, and also the wiring
    /// if the model has a description.
    pub fn plan(
        self,
        graph: &Graph,
        description: &Description,
        missing: MissingParameter,
    ) -> Result<LoadPlan> {
        let (is_from_paddle, encoding) =
            (matches!(self.content, StartingFiles::Paddle(_)), &description.encoding);
        // A job of format 1 has not put its columns in the order of the model that it continues.
        let earlier = match self.description.as_ref().filter(|_| description.format > 1) {
            Some(saved) => {
                let saved_graph = saved.graph(&self.path)?;
                let growth =
                    InputGrowth::between((&saved_graph, &saved.encoding), (graph, encoding));
                let growth =
                    growth.map_err(|problem| Location::file(&self.path).refuse(problem))?;
                Some(EarlierModel { graph: saved_graph, growth, seed: description.seed })
            }
            None => None,
        };
        let load_plan = self.plan_for(&graph.parameters, earlier.as_ref(), missing)?;
        if is_from_paddle {
            graph.warn_of_paddle_differences();
        }
        if is_from_paddle && encoding.scales_numbers() {
            tracing::warn!(
                "the numbers are scaled, and Paddle's weights expect them as its reader gave them; \
                 give them that way, with {SCALING} none"
            );
        }
        Ok(load_plan)
    }

    /// Matches each of `parameters` with the starting model's tensors, and plans the loads.
    pub(super) fn plan_for(
        mut self,
        parameters: &[Parameter],
        earlier: Option<&EarlierModel>,
        missing: MissingParameter,
    ) -> Result<LoadPlan> {
        let (mut loads, mut used) = (Vec::new(), BTreeSet::new());
        for (table, parameter) in parameters.iter().enumerate() {
            let name = &parameter.table.name;
            if let Some(&is_zero) = earlier.and_then(|earlier| earlier.growth.added.get(name)) {
                if is_zero {
                    loads.push(PlannedLoad { table, parameter, stored: None, mapping: None });
                }
                continue;
            }
            let grown_matrix =
                earlier.and_then(|earlier| Some((earlier, earlier.growth.matrices.get(name)?)));
            let stored_parameter = grown_matrix
                .and_then(|(earlier, _)| earlier.graph.parameter(name))
                .unwrap_or(parameter);
            let stored = match &mut self.content {
                StartingFiles::Safetensors(file) => file.find(stored_parameter)?,
                StartingFiles::Paddle(files) => files.find(parameter)?,
                StartingFiles::Job(job) => {
                    if job.has_table(parameter, grown_matrix.map(|(_, map)| map), &self.path)? {
                        used.insert(name.clone());
                        continue;
                    }
                    None
                }
            };
            if let Some(StoredParameter { values, keys, .. }) = &stored {
                used.extend(keys.iter().chain([values]).map(|tensor| tensor.name.clone()));
            }
            if stored.is_some() || self.needs_zeros(parameter, missing)? {
                let mapping = grown_matrix.map(|(earlier, map)| {
                    (map.clone(), Initializer::new(earlier.seed, &parameter.table))
                });
                loads.push(PlannedLoad { table, parameter, stored, mapping });
            }
        }
        let unused: Vec<_> =
            self.content.names().iter().filter(|name| !used.contains(*name)).map(quoted).collect();
        if !unused.is_empty() {
            let location = Location::file(&self.path);
            tracing::warn!("{location}: the model has no use for {}", OneLine(listed(unused)));
        }
        let checkpoints = match self.content {
            StartingFiles::Job(job) => Some(job.checkpoints),
            _ => None,
        };
        Ok(LoadPlan::new(checkpoints, loads))
    }

    /// Handles a parameter that the starting model lacks. Returns whether zeros must be loaded for
    /// it.
    fn needs_zeros(&self, parameter: &Parameter, missing: MissingParameter) -> Result<bool> {
        let (location, name) = (Location::file(&self.path), &parameter.table.name);
        let is_zero_anyway = parameter.table.init == Init::Constant(0.0);
        match missing {
            MissingParameter::Fail => {
                let (expected_names, remedy) = match self.content {
                    StartingFiles::Safetensors(_) => {
                        (&vec![Safetensors::name_of(parameter)], "name")
                    }
                    StartingFiles::Job(_) => (&vec![name.clone()], "name"),
                    StartingFiles::Paddle(_) => (&parameter.paddle_names, "`paddle_names`"),
                };
                Err(location.refuse(format!(
                    "it has no {} for the model's \"{name}\", only {}; set that layer's {remedy}, \
                     or pass {LOAD_MISSING_PARAMETER_STRATEGY} rand or zero",
                    expected_names.iter().map(quoted).collect::<Vec<_>>().join(" or "),
                    listed(self.content.names().iter().map(quoted))
                )))
            }
            MissingParameter::Rand => {
                tracing::warn!("{location} lacks \"{name}\", which starts as the model file says");
                Ok(false)
            }
            MissingParameter::Zero if is_zero_anyway || fixed_shape(parameter).is_some() => {
                tracing::warn!("{location} lacks \"{name}\", which starts at zero");
                Ok(!is_zero_anyway)
            }
            MissingParameter::Zero => Err(location.refuse(format!(
                "it lacks \"{name}\", and a hashed table has no rows to set to zero; \
                 give that layer init = \"zeros\""
            ))),
        }
    }
}

impl StartingFiles {
    fn names(&self) -> Vec<String> {
        match self {
            Self::Safetensors(file) => file.names(),
            Self::Paddle(files) => files.names(),
            Self::Job(job) => job.names(),
        }
    }
}
