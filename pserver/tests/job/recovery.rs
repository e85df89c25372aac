//! Restarts, damaged checkpoints and lost folders.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use outrigger_pserver::*;

use crate::cluster::*;

pub const ADAM: Optimizer = Optimizer::Adam { rate: 0.1, beta1: 0.9, beta2: 0.99, epsilon: 1e-8 };

pub fn job(optimizer: Optimizer) -> Job {
    with(Job::new(1, vec![dense(5, 1.0, optimizer), sparse(2, 1.0, optimizer)]), |job| {
        job.checkpoint_period = Period::Exactly(5)
    })
}

/// Pulls each weight towards the step's number, and gives the bits at the end.
pub fn train(client: &mut Client, steps: Range<u64>) -> Vec<u32> {
    for step in steps {
        let keys = [step % 4, 10 + step % 3];
        let gradient = |weights: Vec<f32>| {
            weights.iter().map(|weight| weight - step as f32).collect::<Vec<_>>()
        };
        let (whole, rows) =
            (gradient(pull_dense(client, 0)), gradient(pull_rows(client, 1, &keys)));
        let gradients =
            vec![dense_gradient(client, 0, &whole), rows_gradient(client, 1, &keys, &rows)];
        client.push(gradients, 3, || vec![(step + 1) as u8]).unwrap();
    }
    [pull_dense(client, 0), pull_rows(client, 1, &[0, 1, 2, 3, 10, 11, 12])]
        .concat()
        .into_iter()
        .map(f32::to_bits)
        .collect()
}

