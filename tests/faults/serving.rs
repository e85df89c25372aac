//! `outrigger serve` follows a job while that job's processes are killed and replaced.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use outrigger_pserver::{Checkpoint, CheckpointFollower, Error, LoadedCheckpoint, Shape};
use serde_json::{Value, json};

use crate::job::{Job, Role::*, eventually};
use crate::minio::Minio;

/// Each step has eight new users. From about step 130 on, each of two shards has more than 16 MiB
/// of their rows, and so has row files. From step 160 on, rows are evicted. Half of `slots` is never
/// trained.
const MODEL: &str = r#"
data.groups = { user = ["user"], item = ["item"], slot = ["slot"] }
optimizer = { kind = "adagrad", rate = 0.05 }
loss = { kind = "cross_entropy", input = "score" }
layer = [
    { name = "users", kind = "embedding", input = "user.categories", width = 4096, evict_after = 160 },
    { name = "items", kind = "embedding", input = "item.categories", width = 4, admit_after = 3, evict_after = 40 },
    { name = "slots", kind = "embedding", input = "slot.categories", width = 4, rows = 100 },
    { name = "all", kind = "concat", inputs = ["users", "items", "slots"] },
    { name = "score", kind = "dense", input = "all", width = "logits" },
]
"#;
const PREDICT: &str = "POST /v1/models/model:predict";
const READY: &str = "GET /v1/models/model";

/// A `serve` process, which is killed when this is dropped.
struct Server {
    process: Child,
    address: String,
}

