//! One benchmark over several transports.

use serde_json::{Value, json};

use crate::saved::Folder;
use crate::watched::outrigger;
use crate::{in_mid_run, number, result_with_status, serve};

/// The cells of each line of the table in `text`, from the headings on.
fn table(text: &str) -> Vec<Vec<&str>> {
    let lines = text.lines().skip_while(|line| !line.ends_with("fastest"));
    lines
        .map(|line| line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect())
        .collect()
}

/// The value at `pointer` in each run.
fn of_each_run(result: &Value, pointer: &str) -> Value {
    let runs = result["runs"].as_array().unwrap().iter();
    runs.map(|run| run.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[test]
fn each_benchmark_has_one_table_one_file_and_one_plot_for_all_transports() {
    let folder = Folder::new();
    for (benchmark, figure, chart) in [
        ("latency --size 64,4K", "p50_us", "Round trip against size"),
        ("throughput --size 64,4K --clients 2", "bytes_per_second", "Throughput against size"),
        ("step --dense 16,1K", "p50_us", "Step time by percentile, dense 4 KiB"),
    ] {
        let flags = "--rdma_tcp=tcp,shm --encrypt=off,on --seconds 0.01 --save saved --report page";
        let ending = folder.run(&format!("bench {benchmark} {flags}"));
        assert_eq!(ending.status, Some(0), "{:?}", ending.log);
        let rows = table(&ending.stdout);
        assert_eq!(
            rows[0][1..],
            ["plain tcp", "encrypted tcp", "speed", "shm", "speed", "fastest"]
        );
        assert_eq!(Vec::from_iter(rows.iter().map(Vec::len)), [7, 7, 7], "{}", ending.stdout);
        assert_eq!(folder.run("bench report saved").stdout, ending.stdout);

        let saved: Value = serde_json::from_str(&folder.read("saved")).unwrap();
        assert_eq!(of_each_run(&saved, "/transport"), json!(["tcp", "tcp", "shm"]));
        assert_eq!(of_each_run(&saved, "/settings/encrypt"), json!(["off", "on", null]));
        let figures = of_each_run(&saved, &format!("/results/1/{figure}"));
        assert!(figures.as_array().unwrap().iter().all(|figure| number(figure) > 0.0), "{saved}");
        assert_eq!(folder.run("bench report saved --json").json(), saved);

        let page = folder.read("page");
        let plot = page.split_once(&format!("{chart}</figcaption>")).unwrap().1;
        let plot = plot.split_once("</svg>").unwrap().0;
        for label in ["plain tcp", "encrypted tcp", "shm"] {
            assert!(plot.contains(&format!("<title>{label}")), "{label}: {plot}");
        }
        assert!(page.contains("<th>fastest</th>"), "{page}");
    }
}

#[test]
fn the_fastest_has_the_shortest_time_or_the_highest_rate() {
    let folder = Folder::new();
    for (benchmark, key, expected) in [
        ("latency", "p50_us", ["64 B", "100 µs", "400 µs", "0.25×", "tcp"]),
        ("throughput", "bytes_per_second", ["64 B", "100 B/s", "400 B/s", "4.00×", "shm"]),
    ] {
        let mut result = folder.measure(&format!("{benchmark} --rdma_tcp=tcp,shm"));
        result["runs"][0]["results"][0][key] = 100.into();
        result["runs"][1]["results"][0][key] = 400.into();
        result["runs"][1]["results"].as_array_mut().unwrap().pop();
        folder.write("saved", result.to_string());
        let text = folder.run("bench report saved").stdout;
        assert_eq!(table(&text)[1], expected);
        assert_eq!(table(&text)[2][2..], ["-", "-", "-"]);
    }
}

#[test]
fn each_transport_reaches_its_own_peer_and_only_tcp_is_encrypted() {
    let (_tcp_server, tcp) = serve(&mut outrigger("bench serve --encrypt=on"));
    let (_shm_server, shm) = serve(&mut outrigger("bench serve --rdma_tcp=shm"));
    for benchmark in ["latency", "throughput"] {
        let command = format!("{benchmark} --rdma_tcp=shm,tcp --encrypt=on --peer {shm},{tcp}");
        let result = Folder::new().measure(&command);
        assert_eq!(of_each_run(&result, "/peer"), json!([shm, tcp]));
        assert_eq!(of_each_run(&result, "/settings/encrypt"), json!([null, "on"]));
    }
}

#[test]
fn a_failure_names_its_transport_and_the_rows_before_are_kept() {
    let (_tcp_server, tcp) = serve(&mut outrigger("bench serve"));
    let (shm_server, shm) = serve(&mut outrigger("bench serve --rdma_tcp=shm"));
    let saved = tempfile::NamedTempFile::new().unwrap();
    let flags = format!("--rdma_tcp=tcp,shm --peer {tcp},{shm} --reconnect_timeout 3");
    let client = in_mid_run(&format!("bench latency {flags} --save {}", saved.path().display()));
    drop(shm_server);
    client.end().assert_failed(1, "error: over shm: ");
    let saved = serde_json::from_reader(saved).unwrap();
    assert_eq!(of_each_run(&saved, "/results/0/size"), json!([64, 64]));
}

#[test]
fn a_comparison_pairs_the_runs_by_transport() {
    let folder = Folder::new();
    let mut result = folder.measure("latency --rdma_tcp=tcp,shm");
    result["runs"][1]["results"][1]["p50_us"] = 100.into();
    folder.write("old", result.to_string());
    folder.write("tcp", result["runs"][0].to_string());
    result["runs"][1]["results"][1]["p50_us"] = 125.into();
    result["runs"].as_array_mut().unwrap().reverse();
    folder.write("new", result.to_string());

    let compare = |files, status| {
        result_with_status(&folder.run(&format!("bench compare {files} --json")), status)
    };
    let worse = compare("old new", 1);
    assert_eq!(worse["regressions"], json!(["over shm, p50_us at 4 KiB is 25.0% worse"]));
    assert_eq!(
        [&worse["changes"][0]["transport"], &worse["changes"][4]["transport"]],
        ["tcp", "shm"]
    );
    assert_eq!(compare("old tcp", 1)["regressions"][0], "over shm, p50_us at 64 B is missing");
    assert_eq!(compare("tcp new", 0)["differences"], json!(["only the new result has shm"]));
}

#[test]
fn runs_that_do_not_belong_side_by_side_are_refused() {
    let folder = Folder::new();
    let [latency, throughput] = ["latency", "throughput"].map(|name| folder.measure(name));
    for (runs, words) in [
        (json!([]), "fewer than two runs"),
        (json!([latency, latency]), "the same transport"),
        (json!([latency, throughput]), "not all of one benchmark"),
    ] {
        folder.write("file", json!({"runs": runs}).to_string());
        folder.run("bench report file").assert_failed(2, words);
    }
}
