//! Writes a table of scores as Parquet, a row group at a time.

use std::fs::File;
use std::io;
use std::sync::Arc;

use parquet::basic::{Compression, LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::data_type::{
    BoolType, ByteArray, ByteArrayType, DataType, DoubleType, FloatType, Int32Type, Int64Type,
};
use parquet::errors::Result;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::Type;

use super::writer::TableWriter;
use crate::data::{OutputType, OwnedValue, SECONDS_PER_DAY, Value};

/// A row group is written once its values take about this much memory.
const ROW_GROUP_BYTES: usize = 32 << 20;

/// Writes a table of scores as Parquet, and buffers one row group in memory.
pub(super) struct ParquetWriter<'a> {
    file: SerializedFileWriter<&'a File>,
    /// The type of each column, and its values in the current row group.
    columns: Vec<(OutputType, Vec<OwnedValue>)>,
    buffered_bytes: usize,
}

impl<'a> ParquetWriter<'a> {
    pub fn new(file: &'a File, names: &[String], types: &[OutputType]) -> io::Result<Self> {
        let fields = names.iter().zip(types).map(|(name, &kind)| field(name, kind).map(Arc::new));
        let schema = Type::group_type_builder("scores")
            .with_fields(fields.collect::<Result<_>>()?)
            .build()?;
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let file = SerializedFileWriter::new(file, schema.into(), properties.into())?;
        Ok(Self {
            file,
            columns: types.iter().map(|&kind| (kind, Vec::new())).collect(),
            buffered_bytes: 0,
        })
    }

    fn write_row_group(&mut self) -> Result<()> {
        let mut group = self.file.next_row_group()?;
        for (kind, values) in &mut self.columns {
            let mut column = group.next_column()?.expect("the schema has a column for each");
            write_column(&mut column, *kind, values)?;
            column.close()?;
            values.clear();
        }
        self.buffered_bytes = 0;
        group.close().map(drop)
    }
}

impl TableWriter for ParquetWriter<'_> {
    fn write_row(&mut self, values: &mut dyn Iterator<Item = Value<'_>>) -> io::Result<()> {
        for ((_, column), value) in self.columns.iter_mut().zip(values) {
            self.buffered_bytes += size_of::<OwnedValue>();
            if let Value::String(bytes) = value {
                self.buffered_bytes += bytes.len();
            }
            column.push(OwnedValue::new(value));
        }
        if self.buffered_bytes >= ROW_GROUP_BYTES {
            self.write_row_group()?;
        }
        Ok(())
    }

    fn finish(mut self) -> io::Result<()> {
        if self.buffered_bytes > 0 {
            self.write_row_group()?;
        }
        Ok(self.file.close().map(drop)?)
    }
}

fn field(name: &str, kind: OutputType) -> Result<Type> {
    let (physical, logical) = match kind {
        OutputType::Boolean => (Physical::BOOLEAN, None),
        OutputType::Signed => (Physical::INT64, None),
        OutputType::Unsigned => (Physical::INT64, Some(LogicalType::integer(64, false))),
        OutputType::Float => (Physical::FLOAT, None),
        OutputType::Double => (Physical::DOUBLE, None),
        OutputType::Date => (Physical::INT32, Some(LogicalType::Date)),
        OutputType::Timestamp { has_nanoseconds, is_utc } => {
            let unit = if has_nanoseconds { TimeUnit::NANOS } else { TimeUnit::MICROS };
            (Physical::INT64, Some(LogicalType::timestamp(is_utc, unit)))
        }
        OutputType::String => (Physical::BYTE_ARRAY, Some(LogicalType::String)),
        OutputType::Binary => (Physical::BYTE_ARRAY, None),
    };
    Type::primitive_type_builder(name, physical)
        .with_logical_type(logical)
        .with_repetition(Repetition::OPTIONAL)
        .build()
}

/// Writes one column of a row group. Every value must be null, or have the column's declared type.
fn write_column(
    column: &mut SerializedColumnWriter<'_>,
    kind: OutputType,
    values: &[OwnedValue],
) -> Result<()> {
    match kind {
        OutputType::Boolean => {
            write::<BoolType>(column, values, |value| value == Value::Boolean(true))
        }
        OutputType::Float => write::<FloatType>(column, values, |value| match value {
            Value::Float(number) => number,
            other => unreachable!("{other:?} in a column of floats"),
        }),
        OutputType::Double => write::<DoubleType>(column, values, |value| match value {
            Value::Double(number) => number,
            other => unreachable!("{other:?} in a column of doubles"),
        }),
        OutputType::Date => write::<Int32Type>(column, values, |value| integer(value, kind) as i32),
        OutputType::Signed | OutputType::Unsigned | OutputType::Timestamp { .. } => {
            write::<Int64Type>(column, values, |value| integer(value, kind) as i64)
        }
        OutputType::String | OutputType::Binary => {
            write::<ByteArrayType>(column, values, |value| match value {
                Value::String(bytes) if kind == OutputType::Binary => {
                    ByteArray::from(bytes.to_vec())
                }
                value => value.to_string().into_bytes().into(),
            })
        }
    }
}

/// What a column of this type stores for an integer or a time.
fn integer(value: Value<'_>, kind: OutputType) -> i128 {
    match (value, kind) {
        (Value::Integer(integer), _) => integer,
        (Value::Time(time), OutputType::Date) => (time.elapsed.as_secs() / SECONDS_PER_DAY).into(),
        (Value::Time(time), OutputType::Timestamp { has_nanoseconds: true, .. }) => {
            time.elapsed.as_nanos()
        }
        (Value::Time(time), _) => time.elapsed.as_micros(),
        (other, _) => unreachable!("{other:?} in a column of {kind:?}"),
    }
}

fn write<T: DataType>(
    column: &mut SerializedColumnWriter<'_>,
    values: &[OwnedValue],
    convert: impl Fn(Value<'_>) -> T::T,
) -> Result<()> {
    let values = || values.iter().map(OwnedValue::get);
    let definitions: Vec<i16> = values().map(|value| (value != Value::Null).into()).collect();
    let stored: Vec<T::T> = values().filter(|value| *value != Value::Null).map(convert).collect();
    column.typed::<T>().write_batch(&stored, Some(&definitions), None).map(drop)
}
