//! One node: restarts, failures and signals.

use std::fs;

use crate::job::{Job, count};
use crate::watched::eventually;

const TWO_BY_TWO: &str = "--num_pservers 2 --num_trainers 2";

#[test]
fn a_killed_pserver_and_trainer_are_restarted_and_the_bits_stay() {
    let job = Job::new();
    let flags = format!("{TWO_BY_TWO} --test_data data.csv --ports_num 2 --ports_num_for_sparse 1");
    let node = job.start_held(&flags);
    job.signal("KILL", "pserver-1");
    job.signal("TERM", "--trainer_id=0");
    let ending = node.end();
    let report = ending.json();
    assert_eq!(
        [&report["steps"], &report["samples"], &report["process_restarts"]],
        [2000, 4000, 2]
    );
    assert!(report["reconnects"].is_u64() && report["test"]["auc"].as_f64().unwrap() > 0.99);
    assert_eq!((count(&ending, "started pserver 1"), count(&ending, "started pserver 0")), (2, 1));
    assert_eq!(job.processes(""), [0; 0]);

    let undisturbed = Job::new();
    undisturbed.run("--num_trainers 2 --test_data data.csv").json();
    assert!(job.model() == undisturbed.model());

    let again = job.run(&flags);
    assert_eq!((again.json()["steps"].as_u64(), count(&again, "step=")), (Some(2000), 0));
}

#[test]
fn wrong_input_is_not_tried_again() {
    let job = Job::new();
    job.write("data.csv", "age,label\n1,0\n2,1\n3\n");
    let ending = job.run(TWO_BY_TWO);
    ending.assert_failed(2, "error: trainer ");
    ending.assert_failed(2, "data.csv:4");
    assert_eq!((count(&ending, "restart "), job.processes("").len()), (0, 0));
    assert!(ending.stdout.starts_with(r#"{"error":"trainer "#), "{}", ending.stdout);
}

#[test]
fn a_job_that_diverges_names_the_rank_and_not_those_that_it_ended() {
    let job = Job::new();
    let model = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/linear.toml"));
    let rate = |line| if str::starts_with(line, "rate") { "rate = 1e30" } else { line };
    job.write("model.toml", &model.unwrap().lines().map(rate).collect::<Vec<_>>().join("\n"));
    let ending = job.run(&format!("{TWO_BY_TWO} --config model.toml"));
    ending.assert_failed(3, "is not finite");
    let last = ending.log.last().unwrap();
    let rank = &last.strip_prefix("error: trainer ").unwrap()[..1];
    assert!(last.contains(&format!(": rank {rank} ended the job")), "{last}");
    assert_eq!(count(&ending, "restart "), 0);
}

#[test]
fn a_signal_stops_every_child_and_the_same_command_carries_on() {
    let job = Job::new();
    let node = job.start_held(TWO_BY_TWO);
    job.signal("STOP", "pserver-0");
    node.signal("INT");
    let ending = node.end();
    ending.assert_failed(130, "error: stopped by SIGINT; run the same command to carry on");
    assert_eq!((count(&ending, "restart "), job.processes("").len()), (0, 0));

    let resumed = job.run(TWO_BY_TWO);
    assert_eq!((resumed.json()["steps"].as_u64(), count(&resumed, "step=2 ")), (Some(2000), 0));
    job.assert_same_bits();
}

#[test]
fn a_schedulers_warning_signal_stops_the_job_cleanly() {
    let job = Job::new();
    let node = job.start_held(TWO_BY_TWO);
    node.signal("USR1");
    let ending = node.end();
    ending.assert_failed(138, "error: stopped by SIGUSR1; run the same command to carry on");
    assert_eq!((count(&ending, "restart "), job.processes("").len()), (0, 0));
}

#[test]
fn a_second_launch_in_the_same_folder_is_refused_and_harms_nobody() {
    let job = Job::new();
    let node = job.start_held(TWO_BY_TWO);
    let second = job.run(TWO_BY_TWO);
    second.assert_failed(2, "is in use by another launch");
    assert_eq!(count(&second, "started "), 0);
    assert_eq!(node.end().json()["process_restarts"], 0);
    job.assert_same_bits();
}

/// Takes the folders of these pservers away, and kills the pservers.
fn lose_folders(job: &Job, pservers: &[&str]) {
    pservers.iter().for_each(|pserver| job.signal("STOP", pserver));
    for pserver in pservers {
        // Moved in one step, since the pserver may still be writing there.
        fs::rename(job.path("out").join(pserver), job.path(pserver)).unwrap();
    }
    pservers.iter().for_each(|pserver| job.signal("KILL", pserver));
}

#[test]
fn a_pserver_that_lost_its_folder_fetches_it_and_no_trainer_is_restarted() {
    let job = Job::new();
    let node = job.start_held(TWO_BY_TWO);
    lose_folders(&job, &["pserver-1"]);
    let ending = node.end();
    assert_eq!(ending.json()["process_restarts"], 1);
    assert_eq!(count(&ending, "fetched the checkpoints of steps"), 1);
    job.assert_same_bits();
}

#[test]
fn pservers_that_lost_both_copies_end_the_job_and_one_is_named() {
    let job = Job::new();
    let node = job.start_held(TWO_BY_TWO);
    lose_folders(&job, &["pserver-0", "pserver-1"]);
    let ending = node.end();
    ending.assert_failed(3, "out/pserver-");
    assert_eq!(count(&ending, "started trainer"), 2);
}

#[test]
fn a_killed_launch_leaves_no_orphan() {
    let job = Job::new();
    let node = job.start_held(TWO_BY_TWO);
    assert_eq!(job.processes("").len(), 5);
    job.signal("STOP", "--trainer_id=1");
    node.signal("KILL");
    eventually("the children to die", || job.processes("").is_empty().then_some(()));
}
