//! The inputs of an ONNX graph: which columns the caller passes, and the nodes that scale the
//! numbers and turn the keys into row numbers.

use std::collections::BTreeMap;

use serde::Serialize;

use super::builder::{Attribute, Builder, Value, tensor};
use super::encoded::{Encoded, Gap, Piece};
use super::messages::{ML_DOMAIN, ValueInfoProto};
use crate::data::{InputColumn, RawInputs, RawNumber, Scaling};
use crate::error::quoted;
use crate::model::{Graph, Lookup, Op};

const NUMBERS: &str = "numbers";
const KEYS: &str = "keys";
/// The row number that reads as zeros. A negative index counts from the end, and every table ends
/// with a row of zeros. The caller passes this as a missing id too.
const ZERO_ROW: i64 = -1;

/// The columns that a model reads, each with its position in one of the graph's two inputs.
pub struct Inputs {
    raw: RawInputs,
    /// Maps a number's index in a batch's row to its position in the input of numbers.
    number_positions: BTreeMap<usize, usize>,
    /// Maps a field's index in a batch's row to its position in the input of keys.
    key_positions: BTreeMap<usize, usize>,
}

/// The columns of the two inputs, in order, as the file's metadata lists them.
#[derive(Serialize)]
pub struct Columns<'a> {
    numbers: Vec<&'a InputColumn>,
    keys: Vec<&'a InputColumn>,
}

impl Inputs {
    /// Finds the columns that `graph` reads. The error says why they cannot be passed.
    pub fn new(raw: RawInputs, graph: &Graph) -> Result<Self, String> {
        let numbers = graph.nodes.iter().flat_map(|node| match &node.op {
            Op::Numbers(numbers) => numbers.as_slice(),
            _ => &[],
        });
        let numbers = numbers.copied().filter(|&number| raw.numbers[number].column.is_some());
        let mut fields = Vec::new();
        for index in graph.lookups.iter().flat_map(Lookup::fields) {
            let Some(column) = &raw.fields[index].column else { continue };
            if raw.fields[index].has_key_list {
                return Err(format!("its column {} holds lists of keys", quoted(&column.name)));
            }
            fields.push(index);
        }
        let (number_positions, key_positions) = (positions(numbers.collect()), positions(fields));
        if number_positions.is_empty() && key_positions.is_empty() {
            return Err("it reads no column".into());
        }
        Ok(Self { raw, number_positions, key_positions })
    }

    pub fn columns(&self) -> Columns<'_> {
        let number = |&index: &usize| self.raw.numbers[index].column.as_ref();
        let key = |&index: &usize| self.raw.fields[index].column.as_ref();
        Columns {
            numbers: self.number_positions.keys().filter_map(number).collect(),
            keys: self.key_positions.keys().filter_map(key).collect(),
        }
    }

    /// Declares the inputs that have any columns.
    pub fn declarations(&self) -> Vec<ValueInfoProto> {
        let (numbers, keys) = (self.number_positions.len(), self.key_positions.len());
        let numbers = (numbers > 0).then(|| ValueInfoProto::batch::<f64>(NUMBERS, Some(numbers)));
        let keys = (keys > 0).then(|| ValueInfoProto::batch::<i64>(KEYS, Some(keys)));
        numbers.into_iter().chain(keys).collect()
    }

    /// Gives `width` zeros for each record.
    pub fn zeros(&self, onnx: &mut Builder, width: usize) -> Value {
        let input = if self.number_positions.is_empty() { KEYS } else { NUMBERS };
        let records = onnx.op_with("Shape", &[input], [("end", Attribute::Int(1))]);
        let width = onnx.indices([width]);
        let shape = onnx.op_with("Concat", &[&records, &width], [("axis", Attribute::Int(0))]);
        onnx.op("ConstantOfShape", &[&shape])
    }

    /// Scales these numbers of a row in 64 bits, as the data's readers do.
    pub fn scaled_numbers(&self, onnx: &mut Builder, indices: &[usize]) -> Value {
        let Some(raw) = select(onnx, NUMBERS, &self.number_positions, indices) else {
            return self.zeros(onnx, indices.len());
        };
        let numbers: Vec<_> = indices.iter().map(|&index| &self.raw.numbers[index]).collect();
        let mut value = round_to_32_bits(onnx, &raw, &numbers);
        if self.raw.scaling == Scaling::Log {
            let logarithm = log1p_of_positive(onnx, &value);
            value = round_to_32_bits(onnx, &logarithm, &numbers);
        }
        if numbers.iter().any(|number| number.range.is_some()) {
            for (op_type, end, no_limit) in [("Max", 0, f64::MIN), ("Min", 1, f64::MAX)] {
                let limit = |number: &&RawNumber| number.range.map_or(no_limit, |range| range[end]);
                let limits = onnx.vector(numbers.iter().map(limit));
                value = onnx.op(op_type, &[&value, &limits]);
            }
        }
        let mean = onnx.vector(numbers.iter().map(|number| number.mean));
        let std = onnx.vector(numbers.iter().map(|number| number.std));
        let centred = onnx.op("Sub", &[&value, &mean]);
        let scaled = onnx.op("Div", &[&centred, &std]);

        // A missing value counts as the mean, and so does any value of a column that never varied.
        let is_constant =
            onnx.mask(numbers.iter().map(|number| number.std == 0.0 || number.column.is_none()));
        let is_missing = onnx.op("IsNaN", &[&raw]);
        let is_mean = onnx.op("Or", &[&is_missing, &is_constant]);
        let zero = onnx.scalar(0f64);
        let scaled = onnx.op("Where", &[&is_mean, &zero, &scaled]);
        onnx.cast::<f32>(&scaled)
    }

    /// Finds the row of each field of `table`'s lookup. The table has `rows` rows before its row of
    /// zeros. Returns `None` if every key reads as zeros.
    pub fn row_numbers(
        &self,
        onnx: &mut Builder,
        graph: &Graph,
        table: usize,
        rows: TableRows,
    ) -> Option<Value> {
        if rows == TableRows::Hashed(0) {
            return None;
        }
        let lookup = graph.lookup(table);
        let fields: Vec<usize> = lookup.fields().collect();
        let keys = select(onnx, KEYS, &self.key_positions, &fields)?;
        let is_dropped = fields.iter().map(|&field| self.raw.fields[field].column.is_none());
        let blank_dropped = |onnx: &mut Builder, row_numbers: Value| {
            if !is_dropped.clone().any(|is_dropped| is_dropped) {
                return row_numbers;
            }
            let (is_dropped, zero_row) = (onnx.mask(is_dropped.clone()), onnx.scalar(ZERO_ROW));
            onnx.op("Where", &[&is_dropped, &zero_row, &row_numbers])
        };
        Some(match rows {
            TableRows::Hashed(rows) => {
                let row_numbers = find_keys(onnx, &keys, lookup, table, rows);
                blank_dropped(onnx, row_numbers)
            }
            TableRows::Declared(rows) => {
                let ids = blank_dropped(onnx, keys);
                check_ids(onnx, &ids, rows)
            }
        })
    }
}

