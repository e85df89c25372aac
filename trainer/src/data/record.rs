//! One sample as a reader gives it, and as the cache stores it.
//!
//! ```text
//! label  weight  numbers  pixels  lengths  keys  values
//! ```
//!
//! The schema says which parts there are and how long, except for the last two, which fill the
//! rest.

use bytemuck::cast_slice;
use twox_hash::XxHash3_64;

use super::schema::{Format, Label, Role, Schema};
use super::value::{OutputType, OwnedValue, Value};
use crate::error::{Location, Result, quoted};
use crate::option_names::DECIMAL;

/// A source of records: one file in one format.
pub(super) trait RecordReader {
    /// Fills the empty `record` with the next record.
    fn read(&mut self, record: &mut Record) -> Result<ReadOutcome>;

    /// Where the last record or bad line came from.
    fn location(&self) -> Location;

    /// The location of the header, if rows above it are left out as a title.
    fn header_below_title(&self) -> Option<Location> {
        None
    }

    /// The types of the values in [`Record::kept`].
    fn kept_types(&self) -> Vec<OutputType> {
        Vec::new()
    }
}

/// What a reader found at its next line.
pub(super) enum ReadOutcome {
    Record,
    /// A bad line, and what is wrong with it. Reading can go on.
    Bad(String),
    End,
}

/// Why a line gave no record, and whether the line can be skipped.
#[derive(Debug)]
pub(super) enum RowError {
    /// Only this line is affected, so it can be skipped on request.
    BadLine(String),
    /// The problem puts other lines in doubt too, so skipping this line would not help.
    Fatal(String),
}

impl RowError {
    pub fn ambiguous_number(value: Value<'_>) -> Self {
        Self::Fatal(format!(
            "{} may have a fraction or thousands, and no other number in the first rows settles which; \
             give {DECIMAL} . or {DECIMAL} ,",
            quoted(value.to_string())
        ))
    }
}

impl From<String> for RowError {
    fn from(problem: String) -> Self {
        Self::BadLine(problem)
    }
}

impl ReadOutcome {
    pub fn of(parsed: Result<(), RowError>, reader: &impl RecordReader) -> Result<Self> {
        match parsed {
            Ok(()) => Ok(Self::Record),
            Err(RowError::BadLine(problem)) => Ok(Self::Bad(problem)),
            Err(RowError::Fatal(problem)) => Err(reader.location().refuse(problem)),
        }
    }
}

/// One parsed sample, before its numbers are scaled and its label is numbered.
#[derive(Debug, Default)]
pub(super) struct Record {
    /// The class's label, if the target is classes.
    pub label: String,
    /// The target, if that is a number.
    pub target: f32,
    pub weight: Option<f64>,
    /// The numbers, not yet standardised. NaN stands for a missing value.
    pub numbers: Vec<f64>,
    pub pixels: Vec<u8>,
    /// For each field that has a list of keys, how many it has.
    pub lengths: Vec<u32>,
    pub keys: Vec<u64>,
    /// In LibSVM, the feature value of each key.
    pub values: Vec<f32>,
    /// The values that `predict` copies to its output.
    pub kept: Vec<OwnedValue>,
}

impl Record {
    pub fn clear(&mut self) {
        self.label.clear();
        self.weight = None;
        self.numbers.clear();
        self.pixels.clear();
        self.lengths.clear();
        self.keys.clear();
        self.values.clear();
        self.kept.clear();
    }

    /// The keys of one field of a table.
    pub fn field(&self, field: usize, record_layout: &RecordLayout) -> &[u64] {
        let sequences =
            record_layout.is_sequence[..field].iter().filter(|&&is_sequence| is_sequence).count();
        let sequence_keys: usize =
            self.lengths[..sequences].iter().map(|&length| length as usize).sum();
        let length =
            if record_layout.is_sequence[field] { self.lengths[sequences] as usize } else { 1 };
        &self.keys[field - sequences + sequence_keys..][..length]
    }
}

/// The hash that stands for a label in the cache, which is written before the classes are known and
/// numbered.
pub(super) fn label_id(label: &str) -> u64 {
    XxHash3_64::oneshot(label.as_bytes())
}

/// The sizes of the parts of a schema's records, by which records are packed into bytes and
/// unpacked again.
pub(super) struct RecordLayout {
    pub label: Label,
    has_weight: bool,
    numbers: usize,
    pixels: usize,
    /// How many fields have a list of keys.
    sequences: usize,
    /// For each field of a table, whether the field has a list of keys rather than exactly one.
    pub is_sequence: Vec<bool>,
    pub is_libsvm: bool,
}

