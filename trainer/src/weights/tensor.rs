//! Where a parameter's values lie in an input file, whatever its format.

use std::sync::Arc;

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use outrigger_pserver::Shape;

use super::input::{CHUNK_BYTES, InputFile};
use super::transpose::{band_rows, transpose};
use crate::error::{Error, Result, quoted};
use crate::model::Parameter;

/// The position of an array in an input file. The array is known to lie within the file.
#[derive(Clone)]
pub struct FileTensor {
    /// The array's name in the file.
    pub name: String,
    pub input: Arc<InputFile>,
    pub offset: u64,
    pub len: u64,
    /// Whether each value takes 8 bytes instead of 4.
    pub is_64_bit: bool,
}

/// The tensors of one parameter in a file, checked to have the shape that the model needs.
pub struct StoredParameter {
    pub values: FileTensor,
    /// The keys of a hashed table's rows. The rows of any other table are numbered from 0.
    pub keys: Option<FileTensor>,
    /// Whether the file has the matrix as `[in, out]`.
    pub is_transposed: bool,
}

impl FileTensor {
    /// Reads values from index `first` on.
    pub fn read(&self, first: u64, values: &mut [f32]) -> Result<()> {
        if !self.is_64_bit {
            return self.input.read_at(cast_slice_mut(values), self.offset + 4 * first);
        }
        let (mut bytes, mut offset) = (Vec::new(), self.offset + 8 * first);
        for values in values.chunks_mut(CHUNK_BYTES / 8) {
            bytes.resize(8 * values.len(), 0);
            self.input.read_at(&mut bytes, offset)?;
            offset += bytes.len() as u64;
            for (value, wide) in values.iter_mut().zip(bytes.chunks_exact(8)) {
                *value = pod_read_unaligned::<f64>(wide) as f32;
            }
        }
        Ok(())
    }

    /// Reads the whole tensor, a matrix of `rows` rows, and writes its transpose to `values`.
    pub fn read_transposed(&self, rows: usize, values: &mut [f32]) -> Result<()> {
        let (columns, mut band) = (values.len() / rows, Vec::new());
        for first in (0..rows).step_by(band_rows(columns)) {
            band.resize(columns * band_rows(columns).min(rows - first), 0.0);
            self.read((first * columns) as u64, &mut band)?;
            transpose(&band, columns, &mut values[first..], rows);
        }
        Ok(())
    }

    /// Reads keys from index `first` on, and checks that each is greater than the one before.
    pub fn read_keys(&self, first: u64, count: usize) -> Result<Vec<u64>> {
        // Read the key before `first` too, so that the order is checked across calls.
        let overlap = usize::from(first > 0);
        let mut keys = vec![0u64; overlap + count];
        let offset = self.offset + 8 * (first - overlap as u64);
        self.input.read_at(cast_slice_mut(&mut keys), offset)?;
        if !keys.is_sorted_by(|key, next| key < next) {
            return Err(self.refuse("does not rise; sort its rows by key, unsigned, each key once"));
        }
        keys.drain(..overlap);
        Ok(keys)
    }

    /// Makes an error whose message is the tensor's name followed by `problem`.
    pub fn refuse(&self, problem: impl AsRef<str>) -> Error {
        self.input.refuse(format!("{} {}", quoted(&self.name), problem.as_ref()))
    }

    /// Makes the error for a tensor whose shape is not the one that `parameter` needs.
    pub fn shape_mismatch(&self, found: &[u64], parameter: &Parameter, needed: &[u64]) -> Error {
        self.refuse(format!(
            "has shape {found:?}, but the model's \"{}\" needs {needed:?}; \
             use the model file and the data that it was made for",
            parameter.table.name
        ))
    }
}

/// Returns a parameter's full shape, or `None` for a hashed table, whose number of rows is not
/// fixed.
pub fn fixed_shape(parameter: &Parameter) -> Option<Vec<u64>> {
    match parameter.table.shape {
        Shape::Dense { .. } => Some(parameter.shape.iter().map(|&len| len as u64).collect()),
        Shape::Sparse { width, rows } => Some(vec![rows?, width.into()]),
    }
}

/// Returns the size of an array in bytes, or `None` if no file can be so large.
pub fn checked_byte_size(shape: &[u64], value_bytes: u64) -> Option<u64> {
    let bytes = shape.iter().try_fold(value_bytes, |bytes, &len| bytes.checked_mul(len));
    bytes.filter(|&bytes| bytes < 1 << 53)
}
