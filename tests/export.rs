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

/// A temporary folder with `declared.toml`, `hashed.toml`, and 100 records whose id determines the
/// label.
struct Workspace(TempDir);

impl Workspace {
    fn new() -> Self {
        let workspace = Self(TempDir::new().unwrap());
        let records: String = (0..100).map(|n| format!("{},{}\n", n % 20 * 7, n % 2)).collect();
        workspace.write("data.csv", format!("id,label\n{records}"));
        workspace.write("declared.toml", MODEL);
        workspace.write("hashed.toml", MODEL.replace(", rows = 50000", ""));
        workspace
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

    /// Runs a command that cannot write a file of over 256 KiB.
    fn run_with_file_size_limit(&self, arguments: &str) -> Ending {
        let mut command = Command::new("bash");
        command.args([
            "-c",
            r#"ulimit -f 256; exec "$@""#,
            "bash",
            env!("CARGO_BIN_EXE_outrigger"),
        ]);
        command.args(arguments.split(' ')).arg("--json").current_dir(&self.0);
        command.env("OUTRIGGER_TOKEN_DIR", env!("CARGO_TARGET_TMPDIR"));
        run(command.stdout(Stdio::piped()).stderr(Stdio::piped()))
    }

    /// Starts a pserver, and returns it with its address.
    fn pserver(&self, save_dir: &str) -> (Watched, String) {
        let mut command = outrigger("pserver --port 0 --save_dir");
        let pserver = Watched::start(command.arg(save_dir).current_dir(&self.0));
        let address = |line: String| Some(line.split_once("listening on ")?.1.to_owned());
        let address = eventually("its address", || pserver.log.try_iter().find_map(address));
        (pserver, address)
    }
}

/// The arguments of a training run of thirty steps.
fn train(model: &str, flags: &str) -> String {
    format!(
        "train --config {model}.toml --train_data data.csv --test_data data.csv --batch_size 10 \
         --num_passes 3 --saving_period_by_batches 8 {flags}"
    )
}

#[test]
fn three_shards_export_what_the_trainer_saved_and_so_do_two_with_a_copy_but_not_one() {
    for model in ["hashed", "declared"] {
        let workspace = Workspace::new();
        let (pservers, addresses): (Vec<_>, Vec<_>) =
            ["a", "b", "c"].map(|save_dir| workspace.pserver(save_dir)).into_iter().unzip();
        let flags = format!("--save_dir job --pservers {}", addresses.join(","));
        workspace.run(&train(model, &flags)).json();
        pservers.into_iter().for_each(|pserver| assert_eq!(pserver.end().status, Some(0)));

        let before = workspace.names(".");
        workspace
            .run("export --save_dir c --output out.safetensors")
            .assert_failed(2, "shard 0 of 3 is missing");
        assert_eq!(workspace.names("."), before);
        workspace.run("export --save_dir c a --output copied.safetensors").json();

        let report =
            workspace.run("export --save_dir c a --save_dir b --output out.safetensors").json();
        let saved = workspace.read("job/model.safetensors");
        assert!(workspace.read("out.safetensors") == saved, "{model}");
        assert!(workspace.read("copied.safetensors") == saved, "{model}");
        let expected = serde_json::json!(
            {"format": "safetensors", "bytes": saved.len(), "steps": 30, "finished": true}
        );
        assert_eq!(report, expected);

        let report = workspace.run("export --save_dir a b c --output shards.onnx").json();
        workspace.run("export --model job --output saved --format onnx").json();
        let onnx = workspace.read("shards.onnx");
        assert!(workspace.read("saved") == onnx, "{model}");
        assert!(report["format"] == "onnx" && report["bytes"] == onnx.len(), "{report}");
    }
}

#[test]
fn a_key_in_a_url_is_refused_and_never_repeated() {
    let workspace = Workspace::new();
    for command in [
        "export --output out --save_dir",
        "export --output out --model",
        "pserver --checkpoint_url",
        "launch --init_model_path",
    ] {
        let ending = workspace.run(&format!("{command} s3://KEY:SEC/RET@bucket/job"));
        ending.assert_failed(2, "the keys in AWS_ACCESS_KEY_ID");
        assert!(!ending.log.concat().contains("KEY:SEC"), "{:?}", ending.log);
    }
}

#[test]
fn a_damaged_checkpoint_is_rebuilt_from_parity_or_else_the_one_before_is_exported() {
    let workspace = Workspace::new();
    workspace.run(&train("hashed", "--save_dir job")).json();
    let shard = format!("job/local-pserver/{}", workspace.names("job/local-pserver")[0]);
    let newest =
        workspace.names(&shard).into_iter().rfind(|name| name.ends_with("checkpoint")).unwrap();
    workspace.write(&format!("{shard}/{newest}"), "");

    let ending = workspace.run("export --save_dir job --output out.safetensors");
    assert_eq!(ending.json()["finished"], true);
    assert!(ending.log[0].ends_with("using parity"), "{:?}", ending.log);
    let mut export = outrigger("export --save_dir job --output out.safetensors");
    run(export.current_dir(&workspace.0).env("TMPDIR", "absent"))
        .assert_failed(1, "set TMPDIR to a writable folder");

    for parity in workspace.names(&shard).into_iter().filter(|name| name.ends_with("parity")) {
        workspace.write(&format!("{shard}/{parity}"), "");
    }
    let ending = workspace.run("export --save_dir job --output out.safetensors");
    assert_eq!(ending.json()["finished"], false);
    assert!(ending.log[0].contains(&format!("{newest}\" is damaged")), "{:?}", ending.log);
    assert!(ending.log[1].contains("using step 32"), "{:?}", ending.log);
}

#[test]
fn a_failed_export_says_why_and_keeps_the_earlier_file() {
    let workspace = Workspace::new();
    workspace.run(&train("declared", "--save_dir job")).json();
    workspace.run(&train("hashed", "--save_dir hashed")).json();
    workspace.write("out.tar", "earlier");
    let before = workspace.names(".");

    workspace
        .run_with_file_size_limit("export --save_dir job --output out.tar")
        .assert_failed(1, "File too large");
    for (flags, words) in [
        ("--save_dir hashed --output out.tar", r#"a declared size, and "ids" is hashed"#),
        ("--model job --output absent/out.tar", "cannot write absent/out.tar"),
        ("--model job --output job --format paddle", "not a plain file"),
        ("--model job --output out.bin", "pass --format"),
        ("--model data.csv --output out.tar", "not a safetensors file"),
        ("--model job --save_dir job --output out.tar", "cannot be used with"),
        ("--output out.tar", "--save_dir"),
        ("--save_dir job --pass best --output out.tar", "the job has no `keep_best`"),
        ("--model job --pass last --output out.tar", "cannot be used with"),
    ] {
        workspace.run(&format!("export {flags}")).assert_failed(2, words);
    }
    assert_eq!(
        (workspace.names("."), workspace.read("out.tar")),
        (before.clone(), b"earlier".to_vec())
    );

    workspace.write(".outrigger-draft-killed", "");
    workspace.run("export --save_dir job --output out.tar").json();
    workspace.run("export --model job --output data.csv --format paddle").json();
    assert!(workspace.read("out.tar") == workspace.read("data.csv"));
    assert_eq!(workspace.names("."), before);
}

#[test]
fn failed_saves_leave_no_model_and_cost_no_training() {
    let workspace = Workspace::new();
    workspace.run(&train("declared", "--save_dir undisturbed")).json();
    let (_pserver, address) = workspace.pserver("shard");
    let command =
        train("declared", &format!("--save_dir job --saving_period 1 --pservers {address}"));

    let limited = workspace.run_with_file_size_limit(&command);
    limited.assert_failed(1, "File too large");
    assert_eq!(limited.log.iter().filter(|line| line.contains("training goes on")).count(), 3);
    let is_model = |name: &String| name.starts_with("pass-") || name.starts_with("model");
    assert!(!workspace.names("job").iter().any(is_model));

    let again = workspace.run(&command);
    assert!(again.json()["steps"] == 30 && !again.log.iter().any(|line| line.contains("step=1 ")));
    assert!(
        workspace.read("job/model.safetensors") == workspace.read("undisturbed/model.safetensors")
    );
}
