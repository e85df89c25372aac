//! How records are read and scored.

use serde_json::{Value, json};

use super::{Server, linear_model};
use crate::Workspace;

/// The layers are wide, deep, narrow and shallow enough for every way of computing a product.
const MIXED_MODEL: &str = r#"
layer = [
    { name = "ids", kind = "embedding", input = "categories", width = 4 },
    { name = "all", kind = "concat", inputs = ["ids", "numbers"] },
    { name = "wide", kind = "dense", input = "all", width = 600, activation = "tanh" },
    { name = "deep", kind = "dense", input = "wide", width = 37, activation = "tanh" },
    { name = "narrow", kind = "dense", input = "deep", width = 2 },
    { name = "shallow", kind = "dense", input = "narrow", width = 20, activation = "tanh" },
    { name = "score", kind = "dense", input = "shallow", width = "logits" },
]
loss = { kind = "cross_entropy", input = "score" }
optimizer = { kind = "adagrad", rate = 0.02 }
training = { num_passes = 1, batch_size = 32 }
"#;

/// A workspace with [`MIXED_MODEL`], trained on the first 300 rows of [`mixed_row`].
fn mixed_model() -> Workspace {
    let rows: String =
        (0..300).map(|row| format!("{},{}\n", mixed_row(row).0, row % 3 / 2)).collect();
    let table = format!("Age,user,city,member,day,tags,label\n{rows}");
    let workspace = Workspace::new(&[("train.csv", &table), ("model.toml", MIXED_MODEL)]);
    let flags = "--categorical user,member --sequences tags --json";
    workspace
        .run(&format!("train --config model.toml --train_data train.csv --save_dir out {flags}"))
        .json();
    workspace
}

/// The same record as a line of CSV and as JSON, in which the rows spell their values in several
/// ways.
fn mixed_row(row: usize) -> (String, Value) {
    let age = (!row.is_multiple_of(11)).then_some(row as f64 * 0.37);
    let (user, is_member) = (9_007_199_254_740_990 + row % 17, row.is_multiple_of(4));
    let (city, day) =
        (["Köln", "Oslo", "", "007"][row % 7 % 4], format!("2024-01-{}", 10 + row % 20));
    let tags = &["red", "7", "blue"][..row % 5 % 4];
    let age_text = age.map_or(String::new(), |age| age.to_string());
    let line = format!("{age_text},{user},{city},{is_member},{day},{}", tags.join(" "));
    let record = if row.is_multiple_of(2) {
        let city = (!city.is_empty()).then_some(city);
        json!({"age": age, "user": user, "city": city, "member": is_member, "day": day, "tags": tags})
    } else {
        json!({
            "Age": age_text, "USER": user.to_string(), "city": city.replace('ö', "o\u{308}"),
            "member": u8::from(is_member), "day": format!("{day}T00:00:00Z"), "tags": tags.join(" "),
            "label": "not read",
        })
    };
    (line, record)
}

/// Asserts that requests of any size get the very scores that `predict` gives `train.csv`.
fn assert_scores_equal_predicts(workspace: &Workspace, records: &[Value]) {
    let expected =
        workspace.run("predict --model out --data train.csv --json").json()["scores"].take();
    assert_ne!(expected[0], expected[1]);
    let server = Server::start(workspace, "--insecure");
    let mut client = server.connect();
    for size in [1, 2, 7, 10, 100, 300] {
        let scores =
            Vec::from_iter(records.chunks(size).flat_map(|records| client.predict(records)));
        for (row, score) in scores.iter().enumerate() {
            assert_eq!(*score, expected[row], "row {row}, in requests of {size}");
        }
        assert_eq!(scores.len(), records.len());
    }
}

#[test]
fn the_scores_are_those_of_predict_whatever_a_requests_size() {
    let records = Vec::from_iter((0..300).map(|row| mixed_row(row).1));
    assert_scores_equal_predicts(&mixed_model(), &records);
}

#[test]
fn a_retrieval_model_scores_each_pair_by_itself() {
    let rows: String = (0..300).map(|row| format!("u{},i{}\n", row % 13, row % 7)).collect();
    let workspace = Workspace::new(&[("train.csv", &format!("user_id,item_id\n{rows}"))]);
    workspace.train("retrieval", "--num_passes 1");
    let record =
        |row: u32| json!({"user_id": format!("u{}", row % 13), "item_id": format!("i{}", row % 7)});
    assert_scores_equal_predicts(&workspace, &Vec::from_iter((0..300).map(record)));
}

