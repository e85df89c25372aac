//! Parquet files, written here by the same crate.

use std::sync::Arc;

use ::parquet::basic::{Compression, Encoding as Coding};
use ::parquet::data_type::{
    BoolType, ByteArray, ByteArrayType, DataType, DoubleType, FixedLenByteArrayType, Int32Type,
    Int64Type,
};
use ::parquet::file::metadata::KeyValue;
use ::parquet::file::properties::{WriterProperties, WriterVersion};
use ::parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use ::parquet::schema::parser::parse_message_type;

use super::*;

const SCHEMA: &str = "message people {
    optional double age;
    optional group route (LIST) { repeated group list { optional binary element (STRING); } }
    required boolean label;
}";
const AS_TEXT: &str = "age,route,label\n20,Oslo Rome,0\n,,1\n40,Rome,1\n";

pub(super) fn write<T: DataType>(
    group: &mut SerializedRowGroupWriter<&mut Vec<u8>>,
    values: &[T::T],
    definitions: Option<&[i16]>,
    repetitions: Option<&[i16]>,
) {
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<T>().write_batch(values, definitions, repetitions).unwrap();
    column.close().unwrap();
}

/// Two row groups, each with the rows of `AS_TEXT`. The last list has a null before its item.
fn people(schema: &str, properties: WriterProperties, last_city: &str) -> Vec<u8> {
    let (mut bytes, schema) = (Vec::new(), Arc::new(parse_message_type(schema).unwrap()));
    let mut file = SerializedFileWriter::new(&mut bytes, schema, properties.into()).unwrap();
    for _ in 0..2 {
        let mut group = file.next_row_group().unwrap();
        write::<DoubleType>(&mut group, &[20.0, 40.0], Some(&[1, 0, 1]), None);
        let cities = ["Oslo", "Rome", last_city].map(ByteArray::from);
        write::<ByteArrayType>(&mut group, &cities, Some(&[3, 3, 0, 2, 3]), Some(&[0, 1, 0, 0, 1]));
        write::<BoolType>(&mut group, &[false, true, true], None, None);
        group.close().unwrap();
    }
    file.close().unwrap();
    bytes
}

fn delta_strings() -> WriterProperties {
    let properties = WriterProperties::builder().set_writer_version(WriterVersion::PARQUET_2_0);
    let route = ["route", "list", "element"].map(String::from).to_vec();
    properties
        .set_dictionary_enabled(false)
        .set_column_encoding(route.into(), Coding::DELTA_LENGTH_BYTE_ARRAY)
        .build()
}

#[test]
fn parquet_reads_as_the_same_table_in_text_does() {
    let scratch = Scratch::with("sequences = ['route']");
    scratch.write("twice/1", AS_TEXT);
    scratch.write("twice/2", AS_TEXT);
    let text = scratch.open("twice").unwrap();
    let codecs = [
        Compression::SNAPPY,
        Compression::GZIP(Default::default()),
        Compression::BROTLI(Default::default()),
        Compression::LZ4,
        Compression::LZ4_RAW,
        Compression::ZSTD(Default::default()),
    ];
    let compressed = codecs.map(|codec| WriterProperties::builder().set_compression(codec).build());
    for properties in [WriterProperties::default(), delta_strings()].into_iter().chain(compressed) {
        let dataset = Scratch::new().train(people(SCHEMA, properties, "Rome"));
        assert_eq!(dataset.encoding(), text.encoding());
        assert_eq!(read_all(&dataset), read_all(&text));
        assert_eq!(read_all(&dataset).keys, [OSLO, ROME, ROME].repeat(2));
    }
}

