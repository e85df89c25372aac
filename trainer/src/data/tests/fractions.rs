//! A category with a fraction has one key however its file was saved, unless its digits matter.

use super::*;
use crate::data::value::key::hash;

fn scratch() -> Scratch {
    Scratch::with("categorical = ['c']")
}

/// A table with semicolons, whose column `c` has these values, which spaces separate.
fn table(values: &str) -> String {
    let values = Vec::from_iter(values.split(' '));
    rows("c;label", values.len() as u64, |row| format!("{};{}", values[row as usize], row % 2))
}

fn keys(spellings: &str) -> Vec<u64> {
    spellings.split(' ').map(|spelling| hash(spelling.as_bytes())).collect()
}

#[test]
fn numbers_have_the_same_keys_and_schema_however_they_are_saved() {
    let clean = scratch().train(table("0.5 1.125 2 0.1"));
    let expected = keys("0.5 1.125 2 0.1");
    for values in [
        "0.500 1.125 2.000 0.100",
        "0,5 1,125 2 0,1",
        "0,500 1,125 2,000 0,100",
        "0.5 1.125 2.0 0.10",
        "5e-1 1.125e0 2e0 1.000000000000000056e-01",
    ] {
        let trained = scratch().train(table(values));
        assert_eq!(trained.encoding(), clean.encoding(), "{values}");
        assert_eq!(read_all(&trained).keys, expected, "{values}");
        assert_eq!(scratch().scored(table(values), &clean).unwrap().keys, expected, "{values}");
    }
    let scratch = scratch();
    assert_contains(
        &scratch.message(scratch.scored(table("1,125"), &clean)),
        "a fraction or thousands",
    );
}

#[test]
fn numbers_among_words_count_by_their_value_too() {
    let train = scratch().train(table("XL 10.50 007 1,000"));
    assert_eq!(read_all(&train).keys, keys("XL 10.5 007 1,000"));
    assert_eq!(scratch().scored(table("10,5 XL"), &train).unwrap().keys, keys("10.5 XL"));
}

#[test]
fn codes_keep_their_digits() {
    let many = Vec::from_iter((2..80).map(|minor| format!("1.{minor}"))).join(" ");
    for codes in [
        "1.1 1.10 2.0 2",
        "250.0 250.00",
        "V45.1 250.0 250.00 250",
        "038.9 38.9",
        "1.234567890123456781 1.234567890123456782",
        &many,
    ] {
        let train = scratch().train(table(codes));
        assert_eq!(read_all(&train).keys, keys(codes), "{codes}");
        let with_commas = scratch().scored(table(&codes.replace("1.", "1,")), &train);
        assert_eq!(with_commas.unwrap().keys[1], keys(codes)[1], "{codes}");
    }
}

#[test]
fn a_second_spelling_counts_however_late_but_not_in_a_file_that_is_saved_otherwise() {
    let late = format!("{}1.10", "1.1 ".repeat(12_000));
    assert_eq!(read_all(&scratch().train(table(&late))).keys[11_999..], keys("1.1 1.10"));

    let scratch = scratch();
    scratch.write("data/1", table("0.50 0.25"));
    scratch.write("data/2", table("0,5 0,25"));
    assert_eq!(read_all(&scratch.open("data").unwrap()).keys, keys("0.5 0.25 0.5 0.25"));
}

#[test]
fn codes_with_points_leave_the_decimal_comma_of_numbers_alone() {
    let scratch = Scratch::with("categorical = ['c']\nscaling = 'none'");
    let batch = read_all(&scratch.train("c;x;label\n1.1;0,5;0\n1.10;1.234;1\n1.125;2;0\n"));
    assert_eq!((batch.keys, batch.numbers), (keys("1.1 1.10 1.125"), vec![0.5, 1234.0, 2.0]));
}

#[test]
fn the_next_day_keeps_the_rule_and_does_not_merge_new_codes() {
    let scratch = scratch();
    let next =
        |saved: &Dataset, values, may_lose| scratch.continued(saved, &table(values), may_lose);
    let codes = scratch.train(table("1.1 1.10"));
    assert_eq!(read_all(&next(&codes, "1.10 1.20", false).unwrap()).keys, keys("1.10 1.20"));

    let numbers = scratch.train(table("1.1 1.2"));
    assert_eq!(read_all(&next(&numbers, "1,10 1,20", false).unwrap()).keys, keys("1.1 1.2"));
    assert_contains(&scratch.message(next(&numbers, "1.1 1.10", false)), "now holds codes");
    assert_eq!(read_all(&next(&numbers, "1.1 1.10", true).unwrap()).keys, keys("1.1 1.10"));
}

#[test]
fn a_model_that_stored_no_rule_keeps_its_keys() {
    let scratch = scratch();
    let mut older = scratch.train(table("0.50 0.25")).encoding().clone();
    older.schema.columns[0].fractions = None;
    let files = Files::pin(&[scratch.write("test", table("0.50 0,5 2.0"))], None).unwrap();
    let test = Dataset::for_testing(&files, &scratch.request, &older, &scratch.folder());
    assert_eq!(read_all(&test.unwrap()).keys, keys("0.50 0,5 2"));
}
