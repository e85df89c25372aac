//! Where a parameter's values lie in an input file, whatever its format.

use std::sync::Arc;

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use outrigger_pserver::Shape;

use super::stream::{PIECE_BYTES, Stream};
use super::transpose::{band_rows, transpose};
use crate::error::{Error, Result, quoted};
use crate::model::Parameter;

/// An array that is known to lie within its file.
#[derive(Clone)]
pub struct Tensor {
    /// As the file has it.
    pub name: String,
    pub stream: Arc<Stream>,
    pub offset: u64,
    pub len: u64,
    /// Each value takes 8 bytes, not 4.
    pub is_wide: bool,
}

/// A parameter in a file, in a shape that fits the model.
pub struct Stored {
    pub values: Tensor,
    /// Those of a hashed table's rows. The rows of any other are numbered from 0.
    pub keys: Option<Tensor>,
    /// The file has `[in, out]`.
    pub is_transposed: bool,
}

impl Tensor {
    /// Reads values from index `first` on.
    pub fn read(&self, first: u64, values: &mut [f32]) -> Result<()> {
        if !self.is_wide {
            return self.stream.read_at(cast_slice_mut(values), self.offset + 4 * first);
        }
        let (mut bytes, mut offset) = (Vec::new(), self.offset + 8 * first);
        for values in values.chunks_mut(PIECE_BYTES / 8) {
            bytes.resize(8 * values.len(), 0);
            self.stream.read_at(&mut bytes, offset)?;
            offset += bytes.len() as u64;
            for (value, wide) in values.iter_mut().zip(bytes.chunks_exact(8)) {
                *value = pod_read_unaligned::<f64>(wide) as f32;
            }
        }
        Ok(())
    }

    /// Reads all of a matrix of `rows` into its transpose.
    pub fn read_transposed(&self, rows: usize, values: &mut [f32]) -> Result<()> {
        let (columns, mut band) = (values.len() / rows, Vec::new());
        for first in (0..rows).step_by(band_rows(columns)) {
            band.resize(columns * band_rows(columns).min(rows - first), 0.0);
            self.read((first * columns) as u64, &mut band)?;
            transpose(&band, columns, &mut values[first..], rows);
        }
        Ok(())
    }

    /// Reads keys from index `first` on, and sees that they rise from the one before.
    pub fn read_keys(&self, first: u64, count: usize) -> Result<Vec<u64>> {
        let earlier = usize::from(first > 0);
        let mut keys = vec![0u64; earlier + count];
        let offset = self.offset + 8 * (first - earlier as u64);
        self.stream.read_at(cast_slice_mut(&mut keys), offset)?;
        if !keys.is_sorted_by(|key, next| key < next) {
            return Err(self.refuse("does not rise; sort its rows by key, unsigned, each key once"));
        }
        keys.drain(..earlier);
        Ok(keys)
    }

    /// `problem` goes on from the tensor's name.
    pub fn refuse(&self, problem: impl AsRef<str>) -> Error {
        self.stream.refuse(format!("{} {}", quoted(&self.name), problem.as_ref()))
    }

    pub fn misfit(&self, found: &[u64], parameter: &Parameter, needed: &[u64]) -> Error {
        self.refuse(format!(
            "has shape {found:?}, but the model's \"{}\" needs {needed:?}; \
             use the model file and the data that it was made for",
            parameter.table.name
        ))
    }
}

/// A parameter's whole shape, unless it is a hashed table, which has no set size.
pub fn whole_shape(parameter: &Parameter) -> Option<Vec<u64>> {
    match parameter.table.shape {
        Shape::Dense { .. } => Some(parameter.shape.iter().map(|&len| len as u64).collect()),
        Shape::Sparse { width, rows } => Some(vec![rows?, width.into()]),
    }
}

/// The bytes in an array, if a file can be so large.
pub fn bytes_in(shape: &[u64], value_bytes: u64) -> Option<u64> {
    let bytes = shape.iter().try_fold(value_bytes, |bytes, &len| bytes.checked_mul(len));
    bytes.filter(|&bytes| bytes < 1 << 53)
}
