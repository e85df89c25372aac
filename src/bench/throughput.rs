//! `outrigger bench throughput`.

use clap::{ArgAction, Args, value_parser};
use outrigger_bench::report::Results;
use outrigger_bench::{Machine, StreamDirection, ThroughputTest, Timing};
use outrigger_transport::Address;
use serde_json::json;

use super::latency::Sweep;
use super::serve::{self, Servers};
use crate::flags;
use crate::output::Output;
use crate::results::{self, OutputFlags};
use outrigger_cluster::Failure;

// The flags of `outrigger bench throughput`.
#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    sweep: Sweep,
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
    connection: flags::ConnectionFlags,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let Flags {
        sweep: Sweep { peer, size, seconds },
        direction,
        streams,
        clients,
        mut hosts,
        output_files,
        connection,
    } = flags;
    output_files.check(None)?;
    Servers::with(&connection, peer.is_some(), size.largest(), |servers| {
        let (streams, clients) = (usize::from(streams), usize::from(clients).max(hosts.len()));
        let connections = streams * clients * if direction == StreamDirection::Both { 2 } else { 1 };
        let peer = servers
            .peer_or_start(peer.as_ref(), connections.min(Machine::here().cores).clamp(1, 256))?;
        while clients > 1 && hosts.len() < clients {
            hosts.push(servers.peer_or_start(None, 1)?);
        }
        let mut test =
            ThroughputTest::connect(&peer, &hosts, streams, direction, &servers.options, &servers.stopper)?;
        test.check_size(size.largest())?;

        let measures = "payload that the receivers confirmed";
        let settings = json!({"seconds": seconds.as_secs_f64(), "direction": direction, "streams": streams, "clients": clients});
        let context =
            results::context(measures, peer.to_string(), settings, &connection, test.far_ends());
        let measure = |size| Ok(test.measure(size, Timing::new(seconds))?);
        output_files.sweep(context, size, measure, |results| Results::Throughput { results }, output)
    })
    .map(drop)
}