#[test]
fn a_nested_column_is_refused_unless_it_is_left_out() {
    let file = people(&SCHEMA.replace(" (LIST)", ""), WriterProperties::default(), "Rome");
    assert_contains(&Scratch::new().refusal(&file), r#"column "route" holds nested values"#);
    assert_eq!(Scratch::with("ignore = ['route']").train(&file).size().records, 6);
}

/// One group of two rows, which have this column and a label.
fn labelled<T: DataType>(column: &str, values: &[T::T], levels: Option<[&[i16]; 2]>) -> Vec<u8> {
    labelled_with::<T>(column, values, levels, WriterProperties::default())
}

fn labelled_with<T: DataType>(
    column: &str,
    values: &[T::T],
    levels: Option<[&[i16]; 2]>,
    properties: WriterProperties,
) -> Vec<u8> {
    let end = if column.ends_with('}') { "" } else { ";" };
    let schema = format!("message rows {{ {column}{end} required boolean label; }}");
    let (mut bytes, schema) = (Vec::new(), Arc::new(parse_message_type(&schema).unwrap()));
    let mut file = SerializedFileWriter::new(&mut bytes, schema, properties.into()).unwrap();
    let mut group = file.next_row_group().unwrap();
    write::<T>(&mut group, values, levels.map(|levels| levels[0]), levels.map(|levels| levels[1]));
    write::<BoolType>(&mut group, &[false, true], None, None);
    group.close().unwrap();
    file.close().unwrap();
    bytes
}

#[test]
fn a_decimal_without_a_fraction_is_the_same_category_as_in_text() {
    let file = labelled::<Int64Type>("required int64 shop (DECIMAL(18, 0))", &[0, 120], None);
    let scratch = Scratch::with("categorical = ['shop']");
    let text = read_all(&scratch.train("shop,label\n0,0\n120,1\n"));
    assert_eq!(read_all(&scratch.train(file)), text);
}

#[test]
fn a_string_is_a_category_even_if_it_holds_digits() {
    let file = labelled::<ByteArrayType>(
        "required binary shop (STRING)",
        &["7".into(), "07".into()],
        None,
    );
    let dataset = Scratch::new().train(file);
    assert_eq!((roles(&dataset)[0], types(&dataset)[0]), (Role::Category, ValueType::String));
    let keys = read_all(&dataset).keys;
    assert_ne!(keys[0], keys[1]);
}

#[test]
fn a_list_of_floats_is_a_vector_of_numbers() {
    let scratch = Scratch::with("scaling = 'none'");
    let halves = [[0, 0x3c], [0, 0x38], [0, 0x40], [0, 0xbc]].map(|half| half.to_vec().into());
    let column = "repeated fixed_len_byte_array(2) vector (FLOAT16)";
    let file = labelled::<FixedLenByteArrayType>(column, &halves, Some([&[1; 4], &[0, 1, 0, 1]]));
    assert_eq!(read_all(&scratch.train(file)).numbers, [1.0, 0.5, 2.0, -1.0]);

    let column =
        "optional group vector (LIST) { repeated group list { optional double element; } }";
    let with_nulls =
        labelled::<DoubleType>(column, &[3.0, 5.0], Some([&[3, 2, 3, 0], &[0, 1, 1, 0]]));
    assert_eq!(read_all(&scratch.train(with_nulls)).numbers, [3.0, 0.0, 5.0, 0.0, 0.0, 0.0]);
    let ragged = labelled::<DoubleType>(column, &[0.5; 3], Some([&[3; 3], &[0, 1, 0]]));
    assert_contains(
        &scratch.refusal(ragged),
        r#"column "vector" holds vectors of several lengths"#,
    );
}

#[test]
fn a_time_means_the_same_in_every_unit() {
    let scratch = Scratch::with("scaling = 'none'");
    let days =
        |column: &str, per_day: i64| labelled::<Int64Type>(column, &[per_day, 3 * per_day], None);
    for file in [
        days("required int64 at (TIMESTAMP(MILLIS,true))", 86_400_000),
        days("required int64 at (TIMESTAMP(MICROS,false))", 86_400_000_000),
        days("required int64 at (TIMESTAMP(NANOS,true))", 86_400_000_000_000),
        labelled::<Int32Type>("required int32 at (DATE)", &[1, 3], None),
        b"at,label\n1970-01-02,0\n1970-01-04 00:00:00,1\n".to_vec(),
    ] {
        let dataset = scratch.train(file);
        assert_eq!(types(&dataset)[0], ValueType::Time);
        assert_eq!(read_all(&dataset).numbers, [86_400.0, 259_200.0]);
    }
}

#[test]
fn a_duration_has_the_unit_that_arrow_gives_it() {
    // pyarrow's schema for the columns `wait`, a duration in microseconds, and `label`.
    const SCHEMA: &str = "/////6gAAAAQAAAAAAAKAAwABgAFAAgACgAAAAABBAAMAAAACAAIAAAABAAIAAAABAAAAAIAAABEAAAA\
        BAAAANT///8AAAEGEAAAABwAAAAEAAAAAAAAAAUAAABsYWJlbAAAAAQABAAEAAAAEAAUAAgABgAHAAwA\
        AAAQABAAAAAAAAESEAAAABwAAAAEAAAAAAAAAAQAAAB3YWl0AAAGAAgABgAGAAAAAAACAAAAAAA=";
    let metadata = vec![KeyValue::new("ARROW:schema".to_owned(), SCHEMA.to_owned())];
    let properties = WriterProperties::builder().set_key_value_metadata(Some(metadata)).build();
    let file = labelled_with::<Int64Type>(
        "required int64 wait",
        &[1_500_000, 4_000_000],
        None,
        properties,
    );
    assert_eq!(read_all(&Scratch::with("scaling = 'none'").train(file)).numbers, [1.5, 4.0]);
}

#[test]
fn an_id_has_one_key_in_every_type_unless_a_double_has_rounded_it() {
    let scratch = Scratch::with("categorical = ['shop']");
    let train = scratch.train("shop,label\n7,0\n1234567890123456789,1\n");
    let keys = read_all(&train).keys;
    let integers =
        labelled::<Int64Type>("required int64 shop", &[7, 1_234_567_890_123_456_789], None);
    assert_eq!(scratch.scored(integers, &train).unwrap().keys, keys);
    let doubles =
        |second: f64| labelled::<DoubleType>("required double shop", &[7.0, second], None);
    assert_eq!(scratch.scored(doubles(f64::NAN), &train).unwrap().keys, [keys[0], MISSING_KEY]);
    assert_contains(
        &scratch.message(scratch.scored(doubles(1.2e18), &train)),
        r#"new:2: column "shop" holds whole numbers as ids"#,
    );
}

#[test]
fn no_damaged_byte_causes_a_panic_or_loses_a_row() {
    let scratch = Scratch::new();
    for properties in [WriterProperties::default(), delta_strings()] {
        let intact = people(SCHEMA, properties, "Rome");
        assert_contains(
            &scratch.refusal(&intact[..intact.len() - 1]),
            "the Parquet file is damaged",
        );
        let train = scratch.train(&intact);
        // The first five bytes tell the format.
        for (offset, flip) in (5..intact.len()).flat_map(|offset| [(offset, 2), (offset, 0xff)]) {
            let mut damaged = intact.clone();
            damaged[offset] ^= flip;
            let path = scratch.write("damaged", damaged);
            if let Ok(batch) = scratch.stream("damaged", &train) {
                assert_eq!(batch.rows(), 6, "offset {offset}");
            }
            fs::remove_file(path).unwrap();
        }
    }
}
