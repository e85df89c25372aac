//! Second copies: lost disks, damaged files, and lists of pservers that change.

use std::fs;
use std::path::Path;
use std::time::Duration;

use outrigger_pserver::*;
use outrigger_transport::Address;

use crate::cluster::*;
use crate::recovery::{ADAM, at_step_13, job, train, undisturbed, wait_until};

fn lose_disk(cluster: &mut Cluster, shard: usize) {
    cluster.stop(shard);
    fs::remove_dir_all(cluster.save_dir(shard)).unwrap();
    cluster.restart(shard);
}

fn checkpoints_in(folder: &Path) -> Vec<String> {
    let names = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut names: Vec<_> = names.filter_map(|name| name.into_string().ok()).collect();
    names.retain(|name| name.ends_with(".checkpoint"));
    names.sort();
    names
}

#[test]
fn one_disk_after_another_is_lost_and_no_trainer_starts_over() {
    let (mut cluster, mut client) = at_step_13(ADAM, u64::MAX);
    let all = checkpoints_in(&cluster.folder(0));
    for shard in [1, 0, 1] {
        lose_disk(&mut cluster, shard);
        client.pull(&[]).unwrap();
        // No new checkpoint is written meanwhile, so the upkeep alone restores the held copy.
        let held = cluster.folder(shard).join(format!("copy-of-shard-{}", 1 - shard));
        wait_until(|| checkpoints_in(&held) == all);
        assert_eq!(checkpoints_in(&cluster.folder(shard)), all);
    }
    assert_eq!(train(&mut client, 13..20), undisturbed(ADAM));
    assert_eq!((client.stats().replayed_steps, client.stats().restarts), (9, 0));
}

#[test]
fn a_stopped_job_whose_first_disk_is_lost_still_describes_itself_and_resumes() {
    let (mut cluster, client) = at_step_13(ADAM, u64::MAX);
    drop(client);
    cluster.restart(1);
    lose_disk(&mut cluster, 0);
    let mut client = cluster.client(0);
    assert_eq!(client.stored_job().unwrap().unwrap().tables, job(ADAM).tables);
    let other = with(job(ADAM), |job| job.seed += 1);
    assert_fails(cluster.client(0).join(&other), Severity::Usage, &["seed"]);
    assert!(cluster.files(0, "checkpoint").is_empty());
    assert_eq!(client.join(&job(ADAM)).unwrap().step, 10);
    assert_eq!(train(&mut client, 10..20), undisturbed(ADAM));
}

#[test]
fn damaged_and_missing_checkpoints_come_back_from_the_copy() {
    for damaged in [1, 3] {
        for damage in [|file| fs::write(file, "damage"), fs::remove_file] {
            let (mut cluster, mut client) = at_step_13(ADAM, u64::MAX);
            cluster.stop(0);
            let files = cluster.files(0, "checkpoint");
            let read_all = || Vec::from_iter(files.iter().map(|file| fs::read(file).unwrap()));
            let intact = read_all();
            files.iter().rev().take(damaged).for_each(|file| damage(file.clone()).unwrap());
            cluster.restart(0);
            client.pull(&[]).unwrap();
            assert!(read_all() == intact && cluster.files(0, "damaged").is_empty());
            assert_eq!(train(&mut client, 13..20), undisturbed(ADAM));
        }
    }
}

#[test]
fn a_folder_from_an_old_backup_catches_up_from_the_copy() {
    let (mut cluster, mut client) = at_step_13(ADAM, 0);
    let read = |file| (fs::read(&file).unwrap(), file);
    let backup: Vec<_> = cluster.files(1, "checkpoint").into_iter().map(read).collect();
    let expected = train(&mut client, 13..40);
    client.wait_until_saved().unwrap();
    cluster.stop(1);
    cluster.files(1, "checkpoint").iter().for_each(|file| fs::remove_file(file).unwrap());
    backup.iter().for_each(|(bytes, file)| fs::write(file, bytes).unwrap());
    cluster.restart(1);
    assert_eq!(train(&mut client, 40..40), expected);
}

/// Gives shard 1 of three a host of its own. It then replaces shard 0 as the holder of shard 2.
fn move_shard_1(cluster: &mut Cluster) {
    let host = format!("{}.251", cluster.addresses[1].host().rsplit_once('.').unwrap().0);
    cluster.addresses[1] = Address::new(host, 0);
    cluster.restart(1);
}

