//! A second day on other shards, and a pserver that runs out of memory.

use std::fs;

use super::job::{Job, Role::*};

const CTR: &str = include_str!("../../examples/ctr.toml");

fn with_embedding_keys(keys: &str) -> String {
    let model = CTR.replace("width = 8\n", &format!("width = 8\n{keys}\n"));
    assert_ne!(model, CTR);
    model
}

/// A job that continues `first` on data of mostly new users, whose ages would be scaled differently
/// from the first day's.
fn second_day(shards: usize, model: &str, first: &Job) -> Job {
    let flags = format!("--train_data data.csv --init_model_path {}", first.output("").display());
    let job = Job::with_model(shards, model, &flags);
    let row =
        |row: u32| format!("{},u{},i{},{}\n", row % 50, 90 + row * 7 % 211, row % 31, row % 31 % 2);
    let rows: String = (0..2400).map(row).collect();
    fs::write(job.data(), format!("age,user,item,label\n{rows}")).unwrap();
    job
}

#[test]
fn a_second_day_has_the_same_bits_on_two_shards_and_on_five_with_kills() {
    let model = with_embedding_keys("admit_after = 2\nevict_after = 60");
    let mut first = Job::started_with_model(&model, "--train_data data.csv");
    first.finish();

    let mut on_two = second_day(2, &model, &first);
    on_two.start_all();
    assert_eq!(on_two.finish()["steps"], 600);
    assert!(on_two.model() != first.model());

    let mut on_five = second_day(5, &model, &first);
    on_five.start_all();
    on_five.wait_for_step(3);
    on_five.restart(Rank(1));
    on_five.wait_for_step(130);
    on_five.restart(Shard(3));
    on_five.finish();
    assert!(on_five.model() == on_two.model());

    // With no training, the whole file is the first day's: weights and encoding.
    let mut untrained = second_day(3, &model, &first);
    untrained.roles().into_iter().for_each(|role| {
        untrained.start_with(role, if matches!(role, Rank(_)) { "--num_passes 0" } else { "" });
    });
    untrained.finish();
    assert!(untrained.model() == first.model());
}

#[test]
fn a_second_day_that_cannot_continue_the_first_is_refused() {
    let mut first = Job::started_with_model(CTR, "--train_data data.csv");
    first.finish();
    let refused = |model: &str, words: &str| {
        let mut job = second_day(1, model, &first);
        job.start(Rank(0));
        job.assert_exit(Rank(0), 2, words);
    };
    refused(&CTR.replace("width = 8", "width = 9"), "keep the shape");
    fs::remove_dir_all(first.shard_folder(1)).unwrap();
    fs::remove_dir_all(first.shard_folder(0).join("copy-of-shard-1")).unwrap();
    refused(CTR, "or start from the weights alone");
}

#[test]
fn pushes_count_against_the_memory_limit() {
    let model = include_str!("../../examples/mlp.toml").replace("width = 256", "width = 40000");
    let mut job = Job::with_model(1, &model, "--train_data data.csv");
    // The weights and Adam's state take 74 MiB, and each of the two pushes 25.
    job.start_with(Shard(0), "--memory_limit 140MiB");
    [Rank(0), Rank(1)].into_iter().for_each(|role| job.start(role));
    job.assert_exit(Shard(0), 3, "has outgrown its pserver");
    assert!(job.shard_folder(0).join("000000000000.checkpoint").exists(), "the weights alone fit");
}

#[test]
fn a_full_pserver_warns_and_stops_the_job_which_goes_on_with_more_memory() {
    let model = "[optimizer]\nkind = 'adagrad'\nrate = 0.01\n\
                 [[layer]]\nname = 'wide'\nkind = 'embedding'\ninput = 'categories'\nwidth = 8192\n\
                 [[layer]]\nname = 'out'\nkind = 'dense'\ninput = 'wide'\nwidth = 'logits'\n\
                 [loss]\nkind = 'cross_entropy'\ninput = 'out'";
    let job_with = |limit: &str| {
        let mut job = Job::with_model(1, model, "--train_data data.csv --num_passes 1");
        let rows: String = (0..1600).map(|row| format!("u{row},{}\n", row % 2)).collect();
        fs::write(job.data(), format!("user,label\n{rows}")).unwrap();
        job.start_with(Shard(0), limit);
        [Rank(0), Rank(1)].into_iter().for_each(|role| job.start(role));
        job
    };
    let mut undisturbed = job_with("");
    undisturbed.finish();

    let mut job = job_with("--memory_limit 110MiB");
    job.assert_exit(Rank(0), 3, "table \"wide\" has outgrown its pserver");
    job.assert_exit(Rank(1), 3, "raise --memory_limit");
    assert!(job.log(Shard(0)).contains("memory is running out"));
    job.assert_exit(Shard(0), 3, "--memory_limit is 110 MiB");
    job.start_all();
    assert!(job.finish()["steps"] == 200 && job.model() == undisturbed.model());
}
