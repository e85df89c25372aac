//! One sample as a reader gives it, and as the cache stores it.
//!
//! ```text
//! label  weight  numbers  pixels  lengths  keys  values
//! ```
//!
//! The schema says which parts there are and how long, except for the last two, which fill the rest.

use twox_hash::XxHash3_64;

use super::schema::{Format, Label, Role, Schema};
use super::table::OutputType;
use super::value::{OwnedValue, Value};
use crate::error::{Location, Result, quoted};

/// A source of records: one file in one format.
pub(super) trait Reader {
    /// Fills `record`, which is empty, with the next one.
    fn read(&mut self, record: &mut Record) -> Result<Next>;

    /// Where the last record or bad line came from.
    fn place(&self) -> Location;

    /// The header, if rows above it are left out as a title.
    fn title_ends_at(&self) -> Option<Location> {
        None
    }

    /// The types of the values in [`Record::kept`].
    fn kept_types(&self) -> Vec<OutputType> {
        Vec::new()
    }
}

pub(super) enum Next {
    Record,
    /// What is wrong with a line, after which reading can go on.
    Bad(String),
    End,
}

/// Why a line gave no record.
#[derive(Debug)]
pub(super) enum Fault {
    Line(String),
    /// It puts other lines in doubt too, so skipping it would not help.
    File(String),
}

impl Fault {
    pub fn ambiguous_number(value: Value<'_>) -> Self {
        Self::File(format!(
            "{} may have a fraction or thousands, and no other number in the first rows settles which; \
             give --decimal . or --decimal ,",
            quoted(value.to_string())
        ))
    }
}

impl From<String> for Fault {
    fn from(problem: String) -> Self {
        Self::Line(problem)
    }
}

impl Next {
    pub fn of(parsed: Result<(), Fault>, reader: &impl Reader) -> Result<Self> {
        match parsed {
            Ok(()) => Ok(Self::Record),
            Err(Fault::Line(problem)) => Ok(Self::Bad(problem)),
            Err(Fault::File(problem)) => Err(reader.place().refuse(problem)),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Record {
    /// The class's label, if the target is classes.
    pub label: String,
    /// The target, if that is a number.
    pub target: f32,
    pub weight: Option<f64>,
    /// Not yet standardised. NaN stands for a missing value.
    pub numbers: Vec<f64>,
    pub pixels: Vec<u8>,
    /// For each field that has a list of keys, how many it has.
    pub lengths: Vec<u32>,
    pub keys: Vec<u64>,
    /// In LibSVM, one for each key.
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
    pub fn field(&self, field: usize, packing: &Packing) -> &[u64] {
        let sequences =
            packing.is_sequence[..field].iter().filter(|&&is_sequence| is_sequence).count();
        let in_sequences: usize =
            self.lengths[..sequences].iter().map(|&length| length as usize).sum();
        let length = if packing.is_sequence[field] { self.lengths[sequences] as usize } else { 1 };
        &self.keys[field - sequences + in_sequences..][..length]
    }
}

/// Stands for a label in the cache, which is written before the classes are known and numbered.
pub(super) fn label_id(label: &str) -> u64 {
    XxHash3_64::oneshot(label.as_bytes())
}

/// The sizes of the parts of a schema's packed records.
pub(super) struct Packing {
    pub label: Label,
    has_weight: bool,
    numbers: usize,
    pixels: usize,
    sequences: usize,
    /// For each field of a table.
    pub is_sequence: Vec<bool>,
    pub is_libsvm: bool,
}

/// A view of a packed record. Its numbers are little-endian.
pub(super) struct Packed<'a> {
    /// A label's id, or the bits of a number.
    pub label: u64,
    pub weight: &'a [[u8; 8]],
    pub numbers: &'a [[u8; 8]],
    pub pixels: &'a [u8],
    pub lengths: &'a [[u8; 4]],
    pub keys: &'a [[u8; 8]],
    pub values: &'a [[u8; 4]],
}

impl Packing {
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

    /// For `predict`, which reads no label and no weight, and gives a missing id no key.
    pub fn unlabelled(schema: &Schema) -> Self {
        let is_sequence: Vec<bool> = schema
            .fields()
            .map(|(_, column)| column.has_key_list() || column.id_limit.is_some())
            .collect();
        let sequences = is_sequence.iter().filter(|&&is_sequence| is_sequence).count();
        Self { label: Label::None, has_weight: false, is_sequence, sequences, ..Self::new(schema) }
    }

    /// How many more bytes a record takes than it would with numbers of 32 bits.
    pub fn bytes_for_precision(&self) -> usize {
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
        put(out, &record.numbers, f64::to_le_bytes);
        out.extend_from_slice(&record.pixels);
        put(out, &record.lengths, u32::to_le_bytes);
        put(out, &record.keys, u64::to_le_bytes);
        put(out, &record.values, f32::to_le_bytes);
    }

    /// `None` if the bytes were not packed in this way.
    pub fn unpack<'a>(&self, bytes: &'a [u8]) -> Option<Packed<'a>> {
        let (label, mut rest) = bytes.split_first_chunk()?;
        let weight = take(&mut rest, self.has_weight.into())?;
        let numbers = take(&mut rest, self.numbers)?;
        let pixels = rest.split_off(..self.pixels)?;
        let lengths = take(&mut rest, self.sequences)?;
        let in_sequences: usize =
            lengths.iter().map(|&length| u32::from_le_bytes(length) as usize).sum();
        let pairs = if self.is_libsvm { rest.len() / size_of::<[u32; 3]>() } else { 0 };
        let keys = take(&mut rest, self.is_sequence.len() - self.sequences + in_sequences + pairs)?;
        let values = take(&mut rest, pairs)?;
        let label = u64::from_le_bytes(*label);
        rest.is_empty().then_some(Packed { label, weight, numbers, pixels, lengths, keys, values })
    }
}

fn put<T: Copy, const N: usize>(out: &mut Vec<u8>, values: &[T], bytes: impl Fn(T) -> [u8; N]) {
    let start = out.len();
    out.resize(start + values.len() * N, 0);
    for (place, &value) in out[start..].as_chunks_mut().0.iter_mut().zip(values) {
        *place = bytes(value);
    }
}

fn take<'a, const N: usize>(bytes: &mut &'a [u8], count: usize) -> Option<&'a [[u8; N]]> {
    Some(bytes.split_off(..count.checked_mul(N)?)?.as_chunks().0)
}
