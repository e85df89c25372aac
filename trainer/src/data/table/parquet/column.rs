//! Decodes one column of a row group into typed values.

use std::fs::File;
use std::sync::Arc;

use jiff::SignedDuration;
use parquet::basic::{ConvertedType, LogicalType};
use parquet::column::reader::{self, ColumnReaderImpl, get_column_reader};
use parquet::data_type::{ByteArray, DataType, Int96};
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::record::Field as Printable;
use parquet::schema::types::ColumnDescPtr;

use super::malformed;
use super::pages::TolerantPageReader;
use super::types::{Conversion, Field};
use crate::data::value::time::{SECONDS_PER_DAY, Time, TimeKind};
use crate::data::value::{Structure, Value};

/// The longest decimal has 256 bits. There is a limit because the time to print a decimal grows
/// with the square of its length.
const MAX_DECIMAL_BYTES: usize = 32;
const MAX_DECIMAL_DIGITS: i32 = 77;

/// The values of one column in a batch of rows.
#[derive(Default)]
pub(super) struct ColumnBatch {
    values: Vec<Decoded>,
    /// For a column of lists, where each row's items start, and then where the last row's end.
    starts: Vec<usize>,
}

/// One decoded value, which owns any bytes that it has.
enum Decoded {
    Scalar(Value<'static>),
    String(ByteArray),
    /// Text that has no type yet, as in a CSV file.
    Text(ByteArray),
}

impl Decoded {
    #[inline(always)]
    fn get(&self) -> Value<'_> {
        match self {
            Self::Scalar(value) => *value,
            Self::String(bytes) => Value::String(bytes.data()),
            Self::Text(bytes) => Value::Text(bytes.data()),
        }
    }

    fn text(text: String) -> Self {
        Self::Text(text.into_bytes().into())
    }
}

impl ColumnBatch {
    #[inline(always)]
    pub fn value(&self, row: usize) -> Value<'_> {
        match self.starts.get(row..row + 2) {
            Some([start, end]) if start == end => Value::Null,
            Some([start, end]) => Value::List(end - start),
            _ => self.values[row].get(),
        }
    }

    #[inline]
    pub fn item(&self, row: usize, index: usize) -> Value<'_> {
        self.values[self.starts[row] + index].get()
    }
}

/// Reads one column of a row group, a batch of rows at a time.
pub(super) struct ColumnReader {
    reader: reader::ColumnReader,
    levels: Levels,
    converter: ValueConverter,
}

/// Parquet's definition and repetition levels, which say which values are null and where lists
/// begin.
struct Levels {
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    /// The definition level of a value that is not null.
    max_definition: i16,
    /// For a list, the definition level from which a row has an item.
    item_level: Option<i16>,
}

/// Turns a column's physical values into typed values.
struct ValueConverter {
    kind: Conversion,
    column: ColumnDescPtr,
}

impl ColumnReader {
    pub fn open(file: &Arc<File>, chunk: &ColumnChunkMetaData, field: &Field) -> Result<Self> {
        let pages = TolerantPageReader::open(file, chunk)?;
        let column = chunk.column_descr_ptr();
        if column.converted_type() == ConvertedType::DECIMAL
            && column.type_precision() > MAX_DECIMAL_DIGITS
        {
            return Err(malformed("a decimal has too many digits"));
        }
        let levels = Levels {
            definitions: Vec::new(),
            repetitions: Vec::new(),
            max_definition: column.max_def_level(),
            item_level: (field.structure == Structure::List).then_some(field.item_level),
        };
        let reader = get_column_reader(column.clone(), Box::new(pages));
        Ok(Self { reader, levels, converter: ValueConverter { kind: field.kind, column } })
    }

