//! What a soak finds, and how it ends.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io, thread};

use outrigger_bench::proxy::Direction::{ToClient, ToServer};
use outrigger_bench::proxy::{NetworkFault, Proxy};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::watched::{Ending, Watched, eventually, outrigger, run, signal};
use crate::{number, proxy_before, result_with_status, serve, wait_for_line};

/// A soak that runs until the test ends it. Its result is saved, since a pipe might not hold it.
struct Soak {
    process: Watched,
    folder: TempDir,
}

impl Soak {
    fn start(flags: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let fixed = "--seconds 600 --interval 0.2 --size 256K --bandwidth 20MB --max_loss 100";
        let mut command = outrigger(&format!("soak {fixed} --log log --save saved {flags}"));
        Self { process: Watched::start(command.current_dir(&folder)), folder }
    }

    fn wait_for_messages(&self) {
        let has_verified = |line: &str| {
            let record: Value = serde_json::from_str(line).unwrap_or_default();
            record["interval"]["verified"].as_u64() > Some(0)
        };
        eventually("an interval with messages", || {
            let log = fs::read_to_string(self.folder.path().join("log")).ok()?;
            // The line after an interval holds the totals.
            log.lines().rev().skip(2).any(has_verified).then_some(())
        });
    }

    fn interrupt(self) -> (Ending, Value) {
        assert!(signal("INT", self.process.process.id()));
        let ending = self.process.end();
        let saved = fs::read(self.folder.path().join("saved")).unwrap();
        (ending, serde_json::from_slice(&saved).unwrap())
    }
}

#[track_caller]
fn assert_counts(result: &Value, expected: &[(&str, u64)]) {
    let found: Vec<_> =
        expected.iter().map(|&(key, _)| (key, number(&result[key]) as u64)).collect();
    assert_eq!(found, expected, "{}", result["events"]);
    let accounted = ["verified", "wrong", "unconfirmed"].map(|key| number(&result[key]));
    assert_eq!(number(&result["sent"]), accounted.iter().sum::<f64>());
    assert!(accounted[0] > 0.0);
}

fn wait_for_traffic(proxy: &Proxy) {
    let before = proxy.forwarded(ToClient);
    eventually("echoes", || (proxy.forwarded(ToClient) > before + (2 << 20)).then_some(()));
}

#[test]
fn a_clean_soak_verifies_every_message_and_exits_0() {
    let result = run(&mut outrigger("soak --seconds 0.3 --stall 60 --max_loss 100 --json")).json();
    assert_counts(
        &result,
        &[("wrong", 0), ("unconfirmed", 0), ("crc_errors", 0), ("reconnects", 0)],
    );
    assert_eq!(
        [&result["verdict"], &result["ending"], &result["transport"]],
        ["clean", "finished", "tcp"]
    );
    assert!(number(&result["packets_out"]["sent"]) > 0.0 && result["retransmissions"].is_u64());
}

#[test]
fn each_flipped_bit_and_cut_is_counted_and_none_is_accepted() {
    let (_server, address) = serve(&mut outrigger("bench serve"));
    let proxy = proxy_before(address);
    let soak = Soak::start(&format!("--peer {}", proxy.address()));
    let flips = [ToServer, ToClient, ToServer, ToServer, ToClient];
    let flips = flips.map(|direction| NetworkFault::Flip { direction, after: 30_000, bit: 3 });
    for fault in flips.into_iter().chain([NetworkFault::Cut { direction: ToClient, after: 0 }]) {
        wait_for_traffic(&proxy);
        let (connections, _injection) = (proxy.connections(), proxy.inject(fault));
        eventually("a new connection", || (proxy.connections() > connections).then_some(()));
    }
    wait_for_traffic(&proxy);
    let (ending, result) = soak.interrupt();
    ending.assert_failed(1, "Failed: look at the link between");
    assert_counts(&result, &[("wrong", 0), ("crc_errors", 5), ("reconnects", 6)]);
}