#[test]
fn a_shard_that_was_killed_while_it_restored_gets_the_rest_from_its_former_holder() {
    let mut cluster = Cluster::start(3);
    let mut client = cluster.join(&job(ADAM)).remove(0);
    train(&mut client, 0..13);
    client.wait_until_saved().unwrap();
    drop(client);
    (0..3).for_each(|shard| cluster.stop(shard));
    // Only shard 2 wrote step 10, and that is the only checkpoint that it has fetched so far.
    for shard in 0..2 {
        let copy = cluster.folder(shard + 1).join(format!("copy-of-shard-{shard}"));
        for folder in [cluster.folder(shard), copy] {
            fs::remove_file(folder.join("000000000010.checkpoint")).unwrap();
        }
    }
    cluster.files(2, "checkpoint")[..2].iter().for_each(|file| fs::remove_file(file).unwrap());
    [0, 2].into_iter().for_each(|shard| cluster.restart(shard));
    move_shard_1(&mut cluster);
    let mut client = cluster.client(0);
    assert_eq!(client.join(&job(ADAM)).unwrap().step, 5);
    assert_eq!(train(&mut client, 5..20), undisturbed(ADAM));
}

#[test]
fn a_holder_deletes_no_damaged_file_when_its_owner_is_lost() {
    let (mut cluster, client) = at_step_13(ADAM, u64::MAX);
    drop(client);
    cluster.stop(1);
    let held = cluster.folder(1).join("copy-of-shard-0");
    let files = checkpoints_in(&held);
    files.iter().for_each(|name| fs::write(held.join(name), "damage").unwrap());
    lose_disk(&mut cluster, 0);
    cluster.restart(1);
    assert_fails(cluster.client(0).join(&job(ADAM)), Severity::Fatal, &["no second copy"]);
    assert_eq!(checkpoints_in(&held), files);
}

#[test]
fn a_replacement_on_another_host_finds_its_copy_at_its_former_holder() {
    let mut cluster = Cluster::start(3);
    let mut client = cluster.join(&job(ADAM)).remove(0);
    train(&mut client, 0..13);
    client.wait_until_saved().unwrap();
    drop(client);
    move_shard_1(&mut cluster);
    lose_disk(&mut cluster, 2);
    let mut client = cluster.client(0);
    assert_eq!(client.join(&job(ADAM)).unwrap().step, 10);
    assert_eq!(train(&mut client, 10..20), undisturbed(ADAM));
    let held = cluster.folder(1).join("copy-of-shard-2");
    wait_until(|| checkpoints_in(&held).contains(&"000000000020.checkpoint".into()));
}

#[test]
fn a_goodbye_counts_although_it_came_before_the_finished_job_was_fetched() {
    let (mut cluster, job) = (Cluster::start(2), Job::new(2, job(ADAM).tables));
    std::thread::scope(|scope| {
        for mut client in cluster.join(&job) {
            scope.spawn(move || client.finish(Vec::new).unwrap());
        }
    });
    lose_disk(&mut cluster, 1);
    let start = std::time::Instant::now();
    assert!(cluster.client(1).goodbye());
    let mut client = cluster.client(0);
    assert!(client.join(&job).unwrap().finished && client.goodbye());
    assert_eq!(cluster.wait(1).unwrap(), Outcome::Finished);
    assert!(start.elapsed() < cluster.options.reconnect_timeout, "it waited for rank 1");
}

#[test]
fn a_holder_that_stays_away_ends_the_job_by_name_and_remedy() {
    let mut cluster = Cluster::with_timeout(2, Duration::from_secs(2));
    // The pservers differ in a term that the trainer leaves open, so only the trainer reaches both.
    for shard in 0..2 {
        cluster.options.terms.insert("network".into(), shard.to_string());
        cluster.restart(shard);
        cluster.options.reconnect_timeout = Duration::from_secs(60);
    }
    cluster.options.terms.clear();
    let joined = cluster.client(0).join(&job(ADAM));
    let holder = cluster.addresses[1].to_string();
    assert_fails(
        joined,
        Severity::Transient,
        &["holder of its second copy", &holder, "no_second_copy"],
    );
    assert!(cluster.files(0, "checkpoint").is_empty());
}

#[test]
fn a_lone_pserver_survives_the_loss_of_its_only_checkpoint() {
    let mut cluster = Cluster::start(1);
    let mut client = cluster.join(&job(ADAM)).remove(0);
    train(&mut client, 0..3);
    cluster.stop(0);
    fs::remove_file(&cluster.files(0, "checkpoint")[0]).unwrap();
    cluster.restart(0);
    assert_eq!(train(&mut client, 3..20), undisturbed(ADAM));
}
