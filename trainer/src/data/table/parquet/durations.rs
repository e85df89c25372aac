//! Finds the unit of a duration. Parquet has no such type, so Arrow stores a bare integer, and
//! keeps the unit in its own schema: a FlatBuffer in the file's metadata.

use base64::Engine;
use parquet::file::metadata::FileMetaData;

const ARROW_SCHEMA: &str = "ARROW:schema";
// The numbers of the fields in Arrow's Message.fbs and Schema.fbs.
const MESSAGE_HEADER: usize = 2;
const SCHEMA_FIELDS: usize = 1;
const FIELD_TYPE_TAG: usize = 2;
const FIELD_TYPE: usize = 3;
const DURATION_UNIT: usize = 0;
const DURATION_TAG: u8 = 18;
const NANOSECONDS_PER_UNIT: [i64; 4] = [1_000_000_000, 1_000_000, 1_000, 1];
const DEFAULT_UNIT: u8 = 1;

/// For each column at the top of the schema that is a duration, the nanoseconds in its unit.
pub(super) fn units(metadata: &FileMetaData) -> Vec<Option<i64>> {
    let read = || {
        let pair = metadata.key_value_metadata()?.iter().find(|pair| pair.key == ARROW_SCHEMA)?;
        let bytes = base64::engine::general_purpose::STANDARD.decode(pair.value.as_ref()?).ok()?;
        // A marker and a length come before the message.
        let buffer = FlatBuffer(bytes.strip_prefix(&[0xff; 4])?.get(4..)?);
        let schema = buffer.follow(buffer.field(buffer.follow(0)?, MESSAGE_HEADER)?)?;
        let fields = buffer.follow(buffer.field(schema, SCHEMA_FIELDS)?)?;
        let unit = |index: usize| {
            let field = buffer.follow(fields + 4 + 4 * index)?;
            if buffer.bytes(buffer.field(field, FIELD_TYPE_TAG)?)? != [DURATION_TAG] {
                return None;
            }
            let unit =
                buffer.field(buffer.follow(buffer.field(field, FIELD_TYPE)?)?, DURATION_UNIT);
            let [unit] = unit.map_or(Some([DEFAULT_UNIT]), |unit| buffer.bytes(unit))?;
            NANOSECONDS_PER_UNIT.get(usize::from(unit)).copied()
        };
        let count = u32::from_le_bytes(buffer.bytes(fields)?) as usize;
        Some((0..count.min(metadata.schema_descr().num_columns())).map(unit).collect())
    };
    read().unwrap_or_default()
}

/// A bounds-checked reader for the few parts of the FlatBuffers format that Arrow's schema needs.
struct FlatBuffer<'a>(&'a [u8]);

impl FlatBuffer<'_> {
    fn bytes<const N: usize>(&self, position: usize) -> Option<[u8; N]> {
        self.0.get(position..)?.first_chunk().copied()
    }

    /// Where the offset at `position` points.
    fn follow(&self, position: usize) -> Option<usize> {
        Some(position + u32::from_le_bytes(self.bytes(position)?) as usize)
    }

    /// Where a table's field is, unless the field has its default value.
    fn field(&self, table: usize, number: usize) -> Option<usize> {
        let vtable =
            table.checked_add_signed(-(i32::from_le_bytes(self.bytes(table)?) as isize))?;
        let entry =
            |index: usize| self.bytes(vtable + 2 * index).map(u16::from_le_bytes).map(usize::from);
        let is_listed = 2 * (number + 2) < entry(0)?;
        entry(number + 2).filter(|&offset| is_listed && offset > 0).map(|offset| table + offset)
    }
}
