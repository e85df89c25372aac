//! Looks up rows in the tables of a saved model, within a fixed amount of memory.
//!
//! The keys and rows of the smallest tables are held in memory. A larger table stays on disk. A
//! batch reads its rows in the file's order, and reads neighbouring rows in one call.

use std::sync::Arc;

use outrigger_pserver::Buf;
use prefetch_index::prefetch_index;

use super::input::CHUNK_BYTES;
use super::key_index::{KeyIndex, NO_ROW, zeroed};
use super::native::Safetensors;
use super::scoring::RowLookup;
use super::sources::{RowSink, ValueSink, WeightSource};
use super::tensor::{FileTensor, StoredParameter};
use crate::error::Result;
use crate::model::Parameter;

/// Reading this many bytes that are not needed costs about as much as another call.
const MAX_GAP_BYTES: u64 = 4 << 10;
/// A row is fetched into the processor's cache this many keys before it is copied.
const PREFETCH_DISTANCE: usize = 64;

/// All the parameters of a saved model, by index, opened for lookups.
pub(crate) struct SavedTables(Vec<SavedTable>);

/// One parameter of a saved model, in memory or on disk.
struct SavedTable {
    values: FileTensor,
    /// The number of values in a row. A dense table is one row.
    width: usize,
    is_sparse: bool,
    /// `None` if a row's key is its number. Tables with the same keys share their index.
    index: Option<Arc<KeyIndex>>,
    /// All the rows, followed by one row of zeros. Empty if the table stays on disk.
    resident: Buf,
}

/// The result of looking a batch's keys up in one table of a saved model.
#[derive(Clone, Default)]
pub(crate) struct FoundRows {
    /// A row for each key. The row is zeros if the table lacks the key.
    pub values: Vec<f32>,
    /// The row number of each key, or [`NO_ROW`].
    pub(super) row_numbers: Vec<u64>,
}

impl FoundRows {
    #[inline]
    pub fn is_stored(&self, key_index: usize) -> bool {
        self.row_numbers[key_index] != NO_ROW
    }
}

impl SavedTables {
    pub(super) fn open(file: &Safetensors, parameters: &[Parameter], memory: u64) -> Result<Self> {
        let (mut tables, mut keys) = (Vec::new(), Vec::new());
        for parameter in parameters {
            let StoredParameter { values, keys: stored_keys, .. } =
                file.find(parameter)?.ok_or_else(|| {
                    let name = Safetensors::name_of(parameter);
                    file.input()
                        .refuse(format!("it lacks \"{name}\", which its model has; save it again"))
                })?;
            let is_sparse = parameter.is_sparse();
            tables.push(SavedTable {
                values,
                width: parameter.len(),
                is_sparse,
                index: None,
                resident: Buf::default(),
            });
            keys.push(stored_keys);
        }
        let mut sparse: Vec<usize> =
            (0..tables.len()).filter(|&table| tables[table].is_sparse).collect();
        sparse.sort_by_key(|&table| tables[table].values.len);

        // Keys come first, since each lookup needs them. They get up to half of the memory.
        let (mut used_bytes, mut indices) = (0, Vec::<Arc<KeyIndex>>::new());
        for (tables_done, &table) in sparse.iter().enumerate() {
            let Some(keys) = keys[table].take() else { continue };
            let share =
                (memory / 2).saturating_sub(used_bytes) / (sparse.len() - tables_done) as u64;
            let index = KeyIndex::new(keys, share)?;
            let index = match indices.iter().find(|known| known.has_keys_of(&index)) {
                Some(shared) => shared.clone(),
                None => {
                    used_bytes += index.bytes();
                    let index = Arc::new(index);
                    indices.push(index.clone());
                    index
                }
            };
            tables[table].index = Some(index);
        }
        for table in sparse {
            let table = &mut tables[table];
            used_bytes = used_bytes.saturating_add(4 * table.values.len);
            if used_bytes <= memory {
                let len = table.values.len as usize;
                let mut rows = zeroed(size_of::<f32>() * (len + table.width))?;
                table.values.read(0, &mut rows.as_mut_slice()[..len])?;
                table.resident = rows.freeze();
            }
        }
        Ok(Self(tables))
    }

    pub(super) fn has_table_on_disk(&self) -> bool {
        self.0.iter().any(|table| table.is_sparse && table.resident.is_empty())
    }

    pub(super) fn read_dense(&self, table: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.0[table].width];
        self.0[table].values.read(0, &mut values)?;
        Ok(values)
    }
}

impl RowLookup for SavedTables {
    fn is_hashed(&self, table: usize) -> bool {
        self.0[table].index.is_some()
    }

    fn row_count(&self, table: usize) -> u64 {
        self.0[table].row_count()
    }

