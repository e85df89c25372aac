//! Runs the commands of `docs/tutorial.md` as a reader would, and checks what the page promises.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

const TUTORIAL: &str = include_str!("../docs/tutorial.md");
/// The commands take a few seconds on an idle machine.
const TIMEOUT_SECONDS: &str = "300";

/// Joins the page's `sh` code blocks into one script.
fn script() -> String {
    let code_blocks = TUTORIAL.split("```").skip(1).step_by(2);
    code_blocks.filter_map(|block| block.strip_prefix("sh\n")).collect()
}

/// Runs the script in `folder`, with the built binary first on `PATH`, and returns its stdout.
fn run_script(folder: &Path) -> String {
    let binary = Path::new(env!("CARGO_BIN_EXE_outrigger"));
    let mut search_path = vec![binary.parent().unwrap().to_owned()];
    search_path.extend(env::split_paths(&env::var_os("PATH").unwrap()));
    fs::write(folder.join("tutorial.sh"), script()).unwrap();

    // At the deadline, `timeout` signals its whole process group, so no job outlives the test.
    let output = Command::new("timeout")
        .args(["--kill-after=15", TIMEOUT_SECONDS])
        .args(["bash", "-e", "-u", "-o", "pipefail", "tutorial.sh"])
        .current_dir(folder)
        .env("PATH", env::join_paths(search_path).unwrap())
        .env("OUTRIGGER_TOKEN_DIR", env!("CARGO_TARGET_TMPDIR"))
        .env_remove("OUTRIGGER_TOKEN")
        .env("OUTRIGGER_TOKEN_DIR", env!("CARGO_TARGET_TMPDIR"))
        .env_remove("OUTRIGGER_LOG")
        .stdin(Stdio::null())
        .output()
        .unwrap();

    let stdout = String::from_utf8(output.stdout).unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    let crash_log = fs::read_to_string(folder.join("outrigger-tutorial/crashed.log"));
    let crash_log = crash_log.unwrap_or_default();
    assert!(output.status.success(), "{}\n{stdout}\n{stderr}\n{crash_log}", output.status);
    stdout
}

#[test]
fn the_tutorial_trains_through_a_crash_and_scores_and_serves_new_rows() {
    let folder = tempfile::tempdir().unwrap();
    let stdout = run_script(folder.path());
    let results = folder.path().join("outrigger-tutorial");

    // The page shows the first rows of the data, which must be the same with every awk.
    let data = fs::read_to_string(results.join("train.csv")).unwrap();
    let first_rows: String = data.split_inclusive('\n').take(4).collect();
    assert!(TUTORIAL.contains(&first_rows), "{first_rows}");

    // The kill came during training, and the page's `grep` shows the recovery.
    assert_eq!(stdout.matches("started pserver 0 pid=").count(), 2, "{stdout}");
    for words in ["killed by SIGKILL", "lost shard 0", "; replaying "] {
        assert!(stdout.contains(words), "{words:?} is missing from:\n{stdout}");
    }
    assert_eq!(stdout.matches("Trained on 100000 samples in 3125 steps.").count(), 2, "{stdout}");

    let hash_of = |job: &str| {
        let suffix = format!("  {job}/model.safetensors");
        stdout.lines().find_map(|line| line.strip_suffix(suffix.as_str())).expect(&stdout)
    };
    assert_eq!(hash_of("crashed"), hash_of("undisturbed"));

    assert!(stdout.lines().any(|line| line.starts_with("AUC ")), "{stdout}");
    assert!(results.join("test.html").exists());

    // The probabilities of a click, by the formula that generates the data.
    let expected =
        [("ad3,10.00", 0.84), ("ad3,90.00", 0.36), ("ad42,10.00", 0.14), ("ad42,90.00", 0.06)];
    let scores = fs::read_to_string(results.join("scores.csv")).unwrap();
    let rows: Vec<&str> = scores.lines().skip(1).collect();
    assert_eq!(rows.len(), expected.len(), "{scores}");
    let [first, second] = [0, 1].map(|row| rows[row].rsplit_once(',').unwrap().1);
    let answer = format!(r#"{{"predictions":[{first},{second}],"step":3125}}"#);
    assert!(stdout.contains(&answer), "{answer} is missing from:\n{stdout}");
    for (row, (kept_columns, probability)) in rows.into_iter().zip(expected) {
        let (columns, score) = row.rsplit_once(',').unwrap();
        let score: f64 = score.parse().unwrap();
        assert_eq!(columns, kept_columns);
        assert!(score > 0.75 * probability && score < 1.15 * probability, "{scores}");
    }
}
