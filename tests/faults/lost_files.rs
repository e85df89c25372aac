//! Files and folders are deleted, cut short or changed in the middle of a job.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::assert_same_bits;
use crate::job::{Job, Role::*, eventually};

const DAMAGES: [fn(&Path); 3] = [delete, cut_short, flip_bytes];

fn delete(path: &Path) {
    fs::remove_file(path).unwrap();
}

fn cut_short(path: &Path) {
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(file.metadata().unwrap().len() / 2).unwrap();
}

fn flip_bytes(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle..][..4].iter_mut().for_each(|byte| *byte ^= 0x81);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_trainer_that_is_restarted_does_without_any_one_of_its_files() {
    for (damage, rank) in DAMAGES.into_iter().zip([0, 1, 0]) {
        let mut job = Job::started(2, 2);
        let names = ["run.json", "inputs.json", "settings.json", "train.cache"];
        let files = names.map(|name| format!("trainer-{rank}/{name}"));
        let files = files.iter().map(String::as_str).chain(["history.jsonl"]);
        for (name, step) in files.zip([70, 170, 270, 370, 470]) {
            job.wait_for_step(step);
            job.kill(Rank(rank));
            damage(&job.output(name));
            job.start(Rank(rank));
            if name == "trainer-0/run.json" {
                job.wait_for("has no intact run.json; continuing the pservers' job from step");
            }
        }
        job.finish();
        assert_same_bits(&job);
    }
}

#[test]
fn a_trainer_does_without_its_whole_folder_whether_or_not_it_is_restarted() {
    let mut job = Job::started(2, 2);
    for (rank, step) in [(0, 120), (1, 240)] {
        job.wait_for_step(step);
        job.kill(Rank(rank));
        fs::remove_dir_all(job.output(&format!("trainer-{rank}"))).unwrap();
        job.start(Rank(rank));
        assert!(job.wait_for_step(1) > 50, "it began again from zero");
    }
    job.wait_for_step(400);
    for folder in ["trainer-0", "trainer-1"] {
        fs::remove_dir_all(job.output(folder)).unwrap();
    }
    delete(&job.output("history.jsonl"));
    job.wait_for("trainer-0 has vanished; making it again");
    job.finish();
    assert_same_bits(&job);
    let history = fs::read_to_string(job.output("history.jsonl")).unwrap();
    assert!(history.contains(r#""step":1,"#) && history.contains(r#""step":600,"#));
}

#[test]
fn pservers_that_share_a_directory_each_get_their_own_lost_folder_back() {
    let mut job = Job::started(2, 2);
    job.wait_for_step(120);
    job.roles().into_iter().for_each(|role| job.kill(role));
    fs::remove_dir_all(job.shard_folder(0)).unwrap();
    // Shard 0 starts while the only folder in the directory is unlocked.
    job.start(Shard(0));
    eventually(|| job.shard_folder(0).exists().then_some(()));
    [Shard(1), Rank(0), Rank(1)].into_iter().for_each(|role| job.start(role));
    assert!(job.wait_for_step(1) > 50, "it began again from zero");

    job.wait_for_step(300);
    job.kill(Shard(1));
    fs::remove_dir_all(job.shard_folder(1)).unwrap();
    job.start(Shard(1));
    assert_eq!(job.finish()["restarts"], 0);
    assert_same_bits(&job);
}

#[test]
fn more_loss_than_the_copies_cover_is_named_and_changes_nothing() {
    let mut job = Job::started(3, 2);
    job.wait_for_step(120);
    job.roles().into_iter().for_each(|role| job.kill(role));
    // Shard 2 holds the second copy of shard 1.
    let backup = |job: &Job, shard| job.output(&format!("backup-{shard}"));
    for shard in [1, 2] {
        fs::rename(job.shard_folder(shard), backup(&job, shard)).unwrap();
    }
    let checkpoints = |job: &Job, shard| {
        let paths = job.shard_folder(shard).read_dir().unwrap().map(|file| file.unwrap().path());
        let paths = paths.filter(|path| path.extension().is_some_and(|it| it == "checkpoint"));
        BTreeMap::from_iter(paths.map(|path| (path.clone(), fs::read(path).unwrap())))
    };
    let before = checkpoints(&job, 0);
    [Shard(0), Shard(1), Shard(2), Rank(0)].into_iter().for_each(|role| job.start(role));
    job.assert_exit(Rank(0), 3, &format!("shard-{}-7165", job.host()));
    assert!(checkpoints(&job, 0) == before && checkpoints(&job, 1).is_empty());

    // One of the two folders is enough to go on.
    job.kill_remaining();
    fs::remove_dir_all(job.shard_folder(1)).unwrap();
    fs::rename(backup(&job, 1), job.shard_folder(1)).unwrap();
    job.start_all();
    assert!(job.wait_for_step(1) > 50, "it began again from zero");
    job.finish();
    assert_same_bits(&job);
}

#[test]
fn a_cache_that_is_damaged_under_a_running_trainer_is_rebuilt() {
    for damage in [cut_short, flip_bytes] {
        let mut job = Job::started(1, 2);
        job.wait_for_step(60);
        damage(&job.output("trainer-0/train.cache"));
        job.wait_for("train.cache is damaged; building it again");
        assert_eq!(job.finish()["restarts"], 0);
        assert_same_bits(&job);
    }
}

#[test]
fn a_finished_job_that_has_lost_a_file_finishes_again_and_still_refuses_other_settings() {
    let mut job = Job::started(1, 2);
    job.finish();
    for name in ["trainer-0/result.json", "trainer-1/result.json", "trainer-1/inputs.json"] {
        cut_short(&job.output(name));
        job.start_all();
        assert_eq!(job.finish()["steps"], 600);
        assert_same_bits(&job);
    }
    delete(&job.output("trainer-0/settings.json"));
    job.start(Shard(0));
    job.start_with(Rank(0), "--num_passes 3");
    job.assert_exit(Rank(0), 2, "--num_passes 2, but this run has 3");
}

#[test]
fn a_trainer_that_has_lost_its_list_of_inputs_still_refuses_other_data() {
    let mut job = Job::new(1, 1);
    job.start(Shard(0));
    job.start_with(Rank(0), "--own_data");
    job.wait_for_step(60);
    job.kill(Rank(0));
    delete(&job.output("trainer-0/inputs.json"));
    fs::write(job.data(), fs::read_to_string(job.data()).unwrap() + "1,u1,i1,1\n").unwrap();
    job.start_with(Rank(0), "--own_data");
    job.assert_exit(Rank(0), 2, "data.csv");
}

#[test]
fn a_lost_run_record_does_not_let_lost_checkpoints_pass_for_a_new_job() {
    let mut job = Job::started(1, 1);
    job.wait_for_step(60);
    job.roles().into_iter().for_each(|role| job.kill(role));
    job.start_with(Shard(0), "--save_dir mistyped");
    for damage in [flip_bytes, delete] {
        damage(&job.output("trainer-0/run.json"));
        job.start(Rank(0));
        job.assert_exit(Rank(0), 3, "was part of a job, but the pservers hold none");
    }
}
