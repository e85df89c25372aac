//! `outrigger bench`, `soak` and `doctor`, and the flags that all commands share. No test expects
//! any speed.

mod doctor;
mod measures;
#[cfg(feature = "rdma")]
mod rdma;
mod saved;
mod shm;
mod side_by_side;
mod soak;
mod unauthenticated_peers;
#[path = "../watched/mod.rs"]
mod watched;

use std::fs;
use std::io::{self, Read};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::Command;

use outrigger_bench::proxy::Proxy;
use outrigger_transport::{Message, Options, Secret, TransportKind, blocking};
use serde_json::Value;
use watched::{Ending, Watched, eventually, outrigger, processes_with, run, signal};

/// Starts a server on a free port, and returns it with its address.
fn serve(command: &mut Command) -> (Watched, SocketAddr) {
    let server = Watched::start(command.args(["--port", "0"]));
    let address = wait_for_line(&server, "listening on ").parse().unwrap();
    (server, address)
}

fn proxy_before(server: SocketAddr) -> Proxy {
    Proxy::start((Ipv4Addr::LOCALHOST, 0).into(), server).unwrap()
}

/// The result of a run that was to end with `status`.
#[track_caller]
fn result_with_status(ending: &Ending, status: i32) -> Value {
    assert_eq!(ending.status, Some(status), "{:?} {}", ending.log, ending.stdout);
    serde_json::from_str(&ending.stdout).unwrap()
}

#[track_caller]
fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// Runs each command over `transport`, and expects a positive figure at its JSON pointer.
fn assert_each_measures_over(transport: &str, commands: &[(&str, &str)]) {
    for (command, figure) in commands {
        let command = format!("{command} --rdma_tcp={transport} --seconds 0.3 --json");
        let report = run(&mut outrigger(&command)).json();
        assert_eq!(report["transport"], transport);
        assert!(number(report.pointer(figure).unwrap()) > 0.0, "{report}");
    }
}

/// The rest of the next log line that holds `words`.
fn wait_for_line(process: &Watched, words: &str) -> String {
    eventually(words, || {
        process.log.try_iter().find_map(|line| Some(line.split_once(words)?.1.to_owned()))
    })
}

/// Starts a long measurement, and waits for its table, which begins after the first size.
fn in_mid_run(command: &str) -> Watched {
    let sizes = ["64"; 100].join(",");
    let mut client = Watched::start(outrigger(command).args(["--seconds=0.2", "--size", &sizes]));
    client.process.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    client
}

#[test]
fn each_size_gets_a_result_from_a_server_that_is_gone_afterwards() {
    let job = Secret::random_token();
    for (benchmark, key) in [("latency", "p99_us"), ("throughput", "bytes_per_second")] {
        let flags =
            format!("--size 1,4K,3MiB --seconds=0.05 --rdma-tcp tcp --job_name={job} --json");
        let report = run(&mut outrigger(&format!("bench {benchmark} {flags}"))).json();
        assert_eq!(report["transport"], "tcp");
        let results = report["results"].as_array().unwrap();
        let sizes: Vec<_> = results.iter().map(|result| &result["size"]).collect();
        assert_eq!(sizes, [1, 4096, 3_145_728]);
        assert!(results.iter().all(|result| result[key].as_f64().unwrap() > 0.0), "{report}");
        assert_eq!(processes_with(&[&job]), [0; 0]);
    }
}

#[test]
fn a_server_that_dies_is_named_and_the_rows_before_are_kept() {
    for benchmark in ["latency", "throughput"] {
        let (server, address) = serve(&mut outrigger("bench serve"));
        let saved = tempfile::NamedTempFile::new().unwrap();
        let client = in_mid_run(&format!(
            "bench {benchmark} --peer {address} --save {}",
            saved.path().display()
        ));
        drop(server);
        client.end().assert_failed(1, &format!("lost the bench server at {address} in mid-run: "));
        assert_eq!(serde_json::from_reader::<_, Value>(saved).unwrap()["results"][0]["size"], 64);
    }
}

