//! `outrigger evaluate`, against figures that are worked out by hand.

use std::fs;

use serde_json::{Value, json};

use super::{EXAMPLES, Workspace, trained_on_users};

/// The model of [`clicks`] gives these records the probabilities 3/4, 1/4, 1/2, 1/2, 1/2, 3/4 and 1/4.
const CLICKS: &str =
    "x,user,day,label\n1,a,10,1\n-1,a,10,0\n0,a,9,1\n0,b,9,0\n0,b,9,1\n1,c,,0\n-1,,10,0\n";

/// A model whose odds of a click are 3 to the power of `x`.
fn clicks() -> Workspace {
    let workspace =
        Workspace::new(&[("train.csv", "x,label\n0.5,0\n1.5,1\n"), ("new.csv", CLICKS)]);
    workspace.load("logistic", &[1.098_612_3], &[0.0]);
    workspace
}

fn evaluate(workspace: &Workspace, flags: &str) -> Value {
    workspace.run(&format!("evaluate --model out --json --data {flags}")).json()
}

/// Asserts that `found` has everything that `expected` has, with numbers equal to within 1e-6.
#[track_caller]
fn assert_has(found: &Value, expected: &Value) {
    fn has(found: &Value, expected: &Value) -> bool {
        match (found, expected) {
            (Value::Number(_), Value::Number(_)) => {
                (found.as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 1e-6
            }
            (Value::Array(found), Value::Array(expected)) => {
                found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| has(a, b))
            }
            (_, Value::Object(expected)) => {
                expected.iter().all(|(key, value)| found.get(key).is_some_and(|it| has(it, value)))
            }
            _ => found == expected,
        }
    }
    assert!(has(found, expected), "{found}\nlacks some of\n{expected}");
}

#[test]
fn two_classes_have_auc_calibration_groups_and_slices() {
    let found = evaluate(&clicks(), "new.csv --by day,user --auc_by user");
    let point = |x: f64, y: f64| json!({"false_positive_rate": x, "true_positive_rate": y});
    let expected = json!({
        "samples": 7,
        // Of the twelve pairs, the positive record wins seven and ties three.
        "auc": 8.5 / 12.0,
        "average_precision": (0.5 + 0.6 + 0.6) / 3.0,
        // (3 ln(4/3) + 3 ln 2 + ln 4) / 7, and that divided by the entropy of 3/7, 0.682908.
        "log_loss": 0.618_397,
        "normalized_entropy": 0.905_535,
        "accuracy": 4.0 / 7.0,
        "calibration": 0.5 / (3.0 / 7.0),
        "calibration_error": 1.5 / 7.0,
        "mean_squared_error": null,
        "r_squared": null,
        "roc_curve": [point(0.0, 0.0), point(0.25, 1.0 / 3.0), point(0.5, 1.0), point(1.0, 1.0)],
        "calibration_curve": [
            {"share": 2.0 / 7.0, "mean_prediction": 0.25, "mean_label": 0.0},
            {"share": 3.0 / 7.0, "mean_prediction": 0.5, "mean_label": 2.0 / 3.0},
            {"share": 2.0 / 7.0, "mean_prediction": 0.75, "mean_label": 0.5},
        ],
        // User a has an AUC of 1 with three records, and b one of 0.5 with two.
        "group_auc": [{"column": "user", "auc": 0.8, "groups": 3, "groups_with_both_classes": 2, "samples": 5}],
    });
    assert_has(&found, &expected);
    let days = json!([
        {"value": "9", "samples": 3, "auc": 0.5, "calibration": 0.75},
        {"value": "10", "samples": 3, "auc": 1.0, "calibration": 1.25},
        {"value": null, "samples": 1, "auc": null, "calibration": null, "normalized_entropy": null},
    ]);
    assert_has(&found["by"][0], &json!({"column": "day", "values": days}));
}

