//! A job that is set up as PaddlePaddle's were: by its flags and variables, with files of each node's own.

#[allow(dead_code, reason = "these tests start no processes that they must look for")]
mod watched;

use std::fs;
use std::process::Command;

use tempfile::TempDir;
use watched::{Watched, eventually, outrigger, run};

const MODEL: &str = include_str!("../examples/ctr.toml");

/// `node0.csv` has 100 rows in which the colour gives the label away.
fn site() -> TempDir {
    let site = TempDir::new().unwrap();
    let rows = "1,red,yes\n2,blue,no\n".repeat(50);
    fs::write(site.path().join("node0.csv"), format!("size,colour,sold\n{rows}")).unwrap();
    fs::write(site.path().join("model.toml"), format!("{MODEL}\n[schedule]\nkind = 'linear'"))
        .unwrap();
    site
}

fn train(site: &TempDir, flags: &str) -> Command {
    let mut command =
        outrigger("train -config model.toml -save_dir output -batch_size 10 -seed 0x1 --json");
    command.args(flags.split(' ')).current_dir(site);
    command
}

/// Gives its port too.
fn pserver(site: &TempDir, flags: &str) -> (Watched, String) {
    let mut command = outrigger(&format!("pserver -port 0 -save_dir output {flags}"));
    let pserver = Watched::start(command.current_dir(site));
    let port = |line: String| Some(line.split_once("listening on 127.0.0.1:")?.1.to_owned());
    let port = eventually("its port", || pserver.log.try_iter().find_map(port));
    (pserver, port)
}

#[test]
fn trainers_with_files_of_their_own_use_every_record_and_rank_0s_columns() {
    let site = site();
    // By itself it would be refused, for its one label.
    let rows = "no,green,3\n".repeat(250);
    fs::write(site.path().join("node1.csv"), format!("sold,colour,size\n{rows}")).unwrap();
    let (pserver, port) = pserver(&site, "--use_gpu=0");
    let trainers = [0, 1].map(|rank| {
        let flags = format!("--train_data node{rank}.csv --own_data --num_passes 2 --local=0");
        let mut command = train(&site, &flags);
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
    let site = site();
    let (_pserver, port) = pserver(&site, "--num_gradient_servers=3");
    let flags = format!("--train_data node0.csv --pservers 127.0.0.1 --port {port}");
    run(&mut train(&site, &flags)).assert_failed(
        2,
        &format!("(127.0.0.1:{port}): the listener has --num_gradient_servers 3 and the dialler --num_gradient_servers 1"),
    );
}

#[test]
fn only_the_newest_pass_is_kept_if_asked() {
    let site = site();
    fs::create_dir_all(site.path().join("output/pass-00001")).unwrap();
    fs::write(site.path().join("output/pass-00001/notes"), "mine").unwrap();
    let flags = "--train_data node0.csv --num_passes=7 --saving_period=2 --save_only_one=True --dot_period=1";
    let ending = run(&mut train(&site, flags));
    assert_eq!(ending.json()["steps"], 70);
    assert_eq!(ending.log.iter().filter(|line| line.contains("--dot_period")).count(), 1);
    let exists = |path: &str| site.path().join("output").join(path).exists();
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
    let site = site();
    run(train(&site, "--train_data node0.csv").env("PADDLE_PORTS_NUM", "two"))
        .assert_failed(2, "PADDLE_PORTS_NUM: invalid value 'two'");
    fs::write(site.path().join("flags"), "--seed=1\n--num_passes=-3\n").unwrap();
    run(&mut train(&site, "--train_data node0.csv --flagfile=flags"))
        .assert_failed(2, "flags:2: invalid value '-3'");
    run(&mut outrigger("train --config=alexnet.py --use_gpu=1"))
        .assert_failed(2, "docs/from-paddle.md");
}

#[test]
fn flags_without_a_meaning_are_not_in_the_help() {
    let help = run(&mut outrigger("train -help")).stdout;
    assert!(help.contains("--save_only_one") && !help.contains("dot_period"), "{help}");
}
