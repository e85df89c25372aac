//! A model that we saved, opened for look-ups. Large tables stay on disk.

use std::path::{Path, PathBuf};

use outrigger_pserver::Job;

use super::input::InputFile;
use super::native::Safetensors;
use super::paddle::is_tar;
use super::tables::SavedTables;
use super::{MODEL_NAME, holds_checkpoints, model_in};
use crate::error::{Location, Result};
use crate::model::{Description, Graph};
use crate::option_names::{INIT_MODEL_PATH, NUM_PASSES};

/// The memory for the keys and rows of all the sparse tables together.
const MEMORY_BUDGET: u64 = 128 << 20;

/// A `model.safetensors` that training saved, opened for prediction or export.
pub struct SavedModel {
    path: PathBuf,
    description: Description,
    graph: Graph,
    tables: SavedTables,
}

impl SavedModel {
    /// Opens the file, or the one in the folder `path`, and verifies every byte.
    pub fn open(path: &Path) -> Result<Self> {
        let path = &match model_in(path)? {
            Some(model) => model,
            None if holds_checkpoints(path)? => {
                return Err(Location::file(path).refuse(why_checkpoints_are_no_model(path)));
            }
            None if path.is_dir() => path.join(MODEL_NAME),
            None => path.to_owned(),
        };
        let input = InputFile::open(path)?;
        if !Safetensors::recognizes(&input) && is_tar(InputFile::open(path)?) {
            return Err(input.refuse(format!(
                "it is a tar, and Paddle's holds weights but no model; make a model.safetensors of it \
                 with train {INIT_MODEL_PATH} and {NUM_PASSES} 0",
            )));
        }
        let file = Safetensors::open(input, |_| {})?;
        let json = file.description().ok_or_else(|| {
            file.input().refuse(format!(
                "it does not describe its model, so outrigger did not save it; \
                 load it with train {INIT_MODEL_PATH} and {NUM_PASSES} 0",
            ))
        })?;
        let description = Description::parse(json.as_bytes(), path)?;
        let graph = description.graph(path)?;
        let tables = SavedTables::open(&file, &graph.parameters, MEMORY_BUDGET)?;
        Ok(Self { path: path.clone(), description, graph, tables })
    }

    pub fn description(&self) -> &Description {
        &self.description
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Reads all the values of a dense parameter.
    pub fn dense(&self, parameter: usize) -> Result<Vec<f32>> {
        self.tables.read_dense(parameter)
    }

    pub fn tables(&self) -> &SavedTables {
        &self.tables
    }

    pub fn has_table_on_disk(&self) -> bool {
        self.tables.has_table_on_disk()
    }
}

fn why_checkpoints_are_no_model(folder: &Path) -> String {
    if Job::stored_in(folder).is_some_and(|job| !Description::is_in(&job)) {
        return "it holds the checkpoints of a Python job, whose model is in its script; score \
                there, or write its tables to a file with outrigger export --save_dir"
            .into();
    }
    format!(
        "it holds checkpoints, but no {MODEL_NAME}; make one with outrigger export --save_dir, \
         or if this is a Python job, score in its script"
    )
}
