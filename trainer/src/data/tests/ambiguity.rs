//! What cannot be known from the data is refused, and the message names the option that decides it.

use super::*;

/// The value of a column in each row.
type Values<T = u64> = fn(u64) -> T;

/// The role of a column of these values, or the refusal.
fn role_of(name: &str, value: impl Fn(u64) -> String) -> Result<Role, String> {
    let scratch = Scratch::new();
    scratch.write(
        "train",
        rows(&format!("{name},label"), 4_000, |row| format!("{},{}", value(row), row % 2)),
    );
    scratch.open("train").map(|dataset| roles(&dataset)[0]).map_err(|error| error.to_string())
}

#[test]
fn whole_numbers_that_may_be_ids_are_refused() {
    let columns: [(&str, Values); _] = [
        ("ad_id", |row| row % 3),
        ("UserID", |row| row % 3),
        ("shop", |row| row % 20),
        ("hash32", |row| scrambled(row) >> 32),
        ("scattered", |row| scrambled(row % 200) % 900_000 + 100_000),
        ("numbered", |row| scrambled(row) % 900),
        ("row", |row| row),
    ];
    for (name, value) in columns {
        let name_in_advice = name.to_lowercase();
        let message = role_of(name, |row| value(row).to_string()).unwrap_err();
        assert_contains(
            &message,
            &format!("categorical {name_in_advice} for ids, or numeric {name_in_advice}"),
        );
    }
    assert!(role_of("padded", |row| format!("{:04}", row % 30)).is_err());
    assert!(role_of("ad_id", |row| format!("{}.0", row % 30)).is_err());
}

#[test]
fn ordinary_quantities_need_no_option() {
    let columns: [(&str, Values); _] = [
        ("pixel", |row| scrambled(row) % 256),
        ("long_tail", |row| 10_000_000 / (1 + scrambled(row) % 1_000_000)),
        ("bell", |row| (0..6).map(|term| scrambled(6 * row + term) % 300).sum()),
        ("round", |row| scrambled(row) % 50 * 500),
        ("amount_paid", |row| scrambled(row) % 900),
        ("timestamp", |row| 1_700_000_000 + row),
    ];
    for (name, value) in columns {
        assert_eq!(role_of(name, |row| value(row).to_string()), Ok(Role::Number), "{name}");
    }
}

#[test]
fn long_whole_numbers_of_either_sign_are_ids() {
    for negatives in [0, 45, 55, 100] {
        let id = |row: u64| {
            format!("{}{}", if row % 100 < negatives { "-" } else { "" }, scrambled(row % 100) >> 1)
        };
        assert_eq!(role_of("x", id), Ok(Role::Category), "{negatives}% negative");
    }
    let rounded = role_of("x", |row| format!("{:e}", (scrambled(row % 100) >> 1) as f64));
    assert_contains(&rounded.unwrap_err(), "categorical x");
}

#[test]
fn numbers_with_many_words_among_them_are_refused() {
    for one_in in [10, 2] {
        let price =
            |row: u64| if row % one_in == 1 { "unknown".to_owned() } else { format!("{row}.5") };
        assert_contains(
            &role_of("price", price).unwrap_err(),
            r#"words such as "unknown"; pass categorical price"#,
        );
    }
    assert_eq!(role_of("code", |row| format!("{:x}", row % 50)), Ok(Role::Category));
}

#[test]
fn the_advised_option_repeats_what_the_model_file_names() {
    let text = "a_id,dept,label\n1,1,0\n2,2,1\n";
    assert_contains(
        &Scratch::with("categorical = ['dept']").refusal(text),
        "categorical dept,a_id for ids",
    );
    let numeric = Scratch::with("categorical = ['*']\nnumeric = ['a_id']").train(text);
    assert_eq!(roles(&numeric), [Role::Number, Role::Category, Role::Label]);
}

