//! Jobs whose checkpoints go to a real MinIO server too.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::LazyLock;
use std::{fs, thread};

use crate::job::{Job, Role::*, eventually};
use crate::metrics::scrape_until;
use crate::minio::{self, Minio};
use crate::status::status;

/// The rows are so wide that a shard of two has row files from step 200 on.
const MODEL: &str = r#"
optimizer = { kind = "adagrad", rate = 0.05 }
loss = { kind = "cross_entropy", input = "score" }
layer = [
    { name = "embedding", kind = "embedding", input = "categories", width = 4096, merge = true },
    { name = "score", kind = "dense", input = "embedding", width = "logits" },
]
"#;
const URL: &str = "s3://bucket/job";
/// The version after the job's 600 updates, an empty step after each pass, and its last step.
const LAST: u64 = 603;

/// The model of a job with no store and no fault.
static UNDISTURBED: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut job = new_job(1);
    job.start_all();
    job.finish();
    job.model()
});

fn new_job(shards: usize) -> Job {
    let job =
        Job::with_model(shards, MODEL, "--train_data data.csv --saving_period_by_batches 100");
    let rows: String =
        (0..2400).map(|row| format!("u{row},i{},{}\n", row % 31, row % 31 % 2)).collect();
    fs::write(job.data(), format!("user,item,label\n{rows}")).unwrap();
    job
}

/// A job of two shards that stores its checkpoints under [`URL`]. None of its processes runs yet.
fn stored_job(minio: &Minio) -> Job {
    let mut job = new_job(2);
    job.variables = minio.variables();
    job.common_flags = format!("--checkpoint_url {URL}");
    job
}

/// Lets a job that has uploaded the steps before `from` run until it has uploaded step `to`.
fn upload_through(job: &mut Job, from: u64, to: u64) {
    for step in (from..=to).step_by(100) {
        job.wait_for_step(step + 1);
        eventually(|| {
            let report = status(job, "").1;
            let has_it = |shard: &serde_json::Value| shard["uploaded"].as_u64() >= Some(step);
            report["shards"].as_array()?.iter().all(has_it).then_some(())
        });
    }
}

/// Kills every process, and deletes every folder.
fn lose_everything(job: &mut Job) {
    job.roles().into_iter().for_each(|role| job.kill(role));
    fs::remove_dir_all(job.output("")).unwrap();
}

#[track_caller]
fn assert_same_bits(job: &Job, minio: &Minio) {
    assert!(job.model() == *UNDISTURBED, "the model differs from an undisturbed run's");
    assert!(read(minio, "job", "model.safetensors") == *UNDISTURBED, "the stored model differs");
}

fn names(minio: &Minio, prefix: &str) -> Vec<String> {
    minio.open(prefix).list().unwrap().files.into_keys().collect()
}

fn names_ending(minio: &Minio, prefix: &str, ending: &str) -> Vec<String> {
    names(minio, prefix).into_iter().filter(|name| name.ends_with(ending)).collect()
}

fn read(minio: &Minio, prefix: &str, name: &str) -> Vec<u8> {
    minio.open(prefix).read_tagged(name).unwrap().unwrap().0
}

/// Flips one bit in the middle of an object.
fn damage(minio: &Minio, prefix: &str, name: &str) {
    let mut bytes = read(minio, prefix, name);
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    let mut object = minio.open(prefix).create(name).unwrap();
    object.write_all(&bytes).and_then(|()| object.sync()).unwrap();
}

