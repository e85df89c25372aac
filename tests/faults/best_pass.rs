//! Jobs that keep their best pass, and stop early.

use std::fs;

use outrigger_cluster::BEST_MODEL_TABLE;
use outrigger_pserver::{Checkpoint, CheckpointFollower};
use serde_json::{Value, json};

use crate::job::{Job, Role::*, eventually};
use crate::minio::Minio;

/// Each pass moves the one weight towards the training label, 1, and so past the test label, 0.5.
/// A step takes 0.1% off the distance, so 300 steps give 0.26, and further passes 0.45, 0.59 and 0.70.
const MODEL: &str = r#"
training = { keep_best = "mean_squared_error", patience = 2 }
optimizer = { kind = "sgd", rate = 0.0005 }
loss = { kind = "squared_error", input = "score" }
layer = [{ name = "score", kind = "embedding", input = "categories", width = 1, init = "zeros" }]
"#;
const TRAIN: &str =
    "train --config model.toml --train_data data.csv --test_data test.csv --batch_size 8";
const EXPORT: &str = "export --save_dir output --output output/e.safetensors";

/// A pass has 300 updates and three steps without samples, so every third checkpoint follows rank 0's
/// decision.
fn new_job(flags: &str) -> Job {
    let data = "--train_data data.csv --test_data test.csv --num_passes 9";
    let job = Job::with_model(2, MODEL, &format!("{data} --saving_period_by_batches 101 {flags}"));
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
        let (exported, model) = export(&job, "--pass best");
        assert_eq!([&exported["best_pass"], &exported["steps"]], [2, 600]);
        assert_eq!(exported.get("other").is_some(), passes == 3);
        assert!(model == job.model());

        let serve = job.outrigger("serve --model output --follow --port 0 --insecure");
        job.start_command(Outsider, serve);
        let log = eventually(|| Some(job.log(Outsider)).filter(|log| log.contains("serving step")));
        assert_eq!(log.contains("its last pass; its best pass, 2,"), passes == 3, "{log}");
    }
}

/// Runs the job to its end, and expects the model that was saved after the second pass.
#[track_caller]
fn assert_ends_with(job: &mut Job, second_pass: &[u8]) {
    assert_second_pass_is_best(&job.finish(), 1200);
    assert!(job.model() == second_pass);
}

/// Starts the job, and returns the second pass's model once a checkpoint of the third pass is written.
fn run_past_the_best_pass(job: &mut Job) -> Vec<u8> {
    job.start_all();
    job.wait_for_step(810);
    fs::read(job.output("pass-00001/model.safetensors")).unwrap()
}

#[test]
fn the_best_model_survives_the_loss_of_any_folder_and_a_move() {
    let mut job = new_job("--saving_period 1");
    let second_pass = run_past_the_best_pass(&mut job);
    job.kill(Rank(0));
    for lost in ["trainer-0", "pass-00000", "pass-00001"] {
        fs::remove_dir_all(job.output(lost)).unwrap();
    }
    job.start(Rank(0));
    job.wait_for_step(850);
    // The model's one row is on shard 0, along with rank 0's state.
    job.kill(Shard(0));
    fs::remove_dir_all(job.shard_folder(0)).unwrap();
    job.start(Shard(0));
    job.wait_for_step(1020);
    job.kill_remaining();
    job.start_with_another_shard();
    job.wait_for("moving the job");
    assert_ends_with(&mut job, &second_pass);
}

#[test]
fn the_best_model_comes_from_the_store_once_every_folder_is_lost() {
    let Some(minio) = Minio::start() else { return };
    let mut job = new_job("--saving_period 1");
    job.variables = minio.variables();
    job.common_flags = "--checkpoint_url s3://bucket/job".into();
    let second_pass = run_past_the_best_pass(&mut job);
    assert_ends_with(&mut job, &second_pass);
    fs::remove_dir_all(job.output("")).unwrap();
    job.start_all();
    assert_ends_with(&mut job, &second_pass);
}

