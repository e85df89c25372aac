//! `outrigger bench throughput`.

use clap::{ArgAction, Args, value_parser};
use outrigger_bench::report::Results;
use outrigger_bench::{Machine, StreamDirection, ThroughputTest, Timing};
use outrigger_transport::Address;
use serde_json::json;

use super::messages::{Connection, MessageFlags};
use super::serve::{self, Servers};
use super::sweep::Sweep;
use crate::flags;
use crate::output::Output;
use crate::results::{self, OutputFlags};
use outrigger_cluster::Failure;

// The flags of `outrigger bench throughput`.
#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    messages: MessageFlags,
    /// Which way the payload goes, as the clients see it
    #[arg(long, value_name = "send|receive|both", default_value = "send")]
    direction: StreamDirection,
    /// Each client's connections in each direction. Each has a thread
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..=ThroughputTest::MAX_STREAMS as i64))]
    streams: u16,
    /// How many client processes to run on this host
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    clients: u16,
    /// Let the `bench serve` on each of these hosts be a client, all at once
    #[arg(long, value_name = "HOST[:PORT],...", value_delimiter = ',', value_parser = serve::address)]
    #[arg(action = ArgAction::Set, requires = "peer", conflicts_with = "clients")]
    hosts: Vec<Address>,
    #[command(flatten)]
    output_files: OutputFlags,
    #[command(flatten)]
    connection: flags::ConnectionFlags<flags::TransportListFlags>,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let Flags { messages, direction, streams, clients, hosts, output_files, connection } = flags;
    let runs = connection.runs()?;
    if runs.len() > 1 && !hosts.is_empty() {
        return Err(Failure::usage(
            "each server of --hosts has one transport; give one --rdma_tcp and one --encrypt with --hosts",
        ));
    }
    messages.check_peers(&runs)?;
    output_files.check(None)?;
    let MessageFlags { peer: peers, size, seconds } = messages;
    let (streams, clients) = (usize::from(streams), usize::from(clients).max(hosts.len()));
    let connections = streams * clients * if direction == StreamDirection::Both { 2 } else { 1 };
    let ports = connections.min(Machine::here().cores).clamp(1, 256);
    let measures = "payload that the receivers confirmed";
    let settings = json!({"seconds": seconds.as_secs_f64(), "direction": direction, "streams": streams, "clients": clients});
    Servers::with_each(&runs, !peers.is_empty(), size.largest(), |all_servers| {
        let (mut contexts, mut tests) = (Vec::new(), Vec::new());
        for (index, (servers, run)) in all_servers.iter_mut().zip(&runs).enumerate() {
            let peer = servers.peer_or_start(peers.get(index), ports)?;
            let (far_end, mut hosts) = ([peer.clone()], hosts.clone());
            while clients > 1 && hosts.len() < clients {
                hosts.push(servers.peer_or_start(None, 1)?);
            }
            let Servers { options, stopper, .. } = &*servers;
            let connect = move || {
                ThroughputTest::connect(&peer, &hosts, streams, direction, options, stopper)
            };
            let test = connect()?;
            test.check_size(size.largest())?;
            contexts.push(results::context(
                measures,
                &far_end,
                settings.clone(),
                run,
                test.far_ends(),
            ));
            tests.push(Connection::new(test, connect, runs.len() == 1));
        }
        let measure = |index: usize, size| {
            Ok(tests[index].measure(|test| test.measure(size, Timing::new(seconds)))?)
        };
        Sweep::new(contexts, |results| Results::Throughput { results }, output).run(
            size,
            measure,
            &output_files,
        )
    })
    .map(drop)
}
