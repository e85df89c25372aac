//! What keeps a job alive, and what still ends it: freezes, many kills, crash loops and hung disks.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use crate::job::{Job, MODEL, count};
use crate::watched::{eventually, run};

/// Each role's name in the log, and a word of its command line. Trainer 0 also writes the model.
const ROLES: [(&str, &str); 3] =
    [("pserver 1", "pserver-1"), ("trainer 0", "--trainer_id=0"), ("trainer 1", "--trainer_id=1")];

/// A file that blocks whoever opens it, as one on a hung file server does.
fn make_fifo(job: &Job, name: &str) {
    assert!(Command::new("mkfifo").arg(job.path(name)).status().unwrap().success());
}

#[test]
fn a_frozen_process_of_any_role_is_replaced_and_the_bits_stay() {
    thread::scope(|scope| {
        for (name, word) in ROLES {
            scope.spawn(move || {
                let job = Job::new();
                let node =
                    job.start_held("--num_pservers 2 --num_trainers 2 --reconnect_timeout 16");
                job.signal("STOP", word);
                let ending = node.end();
                assert_eq!(ending.json()["process_restarts"], 1, "{name}");
                assert_eq!(count(&ending, ": frozen for 8s, and so killed; restart 1 of"), 1);
                assert_eq!(count(&ending, &format!("started {name}")), 2);
                job.assert_same_bits();
            });
        }
    });
}

#[test]
fn a_slow_start_a_blocked_log_and_a_suspended_launch_are_no_freeze() {
    // The sleeps are the faults. Each is longer than the 2 s for which a child may be frozen.
    let long_time = Duration::from_secs(3);
    let job = Job::new();
    make_fifo(&job, "slow.toml");
    let node = job.start("--config slow.toml --reconnect_timeout 4");
    node.await_line(|line| line.contains("started trainer 0"));
    thread::sleep(long_time);
    fs::write(job.path("slow.toml"), fs::read(MODEL).unwrap()).unwrap();
    node.await_hold();
    thread::sleep(long_time);
    node.signal("STOP");
    thread::sleep(long_time);
    node.signal("CONT");
    assert_eq!(node.end().json()["process_restarts"], 0);
}

#[test]
fn a_job_that_advances_outlives_more_kills_of_each_role_than_max_restarts() {
    const FLAGS: &str = "--num_pservers 2 --num_trainers 2 --num_passes 4";
    // More than the steps whose lines fit in the pipes, so each kill comes after a new step.
    const STEPS_BETWEEN_KILLS: u64 = 800;
    let job = Job::new();
    let mut launch = job.command(&format!("{FLAGS} --max_restarts 1")).spawn().unwrap();
    let mut victims = ROLES.into_iter().chain(ROLES);
    let (mut kill_step, mut last_line) = (100, String::new());
    for line in BufReader::new(launch.stderr.take().unwrap()).lines().map(Result::unwrap) {
        if line.contains(&format!("training step={kill_step} "))
            && let Some((_, word)) = victims.next()
        {
            job.signal("KILL", word);
            kill_step += STEPS_BETWEEN_KILLS;
        }
        last_line = line;
    }
    let output = launch.wait_with_output().unwrap();
    assert!(output.status.success(), "{last_line}");
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["process_restarts"], 6);

    let undisturbed = Job::new();
    undisturbed.run(&format!("{FLAGS} --log_period 10000")).json();
    assert!(job.model() == undisturbed.model());
}

#[test]
fn a_crash_loop_of_any_role_slows_down_and_ends_with_its_first_cause() {
    for (name, word) in ROLES {
        // No trainer gets past this file, so the job never takes a step.
        let job = Job::new();
        make_fifo(&job, "never.toml");
        let node =
            job.start("--num_pservers 2 --num_trainers 2 --config never.toml --max_restarts 2");
        let mut dead = Vec::new();
        for signal in ["KILL", "TERM", "KILL"] {
            let is_new = |id: &u32| !dead.contains(id);
            let id = eventually("a restart", || job.processes(word).into_iter().find(is_new));
            job.signal(signal, word);
            dead.push(id);
        }
        let ending = node.end();
        ending.assert_failed(1, &format!("error: {name} on "));
        ending.assert_failed(
            1,
            ": killed by SIGKILL, from outside or for lack of memory; it failed 3 time(s), and \
             --max_restarts is 2",
        );
        assert_eq!(count(&ending, "restart 1 of at most 2 in 100ms"), 1);
        assert_eq!(count(&ending, "restart 2 of at most 2 in 200ms"), 1);
        assert_eq!(job.processes(""), [0; 0]);
    }
}

#[test]
fn a_pserver_that_cannot_save_runs_out_of_restarts_although_the_job_gains_steps() {
    let job = Job::new();
    // Every step adds a row, so the checkpoints soon outgrow the limit, which the data's cache fits.
    let rows: String = (0..4000).map(|row| format!("{},i{row},{}\n", row % 17, row % 2)).collect();
    job.write("data.csv", &format!("age,item,label\n{rows}"));
    let wide = include_str!("../../examples/ctr.toml").replace("width = 8", "width = 128");
    job.write("wide.toml", &wide);
    let launch = job.command("--config wide.toml --max_restarts 3 --log_period 1000");
    let mut limited = Command::new("prlimit");
    limited.arg("--fsize=400000").arg(launch.get_program()).args(launch.get_args());
    limited.envs(launch.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let ending =
        run(limited.current_dir(job.path("")).stdout(Stdio::piped()).stderr(Stdio::piped()));
    ending.assert_failed(1, "error: pserver 0 on ");
    ending.assert_failed(1, "File too large");
    assert_eq!(count(&ending, "started pserver 0"), 4);
}

#[test]
fn a_trainer_whose_disk_hangs_fails_the_job_once_and_names_the_file() {
    let job = Job::new();
    make_fifo(&job, "hung.toml");
    // With a writer that never writes, the trainer can open the file, and then waits in a read.
    let _writer = File::options().read(true).write(true).open(job.path("hung.toml")).unwrap();
    let ending = job.run("--config hung.toml --reconnect_timeout 4");
    ending.assert_failed(1, "error: trainer 0 on ");
    ending.assert_failed(1, "has waited 14s for the disk under");
    ending.assert_failed(1, "hung.toml");
    assert_eq!(count(&ending, "restart "), 0);
}