#[test]
fn a_large_model_is_stored_whole_from_a_checkpoint_between_two_of_its_parts() {
    // The file has 8.8 MB, and so three parts. A pass takes 305 steps, and the parts of the second
    // pass lead to versions 607, 608 and 609. The row that is trained lies in the last part.
    let flags = "--set layer.score.rows=2200000 --saving_period 1 --saving_period_by_batches 608";
    let mut job = new_job(&format!("{flags} --categorical item"));
    fs::write(job.data(), format!("item,label\n{}", "2199999,1.0\n".repeat(2400))).unwrap();
    fs::write(job.data().with_file_name("test.csv"), "item,label\n2199999,0.5\n").unwrap();
    job.start_all();
    job.wait_for_step(601);
    let checkpoint = |shard| job.shard_folder(shard).join("000000000608.checkpoint");
    eventually(|| (checkpoint(0).exists() && checkpoint(1).exists()).then_some(()));
    let second_pass = fs::read(job.output("pass-00001/model.safetensors")).unwrap();
    job.kill(Rank(0));
    // The stored file still has the first pass's last part.
    let (exported, model) = export(&job, "");
    assert!(exported["best_pass"] == 2 && model == second_pass, "{exported}");
    fs::remove_dir_all(job.output("trainer-0")).unwrap();
    job.start(Rank(0));
    job.wait_for("from step 608");
    assert_ends_with(&mut job, &second_pass);
    let history = fs::read_to_string(job.output("history.jsonl")).unwrap();
    assert_eq!(history.matches(r#""event":"test""#).count(), 4);
}

/// Runs a command that must succeed, and returns its stdout and its stderr.
#[track_caller]
fn run(job: &Job, arguments: &str) -> (String, String) {
    let output = job.outrigger(arguments).output().unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success(), "{log}");
    (out, log)
}

/// Exports the job's checkpoints as `e.safetensors`, and returns the report and the file.
#[track_caller]
fn export(job: &Job, flags: &str) -> (Value, Vec<u8>) {
    let (report, _) = run(job, &format!("{EXPORT} --json {flags}"));
    (serde_json::from_str(&report).unwrap(), fs::read(job.output("e.safetensors")).unwrap())
}

/// Runs a command that must exit with `status`, and returns its stderr.
#[track_caller]
fn run_failing(job: &Job, arguments: &str, status: i32) -> String {
    let output = job.outrigger(arguments).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{log}");
    log
}

#[test]
fn an_unfinished_job_exports_its_best_pass_so_far_or_its_newest_step() {
    let mut job = new_job("--saving_period 1");
    job.start_all();
    job.wait_for_step(210);
    let (_, log) = run(&job, EXPORT);
    assert!(log.contains("before any pass was chosen as the best; exporting its newest"), "{log}");
    let log = run_failing(&job, &format!("{EXPORT} --pass best"), 2);
    assert!(log.contains("before any pass was chosen as the best; leave out --pass"), "{log}");

    // The job halts in its third pass. The checkpoint of version 707 has 701 updates.
    job.wait_for_step(720);
    let checkpoint = |shard| job.shard_folder(shard).join("000000000707.checkpoint");
    eventually(|| (checkpoint(0).exists() && checkpoint(1).exists()).then_some(()));
    let (status, _) = run(&job, &format!("status --json --pservers {}", job.pservers()));
    let shards = &serde_json::from_str::<Value>(&status).unwrap()["shards"];
    let rows = |shard: usize| shards[shard]["rows"].as_u64().unwrap();
    assert!(
        rows(0) + rows(1) == 1 && shards[0]["rows_by_table"][BEST_MODEL_TABLE] == 1,
        "{status}"
    );
    job.kill_remaining();

    let second_pass = fs::read(job.output("pass-00001/model.safetensors")).unwrap();
    let (exported, model) = export(&job, "");
    assert_eq!([&exported["best_pass"], &exported["steps"]], [2, 600]);
    assert_eq!(exported["other"], json!({"pass": "last", "steps": 701}));
    assert!(exported["finished"] == false && model == second_pass);
    let (exported, model) = export(&job, "--pass last");
    assert_eq!(exported["other"], json!({"pass": "best", "best_pass": 2, "steps": 600}));
    assert!(exported["steps"] == 701 && exported["best_pass"].is_null() && model != second_pass);
}

#[test]
fn a_job_that_diverges_says_that_its_best_pass_can_be_exported() {
    // Each step takes the weight 10% further from the label, so it overflows in the fourth pass.
    let job = new_job("");
    let changes = "--set optimizer.rate=1.05 --set training.patience=9 --saving_period 1";
    let flags = "--num_passes 9 --saving_period_by_batches 500 --save_dir output";
    let log = run_failing(&job, &format!("{TRAIN} {changes} {flags}"), 3);
    assert!(
        log.ends_with("export can still write the best pass that the checkpoints hold\n"),
        "{log}"
    );
    let (said, _) = run(&job, EXPORT);
    assert!(said.contains("best pass so far, 1, at step 300; --pass last gives"), "{said}");
    let [exported, first_pass] = ["e.safetensors", "pass-00000/model.safetensors"]
        .map(|it| fs::read(job.output(it)).unwrap());
    assert!(exported == first_pass);

    let log = run_failing(&job, &format!("{TRAIN} --set optimizer.rate=9 --save_dir early"), 3);
    assert!(log.contains("is not finite") && !log.contains("export"), "{log}");
}

#[test]
fn a_finished_job_exports_its_best_pass_and_says_that_it_continues_from_its_last() {
    let job = new_job("");
    run(&job, &format!("{TRAIN} --num_passes 9 --save_dir output"));
    let (exported, model) = export(&job, "");
    assert_eq!([&exported["best_pass"], &exported["steps"]], [2, 600]);
    assert!(model == job.model());
    let (said, _) = run(&job, &format!("{EXPORT} --pass last"));
    assert!(said.contains("end at step 1200; --pass best gives its best pass, 2,"), "{said}");
    let (scores, _) = run(&job, "predict --model output/e.safetensors --data test.csv");
    assert!(scores.starts_with("0.698") || scores.starts_with("0.699"), "{scores}");

    let next = format!("{TRAIN} --num_passes 0 --save_dir next --init_model_path output");
    let (summary, log) = run(&job, &next);
    assert!(log.contains("continues from its last step,") && log.contains("its best pass, 2,"));
    // After 1,200 steps the weight is 0.69899. A job without passes has no best pass.
    assert!(summary.contains("error 0.0396") && !summary.contains("Kept"), "{summary}");
    let checkpoint = Checkpoint::newest_in(&[job.data().with_file_name("next")]).unwrap();
    assert_eq!([0, 1].map(|table| checkpoint.row_count(table)), [1, 0]);

    let mut follower = CheckpointFollower::new(&job.output(""), 0);
    follower.leave_out(BEST_MODEL_TABLE);
    let loaded = follower.load_newer().unwrap().unwrap();
    assert_eq!([0, 1].map(|table| loaded.stored_rows(table)), [1, 0]);
    assert!(loaded.read_row(1, 0, &mut [0.0; 1024]).is_err());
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
