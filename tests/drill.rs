//! `outrigger drill`: it passes a sound job, fails a wrong one, and leaves nothing behind.

mod watched;

use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use watched::{Ending, Scratch, Watched, eventually, run, signal};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/ctr.toml");
const QUICK_DRILL: &str = "drill --seconds 0.001 --pause 0.01 --outage 0.1";
/// Trainers report the damage on their own connections only, so no second copy may travel.
const LONE_FLIPS: &str = "--burst 1 --num_pservers 1";

fn drill(flags: &str) -> Ending {
    drill_with(flags, |_| {})
}

fn drill_with(flags: &str, adjust: impl FnOnce(&mut Command)) -> Ending {
    let scratch = Scratch::new();
    let mut command = scratch.outrigger(&format!("{QUICK_DRILL} {flags}"));
    adjust(&mut command);
    let ending = run(&mut command);
    scratch.assert_clean();
    ending
}

/// Drills `ctr.toml` on 100 rows, with 5 steps in a pass.
fn drill_model(flags: &str) -> Ending {
    let folder = TempDir::new().unwrap();
    let rows = "1,red,yes\n2,blue,no\n".repeat(50);
    fs::write(folder.path().join("data.csv"), format!("size,colour,sold\n{rows}")).unwrap();
    drill_with(&format!("--train_data data.csv --batch_size 10 --json {flags}"), |command| {
        command.args(["--config", MODEL]).current_dir(&folder);
    })
}

