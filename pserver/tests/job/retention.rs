//! Admission and eviction.

use std::collections::BTreeMap;

use outrigger_pserver::*;

use crate::cluster::*;

/// A gradient of 3 gives steps of 3/5 and then 3/√34, which tells fresh state from old.
const ADAGRAD: Optimizer =
    Optimizer::Adagrad { rate: 1.0, epsilon: 1e-20, initial_accumulator: 16.0 };
const AFTER_ONE_UPDATE: f32 = 10.0 - 0.6;

fn job() -> Job {
    let table = with(sparse(1, 10.0, ADAGRAD), |table| {
        (table.admit_after, table.evict_after) = (3, Some(5))
    });
    with(Job::new(2, vec![table]), |job| job.checkpoint_period = Period::Exactly(4))
}

/// Each rank pushes each key, which still counts as one occurrence.
fn step(clients: &mut [Client], keys: &[u64]) {
    for client in clients {
        let gradient =
            (!keys.is_empty()).then(|| rows_gradient(client, 0, keys, &vec![3.0; keys.len()]));
        client.push(Vec::from_iter(gradient), 1, Vec::new).unwrap();
    }
}

#[test]
fn a_key_is_admitted_at_its_third_occurrence_and_returns_afresh_after_five_idle_steps() {
    let mut cluster = Cluster::start(1);
    let mut clients = cluster.join(&job());
    for expected in [0.0, 0.0, AFTER_ONE_UPDATE] {
        step(&mut clients, &[7]);
        cluster.restart(0);
        assert_eq!(pull_rows(&mut clients[0], 0, &[7, 8]), [expected, 0.0]);
    }
    // Pulled three times, key 8 has still not occurred in any push.
    assert_eq!(scan(&mut clients[0], 0), [(7, vec![AFTER_ONE_UPDATE])].into());

    for expected in [AFTER_ONE_UPDATE, AFTER_ONE_UPDATE, AFTER_ONE_UPDATE, AFTER_ONE_UPDATE, 0.0] {
        step(&mut clients, &[]);
        assert_eq!(pull_rows(&mut clients[0], 0, &[7]), [expected]);
    }
    assert!(scan(&mut clients[0], 0).is_empty());
    for expected in [0.0, 0.0, AFTER_ONE_UPDATE, AFTER_ONE_UPDATE - 3.0 / 34f32.sqrt()] {
        step(&mut clients, &[7]);
        assert_eq!(pull_rows(&mut clients[0], 0, &[7]), [expected]);
    }
}

#[test]
fn occurrence_counts_expire_like_rows() {
    for (idle, expected) in [(4, AFTER_ONE_UPDATE), (5, 0.0)] {
        let cluster = Cluster::start(1);
        let mut clients = cluster.join(&job());
        (0..2).for_each(|_| step(&mut clients, &[7]));
        (0..idle).for_each(|_| step(&mut clients, &[]));
        step(&mut clients, &[7]);
        assert_eq!(pull_rows(&mut clients[0], 0, &[7]), [expected]);
    }
}

#[test]
fn the_rows_depend_neither_on_the_shards_nor_on_their_restarts() {
    let rows_after = |shards: usize, restarts: bool| -> BTreeMap<_, _> {
        let mut cluster = Cluster::start(shards);
        let mut clients = cluster.join(&job());
        for number in 1..=30u64 {
            // Key k comes every k % 8 + 1 steps, so some are admitted and some expire each time.
            let keys: Vec<_> =
                (0..400).filter(|key| (number + key / 8) % (key % 8 + 1) == 0).collect();
            step(&mut clients, &keys);
            if restarts && number % 7 == 2 {
                cluster.restart(number as usize % shards);
            }
        }
        scan(&mut clients[0], 0)
    };
    let expected = rows_after(1, false);
    assert!(expected.keys().copied().eq((0..400).filter(|key| key % 8 < 5)));
    assert_eq!(rows_after(3, true), expected);
}
