//! The same commands in shared memory.

use crate::assert_each_measures_over;
use crate::watched::{Scratch, run};

#[test]
fn every_benchmark_and_the_soak_run_in_shared_memory() {
    let commands = [
        ("bench latency --size 64", "/results/0/p50_us"),
        ("bench throughput --size 1MiB --direction both", "/results/0/bytes_per_second"),
        ("bench step --rows 100 --table_rows 1000 --num_trainers 2", "/results/0/p50_us"),
        ("soak --size 1MiB", "/verified"),
    ];
    assert_each_measures_over("shm", &commands);
}

#[test]
fn a_job_whose_pserver_is_killed_has_the_same_bits_as_over_plain_and_encrypted_tcp() {
    let scratch = Scratch::new();
    let [shm, tcp, encrypted] = ["--rdma_tcp=shm", "--encrypt=off", "--encrypt=on"]
        .map(|flag| run(&mut scratch.outrigger(&format!("demo {flag} --json"))).json());
    scratch.assert_clean();
    assert_eq!((&shm["transport"], &shm["kills"]), (&"shm".into(), &1.into()));
    assert_eq!(shm["digest"], tcp["undisturbed_digest"]);
    assert_eq!(encrypted["digest"], tcp["undisturbed_digest"]);
}

#[test]
fn launch_refuses_a_pserver_on_another_host() {
    let scratch = Scratch::new();
    let launch = "launch --rdma_tcp=shm --pservers 192.0.2.1 --node_rank 0 --config m.toml --train_data d.csv --save_dir out";
    run(&mut scratch.outrigger(launch)).assert_failed(2, "shared memory reaches only this host");
}

#[test]
fn a_listener_beyond_loopback_is_told_the_limit_of_shared_memory_and_not_to_get_a_token() {
    let scratch = Scratch::new();
    let folder = tempfile::tempdir().unwrap();
    for command in ["pserver --save_dir . --host 0.0.0.0", "bench serve --nics="] {
        let mut command = scratch.outrigger(&format!("{command} --port 0 --rdma_tcp=shm"));
        run(command.current_dir(&folder)).assert_failed(2, "shared memory reaches only this host");
    }
}
