//! Data for a saved model: to train it further, to test it, or to be scored.

use super::*;

const WEIGHTED: &str = "0,20,Oslo,1\n1,40,Rome,2\n1,20,Rome,1\n0,40,Oslo,3\n";

#[test]
fn settings_may_be_repeated_or_left_out_but_not_changed() {
    let spec = "categorical = ['age']\ngroups = { who = ['age'] }\nlabel = 'label'";
    let scratch = Scratch::with(spec);
    let first = scratch.train(PEOPLE);
    for same in [spec, ""] {
        assert!(
            Scratch::with(same).continued(&first, PEOPLE, false).unwrap().encoding()
                == first.encoding()
        );
    }
    let regression = DataRequirements { target: Target::Number, ..DataRequirements::default() };
    for (other, difference) in [
        (Scratch::with("ignore = ['city']"), r#"column "city""#),
        (Scratch::with("label = 'age'"), r#"column "age""#),
        (Scratch::with("groups = { who = ['city'] }"), r#"the group "who""#),
        (Scratch::with("scaling = 'none'"), "scaling"),
        (Scratch::with("classes = 3"), "the number of classes"),
        (Scratch::new().with_requirements(regression), "the kind of label"),
    ] {
        assert_contains(
            &other.message(other.continued(&first, PEOPLE, false)),
            &format!("differ in {difference};"),
        );
    }
}

#[test]
fn saved_columns_keep_their_roles_and_their_scale() {
    let scratch = Scratch::new();
    // Alone, these would be a numeric city and a single class.
    let more = scratch.continued(&scratch.train(PEOPLE), "label,city,age\n1,7,50\n1,8,70\n", false);
    let batch = read_all(&more.unwrap());
    assert_eq!((batch.labels, batch.numbers, batch.keys.len()), (vec![1.0; 2], vec![2.0, 4.0], 2));
}

#[test]
fn new_columns_come_after_the_saved_ones_wherever_the_file_has_them() {
    let scratch = Scratch::with("groups = { all = ['*'] }");
    let text = "home,height,city,age,label\nRome,1,Oslo,50,0\nOslo,3,Oslo,10,1\n";
    let more = scratch.continued(&scratch.train(PEOPLE), text, false).unwrap();
    let batch = read_all(&more);
    assert_eq!(
        (batch.numbers, batch.keys),
        (vec![2.0, -1.0, -2.0, 1.0], vec![OSLO, ROME, OSLO, OSLO])
    );
    assert_eq!(
        more.encoding().layout().groups["all"],
        Group { numbers: vec![0, 1], fields: vec![0, 1] }
    );
    assert_eq!(more.encoding().check(), Ok(()));
    assert_contains(
        &scratch.message(scratch.scored("Rome,1,Oslo,50\n", &more)),
        "give the file a header",
    );
}

#[test]
fn a_dropped_column_keeps_its_index_and_regains_it_when_it_returns() {
    const BOTH: &str = "home,city,label\nOslo,Rome,0\nRome,Oslo,1\n";
    const ONE: &str = "city,label\nRome,0\nOslo,1\n";
    let scratch = Scratch::new();
    let first_job = scratch.train(BOTH);
    assert_contains(
        &scratch.message(scratch.continued(&first_job, ONE, false)),
        r#"lacks the saved model's column "home""#,
    );

    let second_job = scratch.continued(&first_job, ONE, true).unwrap();
    let batch = read_all(&second_job);
    assert_eq!((batch.keys, batch.field_ends), (vec![ROME, OSLO], vec![0, 1, 1, 2]));
    let third_job = scratch.continued(&second_job, BOTH, false).unwrap();
    assert_eq!(read_all(&third_job), read_all(&first_job));
}

#[test]
fn a_column_that_never_varied_takes_its_role_from_the_new_data() {
    let scratch = Scratch::new();
    let first_job = scratch.train("zero,empty,other,x,label\n0,,unknown,1,0\n0,,unknown,3,1\n");
    let text = "zero,empty,other,x,label\n10,Oslo,0.5,1,0\n20,Rome,1.5,5,1\n";
    let second_job = scratch.continued(&first_job, text, false).unwrap();
    let batch = read_all(&second_job);
    assert_eq!(
        (batch.numbers, batch.keys),
        (vec![-1.0, -1.0, -1.0, 1.0, 3.0, 1.0], vec![OSLO, ROME])
    );
    assert_eq!(second_job.encoding().numbers_new_since(first_job.encoding()), [true, false]);
}

#[test]
fn a_table_without_names_keeps_its_positions_when_a_column_joins() {
    let scratch = Scratch::new();
    let first_job = scratch.train("1.5,,Oslo,0\n2.5,,Rome,1\n");
    let second_job =
        scratch.continued(&first_job, "1.5,Rome,Oslo,0\n2.5,Oslo,Rome,1\n", false).unwrap();
    assert_eq!(read_all(&second_job).keys, [OSLO, ROME, ROME, OSLO]);
    assert_eq!(scratch.scored("2,Rome,Oslo\n", &second_job).unwrap().keys, [OSLO, ROME]);
}

#[test]
fn a_header_is_never_scored() {
    let scratch = Scratch::new();
    let pairs = |header: &str| rows(header, 40, |row| format!("u{},i{}", row % 7, row % 5));
    let labelled =
        |header: &str| rows(header, 40, |row| format!("u{},i{},{}", row % 7, row % 5, row % 2));
    let named = scratch.train(labelled("user_id,item_id,label"));
    for (header, lacking) in [("user_id,product", "item_id"), ("buyer,thing", "user_id")] {
        assert_contains(
            &scratch.message(scratch.scored(pairs(header), &named)),
            &format!("lacks column \"{lacking}\""),
        );
    }
    assert_eq!(scratch.scored(pairs("u9,i9"), &named).unwrap().rows(), 41);

    let nameless = scratch.train(labelled(""));
    assert_contains(
        &scratch.message(scratch.scored(pairs("buyer,thing"), &nameless)),
        "may be a header",
    );
}

#[test]
fn without_a_header_columns_are_never_shifted() {
    let scratch = Scratch::with("label = 1\nweight = 4\nscaling = 'none'");
    let train = scratch.train(WEIGHTED);
    let stream = |content: &str| {
        scratch.write("new", content);
        scratch.stream("new", &train).map(|batch| (batch.numbers, batch.keys))
    };
    for whole_or_bare in ["0,30,Rome,1\n", "30,Rome\n"] {
        assert_eq!(stream(whole_or_bare).unwrap(), (vec![30.0], vec![ROME]));
    }
    for doubtful in ["0,30,Rome\n", "30,Rome,1\n", "30,Rome,\n"] {
        assert_contains(&scratch.message(stream(doubtful)), "new:1: with no header, 3 fields");
    }
    let unweighted = read_all(&scratch.test("1,30,Rome\n", &train).unwrap());
    assert_eq!((unweighted.labels, unweighted.keys), (vec![1.0], vec![ROME]));
}

#[test]
fn every_row_is_scored_also_one_of_bare_delimiters() {
    let scratch = Scratch::new();
    let train = scratch.train(PEOPLE);
    let batch = scratch.scored("age,city\n,\n20,Oslo\n\n,\n40,Rome\n,\n,\n", &train).unwrap();
    assert_eq!(batch.numbers, [0.0, -1.0, 0.0, 1.0, 0.0, 0.0]);
    assert_eq!(batch.keys, [MISSING_KEY, OSLO, MISSING_KEY, ROME, MISSING_KEY, MISSING_KEY]);

    let one_column = scratch.train("age,label\n20,0\n,\n40,1\n");
    assert_eq!(one_column.size().records, 2);
    let batch = scratch.scored("age\n20\n\n\"\"\n40\n", &one_column).unwrap();
    assert_eq!(batch.numbers, [-1.0, 0.0, 0.0, 1.0]);

    let declared = Scratch::new().with_requirements(DataRequirements {
        id_limits: vec![(None, 9)],
        ..DataRequirements::default()
    });
    let train = declared.train("a,b,label\n1,2,0\n3,4,1\n");
    let batch = declared.scored("a,b\n,\n5,\n", &train).unwrap();
    assert_eq!((batch.keys, batch.field_ends), (vec![5], vec![0, 0, 1, 1]));
}

#[test]
fn a_placeholder_does_not_make_later_quantities_categories() {
    let scratch = Scratch::new();
    let first = scratch.train("age,x,label\nunknown,1,0\nunknown,2,1\n");
    let next = scratch.continued(&first, "age,x,label\n20,1,0\n40,2,1\n", false).unwrap();
    let is_numeric_age = |column: &crate::data::schema::Column| {
        column.known_name() == Some("age") && column.role == Role::Number
    };
    assert!(next.encoding().schema.columns.iter().any(is_numeric_age));
}

#[test]
fn a_constant_column_becomes_yes_or_no_once_it_has_gaps() {
    let scratch = Scratch::new();
    let first_job = scratch.train("sale,fixed,label\n1,7,0\n1,7,1\n");
    let second_job =
        scratch.continued(&first_job, "sale,fixed,label\n1,9,0\n,9,1\n", false).unwrap();
    assert_eq!(read_all(&second_job).numbers, [1.0, 0.0, 0.0, 0.0]);
    assert_eq!(second_job.encoding().numbers_new_since(first_job.encoding()), [true, false]);
}

#[test]
fn a_column_that_joins_without_training_is_not_expected_to_match_trained_values() {
    let scratch = Scratch::new();
    let first_job = scratch.train(PEOPLE);
    let text = rows("age,city,shop,label", 20, |row| format!("20,Oslo,s{},{}", row % 3, row % 2));
    let files = Files::pin(&[scratch.write("more", text)], None).unwrap();
    let continued = |saved: &Dataset, will_train: bool| {
        let model = ContinuedModel {
            encoding: saved.encoding(),
            allows_lost_inputs_or_new_label: false,
            will_train,
        };
        let source = EncodingSource::Inferred(Some(model));
        Dataset::for_training(&files, &scratch.request, source, SINGLE_RANK, &scratch.folder())
            .unwrap()
    };
    // `predict` refuses data without any trained value only in a column that `repeats`.
    let repeats = |dataset: &Dataset| -> Vec<bool> {
        dataset.encoding().fields.iter().map(|stats| stats.repeats).collect()
    };
    let joined = continued(&first_job, false);
    assert_eq!(repeats(&joined), [true, false]);
    assert_eq!(repeats(&continued(&joined, false)), [true, false]);
    assert_eq!(repeats(&continued(&joined, true)), [true, true]);
}

#[test]
fn a_column_cannot_be_kept_twice_under_any_spelling() {
    let scratch = Scratch::new();
    let train = scratch.train(PEOPLE);
    let kept_types = |kept: [&str; 2]| {
        let files = Files::open(&[scratch.path("train")], None).unwrap();
        ScoringInput::new(files, train.encoding(), &scratch.request, &kept.map(String::from))
            .kept_types()
    };
    assert_eq!(kept_types(["city", "age"]).unwrap().len(), 2);
    for second in ["city", "CITY", "2"] {
        assert_eq!(
            scratch.message(kept_types(["city", second])),
            format!(
                "train:1: keep \"{second}\" names a column a second time; name each column once"
            )
        );
    }
}