/// The number of rows of a sparse table, and how they are found.
#[derive(Clone, Copy, PartialEq)]
pub enum TableRows {
    Hashed(u64),
    Declared(u64),
}

/// Numbers the distinct `indices` in ascending order.
fn positions(mut indices: Vec<usize>) -> BTreeMap<usize, usize> {
    indices.sort_unstable();
    indices.dedup();
    indices.into_iter().zip(0..).collect()
}

/// Picks the columns with these `indices` from `input`. A dropped column is not in the input, and
/// gets the first column's values. Returns `None` if all the columns are dropped.
fn select(
    onnx: &mut Builder,
    input: &str,
    positions: &BTreeMap<usize, usize>,
    indices: &[usize],
) -> Option<Value> {
    if !indices.iter().any(|index| positions.contains_key(index)) {
        return None;
    } else if positions.keys().eq(indices) {
        return Some(input.into());
    }
    Some(onnx.select(input, indices.iter().map(|index| positions.get(index).map_or(0, |&at| at))))
}

fn round_to_32_bits(onnx: &mut Builder, value: &str, numbers: &[&RawNumber]) -> Value {
    if !numbers.iter().any(|number| number.is_32_bit) {
        return value.into();
    }
    let is_32_bit = onnx.mask(numbers.iter().map(|number| number.is_32_bit));
    let narrow = onnx.cast::<f32>(value);
    let rounded = onnx.cast::<f64>(&narrow);
    onnx.op("Where", &[&is_32_bit, &rounded, value])
}

/// Computes `ln(1 + max(x, 0))`. ONNX has no `log1p`, so this adds back the part of a small `x`
/// that the sum with 1 rounds away.
fn log1p_of_positive(onnx: &mut Builder, value: &str) -> Value {
    let (zero, one) = (onnx.scalar(0f64), onnx.scalar(1f64));
    let positive = onnx.op("Max", &[value, &zero]);
    let sum = onnx.op("Add", &[&positive, &one]);
    let kept = onnx.op("Sub", &[&sum, &one]);
    let lost = onnx.op("Sub", &[&positive, &kept]);
    let correction = onnx.op("Div", &[&lost, &sum]);
    let logarithm = onnx.op("Log", &[&sum]);
    onnx.op("Add", &[&logarithm, &correction])
}

/// Salts the keys and maps them to row numbers. ONNX Runtime builds a hash map for a
/// `LabelEncoder` when it loads the model.
fn find_keys(onnx: &mut Builder, keys: &str, lookup: &Lookup, table: usize, rows: u64) -> Value {
    let salts = onnx.vector(lookup.salts().map(u64::cast_signed));
    let salted = onnx.op("Add", &[keys, &salts]);
    let list = |gap: Gap| {
        let data = Encoded::new([Piece::Gap(gap, rows.saturating_mul(8))]);
        Attribute::Tensor(tensor::<i64>("", &[rows], data))
    };
    let default = Encoded::new([Piece::Bytes(ZERO_ROW.to_le_bytes().into())]);
    let attributes = [
        ("keys_tensor", list(Gap::Keys(table))),
        ("values_tensor", list(Gap::RowNumbers(table))),
        ("default_tensor", Attribute::Tensor(tensor::<i64>("", &[1], default))),
    ];
    onnx.op_in(ML_DOMAIN, "LabelEncoder", &[&salted], attributes)
}

/// Replaces each id that the table lacks with an index at which `Gather` fails. Otherwise a
/// negative id would count from the end, and the id `rows` would read as zeros.
fn check_ids(onnx: &mut Builder, ids: &str, rows: u64) -> Value {
    let (lowest, limit) = (onnx.scalar(ZERO_ROW), onnx.scalar(rows.cast_signed()));
    let is_too_low = onnx.op("Less", &[ids, &lowest]);
    let is_too_high = onnx.op("GreaterOrEqual", &[ids, &limit]);
    let is_wrong = onnx.op("Or", &[&is_too_low, &is_too_high]);
    let out_of_bounds = onnx.scalar(i64::MAX);
    onnx.op("Where", &[&is_wrong, &out_of_bounds, ids])
}