#[test]
fn the_table_and_the_page_show_the_figures_and_keep_values_as_text() {
    let workspace = clicks();
    workspace.write("new.csv", CLICKS.replace(",9,", ",\"<b>\tc\u{202e}\","));
    let text =
        workspace.run("evaluate --model out --data new.csv --by day --report page.html").stdout;
    let lines: Vec<_> =
        text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect();
    assert!(text.contains("\nAUC                 0.7083\n"), "{text}");
    assert!(
        lines.iter().any(|line| line.starts_with(r"<b>\tc\u{202e} 3 0.5000 0.6667 0.6931 ")),
        "{text}"
    );
    assert!(lines.last().unwrap().starts_with("(missing) 1 - - 1.3863 - 0.0000 "), "{text}");

    let page = fs::read_to_string(workspace.0.path().join("page.html")).unwrap();
    // The plot runs from 72 to 494, and from 224 up to 14.
    assert!(page.contains(r#"points="72,224 177.5,154 283,14 494,14 ""#), "{page}");
    assert!(page.contains("<title>model at 0.5: 0.6667</title>"), "{page}");
    assert!(page.contains(r"<td>&lt;b&gt;\tc\u{202e}</td>") && !page.contains("<b>"), "{page}");
    workspace
        .run("evaluate --model out --data new.csv --report new.csv")
        .assert_failed(2, "it holds something else");
    workspace
        .run("evaluate --model out --data new.csv --report out/history.html")
        .assert_failed(2, "it is for a job's learning curves");
}

#[test]
fn a_regression_counts_each_record_by_its_weight() {
    let workspace = Workspace::new(&[
        ("train.csv", "x,w,price\n1.5,1,0.5\n3.5,2,7\n"),
        ("new.csv", "x,w,price\n1,3,2\n4,1,6\n9,0,100\n"),
        ("weightless.csv", "x,w,price\n1,0,2\n"),
    ]);
    workspace.load_with("linear", &[1.0], &[0.0], "--weight w");
    // The errors are 1 and 2, and the labels' variance is 3.
    let expected = json!({
        "samples": 3, "mean_squared_error": 1.75, "mean_absolute_error": 1.25,
        "r_squared": 1.0 - 1.75 / 3.0, "mean_prediction": 1.75, "mean_label": 3.0,
        "calibration_error": 1.25, "auc": null, "calibration": null, "normalized_entropy": null,
    });
    assert_has(&evaluate(&workspace, "new.csv"), &expected);
    for (flags, words) in [
        ("weightless.csv", "no record has a weight above 0"),
        ("new.csv --auc_by x", "AUC needs a model of two classes"),
        ("new.csv --items new.csv", "leave out --items"),
        ("new.csv --recall_at 5", "needs a model with an in_batch loss"),
    ] {
        workspace.run(&format!("evaluate --model out --data {flags}")).assert_failed(2, words);
    }
}

#[test]
fn more_classes_are_calibrated_by_the_best_classs_probability() {
    let workspace = Workspace::new(&[
        ("train.csv", "x,kind\n-1,ant\n0,bee\n1,cat\n"),
        ("new.csv", "x,kind\n1,cat\n1,cat\n1,cat\n1,ant\n"),
    ]);
    // The probabilities are 1/4, 1/4 and 1/2.
    workspace.load("logistic", &[0.0, 0.0, std::f32::consts::LN_2], &[0.0; 3]);
    let expected = json!({
        // 5 ln 2 / 4, and that divided by the entropy of 1/4, 0.562335.
        "log_loss": 0.866_434, "normalized_entropy": 1.540_779, "accuracy": 0.75, "roc_curve": [],
        "calibration_curve": [{"share": 1.0, "mean_prediction": 0.5, "mean_label": 0.75}],
    });
    assert_has(&evaluate(&workspace, "new.csv"), &expected);
}

#[test]
fn the_figures_of_training_come_again_bit_for_bit() {
    for example in ["ctr", "linear", "retrieval", "dssm", "dlrm"] {
        let workspace = Workspace::new(&[]);
        let flags = "--train_data generated:300 --test_data generated:200 --num_passes 1";
        let mut train = super::outrigger(&format!("train {flags} --save_dir out --json --config"));
        train.arg(format!("{EXAMPLES}/{example}.toml")).args(["--batch_size", "64"]);
        let tested = super::run(train.current_dir(&workspace.0)).json()["test"].take();
        let batch_size = if example == "retrieval" { 64 } else { 7 };
        let flags = format!("generated:200 --batch_size {batch_size} --allow_unseen");
        let found = evaluate(&workspace, &flags);
        assert_eq!(found["samples"], 200);
        for (key, figure) in tested.as_object().unwrap() {
            assert_eq!(&found[key], figure, "{example}: {key}");
        }
    }
}

#[test]
fn recall_ranks_each_item_among_all_and_shares_ties() {
    let rows: String = (0..400).map(|row| format!("{},{}\n", row % 8, row % 4)).collect();
    let workspace = Workspace::new(&[
        ("train.csv", &format!("user_id,item_id\n{rows}")),
        ("new.csv", "user_id,item_id\n4,0\n5,1\n6,2\n7,3\n5,0\n"),
        ("unseen.csv", "user_id,item_id\n5,100\n6,101\n7,102\n7,103\n"),
    ]);
    workspace.train("retrieval", "--batch_size 4");
    let users = json!([
        {"value": "4", "recall_at": {"1": 1.0}}, {"value": "5", "recall_at": {"1": 0.5}}, {}, {},
    ]);
    assert_has(
        &evaluate(&workspace, "new.csv --batch_size 2 --recall_at 4,1 --by user_id"),
        &json!({"items": 4, "recall_at": {"1": 0.8, "4": 1.0}, "by": [{"values": users}]}),
    );
    // Items that training never saw have one vector.
    let unseen = evaluate(&workspace, "unseen.csv");
    assert_eq!(unseen["recall_at"], json!({"1": 0.25, "10": 1.0, "100": 1.0}));
    workspace.write("items.csv", "item_id,stock\n103,1\n104,2\n104,3\n,6\nTOTAL,6\n");
    let with_items = evaluate(&workspace, "unseen.csv --items items.csv");
    assert_has(&with_items, &json!({"samples": 4, "items": 5, "recall_at": {"1": 0.2}}));
    assert_eq!(evaluate(&workspace, "new.csv --no_recall")["recall_at"], json!({}));
}

#[test]
fn data_that_gives_no_figures_is_refused_with_its_place() {
    let workspace = trained_on_users();
    let users: String = (0..10_001).map(|user| format!("u{user},c1,1\n")).collect();
    for (content, flags, words) in [
        (
            "user,city\nu1,c1\n",
            "",
            r#"new.csv:1: the header lacks column "label", which holds the labels"#,
        ),
        ("user,city,label\nu1,c1,0\nu1,c1,2\n", "", r#"new.csv:3: the label "2" is none of the"#),
        (
            "user,city,label\nu1,c1,\n",
            "",
            "new.csv:2: the label is missing; fill it in, or remove the line",
        ),
        (
            "u1,c1\nu2,c2\n",
            "--header false",
            "new.csv:1: with no header, 2 fields are too few to hold",
        ),
        ("user,city,label\n", "", "there are no records"),
        ("", "", "there are no records"),
        ("user,city,label\nu1,c1,0\n", "--auc_by town", r#"--auc_by "town" is not a column"#),
        (&format!("user,city,label\n{users}"), "--by user", "over 10000 different values"),
    ] {
        workspace.write("new.csv", content);
        let ending =
            workspace.run(format!("evaluate --model out --data new.csv {flags}").trim_end());
        ending.assert_failed(2, words);
        assert_eq!(ending.stdout, "");
    }
}

#[test]
fn one_class_leaves_some_figures_undefined_and_bad_lines_can_be_skipped() {
    let workspace = clicks();
    workspace.write("new.csv", "x,label\n1,yes\n1,2\nword,1\n1,1\n");
    let ending =
        workspace.run("evaluate --model out --data new.csv --skip_bad_lines --auc_by x --json");
    let expected = json!({
        "samples": 2, "skipped_lines": 2, "log_loss": 0.287_682, "calibration": 0.75, "auc": null,
        "normalized_entropy": null, "roc_curve": [], "group_auc": [{"auc": null, "groups": 1}],
    });
    assert_has(&ending.json(), &expected);
    let has_line = |words| ending.log.iter().any(|line| line.contains(words));
    assert!(has_line(r#"every label is "1""#) && has_line("new.csv:4"), "{:?}", ending.log);
}

#[test]
fn data_without_trainings_weights_needs_another_column_or_to_be_called_unweighted() {
    let workspace = Workspace::new(&[
        ("train.csv", "x,w,price\n1.5,1,0.5\n3.5,2,7\n"),
        ("renamed.csv", "x,count,price\n1,3,2\n4,1,6\n"),
        ("both.csv", "x;w;count;price\n1;9;1,500;2\n4;1;0,5;6\n"),
        ("bare.csv", "1,2\n4,6\n"),
    ]);
    workspace.load_with("linear", &[1.0], &[0.0], "--weight w");
    // The errors are 1 and 2.
    for (flags, error) in [
        ("renamed.csv --weight count --by x", 1.75),
        ("renamed.csv --unweighted", 2.5),
        ("both.csv", 1.3),
        ("both.csv --weight count", 1.75),
        ("both.csv --unweighted", 2.5),
        ("bare.csv --unweighted", 2.5),
    ] {
        assert_has(&evaluate(&workspace, flags), &json!({"mean_squared_error": error}));
    }
    for (flags, words) in [
        ("renamed.csv", r#"lacks column "w", which held the sample weights"#),
        ("bare.csv", "add them, or pass --unweighted"),
        ("renamed.csv --weight n", r#"--weight "n" is not a column"#),
    ] {
        workspace.run(&format!("evaluate --model out --data {flags}")).assert_failed(2, words);
    }
}

#[test]
fn groups_are_made_of_values_as_the_model_reads_them() {
    let rows = "0.5,1003,Köln,0\n1.5,1004,NA,1\n".repeat(20);
    let workspace = Workspace::new(&[("train.csv", &format!("x,user,city,label\n{rows}"))]);
    workspace.train("logistic", "--categorical user --num_passes 1");
    // The model does not read `id` and `town`, which are copies of `user` and `city`.
    let rows = [
        ("1.5", "1003", "Köln", "1"),
        ("1.50", "1003.0", "Ko\u{308}ln", "0"),
        ("2", "NULL", "NA", "1.0"),
        ("2.0", "\\N", "NA", "0"),
        ("?", "NA", "", "1"),
    ];
    let rows =
        rows.map(|(x, user, city, label)| format!("{x},{user},{city},{user},{city},{label}\n"));
    workspace.write("new.csv", format!("x,user,city,id,town,label\n{}", rows.concat()));
    let found = evaluate(&workspace, "new.csv --by user,id,city,town,x,label --auc_by user,id");
    let slices = |counts: &[(Option<&str>, u32)]| {
        let values =
            counts.iter().map(|(value, samples)| json!({"value": value, "samples": samples}));
        json!({"values": Vec::from_iter(values)})
    };
    let users = slices(&[(Some("1003"), 2), (None, 3)]);
    let cities = slices(&[(Some("Köln"), 2), (Some("NA"), 2), (None, 1)]);
    let numbers = slices(&[(Some("1.5"), 2), (Some("2"), 2), (None, 1)]);
    let labels = slices(&[(Some("0"), 2), (Some("1"), 3)]);
    assert_has(&found["by"], &json!([users, users, cities, cities, numbers, labels]));
    let groups = json!({"auc": 0.5, "groups": 1, "samples": 2});
    assert_has(&found["group_auc"], &json!([groups, groups]));
}

#[test]
fn the_page_and_the_json_have_the_share_of_unseen_values() {
    let rows = "ann,1\nbob,0\n".repeat(20);
    let workspace = Workspace::new(&[
        ("train.csv", &format!("user,label\n{rows}")),
        ("new.csv", "user,label\nann,1\nbob,0\nbob,0\neve,1\n"),
    ]);
    workspace.train("logistic", "--num_passes 1");
    let found = evaluate(&workspace, "new.csv --report page.html");
    assert_eq!(
        found["unseen"],
        json!([{"column": "user", "values": 4, "unseen": 1, "share": 0.25}])
    );
    let page = fs::read_to_string(workspace.0.path().join("page.html")).unwrap();
    assert!(page.contains("<td>user</td><td>4</td><td>1</td><td>25.0%</td>"), "{page}");
}

#[test]
fn a_time_is_one_group_however_it_is_written() {
    let workspace = Workspace::new(&[
        ("train.csv", "day,label\n2024-01-30,0\n2024-01-31,1\n"),
        ("new.csv", "day,label\n2024-01-31,0\n2024-01-31T01:00:00+01:00,1\nNaT,1\n"),
    ]);
    workspace.train("logistic", "--num_passes 1");
    let days = json!([{"value": "2024-01-31", "samples": 2}, {"value": null, "samples": 1}]);
    assert_has(&evaluate(&workspace, "new.csv --by day")["by"][0]["values"], &days);
}
