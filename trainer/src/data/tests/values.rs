//! A value keeps its meaning, wherever in the data it stands.

use super::*;

#[test]
fn a_column_is_what_all_of_its_values_show() {
    let late = |value: &dyn Fn(u64) -> String| {
        let row = |row: u64| format!("{},{}.5,{}", value(row), row % 9, row % 2);
        let dataset = Scratch::new().train(rows("late,x,label", 25_000, row));
        assert_eq!(dataset.size().records, 25_000);
        (roles(&dataset)[0], types(&dataset)[0])
    };
    let from =
        |row: u64, early: &str, later: String| if row < 10_100 { early.to_owned() } else { later };
    assert_eq!(late(&|row| from(row, "", format!("{row}.5"))), (Role::Number, ValueType::Float));
    assert_eq!(
        late(&|row| from(row, "0", format!("w{}", row % 5))),
        (Role::Category, ValueType::String)
    );
    assert_eq!(
        late(&|row| from(row, "-1", scrambled(row).to_string())),
        (Role::Category, ValueType::Integer)
    );
}

#[test]
fn a_column_that_only_later_files_have_is_missing_in_the_first() {
    let scratch = Scratch::with("scaling = 'none'");
    scratch.write("data/1", "a,label\n1,0\n");
    scratch.write("data/2", "b,a,label\n5,2,1\n");
    assert_eq!(read_all(&scratch.open("data").unwrap()).numbers, [1.0, 0.0, 2.0, 5.0]);
    scratch.write("data/3", "b,label\n5,1\n");
    assert_contains(
        &scratch.message(scratch.open("data")),
        r#"data/3:1: the header lacks column "a""#,
    );
}

#[test]
fn nan_is_a_missing_value() {
    let batch = |gap: &str| {
        read_all(
            &Scratch::new().train(format!("x,city,label\n1,Oslo,0\n{gap},{gap},1\n3,Rome,1\n")),
        )
    };
    assert_eq!(batch("").numbers, [-1.0, 0.0, 1.0]);
    assert!(batch("NaN") == batch("") && batch("nan") == batch(""));
}

#[test]
fn a_number_loses_no_precision_before_it_is_scaled() {
    // As 32-bit floats these would be equal.
    let batch = read_all(&Scratch::new().train("time,label\n1700000001,0\n1700000003,1\n"));
    assert_eq!(batch.numbers, [-1.0, 1.0]);
}

#[test]
fn an_id_has_one_key_however_it_is_spelt() {
    let scratch = Scratch::with("categorical = ['id']\nsequences = ['ids']");
    let text = "id,ids,label\n100000,100000.0,0\n1e+05,\"[1e+05, 100000]\",1\n100000.00,1.0E5,0\n\"100,000\",+100000,1\n";
    let mut keys = read_all(&scratch.train(text)).keys;
    assert_eq!(keys.len(), 9);
    keys.dedup();
    assert_eq!(keys.len(), 1);
}

#[test]
fn dates_are_read_in_the_order_that_their_file_shows() {
    let numbers = |dates: [&str; 3]| {
        let text = rows("day,label", 3, |row| format!("{},{}", dates[row as usize], row % 2));
        read_all(&Scratch::new().train(text)).numbers
    };
    let iso = numbers(["2024-01-02", "2024-01-31", "2024-03-01"]);
    assert_eq!(numbers(["02/01/2024", "31/01/2024", "01/03/2024"]), iso);
    assert_eq!(numbers(["1/2/2024", "1/31/2024", "3/1/2024"]), iso);
    assert_contains(
        &Scratch::new().refusal("day,label\n01/02/2024,0\n01/03/2024,1\n"),
        r#"train:2: the date "01/02/2024""#,
    );
}