#[test]
fn columns_without_a_header_go_by_number_and_classes_by_label_or_probability() {
    let workspace = Workspace::new(&[("train.csv", "-1,ant\n0,bee\n1,cat\n-1,ant\n")]);
    workspace.load("logistic", &[-1.0, 0.0, 1.0], &[-200.0, 0.0, -200.0]);
    let records = [json!({"1": 500}), json!({"1": 0})];
    let labels = Server::start(&workspace, "--insecure").connect().predict(&records);
    assert_eq!(labels, ["cat", "bee"]);
    let server = Server::start(&workspace, "--insecure --probabilities");
    assert_eq!(
        server.connect().predict(&records),
        [json!([0.0, 0.0, 1.0]), json!([0.0, 1.0, 0.0])]
    );
}

#[test]
fn a_wrong_record_is_named_with_its_column_and_harms_no_later_request() {
    let workspace = mixed_model();
    let server = Server::start(&workspace, "--insecure --threads 1");
    let mut client = server.connect();
    let good = json!({"age": 1, "user": 2, "city": "x", "member": true, "day": null, "tags": []});
    let score = client.predict(std::slice::from_ref(&good));
    let many_tags = format!("[{}1]", "1,".repeat(100_000));
    for (from, to, column, words) in [
        (r#""age":1"#, r#""agee":1"#, "age", r#"the record lacks column "age""#),
        (r#""age":1"#, r#""age":1,"AGE":1"#, "age", "it is given twice"),
        (r#""age":1"#, r#""age":NaN"#, "age", "expected value"),
        (r#""age":1"#, r#""age":1e39"#, "age", "holds numbers"),
        (r#""age":1"#, r#""age":[1]"#, "age", "a list of 1"),
        (r#""age":1"#, r#""age":{}"#, "age", "invalid type: map"),
        (r#""user":2"#, r#""user":1.2345678901234568e18"#, "user", "has lost digits"),
        (r#""x""#, "18446744073709551616", "city", "must be sent as a string"),
        (r#""x""#, r#"["x","y"]"#, "city", "holds one category"),
        ("null", r#""01/02/2024""#, "day", "as in 2024-01-31"),
        ("[]", "[[]]", "tags", "invalid type: sequence"),
        ("[]", &many_tags, "tags", "more than 100000 items"),
    ] {
        let bad = good.to_string().replace(from, to);
        let response = client.post(&format!(r#"{{"instances": [{good}, {good}, {bad}, {good}]}}"#));
        response.assert_refused(400, words);
        let error = response.json();
        assert_eq!((&error["instance"], &error["column"]), (&json!(2), &json!(column)));
        assert_eq!(client.predict(std::slice::from_ref(&good)), score);
    }
    // The index counts from the request's start, and not from that of a batch.
    let mut records = vec![good.clone(); 300];
    records[299]["age"] = json!("old");
    assert_eq!(
        client.post(&json!({"instances": records}).to_string()).json(),
        json!({
            "error": r#"instances[299]: column "age" holds numbers, but here it is "old""#,
            "instance": 299,
            "column": "age",
        })
    );
}

#[test]
fn a_body_of_another_form_is_refused() {
    let workspace = linear_model();
    let server = Server::start(&workspace, "--insecure");
    let mut client = server.connect();
    let nested = format!(r#"{{"x": {}"#, "[".repeat(100_000));
    let long = format!(r#"{{"instances": ["{}"]}}"#, "é".repeat(100_000));
    for (body, words) in [
        ("", "EOF while parsing"),
        ("[]", "expected an object"),
        (r#"{"inputs": []}"#, "missing field `instances`"),
        (r#"{"instances": [], "instances": []}"#, "duplicate field"),
        (r#"{"instances": {}}"#, "expected a list of records"),
        (r#"{"instances": [[1, 2]]}"#, "instances[0]: invalid type: sequence, expected an object"),
        (r#"{"instances": []} {}"#, "trailing characters"),
        (r#"{"instances": [{"a": 3e38, "b": 0}]}"#, "instances[0]: its score is not finite"),
        (&nested, "EOF while parsing"),
        (&long, "éé..."),
    ] {
        client.post(body).assert_refused(400, words);
    }
}

#[test]
fn unseen_values_are_scored_and_counted() {
    let rows = "ann,1\nbob,0\n".repeat(20);
    let workspace =
        Workspace::new(&[("train.csv", &format!("\"the \"\"user\"\" id\",label\n{rows}"))]);
    workspace.train("logistic", "--num_passes 1");
    let server = Server::start(&workspace, "--insecure --threads 2");
    let mut client = server.connect();
    let record = |user: Value| json!({"the \"user\" id": user});
    client.predict(&[record(json!("ann")), record(json!("eve")), record(Value::Null)]);
    // `predict` would refuse a file in which this many values are all new.
    let new_users = Vec::from_iter((0..2000).map(|user| record(json!(user))));
    assert_eq!(client.predict(&new_users).len(), 2000);
    // A refused request counts for nothing, even if its first batch has been scored.
    let refused = json!({"instances": ([&new_users[..300], &[json!({})]].concat())});
    assert_eq!(client.post(&refused.to_string()).status, 400);
    client.predict(&[record(json!("bob"))]);

    for (series, value) in [
        (r#"values_total{column="the \"user\" id"}"#, 2003.0),
        (r#"unseen_values_total{column="the \"user\" id"}"#, 2001.0),
        ("records_total", 2004.0),
        (r#"requests_total{code="200"}"#, 3.0),
        (r#"requests_total{code="400"}"#, 1.0),
        ("request_seconds_count", 3.0),
        ("queued_requests", 0.0),
    ] {
        assert_eq!(server.metric(series), value, "{series}");
    }
}

#[test]
fn a_model_whose_input_has_no_json_form_is_refused_at_the_start() {
    for (table, words) in [
        ("1 3:1 5:2\n0 4:1\n", "since it reads LibSVM"),
        ("a,a,label\n1,2,1\n3,5,0\n", r#"since it has two columns named "a""#),
    ] {
        let workspace = Workspace::new(&[("train.csv", table)]);
        workspace.train("logistic", "--num_passes 1");
        workspace.run("serve --model out --port 0").assert_failed(2, words);
    }
}

#[test]
fn strings_are_read_as_in_a_file_and_a_value_with_two_readings_is_refused() {
    let rows = [
        ["12,5", "0,5", "t", "2024-01-10", "a b", "1.1"],
        ["1 234", "2,0", "f", "NaT", "['New York',]", "1.10"],
        ["0,25", "1,5", "t", "2024-01-20", "a", "2.0"],
    ];
    let lines = (0..300).map(|row| format!("{};{}\n", rows[row % 3].join(";"), row % 3 / 2));
    let table = format!("price;size;member;day;tags;version;label\n{}", String::from_iter(lines));
    let workspace = Workspace::new(&[("train.csv", &table)]);
    workspace.train("logistic", "--num_passes 1 --categorical size,version --sequences tags");
    let records = rows.map(|[price, size, member, day, tags, version]| {
        json!({
            "price": price, "size": size, "member": member, "day": day, "tags": tags,
            "version": version,
        })
    });
    let respelt = [json!(0.5), json!(2), json!("1.50")].into_iter().zip(records.clone());
    let respelt = respelt.map(|(size, mut record)| {
        record["size"] = size;
        record
    });
    assert_scores_equal_predicts(
        &workspace,
        &Vec::from_iter(records.iter().cloned().chain(respelt)),
    );

    let server = Server::start(&workspace, "--insecure");
    let mut client = server.connect();
    for (column, value, words) in [
        ("price", json!("1,234"), "may have a fraction or thousands"),
        ("price", json!("1.234"), "may have a fraction or thousands"),
        ("size", json!("1,125"), "may have a fraction or thousands"),
        ("version", json!(1.1), "spelled as in the training data"),
        ("member", json!(true), "spelled as in the training data"),
        ("tags", json!(["a b"]), "holds the model's separator"),
    ] {
        let mut record = records[0].clone();
        record[column] = value;
        let response = client.post(&json!({"instances": [record]}).to_string());
        response.assert_refused(400, words);
        assert_eq!(response.json()["column"], column);
    }
}
