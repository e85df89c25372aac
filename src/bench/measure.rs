//! `outrigger bench latency` and `bench throughput`: finds a far end, and measures each size.

use std::time::Duration;

use clap::Args;
use outrigger_bench::{Client, Error, Plan, SERVICE};
use outrigger_transport::{Address, Options};
use serde::Serialize;

use super::DEFAULT_PORT;
use super::table::{self, Row};
use crate::children::Children;
use crate::failure::Failure;
use crate::flags;
use crate::output::{Colour, Output};
use crate::signals::Interrupt;

#[derive(Args)]
pub struct Flags {
    /// Where `bench serve` listens [default: a server process that this command starts]
    #[arg(long, value_name = "HOST[:PORT]")]
    #[arg(value_parser = |text: &str| Address::parse_with_default_port(text, DEFAULT_PORT))]
    peer: Option<Address>,
    /// The payload of each message, such as 64, 4K or 1MiB. A list measures each in turn
    #[arg(long, value_name = "BYTES", value_delimiter = ',', value_parser = flags::bytes)]
    size: Vec<u64>,
    /// How long to measure each size, after a warm-up
    #[arg(long, default_value = "2", value_parser = flags::seconds)]
    seconds: Duration,
    #[command(flatten)]
    connection: flags::Connection,
}

#[derive(Serialize)]
struct Report<R> {
    measures: &'static str,
    transport: &'static str,
    peer: String,
    results: Vec<R>,
}

pub fn run<R: Row + Serialize>(
    flags: Flags,
    measure: fn(&mut Client, &Plan) -> Result<R, Error>,
    output: &Output,
) -> Result<(), Failure> {
    let mut options = flags.connection.options(SERVICE)?;
    let mut children = Children::new();
    let peer = match &flags.peer {
        Some(peer) => peer.clone(),
        None => start_server(&flags, &mut children, &mut options)?,
    };
    let mut client = Client::new(peer.clone(), &options)?;
    let stopper = client.stopper();
    let interrupt = Interrupt::catch(move || stopper.stop())?;

    let (measures, transport) = (R::MEASURES, options.transport.name());
    let mut results = Vec::new();
    for &size in &flags.size {
        let result = measure(&mut client, &Plan::new(size, flags.seconds));
        interrupt.check()?;
        let result = result?;
        if results.is_empty() {
            output.text(format_args!("{transport} to {peer}: {measures}"))?;
            output.text(output.palette.paint(Colour::Bold, table::line(R::HEADINGS)))?;
        }
        output.text(table::line(result.cells()))?;
        results.push(result);
    }
    output.json(&Report { measures, transport, peer: peer.to_string(), results })
}

/// Starts a server that only `options` can reach.
fn start_server(
    flags: &Flags,
    children: &mut Children,
    options: &mut Options,
) -> Result<Address, Failure> {
    let arguments = [
        "bench".to_owned(),
        "serve".to_owned(),
        "--port=0".to_owned(),
        format!("--host={}", options.transport.local_host()?),
        format!("--rdma_tcp={}", flags.connection.rdma_tcp),
        format!("--spin_us={}", flags.connection.spin_us),
        format!("--job_name={}", options.job),
        format!("--max_size={}", flags.size.iter().max().unwrap_or(&0)),
    ];
    options.secret = Some(children.secret());
    let server = children.spawn("the bench server", arguments)?;
    children.address_of(server)
}
