//! `outrigger bench`, and the flags that all commands share. No test expects any speed.

#[allow(dead_code, reason = "these tests need no temporary folder")]
mod watched;

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use outrigger_transport::{Message, Options, Secret, TransportKind, blocking};
use watched::{Watched, eventually, outrigger, processes_with, run, signal};

fn serve(command: &mut Command) -> (Watched, SocketAddr) {
    let server = Watched::start(command.args(["--port", "0"]));
    let address = wait_for_line(&server, "listening on ").parse().unwrap();
    (server, address)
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

/// Relays one connection, in chunks of at most 64 KiB that each pass through `meddle`.
fn relay(server: SocketAddr, meddle: fn(&mut [u8])) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let pump = move |mut from: &TcpStream, mut to: &TcpStream| {
        let mut chunk = [0; 64 << 10];
        while let Ok(len @ 1..) = from.read(&mut chunk) {
            meddle(&mut chunk[..len]);
            let _ = to.write_all(&chunk[..len]);
        }
        let _ = to.shutdown(Shutdown::Both);
    };
    thread::spawn(move || {
        let (near, far) = (listener.accept().unwrap().0, TcpStream::connect(server).unwrap());
        thread::scope(|scope| {
            scope.spawn(|| pump(&near, &far));
            pump(&far, &near);
        });
    });
    address
}

fn delay_5_ms(_: &mut [u8]) {
    thread::sleep(Duration::from_millis(5));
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
fn the_table_names_the_transport_and_what_it_measures() {
    let text = run(&mut outrigger("bench latency --seconds 0.01")).stdout;
    let lines: Vec<_> = text.lines().map(str::trim).collect();
    assert!(lines[0].starts_with("tcp ") && lines[0].contains("round trip"), "{text}");
    assert!(lines[2].starts_with("64 B ") && !text.contains('\x1b'), "{text}");
}

#[test]
fn latency_covers_both_directions() {
    let (_server, address) = serve(&mut outrigger("bench serve"));
    let peer = relay(address, delay_5_ms);
    let report =
        run(&mut outrigger(&format!("bench latency --peer {peer} --seconds 0.2 --json"))).json();
    assert!(report["results"][0]["p50_us"].as_f64().unwrap() >= 10_000.0, "{report}");
}

#[test]
fn throughput_does_not_count_what_is_still_in_buffers() {
    let (_server, address) = serve(&mut outrigger("bench serve"));
    let peer = relay(address, delay_5_ms);
    let command = format!("bench throughput --peer {peer} --seconds 0.05 --json");
    let report = run(&mut outrigger(&command)).json();
    // The relay passes 65,536 bytes in 5 ms at best. The send queue alone takes 4 MiB at once.
    assert!(report["results"][0]["bytes_per_second"].as_f64().unwrap() < 13_107_200.0, "{report}");
}

#[test]
fn damage_on_the_way_fails_the_run() {
    let (server, address) = serve(&mut outrigger("bench serve"));
    // The handshake's chunks are shorter than this.
    let peer =
        relay(address, |chunk| chunk.iter_mut().skip(1000).take(1).for_each(|byte| *byte ^= 1));
    run(&mut outrigger(&format!("bench throughput --peer {peer}"))).assert_failed(1, "lost");
    wait_for_line(&server, "failed its CRC");
}

#[test]
fn a_server_that_dies_fails_the_run_and_is_named() {
    for benchmark in ["latency", "throughput"] {
        let (server, address) = serve(&mut outrigger("bench serve"));
        let client = in_mid_run(&format!("bench {benchmark} --peer {address}"));
        drop(server);
        client.end().assert_failed(1, &format!("lost the bench server at {address} in mid-run: "));
    }
}

#[test]
fn a_server_enforces_its_size_limit_and_serves_on() {
    let (server, address) = serve(&mut outrigger("bench serve --max_size 1K"));
    let measure = |size| {
        run(&mut outrigger(&format!(
            "bench latency --peer {address} --seconds 0.01 --json --size {size}"
        )))
    };
    let refused = measure(1025);
    refused.assert_failed(2, "at most 1024 bytes, not 1025");
    assert!(refused.stdout.starts_with(r#"{"error":"the bench server"#), "{}", refused.stdout);

    let options = Options::new(TransportKind::Tcp.open().unwrap(), outrigger_bench::SERVICE);
    let mut heedless = blocking::Client::connect(&address.into(), &options).unwrap();
    let body = heedless.pool().copy(&[0u8; 1025]).unwrap();
    heedless.send(Message::new(vec![1], vec![body])).unwrap();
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
        let command =
            format!("bench latency --peer {address} --seconds 0.01 --json --job-name {job}");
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
    let ending = run(outrigger("bench latency --seconds 0.01").stdout(writer));
    assert_eq!((ending.status, ending.log), (Some(0), vec![]));
}

#[test]
fn bad_input_gets_one_line_and_status_2() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = holder.local_addr().unwrap().port();
    for (command, words) in [
        ("bench latency --seconds -1", "'-1' for '--seconds"),
        ("bench latency --seconds NaN", "a number of seconds"),
        ("bench latency --reconnect_timeout=1e30", "a number of seconds"),
        ("bench latency --size 1.5X", "a whole number of bytes"),
        ("bench latency --secnds 1", "'--seconds'"),
        ("bench latency --rdma_tcp udp", "choose tcp or rdma"),
        ("bench latency --peer a:b", "the port is not a number"),
        ("bench latency --token_file no\nsuch\x1bfile", r"no\nsuch\u{1b}file"),
        ("bench serve --port 0 --host 127.0.0.1:80", "a port goes in --port"),
        ("bench serve --port 0 --host 0.0.0.0", "--insecure"),
        (&format!("bench serve --port {taken}"), "choose another --port"),
        ("pserver", "--save_dir"),
    ] {
        let ending = run(&mut outrigger(command));
        ending.assert_failed(2, words);
        assert_eq!((ending.log.len(), ending.stdout.as_str()), (1, ""), "{command}");
    }
}
