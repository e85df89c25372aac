//! What an earlier release stored must open for good. `ci/freeze` made each folder in `frozen/`, and
//! `bench --save` made each file in `frozen-results/`.

#[allow(dead_code, reason = "these tests start no processes that they must look for")]
mod watched;

use std::fs;
use std::process::Command;

use tempfile::TempDir;
use watched::{Ending, outrigger, run};

const TRAIN: &str = "train --config model.toml --train_data data.csv --test_data data.csv --json";

/// A copy of each frozen folder.
fn releases() -> Vec<TempDir> {
    let frozen = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/frozen")).unwrap();
    let copy = |folder: fs::DirEntry| {
        let (copy, mut command) = (TempDir::new().unwrap(), Command::new("cp"));
        let status = command.arg("-R").arg(folder.path().join(".")).arg(copy.path()).status();
        assert!(status.unwrap().success());
        copy
    };
    let copies: Vec<_> = frozen.flatten().map(copy).collect();
    assert!(!copies.is_empty());
    copies
}

fn run_in(folder: &TempDir, arguments: &str) -> Ending {
    run(outrigger(arguments).current_dir(folder))
}

#[track_caller]
fn assert_has_frozen_scores(release: &TempDir, found: &str) {
    let expected = fs::read_to_string(release.path().join("scores.txt")).unwrap();
    assert_eq!(found.lines().count(), expected.lines().count());
    for (found, expected) in found.lines().zip(expected.lines()) {
        let [found, expected] = [found, expected].map(|score| score.parse::<f64>().unwrap());
        // Matrix products round otherwise on other processors.
        assert!((found - expected).abs() < 1e-5, "{found} and {expected}");
    }
}

#[test]
fn a_saved_model_gives_its_scores() {
    for release in releases() {
        let found = run_in(&release, "predict --model model.safetensors --data data.csv").stdout;
        assert_has_frozen_scores(&release, &found);
    }
}

#[test]
fn checkpoints_export_and_warm_start_to_the_saved_model() {
    for release in releases() {
        let tensors = |name: &str| {
            let file = fs::read(release.path().join(name)).unwrap();
            file[8 + u64::from_le_bytes(file[..8].try_into().unwrap()) as usize..].to_vec()
        };
        run_in(&release, "export --save_dir job --pass last --output again.safetensors --json")
            .json();
        assert!(tensors("again.safetensors") == tensors("model.safetensors"));

        let flags = "--init_model_path job --num_passes 0 --save_dir next";
        run_in(&release, &format!("{TRAIN} {flags}")).json();
        assert!(tensors("next/model.safetensors") == tensors("model.safetensors"));
    }
}

#[test]
fn a_killed_job_resumes_and_counts_each_sample_once() {
    for release in releases() {
        let resumed = run_in(&release, &format!("{TRAIN} --save_dir job --log_period 1000"));
        assert!(!resumed.log.iter().any(|line| line.contains("step=1 ")), "it began from zero");
        let report = resumed.json();
        assert_eq!([&report["steps"], &report["samples"]], [3000, 60_000]);
        assert_eq!(report["test"]["auc"], 1.0);
        // A job with `keep_best` had reached that AUC before it was frozen.
        let [best, kept] =
            ["best.safetensors", "job/model.safetensors"].map(|name| release.path().join(name));
        assert!(!best.exists() || fs::read(best).unwrap() == fs::read(kept).unwrap());
    }
}

#[test]
fn a_saved_model_takes_a_new_column_and_keeps_its_scores() {
    for release in releases() {
        let data = fs::read_to_string(release.path().join("data.csv")).unwrap();
        let site = |(row, line)| {
            if row == 0 { format!("site,{line}\n") } else { format!("s{},{line}\n", row % 3) }
        };
        fs::write(
            release.path().join("data.csv"),
            String::from_iter(data.lines().enumerate().map(site)),
        )
        .unwrap();
        for (start, next) in [("job", "next"), ("model.safetensors", "other")] {
            run_in(
                &release,
                &format!("{TRAIN} --init_model_path {start} --num_passes 0 --save_dir {next}"),
            )
            .json();
            let scored = run_in(&release, &format!("predict --model {next} --data data.csv"));
            assert!(
                scored.log.iter().any(|line| line.contains(r#""site" 100.0%"#)),
                "{:?}",
                scored.log
            );
            assert_has_frozen_scores(&release, &scored.stdout);
        }
    }
}

#[test]
fn saved_benchmark_results_read_back_unchanged_and_can_be_compared() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/frozen-results");
    for name in ["one-transport.json", "several-transports.json"] {
        let bench = |command: String| run(outrigger(&command).current_dir(folder)).json();
        let saved = fs::read(format!("{folder}/{name}")).unwrap();
        let saved: serde_json::Value = serde_json::from_slice(&saved).unwrap();
        assert_eq!(bench(format!("bench report {name} --json")), saved);
        let comparison = bench(format!("bench compare {name} {name} --json"));
        assert_eq!(comparison["changes"][0]["percent_worse"], 0.0);
    }
}
