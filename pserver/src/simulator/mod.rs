//! Runs the shipped shard, client, link and frame code on a virtual clock, network, disk and memory.
//!
//! One seed decides the job, every delay, every id and every fault. `SEEDS=7` replays one seed with
//! its log and timeline, and `SEEDS=0..200000` runs a range.

mod cases;
mod disk;
mod faults;
mod losses;
mod machine;
mod memory;
mod moves;
mod network;
mod object_store;
mod plan;
mod pserver;
mod rewritten;
mod rng;
mod scenario;
mod trainer;
mod workload;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::thread;

use cases::CASES;
use plan::Fault;
use world::{References, World};

/// How often each fault fired, and in how many seeds each hard case arose.
type Coverage = BTreeMap<String, u64>;

const DEFAULT_SEEDS: Range<u64> = 0..2000;

fn chosen_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return DEFAULT_SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is N or FROM..TO");
    match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    }
}

/// Runs seeds until none is left or one has failed, and gives the seed that failed.
fn run_seeds(seeds: &Mutex<Range<u64>>, coverage: &Mutex<Coverage>) -> Option<u64> {
    let mut references = References::default();
    loop {
        let seed = seeds.lock().unwrap().next()?;
        let run = AssertUnwindSafe(|| World::new(seed).run(&mut references));
        let Ok(report) = panic::catch_unwind(run) else {
            // This stops the other threads too.
            *seeds.lock().unwrap() = 0..0;
            return Some(seed);
        };
        let mut coverage = coverage.lock().unwrap();
        for name in report.faults_and_cases {
            *coverage.entry(name).or_default() += 1;
        }
    }
}

#[test]
fn no_fault_changes_the_result() {
    let chosen = chosen_seeds();
    let count = chosen.end - chosen.start;
    if count == 1 {
        let log =
            tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_test_writer();
        log.with_ansi(false).without_time().with_target(false).init();
    }
    let (seeds, coverage) = (Mutex::new(chosen), Mutex::default());
    let failed = thread::scope(|scope| {
        let threads = thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> =
            (0..threads).map(|_| scope.spawn(|| run_seeds(&seeds, &coverage))).collect();
        workers.into_iter().filter_map(|worker| worker.join().unwrap()).min()
    });
    if let Some(seed) = failed {
        panic!(
            "seed {seed} failed; replay it with SEEDS={seed} cargo test -p outrigger-pserver --lib no_fault"
        );
    }

    let coverage = coverage.into_inner().unwrap();
    println!("{count} seeds are clean: {coverage:#?}");
    if count >= DEFAULT_SEEDS.end {
        let faults = Fault::ALL.map(|fault| format!("{fault:?}"));
        for name in faults.into_iter().chain(CASES.map(String::from)) {
            assert!(coverage.contains_key(&name), "never happened: {name}");
        }
    }
}

#[test]
fn a_seed_gives_the_same_trace_and_the_same_files_twice() {
    let mut references = References::default();
    for seed in 0..40 {
        let first = World::new(seed).run(&mut references);
        let second = World::new(seed).run(&mut references);
        assert_eq!(first, second, "seed {seed}");
    }
}
