//! What the benchmarks count, on paths whose delay or rate the fault proxy sets.

use std::thread;
use std::time::Duration;

use outrigger_bench::proxy::{Direction, NetworkFault};
use serde_json::{Value, json};

use crate::watched::{Scratch, Watched, eventually, outrigger, run, signal};
use crate::{number, proxy_before, serve, wait_for_line};

#[test]
fn the_table_names_the_transport_the_settings_and_the_machine() {
    let text = run(&mut outrigger("bench latency --size 64..1K --seconds 0.01")).stdout;
    let lines: Vec<_> = text.lines().map(str::trim).collect();
    assert!(lines[0].starts_with("tcp ") && lines[0].contains("round trip"), "{text}");
    assert_eq!(lines[2], "settings: seconds=0.01 spin_us=500");
    assert!(lines[3].starts_with("here: ") && lines[3].contains("Linux"), "{text}");
    let sizes: Vec<_> = lines[7..].iter().map(|line| line.split("  ").next().unwrap()).collect();
    assert_eq!(sizes, ["64 B", "256 B", "1 KiB"]);
    assert!(!text.contains('\x1b'), "{text}");
}

/// Measures through a delay of 1 ms each way, and one stall of at least 200 ms.
fn latency_with_a_stall(flags: &str) -> Value {
    let (_server, address) = serve(&mut outrigger("bench serve"));
    let proxy = proxy_before(address);
    let _delay = proxy.inject(NetworkFault::Delay(Duration::from_millis(1)));
    let command = format!("bench latency --peer {} --size 64 --json {flags}", proxy.address());
    let client = Watched::start(&mut outrigger(&command));
    // The warm-up of 0.6 s has room for 300 round trips, of 121 bytes each way.
    let passed = || proxy.forwarded(Direction::ToServer);
    eventually("the warm-up to end", || (passed() > 320 * 121).then_some(()));
    let stall = proxy.inject(NetworkFault::Stall);
    eventually("the stall to begin", || stall.fired_at());
    thread::sleep(Duration::from_millis(200));
    drop(stall);
    client.end().json()
}

#[test]
fn a_delay_each_way_shows_in_the_median_and_a_stall_in_the_maximum() {
    let report = latency_with_a_stall("--seconds 3");
    let result = &report["results"][0];
    assert!(number(&result["min_us"]) >= 2000.0, "{result}");
    assert!(number(&result["p90_us"]) < 100_000.0, "{result}");
    assert!(number(&result["max_us"]) >= 200_000.0, "{result}");
    assert_eq!(report["transport"], "tcp");
    assert!(report["measures"].as_str().unwrap().contains("round trip"));
}

#[test]
fn on_a_schedule_a_stall_delays_every_message_that_was_due() {
    let result = &latency_with_a_stall("--seconds 3 --rate 200")["results"][0];
    assert_eq!((&result["samples"], &result["unsent"]), (&json!(600), &json!(0)));
    // Forty were due in the stall, and the six slowest of those waited for over 160 ms.
    assert!(number(&result["p99_us"]) >= 160_000.0, "{result}");
}

#[test]
fn throughput_does_not_count_what_is_still_in_buffers() {
    let (_server, address) = serve(&mut outrigger("bench serve"));
    let proxy = proxy_before(address);
    let _delay = proxy.inject(NetworkFault::Delay(Duration::from_millis(1)));
    for direction in ["send", "receive"] {
        let flags = format!("--size 1MiB --seconds 0.01 --direction {direction} --json");
        let command = format!("bench throughput --peer {} {flags}", proxy.address());
        let result = &run(&mut outrigger(&command)).json()["results"][0];
        // The proxy passes 65,536 bytes in 1 ms at best. The send queue alone takes 4 MiB at once.
        assert!(number(&result["bytes_per_second"]) < 65_536_000.0, "{result}");
    }
}

#[test]
fn every_stream_of_every_client_is_counted_each_way() {
    let flags = "--size 64K --seconds 0.05 --direction both --streams 2 --clients 3 --json";
    let report = run(&mut outrigger(&format!("bench throughput {flags}"))).json();
    let result = &report["results"][0];
    let mut sum = 0.0;
    for way in ["send_bytes_per_second", "receive_bytes_per_second"] {
        let rates: Vec<_> = result[way].as_array().unwrap().iter().map(number).collect();
        assert!(rates.len() == 6 && rates.iter().all(|&rate| rate > 0.0), "{result}");
        sum += rates.iter().sum::<f64>();
    }
    assert!((sum / number(&result["bytes_per_second"]) - 2.0).abs() < 1e-9, "{result}");
    for end in ["client", "server"] {
        assert!(number(&result[format!("{end}_cpu_seconds_per_gigabyte")]) > 0.0, "{result}");
    }
}

#[test]
fn damage_on_the_way_fails_the_run() {
    let (server, address) = serve(&mut outrigger("bench serve"));
    let proxy = proxy_before(address);
    let _flip =
        proxy.inject(NetworkFault::Flip { direction: Direction::ToServer, after: 100_000, bit: 0 });
    let command = format!("bench throughput --peer {} --size 1MiB", proxy.address());
    run(&mut outrigger(&command)).assert_failed(1, "lost");
    wait_for_line(&server, "failed its CRC");
}

#[test]
fn the_proxy_command_deals_its_faults_and_counts_them() {
    let (_server, address) = serve(&mut outrigger("bench serve"));
    let command =
        format!("bench proxy --peer {address} --stall 0.01 --flips 2 --cuts 1 --pause 0.01 --json");
    let (proxy, peer) = serve(&mut outrigger(&command));
    let _soak = Watched::start(&mut outrigger(&format!("soak --peer {peer} --size 64K --json")));
    wait_for_line(&proxy, "dealt cut 1");
    assert!(signal("INT", proxy.process.id()));
    assert_eq!(
        crate::result_with_status(&proxy.end(), 130),
        json!({"stalls": 1, "flips": 2, "cuts": 1})
    );
}

/// The command checks the weights that it pulls, so success means that every push was applied.
#[test]
fn steps_run_on_several_trainers_and_shards_and_leave_nothing_behind() {
    let scratch = Scratch::new();
    let command = "bench step --dense 1000 --rows 50 --width 3 --table_rows 200 --num_trainers 3 \
                   --num_pservers 2 --saving_period_by_batches 20 --seconds 0.1 --json";
    let report = run(&mut scratch.outrigger(command)).json();
    let [dense, sparse] = &report["results"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!([&dense["size"], &sparse["size"], &sparse["checkpoint_period"]], [4000, 600, 20]);
    for result in [dense, sparse] {
        assert!(0.0 < number(&result["p50_us"]), "{result}");
    }
    scratch.assert_clean();
}
