//! Pools the rows of fields that have any number of keys, as the CPU's layer does.

use std::ops::Range;

use super::builder::{Attribute, Builder, Value};
use super::inputs::KeyLists;
use crate::model::Pooling;

/// The rows that one table has for the keys of its lookup.
pub struct ListedRows {
    blocks: Vec<Block>,
    /// The position in the lookup of each field of the blocks.
    positions: Vec<usize>,
}

/// The fields of one [`KeyLists`].
struct Block {
    /// `[records, fields, length, width]`, with zeros where there is no key.
    rows: Value,
    /// `[records, fields, length, 1]`.
    has_key: Value,
}

impl ListedRows {
    /// Looks `lists` up in the table `values`.
    pub fn new(onnx: &mut Builder, values: &str, lists: &[KeyLists]) -> Self {
        let block = |lists: &KeyLists| Block {
            rows: onnx.op("Gather", &[values, &lists.row_numbers]),
            has_key: onnx.add_axis(&lists.has_key, 3),
        };
        Self {
            blocks: lists.iter().map(block).collect(),
            positions: lists.iter().flat_map(|lists| &lists.positions).copied().collect(),
        }
    }

    /// Pools each of these `fields` of the lookup, or all of them together if `is_merged`. Gives
    /// `[records, vectors, width]`.
    pub fn pool(
        &self,
        onnx: &mut Builder,
        fields: Range<usize>,
        is_merged: bool,
        pooling: Pooling,
    ) -> Value {
        // Reduces the lists of what `of_block` gives, in which `neutral` stands for no key.
        let reduce = |onnx: &mut Builder, op_type, neutral: f32, of_block: BlockValues| {
            let (neutral, axes) = (onnx.scalar(neutral), onnx.indices([2]));
            let reduce_block = |block| {
                let values = of_block(onnx, block, &neutral);
                onnx.op_with(op_type, &[&values, &axes], [("keepdims", Attribute::Int(0))])
            };
            let reduced: Vec<Value> = self.blocks.iter().map(reduce_block).collect();
            let all = onnx.concat(&reduced);
            // A dropped field is in no block, and gets one more vector at the end.
            let padding = onnx.indices([0, 0, 0, 0, 1, 0]);
            let padded = onnx.op("Pad", &[&all, &padding, &neutral]);
            let place = |field| self.positions.iter().position(|&position| position == field);
            let places = fields.clone().map(|field| place(field).unwrap_or(self.positions.len()));
            let (chosen, axes) = (onnx.select(&padded, places), onnx.indices([1]));
            if is_merged { onnx.op(op_type, &[&chosen, &axes]) } else { chosen }
        };
        let sum =
            |onnx: &mut Builder| reduce(onnx, "ReduceSum", 0.0, |_, block, _| block.rows.clone());
        let count = |onnx: &mut Builder| {
            reduce(onnx, "ReduceSum", 0.0, |onnx, block, _| onnx.cast::<f32>(&block.has_key))
        };
        match pooling {
            Pooling::Sum => sum(onnx),
            Pooling::None => unreachable!("a sequence that is not pooled has no pooling node"),
            Pooling::Mean => {
                let (sum, count, one) = (sum(onnx), count(onnx), onnx.scalar(1f32));
                let divisor = onnx.op("Max", &[&count, &one]);
                onnx.op("Div", &[&sum, &divisor])
            }
            Pooling::Max => {
                let largest = reduce(onnx, "ReduceMax", f32::MIN, |onnx, block, lowest| {
                    onnx.op("Where", &[&block.has_key, &block.rows, lowest])
                });
                let (count, zero) = (count(onnx), onnx.scalar(0f32));
                let has_key = onnx.op("Greater", &[&count, &zero]);
                onnx.op("Where", &[&has_key, &largest, &zero])
            }
        }
    }
}

/// Gives the values of a block that are reduced. Its last argument is the value for no key.
type BlockValues = fn(&mut Builder, &Block, &str) -> Value;
