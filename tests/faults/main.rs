//! Whole jobs of real processes, started in any order, killed, stopped and run again.

mod best_pass;
mod inputs;
mod job;
mod large_tables;
mod lost_files;
mod metrics;
#[path = "../../disk/tests/minio/mod.rs"]
mod minio;
mod models;
mod object_store;
mod serving;
mod status;
mod unauthenticated_peers;

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::sync::LazyLock;

use job::{Job, Role::*, eventually};

/// The model of two trainers on one shard, with no fault.
static UNDISTURBED: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut job = Job::started(1, 2);
    let report = job.finish();
    for counter in [
        "reconnects",
        "replayed_steps",
        "restarts",
        "shard_restarts",
        "damaged_frames",
        "seconds_lost",
    ] {
        assert_eq!(report[counter].as_f64(), Some(0.0), "{counter}");
    }
    assert_eq!([&report["steps"], &report["samples"]], [600, 4800]);
    job.model()
});

#[track_caller]
fn assert_same_bits(job: &Job) {
    assert!(job.model() == *UNDISTURBED, "the model differs from an undisturbed run's");
}

#[test]
fn the_bits_are_the_same_on_two_and_on_five_shards() {
    for shards in [2, 5] {
        let mut job = Job::started(shards, 2);
        job.finish();
        assert_same_bits(&job);
    }
}

#[test]
fn processes_may_start_in_any_order_and_seconds_apart() {
    let mut first = Job::started(2, 3);
    first.finish();

    let mut late_shard = Job::new(2, 3);
    [Rank(2), Rank(0), Shard(1), Rank(1)].into_iter().for_each(|role| late_shard.start(role));
    late_shard.wait_for(&format!("for shard 0 ({})", late_shard.address(0)));
    late_shard.start(Shard(0));
    late_shard.finish();
    assert!(late_shard.model() == first.model());

    let mut late_rank = Job::new(2, 3);
    [Rank(2), Shard(1), Shard(0), Rank(0)].into_iter().for_each(|role| late_rank.start(role));
    late_rank.wait_for("for rank 1 (not connected)");
    late_rank.start(Rank(1));
    late_rank.finish();
    assert!(late_rank.model() == first.model());
}

#[test]
fn trainers_stay_up_while_pservers_are_killed_again_and_again() {
    let mut job = Job::started(2, 2);
    for (step, shard) in [(10, 1), (120, 0), (200, 1), (290, 1), (400, 0)] {
        job.wait_for_step(step);
        job.restart(Shard(shard));
        job.wait_for(&format!("shard {shard} ({}) is back", job.address(shard)));
        // The second kill comes in the midst of the replay, or just after it.
        job.restart(Shard(shard));
        job.wait_for(&format!("shard {shard} ({}) is back", job.address(shard)));
    }
    let report = job.finish();
    assert_eq!([&report["shard_restarts"], &report["restarts"]], [10, 0]);
    assert!(
        report["replayed_steps"].as_u64() > Some(0) && report["seconds_lost"].as_f64() > Some(0.0)
    );
    assert_same_bits(&job);
}

#[test]
fn a_trainer_killed_in_mid_pass_resumes_and_the_other_only_replays() {
    let mut job = Job::started(2, 2);
    for step in [130, 370] {
        job.wait_for_step(step);
        job.restart(Rank(1));
    }
    assert_eq!(job.finish()["restarts"], 0);
    assert_same_bits(&job);
}

#[test]
fn a_job_killed_whole_resumes_but_not_on_shortened_data() {
    let mut job = Job::started(2, 2);
    job.wait_for_step(230);
    job.roles().into_iter().for_each(|role| job.kill(role));

    let data = fs::read_to_string(job.data()).unwrap();
    fs::write(job.data(), &data[..data.trim_end().rfind('\n').unwrap()]).unwrap();
    job.start(Rank(1));
    job.assert_exit(Rank(1), 2, "data.csv");

    fs::write(job.data(), data).unwrap();
    job.roles().into_iter().for_each(|role| job.start(role));
    assert!(job.wait_for_step(1) > 100, "it began again from zero");
    job.finish();
    assert_same_bits(&job);
}

#[test]
fn a_trainer_that_gets_sigterm_after_the_other_has_left_knows_of_the_checkpoint() {
    let mut job = Job::started(2, 2);
    job.wait_for_step(120);
    job.signal(Rank(0), libc::SIGTERM);
    job.assert_exit(Rank(0), 143, "stopped by SIGTERM");
    job.signal(Rank(1), libc::SIGTERM);
    eventually(|| job.log(Rank(1)).contains("every shard has a checkpoint").then_some(()));
    job.assert_exit(Rank(1), 143, "stopped by SIGTERM");
    [Rank(0), Rank(1)].into_iter().for_each(|role| job.start(role));
    job.finish();
    assert_same_bits(&job);
}

