//! Labels, and `--log_format`.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::job::{Job, count};
use crate::watched::{Ending, outrigger, run};

const PROCESSES: [&str; 5] = ["launch", "pserver 0", "trainer 0", "trainer 1", "trainer 2"];

fn objects(ending: &Ending) -> Vec<Value> {
    ending.log.iter().map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[test]
fn every_line_is_whole_and_names_its_process() {
    let ending = Job::new().run("--num_trainers 3");
    ending.json();
    let process = |line: &String| {
        assert_eq!(line.matches("Z  ").count(), 1, "{line}");
        line[27..].split_once(" [").expect(line).1.split_once(" on ").unwrap().0.to_owned()
    };
    assert_eq!(Vec::from_iter(ending.log.iter().map(process).collect::<BTreeSet<_>>()), PROCESSES);
    assert_eq!(count(&ending, "] training step="), 4000, "a line for each batch of one sample");
}

#[test]
fn json_lines_keep_their_fields_and_gain_the_process() {
    let lines = objects(&Job::new().run("--num_trainers 3 --log_format json"));
    let processes: BTreeSet<_> = lines.iter().map(|it| it["process"].as_str().unwrap()).collect();
    assert_eq!(Vec::from_iter(processes), PROCESSES);
    let step =
        lines.iter().find(|line| line["step"] == 7 && line["process"] == "trainer 2").unwrap();
    assert!(step["level"] == "info" && step["loss"].is_f64() && step["host"].is_string(), "{step}");
}

#[test]
fn a_failure_is_json_too_in_any_command_and_before_the_flags_are_read() {
    let endings = [
        (Job::new().run("--log_format=json --train_data absent.csv"), "trainer 0 on "),
        (run(&mut outrigger("--log-format json export --model absent --output a.tar")), "absent"),
        (run(&mut outrigger("bench latency --log_format json --sise 1")), "--sise"),
    ];
    for (ending, words) in endings {
        let last = objects(&ending).pop().unwrap();
        assert!(last["level"] == "error" && last["exit_status"] == 2, "{last}");
        assert!(last["message"].as_str().unwrap().contains(words), "{last}");
    }
}

#[test]
fn a_quiet_job_still_starts_its_trainers_and_logs_nothing() {
    let ending = Job::new().run("OUTRIGGER_LOG=error --batch_size 100");
    assert_eq!((ending.json()["steps"].as_u64(), ending.log), (Some(40), vec![]));
}
