//! `outrigger predict`, `evaluate` and `serve`, on models whose weights are known.

mod evaluate;
mod serve;
#[allow(dead_code, reason = "these tests start no processes that they must look for")]
mod watched;

use std::fs;

use serde_json::json;
use tempfile::TempDir;
use watched::{Ending, outrigger, run};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");

/// A temporary folder in which a model is trained and then scores data.
struct Workspace(TempDir);

impl Workspace {
    fn new(files: &[(&str, &str)]) -> Self {
        let workspace = Self(TempDir::new().unwrap());
        files.iter().for_each(|(name, text)| workspace.write(name, text));
        workspace
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
    }

    fn run(&self, arguments: &str) -> Ending {
        run(outrigger(arguments).current_dir(&self.0))
    }

    /// Trains an example model on `train.csv`, and returns its test metrics.
    fn train(&self, example: &str, flags: &str) -> serde_json::Value {
        let arguments =
            format!("train --train_data train.csv --save_dir out --json {flags} --config");
        run(outrigger(&arguments).arg(format!("{EXAMPLES}/{example}.toml")).current_dir(&self.0))
            .json()["test"]
            .take()
    }

    /// Gives the example's first dense layer these weights and bias, from a pass folder of Paddle's.
    fn load(&self, example: &str, weight: &[f32], bias: &[f32]) {
        self.load_with(example, weight, bias, "");
    }

    /// Like [`load`](Self::load), with more flags for `train`.
    fn load_with(&self, example: &str, weight: &[f32], bias: &[f32], flags: &str) {
        for (suffix, values) in [("w0", weight), ("wbias", bias)] {
            let header = [0, 4, values.len() as u32, 0].map(u32::to_le_bytes);
            let values: Vec<_> = values.iter().map(|value| value.to_le_bytes()).collect();
            self.write(
                &format!("pass/___fc_layer_0__.{suffix}"),
                [header.concat(), values.concat()].concat(),
            );
        }
        self.train(
            example,
            format!("--init_model_path pass --num_passes 0 --scaling none {flags}").trim_end(),
        );
    }

    fn scores(&self, file: &str) -> Vec<f64> {
        let lines = self.run(&format!("predict --model out --data {file}")).stdout;
        lines.lines().map(|line| line.parse().unwrap()).collect()
    }
}

#[test]
fn a_regression_prints_its_numbers_in_the_inputs_order() {
    let rows: String = (0..1000).map(|row| format!("1,{row}\n")).collect();
    let workspace = Workspace::new(&[
        ("train.csv", "a,b,price\n1,2,0.5\n3,4,7\n"),
        ("new.csv", &format!("b,a\n{rows}")),
    ]);
    workspace.load("linear", &[2.0, -1.0], &[0.25]);
    assert_eq!(
        workspace.run("predict --model out/model.safetensors --data train.csv").stdout,
        "0.25\n2.25\n"
    );
    assert_eq!(
        workspace.scores("new.csv"),
        Vec::from_iter((0..1000).map(|row| f64::from(2 * row) - 0.75))
    );
    let both = workspace.run("predict --model out --data train.csv train.csv --json").json();
    assert_eq!(both, json!({"classes": [], "scores": [0.25, 2.25, 0.25, 2.25]}));
}

#[test]
fn more_than_two_classes_print_a_label_or_every_probability() {
    let workspace = Workspace::new(&[
        ("train.csv", "x,kind\n-1,ant\n0,\"b\nee\"\n1,cat\n"),
        ("new.csv", "x\n500\n0\n"),
    ]);
    workspace.load("logistic", &[-1.0, 0.0, 1.0], &[-200.0, 0.0, -200.0]);
    assert_eq!(workspace.run("predict --model out --data new.csv").stdout, "cat\nb\\nee\n");
    assert_eq!(
        workspace.run("predict --model out --data new.csv --probabilities").stdout,
        "0.0\t0.0\t1.0\n0.0\t1.0\t0.0\n"
    );
    let report = workspace.run("predict --model out --data new.csv --json").json();
    assert_eq!(report, json!({"classes": ["ant", "b\nee", "cat"], "scores": ["cat", "b\nee"]}));
}

