//! Peers without the token beside a job: they read nothing, change nothing and use up nothing.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use outrigger_transport::{Address, Options, Secret, TransportKind, blocking};

use crate::assert_same_bits;
use crate::job::{Job, MODEL, Role::*, eventually};
use crate::metrics::{get, metrics_address};
use crate::status::status;

const TOKEN_FLAGS: &str = "--token_file token --metrics_port 0";

/// What a command prints on stdout.
fn printed(job: &Job, arguments: &str) -> String {
    let output = job.outrigger(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// Stores what `outrigger token` prints in the job's folder.
fn make_token(job: &Job, file: &str, flags: &str) -> String {
    let token = printed(job, &format!("token {flags}"));
    fs::write(job.data().with_file_name(file), &token).unwrap();
    token
}

/// A job in mid-run, and its token.
fn job_with_token(shards: usize) -> (Job, String) {
    let mut job = Job::new(shards, 2);
    let token = make_token(&job, "token", "");
    job.roles().into_iter().for_each(|role| job.start_with(role, TOKEN_FLAGS));
    job.wait_for_step(60);
    (job, token)
}

#[track_caller]
fn assert_undisturbed(mut job: Job) {
    let report = job.finish();
    assert_eq!([&report["reconnects"], &report["restarts"]], [0, 0]);
    assert_same_bits(&job);
}

#[test]
fn a_wrong_or_missing_token_reads_and_changes_nothing() {
    let (mut job, token) = job_with_token(2);
    let wrong = make_token(&job, "wrong", "");
    let metrics_token = make_token(&job, "reader", "--metrics --token_file token");
    for (flags, words) in [
        ("", "asks for a token"),
        ("--token_file wrong", "the tokens differ"),
        ("--token_file reader", "the tokens differ"),
    ] {
        let (code, report) = status(&job, flags);
        assert_eq!((code, report["state"].as_str()), (2, Some("refused")));
        for shard in report["shards"].as_array().unwrap() {
            assert!(shard["reason"].as_str().unwrap().contains(words), "{shard}");
        }
        // With the right token, this trainer would take over rank 0.
        job.start_with(Outsider, flags);
        job.assert_exit(Outsider, 2, words);
    }
    assert_eq!(status(&job, "--token_file token").1["ranks"][0]["connected_shards"], 2);

    let bearer = |token: &str| format!("Authorization: Bearer {token}\r\n");
    for role in [Shard(0), Shard(1), Rank(1)] {
        let address = metrics_address(&job, role);
        for headers in [String::new(), bearer(&wrong), bearer(&token)] {
            let (code, body) = get(&address, &headers);
            assert!(code == 401 && !body.contains("outrigger_"), "{code}: {body}");
        }
        let (code, body) = get(&address, &bearer(&metrics_token));
        assert!(code == 200 && body.contains("outrigger_"), "{code}: {body}");
        let log = job.log(role);
        assert!(
            [&token, &wrong, &metrics_token].iter().all(|secret| !log.contains(*secret)),
            "{log}"
        );
    }
    assert_undisturbed(job);
}

#[test]
fn every_port_of_a_launch_asks_for_its_token() {
    let (mut job, other_node) = (Job::new(1, 2), Job::new(1, 2));
    make_token(&job, "token", "");
    let metrics_token = make_token(&job, "reader", "--metrics --token_file token");
    let host = job.host().to_owned();
    let launch = job.outrigger(&format!(
        "launch --config {MODEL} --train_data data.csv --save_dir output --token_file token \
         --pservers {host},{} --node_rank 0 --metrics_port 9164",
        other_node.host()
    ));
    job.start_command(Outsider, launch);

    for (service, port) in [("pserver", 7164), ("launch", 7165)] {
        for (token, words) in [(None, "asks for a token"), (Some("wrong"), "tokens differ")] {
            let mut options = Options::new(TransportKind::Tcp.open().unwrap(), service);
            options.secret = token.map(Secret::new);
            options.reconnect_timeout = Duration::from_secs(60);
            let refusal = blocking::Client::connect(&Address::new(&host, port), &options);
            let refusal = refusal.err().unwrap().to_string();
            assert!(refusal.contains(words), "{service}: {refusal}");
        }
    }
    // The metrics ports of pserver 0 and trainer 0. The other node's pserver has the port between.
    for address in [9164, 9166].map(|port| format!("{host}:{port}")) {
        eventually(|| job.log(Outsider).contains(&format!("http://{address}/")).then_some(()));
        assert_eq!(get(&address, "").0, 401);
        assert_eq!(get(&address, &format!("Authorization: Bearer {metrics_token}\r\n")).0, 200);
    }
}

/// Relays one connection to `server`, and keeps what its dialler sends.
fn record(listener: TcpListener, server: String) -> Arc<Mutex<Vec<u8>>> {
    let recording = Arc::<Mutex<Vec<u8>>>::default();
    let kept = recording.clone();
    thread::spawn(move || -> io::Result<()> {
        let (mut client, mut upstream) = (listener.accept()?.0, TcpStream::connect(server)?);
        client.set_nodelay(true).and(upstream.set_nodelay(true))?;
        let (mut from_server, mut to_client) = (upstream.try_clone()?, client.try_clone()?);
        thread::spawn(move || {
            io::copy(&mut from_server, &mut to_client).and(to_client.shutdown(Shutdown::Both))
        });
        let mut buffer = [0; 4096];
        while let len @ 1.. = client.read(&mut buffer)? {
            kept.lock().unwrap().extend(&buffer[..len]);
            upstream.write_all(&buffer[..len])?;
        }
        upstream.shutdown(Shutdown::Both)
    });
    recording
}

/// Sends `bytes`, and returns what the server sends until it hangs up.
fn exchange(address: &str, bytes: &[u8]) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
    // The server may reset a connection that it has not read to the end.
    let _ = stream.read_to_end(&mut answer);
    String::from_utf8_lossy(&answer).into_owned()
}

#[test]
fn a_trainers_recorded_connection_cannot_be_replayed() {
    let mut job = Job::new(1, 2);
    let token = make_token(&job, "token", "");
    let relay = TcpListener::bind((job.host(), 0)).unwrap();
    let through_relay = format!("{TOKEN_FLAGS} --pservers {}", relay.local_addr().unwrap());
    let recording = record(relay, job.address(0));
    job.start_with(Shard(0), TOKEN_FLAGS);
    job.start_with(Rank(0), TOKEN_FLAGS);
    eventually(|| job.log(Shard(0)).contains("listening on").then_some(()));
    job.start_with(Rank(1), &through_relay);
    job.wait_for_step(60);

    let recording = recording.lock().unwrap().clone();
    assert!(!String::from_utf8_lossy(&recording).contains(&token));
    let answer = exchange(&job.address(0), &recording[..16 << 10]);
    assert!(answer.contains("the tokens differ") && answer.len() < 400, "{answer:?}");
    assert_undisturbed(job);
}

#[test]
fn a_flood_takes_few_descriptors_no_thread_and_few_lines_of_the_log() {
    let (job, _) = job_with_token(1);
    let (start, shard, metrics) = (Instant::now(), job.address(0), metrics_address(&job, Shard(0)));
    let count = |what| fs::read_dir(format!("/proc/{}/{what}", job.id(Shard(0)))).unwrap().count();
    let (files, threads) = (count("fd"), count("task"));

    let silent = [(&shard, 400), (&metrics, 100)].map(|(address, number)| {
        (0..number).map(|_| TcpStream::connect(address).unwrap()).collect::<Vec<_>>()
    });
    // These two connections queue behind the flood, so once they are answered it has been accepted.
    eventually(|| (status(&job, "--token_file token").0 == 0).then_some(()));
    assert_eq!(get(&metrics, "").0, 401);
    // A checkpoint may have two files open.
    assert!(count("fd") <= files + 256 + 32 + 2, "from {files} to {}", count("fd"));
    assert_eq!(count("task"), threads);
    drop(silent);

    for _ in 0..30 {
        assert_eq!(status(&job, "--timeout 60").0, 2);
        assert_eq!(get(&metrics, "").0, 401);
    }
    let log = job.log(Shard(0));
    let seconds = start.elapsed().as_secs() as usize;
    assert!((2..=2 + seconds + seconds / 10).contains(&log.matches("refused").count()), "{log}");
    eventually(|| {
        let report = status(&job, "--token_file token").1;
        (report["shards"][0]["refused_connections"].as_u64()? >= 430).then_some(())
    });
    assert_undisturbed(job);
}
