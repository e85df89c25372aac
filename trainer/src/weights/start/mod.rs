//! A model that a new job starts from. Its content says what format it has.

mod earlier;
mod import;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use outrigger_pserver::{Init, Initializer, WarmStart};

use self::earlier::EarlierJob;
pub use self::import::Import;
use self::import::Planned;
use super::MODEL_NAME;
use super::native::Safetensors;
use super::paddle::PaddleFiles;
use super::stream::Stream;
use super::tensor::{Stored, whole_shape};
use crate::error::{Location, OneLine, Result, listed, quoted};
use crate::model::{Description, Graph, Growth, Parameter};

/// What becomes of a parameter that the starting model lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MissingParameter {
    /// The job is refused.
    #[default]
    Fail,
    /// It gets the first values that the model file gives it.
    Rand,
    /// It starts at zero.
    Zero,
}

pub struct Start {
    path: PathBuf,
    content: Content,
    identity: String,
    description: Option<Description>,
}

/// A starting model of ours, and how the new model has grown from it.
pub(super) struct EarlierModel {
    graph: Graph,
    growth: Growth,
    /// The new job's.
    seed: u64,
}

enum Content {
    Safetensors(Safetensors),
    Paddle(PaddleFiles),
    Job(Box<EarlierJob>),
}

impl Start {
    /// Checks whatever checksum it has. A job's rows are checked later, by the rank that sends them.
    pub fn open(path: &Path) -> Result<Self> {
        if WarmStart::is_in(path) {
            let mut job = Box::new(EarlierJob::open(path)?);
            let (identity, description) =
                (format!("at {}", job.checkpoints.id()), job.description.take());
            return Ok(Self {
                path: path.to_owned(),
                content: Content::Job(job),
                identity,
                description,
            });
        }
        let (inside, mut digest) = (path.join(MODEL_NAME), blake3::Hasher::new());
        let path = if inside.exists() {
            let place = Location::file(path);
            tracing::info!("{place} holds no checkpoints, so only its model's weights carry over");
            &inside
        } else {
            path
        };
        let content = if path.is_dir() {
            Content::Paddle(PaddleFiles::open_folder(path, &mut digest)?)
        } else {
            match Stream::open(path)? {
                stream if Safetensors::recognizes(&stream) => {
                    let observe = |bytes: &[u8]| _ = digest.update(bytes);
                    Content::Safetensors(Safetensors::open(stream, observe)?)
                }
                stream => Content::Paddle(PaddleFiles::open_tar(stream, &mut digest)?),
            }
        };
        let json = match &content {
            Content::Safetensors(file) => file.description(),
            _ => None,
        };
        let description = json.map(|json| Description::parse(json.as_bytes(), path)).transpose()?;
        let identity = format!("with digest {:.16}", digest.finalize().to_hex());
        Ok(Self { path: path.to_owned(), content, identity, description })
    }

    /// Words that tell it from any other: a file's digest after decompression, or a job's run and step.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// Only a model that we saved has one.
    pub fn description(&self) -> Option<&Description> {
        self.description.as_ref()
    }

    /// Checks every name and shape, and for a model of ours its wiring too.
    pub fn plan(
        self,
        graph: &Graph,
        description: &Description,
        missing: MissingParameter,
    ) -> Result<Import> {
        let (is_paddles, encoding) =
            (matches!(self.content, Content::Paddle(_)), &description.encoding);
        // A job of format 1 has not put its columns in the order of the model that it continues.
        let earlier = match self.description.as_ref().filter(|_| description.format > 1) {
            Some(saved) => {
                let saved_graph = saved.graph(&self.path)?;
                let growth = Growth::between((&saved_graph, &saved.encoding), (graph, encoding));
                let growth =
                    growth.map_err(|problem| Location::file(&self.path).refuse(problem))?;
                Some(EarlierModel { graph: saved_graph, growth, seed: description.seed })
            }
            None => None,
        };
        let import = self.plan_for(&graph.parameters, earlier.as_ref(), missing)?;
        if is_paddles {
            graph.warn_of_paddle_differences();
        }
        if is_paddles && encoding.scales_numbers() {
            tracing::warn!(
                "the numbers are scaled, and Paddle's weights expect them as its reader gave them; \
                 give them that way, with --scaling none"
            );
        }
        Ok(import)
    }