#[test]
#[allow(clippy::disallowed_methods, reason = "no bits depend on it")]
fn the_scores_give_the_tests_log_loss_also_for_keys_that_training_never_saw() {
    let rows = |keys: u32| {
        (0..300).map(move |row| format!("u{},i{},{},{}\n", row % keys, row % 5, row % 9, row % 2))
    };
    let [train, test] =
        [4, 6].map(|keys| format!("user,item,item_age,label\n{}", String::from_iter(rows(keys))));
    for example in ["ctr", "two_tower"] {
        let workspace = Workspace::new(&[("train.csv", &train), ("test.csv", &test)]);
        let expected = workspace.train(example, "--test_data test.csv --batch_size 7")["log_loss"]
            .as_f64()
            .unwrap();
        let scores = workspace.scores("test.csv");
        let likelihoods = scores.chunks(2).map(|pair| ((1.0 - pair[0]) * pair[1]).ln());
        let log_loss = -likelihoods.sum::<f64>() / 300.0;
        assert!(
            scores.len() == 300 && (log_loss - expected).abs() < 1e-5,
            "{example}: {log_loss}, not {expected}"
        );
    }
}

#[test]
fn new_data_is_read_in_the_model_files_dialect() {
    let workspace = Workspace::new(&[("train.csv", "1,5|0,5\n2,5|7\n"), ("new.csv", "1,5\n2,5\n")]);
    let linear = fs::read_to_string(format!("{EXAMPLES}/linear.toml")).unwrap();
    workspace.write("model.toml", format!("data = {{ delimiter = '|', decimal = ',' }}\n{linear}"));
    workspace.run("train --config model.toml --train_data train.csv --save_dir out --json").json();
    assert_eq!(workspace.scores("new.csv"), workspace.scores("train.csv"));
}

#[test]
fn a_retrieval_model_scores_each_records_own_pair() {
    let rows: String = (0..400).map(|row| format!("{},{}\n", row % 8, row % 4)).collect();
    let workspace = Workspace::new(&[
        ("train.csv", &format!("user_id,item_id\n{rows}")),
        ("new.csv", "user_id,item_id\n5,0\n5,1\n5,2\n5,3\n"),
    ]);
    assert_eq!(
        workspace.train("retrieval", "--test_data train.csv --batch_size 4")["accuracy"],
        1.0
    );
    let scores = workspace.scores("new.csv");
    assert!([0, 2, 3].iter().all(|&wrong| scores[1] > scores[wrong] + 3.0), "{scores:?}");
}