    fn look_up(
        &self,
        tables: &mut dyn Iterator<Item = usize>,
        keys: &[u64],
        found: &mut [FoundRows],
    ) -> Result<()> {
        // The previous table and its key index. A table that shares that index reuses the row
        // numbers.
        let mut previous: Option<(usize, &Arc<KeyIndex>)> = None;
        for table_index in tables {
            let table = &self.0[table_index];
            let mut row_numbers = std::mem::take(&mut found[table_index].row_numbers);
            row_numbers.clear();
            match (&table.index, previous) {
                (Some(index), Some((other, known))) if Arc::ptr_eq(index, known) => {
                    row_numbers.extend(&found[other].row_numbers)
                }
                (Some(index), _) => index.find(keys, &mut row_numbers)?,
                (None, _) => row_numbers.extend(
                    keys.iter().map(|&key| if key < table.row_count() { key } else { NO_ROW }),
                ),
            }
            table.gather(&row_numbers, &mut found[table_index].values)?;
            found[table_index].row_numbers = row_numbers;
            previous = table.index.as_ref().map(|index| (table_index, index));
        }
        Ok(())
    }
}

impl SavedTable {
    fn row_count(&self) -> u64 {
        self.values.len / self.width as u64
    }

    /// Copies the rows with these numbers into `values`. [`NO_ROW`] gives zeros.
    fn gather(&self, row_numbers: &[u64], values: &mut Vec<f32>) -> Result<()> {
        values.resize(row_numbers.len() * self.width, 0.0);
        if self.resident.is_empty() {
            return self.gather_from_disk(row_numbers, values);
        }
        // With a constant width, copying a short row takes a few instructions instead of a call.
        match self.width {
            1 => self.gather_from_memory(1, row_numbers, values),
            4 => self.gather_from_memory(4, row_numbers, values),
            8 => self.gather_from_memory(8, row_numbers, values),
            16 => self.gather_from_memory(16, row_numbers, values),
            width => self.gather_from_memory(width, row_numbers, values),
        }
        Ok(())
    }

    #[inline(always)]
    fn gather_from_memory(&self, width: usize, row_numbers: &[u64], values: &mut [f32]) {
        let (resident, zero_row) = (self.resident.as_slice::<f32>(), self.row_count());
        let start = |number: u64| number.min(zero_row) as usize * width;
        for (index, (row, &number)) in values.chunks_exact_mut(width).zip(row_numbers).enumerate() {
            if let Some(&upcoming) = row_numbers.get(index + PREFETCH_DISTANCE) {
                prefetch_index(resident, start(upcoming));
            }
            row.copy_from_slice(&resident[start(number)..][..width]);
        }
    }

    fn gather_from_disk(&self, row_numbers: &[u64], values: &mut [f32]) -> Result<()> {
        let (width, row_bytes) = (self.width, 4 * self.width as u64);
        values.fill(0.0);
        let mut wanted: Vec<(u64, usize)> =
            row_numbers.iter().copied().zip(0..).filter(|&(number, _)| number != NO_ROW).collect();
        wanted.sort_unstable_by_key(|&(number, _)| number);
        let chunk_of = |number: u64| number * row_bytes / CHUNK_BYTES as u64;
        let mut rows = Vec::new();
        // Read rows that are close together in one call, of at most about `CHUNK_BYTES`.
        for run in wanted.chunk_by(|a, b| {
            (b.0 - a.0) * row_bytes <= MAX_GAP_BYTES && chunk_of(a.0) == chunk_of(b.0)
        }) {
            let (first, last) = (run[0].0, run[run.len() - 1].0);
            rows.resize((last - first + 1) as usize * width, 0.0);
            self.values.read(first * width as u64, &mut rows)?;
            for &(number, index) in run {
                values[index * width..][..width]
                    .copy_from_slice(&rows[(number - first) as usize * width..][..width]);
            }
        }
        Ok(())
    }
}

impl WeightSource for &SavedTables {
    fn dense(&mut self, table: usize, sink: ValueSink<'_>) -> Result<()> {
        let (values, mut chunk) = (&self.0[table].values, vec![0.0; CHUNK_BYTES / 4]);
        for first in (0..values.len).step_by(chunk.len()) {
            chunk.truncate((values.len - first) as usize);
            values.read(first, &mut chunk)?;
            sink(&chunk)?;
        }
        Ok(())
    }

    fn row_count(&mut self, table: usize) -> Result<u64> {
        Ok(self.0[table].row_count())
    }

    fn rows(&mut self, table: usize, width: usize, sink: RowSink<'_>) -> Result<()> {
        let (table, chunk_len) = (&self.0[table], CHUNK_BYTES.div_ceil(8 + 4 * width));
        let mut values = Vec::new();
        for first in (0..table.row_count()).step_by(chunk_len) {
            let count = chunk_len.min((table.row_count() - first) as usize);
            let keys = match &table.index {
                Some(index) => index.read_keys(first, count)?,
                None => (first..).take(count).collect(),
            };
            values.resize(count * width, 0.0);
            table.values.read(first * width as u64, &mut values)?;
            sink(&keys, &values)?;
        }
        Ok(())
    }
}
