//! A model that we saved, opened for look-ups. Large tables stay on disk.

use std::path::Path;

use super::MODEL_NAME;
use super::native::Safetensors;
use super::paddle::is_tar;
use super::sources::{RowSink, Source, ValueSink};
use super::stream::{PIECE_BYTES, Stream};
use super::tensor::{Stored, Tensor};
use crate::error::Result;
use crate::model::{Description, Graph, Parameter};

/// For the sparse tables' keys, and as much again for their rows. The tables share it evenly.
const MEMORY: u64 = 64 << 20;

pub struct SavedModel {
    description: Description,
    graph: Graph,
    tables: Tables,
}

/// The parameters in a file, by their index.
pub struct Tables(Vec<Table>);

struct Table {
    values: Tensor,
    /// Of a row. A dense table is one.
    width: usize,
    /// `None` if a row's key is its number.
    index: Option<Index>,
    /// All the rows of a small sparse table.
    resident: Vec<f32>,
}

/// Finds a key's row with at most one read.
struct Index {
    keys: Tensor,
    /// Every `stride`-th key.
    fences: Vec<u64>,
    stride: usize,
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
        Ok(Self { description, graph, tables })
    }

    pub fn description(&self) -> &Description {
        &self.description
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn dense(&self, parameter: usize) -> Result<Vec<f32>> {
        let table = &self.tables.0[parameter];
        let mut values = vec![0.0; table.width];
        table.values.read(0, &mut values).map(|()| values)
    }

    /// Makes `values` one row for each key, in order. A key that has none gives zeros.
    pub fn rows(&self, parameter: usize, keys: &[u64], values: &mut Vec<f32>) -> Result<()> {
        self.tables.look_up(parameter, keys, values)
    }

    pub(super) fn source(&self) -> impl Source {
        &self.tables
    }
}

impl Tables {
    pub fn open(file: &Safetensors, parameters: &[Parameter], memory: u64) -> Result<Self> {
        let sparse = parameters.iter().filter(|parameter| parameter.is_sparse()).count();
        let share = memory / sparse.max(1) as u64;
        let open = |parameter: &Parameter| {
            let Stored { values, keys, .. } = file.find(parameter)?.ok_or_else(|| {
                let name = Safetensors::name_of(parameter);
                file.stream()
                    .refuse(format!("it lacks \"{name}\", which its model has; save it again"))
            })?;
            let is_resident = parameter.is_sparse() && 4 * values.len <= share;
            let mut resident = vec![0.0; if is_resident { values.len as usize } else { 0 }];
            values.read(0, &mut resident)?;
            let index = keys.map(|keys| Index::new(keys, share)).transpose()?;
            Ok(Table { values, width: parameter.len(), index, resident })
        };
        parameters.iter().map(open).collect::<Result<_>>().map(Self)
    }

    pub fn look_up(&self, table: usize, keys: &[u64], values: &mut Vec<f32>) -> Result<()> {
        let table @ &Table { width, .. } = &self.0[table];
        values.clear();
        values.resize(keys.len() * width, 0.0);
        // In the file's order, and a key only once.
        let mut sorted: Vec<_> = keys.iter().copied().zip(0..).collect();
        sorted.sort_unstable_by_key(|&(key, _)| key);
        for uses in sorted.chunk_by(|a, b| a.0 == b.0) {
            let (key, first): (u64, usize) = uses[0];
            let Some(row) = table.find(key)? else { continue };
            let (start, target) = (row as usize * width, &mut values[first * width..][..width]);
            match table.resident.get(start..start + width) {
                Some(found) => target.copy_from_slice(found),
                None => table.values.read(start as u64, target)?,
            }
            for (_, other) in &uses[1..] {
                values.copy_within(first * width..(first + 1) * width, other * width);
            }
        }
        Ok(())
    }
}

impl Table {
    fn rows(&self) -> u64 {
        self.values.len / self.width as u64
    }

    fn find(&self, key: u64) -> Result<Option<u64>> {
        match &self.index {
            Some(index) => index.find(key),
            None => Ok((key < self.rows()).then_some(key)),
        }
    }
}

impl Index {
    fn new(keys: Tensor, memory: u64) -> Result<Self> {
        let stride = (8 * keys.len).div_ceil(memory.max(1)).max(1) as usize;
        let (mut fences, at_once) = (Vec::new(), (PIECE_BYTES / 8).next_multiple_of(stride));
        for first in (0..keys.len).step_by(at_once) {
            let piece = keys.read_keys(first, at_once.min((keys.len - first) as usize))?;
            fences.extend(piece.into_iter().step_by(stride));
        }
        Ok(Self { keys, fences, stride })
    }

    fn find(&self, key: u64) -> Result<Option<u64>> {
        let first = match self.fences.binary_search(&key) {
            Ok(fence) => return Ok(Some((fence * self.stride) as u64)),
            Err(next) if next == 0 || self.stride == 1 => return Ok(None),
            Err(next) => ((next - 1) * self.stride) as u64,
        };
        let between =
            self.keys.read_keys(first, self.stride.min((self.keys.len - first) as usize))?;
        Ok(between.binary_search(&key).ok().map(|place| first + place as u64))
    }
}

impl Source for &Tables {
    fn dense(&mut self, table: usize, sink: ValueSink<'_>) -> Result<()> {
        let (values, mut piece) = (&self.0[table].values, vec![0.0; PIECE_BYTES / 4]);
        for first in (0..values.len).step_by(piece.len()) {
            piece.truncate((values.len - first) as usize);
            values.read(first, &mut piece)?;
            sink(&piece)?;
        }
        Ok(())
    }

    fn row_count(&mut self, table: usize) -> Result<u64> {
        Ok(self.0[table].rows())
    }

    fn rows(&mut self, table: usize, width: usize, sink: RowSink<'_>) -> Result<()> {
        let (table, at_once) = (&self.0[table], PIECE_BYTES.div_ceil(8 + 4 * width));
        let mut values = Vec::new();
        for first in (0..table.rows()).step_by(at_once) {
            let count = at_once.min((table.rows() - first) as usize);
            let keys = match &table.index {
                Some(index) => index.keys.read_keys(first, count)?,
                None => (first..).take(count).collect(),
            };
            values.resize(count * width, 0.0);
            table.values.read(first * width as u64, &mut values)?;
            sink(&keys, &values)?;
        }
        Ok(())
    }
}
