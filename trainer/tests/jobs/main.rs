//! Trains on generated data through real pservers.

mod cluster;

use std::fs;

use outrigger_pserver::Severity;
use outrigger_trainer::{Prepared, Result, TrainingReport};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use safetensors::SafeTensors;

use cluster::{Job, Shard, example};

/// Generates lines that are sorted by class. `line` gets the class, and a random number from 0 to
/// 9.
fn generate(rows: u32, classes: u32, line: impl Fn(u32, u32) -> String) -> String {
    let mut generator = ChaCha8Rng::seed_from_u64(7);
    (0..rows).map(|row| line(row * classes / rows, generator.next_u32() % 10) + "\n").collect()
}

/// A wide and deep job on two ranks, which have 11 and 10 batches in each of two passes.
fn uneven_job() -> Job {
    let data = generate(201, 2, |class, noise| {
        format!("{},a{noise},b{},{class}", class * 4 + noise, class + noise)
    });
    Job::new(example("ctr.toml"), &data, 2)
}

fn undisturbed_model() -> Vec<u8> {
    let job = uneven_job();
    job.run(1);
    job.model()
}

fn all_succeed(reports: Vec<Result<TrainingReport>>) -> Vec<TrainingReport> {
    reports.into_iter().map(Result::unwrap).collect()
}

#[test]
fn any_number_of_workers_gives_the_same_bits_with_uneven_shares_dropout_and_a_starting_model() {
    let start = uneven_job();
    start.run(1);
    let models = [5, 2, 1].map(|workers| {
        // The first rank has five batches, and the others have four.
        let mut job = uneven_job();
        job.edit_model("[loss]", "[regularization]\nclip_norm = 0.5\n\n[loss]");
        job.edit_model(
            "name = \"deep\"\nkind = \"dense\"\ninput = \"hidden2\"",
            "name = \"dropped\"\nkind = \"dropout\"\ninput = \"hidden2\"\nrate = 0.5\n\n\
             [[layer]]\nname = \"deep\"\nkind = \"dense\"\ninput = \"dropped\"",
        );
        job.options.init_model = Some(start.options.model_path());
        job.options.trainers = 5.try_into().unwrap();
        job.options.workers = workers.try_into().unwrap();
        assert_eq!(job.run(workers as usize).samples, 402);
        job.model()
    });
    assert!(models[0] == models[1] && models[0] == models[2] && models[0] != start.model());
}

#[test]
fn every_example_learns_every_kind_of_data() {
    let kinds: [fn(u32, u32) -> String; 4] = [
        |class, noise| format!("{}.{noise},{}.{noise},{class}", class & 1, class >> 1),
        |class, noise| format!("a{}\tb{noise}\tclass{class}", class * 2 + noise % 2),
        |class, noise| format!("{noise},a{class},{class}"),
        |class, noise| format!("{class} {class}:0.5 {}:1", 10 + noise),
    ];
    for model in ["logistic.toml", "ctr.toml", "mlp.toml"] {
        for (kind, line) in kinds.into_iter().enumerate() {
            for classes in [2, 3] {
                let mut job = Job::new(example(model), &generate(600, classes, line), 1);
                job.options.checkpoint_period = None;
                let test = job.run(1).test;
                assert!(
                    test.accuracy > Some(0.95),
                    "{model}, kind {kind}, {classes} classes: {test:?}"
                );
                assert_eq!(test.auc.is_some(), classes == 2);
            }
        }
    }
}

#[test]
fn the_saved_model_holds_a_step_worked_out_by_hand() {
    // From zero weights each sample's gradient is ±0.5, and the step divides by 4. Rank 4 has none.
    let mut job = Job::new(
        example("logistic.toml"),
        "1 9:1 5:2\n0 5:1\n1 18446744073709551615:4\n1 9:1\n",
        5,
    );
    job.edit_model("\"adagrad\"\nrate = 0.15", "\"sgd\"\nrate = 1");
    job.edit_model("initial_accumulator = 1e-4", "");
    job.options.passes = Some(1);
    let report = job.run(3);
    assert_eq!((report.steps, report.samples), (1, 4));
    // The logits are 0.75, 0.375, 2.25 and 0.5.
    assert_eq!((report.test.auc, report.test.accuracy), (Some(1.0), Some(0.75)));

    let bytes = job.model();
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    let data = |name| tensors.tensor(name).unwrap().data();
    assert_eq!(tensors.len(), 3);
    assert_eq!(data("by_category.keys"), [5, 9, u64::MAX].map(u64::to_le_bytes).concat());
    assert_eq!(data("by_category.weight"), [0.125, 0.25, 0.5].map(f32::to_le_bytes).concat());
    assert_eq!(data("by_number.bias"), 0.25f32.to_le_bytes());

    let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
    let description: serde_json::Value =
        serde_json::from_str(&header.metadata().as_ref().unwrap()["outrigger"]).unwrap();
    assert_eq!(description["encoding"]["format"], "libsvm");
    assert_eq!(description["encoding"]["classes"], serde_json::json!(["0", "1"]));
}

