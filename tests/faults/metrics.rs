//! What Prometheus gets from pservers and trainers.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use outrigger_pserver::{Client, ClientOptions, Init, Optimizer, SERVICE, Shape, Table};
use outrigger_transport::{Options, Secret, TransportKind};

use crate::assert_same_bits;
use crate::job::{Job, MODEL, Role, Role::*, eventually};
use crate::status::status;

/// The address at which a process that was given `--metrics_port` serves its metrics.
pub fn metrics_address(job: &Job, role: Role) -> String {
    eventually(|| {
        Some(job.log(role).split_once("at http://")?.1.split_once("/metrics")?.0.to_owned())
    })
}

/// Requests the metrics, and returns the HTTP status and the body.
pub fn get(address: &str, headers: &str) -> (u16, String) {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    write!(stream, "GET /metrics HTTP/1.1\r\nHost: {address}\r\n{headers}\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
}

fn value(metrics: &str, series: &str) -> Option<f64> {
    metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

/// The first scrape in which `series` is at least `min_value`.
#[track_caller]
pub fn scrape_until(job: &Job, role: Role, series: &str, min_value: f64) -> String {
    let address = metrics_address(job, role);
    let token = job.outrigger("token --metrics").output().unwrap().stdout;
    let header = format!("Authorization: Bearer {}\r\n", str::from_utf8(&token).unwrap().trim());
    eventually(|| {
        let metrics = get(&address, &header).1;
        (value(&metrics, series)? >= min_value).then_some(metrics)
    })
}

/// A job that has lost shard 1, and the metrics of shard 0 and rank 1 meanwhile.
fn stalled_job() -> (Job, [String; 2]) {
    let mut job = Job::new(2, 2);
    job.roles().into_iter().for_each(|role| job.start_with(role, "--metrics_port 0"));
    job.wait_for_step(120);
    job.kill(Shard(1));
    job.wait_for("s for shard 1");
    let scrapes = [
        (Shard(0), r#"outrigger_shard_stall_seconds{shard="0",port="7164"}"#),
        (Rank(1), r#"outrigger_trainer_outage_seconds{rank="1",shard="1"}"#),
    ];
    let scrapes = scrapes.map(|(role, series)| scrape_until(&job, role, series, 2.0));
    (job, scrapes)
}

#[test]
fn metrics_are_served_during_a_stall_and_count_the_recovery() {
    let (mut job, [shard, trainer]) = stalled_job();
    let shard_value =
        |name| value(&shard, &format!(r#"outrigger_shard_{name}{{shard="0",port="7164"}}"#));
    let trainer_series = |name| format!(r#"outrigger_trainer_{name}{{rank="1"}}"#);
    let step = shard_value("step").unwrap();
    assert!((119.0..300.0).contains(&step), "{shard}");
    assert_eq!(
        [shard_value("steps_total"), shard_value("samples")],
        [Some(step), Some(8.0 * step)]
    );
    assert_eq!(
        [shard_value("reconnects_total"), shard_value("damaged_frames_total")],
        [Some(0.0); 2]
    );
    assert!(shard_value("received_bytes_total").unwrap() > 0.0, "{shard}");
    let steps = value(&trainer, &trainer_series("steps_total")).unwrap();
    assert!((steps - step).abs() <= 1.0, "{step}: {trainer}");
    assert_eq!(value(&trainer, &trainer_series("samples_total")), Some(4.0 * steps));
    assert_eq!(value(&trainer, &trainer_series("missing_shards")), Some(1.0));

    job.start(Shard(1));
    job.wait_for_step(350);
    let trainer = scrape_until(&job, Rank(1), &trainer_series("lost_seconds_total"), 2.0);
    assert_eq!(value(&trainer, &trainer_series("shard_restarts_total")), Some(1.0));
    assert_eq!(value(&trainer, &trainer_series("missing_shards")), Some(0.0));
    job.finish();
    assert_same_bits(&job);
}

/// A table name that, unescaped, would end its label and begin a new series. Model files allow no
/// such name, but the library does.
const AWKWARD_NAME: &str = r#"a\"} 1 # é"#;

/// A shard with an empty table called `AWKWARD_NAME`, and its metrics.
fn job_with_an_awkward_name() -> (Job, String) {
    let mut job = Job::new(1, 1);
    job.start_with(Shard(0), "--metrics_port 0");
    let shards = ClientOptions::new(vec![job.address(0).parse().unwrap()], 0);
    // The pserver has made its default token by the time it serves metrics.
    metrics_address(&job, Shard(0));
    let token = fs::read(concat!(env!("CARGO_TARGET_TMPDIR"), "/token")).unwrap();
    let mut network = Options::new(TransportKind::Tcp.open().unwrap(), SERVICE);
    network.secret = Some(Secret::new(token.trim_ascii()));
    let shape = Shape::Sparse { width: 1, rows: None };
    let table = Table::new(AWKWARD_NAME, shape, Init::Constant(0.0), Optimizer::Sgd { rate: 1.0 });
    let mut client = Client::connect(&shards, &network).unwrap();
    client.join(&outrigger_pserver::Job::new(1, vec![table])).unwrap();
    let step = r#"outrigger_shard_step{shard="0",port="7164"}"#;
    let metrics = scrape_until(&job, Shard(0), step, 0.0);
    (job, metrics)
}

#[test]
fn a_tables_name_stays_text() {
    let (job, metrics) = job_with_an_awkward_name();
    let series = r#"outrigger_shard_rows{shard="0",port="7164",table="a\\\"} 1 # é"}"#;
    assert_eq!(value(&metrics, series), Some(0.0), "{metrics}");
    let report = status(&job, "--timeout 60").1;
    assert_eq!(report["shards"][0]["rows_by_table"][AWKWARD_NAME], 0, "{report}");
}

#[test]
#[ignore = "needs promtool, which ci/test fetches"]
fn promtool_accepts_the_metrics() {
    let (mut job, [shard, trainer]) = stalled_job();
    // A trainer with an embedded pserver serves both kinds of metric, and test results too.
    let alone = job.outrigger(&format!(
        "train --config {MODEL} --train_data data.csv --test_data data.csv --save_dir alone \
         --num_passes 100000 --metrics_port 0"
    ));
    job.start_command(Outsider, alone);
    let both =
        scrape_until(&job, Outsider, r#"outrigger_trainer_test{rank="0",figure="auc"}"#, 0.0);
    for metrics in [shard, trainer, both, job_with_an_awkward_name().1] {
        let mut promtool = Command::new("promtool");
        let mut promtool =
            promtool.args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
        promtool.stdin.take().unwrap().write_all(metrics.as_bytes()).unwrap();
        assert!(promtool.wait().unwrap().success(), "{metrics}");
    }
}

#[test]
fn a_port_that_is_taken_or_open_to_all_is_refused_before_the_job_starts() {
    let mut job = Job::new(1, 1);
    job.start_with(Shard(0), "--metrics_port 7164");
    job.assert_exit(Shard(0), 2, "choose another --metrics_port");
    job.start_with(Rank(0), "--metrics_port 0 --host 0.0.0.0");
    job.assert_exit(Rank(0), 2, "OUTRIGGER_TOKEN");
}
