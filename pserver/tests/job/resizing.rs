//! Jobs that move to other shards, each of which has a save directory that only it can read.

use std::fs;
use std::path::Path;

use outrigger_pserver::*;

use crate::cluster::*;

/// Enough keys for the shards to have row files.
const KEYS: u64 = 3000;
const WIDTH: u32 = 2000;

/// One rank, and a checkpoint after every step. Keys are admitted on their second occurrence.
fn job() -> Job {
    let momentum = Optimizer::Momentum { rate: 1.0, momentum: 0.5 };
    let rows = with(sparse(WIDTH, 0.0, momentum), |table| table.admit_after = 2);
    with(Job::new(1, vec![dense(7, 0.0, momentum), rows]), |job| {
        job.checkpoint_period = Period::Exactly(1)
    })
}

/// Takes a step in which each dense value has its index as its gradient, and each of these keys 1.
fn step(client: &mut Client, keys: std::ops::Range<u64>) {
    let (keys, next) = (Vec::from_iter(keys), client.step() + 1);
    let dense = dense_gradient(client, 0, &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let rows = rows_gradient(client, 1, &keys, &vec![1.0; keys.len() * WIDTH as usize]);
    client.push(vec![dense, rows], 1, || format!("before {next}").into()).unwrap();
    client.wait_until_saved().unwrap();
}

/// A cluster whose job has taken two steps, and has met the key `KEYS` once.
fn trained(shards: usize) -> Cluster {
    let cluster = Cluster::start(shards);
    let mut client = cluster.join(&job()).remove(0);
    step(&mut client, 0..KEYS);
    step(&mut client, 0..KEYS + 1);
    cluster
}

/// Joins a job that has taken two steps, and checks that a third builds on all of its state.
#[track_caller]
fn assert_continues(mut client: Client) {
    let resume = client.join(&job()).unwrap();
    assert_eq!((resume.step, &resume.state[..]), (2, &b"before 2"[..]));
    step(&mut client, 0..KEYS + 2);
    // The velocities are 1, 1.5 and 1.75 times the gradient, and a row misses the first step.
    assert_eq!(pull_dense(&mut client, 0), [0.0, -4.25, -8.5, -12.75, -17.0, -21.25, -25.5]);
    let rows = scan(&mut client, 1);
    assert_eq!(rows.len() as u64, KEYS + 1);
    assert!(
        rows.iter()
            .all(|(&key, row)| *row == [if key < KEYS { -2.5 } else { -1.0 }; WIDTH as usize])
    );
}

fn paths_in(folder: &Path) -> Vec<String> {
    let mut paths = Vec::new();
    for path in fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path()) {
        if path.is_dir() {
            paths.extend(paths_in(&path))
        } else {
            paths.push(path.display().to_string())
        }
    }
    paths
}