/// Relays frames, and changes one long body in a way that its CRC cannot see.
fn forge_once(server: SocketAddr, on_the_way_back: bool) -> SocketAddr {
    /// XORing CRC-32's own polynomial into a message leaves its CRC unchanged.
    const CRC_POLYNOMIAL: [u8; 5] = [0x41, 0x06, 0x71, 0xdb, 0x01];
    let pump = |mut from: &TcpStream, mut to: &TcpStream, is_armed: &AtomicBool| {
        let mut pass = || -> io::Result<()> {
            let mut frame = vec![0; 28];
            from.read_exact(&mut frame)?;
            frame.resize(28 + u32::from_le_bytes(frame[8..12].try_into().unwrap()) as usize, 0);
            from.read_exact(&mut frame[28..])?;
            if frame.len() > 10_000 && is_armed.swap(false, Ordering::Relaxed) {
                frame[100..].iter_mut().zip(CRC_POLYNOMIAL).for_each(|(byte, mask)| *byte ^= mask);
            }
            to.write_all(&frame)
        };
        while pass().is_ok() {}
        let _ = to.shutdown(Shutdown::Both);
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let [out, back] = &[!on_the_way_back, on_the_way_back].map(AtomicBool::new);
        // The soak looks at the server, and then connects for its messages.
        thread::scope(|scope| {
            for client in listener.incoming().take(2).flatten() {
                let upstream = TcpStream::connect(server).unwrap();
                let (client_clone, upstream_clone) =
                    (client.try_clone().unwrap(), upstream.try_clone().unwrap());
                scope.spawn(move || pump(&client, &upstream, out));
                scope.spawn(move || pump(&upstream_clone, &client_clone, back));
            }
        });
    });
    address
}

#[test]
fn damage_that_passes_the_crc_is_found_in_the_content() {
    let (_server, address) = serve(&mut outrigger("bench serve"));
    for (on_the_way_back, way) in [(false, "out"), (true, "back")] {
        let soak = Soak::start(&format!("--peer {}", forge_once(address, on_the_way_back)));
        assert_eq!(wait_for_line(&soak.process, "passed its CRC but was changed on the way "), way);
        soak.wait_for_messages();
        let (ending, result) = soak.interrupt();
        ending.assert_failed(1, "Failed");
        assert_counts(&result, &[("wrong", 1), ("crc_errors", 0), ("reconnects", 0)]);
    }
}

#[test]
fn a_stall_degrades_a_link_and_fails_only_a_strict_soak() {
    let (_server, address) = serve(&mut outrigger("bench serve"));
    for (strict, status) in [("", 130), (" --strict", 1)] {
        let proxy = proxy_before(address);
        let soak = Soak::start(&format!("--peer {} --stall 0.2{strict}", proxy.address()));
        wait_for_traffic(&proxy);
        let stall = proxy.inject(NetworkFault::Stall);
        wait_for_line(&soak.process, "no echo for");
        drop(stall);
        let (ending, result) = soak.interrupt();
        assert_eq!((ending.status, &result["verdict"]), (Some(status), &json!("degraded")));
        assert_counts(&result, &[("unconfirmed", 0), ("reconnects", 0)]);
    }
}

#[test]
fn ctrl_c_still_gives_the_verdict() {
    let soak = Soak::start("--stall 60");
    soak.wait_for_messages();
    let (ending, result) = soak.interrupt();
    assert!(
        ending.stdout.ends_with("Clean: every message came back as it was sent\n"),
        "{}",
        ending.stdout
    );
    assert_eq!((ending.status, &result["ending"]), (Some(130), &json!("interrupted")));
    assert_counts(&result, &[("unconfirmed", 0)]);
}

