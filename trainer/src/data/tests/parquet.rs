//! Parquet files, written here by the same crate.

use std::sync::Arc;

use ::parquet::basic::Encoding as Coding;
use ::parquet::data_type::{
    BoolType, ByteArray, ByteArrayType, DataType, DoubleType, FixedLenByteArrayType, Int64Type,
};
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

fn write<T: DataType>(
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
    for properties in [WriterProperties::default(), delta_strings()] {
        let dataset = Scratch::new().train(people(SCHEMA, properties, "Rome"));
        assert_eq!(dataset.encoding(), text.encoding());
        assert_eq!(everything(&dataset), everything(&text));
        assert_eq!(everything(&dataset).keys, [OSLO, ROME, ROME].repeat(2));
    }
}

#[test]
fn a_nested_column_is_refused_unless_it_is_left_out() {
    let file = people(&SCHEMA.replace(" (LIST)", ""), WriterProperties::default(), "Rome");
    assert_has(&Scratch::new().refusal(&file), r#"column "route" holds nested values"#);
    assert_eq!(Scratch::with("ignore = ['route']").train(&file).size().records, 6);
}

/// One group of two rows, which have this column and a label.
fn labelled<T: DataType>(column: &str, values: &[T::T], levels: Option<[&[i16]; 2]>) -> Vec<u8> {
    let schema = format!("message rows {{ {column}; required boolean label; }}");
    let (mut bytes, schema) = (Vec::new(), Arc::new(parse_message_type(&schema).unwrap()));
    let mut file = SerializedFileWriter::new(&mut bytes, schema, Arc::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    write::<T>(&mut group, values, levels.map(|it| it[0]), levels.map(|it| it[1]));
    write::<BoolType>(&mut group, &[false, true], None, None);
    group.close().unwrap();
    file.close().unwrap();
    bytes
}

#[test]
fn a_decimal_without_a_fraction_is_the_same_category_as_in_text() {
    let file = labelled::<Int64Type>("required int64 shop (DECIMAL(18, 0))", &[0, 120], None);
    let scratch = Scratch::with("categorical = ['shop']");
    let text = everything(&scratch.train("shop,label\n0,0\n120,1\n"));
    assert_eq!(everything(&scratch.train(file)), text);
}

#[test]
fn a_vector_in_half_precision_is_not_taken_for_keys() {
    let file = labelled::<FixedLenByteArrayType>(
        "repeated fixed_len_byte_array(2) vector (FLOAT16)",
        &[vec![0, 0x3c].into(), vec![0, 0x38].into()],
        Some([&[1, 1], &[0, 0]]),
    );
    assert_has(&Scratch::new().refusal(file), r#"column "vector" holds nested values or vectors"#);
}

#[test]
fn a_row_over_the_limit_is_a_bad_line() {
    let file = people(SCHEMA, WriterProperties::default(), &"x".repeat(5 << 20));
    assert_has(&Scratch::new().refusal(&file), "train:3: the row is longer than the limit");
    assert_eq!(Scratch::new().skipping().train(&file).size().skipped, 2);
}

#[test]
fn no_damaged_byte_causes_a_panic_or_loses_a_row() {
    let scratch = Scratch::new();
    for properties in [WriterProperties::default(), delta_strings()] {
        let intact = people(SCHEMA, properties, "Rome");
        assert_has(&scratch.refusal(&intact[..intact.len() - 1]), "the Parquet file is damaged");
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
