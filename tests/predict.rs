//! `outrigger predict`, on models whose weights are known.

#[allow(dead_code, reason = "these tests start no processes that they must look for")]
mod watched;

use std::fs;

use serde_json::json;
use tempfile::TempDir;
use watched::{Ending, outrigger, run};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");

struct Site(TempDir);

impl Site {
    fn new(files: &[(&str, &str)]) -> Self {
        let site = Self(TempDir::new().unwrap());
        files.iter().for_each(|(name, text)| site.write(name, text));
        site
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
    }

    fn run(&self, arguments: &str) -> Ending {
        run(outrigger(arguments).current_dir(&self.0))
    }

    /// Gives the test's figures.
    fn train(&self, example: &str, flags: &str) -> serde_json::Value {
        let arguments =
            format!("train --train_data train.csv --save_dir out --json {flags} --config");
        run(outrigger(&arguments).arg(format!("{EXAMPLES}/{example}.toml")).current_dir(&self.0))
            .json()["test"]
            .take()
    }

    /// Gives the example's first dense layer these weights and bias, from a pass folder of Paddle's.
    fn load(&self, example: &str, weight: &[f32], bias: &[f32]) {
        for (suffix, values) in [("w0", weight), ("wbias", bias)] {
            let header = [0, 4, values.len() as u32, 0].map(u32::to_le_bytes);
            let values: Vec<_> = values.iter().map(|value| value.to_le_bytes()).collect();
            self.write(
                &format!("pass/___fc_layer_0__.{suffix}"),
                [header.concat(), values.concat()].concat(),
            );
        }
        self.train(example, "--init_model_path pass --num_passes 0 --scaling none");
    }

    fn scores(&self, file: &str) -> Vec<f64> {
        let lines = self.run(&format!("predict --model out --data {file}")).stdout;
        lines.lines().map(|line| line.parse().unwrap()).collect()
    }
}

#[test]
fn a_regression_prints_its_numbers_in_the_inputs_order() {
    let rows: String = (0..1000).map(|row| format!("1,{row}\n")).collect();
    let site = Site::new(&[
        ("train.csv", "a,b,price\n1,2,0.5\n3,4,7\n"),
        ("new.csv", &format!("b,a\n{rows}")),
    ]);
    site.load("linear", &[2.0, -1.0], &[0.25]);
    assert_eq!(
        site.run("predict --model out/model.safetensors --data train.csv").stdout,
        "0.25\n2.25\n"
    );
    assert_eq!(
        site.scores("new.csv"),
        Vec::from_iter((0..1000).map(|row| f64::from(2 * row) - 0.75))
    );
    let both = site.run("predict --model out --data train.csv train.csv --json").json();
    assert_eq!(both, json!({"classes": [], "scores": [0.25, 2.25, 0.25, 2.25]}));
}

#[test]
fn more_than_two_classes_print_a_label_or_every_probability() {
    let site = Site::new(&[
        ("train.csv", "x,kind\n-1,ant\n0,\"b\nee\"\n1,cat\n"),
        ("new.csv", "x\n500\n0\n"),
    ]);
    site.load("logistic", &[-1.0, 0.0, 1.0], &[-200.0, 0.0, -200.0]);
    assert_eq!(site.run("predict --model out --data new.csv").stdout, "cat\nb\\nee\n");
    assert_eq!(
        site.run("predict --model out --data new.csv --probabilities").stdout,
        "0.0\t0.0\t1.0\n0.0\t1.0\t0.0\n"
    );
    let report = site.run("predict --model out --data new.csv --json").json();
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
        let site = Site::new(&[("train.csv", &train), ("test.csv", &test)]);
        let expected = site.train(example, "--test_data test.csv --batch_size 7")["log_loss"]
            .as_f64()
            .unwrap();
        let scores = site.scores("test.csv");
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
    let site = Site::new(&[("train.csv", "1,5|0,5\n2,5|7\n"), ("new.csv", "1,5\n2,5\n")]);
    let linear = fs::read_to_string(format!("{EXAMPLES}/linear.toml")).unwrap();
    site.write("model.toml", format!("data = {{ delimiter = '|', decimal = ',' }}\n{linear}"));
    site.run("train --config model.toml --train_data train.csv --save_dir out --json").json();
    assert_eq!(site.scores("new.csv"), site.scores("train.csv"));
}

#[test]
fn a_retrieval_model_scores_each_records_own_pair() {
    let rows: String = (0..400).map(|row| format!("{},{}\n", row % 8, row % 4)).collect();
    let site = Site::new(&[
        ("train.csv", &format!("user_id,item_id\n{rows}")),
        ("new.csv", "user_id,item_id\n5,0\n5,1\n5,2\n5,3\n"),
    ]);
    assert_eq!(site.train("retrieval", "--test_data train.csv --batch_size 4")["accuracy"], 1.0);
    let scores = site.scores("new.csv");
    assert!([0, 2, 3].iter().all(|&wrong| scores[1] > scores[wrong] + 3.0), "{scores:?}");
}

#[test]
fn a_bad_line_or_model_is_refused_and_the_json_stays_whole() {
    let site = Site::new(&[
        ("train.csv", "a,b,price\n1,2,0.5\n3,4,7\n"),
        ("huge.csv", "a,b\n1,2\n3e38,0\n"),
    ]);
    site.write("bad.csv", format!("a,b\n{}1,word\n", "1,2\n".repeat(300)));
    site.write("short.csv", "a,price\n1,2\n");
    site.load("linear", &[2.0, -1.0], &[0.25]);
    let ending = site.run("predict --model out --data bad.csv --json");
    ending.assert_failed(2, "bad.csv:302: ");
    assert_eq!(serde_json::from_str::<serde_json::Value>(&ending.stdout).unwrap()["status"], 2);

    site.run("predict --model out --data short.csv").assert_failed(2, "\"b\"");
    site.run("predict --model out --data huge.csv").assert_failed(3, "record 2 is not finite");
    site.run("predict --model train.csv --data train.csv")
        .assert_failed(2, "not a safetensors file");
}
