//! What the model file and the options make of columns.

use super::*;

#[test]
fn columns_are_chosen_by_name_or_number_and_options_come_first() {
    let expected = [Role::Label, Role::Category, Role::Category];
    assert_eq!(
        roles(&Scratch::with("label = 'AGE'\ncategorical = ['l*']").train(PEOPLE)),
        expected
    );
    assert_eq!(roles(&Scratch::with("label = 1\ncategorical = [3]").train(PEOPLE)), expected);

    let mut scratch = Scratch::with("label = 'age'");
    scratch.request.options.label = Some("lable".to_owned());
    assert_eq!(
        scratch.refusal(PEOPLE),
        r#"train:1: label "lable" is not a column; give a number from 1 to 3, or one of "age", "city", "label""#
    );
}

#[test]
fn the_model_file_names_the_columns_of_a_file_without_a_header() {
    let scratch =
        Scratch::with("columns = ['sold', 'note', 'city']\nlabel = 'sold'\nignore = ['note']");
    for text in ["1,x,Oslo\n0,y,Rome\n", "city,sold,note\nOslo,1,x\nRome,0,y\n"] {
        let batch = read_all(&scratch.train(text));
        assert_eq!((batch.labels, batch.keys), (vec![1.0, 0.0], vec![OSLO, ROME]));
    }
}

#[test]
fn a_sequence_has_any_number_of_keys() {
    for (spec, value) in [("", "Oslo  Rome Oslo"), ("separator = '|'", "Oslo|Rome | Oslo|")] {
        let scratch = Scratch::with(&format!("sequences = ['route']\n{spec}"));
        let batch =
            read_all(&scratch.train(format!("route,home,label\n{value},Rome,0\n,Oslo,1\n")));
        assert_eq!(batch.keys, [OSLO, ROME, OSLO, ROME, OSLO]);
        assert_eq!(batch.field_ends, [3, 4, 4, 5]);
    }
}

#[test]
fn sample_weights_are_read_and_checked() {
    let scratch = Scratch::with("weight = 'w'");
    let train = scratch.train("x,w,label\n1,4,0\n6,1,1\n");
    let batch = read_all(&train);
    assert_eq!((batch.sample_weights, batch.numbers), (vec![1.6, 0.4], vec![-0.5, 2.0]));
    assert_eq!(read_all(&scratch.test("x,label\n1,0\n", &train).unwrap()).sample_weights, [1.0]);
    for weight in ["-1", "", "inf"] {
        let message = scratch.refusal(format!("x,w,label\n1,1,0\n3,{weight},1\n"));
        assert_contains(&message, r#"train:3: column "w" holds sample weights"#);
    }
}

#[test]
fn groups_give_indices_among_the_numbers_and_fields() {
    const TEXT: &str = "user_id,item_price,label,item_id,user_age\na,1,0,x,20\nb,2,1,y,30\n";
    let scratch = Scratch::with("groups = { user = ['user*'], item = ['item_id', 'item*'] }");
    let layout = scratch.train(TEXT).encoding().layout();
    assert_eq!((layout.numbers, layout.fields, layout.classes), (2, 2, 2));
    assert_eq!(layout.groups["user"], Group { numbers: vec![1], fields: vec![0] });
    assert_eq!(layout.groups["item"], Group { numbers: vec![0], fields: vec![1] });
    assert_contains(
        &scratch.refusal(PEOPLE),
        r#""item_id" of the group "item" is none of the input columns"#,
    );
}

#[test]
fn ids_are_their_own_keys_below_a_declared_limit() {
    let limited = |group: Option<&str>, spec| {
        let id_limits = vec![(group.map(str::to_owned), 10)];
        Scratch::with(spec)
            .with_requirements(DataRequirements { id_limits, ..DataRequirements::default() })
    };
    let scratch = limited(Some("ids"), "groups = { ids = ['id'] }");
    let keys = read_all(&scratch.train("id,city,label\n9,Oslo,0\n0,Rome,1\n")).keys;
    assert_eq!(keys, [9, OSLO, 0, ROME]);
    let message = scratch.refusal("id,city,label\n9,Oslo,0\n10,Rome,1\n");
    assert_contains(&message, r#"train:3: column "id" holds whole numbers below 10"#);
    let beside_numbers =
        limited(Some("ids"), "categorical = ['id']\ngroups = { ids = ['id', 'age'] }");
    let train = beside_numbers.train("id,age,label\n9,20,0\n0,40,1\n");
    assert_eq!(roles(&train), [Role::Category, Role::Number, Role::Label]);
    assert_contains(
        &limited(None, "").refusal("0 9:1\n1 10:1\n"),
        "train:2: \"10:1\" has an id that is not below",
    );
}

#[test]
fn items_are_counted_over_the_data_of_all_ranks() {
    let needs =
        DataRequirements { counted: Some("item".to_owned()), ..DataRequirements::default() };
    let scratch = Scratch::with("sequences = ['tags', 'item']").with_requirements(needs);
    scratch.write("train", "tags,item,label\na b,x y,0\n,x y,1\nc,y x,0\nc,x y,1\n,x y,0\n");
    // The second round reads the counts from the cache.
    for _ in 0..2 {
        let dataset = scratch.share(&["train"], Share { rank: 0, ranks: 2 }).unwrap();
        let batch = read_all(&dataset);
        assert_eq!(batch.item_counts, [4.0, 1.0, 4.0]);
        assert!(batch.items[0] == batch.items[2] && batch.items[0] != batch.items[1]);
    }
}

#[test]
fn a_tables_numbers_may_be_a_picture() {
    const TEXT: &str = "1,2,3,4,0\n4,3,2,1,1\n";
    let layout = Scratch::with("image = [1, 2, 2]").train(TEXT).encoding().layout();
    assert_eq!((layout.numbers, layout.image), (4, Some([1, 2, 2])));
    assert_contains(
        &Scratch::with("image = [1, 2, 3]").refusal(TEXT),
        "has 6 values, but the table has 4",
    );
}

#[test]
fn the_log_accounts_for_every_column() {
    let pixels: String = (0..100).map(|pixel| format!("p{pixel},")).collect();
    let row = |label| format!("{}Oslo,7,{label}\n", "1,".repeat(100));
    let dataset =
        Scratch::new().train(format!("{pixels}city,age,label\n{}{}", row("cat"), row("dog")));
    assert_eq!(
        dataset.encoding().describe(),
        [
            r#"103 named columns; the label is "dog" (positive) or "cat""#,
            r#"label column: "label""#,
            r#"numeric columns, standardised (name any that hold ids in categorical): "p0" to "p99", "age""#,
            r#"categorical columns: "city""#,
            r#"of type integer: "p0" to "p99", "age""#,
            r#"of type string: "city", "label""#,
        ]
    );
}
