//! What each child is given.

use std::fs;
use std::io::{self, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use crate::job::{Job, count, end_all};
use crate::watched::{eventually, outrigger, run};

/// Reads `/proc/PID/file` of each child process of the job.
fn read_proc_files(job: &Job, file: &str) -> Vec<String> {
    let read = |id| fs::read_to_string(format!("/proc/{id}/{file}")).unwrap();
    job.processes("--num_trainers=").into_iter().map(read).collect()
}

#[test]
fn the_token_guards_the_job_and_is_on_no_command_line_and_in_no_log() {
    let (job, token) = (Job::new(), "correct-horse-battery");
    job.write("token", token);
    let pserver = &job.hosts[0];
    let node = job.start_held(&format!(
        "OUTRIGGER_LOG=debug --num_trainers 2 --pservers {pserver} --token_file token"
    ));
    let lines = read_proc_files(&job, "cmdline");
    assert!(lines.len() == 3 && !lines.concat().contains(token), "{lines:?}");

    let mut without_token = outrigger("train --train_data data.csv --save_dir other --config");
    without_token.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/logistic.toml"));
    run(without_token.args(["--pservers", pserver]).current_dir(job.path("")))
        .assert_failed(2, "token");

    let ending = node.end();
    assert_eq!((ending.json()["process_restarts"].as_u64(), count(&ending, token)), (Some(0), 0));
    job.assert_same_bits();
}

#[test]
fn beyond_loopback_a_private_token_is_made_for_as_long_as_the_job_lasts() {
    let job = Job::new();
    let node = job.start_held("--num_trainers 2 --nics=");
    let file = job.path("out/token");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let token = fs::read_to_string(&file).unwrap().trim().to_owned();
    let variable = format!("OUTRIGGER_TOKEN={token}\0");
    assert_eq!(read_proc_files(&job, "environ").concat().matches(&variable).count(), 3);
    let ending = node.end();
    assert_eq!((ending.status, count(&ending, &token), file.exists()), (Some(0), 0, false));

    job.write("out/token", &token);
    fs::set_permissions(&file, PermissionsExt::from_mode(0o644)).unwrap();
    job.run("--num_trainers 2 --nics=").assert_failed(2, "not a file that only this user can read");
}

#[test]
fn paddles_variables_reach_the_children_only_as_flags() {
    let job = Job::new();
    let node = job.start_held(
        "PADDLE_NUM_GRADIENT_SERVERS=2 PADDLE_PORTS_NUM=2 PADDLE_INIT_SEED=1 KEPT=1 --num_pservers 2 \
         --pserver_num_threads 3",
    );
    let variables = read_proc_files(&job, "environ").concat();
    assert_eq!((variables.matches("KEPT=1").count(), variables.contains("PADDLE_")), (4, false));
    assert_eq!(job.processes("--ports_num=2").len(), 4);
    assert_eq!(job.processes("--pserver_num_threads=3").len(), 2);
    node.end().json();
    job.assert_same_bits();
}

#[test]
fn each_process_serves_its_own_metrics_on_a_port_of_its_own() {
    let job = Job::new();
    let start =
        |node| job.start(&format!("--hostfile hosts --node_rank {node} --metrics_port 9164"));
    let nodes = [0, 1].map(start);
    nodes.iter().for_each(|node| drop(node.await_line(|line| line.contains("training step=9 "))));
    let token = run(&mut outrigger("token --metrics")).stdout;
    let token = token.trim();
    for (host, port, series) in [
        (0, 9164, r#"outrigger_shard_step{shard="0""#),
        (1, 9165, r#"outrigger_shard_step{shard="1""#),
        (0, 9166, r#"outrigger_trainer_step{rank="0""#),
        (1, 9167, r#"outrigger_trainer_step{rank="1""#),
    ] {
        eventually(series, || {
            let mut stream = TcpStream::connect((job.hosts[host].as_str(), port)).unwrap();
            write!(stream, "GET /metrics HTTP/1.1\r\nAuthorization: Bearer {token}\r\n\r\n")
                .unwrap();
            io::read_to_string(stream).unwrap().contains(series).then_some(())
        });
    }
    end_all(nodes)[0].json();
}