#[test]
fn a_stopped_trainer_that_was_replaced_is_fenced() {
    let mut job = Job::started(2, 2);
    job.wait_for_step(120);
    job.signal(Rank(1), libc::SIGSTOP);
    job.rename(Rank(1), Replaced);
    job.start(Rank(1));
    job.wait_for_step(300);
    job.signal(Replaced, libc::SIGCONT);
    job.assert_exit(Replaced, 3, "another process has taken rank 1");
    job.finish();
    assert_same_bits(&job);
}

#[test]
fn a_frozen_pserver_is_noticed_and_the_job_goes_on_when_it_thaws() {
    let mut job = Job::started(2, 2);
    job.wait_for_step(120);
    job.signal(Shard(1), libc::SIGSTOP);
    job.wait_for("silent for 10.0s");
    job.signal(Shard(1), libc::SIGCONT);
    assert_eq!(job.finish()["shard_restarts"], 0);
    assert_same_bits(&job);
}

#[test]
fn a_terminated_pserver_exits_cleanly_and_carries_on_when_restarted() {
    let mut job = Job::started(2, 2);
    job.wait_for_step(120);
    job.signal(Shard(0), libc::SIGTERM);
    job.assert_exit(Shard(0), 143, "");
    job.start(Shard(0));
    job.finish();
    assert_same_bits(&job);
}

#[test]
fn a_finished_job_run_again_takes_no_step_and_exits_0() {
    let mut job = Job::started(2, 2);
    let report = job.finish();
    job.roles().into_iter().for_each(|role| job.start(role));
    job.wait_for("already finished");
    assert_eq!(job.finish(), report);
    assert_same_bits(&job);
}

#[test]
fn unauthenticated_peers_at_the_start_and_in_mid_run_change_nothing() {
    let mut job = Job::new(1, 2);
    job.start(Shard(0));
    let mut open_streams = Vec::new();
    let mut send_garbage = |job: &Job| {
        for bytes in [&b""[..], b"abc", b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n"]
        {
            let [_, kept_open] = [(); 2].map(|()| {
                let mut stream = job::eventually(|| TcpStream::connect(job.address(0)).ok());
                stream.write_all(bytes).unwrap();
                stream
            });
            open_streams.push(kept_open);
        }
    };
    send_garbage(&job);
    job.start(Rank(0));
    job.start(Rank(1));
    job.wait_for_step(100);
    send_garbage(&job);
    assert_eq!(job.finish()["reconnects"], 0);
    assert_same_bits(&job);
}

#[test]
fn a_trainer_gives_up_on_a_lost_shard_with_status_1_and_its_address() {
    let mut job = Job::new(1, 1);
    job.start_with(Rank(0), "--reconnect_timeout 0.3");
    job.assert_exit(Rank(0), 1, &format!("shard 0 ({}) unreachable", job.address(0)));

    job.start(Shard(0));
    job::eventually(|| TcpStream::connect(job.address(0)).ok());
    job.start_with(Rank(0), "--reconnect_timeout 3");
    job.wait_for_step(10);
    job.kill(Shard(0));
    job.assert_exit(Rank(0), 1, "then Connection refused");
}

#[test]
fn a_pserver_refuses_a_bad_port_a_taken_port_and_a_folder_in_use() {
    let mut job = Job::started(1, 2);
    job.wait_for_step(10);
    for (flags, words) in [
        ("--port 70000", "70000"),
        ("", "already in use"),
        ("--port 0", "in use by another pserver"),
    ] {
        job.start_with(DuplicateShard, flags);
        job.assert_exit(DuplicateShard, 2, words);
    }
    job.finish();
    assert_same_bits(&job);
}

#[test]
fn a_peer_of_another_job_is_refused_and_the_running_job_unharmed() {
    let mut job = Job::started(1, 2);
    job.wait_for_step(10);
    for (flags, words) in [
        ("--job_name other", r#"job "", not "other""#),
        ("--seed 2", "seed"),
        ("--batch_size 5", "--batch_size"),
    ] {
        job.start_with(Outsider, flags);
        job.assert_exit(Outsider, 2, words);
    }
    assert_eq!(job.finish()["reconnects"], 0);
    assert_same_bits(&job);
}

#[test]
fn a_finished_job_whose_last_checkpoint_is_damaged_finishes_again() {
    let mut job = Job::started(2, 2);
    job.finish();
    let checkpoints = job.shard_folder(1).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let last = checkpoints.filter(|path| path.extension().is_some()).max().unwrap();
    fs::write(last, "").unwrap();

    for shard in 0..2 {
        job.start(Shard(shard));
        job::eventually(|| TcpStream::connect(job.address(shard)).ok());
    }
    job.start(Rank(0));
    // Whichever trainer comes first has the shard repaired, so a later one may find the job finished.
    job.wait_for("joining again");
    job.start(Rank(1));
    job.finish();
    assert_same_bits(&job);
}

#[test]
fn a_job_whose_pservers_lost_their_folders_never_starts_from_zero() {
    let mut job = Job::started(1, 1);
    job.wait_for_step(60);
    job.roles().into_iter().for_each(|role| job.kill(role));
    job.start_with(Shard(0), "--save_dir mistyped");
    job.start(Rank(0));
    job.assert_exit(Rank(0), 3, "mistyped");
}
