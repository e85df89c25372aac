//! Several pulls in flight, and pulls that are started a step ahead.

use std::time::{Duration, Instant};

use outrigger_pserver::*;

use crate::cluster::*;

const SGD: Optimizer = Optimizer::Sgd { rate: 1.0 };

/// The first value of each key's row, in the order in which the keys were routed.
fn firsts(pulled: &Pulled, want: usize, keys: &Keys) -> Vec<f32> {
    let rows = pulled.values[want].as_slice::<f32>();
    keys.slots().iter().map(|&slot| rows[slot as usize * (rows.len() / keys.len())]).collect()
}

/// Waits until the client has received this many bytes, which shows that rows came before the push.
fn wait_for_bytes(client: &Client, bytes: u64) {
    let (monitor, start) = (client.monitor(), Instant::now());
    while monitor.latest().received_bytes < bytes {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn pulls_in_flight_are_collected_in_any_order() {
    let cluster = Cluster::start(2);
    let job = Job::new(1, vec![dense(3, 5.0, SGD), sparse(1, 1.0, SGD)]);
    let client = &mut cluster.join(&job)[0];
    client.push(vec![rows_gradient(client, 1, &[1, 2], &[-1.0, -2.0])], 1, Vec::new).unwrap();
    let keys = [[1, 9], [2, 1]].map(|keys| client.route(&keys).unwrap());
    let first = client.start_pull(&[Want::Dense(0), Want::Rows(1, &keys[0])]).unwrap();
    let second = client.start_pull(&[Want::Rows(1, &keys[1])]).unwrap();

    assert_eq!(firsts(&client.wait(&second).unwrap(), 0, &keys[1]), [3.0, 2.0]);
    let pulled = client.wait(&first).unwrap();
    assert_eq!(pulled.values[0].as_slice::<f32>(), [5.0; 3]);
    assert_eq!(firsts(&pulled, 1, &keys[0]), [2.0, 1.0]);
    assert_fails(client.wait(&first), Severity::Usage, &["taken already"]);
}

#[test]
fn a_pull_ahead_sees_another_ranks_push_an_admission_and_an_eviction() {
    let cluster = Cluster::start(2);
    let table = with(sparse(1, 10.0, SGD), |table| {
        (table.admit_after, table.evict_after) = (2, Some(2));
    });
    let mut clients = cluster.join(&Job::new(2, vec![table]));
    let push = |clients: &mut [Client], keys: &[u64]| {
        let gradient = rows_gradient(&clients[1], 0, keys, &vec![-2.0; keys.len()]);
        clients[1].push(vec![gradient], 1, Vec::new).unwrap();
        clients[0].push(Vec::new(), 1, Vec::new).unwrap();
    };
    for keys in [&[1, 2, 3][..], &[1, 2, 3], &[2, 3, 4]] {
        push(&mut clients, keys);
    }
    assert_eq!(pull_rows(&mut clients[0], 0, &[1, 2, 3, 4]), [11.0, 12.0, 12.0, 0.0]);
    let keys = clients[0].route(&[1, 2, 3, 4]).unwrap();
    let ahead = clients[0].start_pull_ahead(&[Want::Rows(0, &keys)]).unwrap();
    wait_for_bytes(&clients[0], 32);
    assert_fails(clients[0].wait(&ahead), Severity::Usage, &["is for step 4"]);

    push(&mut clients, &[2, 4]);
    assert_eq!(firsts(&clients[0].wait(&ahead).unwrap(), 0, &keys), [0.0, 13.0, 12.0, 11.0]);
}

#[test]
fn only_the_changed_rows_travel_twice_and_a_busy_trainer_keeps_its_connection() {
    let cluster = Cluster::start(1);
    let client = &mut cluster.join(&Job::new(1, vec![sparse(256, 1.0, SGD)]))[0];
    // These rows are several times as large as a connection's queue.
    let (keys, bytes) = (client.route(&Vec::from_iter(0..20_000)).unwrap(), 20_000 * 1024);
    let ahead = client.start_pull_ahead(&[Want::Rows(0, &keys)]).unwrap();
    assert_eq!(client.scan(0, None, 10).unwrap().total, 0);
    wait_for_bytes(client, bytes);
    let gradient = rows_gradient(client, 0, &Vec::from_iter(0..1000), &vec![-1.0; 256_000]);
    client.push(vec![gradient], 1, Vec::new).unwrap();

    let expected = Vec::from_iter((0..20_000).map(|key| if key < 1000 { 2.0 } else { 1.0 }));
    assert_eq!(firsts(&client.wait(&ahead).unwrap(), 0, &keys), expected);
    wait_for_bytes(client, bytes + 1000 * 1024);
    let received = client.monitor().latest().received_bytes;
    assert!(received < bytes + 1400 * 1024, "{received} bytes");
    assert_eq!(client.stats().reconnects, 0);
}

#[test]
fn pulls_that_are_given_up_never_reach_the_limit_but_wanted_ones_do() {
    let cluster = Cluster::start(1);
    let client = &mut cluster.join(&Job::new(1, vec![dense(1, 1.0, SGD)]))[0];
    for _ in 0..100 {
        drop(client.start_pull_ahead(&[Want::Dense(0)]).unwrap());
        assert_eq!(pull_dense(client, 0), [1.0]);
    }
    let pulls =
        Vec::from_iter((0..32).map(|_| client.start_pull_ahead(&[Want::Dense(0)]).unwrap()));
    assert_fails(client.start_pull_ahead(&[]), Severity::Usage, &["32 pulls are in flight"]);
    client.push(vec![dense_gradient(client, 0, &[-1.0])], 1, Vec::new).unwrap();
    assert_eq!(client.wait(&pulls[31]).unwrap().values[0].as_slice::<f32>(), [2.0]);

    client.push(Vec::new(), 0, Vec::new).unwrap();
    assert!(!client.can_wait(&pulls[0]));
}

/// Two ranks pull many rows of three tables towards the step's number. Gives every bit pulled.
fn pulled_bits(shards: usize, threads: usize, looks_ahead: bool) -> Vec<u32> {
    let mut cluster = Cluster::start(shards);
    cluster.threads = threads;
    (0..shards).for_each(|shard| cluster.restart(shard));
    let adam = Optimizer::Adam { rate: 0.1, beta1: 0.9, beta2: 0.99, epsilon: 1e-8 };
    let table = |width: u32| {
        with(sparse(width, 1.0, adam), |table| {
            table.name = width.to_string();
            table.evict_after = (width == 8).then_some(2);
        })
    };
    let mut clients = cluster.join(&Job::new(2, [1, 8, 20].map(table).into()));
    let start = |client: &mut Client, step: u64, is_ahead| {
        let stride = 1 + (step + u64::from(client.rank())) % 5;
        let keys = client.route(&Vec::from_iter((0..9000).map(|index| index * stride))).unwrap();
        let wants = [0, 1, 2].map(|table| Want::Rows(table, &keys));
        let pull =
            if is_ahead { client.start_pull_ahead(&wants) } else { client.start_pull(&wants) };
        (pull.unwrap(), keys)
    };
    let (mut bits, mut ahead) = (Vec::new(), [None, None]);
    for step in 0..8 {
        for (client, ahead) in clients.iter_mut().zip(&mut ahead) {
            let (pull, keys) = ahead.take().unwrap_or_else(|| start(client, step, false));
            *ahead = looks_ahead.then(|| start(client, step + 1, true));
            let pulled = client.wait(&pull).unwrap();
            let gradient = |table: usize| {
                bits.extend(firsts(&pulled, table, &keys).into_iter().map(f32::to_bits));
                let weights = pulled.values[table].as_slice::<f32>().iter();
                let values = Vec::from_iter(weights.map(|weight| weight - step as f32));
                Gradient::Rows(table, keys.clone(), client.pool().copy(&values).unwrap())
            };
            let gradients = (0..3).map(gradient).collect();
            client.push(gradients, 3, Vec::new).unwrap();
        }
    }
    bits
}

#[test]
fn neither_lookahead_nor_shards_nor_threads_change_a_bit() {
    let expected = pulled_bits(1, 1, false);
    assert!(expected.iter().collect::<std::collections::BTreeSet<_>>().len() > 20);
    for (shards, threads, looks_ahead) in [(1, 1, true), (1, 3, false), (1, 3, true), (3, 2, true)]
    {
        let is_same = pulled_bits(shards, threads, looks_ahead) == expected;
        assert!(is_same, "{shards} shards of {threads} threads, lookahead {looks_ahead}");
    }
}

#[test]
fn pulls_that_a_push_gives_up_cost_no_connection() {
    let cluster = Cluster::start(1);
    let client = &mut cluster.join(&Job::new(1, vec![sparse(64, 1.0, SGD)]))[0];
    let keys = client.route(&Vec::from_iter(0..5000)).unwrap();
    for _ in 0..100 {
        client.pull(&[]).unwrap();
        let _unused = client.start_pull(&[Want::Rows(0, &keys)]).unwrap();
        client.push(Vec::new(), 1, Vec::new).unwrap();
    }
    assert_eq!(client.pull(&[]).unwrap().updates, 100);
    assert_eq!(client.stats().reconnects, 0);
}
