//! The doctor names the first stage that fails, with a remedy.

use std::net::{SocketAddr, TcpListener};
use std::process::{Command, Stdio};

use outrigger_bench::proxy::{Direction, NetworkFault};
use serde_json::Value;

use crate::watched::{outrigger, run};
use crate::{proxy_before, result_with_status, serve};

/// The number of checks that passed on the path to `pserver`, and the failed check with its text
/// and remedy.
fn path(report: &Value, pserver: SocketAddr) -> (usize, String) {
    let findings = report["findings"].as_array().unwrap().iter();
    let (passed, failed): (Vec<_>, Vec<_>) = findings
        .filter(|finding| finding["pserver"] == pserver.to_string())
        .partition(|finding| finding["level"] == "ok");
    let words = |finding: &&Value| {
        ["check", "text", "remedy"].map(|key| finding[key].as_str().unwrap()).join(": ")
    };
    (passed.len(), failed.iter().map(words).collect())
}

#[test]
fn each_broken_path_fails_at_its_own_stage() {
    let folder = tempfile::tempdir().unwrap();
    let pserver = |flags: &str| serve(outrigger(&format!("pserver {flags}")).current_dir(&folder));
    let (_healthy, healthy) = pserver("--save_dir one");
    let (_foreign, foreign) = pserver("--save_dir two --job_name other");
    let silent_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let cutting_proxy = proxy_before(healthy);
    let _cut =
        cutting_proxy.inject(NetworkFault::Cut { direction: Direction::ToServer, after: 100_000 });
    // The port of a connection's own end is ours, and nothing listens on it.
    let connection = std::net::TcpStream::connect(silent_listener.local_addr().unwrap()).unwrap();

    let cases = [
        (healthy, 5, "", ""),
        (connection.local_addr().unwrap(), 1, "connection: ", "nothing listens there"),
        (silent_listener.local_addr().unwrap(), 2, "handshake: ", "no pserver answers"),
        (foreign, 2, "handshake: ", r#"job "other""#),
        (cutting_proxy.address(), 4, "large message: ", "MTU"),
    ];
    let pservers = cases.map(|(address, ..)| address.to_string()).join(",");
    let ending =
        run(outrigger(&format!("doctor --pservers {pservers} --json")).current_dir(&folder));
    let report = result_with_status(&ending, 1);
    for (address, passed, check, words) in cases {
        let (found, failure) = path(&report, address);
        assert!(
            found == passed && failure.starts_with(check) && failure.contains(words),
            "{found} {failure}"
        );
    }
    assert_eq!(report["failures"], 4);
}

#[test]
fn a_low_file_limit_and_a_folder_that_cannot_be_written_are_failures_with_remedies() {
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -n 64 && exec "$0" doctor --save_dir /proc/job --json"#]);
    command.arg(env!("CARGO_BIN_EXE_outrigger")).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.env("OUTRIGGER_TOKEN_DIR", env!("CARGO_TARGET_TMPDIR"));
    let report = result_with_status(&run(&mut command), 1);
    let findings = report["findings"].as_array().unwrap();
    let failed = findings
        .iter()
        .filter(|finding| finding["level"] == "failure")
        .map(|finding| &finding["check"]);
    assert_eq!(failed.collect::<Vec<_>>(), ["open files", "directory"]);
    assert!(
        findings.iter().all(|finding| (finding["level"] == "ok") == finding["remedy"].is_null()),
        "{report}"
    );
}

#[test]
fn the_doctor_and_a_benchmark_say_whether_the_default_has_encrypted() {
    let folder = tempfile::tempdir().unwrap();
    let (_pserver, pserver) = serve(outrigger("pserver --save_dir .").current_dir(&folder));
    let (_server, server) = serve(&mut outrigger("bench serve"));
    // A dial of 0.0.0.0 reaches this host, but that is no loopback address.
    for (host, is_encrypted) in [("127.0.0.1", false), ("0.0.0.0", true)] {
        let doctor = format!("doctor --pservers {host}:{}", pserver.port());
        let report = run(outrigger(&doctor).current_dir(&folder)).stdout;
        assert!(report.contains(&format!("tcp to {host}:")), "{report}");
        assert_eq!(report.contains("encrypted tcp to"), is_encrypted, "{report}");

        let bench = format!(
            "bench latency --size 64 --seconds 0.01 --json --peer {host}:{}",
            server.port()
        );
        let result = run(&mut outrigger(&bench)).json();
        assert_eq!(result["settings"]["encrypt"] == "on", is_encrypted, "{result}");
    }
}

#[test]
fn auto_beside_on_is_refused_where_both_would_encrypt() {
    let (_server, server) = serve(&mut outrigger("bench serve"));
    let peer = format!("0.0.0.0:{}", server.port());
    let bench =
        format!("bench latency --size 64 --seconds 0.01 --encrypt=auto,on --peer {peer},{peer}");
    let refused = run(&mut outrigger(&bench));
    assert_eq!(refused.status, Some(2), "{:?}", refused.log);
    let log = format!("{:?}", refused.log);
    assert!(log.contains("two runs would both measure encrypted tcp"), "{log}");
}
