//! Jobs that keep their best pass, and stop early.

use std::fs;

use serde_json::Value;

use crate::job::{Job, Role::*};
use crate::minio::Minio;

/// Each pass moves the one weight towards the training label, 1, and so past the test label, 0.5.
/// A step takes 0.1% off the distance, so 300 steps give 0.26, and further passes 0.45, 0.59 and 0.70.
const MODEL: &str = r#"
training = { keep_best = "mean_squared_error", patience = 2 }
optimizer = { kind = "sgd", rate = 0.0005 }
loss = { kind = "squared_error", input = "score" }
layer = [{ name = "score", kind = "embedding", input = "categories", width = 1, init = "zeros" }]
"#;

/// A pass has 300 updates and two empty steps, so every other checkpoint follows rank 0's decision.
fn new_job(flags: &str) -> Job {
    let data = "--train_data data.csv --test_data test.csv --num_passes 9";
    let job = Job::with_model(2, MODEL, &format!("{data} --saving_period_by_batches 151 {flags}"));
    fs::write(job.data(), format!("item,label\n{}", "a,1.0\n".repeat(2400))).unwrap();
    fs::write(job.data().with_file_name("test.csv"), "item,label\na,0.5\n").unwrap();
    job
}

#[track_caller]
fn assert_second_pass_is_best(report: &Value, steps: u64) {
    assert_eq!([&report["best_pass"], &report["steps"]], [2, steps]);
    // After 600 steps the distance from 1 is 0.54865.
    let error = report["test"]["mean_squared_error"].as_f64().unwrap().sqrt();
    assert!((error - 0.04865).abs() < 1e-4, "{error}");
}

#[test]
fn a_job_stops_early_and_saves_its_best_pass_whatever_is_killed() {
    let mut job = new_job("--saving_period 1");
    job.start_all();
    for (step, role) in [(310, Rank(0)), (601, Rank(1)), (750, Shard(1)), (1000, Rank(0))] {
        job.wait_for_step(step);
        job.restart(role);
    }
    assert_second_pass_is_best(&job.finish(), 1200);
    let second_pass = fs::read(job.output("pass-00001/model.safetensors")).unwrap();
    assert!(job.model() == second_pass);

    fs::remove_file(job.output("model.safetensors")).unwrap();
    job.start_all();
    assert_second_pass_is_best(&job.finish(), 1200);
    assert!(job.model() == second_pass);
    let history = fs::read_to_string(job.output("history.jsonl")).unwrap();
    assert_eq!(history.matches(r#""event":"test""#).count(), 4);
}

#[test]
fn the_last_pass_is_compared_too() {
    for passes in [2, 3] {
        let mut job = new_job(&format!("--num_passes {passes}"));
        job.start_all();
        assert_second_pass_is_best(&job.finish(), 300 * passes);
    }
}

#[test]
fn a_damaged_best_model_comes_from_the_store_and_is_never_saved_as_it_is() {
    for minio in [None].into_iter().chain(Minio::start().map(Some)) {
        let mut job = new_job("");
        if let Some(minio) = &minio {
            job.variables = minio.variables();
            job.common_flags = "--checkpoint_url s3://bucket/job".into();
        }
        job.start_all();
        job.wait_for_step(601);
        fs::write(job.output("trainer-0/best.safetensors"), "damaged").unwrap();
        if minio.is_some() {
            assert_second_pass_is_best(&job.finish(), 1200);
        } else {
            job.assert_exit(Rank(0), 3, "held the model of the best pass, 2;");
            assert!(!job.output("model.safetensors").exists());
        }
    }
}

#[test]
fn a_choice_that_cannot_be_made_is_refused_at_the_start() {
    for (change, problem) in [
        ("training.keep_best=auc", "this model's tests give no \"auc\""),
        ("training.keep_best=best", "unknown variant `best`"),
        ("training={patience=1}", "`patience` needs `keep_best`"),
    ] {
        let mut job = new_job(&format!("--set {change}"));
        job.start_all();
        job.assert_exit(Rank(0), 2, problem);
    }
    let mut job = Job::with_model(1, MODEL, "--train_data data.csv");
    fs::write(job.data(), "item,label\na,1.0\nb,0.5\n").unwrap();
    job.start_all();
    job.assert_exit(Rank(0), 2, "model.toml:2: `keep_best` compares the passes' tests");
}
