//! `outrigger status`, and what the logs say of a stall.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Instant;

use serde_json::{Value, json};

use crate::assert_same_bits;
use crate::job::{Job, Role, Role::*, eventually};

/// Runs `outrigger status --json`, and returns its exit status and its report.
pub fn status(job: &Job, flags: &str) -> (i32, Value) {
    let arguments = format!("status --json --pservers {} {flags}", job.pservers());
    let output = job.outrigger(&arguments).output().unwrap();
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
}

/// Polls `outrigger status` until the job is stalled on the shards and ranks in `waits_for`, and
/// returns that report.
fn stall(job: &Job, flags: &str, waits_for: Value) -> Value {
    eventually(|| {
        let (code, report) = status(job, flags);
        (report["state"] == "stalled" && report["waits_for"] == waits_for).then(|| {
            assert_eq!(code, 1);
            report
        })
    })
}

/// Waits for two log lines of the form `step N has waited Ts for WHOM`, where WHOM begins with
/// `for_whom`. Returns the first line's N and T.
#[track_caller]
fn logged_stall(job: &Job, role: Role, for_whom: &str, since: Instant) -> [u64; 2] {
    let parse = |line: &str| {
        let (step, rest) = line.split_once("step ")?.1.split_once(" has waited ")?;
        let (seconds, whom) = rest.split_once("s for ")?;
        whom.starts_with(for_whom).then(|| [step, seconds].map(|it| it.parse::<u64>().unwrap()))
    };
    let found = eventually(|| {
        Some(job.log(role).lines().filter_map(parse).collect::<Vec<_>>()).filter(|it| it.len() > 1)
    });
    assert!(found[1][1] >= found[0][1] + 4, "{found:?}");
    let log = job.log(role);
    let lines = log.lines().filter(|line| !line.contains("training")).count() as u64;
    assert!(lines <= 15 + since.elapsed().as_secs() / 2, "{log}");
    found[0]
}

#[test]
fn a_stall_for_a_rank_is_named_by_the_logs_and_by_status() {
    let mut job = Job::started(2, 2);
    job.wait_for_step(120);
    let killed = Instant::now();
    job.kill(Rank(1));
    job.wait_for("s for rank 1 (not connected)");
    let [step, seconds] = logged_stall(&job, Shard(0), "rank 1 (not connected)", killed);

    let report = stall(&job, "", json!({"shards": [], "ranks": [1]}));
    assert_eq!(report["shards"][0]["step"], step);
    assert!(seconds >= 5 && report["waited_seconds"].as_f64() > Some(seconds as f64), "{report}");
    let summary = report["summary"].as_str().unwrap();
    assert!(summary.starts_with(&format!("step {} has waited ", report["step"])), "{summary}");
    assert!(summary.contains(" s for rank 1 (127.") && summary.ends_with("): not connected"));
    for shard in report["shards"].as_array().unwrap() {
        assert_eq!(shard["connected_ranks"], 1);
        assert!([100, 150].contains(&shard["checkpoint"].as_u64().unwrap()), "{shard}");
        assert!(shard["rows"].as_u64() > Some(0) && shard["memory_bytes"].as_u64() > Some(0));
    }

    job.start(Rank(1));
    job.finish();
    assert_same_bits(&job);
}

#[test]
fn a_stall_for_a_shard_is_named_by_the_logs_and_by_status() {
    let mut job = Job::started(2, 2);
    job.wait_for_step(120);
    let (killed, name) = (Instant::now(), format!("shard 1 ({})", job.address(1)));
    job.kill(Shard(1));
    job.wait_for(&format!("s for {name}"));
    let [step, _] = logged_stall(&job, Rank(1), &name, killed);
    assert!(!job.log(Rank(1)).contains("s for rank"), "it blames a victim");

    let report = stall(&job, "", json!({"shards": [1], "ranks": []}));
    assert!(report["step"].as_u64().unwrap().abs_diff(step) <= 1, "{step}: {report}");
    assert!(report["waited_seconds"].as_f64() > Some(5.0), "{report}");
    let table = job.outrigger(&format!("status --pservers {}", job.pservers())).output().unwrap();
    let table = String::from_utf8(table.stdout).unwrap();
    let last = table.lines().last().unwrap();
    assert!(last.starts_with("Stalled: step ") && last.contains(&name), "{table}");
    assert!(table.lines().nth(2).unwrap().contains("Connection refused"), "{table}");

    job.start(Shard(1));
    job.wait_for_step(300);
    job.signal(Shard(0), libc::SIGSTOP);
    let report = stall(&job, "", json!({"shards": [0], "ranks": []}));
    assert!(report["shards"][0]["reason"].as_str().unwrap().starts_with("silent for"), "{report}");
    job.signal(Shard(0), libc::SIGCONT);
    job.finish();
    assert_same_bits(&job);
}

#[test]
fn a_watch_follows_a_job_from_before_its_trainers_to_its_end() {
    let mut job = Job::new(2, 2);
    (0..2).for_each(|shard| job.start(Shard(shard)));
    let arguments = format!("status --watch --json --interval 0.2 --pservers {}", job.pservers());
    let mut watch = job.outrigger(&arguments).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut reports = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let is_empty =
        |report: &Value| [0, 1].iter().all(|it| report["shards"][it]["state"] == "no_job");
    assert_eq!(reports.find(is_empty).unwrap()["state"], "waiting");

    (0..2).for_each(|rank| job.start(Rank(rank)));
    job.wait_for_step(120);
    assert!(
        reports.any(|report| report["state"] == "training" && report["step"].as_u64() >= Some(119))
    );
    let last = std::thread::spawn(|| reports.last().unwrap());
    job.finish();
    let last = last.join().unwrap();
    assert_eq!((&last["state"], &last["shards"][1]["samples"]), (&json!("finished"), &json!(4800)));
    assert!(watch.wait().unwrap().success());
    assert_same_bits(&job);
}

#[test]
fn a_hundred_shards_of_a_hundred_ranks_are_shown_with_half_of_them_down() {
    let mut job = Job::new(2, 100);
    let list = format!("--pservers {0}:7164,{0}:7214 --ports_num 50", job.host());
    job.start_with(Shard(0), "--ports_num 50");
    job.start_with(Shard(1), "--ports_num 50 --port 7214");
    job.start_with(Rank(0), &list);
    let report = eventually(|| {
        let report = status(&job, &list).1;
        (report["ranks"][0]["connected_shards"] == 100).then_some(report)
    });
    assert_eq!(report["waits_for"]["ranks"], json!(Vec::from_iter(1..100)));

    job.kill(Shard(1));
    let report = stall(&job, &list, json!({"shards": Vec::from_iter(50..100), "ranks": []}));
    assert!(report["summary"].as_str().unwrap().contains(" for shards 50-99: "), "{report}");
    let table = job.outrigger(&format!("status {list}")).output().unwrap().stdout;
    assert!(table.lines().count() < 24);
}
