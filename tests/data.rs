//! What `outrigger train` makes of the files that users bring.

#[allow(dead_code, reason = "these tests start no processes that they must look for")]
mod watched;

use std::fs;
use std::io::Write;
use std::process::Command;

use tempfile::TempDir;
use watched::{Ending, Watched, outrigger, run};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/logistic.toml");

/// A temporary folder with data files, in which a logistic model is trained.
struct Job(TempDir);

impl Job {
    fn with(files: &[(&str, &[u8])]) -> Self {
        let folder = TempDir::new().unwrap();
        for (name, content) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        Self(folder)
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = outrigger("train --save_dir output --num_passes 1 --json");
        command.args(["--config", MODEL]).args(flags.split(' ')).current_dir(&self.0);
        command
    }

    fn train(&self, flags: &str) -> Ending {
        run(&mut self.command(flags))
    }

    fn model(&self) -> Vec<u8> {
        fs::read(self.0.path().join("output/model.safetensors")).unwrap()
    }

    /// The keys of the saved model's only embedding.
    fn keys(&self) -> Vec<u64> {
        let model = self.model();
        let (length, rest) = model.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let header: serde_json::Value = serde_json::from_slice(header).unwrap();
        let offset = |end: usize| header["by_category.keys"]["data_offsets"][end].as_u64().unwrap();
        let keys = data[offset(0) as usize..offset(1) as usize].as_chunks().0;
        keys.iter().copied().map(u64::from_le_bytes).collect()
    }

    /// The most memory that a run had, in KiB.
    fn peak_memory(&self, flags: &str) -> u64 {
        let mut trainer = Watched::start(&mut self.command(flags));
        let (status, mut peak) = (format!("/proc/{}/status", trainer.process.id()), 0);
        watched::eventually("the trainer to exit", || {
            let status = fs::read_to_string(&status).unwrap_or_default();
            let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
            peak = line.map_or(peak, |line| line.trim_end_matches("kB").trim().parse().unwrap());
            trainer.process.try_wait().unwrap()
        });
        trainer.end().json();
        peak
    }
}

/// A table of 60 rows, in which a high price and the city give the label away.
fn table(header: &str, unsold: &str, sold: &str) -> String {
    format!("{header}{}", format!("{unsold}{sold}").repeat(30))
}

fn clean() -> String {
    table("price,city,label\n", "1234.5,Köln,0\n", "0.25,New York,1\n")
}

#[track_caller]
fn assert_logged(ending: &Ending, words: &str) {
    assert!(ending.log.iter().any(|line| line.contains(words)), "{:?}", ending.log);
}