    pub(super) fn plan_for(
        mut self,
        parameters: &[Parameter],
        earlier: Option<&EarlierModel>,
        missing: MissingParameter,
    ) -> Result<Import> {
        let (mut loads, mut used) = (Vec::new(), BTreeSet::new());
        for (table, parameter) in parameters.iter().enumerate() {
            let name = &parameter.table.name;
            if let Some(&is_zero) = earlier.and_then(|earlier| earlier.growth.added.get(name)) {
                loads.extend(is_zero.then_some(Planned {
                    table,
                    parameter,
                    stored: None,
                    mapping: None,
                }));
                continue;
            }
            let grown =
                earlier.and_then(|earlier| Some((earlier, earlier.growth.matrices.get(name)?)));
            let as_stored =
                grown.and_then(|(earlier, _)| earlier.graph.parameter(name)).unwrap_or(parameter);
            let stored = match &mut self.content {
                Content::Safetensors(file) => file.find(as_stored)?,
                Content::Paddle(files) => files.find(parameter)?,
                Content::Job(job) => {
                    if job.has(parameter, grown.map(|(_, map)| map), &self.path)? {
                        used.insert(name.clone());
                        continue;
                    }
                    None
                }
            };
            if let Some(Stored { values, keys, .. }) = &stored {
                used.extend(keys.iter().chain([values]).map(|tensor| tensor.name.clone()));
            }
            if stored.is_some() || self.needs_zeros(parameter, missing)? {
                let mapping = grown.map(|(earlier, map)| {
                    (map.clone(), Initializer::new(earlier.seed, &parameter.table))
                });
                loads.push(Planned { table, parameter, stored, mapping });
            }
        }
        let unused: Vec<_> =
            self.content.names().iter().filter(|name| !used.contains(*name)).map(quoted).collect();
        if !unused.is_empty() {
            let place = Location::file(&self.path);
            tracing::warn!("{place}: the model has no use for {}", OneLine(listed(unused)));
        }
        let checkpoints = match self.content {
            Content::Job(job) => Some(job.checkpoints),
            _ => None,
        };
        Ok(Import::new(checkpoints, loads))
    }

    /// For a parameter that is not there.
    fn needs_zeros(&self, parameter: &Parameter, missing: MissingParameter) -> Result<bool> {
        let (place, name) = (Location::file(&self.path), &parameter.table.name);
        let is_zero_anyway = parameter.table.init == Init::Constant(0.0);
        match missing {
            MissingParameter::Fail => {
                let (sought, remedy) = match self.content {
                    Content::Safetensors(_) => (&vec![Safetensors::name_of(parameter)], "name"),
                    Content::Job(_) => (&vec![name.clone()], "name"),
                    Content::Paddle(_) => (&parameter.paddle_names, "`paddle_names`"),
                };
                Err(place.refuse(format!(
                    "it has no {} for the model's \"{name}\", only {}; set that layer's {remedy}, \
                     or pass --load_missing_parameter_strategy rand or zero",
                    sought.iter().map(quoted).collect::<Vec<_>>().join(" or "),
                    listed(self.content.names().iter().map(quoted))
                )))
            }
            MissingParameter::Rand => {
                tracing::warn!("{place} lacks \"{name}\", which starts as the model file says");
                Ok(false)
            }
            MissingParameter::Zero if is_zero_anyway || whole_shape(parameter).is_some() => {
                tracing::warn!("{place} lacks \"{name}\", which starts at zero");
                Ok(!is_zero_anyway)
            }
            MissingParameter::Zero => Err(place.refuse(format!(
                "it lacks \"{name}\", and a hashed table has no rows to set to zero; \
                 give that layer init = \"zeros\""
            ))),
        }
    }
}

impl Content {
    fn names(&self) -> Vec<String> {
        match self {
            Self::Safetensors(file) => file.names(),
            Self::Paddle(files) => files.names(),
            Self::Job(job) => job.names(),
        }
    }
}
