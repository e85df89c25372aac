//! The inputs of an ONNX graph: which columns the caller passes, and the nodes that scale the
//! numbers and turn the keys into row numbers.

use std::collections::BTreeMap;

use serde::Serialize;

use super::builder::{Attribute, Builder, Value, tensor};
use super::encoded::{Encoded, Gap, Piece};
use super::messages::{ML_DOMAIN, ValueInfoProto};
use crate::data::{InputColumn, RawInputs, RawNumber, Scaling};
use crate::model::{Graph, Lookup, Op};

const NUMBERS: &str = "numbers";
const KEYS: &str = "keys";
const LISTS: &str = "lists";
/// The row number that reads as zeros. A negative index counts from the end, and every table ends
/// with a row of zeros. The caller passes this as a missing id too, and to fill up a list.
const ZERO_ROW: i64 = -1;
/// The end of a slice that takes all the rest.
const END: usize = isize::MAX as usize;

/// The columns that a model reads, each with its position in one of the graph's inputs.
pub struct Inputs {
    raw: RawInputs,
    /// Maps a number's index in a batch's row to its position in the input of numbers.
    number_positions: BTreeMap<usize, usize>,
    /// Maps a field's index in a batch's row to its position in the input of keys.
    key_positions: BTreeMap<usize, usize>,
    /// The same for the input of lists.
    list_positions: BTreeMap<usize, usize>,
}

/// Some fields of a lookup whose lists are filled up to one length.
pub struct KeyLists {
    /// The position of each of these fields in the lookup.
    pub positions: Vec<usize>,
    /// The row of each key, as `[records, fields, length]`.
    pub row_numbers: Value,
    /// Whether each of those places holds a key, seen in training or not.
    pub has_key: Value,
}

/// The columns of the inputs, in order, as the file's metadata lists them.
#[derive(Serialize)]
pub struct Columns<'a> {
    numbers: Vec<&'a InputColumn>,
    keys: Vec<&'a InputColumn>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    lists: Vec<&'a InputColumn>,
    #[serde(skip_serializing_if = "Option::is_none")]
    separator: Option<char>,
}

impl Inputs {
    /// Finds the columns that `graph` reads. The error says why they cannot be passed.
    pub fn new(raw: RawInputs, graph: &Graph) -> Result<Self, String> {
        let numbers = graph.nodes.iter().flat_map(|node| match &node.op {
            Op::Numbers(numbers) => numbers.as_slice(),
            _ => &[],
        });
        let numbers = numbers.copied().filter(|&number| raw.numbers[number].column.is_some());
        let (lists, keys) = (graph.lookups.iter().flat_map(Lookup::fields))
            .filter(|&field| raw.fields[field].column.is_some())
            .partition(|&field| raw.fields[field].has_key_list);
        let [number_positions, key_positions, list_positions] =
            [numbers.collect(), keys, lists].map(positions);
        if number_positions.is_empty() && key_positions.is_empty() && list_positions.is_empty() {
            return Err("it reads no column".into());
        }
        Ok(Self { raw, number_positions, key_positions, list_positions })
    }

