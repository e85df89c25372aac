//! `outrigger train` with the pserver inside its own process.

#[allow(dead_code, reason = "these tests start no processes that they must look for")]
mod watched;

use std::fs;
use std::process::Command;

use tempfile::TempDir;
use watched::{Watched, eventually, outrigger, run, signal};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/ctr.toml");

/// A folder with a table of 100 rows, in which the colour gives the label away.
fn scratch(last_line: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let rows = "1,red,yes\n2,blue,no\n".repeat(50);
    fs::write(folder.path().join("data.csv"), format!("size,colour,sold\n{rows}{last_line}"))
        .unwrap();
    folder
}

fn train(folder: &TempDir, flags: &str) -> Command {
    let mut command =
        outrigger("train --train_data data.csv --save_dir output --batch_size 10 --json");
    command.args(["--config", MODEL]).args(flags.split(' ')).current_dir(folder);
    command
}

fn model(folder: &TempDir) -> Vec<u8> {
    fs::read(folder.path().join("output/model.safetensors")).unwrap()
}

#[test]
fn a_finished_job_reports_its_figures_again_without_a_step() {
    let folder = scratch("");
    let first = run(&mut train(&folder, "--test_data data.csv --num_passes 3"));
    let report = first.json();
    assert_eq!([&report["steps"], &report["samples"], &report["reconnects"]], [30, 300, 0]);
    assert_eq!([&report["test"]["auc"], &report["test"]["accuracy"]], [1.0, 1.0]);
    assert!(first.log.iter().any(|line| line.contains("step=30 ")));

    let again = run(&mut train(&folder, "--test_data data.csv --num_passes 3"));
    assert_eq!(again.json(), report);
    assert!(!again.log.iter().any(|line| line.contains("step=")));

    let whole = model(&folder);
    fs::write(folder.path().join("output/model.safetensors"), &whole[..100]).unwrap();
    run(&mut train(&folder, "--test_data data.csv --num_passes 3")).json();
    assert!(model(&folder) == whole, "a damaged model was not made again");

    run(&mut train(&folder, "--test_data data.csv --num_passes 4"))
        .assert_failed(2, "--num_passes 3, but this run has 4");
    let other_model =
        format!("--test_data data.csv --config {}", MODEL.replace("ctr.toml", "mlp.toml"));
    run(&mut train(&folder, &other_model)).assert_failed(2, "has --config");
}

#[test]
fn overriding_keys_is_the_same_job_as_editing_the_file() {
    const SET: &str = "--set optimizer.rate=0.1 --set layer.hidden1.width=5";
    let (edited, overridden, launched) = (scratch(""), scratch(""), scratch(""));
    let text = fs::read_to_string(MODEL).unwrap().replace("0.05", "0.1").replace("= 64", "= 5");
    fs::write(edited.path().join("edited.toml"), text).unwrap();
    let report = run(&mut train(&edited, "--config edited.toml")).json();
    assert_eq!(run(&mut train(&edited, SET)).json(), report);

    run(&mut train(&overridden, SET)).json();
    let launch = "launch --train_data data.csv --save_dir output --batch_size 10 --json";
    run(outrigger(&format!("{launch} {SET}")).args(["--config", MODEL]).current_dir(&launched))
        .json();
    assert!(model(&overridden) == model(&edited) && model(&launched) == model(&edited));

    run(&mut train(&overridden, "--set optimizer.rate=0.1")).assert_failed(2, "has --config");
    run(&mut train(&overridden, "--set optimizer.rat=0.1"))
        .assert_failed(2, r#"ctr.toml: --set "optimizer.rat=0.1": unexpected keys in table: rat,"#);
}

#[test]
fn a_job_stopped_by_a_signal_goes_on_to_the_same_bits() {
    const FLAGS: &str = "--num_passes 300 --saving_period_by_batches 25 --log_period 75";
    let (undisturbed, stopped) = (scratch(""), scratch(""));
    run(&mut train(&undisturbed, FLAGS)).json();

    let trainer = Watched::start(&mut train(&stopped, FLAGS));
    eventually("step 75", || trainer.log.try_iter().find(|line| line.contains("step=75 ")));
    assert!(signal("TERM", trainer.process.id()));
    let ending = trainer.end();
    assert!(
        ending.log.iter().any(|line| line.contains("stopped by SIGTERM; run the same command"))
    );
    assert!(ending.status == Some(143) && ending.stdout.contains(r#""status":143"#));

    let resumed = run(&mut train(&stopped, FLAGS));
    assert!(resumed.json()["test"]["auc"].is_null());
    assert!(!resumed.log.iter().any(|line| line.contains("step=1 ")), "it began again from zero");
    assert!(ending.log.iter().any(|line| line.contains("a checkpoint of the last step")));
    assert!(model(&stopped) == model(&undisturbed));
}

#[test]
fn bad_input_is_one_line_and_status_2() {
    let folder = scratch("big,red,yes\n");
    for (flags, words) in [
        ("--seed 1", r#"data.csv:102: column "size" holds numbers, but here it is "big""#),
        ("--label price", r#"data.csv:1: --label "price" is not a column"#),
        ("--test_data absent.csv", "cannot read absent.csv"),
        ("--config data.csv", "data.csv:1: "),
        ("--trainer_id 1", "is not below --num_trainers 1"),
        ("--num_gradient_servers 2", "name it in --pservers"),
    ] {
        let ending = run(&mut train(&folder, flags));
        ending.assert_failed(2, words);
        assert_eq!(ending.log.len(), 1);
    }
}

#[test]
fn what_would_spoil_a_model_quietly_is_warned_of() {
    let folder = scratch("");
    let warns = |flags: &str, words: &str| {
        let log = run(&mut train(&folder, flags)).log;
        assert!(log.iter().any(|line| line.contains("WARN") && line.contains(words)), "{log:?}");
    };
    fs::write(folder.path().join("data.csv"), "area,price\n50,150000\n90,270000\n").unwrap();
    let linear = MODEL.replace("ctr.toml", "linear.toml");
    warns(&format!("--config {linear} --save_dir prices"), "scale it to about 1");
}
