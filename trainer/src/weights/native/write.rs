//! Streams weights into a safetensors file: the header, all keys, then all values, which keeps
//! both aligned. Equal weights give equal bytes, whatever their source.

use std::collections::{HashMap, HashSet};

use bytemuck::Pod;
use crc32fast::Hasher;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Serialize;

use super::{
    BLANK_CHECKSUM, Contents, METADATA_KEY, checksum_digits, format_checksum, keys_name,
    values_name,
};
use crate::error::{Location, Result, quoted};
use crate::json::to_json;
use crate::model::Parameter;
use crate::weights::input::CHUNK_BYTES;
use crate::weights::output::OutputFile;
use crate::weights::sources::{self, KeyOrder, WRONG_ROWS, WeightSource};
use crate::weights::tensor::{checked_byte_size, fixed_shape};

/// The JSON under our metadata key: the file's checksum, followed by the model's description.
#[derive(Serialize)]
struct Checksummed<'a, T> {
    checksum: &'a str,
    #[serde(flatten)]
    description: &'a T,
}

/// The header of a safetensors file, and the sizes of the two regions that follow it.
struct FileLayout {
    header: Vec<u8>,
    key_bytes: u64,
    value_bytes: u64,
}

/// A stretch of the file that is written in order, with its running CRC.
struct Region {
    offset: u64,
    end: u64,
    crc: Hasher,
}

/// Writes the file and returns its size. `source` gives rows in the key order of `contents`.
pub fn write(
    source: &mut dyn WeightSource,
    parameters: &[Parameter],
    seed: u64,
    contents: Contents,
    description: &impl Serialize,
    output: &OutputFile<'_>,
) -> Result<u64> {
    check_names(parameters, contents, output)?;
    let mut row_counts = Vec::new();
    for (table, parameter) in parameters.iter().enumerate() {
        let is_hashed = fixed_shape(parameter).is_none();
        row_counts.push(is_hashed.then(|| source.row_count(table)).transpose()?);
    }
    let FileLayout { mut header, key_bytes, value_bytes } =
        FileLayout::new(parameters, &row_counts, contents, description)
            .ok_or_else(|| output.too_large())?;
    let mut keys = Region::new(header.len() as u64, key_bytes);
    let mut values = Region::new(keys.end, value_bytes);

    for (table, parameter) in parameters.iter().enumerate() {
        if row_counts[table].is_none() {
            sources::stream_all_values(source, table, parameter, seed, &mut |chunk| {
                values.write(chunk, output)
            })?;
            continue;
        }
        let mut last_key = None;
        source.rows(table, parameter.len(), &mut |chunk_keys, rows| {
            for key in chunk_keys.iter().map(|&key| contents.key_order().sort_key(key)) {
                if last_key.is_some_and(|last_key| last_key >= key) {
                    return Err(WRONG_ROWS);
                }
                last_key = Some(key);
            }
            keys.write(chunk_keys, output)?;
            values.write(rows, output)
        })?;
    }

    let mut crc = Hasher::new();
    crc.update(&header);
    for region in [&keys, &values] {
        if region.offset != region.end {
            return Err(WRONG_ROWS);
        }
        crc.combine(&region.crc);
    }
    checksum_digits(&mut header)
        .expect("the header has a checksum")
        .copy_from_slice(&format_checksum(crc));
    // Write the header last, so that an unfinished file never opens as a model.
    output.write_at(&header, 0)?;
    Ok(values.end)
}

/// Refuses tables whose names would give two entries of the header one name.
fn check_names(
    parameters: &[Parameter],
    contents: Contents,
    output: &OutputFile<'_>,
) -> Result<()> {
    let mut names = HashSet::from(["__metadata__".to_owned()]);
    for parameter in parameters {
        let keys = fixed_shape(parameter).is_none().then(|| keys_name(parameter));
        for name in keys.into_iter().chain([values_name(parameter, contents)]) {
            if let Some(name) = names.replace(name) {
                return Err(Location::file(output.path).refuse(format!(
                    "the name {} would occur twice in the file; give the table {} another name",
                    quoted(&name),
                    quoted(&parameter.table.name)
                )));
            }
        }
    }
    Ok(())
}

impl Region {
    fn new(start: u64, len: u64) -> Self {
        Self { offset: start, end: start + len, crc: Hasher::new() }
    }

    fn write<T: Pod>(&mut self, values: &[T], output: &OutputFile<'_>) -> Result<()> {
        for chunk in bytemuck::cast_slice(values).chunks(CHUNK_BYTES) {
            self.crc.update(chunk);
            self.offset = output.write_at(chunk, self.offset)?;
        }
        Ok(())
    }
}

impl FileLayout {
    /// Lays the file out. `row_counts` has the number of rows of each hashed table. Returns `None`
    /// if no file can be so large.
    fn new(
        parameters: &[Parameter],
        row_counts: &[Option<u64>],
        contents: Contents,
        description: &impl Serialize,
    ) -> Option<Self> {
        let (mut tensors, mut end) = (Vec::new(), 0);
        let mut add = |name: String, dtype: Dtype, shape: Vec<u64>| {
            let bytes = checked_byte_size(&shape, dtype.bitsize() as u64 / 8)?;
            let data_offsets = (end, end + bytes as usize);
            end = data_offsets.1;
            let shape = shape.into_iter().map(|len| len as usize).collect();
            tensors.push((name, TensorInfo { dtype, shape, data_offsets }));
            Some(bytes)
        };

        let key_type = match contents.key_order() {
            KeyOrder::Unsigned => Dtype::U64,
            KeyOrder::Signed => Dtype::I64,
        };
        let (mut key_bytes, mut value_bytes) = (0, 0);
        for (parameter, rows) in parameters.iter().zip(row_counts) {
            if let Some(rows) = *rows {
                key_bytes += add(keys_name(parameter), key_type, vec![rows])?;
            }
        }
        for (parameter, rows) in parameters.iter().zip(row_counts) {
            let hashed = rows.map(|rows| vec![rows, parameter.len() as u64]);
            let shape = hashed.or_else(|| fixed_shape(parameter))?;
            value_bytes += add(values_name(parameter, contents), Dtype::F32, shape)?;
        }

        let our_json = to_json(&Checksummed { checksum: BLANK_CHECKSUM, description });
        let metadata = HashMap::from([(METADATA_KEY.to_owned(), our_json)]);
        let mut json = to_json(&Metadata::new(Some(metadata), tensors).ok()?).into_bytes();
        json.resize(json.len().next_multiple_of(size_of::<u64>()), b' ');
        let header = [&(json.len() as u64).to_le_bytes(), json.as_slice()].concat();
        Some(Self { header, key_bytes, value_bytes })
    }
}