/// A thread that sends one request after another, and fails unless all are answered in order.
struct Load {
    /// The predictions that each step has given.
    answers: Arc<Mutex<BTreeMap<u64, Value>>>,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

/// The user, item and slot of each record that is scored. Training sees only some of them.
fn probes() -> impl Iterator<Item = (String, String, u32)> {
    (0..100).map(|row| (format!("u{}", row * 25), format!("i{}", row * 3), row))
}

fn new_job(model: &str) -> Job {
    let job = Job::with_model(2, model, "--train_data data.csv --saving_period_by_batches 20");
    let row = |row| format!("u{row},i{},{},{}\n", row * 7 % 211, row % 50, row % 211 % 2);
    let rows: String = (0..2400).map(row).collect();
    fs::write(job.data(), format!("user,item,slot,label\n{rows}")).unwrap();
    let rows: String =
        probes().map(|(user, item, slot)| format!("{user},{item},{slot}\n")).collect();
    fs::write(job.data().with_file_name("probes.csv"), format!("user,item,slot\n{rows}")).unwrap();
    job
}

fn small_job() -> Job {
    new_job(&MODEL.replace("4096", "4"))
}

fn call(address: &str, method_and_path: &str, body: &str) -> (u16, String) {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let headers = format!("Host: a\r\nConnection: close\r\nContent-Length: {}", body.len());
    stream
        .write_all(format!("{method_and_path} HTTP/1.1\r\n{headers}\r\n\r\n{body}").as_bytes())
        .unwrap();
    stream.read_to_string(&mut response).unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
}

#[track_caller]
fn run_json(job: &Job, arguments: &str) -> Value {
    let output = job.outrigger(arguments).arg("--json").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn serve_log(job: &Job) -> String {
    fs::read_to_string(job.data().with_file_name("serve.log")).unwrap()
}

impl Server {
    fn start(job: &Job, flags: &str) -> Self {
        let log = fs::File::create(job.data().with_file_name("serve.log")).unwrap();
        let mut command = job.outrigger(&format!("serve --insecure --port 0 --threads 2 {flags}"));
        let mut server =
            Self { process: command.stderr(log).spawn().unwrap(), address: String::new() };
        server.address = eventually(|| {
            Some(serve_log(job).split_once("at http://")?.1.split_once('/')?.0.to_owned())
        });
        server
    }

    fn status(&self, method_and_path: &str) -> u16 {
        call(&self.address, method_and_path, r#"{"instances": []}"#).0
    }

    fn metric(&self, name: &str) -> Option<f64> {
        let (metrics, prefix) =
            (call(&self.address, "GET /metrics", "").1, format!("outrigger_serve_{name} "));
        metrics.lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
    }

    /// Starts the load once the server is ready.
    fn load(&self) -> Load {
        eventually(|| (self.status(READY) == 200).then_some(()));
        let record = |(user, item, slot)| json!({"user": user, "item": item, "slot": slot});
        let body = json!({"instances": Vec::from_iter(probes().map(record))}).to_string();
        let (answers, stop) =
            (Arc::<Mutex<BTreeMap<_, _>>>::default(), Arc::<AtomicBool>::default());
        let (address, seen, is_stopped) = (self.address.clone(), answers.clone(), stop.clone());
        let thread = thread::spawn(move || {
            while !is_stopped.load(Ordering::Relaxed) {
                let (status, answer) = call(&address, PREDICT, &body);
                assert_eq!(status, 200, "{answer}");
                let answer: Value = serde_json::from_str(&answer).unwrap();
                let (step, mut seen) = (answer["step"].as_u64().unwrap(), seen.lock().unwrap());
                assert!(seen.keys().all(|&earlier| earlier <= step), "it went back to step {step}");
                let first = seen.entry(step).or_insert_with(|| answer["predictions"].clone());
                assert_eq!(*first, answer["predictions"], "step {step} has two answers");
                drop(seen);
                // Leave some of the processors' time to the job.
                thread::sleep(Duration::from_millis(5));
            }
        });
        Load { answers, stop, thread }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl Load {
    /// Exports the newest step in `location`, which must be at least `min_step`, and compares the
    /// scores of `predict` with the server's answers from that step. Returns the step.
    #[track_caller]
    fn assert_equals_export(&self, job: &Job, location: &str, min_step: u64) -> u64 {
        // The job halts when its log is not read, so the server soon stays at the exported step.
        let (step, served) = eventually(|| {
            assert!(!self.thread.is_finished(), "a request failed");
            let newest = *self.answers.lock().unwrap().keys().next_back()?;
            (newest >= min_step).then_some(())?;
            let export = format!("export --save_dir {location} --output step.safetensors --json");
            let output = job.outrigger(&export).output().unwrap();
            let log = String::from_utf8_lossy(&output.stderr);
            // Until the job halts, an upload may delete the version that is being exported.
            (!log.contains("has no such object")).then_some(())?;
            assert!(output.status.success(), "{log}");
            let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
            let step = report["steps"].as_u64().unwrap();
            Some((step, self.answers.lock().unwrap().get(&step)?.clone()))
        });
        let predicted = run_json(job, "predict --model step.safetensors --data probes.csv");
        assert_eq!(served.as_array().unwrap().len(), 100);
        assert_eq!(served, predicted["scores"], "at step {step}");
        step
    }

    fn finish(self) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.join().unwrap();
    }
}

#[test]
fn every_answer_is_that_of_an_export_through_kills_of_a_pserver_and_a_trainer() {
    let mut job = new_job(MODEL);
    let server = Server::start(&job, "--model output --follow");
    assert_eq!(["GET /", READY, PREDICT].map(|call| server.status(call)), [200, 503, 503]);
    assert_eq!(server.metric("step"), None);
    job.start_all();
    job.wait_for_step(30);
    let load = server.load();
    for (step, victim) in [(190, Shard(1)), (250, Rank(1)), (330, Rank(0))] {
        job.wait_for_step(step);
        load.assert_equals_export(&job, "output", step - 30);
        job.restart(victim);
    }
    job.wait_for_step(390);
    load.assert_equals_export(&job, "output", 360);
    load.finish();
    assert!(server.metric("step").unwrap() >= 360.0);
    assert!(server.metric("step_age_seconds").unwrap() > 0.0);
}

/// Asserts that `loaded` has exactly the rows that `whole` has, among all that `keys` have ever had.
fn assert_same_rows(loaded: &LoadedCheckpoint, whole: &Checkpoint, keys: &mut Vec<(usize, u64)>) {
    let mut expected = BTreeMap::new();
    for (table, described) in whole.job().tables.iter().enumerate() {
        if let Shape::Sparse { .. } = described.shape {
            let add = |key, row: &[f32]| {
                expected.insert((table, key), row.to_vec());
                Ok::<_, Error>(())
            };
            whole.rows(table, add).unwrap();
        }
    }
    keys.extend(expected.keys());
    for &(table, key) in &*keys {
        let Shape::Sparse { width, .. } = whole.job().tables[table].shape else { unreachable!() };
        let mut row = vec![0.0; width as usize];
        let found = loaded.read_row(table, key, &mut row).unwrap().then_some(&row);
        assert!(found == expected.get(&(table, key)), "key {key} of table {table} differs");
    }
}

#[test]
fn only_new_row_files_are_read_and_rows_on_disk_equal_those_of_a_whole_checkpoint() {
    let mut job = new_job(MODEL);
    job.start_all();
    let (mut follower, mut keys) = (CheckpointFollower::new(&job.output(""), 0), Vec::new());
    let mut bytes_read = Vec::new();
    for step in [200, 260, 320] {
        job.wait_for_step(step);
        let mut loaded = None;
        let whole = eventually(|| {
            if let Ok(Some(newer)) = follower.load_newer() {
                bytes_read.push(newer.bytes_read());
                loaded = Some(newer);
            }
            let updates = loaded.as_ref()?.updates();
            Checkpoint::newest_in(&[job.output("")]).ok().filter(|it| it.updates() == updates)
        });
        assert_same_rows(&loaded.unwrap(), &whole, &mut keys);
    }
    // One more checkpoint adds 160 rows of 32 KiB to about 1,280, and rewrites some of those.
    eventually(|| {
        job.wait_for_step(0);
        let newer = follower.load_newer().ok()??;
        (newer.bytes_read() < 36 << 20).then_some(())
    });
    assert!(bytes_read[0] > 40 << 20, "{bytes_read:?}");
}

#[test]
fn it_follows_a_resized_job_to_its_end_and_never_another_run() {
    let mut job = small_job();
    fs::create_dir(job.output("")).unwrap();
    let server = Server::start(&job, "--model output");
    job.start_all();
    job.wait_for_step(50);
    let load = server.load();
    load.assert_equals_export(&job, "output", 40);
    job.kill_remaining();
    job.start_with_another_shard();
    job.wait_for("moving the job");
    job.finish();
    assert_eq!(load.assert_equals_export(&job, "output", 600), 600);

    // The other run goes further, and its files replace the first one's.
    fs::remove_dir_all(job.output("")).unwrap();
    job.roles().into_iter().for_each(|role| {
        job.start_with(role, if matches!(role, Rank(_)) { "--num_passes 3" } else { "" });
    });
    job.finish();
    eventually(|| (server.metric("load_failing") == Some(1.0)).then_some(()));
    assert!(serve_log(&job).contains("still serving step 600"), "{}", serve_log(&job));
    assert_eq!((server.status(READY), server.metric("step")), (200, Some(600.0)));
    load.finish();
}

#[test]
fn a_second_copy_that_stands_in_for_a_shard_is_logged_once() {
    let mut job = small_job();
    job.start_all();
    job.wait_for_step(50);
    let server = Server::start(&job, &format!("--model {}", job.shard_folder(0).display()));
    for step in [60, 140] {
        job.wait_for_step(step + 30);
        eventually(|| (server.metric("step")? >= step as f64).then_some(()));
    }
    let log = serve_log(&job);
    assert_eq!(log.matches("found no folder of shard 1 of 2").count(), 1, "{log}");
}

#[test]
fn it_follows_a_job_in_an_object_store_and_answers_while_the_store_is_down() {
    let Some(mut minio) = Minio::start() else { return };
    let mut job = new_job(MODEL);
    job.variables = minio.variables();
    job.common_flags = "--checkpoint_url s3://bucket/job".into();
    let server = Server::start(&job, "--model s3://bucket/job");
    assert_eq!(server.status(READY), 503);
    job.start_all();
    let mut reached = 0;
    // A checkpoint that comes during an upload is not uploaded, so the job must go on until one is
    // served. The last one, at step 600, is always uploaded.
    let mut train_until_served = |job: &mut Job, step: u64| {
        while reached < 600 && server.metric("step") < Some(step as f64) {
            reached = job.wait_for_step(reached + 1);
        }
    };
    train_until_served(&mut job, 1);
    let load = server.load();
    let mut wanted = 100;
    for _ in 0..2 {
        train_until_served(&mut job, wanted);
        wanted = 600.min(load.assert_equals_export(&job, "s3://bucket/job", wanted) + 1);
    }
    minio.kill();
    let answered = || server.metric("records_total").unwrap();
    let before = answered();
    eventually(|| (answered() >= before + 1000.0).then_some(()));
    load.finish();
}

#[test]
fn a_job_that_describes_no_model_ends_the_server() {
    let mut serve = small_job().outrigger("serve --insecure --port 0 --model");
    serve.current_dir(env!("CARGO_MANIFEST_DIR")).arg("pserver/frozen/1");
    let output = serve.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(2) && log.contains("a Python job"), "{log}");
}
