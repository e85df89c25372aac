//! The example models, and all that happens between passes, under kills.

use std::fs;

use serde_json::Value;

use super::job::{Job, Role::*};

const TWO_TOWER: &str = include_str!("../../examples/two_tower.toml");

/// Runs a job of 600 steps in two passes twice, once undisturbed and once with kills, and checks
/// that the models are equal. Returns both jobs, the undisturbed one first.
fn kill_a_pserver_and_each_trainer(model: &str, flags: &str) -> [Job; 2] {
    let mut undisturbed = Job::started_with_model(model, flags);
    let expected = undisturbed.finish();
    assert_eq!(expected["steps"], 600);

    // This job also has another number of threads, which must make no difference.
    let mut job = Job::started_with_model(model, &format!("{flags} --trainer_count 2"));
    job.wait_for_step(70);
    job.restart(Shard(1));
    job.wait_for_step(180);
    job.restart(Rank(1));
    job.wait_for_step(301);
    job.restart(Rank(0));
    assert_eq!(job.finish()["test"], expected["test"]);
    assert!(job.model() == undisturbed.model(), "the model differs from an undisturbed run's");
    [undisturbed, job]
}

fn history(job: &Job, event: &str, key: &str) -> Vec<Value> {
    let lines = fs::read_to_string(job.output("history.jsonl")).unwrap();
    let entries = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    entries.filter(|entry| entry["event"] == event).map(|entry| entry[key].clone()).collect()
}

#[test]
fn two_towers_keep_their_bits_their_passes_and_their_history() {
    let model = format!(
        "{TWO_TOWER}[schedule]\nkind = 'cosine'\nwarmup = 9\n[regularization]\nclip_norm = 0.5"
    );
    let flags =
        "--train_data data.csv --test_data data.csv --saving_period 1 --group user=user,age";
    let [undisturbed, job] = kill_a_pserver_and_each_trainer(&model, flags);
    let pass =
        |job: &Job, name: &str| fs::read(job.output(name).join("model.safetensors")).unwrap();
    assert!(pass(&job, "pass-00000") == pass(&undisturbed, "pass-00000"));
    assert!(pass(&job, "pass-00000") != job.model() && pass(&job, "pass-00001") == job.model());

    assert_eq!(history(&job, "test", "step"), [300, 600]);
    assert_eq!(history(&job, "test", "auc"), history(&undisturbed, "test", "auc"));
    assert_eq!(
        history(&job, "training", "step"),
        Vec::from_iter([1].into_iter().chain((2..=600).step_by(2)))
    );
    let causes = history(&job, "recovery", "cause");
    assert_eq!([&causes[0], &causes[causes.len() - 1]], ["pserver_restarted", "trainer_restarted"]);
    let page = fs::read_to_string(job.output("history.html")).unwrap();
    assert!(page.contains(": a pserver was restarted, and caught up</title>"));
    assert!(history(&undisturbed, "recovery", "cause").is_empty());
}

#[test]
fn dssm_keeps_its_bits() {
    kill_a_pserver_and_each_trainer(
        include_str!("../../examples/dssm.toml"),
        "--train_data generated:2400",
    );
}

#[test]
fn a_narrow_alexnet_keeps_its_bits() {
    let narrower = [
        ("227, 227", "67, 67"),
        ("= 4096", "= 32"),
        ("= 384", "= 6"),
        ("= 256", "= 5"),
        ("= 96", "= 4"),
    ];
    let alexnet = include_str!("../../examples/alexnet.toml").to_owned();
    let model = narrower.iter().fold(alexnet, |text, (wide, narrow)| text.replace(wide, narrow));
    kill_a_pserver_and_each_trainer(&model, "--train_data generated:600 --batch_size 1");
}

#[test]
fn a_job_that_starts_from_a_model_loads_it_once_whatever_restarts() {
    let mut first = Job::started_with_model(TWO_TOWER, "--train_data data.csv");
    first.finish();
    let flags = format!(
        "--train_data data.csv --init_model_path {} --seed 2",
        first.output("model.safetensors").display()
    );
    let mut untrained = Job::started_with_model(TWO_TOWER, &format!("{flags} --num_passes 0"));
    assert_eq!(untrained.finish()["steps"], 0);
    let weights = |model: &[u8]| {
        model[8 + u64::from_le_bytes(model[..8].try_into().unwrap()) as usize..].to_vec()
    };
    assert!(weights(&untrained.model()) == weights(&first.model()));

    let [undisturbed, _] = kill_a_pserver_and_each_trainer(TWO_TOWER, &flags);
    // Before the first checkpoint, the job goes back to the load itself.
    let mut early =
        Job::started_with_model(TWO_TOWER, &format!("{flags} --saving_period_by_batches 1000"));
    early.wait_for_step(5);
    early.restart(Rank(0));
    early.finish();
    assert!(early.model() == undisturbed.model());
}
