//! Jobs that are stopped, and that go on with other numbers of workers and pservers.

use std::fs;

use crate::job::{Job, count};
use crate::watched::{Ending, eventually};

/// Eight ranks have 500 steps in each pass over the data.
const FOUR_PASSES: &str = "--num_passes 4";

/// The steps that trainer 0 has logged, in order.
fn steps(ending: &Ending) -> Vec<u64> {
    let lines = ending.log.iter().filter(|line| line.contains("[trainer 0 "));
    lines
        .filter_map(|line| line.split_once("training step=")?.1.split(' ').next()?.parse().ok())
        .collect()
}

#[test]
fn eight_ranks_keep_their_bits_through_other_workers_and_pservers_and_kills() {
    let undisturbed = Job::new();
    undisturbed.run(&format!("{FOUR_PASSES} --num_trainers 8")).json();

    let job = Job::new();
    let stages = [
        ("--num_trainers 8 --num_pservers 2", 8, 200),
        ("--num_workers 3 --num_pservers 5", 3, 700),
        ("--num_pservers 1", 1, 1200),
    ];
    for (flags, workers, step) in stages {
        let flags = format!("{FOUR_PASSES} {flags}");
        if step > 200 {
            // The whole job dies as the move begins, and again once some shard has been built.
            for words in [["building shard"; 2], ["this is shard", "training step="]] {
                let node = job.start_held_at(step - 400, &flags);
                node.await_line(|line| words.iter().any(|word| line.contains(word)));
                drop(node);
                eventually("the job's end", || {
                    job.processes("--save_dir").is_empty().then_some(())
                });
            }
        }
        let node = job.start_held_at(step, &flags);
        assert_eq!(job.processes("--trainer_id").len(), workers);
        job.signal("KILL", &format!("--trainer_id={}", workers - 1));
        node.signal("INT");
        node.end().assert_failed(130, "stopped by SIGINT");
    }
    let ending = job.run(&format!("{FOUR_PASSES} --num_workers 8 --ports_num 2"));
    assert!(
        ending.json()["steps"] == 2000 && steps(&ending)[0] > 1000,
        "{:?}",
        steps(&ending).first()
    );
    assert!(job.model() == undisturbed.model());
    let shards =
        fs::read_dir(job.path("out")).unwrap().flatten().flat_map(|it| fs::read_dir(it.path()));
    let is_shard = |it: &fs::DirEntry| it.file_name().to_str().unwrap().starts_with("shard-");
    assert_eq!(shards.flatten().flatten().filter(is_shard).count(), 2, "earlier folders remain");
}

#[test]
fn train_goes_on_with_the_job_of_launch_and_a_finished_job_takes_more_nodes() {
    let job = Job::new();
    let node = job.start_held("--num_trainers 2 --num_pservers 3");
    node.signal("TERM");
    node.end().assert_failed(143, "stopped by SIGTERM");
    let launch = job.command("--num_workers 1");
    let mut train = crate::watched::outrigger("train");
    train.args(launch.get_args().skip(1)).current_dir(job.path(""));
    let ending = crate::watched::run(&mut train);
    assert_eq!((count(&ending, "from 3 shards to 1 shard"), count(&ending, "step=1 ")), (1, 0));
    job.assert_same_bits();

    // Trainer 0 has its result and leaves at once, so trainer 1 must move the job itself.
    fs::remove_dir_all(job.path("out/trainer-1")).unwrap();
    job.run("--num_workers 2 --num_pservers 2").json();
    job.assert_same_bits();
}

#[test]
fn one_worker_reproduces_two() {
    let job = Job::new();
    job.run("--num_trainers 2 --num_workers 1").json();
    job.assert_same_bits();
}

#[test]
fn workers_that_the_ranks_cannot_fill_are_refused() {
    let job = Job::new();
    job.run("--num_trainers 2 --num_workers 3").assert_failed(2, "set --num_workers to 2 or less");
    job.run("--num_trainers 2 --num_workers 1 --own_data")
        .assert_failed(2, "each with its own data");
}

#[test]
fn sigterm_loses_no_step_also_if_every_process_gets_it() {
    // No periodic checkpoint comes after step 0.
    const FLAGS: &str = "--num_pservers 2 --num_trainers 2 --saving_period_by_batches 100000";
    for also_signalled in ["no process", "--save_dir"] {
        let job = Job::new();
        let node = job.start_held(FLAGS);
        let children =
            job.processes(also_signalled).into_iter().filter(|&id| id != node.process.id());
        children.for_each(|id| assert!(crate::watched::signal("TERM", id)));
        node.signal("TERM");
        let stopped = node.end();
        stopped.assert_failed(143, "stopped by SIGTERM; run the same command to carry on");

        let resumed = job.run(FLAGS);
        // A trainer that heard of the signal late may have pushed one step that was never applied.
        let (last, next) = (*steps(&stopped).last().unwrap(), steps(&resumed)[0]);
        assert!(
            (last..=last + 1).contains(&next) && count(&stopped, "restart ") == 0,
            "{last}, {next}"
        );
        job.assert_same_bits();
    }
}