/// A view of a packed record. Its numbers are little-endian.
pub(super) struct PackedRecord<'a> {
    /// A label's id, or the bits of a number.
    pub label: u64,
    pub weight: &'a [[u8; 8]],
    pub numbers: &'a [[u8; 8]],
    pub pixels: &'a [u8],
    pub lengths: &'a [[u8; 4]],
    pub keys: &'a [[u8; 8]],
    pub values: &'a [[u8; 4]],
}

impl RecordLayout {
    pub fn new(schema: &Schema) -> Self {
        let is_sequence: Vec<bool> =
            schema.fields().map(|(_, column)| column.has_key_list()).collect();
        Self {
            label: schema.target,
            has_weight: schema.count(Role::Weight) > 0,
            numbers: schema.numbers(),
            pixels: schema.pixels(),
            sequences: is_sequence.iter().filter(|&&is_sequence| is_sequence).count(),
            is_sequence,
            is_libsvm: schema.format == Format::LibSvm,
        }
    }

    /// The layout for `predict`, which reads no label and no weight, and gives a missing id no key.
    pub fn unlabelled(schema: &Schema) -> Self {
        let is_sequence: Vec<bool> = schema
            .fields()
            .map(|(_, column)| column.has_key_list() || column.id_limit.is_some())
            .collect();
        let sequences = is_sequence.iter().filter(|&&is_sequence| is_sequence).count();
        Self { label: Label::None, has_weight: false, is_sequence, sequences, ..Self::new(schema) }
    }

    /// The layout for `evaluate`: that of `predict`, with the label.
    pub fn for_evaluation(schema: &Schema) -> Self {
        Self { label: schema.target, ..Self::unlabelled(schema) }
    }

    /// How many more bytes a record takes than it would with numbers of 32 bits.
    pub fn bytes_beyond_nominal(&self) -> usize {
        size_of::<f32>() * (self.numbers + usize::from(self.has_weight))
    }

    pub fn pack(&self, record: &Record, out: &mut Vec<u8>) {
        let label = match self.label {
            Label::Classes => label_id(&record.label),
            Label::Number => record.target.to_bits().into(),
            Label::Positive | Label::None => 0,
        };
        out.extend_from_slice(&label.to_le_bytes());
        if self.has_weight {
            out.extend_from_slice(&record.weight.unwrap_or(1.0).to_le_bytes());
        }
        // Outrigger builds only for little-endian hosts.
        out.extend_from_slice(cast_slice(&record.numbers));
        out.extend_from_slice(&record.pixels);
        out.extend_from_slice(cast_slice(&record.lengths));
        out.extend_from_slice(cast_slice(&record.keys));
        out.extend_from_slice(cast_slice(&record.values));
    }

    /// Returns `None` if the bytes were not packed with this layout.
    #[inline]
    pub fn unpack<'a>(&self, bytes: &'a [u8]) -> Option<PackedRecord<'a>> {
        let (label, mut rest) = bytes.split_first_chunk()?;
        let weight = split_off_values(&mut rest, self.has_weight.into())?;
        let numbers = split_off_values(&mut rest, self.numbers)?;
        let pixels = rest.split_off(..self.pixels)?;
        let lengths = split_off_values(&mut rest, self.sequences)?;
        let sequence_keys: usize =
            lengths.iter().map(|&length| u32::from_le_bytes(length) as usize).sum();
        let pairs = if self.is_libsvm { rest.len() / size_of::<[u32; 3]>() } else { 0 };
        let keys = split_off_values(
            &mut rest,
            self.is_sequence.len() - self.sequences + sequence_keys + pairs,
        )?;
        let values = split_off_values(&mut rest, pairs)?;
        let label = u64::from_le_bytes(*label);
        rest.is_empty().then_some(PackedRecord {
            label,
            weight,
            numbers,
            pixels,
            lengths,
            keys,
            values,
        })
    }
}

/// Removes `count` values of `N` bytes each from the front of `bytes`.
fn split_off_values<'a, const N: usize>(
    bytes: &mut &'a [u8],
    count: usize,
) -> Option<&'a [[u8; N]]> {
    Some(bytes.split_off(..count.checked_mul(N)?)?.as_chunks().0)
}
