//! A client whose large transfers are shared between threads.

use std::fs;
use std::num::NonZeroUsize;

use outrigger_pserver::*;
use outrigger_transport::{Encrypt, TransportKind, TransportSettings};

use crate::cluster::*;

const LEN: usize = 4 << 20;

/// How often the process's I/O threads have gone to sleep, which they do after each share of work.
fn sleeps_of_io_threads() -> u64 {
    let statuses =
        fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path().join("status"));
    let statuses = statuses.filter_map(|status| fs::read_to_string(status).ok());
    let sleeps = |status: String| -> Option<u64> {
        let line =
            status.strip_prefix("Name:\tio\n")?.split_once("\nvoluntary_ctxt_switches:\t")?.1;
        line.lines().next()?.parse().ok()
    };
    statuses.filter_map(sleeps).sum()
}

#[test]
fn threads_share_encrypted_transfers_and_a_replay_and_change_no_value() {
    let mut cluster = Cluster::start(4);
    let (mut settings, mut network) = (TransportSettings::default(), cluster.options.clone());
    settings.encrypt = Encrypt::On;
    network.transport = TransportKind::Tcp.open_with(&settings).unwrap();
    let mut options = ClientOptions::new(cluster.addresses.clone(), 0);
    options.io_threads = NonZeroUsize::new(3);
    let mut client = Client::connect(&options, &network).unwrap();
    client.join(&Job::new(1, vec![dense(LEN as u64, 0.0, COUNTING)])).unwrap();

    let ramp = |factor: f32| Vec::from_iter((0..LEN).map(|index| factor * (index % 1001) as f32));
    let before = sleeps_of_io_threads();
    for step in 0..8 {
        assert!(pull_dense(&mut client, 0) == ramp(step as f32), "step {step}");
        client.push(vec![dense_gradient(&client, 0, &ramp(-1.0))], 1, Vec::new).unwrap();
        if step == 3 {
            cluster.restart(1);
            cluster.restart(2);
        }
    }
    assert_eq!(client.stats().reconnects, 2);
    assert!(sleeps_of_io_threads() >= before + 8, "the I/O threads had no work");
}
