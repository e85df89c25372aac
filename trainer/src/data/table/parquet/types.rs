//! What the columns of a Parquet file hold, by their physical and logical types.

use parquet::basic::{ConvertedType, LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::file::metadata::FileMetaData;
use parquet::schema::types::{ColumnDescriptor, Type, TypePtr};

use super::durations;
use crate::data::normalise::normalised;
use crate::data::value::time::TimeKind;
use crate::data::value::{OutputType, Structure};

/// pandas keeps its row numbers in columns whose names have this prefix.
const PANDAS_INDEX: &str = "__index_level_";

/// A column at the top of the file's schema.
pub(super) struct Field {
    pub name: String,
    pub structure: Structure,
    pub kind: Conversion,
    /// The index of this column among the file's stored leaf columns.
    pub leaf: usize,
    /// For a list, the definition level from which a row has an item.
    pub item_level: i16,
    /// Whether the column holds timestamps that are adjusted to UTC.
    is_utc: bool,
    physical: Physical,
}

/// How a column's stored values are converted to typed values.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Conversion {
    /// A boolean, a signed integer, a float, a timestamp of 96 bits, or bytes.
    Physical,
    Unsigned,
    Half,
    Decimal {
        scale: i32,
    },
    Date,
    Time {
        kind: TimeKind,
        nanoseconds_per_unit: i64,
    },
    String,
    Uuid,
    /// The text that the Parquet crate prints, whose hashes a model of format 1 holds.
    Printed,
}

impl Conversion {
    /// The conversion that gives the values which a model of format 1 was trained on.
    pub fn as_in_format_1(self) -> Self {
        if matches!(self, Self::Unsigned | Self::String) { self } else { Self::Printed }
    }

    fn of(column: &ColumnDescriptor) -> Self {
        let time = |kind, unit: &TimeUnit| Self::Time {
            kind,
            nanoseconds_per_unit: match unit {
                TimeUnit::MILLIS => 1_000_000,
                TimeUnit::MICROS => 1_000,
                TimeUnit::NANOS => 1,
            },
        };
        use ConvertedType as Converted;
        match (column.logical_type_ref(), column.converted_type()) {
            (Some(LogicalType::Timestamp(timestamp)), _) => {
                time(TimeKind::Timestamp, &timestamp.unit)
            }
            (Some(LogicalType::Time(clock)), _) => time(TimeKind::Span, &clock.unit),
            (Some(LogicalType::Float16), _) => Self::Half,
            (Some(LogicalType::Uuid), _) => Self::Uuid,
            (_, Converted::TIMESTAMP_MILLIS) => time(TimeKind::Timestamp, &TimeUnit::MILLIS),
            (_, Converted::TIMESTAMP_MICROS) => time(TimeKind::Timestamp, &TimeUnit::MICROS),
            (_, Converted::TIME_MILLIS) => time(TimeKind::Span, &TimeUnit::MILLIS),
            (_, Converted::TIME_MICROS) => time(TimeKind::Span, &TimeUnit::MICROS),
            (_, Converted::DATE) => Self::Date,
            (_, Converted::DECIMAL) => Self::Decimal { scale: column.type_scale() },
            (
                _,
                Converted::UINT_8 | Converted::UINT_16 | Converted::UINT_32 | Converted::UINT_64,
            ) => Self::Unsigned,
            (_, Converted::UTF8 | Converted::ENUM | Converted::JSON) => Self::String,
            _ => Self::Physical,
        }
    }
}

impl Field {
    pub fn output_type(&self) -> OutputType {
        let is_utc = self.is_utc;
        match (self.kind, self.physical) {
            _ if self.structure != Structure::Scalar => OutputType::String,
            (Conversion::Unsigned, _) => OutputType::Unsigned,
            (Conversion::Date, _) => OutputType::Date,
            (Conversion::Time { kind: TimeKind::Timestamp, nanoseconds_per_unit }, _) => {
                OutputType::Timestamp { has_nanoseconds: nanoseconds_per_unit == 1, is_utc }
            }
            (Conversion::Physical, Physical::INT96) => {
                OutputType::Timestamp { has_nanoseconds: false, is_utc }
            }
            (Conversion::Physical, Physical::BOOLEAN) => OutputType::Boolean,
            (Conversion::Physical, Physical::INT32 | Physical::INT64) => OutputType::Signed,
            (Conversion::Half, _) | (Conversion::Physical, Physical::FLOAT) => OutputType::Float,
            (Conversion::Physical, Physical::DOUBLE) => OutputType::Double,
            (Conversion::Physical, _) => OutputType::Binary,
            _ => OutputType::String,
        }
    }
}

/// Describes each top-level column of the file, except pandas's row numbers.
pub(super) fn fields(metadata: &FileMetaData) -> Vec<Field> {
    let (schema, durations) = (metadata.schema_descr(), durations::units(metadata));
    let leaves: Vec<usize> = (0..schema.num_columns()).collect();
    let by_root =
        leaves.chunk_by(|&a, &b| schema.get_column_root_idx(a) == schema.get_column_root_idx(b));
    let field = |leaves: &[usize]| {
        let (leaf, root, column) =
            (leaves[0], schema.get_column_root(leaves[0]), schema.column(leaves[0]));
        let duration = durations.get(schema.get_column_root_idx(leaf)).copied().flatten();
        let kind = match (Conversion::of(&column), duration) {
            (Conversion::Physical, Some(nanoseconds_per_unit)) => {
                Conversion::Time { kind: TimeKind::Span, nanoseconds_per_unit }
            }
            (kind, _) => kind,
        };
        Field {
            name: normalised(root.name()).trim().to_owned(),
            structure: if leaves.len() == 1 { structure(root, &column) } else { Structure::Nested },
            kind,
            leaf,
            item_level: 1 + i16::from(repetition(root) == Some(Repetition::OPTIONAL)),
            is_utc: matches!(column.logical_type_ref(), Some(LogicalType::Timestamp(timestamp)) if timestamp.is_adjusted_to_u_t_c),
            physical: column.physical_type(),
        }
    };
    by_root.map(field).filter(|field| !field.name.starts_with(PANDAS_INDEX)).collect()
}

fn structure(root: &Type, leaf: &ColumnDescriptor) -> Structure {
    let info = root.get_basic_info();
    let is_list = match children(root) {
        [] => repetition(root) == Some(Repetition::REPEATED),
        [items] => {
            info.converted_type() == ConvertedType::LIST
                && matches!(children(items), [] | [_])
                && children(items).iter().all(|item| item.is_primitive())
        }
        _ => false,
    };
    match leaf.max_rep_level() {
        0 if root.is_primitive() => Structure::Scalar,
        1 if is_list => Structure::List,
        _ => Structure::Nested,
    }
}

fn repetition(node: &Type) -> Option<Repetition> {
    let info = node.get_basic_info();
    info.has_repetition().then(|| info.repetition())
}

fn children(node: &Type) -> &[TypePtr] {
    if node.is_group() { node.get_fields() } else { &[] }
}