fn flip_a_bit(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_job_grows_and_shrinks_with_its_optimizer_state_counters_and_rank_state() {
    for counts in [&[1, 3][..], &[2, 5, 4], &[3, 2, 1]] {
        let mut cluster = trained(counts[0]);
        for &count in &counts[1..] {
            cluster.resize(count);
            assert_eq!(cluster.client(0).stored_job().unwrap(), Some(job()));
            cluster.client(0).join(&job()).unwrap();
            cluster.resize(count);
        }
        assert_continues(cluster.client(0));
        // The pservers that have left keep their folders, which a reader must pass over.
        let all = Vec::from_iter((0..*counts.iter().max().unwrap()).map(|it| cluster.save_dir(it)));
        let checkpoint = Checkpoint::newest_in(&all).unwrap();
        assert_eq!((checkpoint.step(), checkpoint.row_count(1)), (3, KEYS + 1));
    }
}

#[test]
fn running_pservers_take_a_new_order_and_sparse_shards_and_delete_the_earlier_files() {
    let mut cluster = trained(3);
    cluster.resize(3);
    let [a, b, c] = cluster.addresses.clone().try_into().unwrap();
    let options =
        with(ClientOptions::new(vec![c], 0), |options| options.sparse_shards = vec![b, a]);
    assert_continues(Client::connect(&options, &cluster.options).unwrap());
    (0..3).for_each(|shard| cluster.stop(shard));
    for path in (0..3).flat_map(|shard| paths_in(&cluster.save_dir(shard))) {
        assert!(path.contains("/generation-1-") || path.ends_with("/lock"), "{path}");
    }
}

#[test]
fn a_job_that_would_lose_a_shard_names_it_and_changes_nothing() {
    let mut cluster = trained(4);
    cluster.resize(2);
    let before = [0, 1].map(|shard| paths_in(&cluster.save_dir(shard)));
    let words = ["from 4 shards to 2 shards", "no checkpoint of the earlier shard 2 of 4;"];
    assert_fails(cluster.client(0).join(&job()), Severity::Fatal, &words);
    assert_eq!([0, 1].map(|shard| paths_in(&cluster.save_dir(shard))), before);
    cluster.resize(4);
    assert_continues(cluster.client(0));
}

#[test]
fn a_trainer_with_other_settings_or_one_shard_twice_moves_nothing() {
    let mut cluster = trained(2);
    cluster.resize(3);
    let other = with(job(), |job| job.seed = 1);
    assert_fails(cluster.client(0).join(&other), Severity::Usage, &["seed"]);
    let mut addresses = cluster.addresses.clone();
    addresses[2] =
        format!("[::ffff:{}]:{}", addresses[0].host(), addresses[0].port()).parse().unwrap();
    let mut twice = Client::connect(&ClientOptions::new(addresses, 0), &cluster.options).unwrap();
    assert_fails(twice.join(&job()), Severity::Usage, &["are one and the same"]);
    cluster.resize(2);
    assert_continues(cluster.client(0));
    assert!(paths_in(&cluster.save_dir(0)).iter().all(|path| !path.contains("generation")));
}

#[test]
fn a_move_takes_a_damaged_file_from_its_copy() {
    let mut cluster = trained(2);
    cluster.resize(3);
    // This waits until the pservers have loaded their files, so only the move can find the damage.
    cluster.client(0).join(&with(job(), |job| job.seed = 1)).unwrap_err();
    flip_a_bit(cluster.files(0, "rows").last().unwrap());
    flip_a_bit(cluster.files(1, "checkpoint").last().unwrap());
    assert_continues(cluster.client(0));
}

#[test]
fn a_move_goes_back_to_the_version_before_one_that_is_damaged_everywhere() {
    let mut cluster = trained(1);
    let mut client = cluster.join(&job()).remove(0);
    step(&mut client, 0..1);
    drop(client);
    cluster.resize(2);
    cluster.client(0).stored_job().unwrap();
    flip_a_bit(cluster.files(0, "checkpoint").last().unwrap());
    assert_continues(cluster.client(0));
}

#[test]
fn an_outdated_folder_does_not_stand_in_for_a_missing_shard() {
    // Pserver 4 leaves the job at step 1, with its own shard and a copy of the other one.
    let mut cluster = Cluster::start(5);
    let all = cluster.addresses.clone();
    let client_of = |cluster: &Cluster, pservers: &[usize]| {
        let addresses = pservers.iter().map(|&it| all[it].clone()).collect();
        Client::connect(&ClientOptions::new(addresses, 0), &cluster.options).unwrap()
    };
    for (pservers, keys) in [(&[0, 4][..], KEYS), (&[0, 1, 2, 3], KEYS + 1)] {
        let mut client = client_of(&cluster, pservers);
        client.join(&job()).unwrap();
        step(&mut client, 0..keys);
        drop(client);
        cluster.resize(5);
    }
    let words =
        ["the earlier shard 2 of 4", "back to step 1 instead, delete every folder \"generation-1-"];
    assert_fails(client_of(&cluster, &[0, 1, 4]).join(&job()), Severity::Fatal, &words);
    assert_continues(client_of(&cluster, &[0, 1, 2, 3]));
}

#[test]
fn a_job_that_has_moved_does_not_start_from_zero_when_its_checkpoints_are_unreadable() {
    let mut cluster = trained(2);
    cluster.resize(1);
    assert_continues(cluster.client(0));
    cluster.stop(0);
    for path in paths_in(&cluster.save_dir(0)) {
        fs::write(path, "").unwrap();
    }
    cluster.restart(0);
    let words = ["/generation-1-", "has no intact checkpoint left"];
    assert_fails(cluster.client(0).join(&job()), Severity::Fatal, &words);
}

#[test]
fn a_move_deletes_what_an_abandoned_one_has_left_but_no_backup() {
    let mut cluster = trained(1);
    cluster.stop(0);
    let (folder, save_dir) = (cluster.folder(0), cluster.save_dir(0));
    let backup = Path::new(&format!("{}.backup", folder.display())).to_owned();
    fs::create_dir(&backup).unwrap();
    for path in paths_in(&folder) {
        fs::copy(&path, backup.join(Path::new(&path).file_name().unwrap())).unwrap();
    }
    let backed_up = paths_in(&backup);
    let left = save_dir.join("shard-127.0.0.1-1");
    let abandoned = [&folder, &left].map(|it| it.join("generation-1-ffffffff"));
    for generation in &abandoned {
        fs::create_dir_all(generation).unwrap();
        fs::write(generation.join("000000000002-7.rows"), "the first rows").unwrap();
    }
    cluster.resize(2);
    assert_continues(cluster.client(0));
    cluster.stop(0);
    assert!(!abandoned[0].exists() && !left.exists());
    assert_eq!(paths_in(&backup), backed_up);
}