#[test]
fn a_row_counts_in_proportion_to_its_weight() {
    let repeated = Scratch::new().train("x,label\n1,0\n1,0\n1,0\n9,1\n");
    for scale in [1.0, 1e-60, 1e30] {
        let text = format!("x,label,w\n1,0,{:e}\nword,7,0\n9,1,{scale:e}\n", 3.0 * scale);
        let weighted = Scratch::with("weight = 'w'").train(text);
        let [ours, theirs] = [&weighted, &repeated].map(|dataset| dataset.encoding().moments[0]);
        assert!((ours.mean - theirs.mean).abs() < 1e-12 && (ours.std - theirs.std).abs() < 1e-12);
        assert_eq!(read_all(&weighted).sample_weights, [1.5, 0.5]);
    }
    assert_contains(
        &Scratch::with("weight = 'w'").refusal("x,label,w\n1,0,0\n"),
        "no record has a weight above 0",
    );
}

#[test]
fn items_are_counted_by_their_weights() {
    let needs = DataRequirements {
        counted: Some("item".to_owned()),
        target: Target::None,
        ..DataRequirements::default()
    };
    let dataset = Scratch::with("weight = 'w'")
        .with_requirements(needs)
        .train("user,item,w\na,x,6\nb,x,2\nc,y,1\n");
    assert_eq!(read_all(&dataset).item_counts, [8.0 / 6.0, 4.0, 1.0]);
}

#[test]
fn a_time_beyond_those_of_training_counts_as_the_nearest_of_them() {
    let scratch = Scratch::new();
    let train = scratch.train("x,day,label\n1,2024-01-01,0\n3,2024-01-03,1\n");
    let later = scratch.scored("x,day\n5,2024-06-01\n2,2024-01-02\n0,2023-01-01\n", &train);
    assert_eq!(later.unwrap().numbers, [3.0, 1.0, 0.0, 0.0, -2.0, -1.0]);
}

#[test]
fn a_model_whose_data_had_thousands_points_takes_no_such_number_for_a_fraction() {
    let scratch = Scratch::with("scaling = 'none'");
    let train = scratch.train("x\tlabel\n1.234\t0\n2,5\t1\n0,5\t1\n");
    assert_eq!(read_all(&train).numbers, [1234.0, 2.5, 0.5]);
    let scored = |values: &str| scratch.scored(format!("x\tlabel\n{values}"), &train);
    assert_contains(&scratch.message(scored("2.500\t0\n")), "a fraction or thousands");
    assert_eq!(scored("2.500\t0\n0,5\t0\n").unwrap().numbers, [2500.0, 0.5]);
    assert_eq!(scored("2.500\t0\n0.5\t0\n").unwrap().numbers, [2.5, 0.5]);
}

#[test]
fn a_time_of_day_is_no_date() {
    let scratch = Scratch::new();
    let train = scratch.train("day,hour,label\n2024-01-01,08:00:00,0\n2024-01-03,09:00:00,1\n");
    for (row, words) in [
        ("12:00:00,12:00:00", r#"new:2: column "day" holds dates, but here it is "12:00:00""#),
        ("2024-01-02,2024-01-02", r#"column "hour" holds times of day or durations"#),
    ] {
        let scored = scratch.scored(format!("day,hour\n{row}\n"), &train);
        assert_contains(&scratch.message(scored), words);
    }
    let mixed = "day,label\n2024-01-01,0\n12:00:00,1\n2024-01-03,1\n";
    assert_contains(&scratch.refusal(mixed), r#"train:3: column "day" holds dates"#);
}

#[test]
fn a_missing_label_in_libsvm_suggests_no_column() {
    let message = Scratch::new().refusal("1 3:1\n0 4:1\n? 5:1\n");
    assert_contains(&message, "train:3: the label is missing; fill it in, or remove the line");
}

#[test]
fn a_flag_that_is_one_or_empty_has_two_values() {
    let batch = read_all(&Scratch::new().train("flag,constant,label\n1,1,0\n,1,1\n"));
    assert_eq!(batch.numbers, [1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn a_date_as_a_category_has_one_key_in_every_spelling() {
    let scratch = Scratch::with("categorical = ['day']");
    let train = scratch.train("day,label\n03/02/2024,0\n20/02/2024,1\n");
    let scored = scratch.scored("day\n2024-02-03\n2024-02-20\n", &train);
    assert_eq!(scored.unwrap().keys, read_all(&train).keys);
    assert_contains(
        &scratch.message(scratch.scored("day\n03/02/2024\n", &train)),
        "which of its numbers is the day",
    );
}