/// Runs a command to its end, and gives its exit status and its log.
fn run(job: &Job, arguments: &str) -> (Option<i32>, String) {
    let output = job.outrigger(arguments).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_job_that_loses_every_folder_resumes_from_the_store_and_leaves_only_what_is_needed() {
    let Some(minio) = Minio::start() else { return };
    let mut job = stored_job(&minio);
    job.start_all();
    upload_through(&mut job, 0, 300);
    lose_everything(&mut job);
    job.start_all();
    assert_eq!(job.wait_for_step(0), 301);
    upload_through(&mut job, 300, 500);
    job.finish();
    assert_same_bits(&job, &minio);

    assert_eq!(names(&minio, "job"), ["model.safetensors", "run"]);
    let markers = names(&minio, "job/uploaded");
    assert_eq!(markers, ["000000000600-0", "000000000600-1", "000000000603-0", "000000000603-1"]);
    for shard in 0..2 {
        let prefix = &format!("job/shard-{shard}");
        let checkpoints = names_ending(&minio, prefix, ".checkpoint");
        assert_eq!(checkpoints, ["000000000600.checkpoint", "000000000603.checkpoint"]);
        // The shard's own folder keeps more versions, so it has every row file that these need.
        let rows = names_ending(&minio, prefix, ".rows");
        assert!(
            !rows.is_empty() && rows.iter().all(|name| job.shard_folder(shard).join(name).exists())
        );
    }
}

#[test]
fn a_job_that_loses_every_folder_moves_to_other_pservers_and_the_store_forgets_the_earlier_ones() {
    let Some(minio) = Minio::start() else { return };
    let mut job = stored_job(&minio);
    job.start_all();
    upload_through(&mut job, 0, 300);
    lose_everything(&mut job);
    damage(&minio, "job/shard-0", &names_ending(&minio, "job/shard-0", ".rows")[0]);
    job.shards = 3;
    job.start_all();
    assert_eq!(job.wait_for_step(0), 301);
    job.finish();
    assert_same_bits(&job, &minio);

    let folders = Vec::from_iter(minio.open("job").list().unwrap().folders);
    assert!(folders.len() == 1 && folders[0].starts_with("generation-1-"), "{folders:?}");
    assert_eq!(run(&job, &format!("export --save_dir {URL} --output out.safetensors")).0, Some(0));
    assert!(fs::read(job.output("../out.safetensors")).unwrap() == *UNDISTURBED);
}

#[test]
fn a_job_moves_from_the_store_if_that_is_ahead_of_its_folders() {
    let Some(minio) = Minio::start() else { return };
    let mut job = stored_job(&minio);
    let (output, outdated) = (job.output(""), job.data().with_file_name("outdated"));
    job.start_all();
    upload_through(&mut job, 0, 100);
    job.kill_remaining();
    fs::rename(&output, &outdated).unwrap();
    job.start_all();
    upload_through(&mut job, 100, 300);
    lose_everything(&mut job);
    fs::rename(&outdated, &output).unwrap();
    job.start_with_another_shard();
    assert_eq!(job.wait_for_step(0), 301);
}

#[test]
fn training_goes_on_while_the_store_is_down_and_the_job_ends_only_once_it_is_back() {
    let Some(mut minio) = Minio::start() else { return };
    let mut job = stored_job(&minio);
    job.roles().into_iter().for_each(|role| job.start_with(role, "--metrics_port 0"));
    upload_through(&mut job, 0, 100);
    thread::scope(|scope| {
        scope.spawn(|| {
            eventually(|| (minio.unfinished_uploads() > 0).then_some(()));
            minio.kill();
        });
        job.wait_for_step(201);
    });
    job.wait_for_step(600);
    job.wait_for(&format!("for the object store under \"{URL}\""));
    let series = |name| format!(r#"outrigger_shard_{name}{{shard="0",port="7164"}}"#);
    scrape_until(&job, Shard(0), &series("upload_lag_steps"), (LAST - 200) as f64);
    scrape_until(&job, Shard(0), &series("upload_failures_total"), 1.0);
    assert!(job.log(Shard(0)).contains("steps behind, at step "), "{}", job.log(Shard(0)));
    // A shard that restarts now must not take its last checkpoint for stored.
    job.restart(Shard(1));
    job.wait_for("for the object store under");
    assert!(!job.output("model.safetensors").exists());

    minio.restart();
    job.finish();
    assert_same_bits(&job, &minio);
    assert_eq!(run(&job, &format!("export --save_dir {URL} --output out.safetensors")).0, Some(0));
    assert!(fs::read(job.output("../out.safetensors")).unwrap() == *UNDISTURBED);
}

#[test]
fn a_store_that_stays_away_ends_the_job_with_status_1_and_a_second_run_stores_it() {
    let Some(mut minio) = Minio::start() else { return };
    let mut job = stored_job(&minio);
    job.start_with(Shard(0), "--reconnect_timeout 8");
    [Shard(1), Rank(0), Rank(1)].into_iter().for_each(|role| job.start(role));
    upload_through(&mut job, 0, 0);
    minio.kill();
    for role in [Rank(0), Rank(1), Shard(0)] {
        job.assert_exit(role, 1, &format!("cannot upload to \"{URL}\": a request to the store at"));
    }
    job.stop(Shard(1));
    minio.restart();
    job.start_all();
    job.finish();
    assert_same_bits(&job, &minio);
}

#[test]
fn damaged_objects_are_rebuilt_from_parity_or_passed_over_and_then_replaced() {
    let Some(minio) = Minio::start() else { return };
    let mut job = stored_job(&minio);
    job.start_all();
    upload_through(&mut job, 0, 400);
    lose_everything(&mut job);
    // Both of shard 0's versions need this file, and nothing covers shard 1's newest own file.
    let rows = names_ending(&minio, "job/shard-0", ".rows");
    let (shared, intact) = (&rows[0], read(&minio, "job/shard-0", &rows[0]));
    damage(&minio, "job/shard-0", shared);
    damage(&minio, "job/shard-1", "000000000400.checkpoint");
    damage(&minio, "job/shard-1", "lease");
    damage(&minio, "job/uploaded", "000000000300-0");
    damage(&minio, "job", "run");

    job.start_all();
    assert_eq!(job.wait_for_step(0), 301);
    assert!(job.log(Shard(0)).contains("using parity"), "{}", job.log(Shard(0)));
    eventually(|| (read(&minio, "job/shard-0", shared) == intact).then_some(()));
    job.finish();
    assert_same_bits(&job, &minio);
}

#[test]
fn shards_with_no_checkpoint_in_common_all_go_back_to_the_stores() {
    let Some(mut minio) = Minio::start() else { return };
    let mut job = stored_job(&minio);
    job.start_all();
    upload_through(&mut job, 0, 100);
    minio.kill();
    job.wait_for_step(510);
    (0..2).for_each(|shard| job.kill(Shard(shard)));
    fs::remove_dir_all(job.shard_folder(1)).unwrap();
    fs::remove_dir_all(job.shard_folder(0).join("copy-of-shard-1")).unwrap();
    assert!(!job.shard_folder(0).join("000000000100.checkpoint").exists());
    minio.restart();
    (0..2).for_each(|shard| job.start(Shard(shard)));
    job.wait_for("going back from step");
    job.wait_for("step=101 ");
    job.finish();
    assert_same_bits(&job, &minio);
}

#[test]
fn the_store_repairs_a_file_that_has_lost_its_parity_and_has_no_second_copy() {
    let Some(minio) = Minio::start() else { return };
    let mut job = stored_job(&minio);
    job.start_all();
    upload_through(&mut job, 0, 400);
    job.roles().into_iter().for_each(|role| job.kill(role));
    let shared = names_ending(&minio, "job/shard-1", ".rows").remove(0);
    fs::remove_dir_all(job.shard_folder(0).join("copy-of-shard-1")).unwrap();
    for file in fs::read_dir(job.shard_folder(1)).unwrap().map(|entry| entry.unwrap().path()) {
        if file.ends_with(&shared) || file.extension().is_some_and(|it| it == "parity") {
            fs::remove_file(file).unwrap();
        }
    }
    job.start_all();
    // Version 400 has 399 updates, and the empty step after the first pass.
    assert_eq!(job.wait_for_step(0), 400);
    assert!(job.log(Shard(1)).contains(&format!("repaired it from \"{URL}/shard-1\"")));
    job.finish();
    assert_same_bits(&job, &minio);
}

#[test]
fn a_job_that_has_lost_more_than_the_store_covers_exits_3_and_changes_nothing() {
    let Some(minio) = Minio::start() else { return };
    let mut job = stored_job(&minio);
    job.start_all();
    upload_through(&mut job, 0, 100);
    job.roles().into_iter().for_each(|role| job.stop(role));
    fs::remove_dir_all(job.output("")).unwrap();
    for name in
        [".checkpoint", ".parity"].map(|end| names_ending(&minio, "job/shard-1", end)).concat()
    {
        minio.open("job/shard-1").remove(&name).unwrap();
    }
    let objects = || {
        let prefixes = ["job", "job/shard-0", "job/shard-1", "job/uploaded"].into_iter();
        let read_all = |prefix| names(&minio, prefix).into_iter().map(move |name| (prefix, name));
        BTreeSet::from_iter(
            prefixes.flat_map(read_all).map(|(prefix, name)| (read(&minio, prefix, &name), name)),
        )
    };
    let before = objects();
    job.start_all();
    let cause = format!("shard 1 ({}) has nothing in", job.address(1));
    job.assert_exit(Rank(0), 3, &cause);
    job.assert_exit(Rank(1), 3, &cause);
    assert!(objects() == before);
    assert!(!job.shard_folder(0).join("000000000100.checkpoint").exists());
}

#[test]
fn a_prefix_refuses_a_copy_of_its_live_job_and_later_any_other_job() {
    let Some(minio) = Minio::start() else { return };
    let mut job = stored_job(&minio);
    job.start_all();
    upload_through(&mut job, 0, 0);

    let mut copy = stored_job(&minio);
    copy.start_all();
    copy.assert_exit(Rank(0), 2, "another job is using it, from ");
    copy.assert_exit(Shard(0), 2, "give this one another --checkpoint_url");
    drop(copy);
    job.start_with(Outsider, "--checkpoint_url s3://bucket/other");
    job.assert_exit(Outsider, 2, "--checkpoint_url s3://bucket/other; give both the same");
    job.finish();
    assert_same_bits(&job, &minio);

    let train = "train --config model.toml --train_data data.csv --save_dir alone --num_passes 0";
    let (code, log) = run(&job, &format!("{train} --checkpoint_url {URL}"));
    assert!(code == Some(2) && log.contains("with a new --checkpoint_url in place of"), "{log}");
    // This job has checkpoints of its own, so only the prefix's owner stops it.
    assert_eq!(run(&job, train).0, Some(0));
    let (code, log) = run(&job, &format!("{train} --checkpoint_url {URL}"));
    assert!(code == Some(2) && log.contains("it belongs to another job"), "{log}");
    assert_same_bits(&job, &minio);
}

#[test]
fn launch_stores_a_job_that_export_and_a_second_day_read_by_its_url() {
    let Some(minio) = Minio::start() else { return };
    let job = stored_job(&minio);
    let inputs = "--config model.toml --train_data data.csv --batch_size 4";
    let succeed = |arguments: String| {
        let (code, log) = run(&job, &arguments);
        assert_eq!(code, Some(0), "{log}");
    };
    succeed(format!(
        "launch {inputs} --num_passes 2 --num_pservers 2 --num_trainers 2 --save_dir output --checkpoint_url {URL}/"
    ));
    assert_same_bits(&job, &minio);
    damage(&minio, "job/shard-0", &names_ending(&minio, "job/shard-0", ".rows")[0]);
    minio.open("job/shard-1").remove(&format!("{LAST:012}.checkpoint")).unwrap();

    for source in [format!("--save_dir {URL}"), format!("--model {URL}")] {
        succeed(format!("export {source} --output output/out.safetensors"));
        assert!(fs::read(job.output("out.safetensors")).unwrap() == *UNDISTURBED, "{source}");
    }
    let second_day = |name: &str, start: &str| {
        succeed(format!(
            "train {inputs} --batch_size 400 --save_dir output/days/{name}/x --init_model_path {start}"
        ));
        fs::read(job.output(&format!("days/{name}/x/model.safetensors"))).unwrap()
    };
    let with_state = second_day("a", URL);
    let weights_only = second_day("b", &format!("{URL}/model.safetensors"));
    assert!(with_state == second_day("c", "output") && with_state != weights_only);
    assert!(weights_only == second_day("d", "output/model.safetensors"));

    let (code, log) = run(&job, "export --model s3://bucket/typo --output out.safetensors");
    assert!(code == Some(2) && log.contains("there is no model or job there"), "{log}");
}

#[test]
fn a_trainer_that_runs_alone_gets_its_finished_model_back_from_the_store() {
    let Some(minio) = Minio::start() else { return };
    let job = stored_job(&minio);
    let train = format!(
        "train --config model.toml --train_data data.csv --batch_size 100 --save_dir output --checkpoint_url {URL}"
    );
    assert_eq!(run(&job, &train).0, Some(0));
    let model = job.model();
    fs::remove_dir_all(job.output("")).unwrap();
    let (code, log) = run(&job, &train);
    assert!(code == Some(0) && log.contains("fetched the checkpoint of step 26"), "{log}");
    // The first run released its lease.
    assert!(!log.contains("watching") && job.model() == model, "{log}");

    let mut with_wrong_key = job.outrigger(&format!("{train} --save_dir other"));
    let output = with_wrong_key.env("AWS_SECRET_ACCESS_KEY", "wrong").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(2) && log.contains("refused the keys"), "{log}");
    assert!(!log.contains(minio::KEY_ID), "{log}");
}
