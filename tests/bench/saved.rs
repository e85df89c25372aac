//! Saved results: read again, compared and drawn.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::watched::{Ending, outrigger, run};
use crate::{result_with_status, serve};

/// A temporary folder in which commands run and results are saved.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn run(&self, command: &str) -> Ending {
        run(outrigger(command).current_dir(&self.0))
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    pub fn measure(&self, benchmark: &str) -> Value {
        self.run(&format!("bench {benchmark} --size 64,4K --seconds 0.01 --json")).json()
    }
}

#[test]
fn a_comparison_fails_past_its_threshold_whichever_way_is_worse() {
    let folder = Folder::new();
    for (benchmark, key, worse) in
        [("latency", "p50_us", 125), ("throughput", "bytes_per_second", 80)]
    {
        let mut result = folder.measure(benchmark);
        for (name, figure) in [("old", 100), ("new", worse)] {
            result["results"][1][key] = figure.into();
            folder.write(name, result.to_string());
        }
        folder
            .run("bench compare old new")
            .assert_failed(1, &format!("{key} at 4 KiB is 25.0% worse"));
        for command in
            ["bench compare old new --threshold 26 --json", "bench compare new old --json"]
        {
            assert_eq!(folder.run(command).json()["regressions"], json!([]));
        }
    }
}

#[test]
fn a_comparison_notes_other_settings_and_passes_no_missing_size() {
    let folder = Folder::new();
    let mut result = folder.measure("latency");
    folder.write("old", result.to_string());
    result["results"].as_array_mut().unwrap().pop();
    result["transport"] = "rdma".into();
    folder.write("new", result.to_string());
    let comparison = result_with_status(&folder.run("bench compare old new --json"), 1);
    assert_eq!(comparison["regressions"], json!(["p50_us at 4 KiB is missing"]));
    assert_eq!(comparison["differences"], json!(["transport was tcp, and is rdma"]));

    folder.write("other", folder.measure("throughput").to_string());
    folder.run("bench compare old other").assert_failed(2, "compare two of one command");
}

#[test]
fn a_result_reads_back_unchanged_however_a_shell_saved_it() {
    let folder = Folder::new();
    let result = folder.run("soak --seconds 0.05 --size 1K --json --save saved").json();
    let text = folder.read("saved");
    let utf16: Vec<_> =
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in
        [text.clone().into(), format!("\u{feff}{}", text.replace('\n', "\r\n")).into(), utf16]
    {
        folder.write("copy", bytes);
        assert_eq!(folder.run("bench report copy --json").json(), result);
    }
}

#[test]
fn a_file_that_is_no_result_is_refused_with_its_line() {
    let folder = Folder::new();
    for (text, words) in [
        ("", r#""file", line 1: "#),
        ("{\n\"command\":\nlatency}", r#""file", line 3: "#),
        (
            "{\"command\": \"step\", \"results\": [],\n\"peer\": 2\n\n}",
            r#""file", line 2: invalid type"#,
        ),
        (r#"{"findings": []}"#, "no result of `bench` or `soak`"),
        (r#"{"error":"no route","status":1}"#, "that run failed, and has no result: no route"),
        (
            &format!(
                r#"{{"command":"step","results":[],"settings":{{"deep":{}{}}}}}"#,
                "[".repeat(100_000),
                "]".repeat(100_000)
            ),
            "recursion limit",
        ),
    ] {
        folder.write("file", text);
        folder.run("bench report file").assert_failed(2, words);
    }
    folder.run("bench report file --report file").assert_failed(2, "named twice");
}

#[test]
fn a_result_or_a_page_replaces_only_its_own_kind() {
    let folder = Folder::new();
    let measure =
        |flags| folder.run(&format!("bench latency --size 1 --seconds 0.001 --json {flags}"));
    for _ in 0..2 {
        measure("--save saved --report page").json();
    }
    for flags in ["--save page", "--report saved"] {
        measure(flags).assert_failed(2, "it holds something else");
    }
}

#[test]
fn a_failed_soak_and_unsent_messages_fail_whatever_they_are_compared_with() {
    let folder = Folder::new();
    let mut soak = folder.run("soak --seconds 0.05 --size 1K --json").json();
    soak["verdict"] = "failed".into();
    folder.write("soak", soak.to_string());
    assert_eq!(folder.run("bench report soak").status, Some(1));
    folder.run("bench compare soak soak").assert_failed(1, "and is failed");

    folder.run("bench latency --size 1MiB --rate 1e9 --seconds 0.001 --json --save late").json();
    assert!(folder.run("bench report late").stdout.contains(" unsent"));
    folder.run("bench compare late late").assert_failed(1, "of 1 MiB were never sent");
}

#[test]
fn a_hostile_host_name_stays_text_on_the_page_and_on_the_terminal() {
    let (folder, servers) = (Folder::new(), [0, 1].map(|_| serve(&mut outrigger("bench serve"))));
    let [first, second] = servers.each_ref().map(|(_, address)| address.to_string());
    let command = format!("soak --hosts {first},{second} --seconds 0.05 --size 1K --json");
    let mut result = folder.run(&command).json();
    let event = json!({"seconds": 0, "kind": "lost", "from": first, "to": first, "text": first});
    result["events"] = json!([event]);
    result["suspects"] = json!([{"hosts": [first], "health": "failed", "evidence": first}]);
    result["links"][0]["health"] = "failed".into();
    result["links"][0]["symptoms"] = json!([first]);
    result["far_ends"][0]["host"] = first.as_str().into();
    let hostile = r#"\"><script>alert(1)</script>\u001b[2J"#;
    folder.write("saved", result.to_string().replace(&first, hostile));

    let text = folder.run("bench report saved --report page.html").stdout;
    assert!(text.contains(r"</script>\u{1b}[2J") && !text.contains('\x1b'), "{text}");
    let page = folder.read("page.html");
    let escaped = page.matches("&quot;&gt;&lt;script&gt;alert(1)&lt;/script&gt;").count();
    assert!(escaped >= 10 && escaped == page.matches("alert(1)").count(), "{page}");
    assert!(!page.contains("<script") && !page.contains("src=") && !page.contains("href="));
}

#[test]
fn one_page_draws_several_results() {
    let folder = Folder::new();
    for benchmark in ["latency", "throughput"] {
        folder.write(benchmark, folder.measure(benchmark).to_string());
    }
    folder.run("soak --seconds 0.05 --size 1K --log soak --json").json();
    folder.run("bench report latency throughput soak --report page.html --json").json();
    let page = folder.read("page.html");
    for chart in
        ["Round trip against size", "by percentile", "Throughput against size", "with events"]
    {
        assert!(page.contains(&format!("{chart}</figcaption><svg")), "{chart}");
    }
    assert!(!page.contains("NaN") && !page.contains("inf,"), "{page}");
}