#[test]
fn a_spreadsheets_file_trains_to_the_same_bits_as_the_clean_one() {
    let clean = clean();
    let reference = Job::with(&[("train", clean.as_bytes())]);
    let ending = reference.train("--train_data train --test_data train");
    assert_eq!(ending.json()["test"]["accuracy"], 1.0);
    assert_logged(&ending, r#"label column: "label""#);
    assert_logged(&ending, r#"ids in --categorical): "price""#);
    assert_logged(&ending, r#"categorical columns: "city""#);

    let saved = table(
        "\u{feff}Sales in May;;\r\n;;\r\nPrice;City;Label\r\n",
        "1.234,5; Köln ;FALSE\r\n\r\n",
        "0,25;\"New York\";TRUE\r\n",
    );
    let saved: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let reordered = table("label\tcity\tprice\n", "no\tKöln\t1234.5\n", "yes\tNew York\t0.25\n");
    let job = Job::with(&[("train", &saved), ("test", reordered.as_bytes())]);
    assert_eq!(
        job.train("--train_data train --test_data test").json()["test"],
        ending.json()["test"]
    );
    assert!(job.model() == reference.model());
}

#[test]
fn ranks_read_each_line_of_five_files_once() {
    let files: [(&str, &[u8]); 5] = [
        ("data/1", b"0 1:1\n1 2:1\n0 3:1"),
        ("data/2", b"1 4:1\r\n0 5:1\r\n"),
        ("data/3", b""),
        ("data/4", b"1 6:1\n"),
        ("data/5", b"0 7:1\n1 8:1\n0 9:1\n1 10:1\n0 11:1\n"),
    ];
    for ranks in [1, 2, 7] {
        let job = Job::with(&files);
        let pserver =
            Watched::start(outrigger("pserver --port 0 --save_dir output").current_dir(&job.0));
        let address = watched::eventually("the pserver's address", || {
            let line = pserver.log.try_recv().ok()?;
            let port = line.split_once("127.0.0.1:")?.1.split(|c: char| !c.is_ascii_digit()).next();
            Some(format!("127.0.0.1:{}", port?))
        });
        let start = |rank| {
            let cluster =
                format!("--pservers {address} --num_gradient_servers {ranks} --trainer_id {rank}");
            Watched::start(&mut job.command(&format!("--train_data data/* {cluster}")))
        };
        for trainer in (0..ranks).map(start).collect::<Vec<_>>() {
            assert_eq!(trainer.end().json()["samples"], 11);
        }
        assert_eq!(job.keys(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]);
    }
}

#[test]
fn a_bad_line_is_refused_with_file_and_line_or_skipped_and_counted() {
    let clean = clean();
    let reference = Job::with(&[("data.csv", clean.as_bytes())]);
    reference.train("--train_data data.csv").json();
    for (line, problem) in [
        (&b"dear,Oslo,0"[..], r#"column "price" holds numbers, but here it is "dear""#),
        (b"inf,Oslo,0", r#"column "price" holds numbers, but here it is "inf""#),
        (b"3,Oslo,7", r#"the label "7" is unlike"#),
        (b"3,\0\x01,0", "the line holds binary data"),
    ] {
        let job = Job::with(&[("data.csv", &[clean.as_bytes(), line].concat())]);
        job.train("--train_data data.csv").assert_failed(2, &format!("data.csv:62: {problem}"));
        assert!(!job.0.path().join("output/model.safetensors").exists());

        let ending = job.train("--train_data data.csv --skip_bad_lines");
        assert_eq!(ending.json()["samples"], 60);
        assert_logged(&ending, &format!("data.csv:62: {problem}"));
        assert_logged(&ending, "skipped 1 bad line(s), and kept 60");
        assert!(job.model() == reference.model());
    }
}

#[test]
fn ids_of_64_bits_are_kept_exactly_and_a_larger_one_is_a_bad_line() {
    let text =
        "1 2147483648:1\n0 4294967297:1\n1 18446744073709551615:1\n0 18446744073709551616:1\n";
    let job = Job::with(&[("ids", text.as_bytes())]);
    job.train("--train_data ids").assert_failed(2, r#"ids:4: "18446744073709551616:1" has an id"#);
    assert_logged(&job.train("--train_data ids --skip_bad_lines"), "skipped 1 bad line(s)");
    assert_eq!(job.keys(), [1 << 31, (1 << 32) + 1, u64::MAX]);
}

#[test]
fn flags_say_what_cannot_be_inferred() {
    // Only the words of the third column give the label away, and the test has them in a new order.
    let train = table("", "0 7 a+b 1.000\n", "1 7 c+d 1.000\n");
    let job = Job::with(&[("train", train.as_bytes()), ("test", b"0 7 b+a 2\n1 7 d+c 2\n")]);
    let ending = job.train(
        "--train_data train --test_data test --delimiter space --header false --label 1 \
         --categorical 2 --sequences 3 --separator + --ignore 4",
    );
    assert_eq!(ending.json()["test"]["auc"], 1.0);
    assert_eq!(job.keys().len(), 5);
}

#[test]
fn generated_data_can_be_learned() {
    let flags = "--train_data generated:20000,keys=100 --test_data generated:2000,keys=100";
    let ending = Job::with(&[]).train(flags);
    let auc = ending.json()["test"]["auc"].as_f64().unwrap();
    assert!(auc > 0.9, "{auc}");
}

#[test]
fn memory_does_not_grow_with_the_file() {
    // A row of 40 bytes is cached in 168, so even the smaller file fills a shuffle window.
    let rows = format!("{}0\n{}1\n", "a,".repeat(19), "b,".repeat(19)).repeat(95_000);
    let job = Job::with(&[("small", rows.as_bytes())]);
    let mut large = fs::File::create(job.0.path().join("large")).unwrap();
    (0..4).for_each(|_| large.write_all(rows.as_bytes()).unwrap());
    let small = job.peak_memory("--train_data small --save_dir first");
    let large = job.peak_memory("--train_data large --save_dir second");
    assert!(small > 30 << 10 && large < small + (16 << 10), "{small} KiB, then {large} KiB");
}
