//! `outrigger export`, and jobs that start from what it writes.

#[allow(dead_code, reason = "these tests start no processes that they must look for")]
mod watched;

use std::fs;
use std::process::{Command, Stdio};

use tempfile::TempDir;
use watched::{Ending, Watched, eventually, outrigger, run};

const MODEL: &str = r#"
data = { categorical = ["id"] }
optimizer = { kind = "adam", rate = 0.1 }
loss = { kind = "cross_entropy", input = "score" }
layer = [
    { name = "ids", kind = "embedding", input = "categories", width = 3, rows = 50000 },
    { name = "hidden", kind = "dense", input = "ids", width = 4, activation = "tanh" },
    { name = "score", kind = "dense", input = "hidden", width = "logits" },
]
"#;

/// Holds `declared.toml`, `hashed.toml`, and 100 records whose id gives the label away.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(TempDir::new().unwrap());
        let records: String = (0..100).map(|n| format!("{},{}\n", n % 20 * 7, n % 2)).collect();
        site.write("data.csv", format!("id,label\n{records}"));
        site.write("declared.toml", MODEL);
        site.write("hashed.toml", MODEL.replace(", rows = 50000", ""));
        site
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn names(&self, folder: &str) -> Vec<String> {
        let entries = self.0.path().join(folder).read_dir().unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    fn run(&self, arguments: &str) -> Ending {
        run(outrigger(arguments).arg("--json").current_dir(&self.0))
    }

    /// With no room for a file of over 256 KiB.
    fn run_starved(&self, arguments: &str) -> Ending {
        let mut command = Command::new("bash");
        command.args([
            "-c",
            r#"ulimit -f 256; exec "$@""#,
            "bash",
            env!("CARGO_BIN_EXE_outrigger"),
        ]);
        command.args(arguments.split(' ')).arg("--json").current_dir(&self.0);
        run(command.stdout(Stdio::piped()).stderr(Stdio::piped()))
    }

    /// Gives its address too.
    fn pserver(&self, save_dir: &str) -> (Watched, String) {
        let mut command = outrigger("pserver --port 0 --save_dir");
        let pserver = Watched::start(command.arg(save_dir).current_dir(&self.0));
        let address = |line: String| Some(line.split_once("listening on ")?.1.to_owned());
        let address = eventually("its address", || pserver.log.try_iter().find_map(address));
        (pserver, address)
    }
}

/// Thirty steps.
fn train(model: &str, flags: &str) -> String {
    format!(
        "train --config {model}.toml --train_data data.csv --test_data data.csv --batch_size 10 \
         --num_passes 3 --saving_period_by_batches 8 {flags}"
    )
}

#[test]
fn three_shards_export_what_the_trainer_saved_and_two_of_them_nothing() {
    for model in ["hashed", "declared"] {
        let site = Site::new();
        let (pservers, addresses): (Vec<_>, Vec<_>) =
            ["a", "b", "c"].map(|save_dir| site.pserver(save_dir)).into_iter().unzip();
        let flags = format!("--save_dir job --pservers {}", addresses.join(","));
        site.run(&train(model, &flags)).json();
        pservers.into_iter().for_each(|pserver| assert_eq!(pserver.end().status, Some(0)));

        let before = site.names(".");
        site.run("export --save_dir c a --output out.safetensors")
            .assert_failed(2, "shard 1 of 3 is missing");
        assert_eq!(site.names("."), before);

        let report = site.run("export --save_dir c a --save_dir b --output out.safetensors").json();
        let saved = site.read("job/model.safetensors");
        assert!(site.read("out.safetensors") == saved, "{model}");
        let expected = serde_json::json!(
            {"format": "safetensors", "bytes": saved.len(), "steps": 30, "finished": true}
        );
        assert_eq!(report, expected);
    }
}

#[test]
fn a_damaged_checkpoint_is_named_and_the_one_before_is_exported() {
    let site = Site::new();
    site.run(&train("hashed", "--save_dir job")).json();
    let shard = format!("job/local-pserver/{}", site.names("job/local-pserver")[0]);
    let newest = site.names(&shard).into_iter().rfind(|name| name.ends_with("checkpoint")).unwrap();
    site.write(&format!("{shard}/{newest}"), "");

    let ending = site.run("export --save_dir job --output out.safetensors");
    assert_eq!(ending.json()["finished"], false);
    assert!(ending.log[0].contains(&format!("{newest}\" is damaged")), "{:?}", ending.log);
    assert!(ending.log[1].contains("using step 32"), "{:?}", ending.log);
}

#[test]
fn a_failed_export_says_why_and_keeps_the_earlier_file() {
    let site = Site::new();
    site.run(&train("declared", "--save_dir job")).json();
    site.run(&train("hashed", "--save_dir hashed")).json();
    site.write("out.tar", "earlier");
    let before = site.names(".");

    site.run_starved("export --save_dir job --output out.tar").assert_failed(1, "File too large");
    for (flags, words) in [
        ("--save_dir hashed --output out.tar", r#"a declared size, and "ids" is hashed"#),
        ("--model job --output absent/out.tar", "cannot write absent/out.tar"),
        ("--model job --output job --format paddle", "not a plain file"),
        ("--model job --output out.bin", "pass --format"),
        ("--model data.csv --output out.tar", "not a safetensors file"),
        ("--model job --save_dir job --output out.tar", "cannot be used with"),
        ("--output out.tar", "--save_dir"),
    ] {
        site.run(&format!("export {flags}")).assert_failed(2, words);
    }
    assert_eq!((site.names("."), site.read("out.tar")), (before.clone(), b"earlier".to_vec()));

    site.write(".outrigger-draft-killed", "");
    site.run("export --save_dir job --output out.tar").json();
    site.run("export --model job --output data.csv --format paddle").json();
    assert!(site.read("out.tar") == site.read("data.csv"));
    assert_eq!(site.names("."), before);
}

#[test]
fn failed_saves_leave_no_model_and_cost_no_training() {
    let site = Site::new();
    site.run(&train("declared", "--save_dir undisturbed")).json();
    let (_pserver, address) = site.pserver("shard");
    let command =
        train("declared", &format!("--save_dir job --saving_period 1 --pservers {address}"));

    let starved = site.run_starved(&command);
    starved.assert_failed(1, "File too large");
    assert_eq!(starved.log.iter().filter(|line| line.contains("training goes on")).count(), 3);
    let is_model = |name: &String| name.starts_with("pass-") || name.starts_with("model");
    assert!(!site.names("job").iter().any(is_model));

    let again = site.run(&command);
    assert!(again.json()["steps"] == 30 && !again.log.iter().any(|line| line.contains("step=1 ")));
    assert!(site.read("job/model.safetensors") == site.read("undisturbed/model.safetensors"));
}