#[test]
fn the_bits_do_not_depend_on_the_shards() {
    let expected = undisturbed_model();
    for shards in [2, 5] {
        let job = uneven_job();
        let report = job.run(shards);
        assert_eq!((report.steps, report.samples), (22, 402));
        assert!(job.model() == expected, "{shards} shards");
    }
}

#[test]
fn a_trainer_killed_at_any_step_ends_with_the_same_bits() {
    let expected = undisturbed_model();
    // With these periods, checkpoints fall before, on and after the empty step that ends a pass.
    for period in [1, 4] {
        let mut job = uneven_job();
        job.options.checkpoint_period = period.try_into().ok();
        let shards = Shard::start(2);
        let addresses = Shard::addresses(&shards);
        let reports = all_succeed(job.run_with_other_ranks(&addresses, || {
            (1..=22).for_each(|step| job.kill_rank_at(step, 0, &addresses));
            job.run_rank(0, &addresses, drop)
        }));
        assert_eq!((reports[0].samples, reports[1].restarts), (402, 0));
        assert!(job.model() == expected, "period {period}");
    }
}

#[test]
fn trainers_that_cannot_replay_start_over_and_end_with_the_same_bits() {
    let mut job = uneven_job();
    job.options.replay_memory = 0;
    job.options.checkpoint_period = 10.try_into().ok();
    let mut shards = Shard::start(2);
    let addresses = Shard::addresses(&shards);
    let mut crashes = vec![17, 7];
    let reports = all_succeed(job.run_with_other_ranks(&addresses, || {
        job.run_rank(0, &addresses, |progress| {
            if crashes.pop_if(|step| *step == progress.step).is_some() {
                shards[1].restart();
            }
        })
    }));
    assert!(reports[0].restarts >= 2, "{reports:?}");
    assert!(job.model() == undisturbed_model());
}

#[test]
fn a_finished_job_is_reported_again_without_pservers() {
    let job = uneven_job();
    let report = job.run(1);
    assert!(matches!(job.prepare(0), Ok(Prepared::Finished(again)) if again == report));
    assert!(matches!(job.prepare(1), Ok(Prepared::Finished(again)) if again.samples == 402));
}

#[test]
fn a_restart_with_other_settings_or_data_is_refused() {
    let mut job = uneven_job();
    job.options.trainers = 1.try_into().unwrap();
    job.options.workers = job.options.trainers;
    let shards = Shard::start(1);
    job.kill_rank_at(5, 0, &Shard::addresses(&shards));
    let refusal = |job: &Job| {
        let error = job.prepare(0).err().expect("the restart was accepted");
        assert_eq!(error.severity(), Severity::Usage);
        error.to_string()
    };

    job.edit_model("# The deep half.", "");
    assert!(matches!(job.prepare(0), Ok(Prepared::Ready(_))));

    let data = &job.options.train_data[0];
    fs::write(data, "1,a,b,0\n2,a,b,1\n").unwrap();
    assert!(refusal(&job).contains("data.txt, of 16 bytes"));

    job.options.seed = 2;
    assert!(refusal(&job).contains("has --seed 1, but this run has 2"));

    job.edit_model("width = 64", "width = 65");
    assert!(refusal(&job).contains("model.toml, with digest"));
}

#[test]
fn a_rank_with_other_settings_is_refused_and_the_job_goes_on() {
    let (job, mut mismatched) = (uneven_job(), uneven_job());
    mismatched.options.batch_size = 11.try_into().ok();
    let shards = Shard::start(1);
    let addresses = Shard::addresses(&shards);
    all_succeed(job.run_with_other_ranks(&addresses, || {
        job.run_rank(0, &addresses, |progress| {
            if progress.step == 3 {
                let message = mismatched.run_rank(1, &addresses, drop).unwrap_err().to_string();
                assert!(
                    message.starts_with("trainer 0's job has --batch_size 10, but this run has 11"),
                    "{message}"
                );
            }
        })
    }));
}

#[test]
fn a_gradient_that_is_not_finite_ends_every_rank() {
    let mut job = uneven_job();
    job.edit_model("rate = 0.05", "rate = 1e30");
    let shards = Shard::start(2);
    let addresses = Shard::addresses(&shards);
    for outcome in job.run_with_other_ranks(&addresses, || job.run_rank(0, &addresses, drop)) {
        let error = outcome.unwrap_err();
        assert_eq!(error.severity(), Severity::Fatal);
        assert!(error.to_string().contains("at step 1: the gradient of table"), "{error}");
    }
    assert!(!job.options.model_path().exists());
}
