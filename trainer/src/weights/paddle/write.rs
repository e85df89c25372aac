//! Streams weights into a tar that Paddle's `from_tar` reads.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use prost::Message as _;

use super::{
    CONFIG_SUFFIX, Header, ParameterConfig, hashed_table_message, is_transposed, shape_of,
};
use crate::error::{Location, Result, quoted};
use crate::model::{Parameter, ParameterRole};
use crate::weights::output::OutputFile;
use crate::weights::sources::{self, ValueSink, WRONG_ROWS, WeightSource};
use crate::weights::tensor::checked_byte_size;
use crate::weights::transpose::{band_rows, transpose};

/// A tar is made of blocks of this size.
const BLOCK_BYTES: u64 = 512;

/// Refuses a model that the format cannot hold.
pub fn check_writable(parameters: &[Parameter], path: &Path) -> Result<()> {
    let mut owners = BTreeMap::new();
    for parameter in parameters {
        let (our_name, paddle_name) = (&parameter.table.name, name_of(parameter));
        let problem = if shape_of(parameter).is_none() {
            hashed_table_message(parameter)
        } else if let Some(other) = owners.insert(paddle_name, our_name) {
            let name = quoted(paddle_name);
            format!(
                "\"{other}\" and \"{our_name}\" would both be {name}; change their `paddle_names`"
            )
        } else if paddle_name.ends_with(CONFIG_SUFFIX) || member_header(paddle_name, 0).is_err() {
            format!(
                "{} cannot name a parameter in a tar; change `paddle_names`",
                quoted(paddle_name)
            )
        } else {
            continue;
        };
        return Err(Location::file(path).refuse(problem));
    }
    Ok(())
}

/// Writes the tar and returns its size. The gaps between the writes read as zeros, which are the
/// format's padding.
pub fn write(
    source: &mut dyn WeightSource,
    parameters: &[Parameter],
    seed: u64,
    output: &OutputFile<'_>,
) -> Result<u64> {
    let (mut end, mut headers) = (0, Vec::new());
    let mut add_member = |name: &str, size: u64| -> Result<u64> {
        let header = member_header(name, size).map_err(|cause| output.failure(cause))?;
        let start = end + header.len() as u64;
        headers.push((header, end));
        end = (start + size).next_multiple_of(BLOCK_BYTES);
        Ok(start)
    };
    for (table, parameter) in parameters.iter().enumerate() {
        let refuse = || Location::file(output.path).refuse(hashed_table_message(parameter));
        let (name, shape) = (name_of(parameter), shape_of(parameter).ok_or_else(refuse)?);
        let bytes = checked_byte_size(&shape, 4).ok_or_else(|| output.too_large())?;
        let header = Header { format: 0, value_bytes: 4, count: bytes / 4 };
        let start = add_member(name, size_of::<Header>() as u64 + bytes)?;
        let start = output.write_at(&[header], start)?;

        let stream_values =
            |sink: ValueSink<'_>| sources::stream_all_values(source, table, parameter, seed, sink);
        let written = if is_transposed(parameter) {
            write_transposed(stream_values, [shape[1], shape[0]], start, output)?
        } else {
            write_in_order(stream_values, start, output)?
        };
        if written != bytes {
            return Err(WRONG_ROWS);
        }

        let dims =
            if matches!(parameter.role, ParameterRole::Filters) { Vec::new() } else { shape };
        let config =
            ParameterConfig { name: name.to_owned(), size: header.count, dims }.encode_to_vec();
        let start = add_member(&format!("{name}{CONFIG_SUFFIX}"), config.len() as u64)?;
        output.write_at(&config, start)?;
    }
    let size = output.write_at(&[0u8; 2 * BLOCK_BYTES as usize], end)?;
    // Write the first header last. Paddle takes a tar that is cut between parameters for a complete
    // one, so an unfinished file must not look like a tar at all.
    for (header, offset) in headers.iter().rev() {
        output.write_at(header, *offset)?;
    }
    Ok(size)
}

fn name_of(parameter: &Parameter) -> &str {
    parameter.paddle_names.first().unwrap_or(&parameter.table.name)
}

/// Encodes a member's header in GNU's format, which has room for any size and any length of name.
fn member_header(name: &str, size: u64) -> io::Result<Vec<u8>> {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    let mut builder = tar::Builder::new(Vec::new());
    builder.append_data(&mut header, name, io::empty())?;
    Ok(builder.get_ref().clone())
}

/// Writes the values in the order in which `stream_values` gives them. Returns the number of bytes
/// written.
fn write_in_order(
    stream_values: impl FnOnce(ValueSink<'_>) -> Result<()>,
    start: u64,
    output: &OutputFile<'_>,
) -> Result<u64> {
    let mut next = start;
    stream_values(&mut |values| {
        next = output.write_at(values, next)?;
        Ok(())
    })?;
    Ok(next - start)
}

/// Takes a matrix row by row, and writes it column by column. Returns the number of bytes written.
fn write_transposed(
    stream_values: impl FnOnce(ValueSink<'_>) -> Result<()>,
    shape: [u64; 2],
    start: u64,
    output: &OutputFile<'_>,
) -> Result<u64> {
    let [rows, columns] = shape.map(|len| len as usize);
    let (mut band, mut transposed, mut rows_written) = (Vec::new(), Vec::new(), 0);
    stream_values(&mut |mut values| {
        while !values.is_empty() {
            let height = band_rows(columns).min(rows - rows_written);
            if height == 0 {
                return Err(WRONG_ROWS);
            }
            let (front, rest) = values.split_at(values.len().min(height * columns - band.len()));
            band.extend_from_slice(front);
            values = rest;
            if band.len() == height * columns {
                transposed.resize(band.len(), 0.0);
                transpose(&band, columns, &mut transposed, height);
                // A band of all the rows is contiguous in the file. Any other is written by column.
                let values_per_write = if height == rows { transposed.len() } else { height };
                for (column, values) in transposed.chunks(values_per_write).enumerate() {
                    output.write_at(values, start + 4 * (column * rows + rows_written) as u64)?;
                }
                rows_written += height;
                band.clear();
            }
        }
        Ok(())
    })?;
    Ok(4 * (rows_written * columns) as u64)
}
