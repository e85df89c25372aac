//! Writes the values of one column of a row group as text, row by row.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parquet::basic::{ConvertedType, Type as Physical};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{
    BoolType, ByteArray, ByteArrayType, DataType, DoubleType, FixedLenByteArrayType, FloatType,
    Int32Type, Int64Type, Int96Type,
};
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::record::Field;
use parquet::schema::types::ColumnDescPtr;

use super::malformed;
use super::pages::{Budget, Pages};
use crate::data::row::{LIST_SEPARATOR, normalised};
use crate::data::table::head::Form;

/// After a longer list, its memory is given back.
const KEPT_VALUES: usize = 1 << 10;
/// The limit of 256-bit decimals. The time to write one grows with the square of its length.
const MAX_DECIMAL_DIGITS: i32 = 77;

pub(super) trait Column: Send {
    /// Appends the next row's value, or about `room` bytes of it. Returns false at the end.
    fn write_next(&mut self, out: &mut Vec<u8>, room: usize) -> Result<bool>;
}

pub(super) fn open(
    file: &Arc<File>,
    chunk: &ColumnChunkMetaData,
    form: Form,
    budget: &Budget,
) -> Result<Box<dyn Column>> {
    let (pages, column) = (Pages::open(file, chunk, budget)?, chunk.column_descr_ptr());
    if column.converted_type() == ConvertedType::DECIMAL
        && column.type_precision() > MAX_DECIMAL_DIGITS
    {
        return Err(malformed("a decimal has too many digits"));
    }
    let parts = (pages, column, form);
    Ok(match chunk.column_type() {
        Physical::BOOLEAN => typed::<BoolType>(parts, |_, value| Ok(Field::Bool(value))),
        Physical::INT32 => {
            typed::<Int32Type>(parts, |column, value| Ok(Field::convert_int32(column, value)))
        }
        Physical::INT64 => {
            typed::<Int64Type>(parts, |column, value| Ok(Field::convert_int64(column, value)))
        }
        Physical::INT96 => {
            typed::<Int96Type>(parts, |column, value| Ok(Field::convert_int96(column, value)))
        }
        Physical::FLOAT => typed::<FloatType>(parts, |_, value| Ok(Field::Float(value))),
        Physical::DOUBLE => typed::<DoubleType>(parts, |_, value| Ok(Field::Double(value))),
        Physical::BYTE_ARRAY => typed::<ByteArrayType>(parts, convert_bytes),
        Physical::FIXED_LEN_BYTE_ARRAY => typed::<FixedLenByteArrayType>(parts, |column, value| {
            convert_bytes(column, value.into())
        }),
    })
}

type Convert<T> = fn(&ColumnDescPtr, <T as DataType>::T) -> Result<Field>;

struct Typed<T: DataType> {
    reader: ColumnReaderImpl<T>,
    column: ColumnDescPtr,
    convert: Convert<T>,
    form: Form,
    row_values: Arc<AtomicUsize>,
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    /// Those of one row that are not null.
    values: Vec<T::T>,
}

fn typed<T: DataType>(
    (pages, column, form): (Pages, ColumnDescPtr, Form),
    convert: Convert<T>,
) -> Box<dyn Column> {
    Box::new(Typed::<T> {
        row_values: pages.row_values.clone(),
        reader: ColumnReaderImpl::new(column.clone(), Box::new(pages)),
        column,
        convert,
        form,
        definitions: Vec::new(),
        repetitions: Vec::new(),
        values: Vec::new(),
    })
}

impl<T: DataType> Column for Typed<T> {
    fn write_next(&mut self, out: &mut Vec<u8>, room: usize) -> Result<bool> {
        self.row_values.store(0, Ordering::Relaxed);
        let Self { reader, definitions, repetitions, values, .. } = self;
        let (_, _, levels) =
            reader.read_records(1, Some(definitions), Some(repetitions), values)?;
        for value in values.drain(..) {
            if out.len() >= room {
                break;
            }
            write_value(&(self.convert)(&self.column, value)?, out, room)?;
            if self.form == Form::List {
                out.push(LIST_SEPARATOR as u8);
            }
        }
        values.shrink_to(KEPT_VALUES);
        for levels in [definitions, repetitions] {
            levels.clear();
            levels.shrink_to(KEPT_VALUES);
        }
        Ok(levels > 0)
    }
}

fn convert_bytes(column: &ColumnDescPtr, value: ByteArray) -> Result<Field> {
    match column.converted_type() {
        ConvertedType::DECIMAL if value.len() > MAX_DECIMAL_DIGITS as usize => {
            Err(malformed("a decimal has too many digits"))
        }
        ConvertedType::DECIMAL | ConvertedType::NONE => Field::convert_byte_array(column, value),
        _ => Ok(Field::Bytes(value)),
    }
}

fn write_value(value: &Field, out: &mut Vec<u8>, room: usize) -> std::io::Result<()> {
    match value {
        Field::Bytes(bytes) if bytes.len() >= room => out.write_all(&bytes.data()[..room]),
        Field::Bytes(bytes) => out.write_all(normalised(bytes.data()).as_bytes()),
        // With an exponent where that is shorter, since a long row of digits would pass for an id.
        Field::Float(number) => write!(out, "{number:?}"),
        Field::Double(number) => write!(out, "{number:?}"),
        // The crate ends a whole one with a point, and `12.` is neither an id nor the category `12`.
        Field::Decimal(_) => out.write_all(value.to_string().trim_end_matches('.').as_bytes()),
        _ => write!(out, "{value}"),
    }
}