#[test]
fn the_log_of_a_killed_soak_gives_a_verdict_and_is_never_replaced() {
    let soak = Soak::start("--stall 60");
    soak.wait_for_messages();
    let Soak { process, folder } = soak;
    drop(process);
    let in_folder = |command| run(outrigger(command).current_dir(&folder));
    in_folder("soak --log log").assert_failed(2, "give --log a new file");

    let mut log = fs::OpenOptions::new().append(true).open(folder.path().join("log")).unwrap();
    log.write_all(br#"{"interval":{"sta"#).unwrap();
    let ending = in_folder("bench report log --json");
    let result = ending.json();
    assert_eq!([&result["verdict"], &result["ending"]], ["clean", "unfinished"]);
    assert!(number(&result["verified"]) > 0.0);
    assert!(ending.log[0].contains("cut short"), "{:?}", ending.log);
}

#[test]
fn a_peer_that_stays_away_ends_the_soak() {
    let (server, address) = serve(&mut outrigger("bench serve"));
    let soak = Soak::start(&format!("--peer {address} --reconnect_timeout 2"));
    soak.wait_for_messages();
    drop(server);
    let ending = soak.process.end();
    ending.assert_failed(1, &address.to_string());
    assert!(ending.stdout.contains("and then given up"), "{}", ending.stdout);
}

#[test]
fn every_pair_is_tested_and_a_host_that_dies_is_named_alone() {
    let (mut servers, addresses): (Vec<_>, Vec<_>) =
        (0..4).map(|_| serve(&mut outrigger("bench serve"))).unzip();
    let names: Vec<_> = addresses.iter().map(SocketAddr::to_string).collect();
    let hosts = format!("--hosts {} --stall 60", names.join(","));
    let command = format!("soak {hosts} --seconds 0.3 --size 64K --max_loss 100 --json");
    let result = result_with_status(&run(&mut outrigger(&command)), 0);
    let links = result["links"].as_array().unwrap();
    assert!(links.len() == 12 && links.iter().all(|link| number(&link["verified"]) > 0.0));

    let soak = Soak::start(&hosts);
    soak.wait_for_messages();
    drop(servers.remove(2));
    let (ending, result) = soak.interrupt();
    ending.assert_failed(1, &format!("look at host {}", names[2]));
    let failed = result["suspects"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|suspect| suspect["health"] == "failed");
    assert_eq!(failed.map(|suspect| &suspect["hosts"]).collect::<Vec<_>>(), [&json!([names[2]])]);
}

#[test]
fn a_soak_ends_when_its_last_interval_is_already_over() {
    let command = "soak --seconds 0.1000001 --interval 0.1 --size 1K --json";
    assert_eq!(run(&mut outrigger(command)).json()["ending"], "finished");
}

#[test]
fn a_stdout_that_fails_does_not_cost_the_result() {
    let saved = tempfile::NamedTempFile::new().unwrap();
    let mut command =
        outrigger(&format!("soak --seconds 0.1 --size 1K --save {}", saved.path().display()));
    run(command.stdout(fs::File::create("/dev/full").unwrap())).assert_failed(1, "write to stdout");
    assert_eq!(serde_json::from_reader::<_, Value>(saved).unwrap()["ending"], "finished");
}

#[test]
fn a_link_that_comes_up_late_is_not_clean() {
    let servers = [0, 1].map(|_| serve(&mut outrigger("bench serve")));
    let proxy = proxy_before(servers[1].1);
    let stall = proxy.inject(NetworkFault::Stall);
    let flags =
        format!("--hosts {},{} --stall 0.2 --reconnect_timeout 3", servers[0].1, proxy.address());
    let soak = Soak::start(&flags);
    let log = soak.folder.path().join("log");
    eventually("three intervals", || {
        (fs::read_to_string(&log).ok()?.matches("interval").count() >= 3).then_some(())
    });
    drop(stall);
    wait_for_line(&soak.process, "no connection for the first");
    assert_eq!(soak.interrupt().1["links"][0]["health"], "degraded");
}

#[test]
fn a_server_with_two_names_tests_the_links_of_both() {
    let servers = [0, 1].map(|_| serve(&mut outrigger("bench serve")));
    let [alias, slow] = servers.each_ref().map(|(_, address)| proxy_before(*address));
    let _delay = slow.inject(NetworkFault::Delay(std::time::Duration::from_millis(20)));
    let (first, alias, slow) = (servers[0].1, alias.address(), slow.address());
    let command = format!(
        "soak --hosts {first},{slow},{alias} --seconds 0.3 --size 1K --bandwidth 20KB --json"
    );
    let result = run(&mut outrigger(&command)).json();
    let last = &result["links"][5];
    assert_eq!([&last["from"], &last["to"]], [&alias.to_string(), &slow.to_string()]);
    assert!(number(&last["p50_us"]) >= 40_000.0, "{last}");
}

#[test]
fn a_soak_over_encrypted_tcp_is_clean() {
    // This server refuses any connection that is not encrypted.
    let (_server, address) = serve(&mut outrigger("bench serve --encrypt=on"));
    let flags = "--encrypt=on --seconds 0.3 --size 1MiB --max_loss 100 --stall 60 --json";
    let result = run(&mut outrigger(&format!("soak --peer {address} {flags}"))).json();
    assert_eq!([&result["verdict"], &result["settings"]["encrypt"]], ["clean", "on"]);
    assert!(number(&result["verified"]) > 0.0, "{result}");
}