    pub fn columns(&self) -> Columns<'_> {
        let number = |&index: &usize| self.raw.numbers[index].column.as_ref();
        let key = |&index: &usize| self.raw.fields[index].column.as_ref();
        Columns {
            numbers: self.number_positions.keys().filter_map(number).collect(),
            keys: self.key_positions.keys().filter_map(key).collect(),
            lists: self.list_positions.keys().filter_map(key).collect(),
            separator: self.raw.separator,
        }
    }

    /// Declares the inputs that have any columns.
    pub fn declarations(&self) -> Vec<ValueInfoProto> {
        let (numbers, keys) = (self.number_positions.len(), self.key_positions.len());
        let numbers = (numbers > 0).then(|| ValueInfoProto::batch::<f64>(NUMBERS, Some(numbers)));
        let keys = (keys > 0).then(|| ValueInfoProto::batch::<i64>(KEYS, Some(keys)));
        let lists = self.list_positions.len();
        let lists = (lists > 0).then(|| ValueInfoProto::batch_of_lists::<i64>(LISTS, lists));
        numbers.into_iter().chain(keys).chain(lists).collect()
    }

    /// Gives `width` zeros for each record.
    pub fn zeros(&self, onnx: &mut Builder, width: usize) -> Value {
        let input = match (self.number_positions.len(), self.key_positions.len()) {
            (0, 0) => LISTS,
            (0, _) => KEYS,
            _ => NUMBERS,
        };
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
                let salts = onnx.vector(lookup.salts().map(u64::cast_signed));
                let salted = onnx.op("Add", &[&keys, &salts]);
                let row_numbers = find_keys(onnx, &salted, table, rows);
                blank_dropped(onnx, row_numbers)
            }
            TableRows::Declared(rows) => {
                let ids = blank_dropped(onnx, keys);
                check_ids(onnx, &ids, rows)
            }
        })
    }

    /// Whether any field of `lookup` holds lists.
    pub fn has_lists(&self, lookup: &Lookup) -> bool {
        lookup.fields().any(|field| self.list_positions.contains_key(&field))
    }

    /// Like [`Self::row_numbers`], for fields with any number of keys. The fields with one key come
    /// first, as lists of length 1. Dropped fields are left out.
    pub fn key_lists(
        &self,
        onnx: &mut Builder,
        graph: &Graph,
        table: usize,
        rows: TableRows,
    ) -> Vec<KeyLists> {
        let lookup = graph.lookup(table);
        let (fields, salts) = (Vec::from_iter(lookup.fields()), Vec::from_iter(lookup.salts()));
        let zero_row = onnx.scalar(ZERO_ROW);
        let (mut blocks, mut flat_keys) = (Vec::new(), Vec::new());
        for (input, in_input) in [(KEYS, &self.key_positions), (LISTS, &self.list_positions)] {
            let is_in_input = |&position: &usize| in_input.contains_key(&fields[position]);
            let positions = Vec::from_iter((0..fields.len()).filter(is_in_input));
            if positions.is_empty() {
                continue;
            }
            let keys = onnx.select(input, positions.iter().map(|&at| in_input[&fields[at]]));
            let keys = if input == KEYS { onnx.add_axis(&keys, 2) } else { keys };
            let is_filler = onnx.op("Equal", &[&keys, &zero_row]);
            let salts = onnx.vector(positions.iter().map(|&at| salts[at].cast_signed()));
            let salts = onnx.add_axis(&salts, 1);
            let salted = onnx.op("Add", &[&keys, &salts]);
            flat_keys.push(onnx.op("Flatten", &[&salted]));
            blocks.push((positions, onnx.op("Shape", &[&keys]), onnx.op("Not", &[&is_filler])));
        }
        if blocks.is_empty() || rows == TableRows::Hashed(0) {
            return Vec::new();
        }
        // All the keys go through one node, since each such node holds a copy of the table's keys.
        let keys = onnx.concat(&flat_keys);
        let found = match rows {
            TableRows::Hashed(rows) => find_keys(onnx, &keys, table, rows),
            TableRows::Declared(rows) => check_ids(onnx, &keys, rows),
        };
        let (singles, axes) = (blocks[0].0.len(), onnx.indices([1]));
        let bounds: &[usize] = if blocks.len() == 1 { &[0, END] } else { &[0, singles, END] };
        let key_lists = |((positions, shape, has_key), bounds): ((_, Value, Value), &[usize])| {
            let (start, end) = (onnx.indices([bounds[0]]), onnx.indices([bounds[1]]));
            let flat = onnx.op("Slice", &[&found, &start, &end, &axes]);
            let found = onnx.op("Reshape", &[&flat, &shape]);
            let row_numbers = onnx.op("Where", &[&has_key, &found, &zero_row]);
            KeyLists { positions, row_numbers, has_key }
        };
        blocks.into_iter().zip(bounds.windows(2)).map(key_lists).collect()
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

/// Maps salted keys to row numbers. ONNX Runtime builds a hash map for a `LabelEncoder` when it
/// loads the model.
fn find_keys(onnx: &mut Builder, salted: &str, table: usize, rows: u64) -> Value {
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
    onnx.op_in(ML_DOMAIN, "LabelEncoder", &[salted], attributes)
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