    /// Replaces `batch` with up to `rows` rows, and gives their number.
    pub fn read(&mut self, rows: usize, batch: &mut ColumnBatch) -> Result<usize> {
        use reader::ColumnReader as Typed;
        let (levels, converter) = (&mut self.levels, &self.converter);
        let scalar = |value| Ok(Decoded::Scalar(value));
        match &mut self.reader {
            Typed::BoolColumnReader(reader) => {
                levels.read(reader, rows, batch, |value| scalar(Value::Boolean(value)))
            }
            Typed::Int32ColumnReader(reader) => {
                levels.read(reader, rows, batch, |value| converter.int32(value))
            }
            Typed::Int64ColumnReader(reader) => {
                levels.read(reader, rows, batch, |value| converter.int64(value))
            }
            Typed::Int96ColumnReader(reader) => {
                levels.read(reader, rows, batch, |value| Ok(converter.int96(value)))
            }
            Typed::FloatColumnReader(reader) => {
                levels.read(reader, rows, batch, |value| scalar(Value::Float(value)))
            }
            Typed::DoubleColumnReader(reader) => {
                levels.read(reader, rows, batch, |value| scalar(Value::Double(value)))
            }
            Typed::ByteArrayColumnReader(reader) => {
                levels.read(reader, rows, batch, |value| converter.bytes(value))
            }
            Typed::FixedLenByteArrayColumnReader(reader) => {
                levels.read(reader, rows, batch, |value| converter.bytes(value.into()))
            }
        }
    }
}

impl Levels {
    /// Replaces `batch` with up to `rows` rows, places their nulls and lists by the levels, and
    /// returns the number of rows.
    fn read<T: DataType>(
        &mut self,
        reader: &mut ColumnReaderImpl<T>,
        rows: usize,
        batch: &mut ColumnBatch,
        convert: impl Fn(T::T) -> Result<Decoded>,
    ) -> Result<usize> {
        self.definitions.clear();
        self.repetitions.clear();
        batch.values.clear();
        batch.starts.clear();
        let mut stored = Vec::new();
        let (_, _, levels) = reader.read_records(
            rows,
            Some(&mut self.definitions),
            Some(&mut self.repetitions),
            &mut stored,
        )?;
        let mut stored = stored.into_iter();
        for index in 0..levels {
            let definition = self.definitions.get(index).copied().unwrap_or(0);
            if let Some(item_level) = self.item_level {
                if self.repetitions[index] == 0 {
                    batch.starts.push(batch.values.len());
                }
                if definition < item_level {
                    continue;
                }
            }
            batch.values.push(match definition.cmp(&self.max_definition) {
                std::cmp::Ordering::Less => Decoded::Scalar(Value::Null),
                std::cmp::Ordering::Equal => {
                    convert(stored.next().ok_or_else(|| malformed("a value is lacking"))?)?
                }
                std::cmp::Ordering::Greater => {
                    return Err(malformed("a definition level is out of range"));
                }
            });
        }
        if self.item_level.is_none() {
            return Ok(levels);
        }
        batch.starts.push(batch.values.len());
        Ok(batch.starts.len() - 1)
    }
}

impl ValueConverter {
    #[inline]
    fn int32(&self, value: i32) -> Result<Decoded> {
        Ok(match self.kind {
            Conversion::Unsigned => Decoded::Scalar(Value::Integer((value as u32).into())),
            Conversion::Printed => printed(&Printable::convert_int32(&self.column, value)),
            _ => self.signed(value.into()),
        })
    }

    #[inline]
    fn int64(&self, value: i64) -> Result<Decoded> {
        Ok(match self.kind {
            Conversion::Unsigned => Decoded::Scalar(Value::Integer((value as u64).into())),
            Conversion::Printed => printed(&Printable::convert_int64(&self.column, value)),
            _ => self.signed(value),
        })
    }

