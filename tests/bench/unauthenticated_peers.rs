//! Every port that a benchmark opens asks for a token.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};

use outrigger_transport::{Options, Secret, TransportKind, blocking};

use crate::watched::{Scratch, Watched, eventually};

/// The ports on which a process and its children listen. All are on loopback.
fn ports_of(parent: u32) -> Vec<SocketAddr> {
    let is_ours = |id: &u32| {
        let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
        *id == parent || status.contains(&format!("\nPPid:\t{parent}\n"))
    };
    let ids = fs::read_dir("/proc").unwrap().flatten();
    let ids = ids.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_ours);
    let files = ids.flat_map(|id| fs::read_dir(format!("/proc/{id}/fd"))).flatten().flatten();
    let files: Vec<_> = files.flat_map(|file| fs::read_link(file.path())).collect();
    let port = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (address, is_listening, inode) = (fields[1], fields[3] == "0A", fields[9]);
        (is_listening && files.contains(&format!("socket:[{inode}]").into())).then(|| {
            let port = address.strip_prefix("0100007F:").expect("it is on loopback");
            (Ipv4Addr::LOCALHOST, u16::from_str_radix(port, 16).unwrap()).into()
        })
    };
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    tables.iter().flatten().flat_map(|table| table.lines().skip(1)).filter_map(port).collect()
}

#[test]
fn every_listener_of_a_benchmark_refuses_a_wrong_or_missing_token() {
    let (bench, pserver) = (outrigger_bench::SERVICE, outrigger_pserver::SERVICE);
    for (arguments, service, ports) in [
        ("bench serve --port 0 --ports_num 3", bench, 3),
        ("bench latency --size 64 --seconds 600", bench, 1),
        ("bench throughput --size 64 --seconds 600", bench, 1),
        ("bench step --dense 16 --seconds 600", pserver, 1),
        ("soak --seconds 600", bench, 1),
    ] {
        let scratch = Scratch::new();
        let mut command = scratch.outrigger(arguments);
        // The other commands make a token of their own.
        command.envs(arguments.contains("serve").then_some(("OUTRIGGER_TOKEN", "right")));
        let command = Watched::start(&mut command);
        let found = eventually(arguments, || {
            Some(ports_of(command.process.id())).filter(|found| found.len() >= ports)
        });
        for address in found {
            for (token, words) in [(None, "asks for a token"), (Some("wrong"), "tokens differ")] {
                let mut options = Options::new(TransportKind::Tcp.open().unwrap(), service);
                options.secret = token.map(Secret::new);
                let refusal = blocking::Client::connect(&address.into(), &options).err().unwrap();
                assert!(refusal.to_string().contains(words), "{arguments}: {refusal}");
            }
        }
    }
}