#[test]
fn a_server_enforces_its_size_limit_and_serves_on() {
    let (server, address) = serve(&mut outrigger("bench serve --max_size 1K --insecure"));
    let measure = |size| {
        run(&mut outrigger(&format!(
            "bench latency --peer {address} --seconds 0.01 --json --size {size}"
        )))
    };
    let refused = measure(1025);
    refused.assert_failed(2, "at most 1024 bytes, not 1025");
    assert!(refused.stdout.starts_with(r#"{"error":"the bench server"#), "{}", refused.stdout);

    let options = Options::new(TransportKind::Tcp.open().unwrap(), outrigger_bench::SERVICE);
    let mut raw_client = blocking::Client::connect(&address.into(), &options).unwrap();
    let body = raw_client.pool().copy(&[0u8; 1025]).unwrap();
    raw_client.send(Message::new(vec![1], vec![body])).unwrap();
    wait_for_line(&server, "1025 bytes is over --max_size 1024");

    assert_eq!(measure(1024).json()["results"][0]["size"], 1024);
}

#[test]
fn a_server_takes_only_its_own_token_and_job() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("token"), "right\n").unwrap();
    let mut command = outrigger("bench serve --token_file token --job_name ads");
    let (_server, address) = serve(command.current_dir(&folder));
    let measure = |token, job| {
        let command = format!(
            "bench latency --peer {address} --size 64 --seconds 0.01 --json --job-name {job}"
        );
        run(outrigger(&command).env("OUTRIGGER_TOKEN", token))
    };
    measure("wrong", "ads").assert_failed(2, "the tokens differ");
    measure("", "ads").assert_failed(2, "OUTRIGGER_TOKEN is empty");
    measure("right", "news").assert_failed(2, r#"job "ads", not "news""#);
    assert_eq!(measure("right", "ads").json()["peer"], address.to_string());
}

#[test]
fn a_started_server_never_outlives_its_command() {
    for (name, status) in [("KILL", None), ("INT", Some(130)), ("TERM", Some(143))] {
        let job = Secret::random_token();
        let client = in_mid_run(&format!("bench latency --job_name {job}"));
        assert_eq!(processes_with(&["serve", &job]).len(), 1);
        assert!(signal(name, client.process.id()));
        assert_eq!(client.end().status, status);
        eventually("the server to go", || processes_with(&[&job]).is_empty().then_some(()));
    }
}

#[test]
fn a_signal_stops_a_listener_with_its_number() {
    let folder = tempfile::tempdir().unwrap();
    for command in ["bench serve", "pserver --save_dir ."] {
        let (server, _) = serve(outrigger(command).current_dir(&folder));
        assert!(signal("TERM", server.process.id()));
        server.end().assert_failed(143, "stopped by SIGTERM");
    }
}

#[test]
fn a_closed_stdout_is_no_failure() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let ending = run(outrigger("bench latency --size 64 --seconds 0.01").stdout(writer));
    assert_eq!((ending.status, ending.log), (Some(0), vec![]));
}

#[test]
fn bad_input_gets_one_line_and_status_2() {
    let occupying_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = occupying_listener.local_addr().unwrap().port();
    for (command, words) in [
        ("bench latency --seconds -1", "'-1' for '--seconds"),
        ("bench latency --seconds NaN", "a number of seconds"),
        ("bench latency --reconnect_timeout=1e30", "a number of seconds"),
        ("bench latency --size 1.5X", "a whole number of bytes"),
        ("bench latency --secnds 1", "'--seconds'"),
        ("bench latency --rdma_tcp udp", "choose tcp, rdma or shm"),
        ("bench latency --rdma_tcp tcp,udp", "choose tcp, rdma or shm"),
        ("bench latency --rdma_tcp tcp,shm,TCP", "tcp is listed twice"),
        ("bench step --encrypt on,yes", "on is listed twice"),
        ("bench throughput --rdma_tcp tcp,,shm", "an empty entry"),
        ("bench step --encrypt off,", "an empty entry"),
        ("bench latency --rdma_tcp shm --encrypt on", "shm cannot be encrypted"),
        ("bench step --rdma_tcp shm,rdma --encrypt on", "shm cannot be encrypted"),
        ("bench latency --rdma_tcp shm --encrypt off,on", "add tcp to --rdma_tcp"),
        ("bench latency --rdma_tcp tcp,rdma --rdma_devices absent0", "rdma"),
        ("bench step --rdma_tcp tcp,rdma --rdma_devices absent0", "rdma"),
        ("bench latency --peer 127.0.0.1:1,127.0.0.1:2", "give one address, for tcp"),
        (
            "bench latency --rdma_tcp shm,tcp --encrypt off,on --peer 127.0.0.1:1",
            "in this order: shm, plain tcp, encrypted tcp",
        ),
        (
            "bench throughput --rdma_tcp tcp,shm --peer 127.0.0.1:1 --hosts 127.0.0.1:2",
            "give one --rdma_tcp",
        ),
        ("bench step --rdma_tcp tcp,shm --pservers 127.0.0.1:1 --dense 1", "give one --rdma_tcp"),
        ("bench serve --rdma_tcp tcp,shm", "`bench step` take a list"),
        ("soak --encrypt off,on", "`bench step` take a list"),
        ("pserver --save_dir . --rdma_tcp=tcp,shm", "`bench step` take a list"),
        ("bench latency --peer a:b", "the port is not a number"),
        ("bench latency --token_file no\nsuch\x1bfile", r"no\nsuch\u{1b}file"),
        ("bench serve --port 0 --host 127.0.0.1:80", "a port goes in --port"),
        ("bench serve --port 0 --host 0.0.0.0", "--insecure"),
        ("bench serve --port 0 --nics=", "--insecure"),
        ("bench serve --port 0 --nics lo,absent0", "lo (127.0.0.1)"),
        ("bench serve --port 0 --nics lo --host localhost", "cannot be used with"),
        (&format!("bench serve --port {taken}"), "choose another --port"),
        ("bench latency --rate 0", "--rate"),
        ("bench latency --size 4K..64", "--size"),
        ("bench latency --report /no/such/folder/page.html", "choose another file"),
        ("bench throughput --direction up", "choose send, receive or both"),
        ("bench step --dense 1000000G", "ask for less"),
        ("soak --hosts 127.0.0.1", "for one, use --peer"),
        ("soak --hosts 127.0.0.1,127.0.0.1:7163", "listed twice"),
        ("soak --save twice --log twice", "named twice"),
        ("pserver", "--save_dir"),
    ] {
        let ending = run(&mut outrigger(command));
        ending.assert_failed(2, words);
        assert_eq!((ending.log.len(), ending.stdout.as_str()), (1, ""), "{command}");
    }
}
