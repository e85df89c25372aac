//! Streams the shards' weights into a safetensors file.
//!
//! The file is canonical: equal weights give equal bytes, however they were sharded. Memory holds
//! one dense table, or two pages of a sparse one.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc;
use std::{panic, thread};

use outrigger_pserver::{Client, Rows, Want};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Serialize;

use crate::data::Encoding;
use crate::error::{Error, Result};
use crate::folder::{self, Folder, to_json};
use crate::model::{Graph, ModelSpec, Parameter};

/// The only key, since safetensors writes several in random order.
const METADATA_KEY: &str = "outrigger";
const FORMAT: u32 = 1;
/// A small page stays in cache, but a shard searches all of a table for the start of each.
const PAGES: usize = 64;
const LEAST_PAGE_BYTES: usize = 512 << 10;
const MOST_PAGE_BYTES: usize = 8 << 20;
const ROWS_CHANGED: Error = Error::Foreign { what: "rows" };

/// What it takes, besides the weights, to score a record.
#[derive(Serialize)]
pub(crate) struct Description<'a> {
    format: u32,
    seed: u64,
    model: &'a ModelSpec,
    encoding: &'a Encoding,
}

impl<'a> Description<'a> {
    pub fn new(seed: u64, model: &'a ModelSpec, encoding: &'a Encoding) -> Self {
        Self { format: FORMAT, seed, model, encoding }
    }
}

pub(crate) fn save(
    client: &mut Client,
    graph: &Graph,
    description: &Description<'_>,
    folder: &Folder,
    path: &Path,
) -> Result<()> {
    let mut row_counts = Vec::new();
    for (table, parameter) in graph.parameters.iter().enumerate() {
        let rows = parameter.is_sparse().then(|| client.scan(table, None, 1)).transpose()?;
        row_counts.push(rows.map(|rows| rows.total as usize));
    }
    let plan = Plan::new(&graph.parameters, &row_counts, description).ok_or(ROWS_CHANGED)?;

    let draft = folder.draft()?;
    let output = Output { file: draft.as_file(), path };
    output.write(&plan.header, &mut 0)?;
    let (mut keys_at, mut values_at) =
        (plan.header.len() as u64, (plan.header.len() + plan.key_bytes) as u64);
    for (table, (parameter, row_count)) in graph.parameters.iter().zip(row_counts).enumerate() {
        match row_count {
            Some(rows) => {
                output.write_rows(client, table, parameter, rows, [&mut keys_at, &mut values_at])?
            }
            None => {
                let pulled = client.pull(&[Want::Dense(table)])?;
                output.write(pulled.values[0].as_slice::<f32>(), &mut values_at)?;
            }
        }
    }
    folder::publish(draft, path).map_err(Error::storage(path))
}

struct Output<'a> {
    file: &'a File,
    path: &'a Path,
}

impl Output<'_> {
    /// Writes each page on another thread, while the shards find the next.
    fn write_rows(
        &self,
        client: &mut Client,
        table: usize,
        parameter: &Parameter,
        mut rows_left: usize,
        [keys_at, values_at]: [&mut u64; 2],
    ) -> Result<()> {
        let row_bytes = size_of::<u64>() + parameter.len() * size_of::<f32>();
        let page_rows = (rows_left / PAGES)
            .clamp(LEAST_PAGE_BYTES.div_ceil(row_bytes), MOST_PAGE_BYTES.div_ceil(row_bytes));
        thread::scope(|scope| {
            let (pages, to_write) = mpsc::sync_channel::<Rows>(0);
            let write = move || {
                to_write.iter().try_for_each(|page| {
                    self.write(&page.keys, keys_at)?;
                    self.write(&page.values, values_at)
                })
            };
            let writer = thread::Builder::new()
                .spawn_scoped(scope, write)
                .map_err(Error::storage(self.path))?;
            let mut last_key = None;
            while rows_left > 0 {
                let page = client.scan(table, last_key, page_rows)?;
                last_key = Some(*page.keys.last().ok_or(ROWS_CHANGED)?);
                rows_left = rows_left.checked_sub(page.keys.len()).ok_or(ROWS_CHANGED)?;
                if pages.send(page).is_err() {
                    break;
                }
            }
            drop(pages);
            writer.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }

    /// Writes at `offset`, and moves that on.
    fn write<T: bytemuck::Pod>(&self, values: &[T], offset: &mut u64) -> Result<()> {
        self.file
            .write_all_at(bytemuck::cast_slice(values), *offset)
            .map_err(Error::storage(self.path))?;
        *offset += size_of_val(values) as u64;
        Ok(())
    }
}

/// The file's header. All keys follow it, and then all values, which keeps both aligned.
struct Plan {
    header: Vec<u8>,
    key_bytes: usize,
}

impl Plan {
    /// `None` if the row counts are too large to be true.
    fn new(
        parameters: &[Parameter],
        row_counts: &[Option<usize>],
        description: &Description<'_>,
    ) -> Option<Self> {
        let mut tensors = Vec::new();
        let mut end = 0usize;
        let mut add = |name: String, dtype: Dtype, shape: Vec<usize>| {
            let bytes = shape
                .iter()
                .try_fold(dtype.bitsize() / 8, |bytes, &length| bytes.checked_mul(length))?;
            let data_offsets = (end, end.checked_add(bytes)?);
            end = data_offsets.1;
            tensors.push((name, TensorInfo { dtype, shape, data_offsets }));
            Some(end)
        };

        let mut key_bytes = 0;
        for (parameter, rows) in parameters.iter().zip(row_counts) {
            if let Some(rows) = *rows {
                key_bytes = add(format!("{}.keys", parameter.table.name), Dtype::U64, vec![rows])?;
            }
        }
        for (parameter, rows) in parameters.iter().zip(row_counts) {
            let name = &parameter.table.name;
            match *rows {
                Some(rows) => {
                    add(format!("{name}.weight"), Dtype::F32, vec![rows, parameter.len()])?
                }
                None => add(name.clone(), Dtype::F32, parameter.shape.clone())?,
            };
        }

        let metadata = HashMap::from([(METADATA_KEY.to_owned(), to_json(description))]);
        let mut json = to_json(&Metadata::new(Some(metadata), tensors).ok()?).into_bytes();
        json.resize(json.len().next_multiple_of(size_of::<u64>()), b' ');
        Some(Self {
            header: [&(json.len() as u64).to_le_bytes(), json.as_slice()].concat(),
            key_bytes,
        })
    }
}
