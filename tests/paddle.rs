//! A job that is set up as PaddlePaddle's were: by its flags and variables, with files of each node's own.

#[allow(dead_code, reason = "these tests start no processes that they must look for")]
mod watched;

use std::fs;
use std::process::Command;

use tempfile::TempDir;
use watched::{Watched, eventually, outrigger, run};

const MODEL: &str = include_str!("../examples/ctr.toml");

/// A temporary folder with `model.toml` and `node0.csv`, which has 100 rows whose colour determines
/// the label.
fn workspace() -> TempDir {
    let workspace = TempDir::new().unwrap();
    let rows = "1,red,yes\n2,blue,no\n".repeat(50);
    fs::write(workspace.path().join("node0.csv"), format!("size,colour,sold\n{rows}")).unwrap();
    fs::write(workspace.path().join("model.toml"), format!("{MODEL}\n[schedule]\nkind = 'linear'"))
        .unwrap();
    workspace
}

fn train(workspace: &TempDir, flags: &str) -> Command {
    let mut command =
        outrigger("train -config model.toml -save_dir output -batch_size 10 -seed 0x1 --json");
    command.args(flags.split(' ')).current_dir(workspace);
    command
}

/// Starts a pserver, and returns it with its port.
fn pserver(workspace: &TempDir, flags: &str) -> (Watched, String) {
    let mut command = outrigger(&format!("pserver -port 0 -save_dir output {flags}"));
    let pserver = Watched::start(command.current_dir(workspace));
    let port = |line: String| Some(line.split_once("listening on 127.0.0.1:")?.1.to_owned());
    let port = eventually("its port", || pserver.log.try_iter().find_map(port));
    (pserver, port)
}

#[test]
fn trainers_with_files_of_their_own_use_every_record_and_rank_0s_columns() {
    let workspace = workspace();
    // This file alone would be refused, because all its rows have the same label.
    let rows = "no,green,3\n".repeat(250);
    fs::write(workspace.path().join("node1.csv"), format!("sold,colour,size\n{rows}")).unwrap();
    let (pserver, port) = pserver(&workspace, "--use_gpu=0");
    let trainers = [0, 1].map(|rank| {
        let flags = format!("--train_data node{rank}.csv --own_data --num_passes 2 --local=0");
        let mut command = train(&workspace, &flags);
        command.env("PADDLE_PORT", &port).env("PADDLE_INIT_TRAINER_ID", rank.to_string());
        Watched::start(command.env("PADDLE_NUM_GRADIENT_SERVERS", "2"))
    });
    for trainer in trainers {
        let report = trainer.end().json();
        assert_eq!([&report["steps"], &report["samples"]], [50, 700]);
    }
    assert_eq!(pserver.end().status, Some(0));
}

#[test]
fn a_pserver_refuses_a_trainer_with_another_count_and_names_both() {
    let workspace = workspace();
    let (_pserver, port) = pserver(&workspace, "--num_gradient_servers=3");
    let flags = format!("--train_data node0.csv --pservers 127.0.0.1 --port {port}");
    run(&mut train(&workspace, &flags)).assert_failed(
        2,
        &format!("(127.0.0.1:{port}): the listener has --num_gradient_servers 3 and the dialler --num_gradient_servers 1"),
    );
}

#[test]
fn only_the_newest_pass_is_kept_if_asked() {
    let workspace = workspace();
    fs::create_dir_all(workspace.path().join("output/pass-00001")).unwrap();
    fs::write(workspace.path().join("output/pass-00001/notes"), "mine").unwrap();
    let flags = "--train_data node0.csv --num_passes=7 --saving_period=2 --save_only_one=True --dot_period=1";
    let ending = run(&mut train(&workspace, flags));
    assert_eq!(ending.json()["steps"], 70);
    assert_eq!(ending.log.iter().filter(|line| line.contains("--dot_period")).count(), 1);
    let exists = |path: &str| workspace.path().join("output").join(path).exists();
    let paths = [
        "pass-00001/model.safetensors",
        "pass-00001/notes",
        "pass-00003",
        "pass-00005/model.safetensors",
    ];
    assert_eq!(paths.map(exists), [false, true, false, true]);
}

#[test]
fn a_bad_value_is_traced_to_its_variable_or_line() {
    let workspace = workspace();
    run(train(&workspace, "--train_data node0.csv").env("PADDLE_PORTS_NUM", "two"))
        .assert_failed(2, "PADDLE_PORTS_NUM: invalid value 'two'");
    fs::write(workspace.path().join("flags"), "--seed=1\n--num_passes=-3\n").unwrap();
    run(&mut train(&workspace, "--train_data node0.csv --flagfile=flags"))
        .assert_failed(2, "flags:2: invalid value '-3'");
    run(&mut outrigger("train --config=alexnet.py --use_gpu=1"))
        .assert_failed(2, "docs/from-paddle.md");
}

#[test]
fn flags_without_a_meaning_are_not_in_the_help() {
    let help = run(&mut outrigger("train -help")).stdout;
    assert!(help.contains("--save_only_one") && !help.contains("dot_period"), "{help}");
}