#[test]
fn a_towers_vectors_need_only_its_columns_and_multiply_to_the_score() {
    let rows = |row: fn(u32) -> String| String::from_iter((0..50).map(row));
    let pairs =
        rows(|row| format!("{},u{},{},i{},{}\n", row % 9, row % 8, row % 7, row % 5, row % 2));
    let items = rows(|row| format!("i{},{}\n", row % 5, row % 7));
    let workspace = Workspace::new(&[
        ("train.csv", &format!("user_age,user_id,item_price,item_id,label\n{pairs}")),
        ("items.csv", &format!("item_id,item_price\n{items}")),
        // So many rows without a user would be refused, if the user's columns were checked.
        ("many.csv", &format!("item_id,item_price\n{}", items.repeat(24))),
        ("bad_user.csv", "user_age,item_id,item_price\nold,i0,0\n"),
        ("no_price.csv", "item_id\ni0\n"),
    ]);
    workspace.train("two_tower_dot", "--num_passes 1");
    let predict = |flags: &str| workspace.run(&format!("predict --model out --data {flags}"));
    let vectors = |flags: &str| -> Vec<Vec<f64>> {
        serde_json::from_value(predict(&format!("{flags} --json")).json()["vectors"].take())
            .unwrap()
    };
    let (users, items) = (vectors("train.csv --layer user"), vectors("items.csv --layer item"));
    assert_eq!((items.len(), items[0].len()), (50, 32));
    let logits = vectors("train.csv --layer score");
    for ((user, item), logit) in users.iter().zip(&items).zip(&logits) {
        let product: f64 = user.iter().zip(item).map(|(user, item)| user * item).sum();
        assert!((product - logit[0]).abs() < 1e-6 && product != 0.0, "{product}, not {logit:?}");
    }
    assert!((vectors("bad_user.csv --layer item")[0][0] - items[0][0]).abs() < 1e-6);

    let report = predict("many.csv --layer item --keep item_id --output items.tsv --json").json();
    assert_eq!(report["unseen"], json!([{"column": "item_id", "values": 1200, "unseen": 0}]));
    let table = fs::read_to_string(workspace.0.path().join("items.tsv")).unwrap();
    let (header, body) = table.split_once('\n').unwrap();
    assert!(header.starts_with("item_id\titem_0\t") && header.ends_with("\titem_31"), "{header}");
    let second: Vec<&str> = body.lines().nth(1).unwrap().split('\t').collect();
    assert!(second[0] == "i1" && (second[32].parse::<f64>().unwrap() - items[1][31]).abs() < 1e-6);

    predict("no_price.csv --layer item").assert_failed(2, r#"lacks column "item_price""#);
    predict("items.csv --layer user").assert_failed(2, r#"lacks column "user_age""#);
    predict("items.csv --layer tower").assert_failed(2, r#"use one of "user_ids", "#);
}

#[test]
fn a_layers_vector_is_its_output_before_the_loss() {
    let workspace = Workspace::new(&[("train.csv", "x,kind\n-1,ant\n0,bee\n1,cat\n")]);
    workspace.load("logistic", &[-1.0, 0.0, 2.0], &[0.5, 0.25, 0.0]);
    assert_eq!(
        workspace.run("predict --model out --data train.csv --layer score").stdout,
        "1.5\t0.25\t-2.0\n0.5\t0.25\t0.0\n-0.5\t0.25\t2.0\n"
    );
}

#[test]
fn a_bad_line_or_model_is_refused_and_the_json_stays_whole() {
    let workspace = Workspace::new(&[
        ("train.csv", "a,b,price\n1,2,0.5\n3,4,7\n"),
        ("huge.csv", "a,b\n1,2\n3e38,0\n"),
    ]);
    workspace.write("bad.csv", format!("a,b\n{}1,word\n", "1,2\n".repeat(300)));
    workspace.write("short.csv", "a,price\n1,2\n");
    workspace.load("linear", &[2.0, -1.0], &[0.25]);
    let ending = workspace.run("predict --model out --data bad.csv --json");
    ending.assert_failed(2, "bad.csv:302: ");
    assert_eq!(serde_json::from_str::<serde_json::Value>(&ending.stdout).unwrap()["status"], 2);

    workspace.run("predict --model out --data short.csv").assert_failed(2, "\"b\"");
    workspace.run("predict --model out --data huge.csv").assert_failed(3, "record 2 is not finite");
    workspace
        .run("predict --model train.csv --data train.csv")
        .assert_failed(2, "not a safetensors file");
}

/// A model of 50 users and 5 cities.
fn trained_on_users() -> Workspace {
    let rows: String =
        (0..500).map(|row| format!("u{},c{},{}\n", row % 50, row % 5, row % 2)).collect();
    let workspace = Workspace::new(&[("train.csv", &format!("user,city,label\n{rows}"))]);
    workspace.train("logistic", "--num_passes 1");
    workspace
}

#[test]
fn kept_columns_are_copied_as_they_are_and_stay_text() {
    let workspace = trained_on_users();
    workspace.write(
        "new.csv",
        "Request,city,user\n-007,c1,u1\n\"a,\"\"b\"\"\",c2,u2\n=1+1,c3,u3\no\u{308},c4,u4\n,,\n",
    );
    let scores = workspace.run("predict --model out --data new.csv").stdout;
    let kept = ["-007,u1", r#""a,""b""",u2"#, "'=1+1,u3", "o\u{308},u4", ","];
    let lines = kept.iter().zip(scores.lines()).map(|(kept, score)| format!("{kept},{score}\n"));
    let expected = format!("request,user,score\n{}", String::from_iter(lines));
    assert_eq!(
        workspace.run("predict --model out --data new.csv --keep request,user").stdout,
        expected
    );

    let report = workspace
        .run("predict --model out --data new.csv --keep request,user --output scores.csv --json")
        .json();
    assert_eq!(report["rows"], 5);
    assert_eq!(fs::read_to_string(workspace.0.path().join("scores.csv")).unwrap(), expected);
    workspace
        .run("predict --model out --data new.csv --keep order")
        .assert_failed(2, r#"--keep "order" is not a column"#);
}

#[test]
#[cfg(feature = "parquet")]
fn a_parquet_file_of_scores_can_be_read_again() {
    let workspace = trained_on_users();
    workspace
        .run("predict --model out --data train.csv --keep user,city --output scores.parquet --json")
        .json();
    let again = workspace.run("predict --model out --data scores.parquet --keep score").stdout;
    let expected = workspace.run("predict --model out --data train.csv").stdout;
    let twice = expected.lines().map(|score| format!("{score},{score}\n"));
    assert_eq!(again, format!("score,predicted_score\n{}", String::from_iter(twice)));
}

#[test]
fn an_output_file_appears_whole_or_not_at_all_and_never_replaces_the_input() {
    let workspace = trained_on_users();
    workspace.write("bad.csv", format!("user,city\n{}u1\n", "u1,c1\n".repeat(1000)));
    workspace.write("scores.csv", "earlier");
    workspace
        .run("predict --model out --data bad.csv --output scores.csv")
        .assert_failed(2, "bad.csv:1002: ");
    assert_eq!(fs::read_to_string(workspace.0.path().join("scores.csv")).unwrap(), "earlier");
    workspace
        .run("predict --model out --data train.csv --output ./train.csv")
        .assert_failed(2, "choose another --output");
}

#[test]
fn unseen_values_are_counted_and_a_column_with_no_other_is_refused() {
    let workspace = trained_on_users();
    let unseen_users = |count: u32| -> String {
        (0..count).map(|row| format!("v{row},c{}\n", row % 10)).collect()
    };
    workspace.write("few.csv", format!("user,city\n{},\n", unseen_users(990)));
    let unseen = workspace.run("predict --model out --data few.csv --output few.tsv --json").json()
        ["unseen"]
        .take();
    assert_eq!(
        unseen,
        json!([{"column": "user", "values": 990, "unseen": 990}, {"column": "city", "values": 990, "unseen": 495}])
    );

    workspace.write("many.csv", format!("user,city\n{}", unseen_users(1000)));
    let refused = workspace.run("predict --model out --data many.csv");
    refused.assert_failed(2, "pass --allow_unseen user");
    assert_eq!(refused.stdout, "");
    workspace.write("one.csv", format!("user,city\n{}u1,c1\n", unseen_users(1000)));
    for flags in ["many.csv --allow_unseen user", "many.csv --allow_unseen", "one.csv"] {
        let ending = workspace.run(&format!("predict --model out --data {flags}"));
        assert!(ending.status == Some(0) && ending.stdout.lines().count() >= 1000, "{flags}");
        assert!(ending.log.iter().any(|line| line.contains(r#""city" 50.0%"#)), "{:?}", ending.log);
    }
}
