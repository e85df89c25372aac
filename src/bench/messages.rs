//! What `bench latency` and `bench throughput` share: their peers, message sizes and connections.

use std::time::Duration;

use clap::{ArgAction, Args};
use outrigger_bench::Error;
use outrigger_bench::report::RunContext;
use outrigger_cluster::Failure;
use outrigger_transport::Address;

use super::serve;
use crate::flags::{self, ConnectionFlags, Sizes};

// The flags that say which messages to measure, and where they go.
#[derive(Args)]
pub struct MessageFlags {
    /// Where `bench serve` listens: one address for each transport [default: server processes that
    /// this command starts]
    #[arg(long, value_name = "HOST[:PORT],...", value_delimiter = ',', value_parser = serve::address)]
    #[arg(action = ArgAction::Set)]
    pub peer: Vec<Address>,
    /// Each message's payload: a list such as 64,4K,1MiB, or a range in steps of four
    #[arg(long, value_name = "BYTES", default_value = "64..4MiB")]
    pub size: Sizes,
    /// How long to measure each size, after a warm-up
    #[arg(long, default_value = "1", value_parser = flags::seconds)]
    pub seconds: Duration,
}

impl MessageFlags {
    /// Fails unless `--peer` is left out, or has one address for each of `runs`.
    pub fn check_peers(&self, runs: &[ConnectionFlags]) -> Result<(), Failure> {
        let (given, needed) = (self.peer.len(), runs.len());
        if given == 0 || given == needed {
            return Ok(());
        }
        let label = |run: &ConnectionFlags| {
            RunContext::over(run.transport.rdma_tcp, run.transport.encrypt).label()
        };
        let labels = Vec::from_iter(runs.iter().map(label)).join(", ");
        Err(Failure::usage(match needed {
            1 => format!(
                "--peer has {given} addresses for one transport; give one address, for {labels}"
            ),
            _ => format!(
                "a port serves one transport, so --peer needs {needed} addresses and has {given}; \
                 start a `bench serve` for each, and give them in this order: {labels}"
            ),
        }))
    }
}

/// One transport's connection to its server. `T` is the client.
///
/// Nothing polls a client while another transport is measured, so its connection would time out.
/// Beside other transports, each measurement therefore has a new connection.
pub struct Connection<T, F> {
    /// The client, if this is the only transport.
    kept: Option<T>,
    connect: F,
}

impl<T, F: Fn() -> Result<T, Error>> Connection<T, F> {
    /// `client` came from `connect`. It is kept if the transport `is_alone`, and closed otherwise.
    pub fn new(client: T, connect: F, is_alone: bool) -> Self {
        Self { kept: is_alone.then_some(client), connect }
    }

    pub fn measure<R>(
        &mut self,
        measure: impl FnOnce(&mut T) -> Result<R, Error>,
    ) -> Result<R, Error> {
        match &mut self.kept {
            Some(client) => measure(client),
            None => measure(&mut (self.connect)()?),
        }
    }
}
