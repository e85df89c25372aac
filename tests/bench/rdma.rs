//! The same commands over verbs.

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