pub fn undisturbed(optimizer: Optimizer) -> Vec<u32> {
    let cluster = Cluster::start(1);
    train(&mut cluster.join(&job(optimizer))[0], 0..20)
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Two shards whose newest checkpoint is step 10, and their trainer at step 13.
pub fn at_step_13(optimizer: Optimizer, replay_memory: u64) -> (Cluster, Client) {
    let cluster = Cluster::start(2);
    let mut options = ClientOptions::new(cluster.addresses.clone(), 0);
    options.replay_memory = replay_memory;
    let mut client = Client::connect(&options, &cluster.options).unwrap();
    client.join(&job(optimizer)).unwrap();
    train(&mut client, 0..13);
    wait_until(|| (0..2).all(|shard| cluster.files(shard, "checkpoint").len() == 3));
    (cluster, client)
}

#[test]
fn a_restarted_shard_is_replayed_while_the_caller_is_away() {
    let (mut cluster, mut client) = at_step_13(ADAM, u64::MAX);
    cluster.restart(1);
    wait_until(|| client.stats().replayed_steps == 3);
    assert_eq!(train(&mut client, 13..20), undisturbed(ADAM));
    assert_eq!((client.stats().reconnects, client.stats().restarts), (1, 0));
}

#[test]
fn shards_that_skip_checkpoints_are_replayed_to_the_same_bits() {
    let mut cluster = Cluster::start(2);
    let job = with(job(ADAM), |job| job.checkpoint_period = Period::AtLeast(1));
    let mut client = cluster.join(&job).remove(0);
    // Train until the last two checkpoints are further apart than the two periods of a plain log.
    let has_skipped = |cluster: &Cluster| {
        let version = |file: &PathBuf| file.file_stem()?.to_str()?.parse::<u64>().ok();
        let versions: Vec<_> = cluster.files(1, "checkpoint").iter().filter_map(version).collect();
        versions.windows(2).any(|pair| pair[1] - pair[0] > 2)
    };
    while !has_skipped(&cluster) {
        let step = client.step();
        assert!(step < 100_000, "no checkpoint was skipped");
        train(&mut client, step..step + 1);
    }
    let step = client.step();
    let mut bits = Vec::new();
    for round in 0..6 {
        cluster.restart(round as usize % 2);
        bits = train(&mut client, step + 5 * round..step + 5 * (round + 1));
    }
    let reference = Cluster::start(1);
    assert_eq!(bits, train(&mut reference.join(&job)[0], 0..step + 30));
    assert_eq!((client.stats().reconnects, client.stats().restarts), (6, 0));
}

#[test]
fn no_checkpoint_is_skipped_if_a_step_insists_or_a_rank_has_a_fixed_period() {
    for (period, insists) in [(Period::AtLeast(1), true), (Period::Exactly(1), false)] {
        let cluster = Cluster::start(1);
        let job_with = |period| with(job(ADAM), |job| job.checkpoint_period = period);
        drop(cluster.join(&job_with(Period::AtLeast(1))));
        let mut client = cluster.join(&job_with(period)).remove(0);
        let step = with(Step::default(), |step| step.insists_on_checkpoint = insists);
        (0..20).for_each(|_| client.push_step(&step, Vec::new).unwrap());
        client.wait_until_saved().unwrap();
        let files = cluster.files(0, "checkpoint");
        let versions = files.iter().map(|file| file.file_stem().unwrap().to_str().unwrap());
        assert!(versions.eq(["000000000018", "000000000019", "000000000020"]), "{files:?}");
    }
}

#[test]
fn a_trainer_whose_pushes_did_not_fit_starts_over() {
    let (mut cluster, mut client) = at_step_13(ADAM, 0);
    cluster.restart(1);
    assert!(matches!(client.pull(&[]), Err(Error::StartOver)));
    let resume = client.resume().unwrap();
    assert_eq!((resume.step, resume.state), (10, vec![10]));
    assert_eq!(train(&mut client, 10..20), undisturbed(ADAM));
}

#[test]
fn a_stopped_job_resumes_with_each_optimizers_state() {
    let adagrad = Optimizer::Adagrad { rate: 0.1, epsilon: 1e-8, initial_accumulator: 0.1 };
    let ftrl = Optimizer::Ftrl { rate: 0.5, beta: 0.1, l1: 0.1, l2: 0.1 };
    for optimizer in [Optimizer::Momentum { rate: 0.1, momentum: 0.9 }, adagrad, ADAM, ftrl] {
        let (mut cluster, _) = at_step_13(optimizer, u64::MAX);
        (0..2).for_each(|shard| cluster.restart(shard));
        let mut client = cluster.client(0);
        assert_eq!(client.join(&job(optimizer)).unwrap().step, 10);
        assert_eq!(train(&mut client, 10..20), undisturbed(optimizer));
    }
}

#[test]
fn only_the_newest_three_checkpoints_are_kept() {
    let (cluster, mut client) = at_step_13(ADAM, u64::MAX);
    train(&mut client, 13..22);
    client.finish(Vec::new).unwrap();
    let names: Vec<_> = cluster
        .files(0, "checkpoint")
        .iter()
        .map(|file| file.file_stem().unwrap().to_owned())
        .collect();
    assert_eq!(names, ["000000000015", "000000000020", "000000000023"]);
}

#[test]
fn a_damaged_checkpoint_is_set_aside_for_the_one_before() {
    let damages: [fn(&mut Vec<u8>); 3] =
        [Vec::clear, |bytes| bytes.truncate(bytes.len() - 1), |bytes| bytes[200] ^= 4];
    for damage in damages {
        let (mut cluster, mut client) = at_step_13(ADAM, u64::MAX);
        cluster.keeps_second_copies = false;
        cluster.stop(0);
        let newest = cluster.files(0, "checkpoint").pop().unwrap();
        let mut bytes = fs::read(&newest).unwrap();
        damage(&mut bytes);
        fs::write(&newest, bytes).unwrap();
        cluster.restart(0);
        assert_eq!(train(&mut client, 13..20), undisturbed(ADAM));
        assert_eq!(
            (cluster.files(0, "damaged"), client.stats().replayed_steps),
            (vec![newest.with_extension("damaged")], 8)
        );
    }
}

#[test]
fn with_no_intact_checkpoint_a_shard_never_starts_from_zero() {
    let (mut cluster, _) = at_step_13(ADAM, u64::MAX);
    cluster.keeps_second_copies = false;
    cluster.stop(0);
    cluster.files(0, "checkpoint").iter().for_each(|file| fs::write(file, "").unwrap());
    for _ in 0..2 {
        cluster.restart(0);
        assert_fails(cluster.wait(0), Severity::Fatal, &["no intact checkpoint", "shard-127."]);
    }
}

#[test]
fn a_folder_lost_with_its_copy_ends_old_and_new_trainers_and_names_the_path() {
    let (mut cluster, mut client) = at_step_13(ADAM, u64::MAX);
    cluster.stop(1);
    fs::remove_dir_all(cluster.save_dir(1)).unwrap();
    fs::remove_dir_all(cluster.folder(0).join("copy-of-shard-1")).unwrap();
    cluster.restart(1);
    let path = cluster.save_dir(1).display().to_string();
    assert_fails(client.pull(&[]), Severity::Fatal, &["shard 1", &path]);
    assert_fails(cluster.client(0).join(&job(ADAM)), Severity::Fatal, &["shard 1", &path]);
    assert!(cluster.files(1, "checkpoint").is_empty());
}

#[test]
fn a_failed_write_stops_the_shard_by_path_and_costs_nothing() {
    let (mut cluster, mut client) = at_step_13(ADAM, u64::MAX);
    // Every write to this device fails for lack of space.
    let temporary = cluster.files(1, "checkpoint")[0].with_file_name("checkpoint.part");
    std::os::unix::fs::symlink("/dev/full", &temporary).unwrap();
    let training = std::thread::spawn(move || train(&mut client, 13..20));
    assert_fails(
        cluster.wait(1),
        Severity::Transient,
        &["cannot write", "000000000015.checkpoint", "No space left"],
    );
    assert!(!temporary.exists());
    cluster.restart(1);
    assert_eq!(training.join().unwrap(), undisturbed(ADAM));
}

#[test]
fn a_shard_stopped_just_after_the_last_push_still_gets_the_last_step_to_disk() {
    let mut cluster = Cluster::start(2);
    let mut clients = cluster.join(&with(job(ADAM), |job| job.trainers = 2));
    for client in &mut clients {
        client.push(Vec::new(), 1, Vec::new).unwrap();
    }
    for client in &mut clients {
        client.pull(&[]).unwrap();
    }
    cluster.stop(1);
    let finish = |mut client: Client| {
        std::thread::spawn(move || client.finish(Vec::new).map(|()| client.goodbye()))
    };
    let finishing: Vec<_> = clients.into_iter().map(finish).collect();
    // Shard 0's last checkpoint waits for its holder.
    wait_until(|| cluster.files(0, "part").len() == 1);
    assert_eq!(cluster.files(0, "checkpoint").len(), 1);
    assert!(!finishing.iter().any(|thread| thread.is_finished()));

    cluster.restart(1);
    finishing.into_iter().for_each(|thread| assert!(thread.join().unwrap().unwrap()));
    for shard in 0..2 {
        assert_eq!(cluster.wait(shard).unwrap(), Outcome::Finished);
        assert!(cluster.files(shard, "checkpoint")[1].ends_with("000000000002.checkpoint"));
    }
}

#[test]
fn a_trainer_that_computes_for_three_deadlines_is_not_taken_for_dead() {
    let deadline = Duration::from_secs(2);
    let mut cluster = Cluster::with_timeout(1, deadline);
    (cluster.options.silence_timeout, cluster.options.heartbeat) = (deadline, deadline / 20);
    cluster.restart(0);
    let mut clients = cluster.join(&Job::new(2, vec![dense(1, 0.0, COUNTING)]));
    let (mut slow, mut quick) = (clients.remove(1), clients.remove(0));
    quick.push(vec![dense_gradient(&quick, 0, &[-2.0])], 1, Vec::new).unwrap();
    let waiting = std::thread::spawn(move || (pull_dense(&mut quick, 0), quick.stats()));
    // The time itself is what is tested.
    std::thread::sleep(3 * deadline);
    slow.push(vec![dense_gradient(&slow, 0, &[-4.0])], 1, Vec::new).unwrap();
    assert_eq!(
        (waiting.join().unwrap(), slow.stats()),
        ((vec![3.0], Stats::default()), Stats::default())
    );
}
