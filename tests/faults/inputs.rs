//! Files that arrive, go or differ while a job runs.

use std::fs;

use super::job::{Job, Role::*};

const CTR: &str = include_str!("../../examples/ctr.toml");

/// Starts a job whose training data is the folder `logs`.
fn on_a_folder(flags: &str) -> Job {
    let mut job = Job::with_model(2, CTR, &format!("--train_data logs{flags}"));
    fs::create_dir(job.data().with_file_name("logs")).unwrap();
    fs::copy(job.data(), job.data().with_file_name("logs/2.csv")).unwrap();
    job.start_all();
    job
}

/// Kills a trainer and removes its folder, as if its host had been replaced.
fn lose_folder(job: &mut Job, rank: usize) {
    job.kill(Rank(rank));
    fs::remove_dir_all(job.output(&format!("trainer-{rank}"))).unwrap();
}

#[test]
fn a_file_that_arrives_later_changes_no_bit_even_if_a_folder_is_lost() {
    for flags in ["", " --own_data"] {
        let mut undisturbed = on_a_folder(flags);
        undisturbed.finish();

        let mut job = on_a_folder(flags);
        job.wait_for_step(120);
        fs::write(job.data().with_file_name("logs/1.csv"), "age,user,item,label\n3,u1,i1,0\n")
            .unwrap();
        job.restart(Rank(1));
        for (step, rank) in [(220, 1), (320, 0)] {
            job.wait_for_step(step);
            lose_folder(&mut job, rank);
            job.start(Rank(rank));
        }
        job.finish();
        assert!(job.model() == undisturbed.model(), "{flags}");
    }
}

#[test]
fn a_trainer_that_has_lost_its_folder_is_refused_with_other_data() {
    for flags in ["", " --own_data"] {
        let mut job = on_a_folder(flags);
        job.wait_for_step(120);
        lose_folder(&mut job, 1);
        let (file, data) =
            (job.data().with_file_name("logs/2.csv"), fs::read_to_string(job.data()).unwrap());
        fs::write(&file, data.replace("\n3,", "\n4,")).unwrap();
        job.start(Rank(1));
        job.assert_exit(Rank(1), 2, "has --train_data file 1 logs/2.csv");

        fs::write(file, data).unwrap();
        job.start(Rank(1));
        job.finish();
    }
}

#[test]
fn a_job_no_longer_needs_the_model_that_it_has_loaded() {
    let mut first = Job::started_with_model(CTR, "--train_data data.csv");
    first.finish();
    let flags = format!("--train_data data.csv --init_model_path {}", first.output("").display());
    let mut undisturbed = Job::started_with_model(CTR, &flags);
    undisturbed.finish();

    let mut job = Job::started_with_model(CTR, &flags);
    job.wait_for_step(120);
    fs::remove_dir_all(first.output("")).unwrap();
    job.restart(Rank(1));
    job.wait_for_step(220);
    lose_folder(&mut job, 0);
    job.start(Rank(0));
    job.finish();
    assert!(job.model() == undisturbed.model());
}
