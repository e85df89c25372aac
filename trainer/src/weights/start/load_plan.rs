//! Splits a starting model into load steps, which set weights instead of applying gradients. The
//! split depends only on the file and the model.

use std::ops::Range;

use outrigger_pserver::{Client, ColumnMap, Gradient, Initializer, Shape, WarmStart};

use crate::error::Result;
use crate::model::Parameter;
use crate::weights::tensor::StoredParameter;

/// A load step holds at most this many bytes, or one dense table.
const STEP_BYTES: u64 = 32 << 20;

/// The load steps that copy a starting model into the shards, before training begins.
pub struct LoadPlan {
    /// An earlier job's checkpoints, which are loaded before `loads`.
    earlier: Option<WarmStart>,
    /// The tables to load, in the file's order, so that a gzipped file is decompressed only once.
    loads: Vec<TableLoad>,
}

/// A parameter that rank 0 will load, before it is assigned to load steps.
pub(super) struct PlannedLoad<'a> {
    pub table: usize,
    pub parameter: &'a Parameter,
    /// The values in the file, or `None` to load zeros.
    pub stored: Option<StoredParameter>,
    /// For a matrix whose input has grown: how the stored columns map to the new ones, and how the
    /// other columns are initialized.
    pub mapping: Option<(ColumnMap, Initializer)>,
}

/// One table's part of a [`LoadPlan`]: where its values come from, and which steps carry them.
struct TableLoad {
    table: usize,
    name: String,
    /// The values in the file, or `None` to load zeros.
    stored: Option<StoredParameter>,
    /// For a matrix whose input has grown: how the stored columns map to the new ones.
    mapping: Option<(ColumnMap, Initializer)>,
    /// The shape of a dense table, or of one row of a sparse table.
    shape: Vec<usize>,
    /// The number of rows to load, or `None` if the table is dense.
    rows: Option<u64>,
    steps: Range<u64>,
}

impl LoadPlan {
    pub(super) fn new(earlier: Option<WarmStart>, mut tables: Vec<PlannedLoad<'_>>) -> Self {
        tables.sort_by_key(|planned| planned.stored.as_ref().map(|stored| stored.values.offset));
        let (mut loads, mut end, mut bytes_left_in_step) = (Vec::new(), 0, 0);
        for PlannedLoad { table, parameter, stored, mapping } in tables {
            let keys = stored.as_ref().and_then(|stored| stored.keys.as_ref());
            let rows = match parameter.table.shape {
                Shape::Dense { .. } => None,
                Shape::Sparse { rows, .. } => rows.or(keys.map(|keys| keys.len)),
            };
            let (name, shape) = (parameter.table.name.clone(), parameter.shape.clone());
            let mut load = TableLoad { table, name, stored, mapping, shape, rows, steps: 0..0 };
            let bytes = load.row_bytes().saturating_mul(rows.unwrap_or(1));
            if bytes == 0 {
                continue;
            }
            // Small tables share a step.
            let start = if bytes <= bytes_left_in_step { end - 1 } else { end };
            bytes_left_in_step = if bytes <= bytes_left_in_step {
                bytes_left_in_step - bytes
            } else {
                STEP_BYTES.saturating_sub(bytes)
            };
            end = start + rows.map_or(1, |rows| rows.div_ceil(load.rows_per_step()));
            load.steps = start..end;
            loads.push(load);
        }
        Self { earlier, loads }
    }

    /// Takes the load steps from `next_step` on. Every rank sends a share of an earlier job's
    /// checkpoints, and rank 0 sends everything else.
    pub fn send(&self, client: &mut Client, next_step: u64) -> Result<()> {
        let first = match &self.earlier {
            Some(earlier) => client.warm_start(earlier)?,
            None => 0,
        };
        for step in next_step.saturating_sub(first)..self.steps() {
            // Wait for the previous step, so that only one step's values are in memory.
            client.pull(&[])?;
            for rank in client.ranks() {
                let values = if rank == 0 { self.values(step, client)? } else { Vec::new() };
                client.load(values, Vec::new)?;
            }
        }
        Ok(())
    }

    pub(in crate::weights) fn steps(&self) -> u64 {
        self.loads.last().map_or(0, |load| load.steps.end)
    }

    /// Returns what to give [`Client::load`] in one step. Steps may be asked for again, and in any
    /// order.
    pub(in crate::weights) fn values(&self, step: u64, client: &Client) -> Result<Vec<Gradient>> {
        let loads = self.loads.iter().filter(|load| load.steps.contains(&step));
        loads.map(|load| load.values(step - load.steps.start, client)).collect()
    }
}

impl TableLoad {
    fn row_len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes of one row, including its key.
    fn row_bytes(&self) -> u64 {
        8 + 4 * self.row_len() as u64
    }

    fn rows_per_step(&self) -> u64 {
        (STEP_BYTES / self.row_bytes()).max(1)
    }

    /// Returns the values of the table's load step `part`, which counts from the table's first
    /// step.
    fn values(&self, part: u64, client: &Client) -> Result<Gradient> {
        let (width, pool) = (self.row_len(), client.pool());
        let take = |rows| pool.take(4 * width * rows).map_err(outrigger_pserver::Error::from);
        let Some(rows) = self.rows else {
            let mut values = take(1)?;
            self.read(0, values.as_mut_slice())?;
            return Ok(Gradient::Dense(self.table, values.freeze()));
        };
        let first = part * self.rows_per_step();
        let count = self.rows_per_step().min(rows - first) as usize;
        let keys = match self.stored.as_ref().and_then(|stored| stored.keys.as_ref()) {
            Some(keys) => keys.read_keys(first, count)?,
            None => (first..).take(count).collect(),
        };
        let mut in_order = vec![0.0; width * count];
        self.read(first * width as u64, &mut in_order)?;

        let (keys, mut by_shard) = (client.route(&keys)?, take(count)?);
        let targets = by_shard.as_mut_slice::<f32>();
        for (&slot, row) in keys.slots().iter().zip(in_order.chunks_exact(width)) {
            targets[slot as usize * width..][..width].copy_from_slice(row);
        }
        Ok(Gradient::Rows(self.table, keys, by_shard.freeze()))
    }

    /// Fills `values` from the file, from index `first` on, and checks that all are finite.
    fn read(&self, first: u64, values: &mut [f32]) -> Result<()> {
        let Some(StoredParameter { values: tensor, is_transposed, .. }) = &self.stored else {
            values.fill(0.0);
            return Ok(());
        };
        match &self.mapping {
            Some((map, initializer)) => {
                let mut earlier = vec![0.0; tensor.len as usize];
                tensor.read(0, &mut earlier)?;
                values.copy_from_slice(&map.weights(&earlier, initializer));
            }
            None if *is_transposed => tensor.read_transposed(self.shape[1], values)?,
            None => tensor.read(first, values)?,
        }
        // `fold` vectorizes. `all` would not, because it exits early.
        if !values.iter().fold(true, |all, value| all & value.is_finite()) {
            return Err(tensor.refuse(format!(
                "has a value that is not a finite f32, for the model's \"{}\"; \
                 start from an earlier save",
                self.name
            )));
        }
        Ok(())
    }
}
