//! `outrigger demo`: what it shows, and that it leaves nothing behind however it ends.

mod watched;

use watched::{Scratch, Watched, eventually, run, signal};

/// A demo that cannot finish, since its trainer 1 is frozen, and that trainer's id.
fn stalled_demo(scratch: &Scratch) -> (Watched, u32) {
    let demo = Watched::start(&mut scratch.outrigger("demo"));
    let freeze = || scratch.processes("--trainer_id=1").pop().filter(|&id| signal("STOP", id));
    (demo, eventually("a trainer", freeze))
}

#[test]
fn a_killed_pserver_leaves_the_model_unchanged_and_the_story_says_so() {
    let scratch = Scratch::new();
    let report = run(&mut scratch.outrigger("demo --json")).json();
    scratch.assert_clean();
    assert_eq!(report["transport"], "tcp");
    assert_eq!(report["kills"], 1);
    assert_eq!(report["identical"], true);
    assert_eq!(report["digest"], report["undisturbed_digest"]);
    assert!(report["replayed_steps"].as_u64().unwrap() > 0, "{report}");
    assert!(report["test"]["accuracy"].as_f64().unwrap() > 0.95, "{report}");

    // Other ports, another folder and another moment of death give the same file again.
    let text_run = run(&mut scratch.outrigger("demo"));
    assert_eq!((text_run.status, text_run.log), (Some(0), vec![]));
    let (mut rest, digest) = (text_run.stdout.as_str(), report["digest"].as_str().unwrap());
    for words in [
        "1440 generated images to train on and 360 to test",
        "test accuracy",
        "SIGKILL",
        "reconnecting",
        "replaying",
        "test accuracy",
        digest,
        digest,
        "identical",
    ] {
        rest = rest.split_once(words).unwrap_or_else(|| panic!("{words}: {}", text_run.stdout)).1;
    }
}

#[test]
fn ctrl_c_leaves_no_process_and_no_folder() {
    let scratch = Scratch::new();
    let (demo, _) = stalled_demo(&scratch);
    assert!(signal("INT", demo.process.id()));
    demo.end().assert_failed(130, "stopped by SIGINT");
    scratch.assert_clean();
}

#[test]
fn sigkill_leaves_no_process() {
    let scratch = Scratch::new();
    let (demo, _) = stalled_demo(&scratch);
    assert_eq!(scratch.processes("\0pserver\0").len(), 2);
    assert!(signal("KILL", demo.process.id()));
    eventually("every process to go", || scratch.processes("").is_empty().then_some(()));
}

#[test]
fn a_child_that_fails_is_named_with_the_cause() {
    let scratch = Scratch::new();
    let (demo, trainer) = stalled_demo(&scratch);
    assert!(signal("KILL", trainer));
    demo.end().assert_failed(1, "error: trainer 1: killed by SIGKILL");
    scratch.assert_clean();
}
