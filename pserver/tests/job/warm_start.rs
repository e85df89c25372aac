//! A second job that continues from the first one's folders.

use std::collections::BTreeMap;
use std::ops::Range;
use std::{fs, thread};

use outrigger_pserver::*;

use crate::cluster::*;

const ADAM: Optimizer = Optimizer::Adam { rate: 0.1, beta1: 0.9, beta2: 0.99, epsilon: 1e-8 };
const DENSE_LEN: usize = 11;

fn job(trainers: u32) -> Job {
    let evicting = with(sparse(2, 1.0, ADAM), |table| {
        (table.name, table.admit_after, table.evict_after) = ("evicting".into(), 3, Some(5));
    });
    let tables = vec![dense(DENSE_LEN as u64, 1.0, ADAM), sparse(2, 1.0, ADAM), evicting];
    with(Job::new(trainers, tables), |job| job.checkpoint_period = Period::Exactly(4))
}

/// Rank 0 pushes every gradient, so that the number of trainers does not matter.
fn train(clients: &mut [Client], steps: Range<u64>) {
    for step in steps {
        // The keys move on with time. The last step brings back the keys of the earlier job.
        let window = if step == 19 { 0..300 } else { step * 20..step * 20 + 120 };
        let keys: Vec<_> = window.filter(|key| (key + step) % 3 > 0).collect();
        let values = |len: usize| {
            (0..len).map(|at| ((at as u64 + step) % 7) as f32 - 2.5).collect::<Vec<_>>()
        };
        for client in &mut *clients {
            let rows = |table| rows_gradient(client, table, &keys, &values(2 * keys.len()));
            let (gradients, weight) = match client.rank() {
                0 => (vec![dense_gradient(client, 0, &values(DENSE_LEN)), rows(1), rows(2)], 1),
                _ => (Vec::new(), 0),
            };
            client.push(gradients, weight, Vec::new).unwrap();
        }
    }
}

fn on_each(clients: &mut [Client], work: impl Fn(&mut Client) + Sync) {
    thread::scope(|scope| {
        for client in clients.iter_mut() {
            scope.spawn(|| work(client));
        }
    });
}

fn weights(client: &mut Client) -> (Vec<f32>, [BTreeMap<u64, Vec<f32>>; 2]) {
    (pull_dense(client, 0), [scan(client, 1), scan(client, 2)])
}

fn earlier_job() -> Cluster {
    let cluster = Cluster::start(2);
    let mut clients = cluster.join(&job(2));
    train(&mut clients, 0..10);
    on_each(&mut clients, |client| client.finish(Vec::new).unwrap());
    cluster
}

fn open(cluster: &Cluster) -> Result<WarmStart, Error> {
    WarmStart::open(&[cluster.save_dir(0), cluster.save_dir(1)])
}

#[test]
fn a_continued_job_on_any_shards_and_trainers_equals_one_long_job() {
    let whole = Cluster::start(1);
    let mut clients = whole.join(&job(1));
    train(&mut clients, 0..20);
    let expected = weights(&mut clients[0]);
    assert!(expected.1[1].len() > 50 && expected.1[1].len() < expected.1[0].len() / 2);

    let earlier = open(&earlier_job()).unwrap();
    for (shards, trainers) in [(2, 2), (3, 1), (5, 3)] {
        let mut cluster = Cluster::start(shards);
        let mut clients = cluster.join(&job(trainers));
        on_each(&mut clients, |client| assert!(client.warm_start(&earlier).unwrap() > 0));
        cluster.restart(1);
        train(&mut clients, 10..20);
        assert!(weights(&mut clients[0]) == expected, "{shards} shards, {trainers} trainers");
    }
}

#[test]
fn a_table_that_cannot_be_continued_is_refused_before_anything_is_loaded() {
    let earlier = open(&earlier_job()).unwrap();
    for (table, words) in [(sparse(3, 1.0, ADAM), "shape"), (sparse(2, 1.0, COUNTING), "optimizer")]
    {
        let cluster = Cluster::start(1);
        let job = Job::new(1, vec![dense(DENSE_LEN as u64, 1.0, ADAM), table]);
        let mut client = cluster.join(&job).remove(0);
        assert_fails(client.warm_start(&earlier), Severity::Usage, &["\"sparse\"", words]);
        assert_eq!(pull_dense(&mut client, 0), [1.0; DENSE_LEN]);
    }
}

#[test]
fn without_copies_a_missing_shard_or_a_damaged_last_step_is_refused() {
    let cluster = earlier_job();
    cluster.delete_copies();
    let half = WarmStart::open(&[cluster.save_dir(0)]).map(drop);
    assert_fails(half, Severity::Usage, &["shard 1", "is missing"]);

    let newest = cluster.files(1, "checkpoint").pop().unwrap();
    let mut bytes = fs::read(&newest).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(&newest, bytes).unwrap();
    let name = newest.file_name().unwrap().to_str().unwrap();
    assert_fails(open(&cluster).map(drop), Severity::Fatal, &[name]);
}

#[test]
fn a_job_that_stopped_while_it_loaded_its_own_start_is_refused() {
    let (earlier, cluster) = (open(&earlier_job()).unwrap(), Cluster::start(2));
    let job = with(job(1), |job| job.checkpoint_period = Period::Exactly(1));
    cluster.join(&job)[0].warm_start(&earlier).unwrap();
    assert_fails(open(&cluster).map(drop), Severity::Fatal, &["only part of what it started from"]);
}
