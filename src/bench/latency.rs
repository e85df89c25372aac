//! `outrigger bench latency`.

use std::time::Duration;

use clap::Args;
use outrigger_bench::report::Results;
use outrigger_bench::{Client, Timing};
use outrigger_transport::Address;
use serde_json::json;

use super::serve::{self, Servers};
use crate::flags::{self, Sizes};
use crate::output::Output;
use crate::results::{self, OutputFlags};
use outrigger_cluster::Failure;

// The flags that `bench latency` and `bench throughput` share: the peer, and the sizes to measure.
#[derive(Args)]
pub struct Sweep {
    /// Where `bench serve` listens [default: a server process that this command starts]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = serve::address)]
    pub peer: Option<Address>,
    /// Each message's payload: a list such as 64,4K,1MiB, or a range in steps of four
    #[arg(long, value_name = "BYTES", default_value = "64..4MiB")]
    pub size: Sizes,
    /// How long to measure each size, after a warm-up
    #[arg(long, default_value = "1", value_parser = flags::seconds)]
    pub seconds: Duration,
}

// The flags of `outrigger bench latency`.
#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    sweep: Sweep,
    /// Send this many messages a second, and count each from its planned time, so that a stall
    /// delays all that were due [default: one at a time]
    #[arg(long, value_name = "N", value_parser = flags::rate)]
    rate: Option<f64>,
    #[command(flatten)]
    output_files: OutputFlags,
    #[command(flatten)]
    connection: flags::ConnectionFlags,
}

pub fn run(flags: Flags, output: &Output) -> Result<(), Failure> {
    let Flags { sweep: Sweep { peer, size, seconds }, rate, output_files, connection } = flags;
    output_files.check(None)?;
    Servers::with(&connection, peer.is_some(), size.largest(), |servers| {
        let peer = servers.peer_or_start(peer.as_ref(), 1)?;
        let mut client = Client::connect(&peer, &servers.options, &servers.stopper)?;
        client.check_size(size.largest())?;

        let measures = match rate {
            None => "the whole round trip, one at a time",
            Some(_) => "the whole round trip, from each message's planned time",
        };
        let settings = json!({"seconds": seconds.as_secs_f64(), "rate": rate});
        let context = results::context(
            measures,
            peer.to_string(),
            settings,
            &connection,
            vec![client.far_end().clone()],
        );
        let measure = |size| {
            let result = outrigger_bench::latency(&mut client, size, rate, Timing::new(seconds))?;
            if result.unsent > 0 {
                tracing::warn!(
                    "{} messages of {size} bytes never left: the path cannot keep this --rate",
                    result.unsent
                );
            }
            Ok(result)
        };
        output_files.sweep(context, size, measure, |results| Results::Latency { results }, output)
    })
    .map(drop)
}
