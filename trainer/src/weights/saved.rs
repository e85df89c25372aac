//! A model that we saved, opened for look-ups. Large tables stay on disk.

use std::path::{Path, PathBuf};

use super::MODEL_NAME;
use super::native::Safetensors;
use super::paddle::is_tar;
use super::stream::Stream;
use super::tables::Tables;
use crate::error::Result;
use crate::model::{Description, Graph};

/// For the keys and rows of all the sparse tables together.
const MEMORY: u64 = 128 << 20;

pub struct SavedModel {
    path: PathBuf,
    description: Description,
    graph: Graph,
    tables: Tables,
}

impl SavedModel {
    /// Takes the file or its folder, and checks every byte.
    pub fn open(path: &Path) -> Result<Self> {
        let path = &if path.is_dir() { path.join(MODEL_NAME) } else { path.to_owned() };
        let stream = Stream::open(path)?;
        if !Safetensors::recognizes(&stream) && is_tar(Stream::open(path)?) {
            return Err(stream.refuse(
                "it is a tar, and Paddle's holds weights but no model; make a model.safetensors of it \
                 with train --init_model_path and --num_passes 0",
            ));
        }
        let file = Safetensors::open(stream, |_| {})?;
        let json = file.description().ok_or_else(|| {
            file.stream().refuse(
                "it does not describe its model, so outrigger did not save it; \
                 load it with train --init_model_path and --num_passes 0",
            )
        })?;
        let description = Description::parse(json.as_bytes(), path)?;
        let graph = description.graph(path)?;
        let tables = Tables::open(&file, &graph.parameters, MEMORY)?;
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

    pub fn dense(&self, parameter: usize) -> Result<Vec<f32>> {
        self.tables.whole(parameter)
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    pub fn has_table_on_disk(&self) -> bool {
        self.tables.has_table_on_disk()
    }
}
