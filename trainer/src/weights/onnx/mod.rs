//! Writes a model as one ONNX file, which scores raw numbers and keys as `predict` does.
//!
//! The whole file is laid out first, with gaps for the weights. So a model that the format cannot
//! hold is refused before a byte is written, and memory does not grow with the tables.

mod builder;
mod encoded;
mod inputs;
mod layers;
mod messages;
mod pooling;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::Pod;
use serde::Serialize;

use self::encoded::{Encoded, Gap, Piece};
use self::inputs::{Columns, Inputs};
use self::messages::{
    ML_DOMAIN, MODEL_GRAPH, ModelProto, OperatorSetIdProto, StringStringEntryProto,
};
use super::output::OutputFile;
use super::sources::{self, WRONG_ROWS, WeightSource};
use super::tensor::fixed_shape;
use crate::error::{Location, Result};
use crate::json::to_json;
use crate::model::{Description, Graph};

/// Protobuf's parsers refuse a message of 2 GiB, and also one that is a few bytes short of that.
const MAX_BYTES: u64 = (2 << 30) - (1 << 10);
const IR_VERSION: i64 = 9;
/// Each domain of operators, with its version. `LabelEncoder` takes tensors from version 4 on.
const OPERATOR_SETS: [(&str, i64); 2] = [("", 18), (ML_DOMAIN, 4)];

/// The JSON in the file's metadata, which tells the caller what to pass and what comes back.
#[derive(Serialize)]
struct Metadata<'a> {
    #[serde(flatten)]
    columns: Columns<'a>,
    classes: &'a [String],
}

/// The part of each gap in the file that is still to be filled.
struct Gaps<'a> {
    unfilled: HashMap<Gap, Range<u64>>,
    output: &'a OutputFile<'a>,
}

/// Writes the file and returns its size.
pub fn write(
    source: &mut dyn WeightSource,
    description: &Description,
    graph: &Graph,
    output: &OutputFile<'_>,
) -> Result<u64> {
    let mut row_counts = Vec::new();
    for (table, parameter) in graph.parameters.iter().enumerate() {
        let is_hashed = fixed_shape(parameter).is_none();
        row_counts.push(is_hashed.then(|| source.row_count(table)).transpose()?);
    }
    let model = lay_out(description, graph, &row_counts).map_err(|reason| {
        Location::file(output.path).refuse(format!(
            "the model cannot be exported as ONNX, since {reason}; \
             keep it as safetensors, and score with outrigger predict"
        ))
    })?;

    let mut gaps = Gaps::new(&model, output);
    for (table, parameter) in graph.parameters.iter().enumerate() {
        if !gaps.unfilled.contains_key(&Gap::Values(table)) {
            continue;
        } else if row_counts[table].is_none() {
            sources::stream_all_values(source, table, parameter, description.seed, &mut |chunk| {
                gaps.fill(Gap::Values(table), chunk)
            })?;
            continue;
        }
        let mut row_numbers = 0u64..;
        source.rows(table, parameter.len(), &mut |keys, rows| {
            let row_numbers: Vec<u64> = row_numbers.by_ref().take(keys.len()).collect();
            gaps.fill(Gap::Keys(table), keys)?;
            gaps.fill(Gap::RowNumbers(table), &row_numbers)?;
            gaps.fill(Gap::Values(table), rows)
        })?;
    }
    if !gaps.unfilled.values().all(Range::is_empty) {
        return Err(WRONG_ROWS);
    }
    // Write the start last. No message begins with a zero, so an unfinished file never opens.
    for (offset, piece) in model.pieces().collect::<Vec<_>>().into_iter().rev() {
        if let Piece::Bytes(bytes) = piece {
            output.write_at(bytes, offset)?;
        }
    }
    Ok(model.len())
}

/// Encodes all of the file but the weights. The error says why the format cannot hold the model.
fn lay_out(
    description: &Description,
    graph: &Graph,
    row_counts: &[Option<u64>],
) -> Result<Encoded, String> {
    let encoding = &description.encoding;
    let raw = encoding.raw_inputs().ok_or("it reads pictures or LibSVM files, and no table")?;
    let inputs = Inputs::new(raw, graph)?;
    let metadata = to_json(&Metadata { columns: inputs.columns(), classes: &encoding.classes });
    let operator_set =
        |(domain, version): (&str, i64)| OperatorSetIdProto { domain: domain.into(), version };
    let head = ModelProto {
        ir_version: IR_VERSION,
        producer_name: "outrigger".into(),
        opset_import: OPERATOR_SETS.map(operator_set).into(),
        metadata_props: vec![StringStringEntryProto { key: "outrigger".into(), value: metadata }],
    };
    let graph = layers::translate(graph, &inputs, row_counts)?;
    let model = Encoded::message(&head).with_field(MODEL_GRAPH, graph);
    if model.len() > MAX_BYTES {
        let mebibytes = model.len().div_ceil(1 << 20);
        return Err(format!("it would take {mebibytes} MiB, and a file must be under 2048 MiB"));
    }
    Ok(model)
}

impl<'a> Gaps<'a> {
    fn new(model: &Encoded, output: &'a OutputFile<'a>) -> Self {
        let gaps = model.pieces().filter_map(|(offset, piece)| match *piece {
            Piece::Gap(gap, len) => Some((gap, offset..offset + len)),
            Piece::Bytes(_) => None,
        });
        Self { unfilled: gaps.collect(), output }
    }

    /// Writes the next `values` of `gap`.
    fn fill<T: Pod>(&mut self, gap: Gap, values: &[T]) -> Result<()> {
        match self.unfilled.get_mut(&gap) {
            Some(room) if size_of_val(values) as u64 <= room.end - room.start => {
                room.start = self.output.write_at(values, room.start)?;
                Ok(())
            }
            _ => Err(WRONG_ROWS),
        }
    }
}