#[test]
fn a_label_that_is_in_doubt_is_refused() {
    let cases: [(&str, Values<String>, &str); _] = [
        (
            "class,a,click",
            |row| format!("c{},0.5,{}", row % 3, row % 2),
            "label class, label click",
        ),
        (
            "click,a,conversion",
            |row| format!("{},0.5,{}", row % 2, row / 50),
            "label click, label conversion",
        ),
        (
            "class,a,survived",
            |row| format!("{},0.5,{}", row % 3, row % 2),
            "label class, label survived",
        ),
        ("", |row| format!("{},{row}.5,{row}.25", row % 2), "column 3 holds fractions"),
        ("", |row| format!("{},{row}.5,w{}", row % 2, row % 5), "label 1, label 3"),
        ("", |row| format!("{},{row}.5,{}", row % 2, row / 50), "label 1, label 3"),
        ("a,sold,item_id", |row| format!("0.5,{},{}", row % 2, row % 4), "as with label sold"),
    ];
    for (header, row, advice) in cases {
        assert_contains(&Scratch::new().refusal(rows(header, 100, row)), advice);
    }
    let coordinates = rows("x,y,label", 100, |row| format!("{row}.5,{row}.25,{}", row % 2));
    assert_eq!(
        roles(&Scratch::new().train(coordinates)),
        [Role::Number, Role::Number, Role::Label]
    );
}

#[test]
fn a_first_row_that_may_be_a_header_is_refused() {
    let word = |number: u64| -> String {
        scrambled(number).to_le_bytes().iter().map(|byte| char::from(b'a' + byte % 26)).collect()
    };
    let words = rows("alpha,beta", 50, |row| format!("{},{}", word(row), word(row + 100)));
    let years = rows("2023,2024,shop", 50, |row| format!("{row}.5,{row}.25,s{}", row % 2));
    for text in [&words, &years] {
        assert_contains(
            &Scratch::with("label = 2").refusal(text),
            "train:1: this row may be a header",
        );
    }
    assert_eq!(Scratch::with("header = true").train(&years).size().records, 50);
}

#[test]
fn a_class_of_many_values_is_a_feature_beside_a_label() {
    assert_eq!(role_of("class", |row| format!("genre{}", row % 200)), Ok(Role::Category));
    let message = role_of("class", |row| format!("genre{}", row % 3)).unwrap_err();
    assert_contains(&message, "several columns could be the label");
}

#[test]
fn a_column_of_lists_does_not_make_the_comma_the_decimal_mark() {
    // The first price comes either among the rows that decide the mark, or long after them.
    for first_price in [1, 600] {
        let text = rows("price\ttags\tlabel", 700, |row| {
            let price = if row < first_price { "" } else { "1.125" };
            format!("{price}\t29,{}\t{}", row % 7, row % 2)
        });
        let line = first_price + 2;
        assert_contains(
            &Scratch::new().refusal(&text),
            &format!(r#"train:{line}: "1.125" may have a fraction or thousands"#),
        );
        let scratch = Scratch::with("sequences = ['tags']\nseparator = ','\nscaling = 'none'");
        let dataset = scratch.train(&text);
        assert_eq!(types(&dataset)[0], ValueType::Float);
        assert_eq!(read_all(&dataset).numbers[699], 1.125);
    }
}

#[test]
fn decimal_commas_between_tabs_are_read_where_nothing_is_ambiguous() {
    for (values, numbers) in [
        ("29,6\t1,125\t0\n3,5\t2\t1\n", [29.6, 1.125, 3.5, 2.0]),
        ("1.234,5\t1.125\t0\n3,5\t2\t1\n", [1234.5, 1125.0, 3.5, 2.0]),
        ("29,6\t2,5\t0\n1.125\t2\t1\n", [29.6, 2.5, 1125.0, 2.0]),
    ] {
        let dataset = Scratch::with("scaling = 'none'").train(format!("x\tz\tlabel\n{values}"));
        assert_eq!(read_all(&dataset).numbers, numbers, "{values}");
    }
}