fn report_of_failed(ending: &Ending) -> Value {
    let report: Value = serde_json::from_str(&ending.stdout).unwrap();
    assert_eq!(report["passed"], false);
    report
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn every_kind_of_fault_fires_and_changes_nothing() {
    let report = drill("--json --min_faults 2 --num_pservers 2 --num_trainers 3").json();
    assert_eq!(report["transport"], "tcp");
    assert_eq!([&report["identical"], &report["passed"]], [true, true]);
    assert_eq!(report["digest"], report["undisturbed_digest"]);
    assert_eq!([&report["lost"], &report["doubled"]], [0, 0]);
    assert_eq!([&report["sent"], &report["applied"]], [6 * number(&report["steps"]); 2]);
    assert!(number(&report["kills"]) >= 4, "{report}");

    let timeline = report["timeline"].as_array().unwrap();
    for kind in "kill kill_pserver stop flip cut delay swallow lose_disk damage_file".split(' ') {
        let fired = timeline.iter().filter(|entry| entry["kind"] == kind).count();
        assert!(fired >= 2 && report["faults"][kind]["fired"] == fired, "{kind}: {report}");
    }
    assert!(timeline.iter().all(|entry| entry["seconds_lost"].as_f64() > Some(0.0)), "{report}");
}

#[test]
fn lost_disks_and_damaged_files_change_nothing_with_a_second_copy_or_with_parity() {
    for (flags, kinds) in [
        ("--num_pservers 3", &["lose_disk", "damage_file"][..]),
        ("--num_pservers 1", &["damage_file"]),
    ] {
        let report =
            drill(&format!("--json --min_faults 6 {flags} --faults {}", kinds.join(","))).json();
        assert_eq!([&report["identical"], &report["passed"]], [true, true]);
        assert!(kinds.iter().all(|kind| number(&report["faults"][kind]["fired"]) >= 6), "{report}");
    }
}

#[test]
fn the_receivers_report_each_flip_that_comes_alone() {
    let report = drill(&format!("--json --faults flip {LONE_FLIPS} --min_faults 4")).json();
    assert_eq!([&report["flips"], &report["damage_reports"], &report["kills"]], [4, 4, 0]);
}

#[test]
fn in_shared_memory_kills_and_flips_change_nothing_and_each_lone_flip_is_reported() {
    let report =
        drill(&format!("--json --rdma_tcp shm --faults kill,flip {LONE_FLIPS} --min_faults 6"))
            .json();
    assert_eq!([&report["identical"], &report["passed"]], [true, true]);
    assert!(number(&report["kills"]) >= 6 && number(&report["flips"]) >= 6, "{report}");
    assert_eq!(report["damage_reports"], report["flips"], "{report}");
    for receiver in ["a bit to pserver", "a bit to trainer"] {
        assert!(report["timeline"].to_string().contains(receiver), "{report}");
    }
}

#[test]
fn in_shared_memory_a_drill_outlasts_flips_whose_receivers_are_killed_or_stopped() {
    let report = drill("--json --rdma_tcp shm --burst 8 --min_faults 6").json();
    assert_eq!([&report["identical"], &report["passed"]], [true, true]);
    let kinds: Vec<_> = report["faults"].as_object().unwrap().keys().collect();
    assert_eq!(
        kinds,
        ["damage_file", "flip", "kill", "kill_pserver", "lose_disk", "resize", "stop"]
    );
}

#[test]
fn in_shared_memory_the_trainer_of_a_model_flips_bits_too() {
    let flags =
        format!("--rdma_tcp shm --num_passes 400 {LONE_FLIPS} --faults flip --min_faults 4");
    let report = drill_model(&flags).json();
    assert_eq!([&report["flips"], &report["damage_reports"]], [4, 4]);
    assert!(report["timeline"].to_string().contains("a bit to trainer"), "{report}");
}

#[test]
fn over_encrypted_tcp_kills_and_flips_change_nothing_and_each_lone_flip_is_noticed() {
    let report =
        drill(&format!("--json --encrypt on --faults kill,flip {LONE_FLIPS} --min_faults 4"))
            .json();
    assert_eq!([&report["identical"], &report["passed"]], [true, true]);
    // A flip that lengthens a TLS record may end in 10 s of silence, which is not reported as damage.
    let is_timeout =
        |entry: &&Value| entry["kind"] == "flip" && entry["seconds_lost"].as_f64() > Some(9.0);
    let timeouts = report["timeline"].as_array().unwrap().iter().filter(is_timeout).count() as u64;
    let (flips, reports) = (number(&report["flips"]), number(&report["damage_reports"]));
    assert!(reports > 0 && (flips - timeouts..=flips).contains(&reports), "{report}");
}

#[test]
fn the_text_tells_the_faults_and_the_audit_also_with_no_replay_memory() {
    let text_run = drill("--faults kill_pserver --min_faults 2 --replay_memory 0");
    assert_eq!((text_run.status, text_run.log), (Some(0), vec![]));
    let mut rest = text_run.stdout.as_str();
    for words in [
        "time lost",
        "killed pserver",
        "checkpoint: ",
        "undisturbed",
        "2 processes killed",
        "0 lost, 0 doubled",
        "identical",
    ] {
        rest = rest.split_once(words).unwrap_or_else(|| panic!("{words}: {}", text_run.stdout)).1;
    }
}

#[test]
fn a_push_dropped_or_doubled_on_purpose_is_named() {
    for (sabotage, times, [applied, lost, doubled]) in
        [("drop", 0, [82, 2, 0]), ("double", 2, [86, 0, 2])]
    {
        let ending = drill(&format!("--json --faults stop --sabotage {sabotage}"));
        ending.assert_failed(3, &format!("applied rank 1's push of step 20 {times} times"));
        let report = report_of_failed(&ending);
        let counts = ["sent", "applied", "lost", "doubled"].map(|key| number(&report[key]));
        assert_eq!(counts, [84, applied, lost, doubled]);
        for place in ["dense ledger of shard 0", "sparse ledger of shard 1"] {
            assert!(report["findings"].to_string().contains(place), "{report}");
        }
    }
}

#[test]
fn one_wrong_gradient_shows_in_the_bits() {
    let ending = drill("--json --faults stop --sabotage nudge");
    ending.assert_failed(3, "the bits differ");
    let report = report_of_failed(&ending);
    assert_eq!([&report["lost"], &report["doubled"]], [0, 0]);
    assert_eq!(report["identical"], false);
}

#[test]
fn a_model_of_ones_own_keeps_its_bits_and_its_counts() {
    let report = drill_model("--num_passes 400 --burst 1 --faults kill,kill_pserver,flip").json();
    assert_eq!(report["identical"], true);
    assert_eq!([&report["steps"], &report["sent"], &report["applied"]], [2000, 40_000, 40_000]);
    let timeline = report["timeline"].as_array().unwrap();
    let kill = timeline.iter().find(|entry| entry["kind"] == "kill_pserver").unwrap();
    assert!(number(&kill["checkpoint_bytes"]) > 1000, "{kill}");
}

#[test]
fn a_run_whose_faults_never_fired_fails() {
    let ending = drill_model("--min_checkpoint 1GB");
    ending.assert_failed(1, "0 of 1 planned faults of kind kill fired");
    let report = report_of_failed(&ending);
    assert_eq!(report["identical"], true);
    assert_eq!(report["kills"], 0);
}

#[test]
fn a_trainer_that_fails_for_good_is_named_with_its_last_line() {
    let ending = drill_model("--label price");
    ending.assert_failed(2, "error: trainer ");
    ending.assert_failed(2, "price");
}

#[test]
fn faults_that_cannot_be_had_are_refused() {
    drill("--faults meteor").assert_failed(2, "choose among kill, ");
    drill("--faults lose_disk --num_pservers 1").assert_failed(2, "takes a second pserver");
    for (kind, transport) in [("cut", "rdma"), ("delay", "shm"), ("swallow", "shm")] {
        drill(&format!("--faults flip,{kind} --rdma_tcp {transport}"))
            .assert_failed(2, &format!("{kind} takes a proxy, which carries only TCP"));
    }
}

/// A drill that has stopped one of its processes, for minutes.
fn frozen_drill(scratch: &Scratch) -> Watched {
    let flags = "drill --faults stop --outage 100000 --pause 0.001";
    let drill = Watched::start(&mut scratch.outrigger(flags));
    let is_stopped = |id: &u32| {
        fs::read_to_string(format!("/proc/{id}/status"))
            .is_ok_and(|status| status.contains("(stopped)"))
    };
    eventually("a stopped process", || scratch.processes("").into_iter().find(is_stopped));
    drill
}

#[test]
fn ctrl_c_leaves_no_process_and_no_folder() {
    let scratch = Scratch::new();
    let drill = frozen_drill(&scratch);
    assert!(signal("INT", drill.process.id()));
    drill.end().assert_failed(130, "stopped by SIGINT");
    scratch.assert_clean();
}

#[test]
fn sigkill_leaves_no_process_not_even_a_stopped_one() {
    let scratch = Scratch::new();
    let drill = frozen_drill(&scratch);
    assert_eq!(scratch.processes("").len(), 4);
    assert!(signal("KILL", drill.process.id()));
    eventually("every process to go", || scratch.processes("").is_empty().then_some(()));
}
