//! `outrigger demo`: what it shows, and that it leaves nothing behind however it ends.

mod watched;

use std::process::Command;

use tempfile::TempDir;
use watched::{Watched, eventually, outrigger, processes_with, run, signal};

/// The demo's `TMPDIR`. Its name is on the command line of every process that the demo starts.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn demo(&self, arguments: &str) -> Command {
        let mut command = outrigger(arguments);
        command.env("TMPDIR", self.0.path());
        command
    }

    fn processes(&self, word: &str) -> Vec<u32> {
        processes_with(&[self.0.path().to_str().unwrap(), word])
    }

    /// A demo that cannot finish, since its trainer 1 is frozen, and that trainer's id.
    fn stalled_demo(&self) -> (Watched, u32) {
        let demo = Watched::start(&mut self.demo("demo"));
        let freeze = || self.processes("--trainer_id=1").pop().filter(|&id| signal("STOP", id));
        (demo, eventually("a trainer", freeze))
    }

    #[track_caller]
    fn assert_clean(&self) {
        assert_eq!(self.processes(""), [0; 0]);
        assert_eq!(self.0.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn a_killed_pserver_leaves_the_model_unchanged_and_the_story_says_so() {
    let scratch = Scratch::new();
    let report = run(&mut scratch.demo("demo --json")).json();
    scratch.assert_clean();
    assert_eq!(report["transport"], "tcp");
    assert_eq!(report["kills"], 1);
    assert_eq!(report["identical"], true);
    assert_eq!(report["digest"], report["undisturbed_digest"]);
    assert!(report["replayed_steps"].as_u64().unwrap() > 0, "{report}");
    // scikit-learn's perceptron reaches 0.964 to 0.972 on this split.
    assert!(report["test"]["accuracy"].as_f64().unwrap() > 0.95, "{report}");

    // Other ports, another folder and another moment of death give the same file again.
    let story = run(&mut scratch.demo("demo"));
    assert_eq!((story.status, story.log), (Some(0), vec![]));
    let (mut rest, digest) = (story.stdout.as_str(), report["digest"].as_str().unwrap());
    for words in [
        "1438 images to train on and 359 to test",
        "Alpaydin",
        "test accuracy",
        "SIGKILL",
        "reconnecting",
        "replaying",
        "test accuracy",
        digest,
        digest,
        "identical",
    ] {
        rest = rest.split_once(words).unwrap_or_else(|| panic!("{words}: {}", story.stdout)).1;
    }
}

#[test]
fn ctrl_c_leaves_no_process_and_no_folder() {
    let scratch = Scratch::new();
    let (demo, _) = scratch.stalled_demo();
    assert!(signal("INT", demo.process.id()));
    demo.end().assert_failed(130, "stopped by SIGINT");
    scratch.assert_clean();
}

#[test]
fn sigkill_leaves_no_process() {
    let scratch = Scratch::new();
    let (demo, _) = scratch.stalled_demo();
    assert_eq!(scratch.processes("\0pserver\0").len(), 2);
    assert!(signal("KILL", demo.process.id()));
    eventually("every process to go", || scratch.processes("").is_empty().then_some(()));
}

#[test]
fn a_child_that_fails_is_named_with_its_last_line() {
    let scratch = Scratch::new();
    let (demo, trainer) = scratch.stalled_demo();
    assert!(signal("KILL", trainer));
    demo.end().assert_failed(1, "trainer 1 ended with signal: 9 (SIGKILL); its last line: ");
    scratch.assert_clean();
}
