//! Rearranges the columns of a dense matrix, for a model whose inputs change between two jobs.

use crate::{Initializer, Table};

/// Where one column of a continued matrix comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnSource {
    /// The column with this index in the earlier matrix, with its weights and optimizer state.
    Earlier(usize),
    /// A new column whose weights are 0, and whose optimizer state is that of a fresh table.
    Zero,
    /// A new column with the weights and optimizer state that a fresh table has in its place.
    Initial,
}

/// Makes a row-major matrix from an earlier one that has as many rows, column by column.
///
/// An earlier column may be used any number of times, or left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ColumnMap {
    /// The number of columns in the earlier matrix, at least 1.
    pub earlier_columns: usize,
    /// The source of each column of the new matrix. There is at least one.
    pub columns: Vec<ColumnSource>,
}

impl ColumnMap {
    /// The weights of the new row-major matrix, from those of the earlier one. `initializer` is
    /// the new table's, with the new job's seed.
    ///
    /// # Panics
    ///
    /// If either matrix has no columns, `earlier` is not a whole number of rows, or an
    /// [`Earlier`](ColumnSource::Earlier) index is out of range.
    pub fn weights(&self, earlier: &[f32], initializer: &Initializer) -> Vec<f32> {
        let len = self.mapped_len(earlier.len() as u64);
        let len = len.unwrap_or_else(|problem| panic!("cannot map a matrix's columns: {problem}"));
        let mut weights = vec![0.0; len as usize];
        if self.columns.contains(&ColumnSource::Initial) {
            initializer.fill(0, 0, &mut weights);
        }
        self.overwrite(&mut weights, earlier, 0.0);
        weights
    }

    /// One plane of the new `table`: 0 is the weights, and the others are optimizer state.
    pub(super) fn plane(
        &self,
        plane: usize,
        earlier: &[f32],
        table: &Table,
        seed: u64,
    ) -> Vec<f32> {
        if plane == 0 {
            return self.weights(earlier, &Initializer::new(seed, table));
        }
        let fresh = table.optimizer.initial_state()[plane - 1];
        let mut state = vec![fresh; earlier.len() / self.earlier_columns * self.columns.len()];
        self.overwrite(&mut state, earlier, fresh);
        state
    }

    /// The number of values in the new matrix, or why this map does not fit the earlier matrix.
    pub(super) fn mapped_len(&self, earlier_len: u64) -> Result<u64, String> {
        let Self { earlier_columns, columns } = self;
        if *earlier_columns == 0 || columns.is_empty() {
            return Err("a matrix needs at least one column".into());
        }
        if !earlier_len.is_multiple_of(*earlier_columns as u64) {
            return Err(format!("its {earlier_len} values do not make rows of {earlier_columns}"));
        }
        for source in columns {
            if let ColumnSource::Earlier(index) = source
                && index >= earlier_columns
            {
                return Err(format!("it has no column {index} among {earlier_columns}"));
            }
        }
        let rows = earlier_len / *earlier_columns as u64;
        rows.checked_mul(columns.len() as u64)
            .ok_or_else(|| format!("{rows} rows of {} values are too many", columns.len()))
    }

    /// Copies the earlier columns into a fresh table's plane, and sets `Zero` columns to `zero`.
    fn overwrite(&self, plane: &mut [f32], earlier: &[f32], zero: f32) {
        let rows = plane.chunks_exact_mut(self.columns.len());
        for (row, earlier_row) in rows.zip(earlier.chunks_exact(self.earlier_columns)) {
            for (value, source) in row.iter_mut().zip(&self.columns) {
                match *source {
                    ColumnSource::Earlier(index) => *value = earlier_row[index],
                    ColumnSource::Zero => *value = zero,
                    ColumnSource::Initial => {}
                }
            }
        }
    }
}
