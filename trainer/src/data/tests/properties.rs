//! One table gives one schema, whatever its format and the order of its rows.

use std::sync::Arc;

use ::parquet::data_type::{BoolType, ByteArray, ByteArrayType, DoubleType, Int64Type};
use ::parquet::file::writer::SerializedFileWriter;
use ::parquet::schema::parser::parse_message_type;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::parquet::write;
use super::*;

/// The kind of values in a generated column.
#[derive(Clone, Copy, Debug)]
enum Kind {
    Count,
    Measure,
    /// Whole numbers, and a fraction in the last row alone.
    NearlyWhole,
    SignedHash,
    /// Whole numbers that must be refused in every form.
    ShortId,
    Word,
    Flag,
    Timestamp,
    Empty,
}

/// Describes one generated column of a random table.
#[derive(Clone, Copy, Debug)]
struct Recipe {
    kind: Kind,
    /// The percentage of the rows, from the first on, in which the column is missing.
    late_percent: u64,
    seed: u32,
}

impl Recipe {
    /// The value as a number, from which each format writes it.
    fn value(self, row: u64, rows: u64) -> Option<i64> {
        let bits = scrambled(u64::from(self.seed) << 32 | row);
        let is_missing =
            row * 100 < rows * self.late_percent || (bits.is_multiple_of(11) && row + 1 < rows);
        Some(match self.kind {
            _ if is_missing => return None,
            Kind::Empty => return None,
            Kind::Count | Kind::Word => (bits % 40) as i64,
            Kind::NearlyWhole => (bits % 40 * 8) as i64 + i64::from(row + 1 == rows),
            Kind::Measure => (bits % 80_000) as i64 - 40_000,
            Kind::SignedHash => scrambled(bits % 50) as i64,
            Kind::ShortId => (scrambled(bits % 50) >> 33) as i64,
            Kind::Flag => (bits % 2) as i64,
            Kind::Timestamp => 1_700_000_000_000 + (bits % 1_000_000_000) as i64,
        })
    }

    fn text(self, value: i64) -> String {
        match self.kind {
            Kind::Measure | Kind::NearlyWhole => (value as f64 / 8.0).to_string(),
            Kind::Word => format!("w {value}"),
            Kind::Flag => (value == 1).to_string(),
            Kind::Timestamp => jiff::Timestamp::from_millisecond(value).unwrap().to_string(),
            _ => value.to_string(),
        }
    }

    fn parquet_type(self) -> (&'static str, &'static str) {
        match self.kind {
            Kind::Measure | Kind::NearlyWhole | Kind::Empty => ("double", ""),
            Kind::Word => ("binary", "(STRING)"),
            Kind::Flag => ("boolean", ""),
            Kind::Timestamp => ("int64", "(TIMESTAMP(MILLIS,true))"),
            Kind::Count | Kind::SignedHash | Kind::ShortId => ("int64", ""),
        }
    }
}

fn as_text(columns: &[Recipe], order: &[u64], delimiter: char) -> Vec<u8> {
    let names: String = (0..columns.len()).map(|index| format!("f{index}{delimiter}")).collect();
    let count = order.len() as u64;
    let line = |position: u64| {
        let row = order[position as usize];
        let field = |column: &Recipe| {
            column.value(row, count).map(|value| column.text(value)).unwrap_or_default()
        };
        let fields: String =
            columns.iter().map(|column| format!("{}{delimiter}", field(column))).collect();
        format!("{fields}{}", row % 2)
    };
    rows(&format!("{names}label"), count, line).into_bytes()
}

fn as_parquet(columns: &[Recipe], order: &[u64]) -> Vec<u8> {
    let field = |(index, column): (usize, &Recipe)| {
        let (physical, logical) = column.parquet_type();
        format!("optional {physical} f{index} {logical};")
    };
    let fields: String = columns.iter().enumerate().map(field).collect();
    let schema =
        parse_message_type(&format!("message table {{ {fields} required int64 label; }}")).unwrap();
    let mut bytes = Vec::new();
    let mut file = SerializedFileWriter::new(&mut bytes, Arc::new(schema), Arc::default()).unwrap();
    for rows in order.chunks(5_000) {
        let mut group = file.next_row_group().unwrap();
        for column in columns {
            let values = || rows.iter().map(|&row| column.value(row, order.len() as u64));
            let levels: Vec<i16> = values().map(|value| value.is_some().into()).collect();
            let (levels, values) = (Some(&levels[..]), values().flatten());
            match column.parquet_type().0 {
                "double" => write::<DoubleType>(
                    &mut group,
                    &Vec::from_iter(values.map(|value| value as f64 / 8.0)),
                    levels,
                    None,
                ),
                "boolean" => write::<BoolType>(
                    &mut group,
                    &Vec::from_iter(values.map(|value| value == 1)),
                    levels,
                    None,
                ),
                "binary" => write::<ByteArrayType>(
                    &mut group,
                    &Vec::from_iter(values.map(|value| ByteArray::from(&*column.text(value)))),
                    levels,
                    None,
                ),
                _ => write::<Int64Type>(&mut group, &Vec::from_iter(values), levels, None),
            }
        }
        write::<Int64Type>(
            &mut group,
            &Vec::from_iter(rows.iter().map(|row| *row as i64 % 2)),
            None,
            None,
        );
        group.close().unwrap();
    }
    file.close().unwrap();
    bytes
}

fn recipes() -> impl Strategy<Value = Vec<Recipe>> {
    use Kind::*;
    let kinds = vec![
        Count,
        Count,
        Measure,
        Measure,
        NearlyWhole,
        SignedHash,
        SignedHash,
        ShortId,
        Word,
        Word,
        Flag,
        Timestamp,
        Empty,
    ];
    let recipe =
        (prop::sample::select(kinds), prop::sample::select(vec![0, 0, 50, 95]), any::<u32>());
    prop::collection::vec(
        recipe.prop_map(|(kind, late_percent, seed)| Recipe { kind, late_percent, seed }),
        1..6,
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// The larger tables have more rows than the provisional schema is taken from.
    #[test]
    fn a_table_has_one_schema_in_every_format_and_order(
        columns in recipes(),
        count in prop_oneof![20..300u64, 10_600..11_000u64],
        shuffle_seed in any::<u64>(),
    ) {
        let sorted: Vec<u64> = (0..count).collect();
        let mut shuffled = sorted.clone();
        shuffled.sort_by_key(|row| scrambled(row ^ shuffle_seed));
        let mut schemas = Vec::new();
        for order in [&sorted, &shuffled] {
            let read = |file: Vec<u8>| {
                let scratch = Scratch::new();
                scratch.write("train", file);
                match scratch.open("train") {
                    Ok(dataset) => Ok((dataset.encoding().clone(), read_all(&dataset))),
                    Err(crate::Error::Input { problem, .. }) => Err(problem),
                    Err(error) => panic!("{error}"),
                }
            };
            let csv = read(as_text(&columns, order, ','));
            prop_assert!(read(as_text(&columns, order, '\t')) == csv);
            prop_assert!(read(as_parquet(&columns, order)) == csv);
            schemas.push(csv.map(|(encoding, _)| (encoding.schema, encoding.fields)));
        }
        prop_assert_eq!(&schemas[0], &schemas[1]);
        let has_short_ids = columns.iter().any(|column| matches!(column.kind, Kind::ShortId));
        prop_assert!(schemas[0].is_ok() || has_short_ids, "{:?}", schemas[0]);
    }
}
