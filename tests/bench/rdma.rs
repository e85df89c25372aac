//! The same commands over verbs.

use std::fs;
use std::io::Write;
use std::process::Command;

use crate::watched::{outrigger, run};
use crate::{assert_each_measures_over, serve};

#[test]
#[ignore = "needs an RDMA device; ci/rdma-test runs it"]
fn every_benchmark_and_the_soak_run_over_rdma() {
    let commands = [
        ("bench latency --size 1MiB --rate 5", "/results/0/p50_us"),
        ("bench throughput --size 1MiB --direction both", "/results/0/bytes_per_second"),
        ("bench step --rows 100 --table_rows 1000", "/results/0/p50_us"),
        ("soak --size 1MiB", "/verified"),
    ];
    assert_each_measures_over("rdma", &commands);
}

#[test]
#[ignore = "needs an RDMA device; ci/rdma-test runs it"]
fn kills_and_flips_change_nothing_and_each_lone_flip_is_reported() {
    let faults = "--faults kill,flip --burst 1 --min_faults 2 --seconds 0.001 --pause 0.01";
    let job = "--rdma_tcp=rdma --num_pservers 1 --num_trainers 1 --json";
    // On a crowded host, the emulator can take longer than `run` waits. The drill has its own deadline.
    let output = outrigger(&format!("drill {faults} {job}")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!([&report["identical"], &report["passed"]], [true, true]);
    assert_eq!([&report["flips"], &report["damage_reports"]], [2, 2], "{report}");
    for receiver in ["a bit to pserver", "a bit to trainer"] {
        assert!(report["timeline"].to_string().contains(receiver), "{report}");
    }
}

#[test]
#[ignore = "needs an RDMA device; ci/rdma-test runs it"]
fn a_job_has_the_same_bits_as_over_tcp() {
    let folder = tempfile::tempdir().unwrap();
    let rows = "1,red,yes\n2,blue,no\n".repeat(50);
    fs::write(folder.path().join("data.csv"), format!("size,colour,sold\n{rows}")).unwrap();
    fs::write(folder.path().join("model.toml"), include_str!("../../examples/ctr.toml")).unwrap();
    // `train` alone is quicker to start than `launch`, but it bypasses TCP.
    let [rdma, tcp] = [("train", "rdma"), ("launch", "tcp")].map(|(command, transport)| {
        let job = "--config model.toml --train_data data.csv --batch_size 10 --num_passes 2";
        let flags = format!("--rdma_tcp={transport} --save_dir {transport} --json");
        let mut command = outrigger(&format!("{command} {job} {flags}"));
        run(command.current_dir(&folder)).json();
        fs::read(folder.path().join(transport).join("model.safetensors")).unwrap()
    });
    assert!(rdma == tcp);
}

#[test]
#[ignore = "needs an RDMA device; ci/rdma-test runs it"]
fn the_doctor_finds_the_device_and_reaches_a_pserver() {
    let folder = tempfile::tempdir().unwrap();
    let with_token = |command: &str| {
        let mut command = outrigger(&format!("{command} --rdma_tcp=rdma --save_dir ."));
        command.env("OUTRIGGER_TOKEN", "one token for both").current_dir(&folder);
        command
    };
    let (_pserver, address) = serve(&mut with_token("pserver"));
    let report =
        run(&mut with_token(&format!("doctor --pservers {address} --reconnect_timeout 40 --json")))
            .json();
    let passed = report["findings"].as_array().unwrap().iter().filter(|it| it["level"] == "ok");
    let passed: Vec<_> = passed.map(|it| it["check"].as_str().unwrap()).collect();
    assert!(
        ["RDMA", "RDMA device", "large message"].iter().all(|it| passed.contains(it)),
        "{report}"
    );
}

#[test]
#[ignore = "needs an RDMA device; ci/rdma-test runs it"]
fn the_doctor_explains_two_cards_that_do_not_reach_each_other() {
    if !std::env::var("RDMA_VM_PROVIDER").is_ok_and(|provider| provider == "rxe") {
        return writeln!(std::io::stderr(), "skipped: it adds an rxe device to the host").unwrap();
    }
    let add_device = "ip link add island type dummy; ip address add 203.0.113.1/24 dev island
        ip link set island up; rdma link add unplugged type rxe netdev island";
    assert!(Command::new("sh").args(["-ec", add_device]).status().unwrap().success());
    let folder = tempfile::tempdir().unwrap();
    let on_device = |command: &str, device: &str| {
        let flags = "--rdma_tcp=rdma --rdma_ack_timeout 12 --save_dir .";
        let mut command = outrigger(&format!("{command} {flags} --rdma_devices {device}"));
        command.env("OUTRIGGER_TOKEN", "one token for both").current_dir(&folder);
        command
    };
    let (_pserver, address) = serve(&mut on_device("pserver --host 127.0.0.1", "unplugged"));
    let doctor = run(&mut on_device(&format!("doctor --pservers {address}"), "rxe0"));
    assert!(Command::new("ip").args(["link", "set", "island", "down"]).status().unwrap().success());
    doctor.assert_failed(1, "on rxe0 port 1 (GID ");
    assert!(doctor.stdout.contains("the fault is in RDMA"), "{}", doctor.stdout);
}
