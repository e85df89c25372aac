//! Streams weights into a safetensors file: the header, all keys, then all values, which keeps
//! both aligned. Equal weights give equal bytes, whatever their source.

use std::collections::HashMap;

use bytemuck::Pod;
use crc32fast::Hasher;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Serialize;

use super::{BLANK_CHECKSUM, METADATA_KEY, checksum_digits, digits_of, keys_name, values_name};
use crate::error::Result;
use crate::json::to_json;
use crate::model::Parameter;
use crate::weights::output::Output;
use crate::weights::sources::{self, Source, WRONG_ROWS};
use crate::weights::stream::PIECE_BYTES;
use crate::weights::tensor::{bytes_in, whole_shape};

#[derive(Serialize)]
struct Sealed<'a, T> {
    checksum: &'a str,
    #[serde(flatten)]
    description: &'a T,
}

struct Plan {
    header: Vec<u8>,
    key_bytes: u64,
    value_bytes: u64,
}

/// A stretch of the file that is written in order.
struct Region {
    next: u64,
    end: u64,
    crc: Hasher,
}

/// Gives the file's size.
pub fn write(
    source: &mut dyn Source,
    parameters: &[Parameter],
    seed: u64,
    description: &impl Serialize,
    output: &Output<'_>,
) -> Result<u64> {
    let mut row_counts = Vec::new();
    for (table, parameter) in parameters.iter().enumerate() {
        let is_hashed = whole_shape(parameter).is_none();
        row_counts.push(is_hashed.then(|| source.row_count(table)).transpose()?);
    }
    let Plan { mut header, key_bytes, value_bytes } =
        Plan::new(parameters, &row_counts, description).ok_or_else(|| output.too_large())?;
    let mut keys = Region::new(header.len() as u64, key_bytes);
    let mut values = Region::new(keys.end, value_bytes);

    for (table, parameter) in parameters.iter().enumerate() {
        if row_counts[table].is_none() {
            sources::whole(source, table, parameter, seed, &mut |more| values.write(more, output))?;
            continue;
        }
        let mut last = None;
        source.rows(table, parameter.len(), &mut |more_keys, rows| {
            if !more_keys.iter().all(|&key| last.replace(key) < Some(key)) {
                return Err(WRONG_ROWS);
            }
            keys.write(more_keys, output).and_then(|()| values.write(rows, output))
        })?;
    }

    let mut crc = Hasher::new();
    crc.update(&header);
    for region in [&keys, &values] {
        if region.next != region.end {
            return Err(WRONG_ROWS);
        }
        crc.combine(&region.crc);
    }
    checksum_digits(&mut header).expect("the plan has a checksum").copy_from_slice(&digits_of(crc));
    // Last, so that a draft never opens as a model.
    output.write_at(&header, 0).map(|_| values.end)
}

impl Region {
    fn new(start: u64, len: u64) -> Self {
        Self { next: start, end: start + len, crc: Hasher::new() }
    }

    fn write<T: Pod>(&mut self, values: &[T], output: &Output<'_>) -> Result<()> {
        for piece in bytemuck::cast_slice(values).chunks(PIECE_BYTES) {
            self.crc.update(piece);
            self.next = output.write_at(piece, self.next)?;
        }
        Ok(())
    }
}

impl Plan {
    /// Takes the rows of each hashed table. `None` if no file can be so large.
    fn new(
        parameters: &[Parameter],
        row_counts: &[Option<u64>],
        description: &impl Serialize,
    ) -> Option<Self> {
        let (mut tensors, mut end) = (Vec::new(), 0);
        let mut add = |name: String, dtype: Dtype, shape: Vec<u64>| {
            let bytes = bytes_in(&shape, dtype.bitsize() as u64 / 8)?;
            let data_offsets = (end, end + bytes as usize);
            end = data_offsets.1;
            let shape = shape.into_iter().map(|len| len as usize).collect();
            tensors.push((name, TensorInfo { dtype, shape, data_offsets }));
            Some(bytes)
        };

        let (mut key_bytes, mut value_bytes) = (0, 0);
        for (parameter, rows) in parameters.iter().zip(row_counts) {
            if let Some(rows) = *rows {
                key_bytes += add(keys_name(parameter), Dtype::U64, vec![rows])?;
            }
        }
        for (parameter, rows) in parameters.iter().zip(row_counts) {
            let hashed = rows.map(|rows| vec![rows, parameter.len() as u64]);
            let shape = hashed.or_else(|| whole_shape(parameter))?;
            value_bytes += add(values_name(parameter), Dtype::F32, shape)?;
        }

        let sealed = to_json(&Sealed { checksum: BLANK_CHECKSUM, description });
        let metadata = HashMap::from([(METADATA_KEY.to_owned(), sealed)]);
        let mut json = to_json(&Metadata::new(Some(metadata), tensors).ok()?).into_bytes();
        json.resize(json.len().next_multiple_of(size_of::<u64>()), b' ');
        let header = [&(json.len() as u64).to_le_bytes(), json.as_slice()].concat();
        Some(Self { header, key_bytes, value_bytes })
    }
}