    /// Converts a signed integer, which may stand for a decimal, a date or a time.
    #[inline]
    fn signed(&self, value: i64) -> Decoded {
        let time = |elapsed, kind| Decoded::Scalar(Value::Time(Time { elapsed, kind }));
        match self.kind {
            Conversion::Decimal { scale } => decimal(value.into(), scale),
            Conversion::Date => time(
                SignedDuration::from_secs(value.saturating_mul(SECONDS_PER_DAY)),
                TimeKind::Date,
            ),
            Conversion::Time { kind, nanoseconds_per_unit: unit } => {
                let per_second = 1_000_000_000 / unit;
                time(
                    SignedDuration::new(value / per_second, (value % per_second * unit) as i32),
                    kind,
                )
            }
            _ => Decoded::Scalar(Value::Integer(value.into())),
        }
    }

    fn int96(&self, value: Int96) -> Decoded {
        if self.kind == Conversion::Printed {
            return printed(&Printable::convert_int96(&self.column, value));
        }
        // Spark's timestamps in far years are right only in microseconds, with the same wrapping
        // arithmetic that Spark used.
        let microseconds = value.to_micros();
        let rest = value.to_nanos().wrapping_sub(microseconds.wrapping_mul(1_000));
        let elapsed = SignedDuration::from_micros(microseconds) + SignedDuration::from_nanos(rest);
        Decoded::Scalar(Value::Time(Time { elapsed, kind: TimeKind::Timestamp }))
    }

    #[inline]
    fn bytes(&self, value: ByteArray) -> Result<Decoded> {
        let is_decimal = self.column.converted_type() == ConvertedType::DECIMAL;
        let is_half = || self.column.logical_type_ref() == Some(&LogicalType::Float16);
        Ok(match (self.kind, value.data()) {
            (Conversion::String, bytes) if bytes.is_ascii() || str::from_utf8(bytes).is_ok() => {
                Decoded::String(value)
            }
            (Conversion::String, _) => return Err(malformed("a string is not UTF-8")),
            (_, bytes) if is_decimal && !(1..=MAX_DECIMAL_BYTES).contains(&bytes.len()) => {
                return Err(malformed("a decimal has too many digits, or none"));
            }
            (Conversion::Decimal { scale }, bytes @ [first, ..]) if bytes.len() <= 16 => {
                let sign = i128::from(*first as i8 >> 7);
                decimal(
                    bytes.iter().fold(sign, |unscaled, &byte| unscaled << 8 | i128::from(byte)),
                    scale,
                )
            }
            (Conversion::Half, &[low, high]) => {
                Decoded::Scalar(Value::Float(half::f16::from_le_bytes([low, high]).to_f32()))
            }
            (Conversion::Uuid, bytes) if bytes.len() == 16 => {
                let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
                let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
                Decoded::String(groups.join("-").into_bytes().into())
            }
            (Conversion::Decimal { .. } | Conversion::Printed, _) if is_decimal || is_half() => {
                printed(&Printable::convert_byte_array(&self.column, value)?)
            }
            _ => Decoded::String(value),
        })
    }
}

/// Converts a decimal. A whole decimal keeps every digit, since it may be an id.
fn decimal(unscaled: i128, scale: i32) -> Decoded {
    match u32::try_from(scale).ok().and_then(|scale| 10i128.checked_pow(scale)) {
        Some(one) if unscaled % one == 0 => Decoded::Scalar(Value::Integer(unscaled / one)),
        // Both numbers convert to doubles exactly, so the quotient is the nearest double.
        Some(one) if unscaled.unsigned_abs() < 1 << 53 && scale <= 22 => {
            Decoded::Scalar(Value::Double(unscaled as f64 / one as f64))
        }
        _ => Decoded::text(format!("{unscaled}e{}", -i64::from(scale))),
    }
}

/// Converts a value to the text that the Parquet crate prints for it.
fn printed(value: &Printable) -> Decoded {
    let mut text = value.to_string();
    // The crate ends a whole decimal with a point.
    text.truncate(text.trim_end_matches('.').len());
    Decoded::text(text)
}
