//! `outrigger bench latency`.

use clap::Args;
use outrigger_bench::report::Results;
use outrigger_bench::{Client, Timing};
use serde_json::json;

use super::messages::{Connection, MessageFlags};
use super::serve::Servers;
use super::sweep::Sweep;
use crate::flags;
use crate::output::Output;
use crate::results::{self, OutputFlags};
use outrigger_cluster::Failure;

// The flags of `outrigger bench latency`.
#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    messages: MessageFlags,
    /// Send this many messages a second, and count each from its planned time, so that a stall
    /// delays all that were due [default: one at a time]
    #[arg(long, value_name = "N", value_parser = flags::rate)]
    rate: Option<f64>,
    #[command(flatten)]
    output_files: OutputFlags,
    #[command(flatten)]
    connection: flags::ConnectionFlags<flags::TransportListFlags>,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let Flags { messages, rate, output_files, connection } = flags;
    let runs = connection.runs()?;
    messages.check_peers(&runs)?;
    output_files.check(None)?;
    let MessageFlags { peer: peers, size, seconds } = messages;
    let measures = match rate {
        None => "the whole round trip, one at a time",
        Some(_) => "the whole round trip, from each message's planned time",
    };
    let settings = json!({"seconds": seconds.as_secs_f64(), "rate": rate});
    Servers::with_each(&runs, !peers.is_empty(), size.largest(), |all_servers| {
        let (mut contexts, mut clients) = (Vec::new(), Vec::new());
        for (index, (servers, run)) in all_servers.iter_mut().zip(&runs).enumerate() {
            let peer = servers.peer_or_start(peers.get(index), 1)?;
            let far_end = [peer.clone()];
            let connect = move || Client::connect(&peer, &servers.options, &servers.stopper);
            let client = connect()?;
            client.check_size(size.largest())?;
            let far_ends = vec![client.far_end().clone()];
            contexts.push(results::context(measures, &far_end, settings.clone(), run, far_ends));
            clients.push(Connection::new(client, connect, runs.len() == 1));
        }
        let measure = |index: usize, size| {
            let result = clients[index].measure(|client| {
                outrigger_bench::latency(client, size, rate, Timing::new(seconds))
            })?;
            if result.unsent > 0 {
                tracing::warn!(
                    "{} messages of {size} bytes never left: the path cannot keep this --rate",
                    result.unsent
                );
            }
            Ok(result)
        };
        Sweep::new(contexts, |results| Results::Latency { results }, output).run(
            size,
            measure,
            &output_files,
        )
    })
    .map(drop)
}
